import copy
import gc
import pickle
import sys
import threading
import weakref

import programs
import pytest
import torch
from helpers import Net, drawn, mlp, needs_shapes, op_names, recorded, svg_boxes
from hypothesis import given
from lightning_fabric import Fabric
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_graphviz import GraphError, load, record, trace
from lightning_graphviz.capture.inventory import Inventory


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def places(graph):
    return [
        (name, graph.call_of(n).path) for name, n in zip(op_names(graph), (n for n in graph.nodes if n.kind == "op"))
    ]


@needs_shapes
def test_ops_have_shapes_dtypes_and_signed_attributes():
    graph = trace(leaf(2, 3).double().softmax(-1))
    softmax = graph.nodes[-2]
    assert (softmax.name, softmax.shapes, softmax.dtypes) == ("SoftmaxBackward0", ((2, 3),), ("float64",))
    assert softmax.attrs == (("dim", -1),)


def test_edges_are_ordered_repeated_and_know_their_output():
    x = leaf(4)
    first, second = x.chunk(2)
    nodes = trace(torch.ones(2) / (second - first) + first * first).nodes
    by_name = {node.name: node for node in nodes}
    assert by_name["SubBackward0"].slots == (1, 0)
    assert by_name["MulBackward0"].inputs == (1, 1)
    assert by_name["DivBackward0"].inputs == (None, 2)


@given(programs.programs)
def test_the_graph_is_what_a_plain_walk_finds(program):
    loss = sum(value.sum() for value in programs.run(program, programs.leaves().values())[-2:])
    found, stack, edges = {loss.grad_fn}, [loss.grad_fn], 0
    while stack:
        sources = [fn for fn, _ in stack.pop().next_functions if fn is not None]
        edges += len(sources)
        stack += set(sources) - found
        found.update(sources)
    graph = trace(loss)
    graph.lint()
    names = [node.name if node.kind == "op" else "AccumulateGrad" for node in graph.nodes[:-1]]
    assert sorted(names) == sorted(type(fn).__name__ for fn in found)
    assert sum(map(len, graph.consumers())) == edges + 1
    assert len(set(graph.ids())) == len(graph.nodes)


def test_tied_parameters_are_one_leaf_with_aliases():
    model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
    model[1].weight = model[0].weight
    graph = trace(model(leaf(1, 3)).sum(), model)
    leaves = {(node.kind, node.name, node.aliases) for node in graph.nodes if not node.inputs}
    assert leaves == {("parameter", "0.weight", ("1.weight",)), ("leaf", "", ())}


def test_outputs_in_containers_views_and_leaves():
    x = leaf(2, 3)
    graph = trace({"flat": x.sin().view(6), "more": [x, torch.ones(1), "text", None]})
    rim = [(node.kind, node.name, node.shape) for node in graph.nodes if node.kind in ("output", "base")]
    assert rim == [("base", "", (2, 3)), ("output", "flat", (6,)), ("output", "more", (2, 3)), ("output", "more", (1,))]
    assert graph.leaves == 1


@needs_shapes
def test_custom_function_with_a_variable_and_a_non_differentiable_output():
    class Pick(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.variable = x
            return x * 2, x.argsort()

    graph = trace(Pick.apply(leaf(3))[0])
    assert (graph.ops, graph.leaves, graph.nodes[1].shapes) == (1, 1, ((3,), None))


def test_double_backward():
    x = leaf(3)
    (slope,) = torch.autograd.grad(x.tanh().sum(), x, create_graph=True)
    assert op_names(trace(slope.sum())) == ["Tanh", "TanhBackward", "Sum"]


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
@pytest.mark.filterwarnings("ignore:.*nested")
def test_nested_and_sparse_tensors(layout):
    nested = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(4, 3)], layout=layout, requires_grad=True)
    graph = trace([nested.relu(), torch.sparse.mm(torch.eye(3).to_sparse().requires_grad_(), leaf(3, 3))])
    graph.save("graph.json")
    assert load("graph.json").graphs[0].nodes == graph.nodes
    assert graph.leaves == 3


def test_no_side_effects():
    block = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4))
    model, unpacked = nn.ModuleList([block, nn.LazyLinear(2)]), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: [t], lambda packed: unpacked.append(1) or packed[0]):
        start = leaf(3, 4).exp()
    out = checkpoint(block, start, use_reentrant=False).exp()
    out.add_(1)  # spoils what Exp saved
    state, random = copy.deepcopy(block.state_dict()), torch.get_rng_state()
    trace(out, model)
    assert not unpacked
    assert torch.equal(random, torch.get_rng_state())
    assert all(torch.equal(state[name], value) for name, value in block.state_dict().items())


def test_a_subclass_is_never_asked():
    asked = []

    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            asked.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    model = nn.ParameterDict({"weight": nn.Parameter(torch.ones(4).as_subclass(Spy))})
    x, unused = (torch.ones(4).as_subclass(Spy).requires_grad_() for _ in range(2))
    outputs = [(model["weight"] * x).view(2, 2), unused]
    asked.clear()
    graph = trace(outputs, model)
    assert not asked
    assert (graph.leaves, graph.model.parameters[0].shape) == (3, (4,))


def test_fabrics_wrapper_is_left_out_of_paths():
    model = mlp()
    wrapped = Fabric(accelerator="cpu", devices=1).setup(model)
    loss = wrapped(leaf(2, 4)).sum()
    assert trace(loss, wrapped) == trace(loss, model)


def test_a_parameter_with_many_aliases_has_each_once():
    shared = nn.Linear(1, 1, bias=False)
    inventory = Inventory(nn.ModuleList([shared] * 20_000))
    assert inventory.parameters[id(shared.weight)].names == [f"{number}.weight" for number in range(20_000)]


def test_a_traced_custom_function_can_be_freed():
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

    out = Twice.apply(leaf(2))
    trace(out)
    alive = weakref.ref(type(out.grad_fn))
    del out, Twice
    gc.collect()
    assert alive() is None


def test_a_graph_is_frozen_and_keeps_nothing_alive():
    model, x = mlp(), leaf(2, 4)
    with record(model) as recording:
        loss = model(x).sum()
    graph, alive = recording.trace(loss), weakref.ref(x)
    del x, loss
    gc.collect()
    assert alive() is None
    assert b"torch" not in pickle.dumps(graph)
    with pytest.raises(AttributeError):
        graph.nodes[0].name = "other"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([0.5], r"no tensor in the float.*item\(\)"),
        ([{"loss": None}], "no tensor in the dict"),
        ([torch.ones(1)], "no output requires a gradient.*no_grad.*detach.*frozen"),
        ([leaf(1), {"w": 1}], "model must be a torch.nn.Module, not a dict"),
    ],
)
def test_bad_input_names_the_cause(arguments, message):
    with pytest.raises(GraphError, match=message):
        trace(*arguments)


def test_a_graph_shows_itself_in_jupyter():
    assert svg_boxes(trace(leaf(3).sin().sum())._repr_svg_())[-1] == "loss | scalar"


def test_nested_and_reused_modules():
    model = Net(lambda m, x: m.act(m.inner(m.act(x).sin())), inner=nn.Sequential(nn.LayerNorm(4)), act=nn.ReLU())
    graph = recorded(model, leaf(2, 4))
    assert places(graph) == [("Relu", "act"), ("Sin", ""), ("LayerNorm", "inner.0"), ("Relu", "act"), ("Sum", "")]
    assert [(c.path, c.kind) for c in graph.calls[1:]] == [
        ("act", "ReLU"),
        ("inner", "Sequential"),
        ("inner.0", "LayerNorm"),
        ("act", "ReLU"),
    ]


def test_checkpointing_keeps_modules_or_says_that_it_hides_them():
    def graph_of(**how):
        model = Net(lambda m, x: checkpoint(m.block, x, **how) if how else m.block(x), block=mlp())
        return recorded(model, leaf(2, 4))

    assert places(graph_of(use_reentrant=False)) == places(graph_of())
    reentrant = graph_of(use_reentrant=True)
    assert places(reentrant) == [("CheckpointFunction", "block"), ("Sum", "")]
    assert "checkpointed: its ops are hidden" in svg_boxes(drawn(reentrant))[0]


@pytest.mark.filterwarnings("ignore:.*jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_script_modules():
    graph = recorded(nn.Sequential(torch.jit.script(mlp()), nn.ReLU()), torch.randn(2, 4))
    assert {path for _, path in places(graph)[:-2]} == {"0"}
    assert graph.calls[1].kind == "Sequential"
    assert {node.name for node in graph.nodes if node.kind == "parameter"} >= {"0.0.weight", "0.2.bias"}


def test_a_module_that_raises_and_another_thread_do_not_confuse_the_record():
    model = Net(lambda m, x: x, broken=nn.Linear(9, 9), act=nn.ReLU())
    with record(model) as recording:
        with pytest.raises(RuntimeError):
            model.broken(leaf(2))
        thread = threading.Thread(target=lambda: [model.act(leaf(2)) for _ in range(50)])
        thread.start()
        thread.join()
        loss = model.act(leaf(2).sin()).sum()
    assert places(recording.trace(loss)) == [("Sin", ""), ("Relu", "act"), ("Sum", "")]


def test_recording_keeps_the_transformer_fast_path(monkeypatch):
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 5, 8)
    fused, calls = torch._transformer_encoder_layer_fwd, []
    monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", lambda *args: calls.append(1) or fused(*args))
    with torch.no_grad():
        plain = layer(x)
        with record(layer):
            assert torch.equal(layer(x), plain)
    assert len(calls) == 2


def test_a_backward_hook_leaves_no_op():
    model = mlp()
    plain = trace(model(leaf(2, 4)), model)
    model[0].register_full_backward_hook(lambda *_: None)
    assert trace(model(leaf(2, 4)), model).nodes == plain.nodes


def test_source_lines():
    model = mlp()
    with record(model, source_lines=True) as recording:
        loss, line = model(torch.ones(1, 4)).sum(), sys._getframe().f_lineno
    sources = {node.source for node in recording.trace(loss).nodes if node.kind == "op"}
    assert sources == {f"tests/capture/test_trace.py:{line}"}
