"""Broad and tangled models: names first, flow downward, and figures that mean one thing."""

import io

import programs
import torch
from helpers import Lit, Net, Stack, captured, drawn, mlp, needs_shapes, recorded, svg_boxes, svg_text
from hypothesis import given, settings
from hypothesis import strategies as st
from models import gpt2
from picture_checks import crossed_titles, flaws, tooltips, upward_edges
from PIL import Image
from torch import nn

from lightning_graphviz import record, trace
from lightning_graphviz.picture.drawing import Picture
from lightning_graphviz.picture.engine import Engine
from lightning_graphviz.picture.options import PictureOptions
from lightning_graphviz.picture.svg import svg_size
from lightning_graphviz.picture.wording import wrap

X = torch.randn(2, 4)


def titles(svg):
    return [box.split(" | ")[0] for box in svg_boxes(svg)]


def conditioned():
    """As a U-Net: each level takes the time's embedding, and the way up takes the way down."""

    def level():
        return Net(lambda m, x, time: m.second(m.first(x) + time), first=mlp(4, 4, 4), second=nn.Linear(4, 4))

    def forward(m, x):
        time, h = m.time_embedding(x), m.stem(x)
        down = m.down(h, time)
        return m.out(m.up(m.middle(down, time).sin() * down, time) + h, time)

    levels = {name: level() for name in ("down", "middle", "up", "out")}
    return recorded(Net(forward, time_embedding=nn.Linear(4, 4), stem=nn.Linear(4, 4), **levels), X)


def test_a_value_that_feeds_every_level_is_a_tag():
    svg = drawn(graph := conditioned())
    assert flaws(svg, graph) == {}
    assert sum("from time_embedding" in box for box in svg_boxes(svg)) == 3


def test_the_checks_see_what_plain_graphviz_does():
    dot = """digraph { node [shape=box style=rounded] a -> b; b -> c [constraint=false]; a -> c
    subgraph cluster_x { style=rounded label="a long title, in the middle of its frame" b } }"""
    svg = Engine().render(dot, ["svg"])["svg"]
    assert upward_edges(svg) == [("b", "c")]
    assert crossed_titles(svg.replace(b'text-anchor="middle"', b""))


@settings(max_examples=settings().max_examples // 6)
@given(programs.models)
def test_any_model_has_a_sound_picture(model):
    graph = recorded(model, torch.randn(3, 3))
    assert flaws(drawn(graph), graph) == {}


def test_every_top_level_module_is_named_in_full_before_any_is_opened():
    names = [f"post_attention_gate_and_norm_{letter * 2}" for letter in "abcdefghijklmnopqrstuvwxyz"]

    def forward(m, x):
        for layer in m.children():
            x = layer(x).sin()
        return x

    parts = {name: mlp(4, 5 + at, 4) for at, name in enumerate(names)}
    graph = recorded(Net(forward, large=Net(forward, a=mlp(*range(4, 24), 4)), **parts), X)
    assert flaws(drawn(graph), graph) == {}


def test_parallel_towers_stand_in_rows():
    towers = {f"tower_for_feature_{'abcdefghij'[at]}": mlp(4, 5 + at, 2) for at in range(10)}
    graph = recorded(Net(lambda m, x: torch.cat([tower(x) for tower in m.children()], 1), **towers), X)
    svg = drawn(graph)
    assert flaws(svg, graph) == {}
    assert svg_size(svg)[0] < 1800


@needs_shapes
def test_a_small_graph_shows_each_op_that_is_no_reshape():
    h = torch.ones(4, 4, requires_grad=True) * 2
    steps = ["sin", "cos", "exp", "tanh", "neg", "abs", "relu", "erf", "sigmoid", "atan", "sinh"]
    for step in steps:
        h = getattr(h, step)().view(2, 8).expand(1, 2, 8)[0].t().reshape(4, 4)
    shown = [title for title in titles(drawn(trace(h.sum()))) if not title.startswith("Select")]
    assert shown == ["× 2", *map(str.capitalize, steps), "Sum", "loss"]


@needs_shapes
def test_a_reshape_with_a_finding_has_its_box():
    def step(m, x, y):
        return (m.head(m.embed(x.view(8, 2, 2)).view(2, 8, 3).mean(0)) - y).pow(2).mean()

    svg = drawn(captured(Lit(step, embed=nn.Linear(2, 3), head=nn.Linear(3, 1))))
    assert [box for box in svg_boxes(svg) if "View" in box] == ["View | (2, 8, 3) | ! batch-mixing"]


@needs_shapes
def test_figures_in_a_repeat_say_whose_they_are():
    capture = captured(Lit(net=Stack(20)))
    svg = drawn(capture, color="memory")
    assert "1.68k params in all" in svg_text(svg)
    assert "norm · LayerNorm | (8, 4) · 8 params each | saves 192 B each, 3.84 kB in all" in svg_boxes(svg)
    norms = [capture.model.parameters[2 + 6 * at : 4 + 6 * at] for at in range(20)]
    sizes = [(sum(parameter.gradient**2 for parameter in norm) / 8) ** 0.5 for norm in norms]
    tip = next(tip for tip in tooltips(svg) if tip.startswith("norm"))
    assert f"gradient (RMS): {min(sizes):.3g} to {max(sizes):.3g} each" in tip


@needs_shapes
def test_the_overview_is_the_model_at_a_glance(monkeypatch):
    model, shown = gpt2(12), []
    with record(model) as recording:
        graph = recording.trace(model.training_step())
    rasterize = Engine.rasterize
    monkeypatch.setattr(Engine, "rasterize", lambda *args: shown.append(svg_text(args[1])) or rasterize(*args))
    for one in (graph, recorded(nn.Linear(4, 1), X)):
        assert 350 <= Image.open(io.BytesIO(Picture(one, PictureOptions(), Engine()).overview())).width <= 480
    assert "GPT2Block ×12" in shown[0]


@given(st.text("ab._, ", max_size=200))
def test_wrapping_loses_no_letter(text):
    lines = wrap(text, 34, 44)
    assert "".join(lines).replace(" ", "") == text.replace(" ", "")
    assert all(len(line) <= 44 for line in lines)
