"""The ops of compiled and checkpointed code are recovered. The same model, run eagerly, is the oracle."""

import gc
import weakref
from collections import Counter
from functools import partial
from uuid import uuid4

import pytest
import torch
from helpers import Lit, Net, captured, drawn, mlp, needs_shapes, op_names, recorded, svg_boxes
from msgspec.structs import replace
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_graphviz import GraphError, check, diff
from lightning_graphviz.values.opaque import Opaque, limits_of
from lightning_graphviz.values.ops import LAYOUT, op_name
from lightning_graphviz.values.regions import splice

compiled = partial(torch.compile, backend="aot_eager")
reentrant = partial(checkpoint, use_reentrant=True)
X, CLASSES = torch.randn(5, 4), torch.tensor([0, 1, 2, 0, 1])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.left, self.right = nn.LayerNorm(4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = x + self.norm(x).relu()
        one, other = (self.left(x) + self.right(x)).split(2, -1)
        return x + torch.cat([one * other, other - one], -1)


def wiring(graph):
    """Each op with its module, its shapes and what it takes."""
    graph = splice(graph).graph
    graph.lint()
    names = [op_name(node.name) for node in graph.nodes]
    return Counter(
        (
            name,
            graph.call_of(node).path,
            node.shapes,
            node.slots,
            tuple(s if s is None else names[s] for s in node.inputs),
        )
        for name, node in zip(names, graph.nodes)
        if node.kind == "op"
    )


def regions_of(graph):
    return [(call.path, call.kind, call.region) for call in splice(graph).graph.calls if call.region]


@needs_shapes
def test_a_compiled_model_has_the_eager_ops_modules_shapes_and_lines():
    model = nn.Sequential(nn.Linear(4, 4), Block(), nn.Softmax(1))
    eager, graph = recorded(model, X), recorded(compiled(model), X)
    assert wiring(graph) == wiring(eager)
    lines = [{n.source for n in splice(g).graph.nodes if op_name(n.name) in ("Relu", "Cat")} for g in (eager, graph)]
    assert lines[0] == lines[1] and len(lines[0]) == 2
    assert op_names(graph) == ["CompiledFunction", "Sum"]
    assert graph.fingerprint == replace(graph, regions=()).fingerprint


@needs_shapes
def test_blocks_that_share_one_compiled_graph_keep_their_own_names():
    model = nn.Sequential(nn.Linear(4, 4), Block(), Block())
    eager = recorded(model, X)
    for block in model[1:]:
        block.compile(backend="aot_eager")
    graph = recorded(model, X)
    assert wiring(graph) == wiring(eager)
    assert regions_of(graph) == [("1", "Block", "compiled"), ("2", "Block", "compiled")]
    assert b"compiled" in drawn(graph)


@needs_shapes
def test_the_ops_inside_one_of_torch_s_layers_are_recovered():
    model = nn.Sequential(nn.Linear(4, 4), nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True))
    graphs = (splice(recorded(one, torch.randn(3, 5, 4))).graph for one in (model, compiled(model)))
    eager, graph = ([name for name in op_names(one) if name not in LAYOUT] for one in graphs)
    assert graph == eager


@needs_shapes
def test_writes_into_views_and_ops_that_the_compiler_merged():
    def run(m, x):
        hidden = m.one(x)
        hidden[:, 0] = 0
        return hidden.mean() + m.other(x).mean()

    model = Net(run, one=nn.Linear(4, 4), other=nn.Linear(4, 4))
    assert op_names(splice(recorded(compiled(model), X)).graph) == op_names(recorded(model, X))


@needs_shapes
def test_a_graph_break_makes_two_frames():
    def run(m, x):
        hidden = m.first(x).tanh()
        torch._dynamo.graph_break()
        return m.second(hidden).exp()

    model = Net(run, first=nn.Linear(4, 4), second=nn.Linear(4, 2))
    eager, model.function = recorded(model, X), compiled(run)
    graph = recorded(model, X)
    assert wiring(graph) == wiring(eager)
    assert drawn(graph).count(b">compiled code</text>") == 2


@needs_shapes
def test_results_that_the_loss_does_not_use_are_left_out():
    both = compiled(lambda m, x: (m.spare(x).sin(), m.used(x).cos()))
    model = Net(lambda m, x: both(m, x)[1], spare=nn.Linear(4, 2), used=nn.Linear(4, 2))
    names = {node.name for node in splice(recorded(model, X)).graph.nodes}
    assert {"CosBackward0", "used.weight"} <= names and names.isdisjoint({"SinBackward0", "spare.weight"})


@needs_shapes
def test_a_finding_marks_the_very_op_and_the_record_keeps_it():
    net = compiled(nn.Sequential(mlp(4, 3), nn.Softmax(1)))
    capture = captured(Lit(lambda m, x, _: F.cross_entropy(m.net(x), x[:, :3].argmax(1)), net=net))
    (finding,), graph = capture.findings, capture.graph()
    assert (finding.code, finding.subjects) == ("double-activation", ("net.1",))
    assert graph.nodes[finding.places[0][1]].name == "CompiledFunctionBackward"
    marked = [box for box in svg_boxes(drawn(capture)) if "double-activation" in box]
    assert len(marked) == 2 and "1 · Softmax" in marked[0]
    assert "read from its backward graph" in "".join(capture.limits) and Opaque.COMPILED.limit not in capture.limits
    with pytest.raises(GraphError, match="region"):
        replace(graph, regions=(replace(graph.regions[0], node=99),)).lint()


STEPS = {
    "missing-log": lambda out: F.nll_loss(out.softmax(1), CLASSES),
    "squashed-logits": lambda out: F.cross_entropy(out.sigmoid(), CLASSES),
    "broadcast-loss": lambda out: (out[:, :1] - X[:, 0]).pow(2).mean(),
    "batch-mixing": lambda out: F.mse_loss(out.softmax(0), X[:, :3]),
    "": lambda out: F.cross_entropy(out.sigmoid() + X[:, :3], CLASSES),
}


@needs_shapes
@pytest.mark.parametrize("code", STEPS)
def test_the_rules_on_structure_see_inside(code):
    net, loss_of = mlp(4, 3), STEPS[code]

    def step():
        return loss_of(net(X))

    expected = [finding.code for finding in check(net, step)]
    assert [finding.code for finding in check(net, compiled(step))] == expected == [code] * bool(code)


def test_a_constant_added_at_the_end_is_no_false_alarm():
    def shifted():
        squashed = net(X).sigmoid()
        return squashed + X[:, :3]

    net, logits = mlp(4, 3), compiled(shifted)
    assert not check(net, lambda: F.cross_entropy(logits(), CLASSES))


@needs_shapes
def test_a_compiled_loss_has_terms_and_reads_as_now_compiled():
    def run(m, x):
        out = m.net(x)
        return F.cross_entropy(out, CLASSES) + 0.25 * out.abs().mean()

    model = Net(run, net=mlp(4, 3))
    eager, model.function = recorded(model, X), compiled(run)
    graph = recorded(model, X)
    assert [(t.name, t.weight, t.trains) for t in graph.terms] == [(t.name, t.weight, t.trains) for t in eager.terms]
    assert [term.weight for term in graph.terms] == [1, 0.25]
    assert ["now compiled" in str(change) for change in diff(eager, graph).changes] == [True]


def test_without_the_private_api_it_stays_one_box(monkeypatch):
    monkeypatch.setattr("lightning_graphviz.capture.private.compiled_backward_nodes", lambda _: [])
    graph = recorded(compiled(mlp()), X)
    assert not graph.regions and list(limits_of(graph)) == [Opaque.COMPILED.limit]
    assert "compiled: its ops are hidden" in " ".join(svg_boxes(drawn(graph)))


@needs_shapes
def test_inductor_s_ops_outlast_its_backward_pass_and_its_cache(monkeypatch):
    monkeypatch.setattr(torch.compiler.config, "cache_key_tag", uuid4().hex)  # so that the cache is cold
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 3, bias=False))  # no C++ to compile
    fast = torch.compile(model)
    assert wiring(recorded(fast, X)) == wiring(recorded(model, X))
    fast(X).backward(torch.ones(5, 3))
    assert wiring(recorded(fast, X)) == wiring(recorded(model, X))
    torch.compiler.reset()
    counts = torch._dynamo.utils.counters["aot_autograd"]
    hits = counts["autograd_cache_hit"]
    assert wiring(recorded(torch.compile(model), X)) == wiring(recorded(model, X))
    assert counts["autograd_cache_hit"] == hits + 1


def stack(call):
    def step(m, x, y):
        x = m.first(x)
        for block in (*m.blocks, m.blocks[0]):
            x = call(block, x)
        return F.mse_loss(x[:, :1], y)

    return Lit(step, first=nn.Linear(4, 4), blocks=nn.ModuleList([Block(), Block()]))


def test_checkpointed_blocks_have_the_eager_graph():
    eager, capture = captured(stack(lambda block, x: block(x))).graph(), captured(stack(reentrant))
    graph = capture.graph()
    assert splice(graph).graph.fingerprint == eager.fingerprint != graph.fingerprint
    assert wiring(graph) == wiring(eager)
    assert all(node.source for node in splice(graph).graph.nodes if node.kind == "op")
    assert regions_of(graph) == [(f"blocks.{at}", "Block", "checkpointed") for at in (0, 1, 0)]
    assert Opaque.CHECKPOINTED.limit not in capture.limits


def test_a_checkpoint_inside_another_stays_a_box_and_no_block_is_kept_alive():
    outputs = []

    def outer(block, x):
        result = reentrant(block, x).tanh()
        outputs.append(weakref.ref(result))
        return result

    capture = captured(stack(lambda block, x: reentrant(outer, block, x)))
    assert op_names(splice(capture.graph()).graph).count("CheckpointFunction") == 3
    assert Opaque.CHECKPOINTED.limit in capture.limits
    gc.collect()
    assert not any(output() is not None for output in outputs)


@needs_shapes
@pytest.mark.parametrize("after", [torch.relu, lambda h: h.pow(2)])
def test_a_sum_before_a_difference_doubles_no_op(after):
    model = Net(lambda m, x: after(m.a(x) + m.b(x) - m.c(x)), **{name: nn.Linear(4, 4) for name in "abc"})
    assert Counter(op_names(splice(recorded(compiled(model), X)).graph)) == Counter(op_names(recorded(model, X)))


@needs_shapes
def test_labels_do_not_seem_to_feed_the_first_layer_of_a_compiled_step():
    model = Net(None, head=mlp())
    step = compiled(lambda head, x, y: F.mse_loss(head(x), y))
    graph = splice(captured(Lit(lambda m, x, y: step(m.net.head, x.sin(), y), net=model)).graph()).graph
    assert {op_name(graph.nodes[link.target].name) for link in graph.gradless.links} == {"MseLoss"}
