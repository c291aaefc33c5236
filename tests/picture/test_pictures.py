import random
import re
from collections import Counter
from pathlib import Path

import programs
import pytest
import torch
from helpers import (
    Block,
    Lit,
    Net,
    Stack,
    captured,
    drawn,
    edited,
    mlp,
    needs_constants,
    needs_shapes,
    recorded,
    svg_boxes,
    svg_text,
)
from hypothesis import given
from hypothesis import strategies as st
from picture_checks import tooltips, within_budget
from torch import nn

from lightning_graphviz import GraphError, trace
from lightning_graphviz.picture.engine import Engine
from lightning_graphviz.picture.fold import Budget, fold
from lightning_graphviz.picture.marks import Marks
from lightning_graphviz.picture.outline import Outline
from lightning_graphviz.picture.quoting import markup
from lightning_graphviz.picture.view import make_view
from lightning_graphviz.values.inferred_modules import with_modules
from lightning_graphviz.values.repeats import Stretch, find_repeats

X = torch.randn(2, 4)


@given(programs.models, st.integers(1, 70), st.booleans())
def test_every_op_is_in_one_box_and_every_edge_is_drawn(model, boxes, with_record):
    x = torch.randn(3, 3)
    graph = recorded(model, x) if with_record else with_modules(trace(model(x).sum(), model))
    view = make_view(fold(Outline(graph, Marks()), Budget(boxes, 3200, 3200)), "")
    assert len(view.boxes) <= boxes
    assert sorted(node for box in view.boxes for node in box.part.nodes) == list(range(len(graph.nodes)))
    box_of = {node: box.part.id for box in view.boxes for node in box.part.nodes}
    real = {(box_of[s], box_of[t]) for t, node in enumerate(graph.nodes) for s in node.inputs if s is not None}
    assert {edge[:2] for edge in view.edges} == {(a, b) for a, b in real if a != b}
    for box in view.boxes + view.frames:  # only equal things are folded together
        ops = [
            [graph.nodes[n].name for item in turn for n in item.nodes if n in box.part.tree.outline.rank]
            for turn in box.part.turns
        ]
        assert all(turn == ops[0] for turn in ops)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=40), st.integers(2, 30))
def test_a_planted_repeat_is_found(body, turns):
    sequence = ["start", *body * turns, "end"]
    (stretch,) = find_repeats(sequence)
    assert stretch == Stretch(1, len(sequence) - 1, stretch.period)
    assert len(body) % stretch.period == 0


@needs_shapes
def test_a_small_model_shows_every_op():
    svg = drawn(recorded(Net(lambda m, x: m.net(x).sin() * 2, net=mlp()), X))
    assert [box.split(" | ")[0] for box in svg_boxes(svg)] == [
        *("input", "0 · Linear", "1 · Tanh", "2 · Linear", "Sin", "× 2", "Sum", "loss")
    ]
    assert "(2, 8) · 40 params" in svg_boxes(svg)[1]
    assert {"Net · loss", "trained", "output"} <= {line.strip() for line in svg_text(svg).splitlines()}


@pytest.mark.parametrize(
    "edit",
    [
        lambda block: block.mlp.__setitem__(1, nn.ReLU()),
        lambda block: block.mlp.__setitem__(1, nn.GELU("tanh")),
        lambda block: setattr(block, "mlp", Block(hidden=9).mlp),
        lambda block: block.norm.requires_grad_(False),
        lambda block: setattr(block, "join", lambda x, y: y),
        lambda block: setattr(block, "join", lambda x, y: x.detach() + y),
        lambda block: setattr(block, "join", lambda x, y: y + y),
        lambda block: setattr(block, "spare", nn.Linear(1, 1)),
    ],
)
@pytest.mark.parametrize("at", [0, 7])
def test_a_block_that_differs_is_never_folded(edit, at):
    text = svg_text(drawn(recorded(edited(Stack(20), lambda model: edit(model.layers[at])), X)))
    assert sorted(map(int, re.findall(r"Block ×(\d+)", text))) == sorted(filter(None, [at, 19 - at]))


def test_loops_that_no_module_marks_roll_up():
    w, inputs, h = nn.Parameter(torch.randn(3, 3)), torch.randn(1000, 3, requires_grad=True), torch.zeros(3)
    for t in range(1000):
        h = (w @ h + inputs[t]).tanh()
    svg = drawn(trace(h.sum()))
    assert "Loop ×1000" in svg_text(svg)
    assert len(svg_boxes(svg)) == 6

    y = w * 1
    for _ in range(300):  # a midpoint solver: its ops repeat sooner than its wiring does
        y = y + 0.1 * (y + 0.05 * y.sin()).sin()
    assert "Loop ×300" in svg_text(drawn(trace(y.sum())))


def test_a_wide_fan_rolls_up():
    arms = nn.ModuleList(nn.Linear(4, 1) for _ in range(200))
    svg = drawn(recorded(Net(lambda m, x: torch.cat([arm(x).relu() for arm in m.arms]), arms=arms), X))
    assert "Linear ×200" in svg_text(svg)
    assert len(svg_boxes(svg)) == 6


@pytest.mark.parametrize("reach", [3, 3000])
def test_a_graph_without_structure_keeps_the_budget(reach):
    rng, values = random.Random(0), [torch.ones(2, requires_grad=True)]
    for _ in range(3000):
        op = rng.choice([torch.add, torch.mul, torch.maximum, torch.atan2])
        values.append(op(values[-1], rng.choice(values[-reach:])))
    svg = drawn(trace(values[-1].sum()))
    assert within_budget(svg)
    assert len(svg_boxes(svg)) >= 8


def test_a_wide_fan_of_unequal_branches_with_long_names_keeps_the_budget():
    arms = nn.ModuleDict({f"{'long_' * 40}{'abcdefgh'[i % 8] * i}": nn.Linear(4, i + 1) for i in range(50)})
    assert within_budget(drawn(recorded(Net(lambda m, x: torch.cat([a(x) for a in m.arms.values()], 1), arms=arms), X)))


def test_frozen_and_unreached_modules_are_greyed():
    frozen = {name: nn.Linear(4, 4).requires_grad_(False) for name in ("before", "after")}
    model = Net(lambda m, x: m.after(m.live(m.before(x))), live=nn.Linear(4, 4), spare=nn.Linear(4, 2), **frozen)
    svg = drawn(recorded(model, X))
    notes = {box.split(" ")[0]: box.rpartition(" · ")[2] for box in svg_boxes(svg)}
    assert (notes["before"], notes["after"], notes["spare"]) == ("frozen", "frozen", "not reached")
    assert svg.count(b'fill="#e6e6e6"') == 4  # and the legend's


@needs_constants
def test_saved_memory_counts_a_storage_once_and_no_parameter():
    inner = Net(lambda m, x: m.fc(x.sin() * x.cos().detach() * 0 + x), fc=nn.Linear(250, 250))
    graph = recorded(nn.Sequential(inner), torch.randn(1, 250, requires_grad=True))
    # Sin saves x, Mul the cosine, and Linear its input: 1 kB each. The 250 kB of weights are left out.
    assert "saved for backward: 3.01 kB" in next(tip for tip in tooltips(drawn(graph)) if tip.startswith("0 · Net"))
    x = torch.randn(250, requires_grad=True)
    assert trace(x.sin() + x.view(5, 50).cos().sum()).storages == (1000,)


def test_module_depth_budget_and_complete():
    graph = recorded(Stack(12), X)
    one = svg_boxes(drawn(graph, module="layers.3.mlp"))
    assert [box.split(" | ")[0] for box in one] == ["input", "0 · Linear", "1 · GELU", "2 · Linear", "output"]
    assert "layers.0–11 · Block ×12" in [box.split(" | ")[0] for box in svg_boxes(drawn(graph, depth=1))]
    assert any(box.startswith("mlp · Sequential") for box in svg_boxes(drawn(graph, depth=2)))
    assert len(svg_boxes(drawn(graph, max_boxes=4))) <= 4
    assert len(svg_boxes(drawn(graph, max_boxes=200))) == 12 * 5 + 5
    assert len(svg_boxes(drawn(graph, complete=True))) == graph.ops + 2 * graph.leaves + 1


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("a.jpg", {}, "end it in one of .json"),
        ("a.svg", {"modul": "x"}, "no option 'modul'"),
        ("a.svg", {"module": "layer.1"}, "no module 'layer.1'; try layers.1"),
        ("a.svg", {"depth": 0}, "depth must be"),
        ("a.svg", {"complete": True, "depth": 1}, "takes no depth"),
        ("a.json", {"depth": 1}, "takes no options"),
    ],
)
def test_bad_options(path, options, message):
    with pytest.raises(GraphError, match=message):
        recorded(Stack(2), X).save(path, **options)
    assert not Path(path).exists()


@pytest.mark.parametrize(
    ("suffix", "start"), [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("dot", b"digraph"), ("json", b"{")]
)
def test_formats(suffix, start):
    recorded(mlp(), X).save(Path("new földer") / f"a b.{suffix}")
    assert Path(f"new földer/a b.{suffix}").read_bytes().startswith(start)


@pytest.mark.parametrize("name", ["<script>a</script>", '"];', "a\\N\\", "&lt; & é 層", "]]>", "a:b"])
@pytest.mark.parametrize("engine", ["dot", "pygraphviz"])
def test_names_stay_text(name, engine, monkeypatch, dot):
    if engine == "pygraphviz":
        monkeypatch.setenv("PATH", "")
    parts = nn.ModuleDict({name: nn.Linear(4, 4), "\x1b\n" + "x" * 40_000: nn.Linear(4, 4)})
    graph = recorded(Net(lambda m, x: sum(part(x) for part in m.parts.values()), parts=parts), X)
    svg = drawn(graph)
    assert within_budget(svg)
    assert f"parts.{name} · Linear" in svg_text(svg)
    assert any(f"parts.{name}.weight" in tip for tip in tooltips(svg) if tip)
    assert f"parts.{name}.weight" in svg_text(drawn(graph, complete=True))


def test_colour_by_gradient_shows_it_vanish():
    net = nn.Sequential(*(layer for _ in range(10) for layer in (nn.Linear(4, 4), nn.Sigmoid())), nn.Linear(4, 1))
    svg = drawn(captured(Lit(net=net)), color="gradient")
    sizes = [float(size) for box in svg_boxes(svg) for size in re.findall(r"gradient (\S+)", box)]
    assert len(sizes) == 11
    assert sizes[0] < 1e-6 * sizes[-1]
    fills = Counter(re.findall(rb'<path fill="(#\w+)"', svg))
    assert {b"#ffffcc", b"#225ea8"} <= set(fills)


@needs_constants
def test_colour_by_memory():
    graph = recorded(mlp(4, 1000, 1), X)
    assert [box.rpartition(" | ")[2] for box in svg_boxes(drawn(graph, color="memory"))[1:3]] == [
        "saves 32 B",
        "saves 8 kB",
    ]


def test_a_name_that_looks_like_an_entity_stays_text():
    name = "&nbsp;&unknown;&#1;"
    svg = drawn(recorded(Net(lambda m, x: getattr(m, name)(x), **{name: nn.Linear(4, 4)}), torch.ones(1, 4)))
    assert name in svg_text(svg)


@pytest.mark.parametrize("text", ["]", "a]]>"])
def test_a_bracket_does_not_end_a_label(text, dot):
    assert "]" not in markup(text)  # not every Graphviz trips over it
    assert svg_text(Engine().render(f"digraph {{ a [label=<<b>{markup(text)}</b>>] }}", ["svg"])["svg"]) == text


@needs_constants
def test_a_constant_stands_on_its_side_of_a_division():
    x = torch.ones(2, requires_grad=True)
    boxes = svg_boxes(drawn(trace(torch.div(3, x / 2).sum())))
    assert [box.split(" | ")[0] for box in boxes if "÷" in box] == ["÷ 2", "3 ÷"]


def test_with_few_boxes_the_module_with_a_finding_is_opened_first():
    small = Net(lambda m, x: m.inner(x), inner=Net(lambda m, x: m.fc(x).round().sin(), fc=nn.Linear(4, 4)))
    large = nn.Sequential(*(mlp(4, width, 4) for width in range(5, 15)))
    capture = captured(Lit(net=nn.Sequential(small, large, nn.Linear(4, 1))))
    for most in range(14, 19):  # some of these have room for either module, but not for both
        boxes = svg_boxes(drawn(capture, max_boxes=most))
        assert [box for box in boxes if box.startswith("Round") and "zero-gradient" in box]
