"""The way from the batch, through frozen and no-grad modules, into the graph."""

import gc
import weakref

import pytest
import torch
from helpers import Lit, captured, drawn, gan, mlp, needs_shapes, recorded, svg_boxes, svg_text
from msgspec.structs import replace
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import Capture, GraphError, load, record, trace, watch
from lightning_graphviz.outputs.page.scene import Scene
from lightning_graphviz.picture.engine import Engine
from lightning_graphviz.values.nodes import Gradless, Link
from lightning_graphviz.values.ops import op_name


def frozen(module):
    return module.requires_grad_(False)


def links(graph):
    """`->` and `-|` were seen; `~>` and `~|` lead through plain ops. A bar is a stopped gradient."""
    names = [graph.call_of(node).path or op_name(node.name) for node in graph.nodes]
    names += [one.name or one.kind for one in graph.gradless.stand_ins]
    return {
        f"{names[link.source]} {'~' if link.indirect else '-'}{'|' if link.stopped else '>'} {names[link.target]}"
        for link in graph.gradless.links
    }


def graph_of(step, **parts):
    parts = {"backbone": frozen(mlp(4, 8, 4)), "head": nn.Linear(4, 4), "other": nn.Linear(4, 4), **parts}
    model = nn.ModuleDict(parts)
    with record(model) as recording:
        loss = step(model, torch.randn(8, 4))
    return recording.trace(loss)


@needs_shapes
def test_a_frozen_backbone_stands_between_the_batch_and_its_head():
    def step(m, x, y):
        return F.mse_loss(m.head(m.backbone(x).view(8, 2, 4)[:, 0]), y)

    graph = captured(Lit(step, backbone=frozen(mlp(4, 8, 8)), head=nn.Linear(4, 1))).graph()
    assert links(graph) == {"batch[0] -> backbone", "backbone -> head", "batch[1] -> MseLoss"}
    svg = drawn(graph)
    assert set(svg_boxes(svg)) > {
        "batch[0] | (8, 4)",
        "batch[1] | (8, 1)",
        "backbone · Sequential | (8, 8) · 112 params · frozen",
    }
    assert "3 ops and 2 leaves" in svg_text(svg)
    assert "no gradient" in svg_text(svg)
    assert "stopped" not in svg_text(svg)


def test_a_detached_fake_is_a_stopped_gradient_and_an_unused_entry_has_no_box():
    critic, generator = captured(gan()).graphs
    assert links(critic) == {"generator -| critic.0", "batch[0] -> critic.0"}
    assert "gradient stopped" in svg_text(drawn(critic))
    assert generator.gradless == Gradless()


@needs_shapes
def test_under_watch_the_outermost_arguments_are_the_batch_and_a_teacher_need_not_be_in_the_model():
    student, teacher, x = nn.Sequential(nn.Linear(4, 2)), nn.Bilinear(4, 4, 2), torch.randn(8, 4)
    with watch(student, logdir="run"):
        with torch.no_grad():
            goal = teacher(x, x)
        F.mse_loss(student(x), goal).backward()
    assert links(load("run").graph()) == {"input1 -> Bilinear", "input1 -> 0", "Bilinear -> MseLoss"}


def under_no_grad(m, x):
    with torch.no_grad():
        goal = m.other(x)
    return F.mse_loss(m.head(x), goal)


def detached_within_the_graph(m, x):
    z = m.other(x)
    return F.mse_loss(m.head(z), z.detach())


def written_over(m, x):
    features = m.backbone(x)
    features.copy_(torch.ones(8, 4))
    return m.head(features).sum()


def beside_the_argument(m, _x):
    rows = torch.randn(8, 8)
    return F.mse_loss(m.head(rows[:, :4]), rows[:, 4:])


@needs_shapes
@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (under_no_grad, {"input -> other", "input -> head", "other -| MseLoss"}),
        (detached_within_the_graph, {"input -> other", "other -| MseLoss"}),
        (written_over, {"input -> backbone", "input -> head"}),
        (beside_the_argument, {"input -> head"}),
    ],
)
def test_links_follow_memory(step, expected):
    assert links(graph_of(step)) == expected


def pooled(m, x):
    h = m.backbone(x)
    h = h.mean(0)
    return m.head(h).sum()


def pooled_in_line(m, x):
    return m.head(m.backbone(x).mean(0)).sum()


def bootstrapped(m, x):
    with torch.no_grad():
        goal = 1 + 0.9 * m.backbone(x)
    return F.mse_loss(m.head(x), goal)


def one_of_two_losses(m, x):
    goal, out = m.backbone(x) * 2, m.head(x)
    return F.mse_loss(out, goal) + F.l1_loss(out, torch.ones(8, 4))


def through_a_method(m, x):
    def encode():
        return m.backbone(x) * 2

    return m.head(encode() + torch.randn(4)).sum()


@pytest.mark.parametrize(
    ("step", "taker"),
    [
        (pooled, "head"),
        (pooled_in_line, "head"),
        (bootstrapped, "MseLoss"),
        (through_a_method, "head"),
        (one_of_two_losses, "MseLoss"),
    ],
)
def test_plain_ops_are_bridged_by_an_edge_that_says_so(step, taker):
    graph = graph_of(step)
    assert {link for link in links(graph) if link.startswith("backbone")} == {f"backbone ~> {taker}"}
    assert "via other ops" in svg_text(drawn(graph))


def only_its_form(m, x):
    h = m.backbone(x)
    return m.head(torch.randn_like(h) * h.shape[0]).sum()


def replaced_in_a_branch(m, x):
    h = m.backbone(x)
    if x.ndim:
        h = torch.ones(4)
    return m.head(h * 2).sum()


def freed_and_its_address_reused(m, x):
    m.backbone(x)
    return m.head(torch.ones(8, 4)).sum()


@pytest.mark.parametrize("step", [only_its_form, replaced_in_a_branch, freed_and_its_address_reused])
def test_no_edge_is_guessed(step):
    assert {link for link in links(graph_of(step)) if "backbone" in link} == {"input -> backbone"}


def test_no_tensor_or_memory_is_kept():
    model = nn.Sequential(frozen(nn.Linear(4, 4)), nn.Linear(4, 1))
    gc.disable()
    try:
        with record(model):
            x = torch.randn(8, 4)
            made = [x, model[0](x), model(x)]
            alive = [weakref.ref(one) for tensor in made for one in (tensor, tensor.untyped_storage())]
            del x, made
            assert [ref() for ref in alive] == [None] * 6
    finally:
        gc.enable()


def test_the_record_stays_small_and_the_graph_as_it_was():
    def rollout(m, x):
        for _ in range(200):
            x = m.backbone(x)
        return m.head(x).sum()

    deep = frozen(nn.Sequential(*(nn.Linear(4, 4) for _ in range(80))))
    assert [one.name for one in graph_of(rollout).gradless.stand_ins] == ["input", "backbone"]
    model, x = nn.Sequential(deep, nn.Linear(4, 1)), torch.randn(8, 4)
    graph = recorded(model, x)
    assert [one.name for one in graph.gradless.stand_ins] == ["input", "0"]
    assert graph.fingerprint == trace(model(x).sum(), model).fingerprint
    with pytest.raises(GraphError, match="a link"):
        replace(graph, gradless=Gradless(links=(Link(0, 99),))).lint()


def test_the_page_finds_a_node_by_its_index_in_the_record():
    graph = graph_of(under_no_grad)
    at = next(at for at, node in enumerate(graph.nodes) if op_name(node.name) == "MseLoss")
    shown = Scene.of_loss(Capture((graph,), graph.model), None, "kind", Engine()).show(None, f"node:{at}")
    assert shown["parts"][shown["focus"]]["title"] == "MseLoss"


def test_another_slice_of_the_same_text_is_not_the_input():
    net, text = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)), torch.randint(9, (100,))
    with record(net) as recording:
        graph = recording.trace(F.cross_entropy(net(text[:16]), text[1:17]))
    assert links(graph) == {"input -> 0"}


def test_only_the_call_whose_result_was_used_has_an_edge_and_it_is_labelled_no_grad():
    def step(m, x):
        with torch.no_grad():
            action, _ = m.head(x).argmax(1, keepdim=True), m.other(x)
        return m.head(x).gather(1, action).mean() + m.other(x).square().mean()

    graph = graph_of(step)
    assert links(graph) == {"input -> head", "input -> other", "head ~| Gather"}
    assert "run under no_grad" in svg_text(drawn(graph))
    assert "not trained by this loss" not in svg_text(drawn(graph))


def test_a_value_is_followed_through_a_buffer_that_it_was_written_into():
    def step(m, x):
        buffer = torch.zeros(2, 8, 4)
        buffer[1] = m.backbone(x)
        return m.head(buffer).sum()

    assert links(graph_of(step)) == {"input -> backbone", "backbone -> head"}
