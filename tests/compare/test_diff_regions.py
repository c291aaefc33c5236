"""Compiled and checkpointed code is compared by its ops, where both sides show them."""

import pytest
import torch
from helpers import Net, adam, drawn, needs_shapes
from models import gpt2, llama
from msgspec.structs import replace
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_graphviz import diff, watch

X = torch.randn(3, 4)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def eager(block):
    return block


def compiled(block):
    return torch.compile(block, backend="aot_eager")


def checkpointed(block):
    return lambda x: checkpoint(block, x, use_reentrant=True)


def trained(model, loss):
    with watch(model, optimizer := adam(model), "runs") as run:
        for _ in range(3):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()
    return run.capture


def run(wrap, act=nn.ReLU, x=X, weight=0.5):
    stem, block = nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 8), act(), nn.Linear(8, 1))
    call = wrap(block)

    def loss():
        out = call(stem(x))
        fit, size = out.pow(2).mean(), out.abs().mean()
        return fit + weight * size

    return trained(nn.ModuleDict({"stem": stem, "block": block}), loss)


def without_regions(capture):
    return replace(capture, graphs=tuple(replace(graph, regions=()) for graph in capture.graphs))


def told(a, b):
    return [change.message for change in diff(a, b).changes]


def unseen(a, b):
    return [note for note in diff(a, b).notes if "could not be compared" in note]


@needs_shapes
@pytest.mark.parametrize("wrap", [compiled, checkpointed])
def test_an_edit_inside_is_a_change_under_the_same_fingerprint(wrap):
    relu, tanh = run(wrap), run(wrap, nn.Tanh)
    assert relu.fingerprint == tanh.fingerprint
    assert (told(relu, tanh), unseen(relu, tanh)) == (["block.1: Relu → Tanh"], [])
    assert drawn(diff(relu, tanh))
    assert told(relu, run(wrap, x=X[:1])) == []


@pytest.mark.parametrize("wrap", [compiled, checkpointed])
def test_ops_that_a_side_does_not_show_are_said_to_be_unknown(wrap):
    seen = run(wrap)
    hidden = without_regions(seen)
    for a, b in ((seen, hidden), (hidden, seen), (hidden, hidden)):
        assert told(a, b) == []
        (note,) = unseen(a, b)
        assert note.startswith(f"the ops of {wrap.__name__} code in ")


@needs_shapes
def test_another_backend_is_the_same():
    def layer(backend):
        torch.compiler.reset()
        model = torch.compile(nn.TransformerEncoderLayer(8, 2, 16), backend=backend)
        return trained(model, lambda: model(torch.randn(5, 3, 8)).mean())

    a, b = layer("aot_eager"), layer("aot_eager_decomp_partition")
    assert a.graph().regions[0].nodes != b.graph().regions[0].nodes
    assert (told(a, b), unseen(a, b)) == ([], [])


@needs_shapes
@pytest.mark.parametrize("build", [gpt2, llama])
def test_compiling_the_whole_in_place_of_each_block_is_one_change(build):
    def language_model(whole):
        torch.compiler.reset()
        model, tokens = build(2).net, torch.randint(9, (2, 5))
        (blocks,) = (module for module in model.modules() if isinstance(module, nn.ModuleList))
        for part in [model] if whole else blocks:
            part.compile(backend="aot_eager")
        return trained(model, lambda: model(input_ids=tokens, labels=tokens, use_cache=False).loss)

    assert [change.kind for change in diff(language_model(False), language_model(True)).changes] == ["hidden"]


def test_the_order_in_which_a_compiler_takes_its_inputs_is_no_change():
    graph = without_regions(run(compiled)).graph()
    nodes = (replace(node, inputs=node.inputs[::-1]) if "Compiled" in node.name else node for node in graph.nodes)
    reordered = replace(graph, nodes=tuple(nodes))
    assert reordered.fingerprint != graph.fingerprint
    assert told(graph, reordered) == []


def test_compiled_ops_are_not_compared_with_eager_ones():
    a, b = run(eager), run(compiled, nn.Tanh)
    assert told(a, b) == ["block: now compiled"]
    assert len(unseen(a, b)) == 1


def test_checkpointed_ops_are_compared_with_eager_ones():
    result = diff(run(eager), run(checkpointed, nn.Tanh))
    assert [change.message for change in result.changes] == [
        "block: now checkpointed; it still reaches the loss",
        "block.1: Relu → Tanh",
    ]
    assert drawn(result)


@needs_shapes
def test_only_a_constant_outside_is_known_to_be_a_setting():
    def scaled(factor):
        return lambda: Net(lambda _, x: factor * x)

    result = diff(run(checkpointed, scaled(3)), run(checkpointed, scaled(5), weight=0.25))
    assert [setting.message for setting in result.settings] == ["weight of size: 0.5 → 0.25"]
    assert [note for note in result.notes if "3 → 5" in note and "may be data" in note]


@needs_shapes
def test_a_sweep_keeps_runs_apart_that_differ_in_compiled_code(cli):
    relu, tanh = run(compiled), run(compiled, nn.Tanh)
    for name, capture in {"a": without_regions(relu), "b": without_regions(relu), "relu": relu, "tanh": tanh}.items():
        replace(capture, run=name).save(f"logs/{name}/graphs/step=0/capture.json")
    printed = cli("runs", "logs", "--json")
    assert printed.status == 1
    assert [group["runs"] for group in printed.json["groups"]] == [["a", "b", "relu"], ["tanh"]]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("build", [gpt2, llama])
def test_checkpointing_under_lora_adds_no_op(build, reentrant):
    import peft  # it takes seconds

    def lora(checkpointing):
        model, tokens = build(2).net, torch.randint(9, (2, 5))
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
            model.enable_input_require_grads()
        config = peft.LoraConfig(r=2, init_lora_weights=False, fan_in_fan_out=build is gpt2)
        model = peft.get_peft_model(model, config).train()
        return trained(model, lambda: model(input_ids=tokens, labels=tokens, use_cache=False).loss)

    result = diff(lora(False), lora(True))
    assert (result.ops_added, result.ops_removed) == (0, 0)
    assert [change.message.partition(": ")[2] for change in result.changes] == [
        *["now checkpointed; it still reaches the loss"] * reentrant,
        "an input that is no parameter now requires a gradient",
    ]
