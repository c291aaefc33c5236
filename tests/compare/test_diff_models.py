"""What people do to real models, seen in a recording, a trace, or a DOT file with or without names."""

import itertools

import pytest
import torch
from helpers import Net, Stack, edited, mlp, recorded
from models import gpt2, llama
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import diff, load, trace

X = torch.randn(2, 4)
TOKENS = torch.randint(9, (2, 5))


def told(a, b):
    return [change.message for change in diff(a, b).changes]


def traced(model, x):
    return trace(model(x).sum(), model)


def in_a_dot_file(model, x, named=True):
    trace(model(x).sum(), model if named else None).save("graph.dot")
    return load("graph.dot")


def without_names(model, x):
    return in_a_dot_file(model, x, named=False)


def language_model(build):
    return Net(lambda m, x: m.lm(x, labels=x).loss, lm=build(3).net)


def with_lora(model, *targets):
    import peft  # it takes seconds

    config = peft.LoraConfig(r=2, target_modules=targets, fan_in_fan_out=targets[0].startswith("c_"))
    return edited(model, lambda m: setattr(m, "lm", peft.get_peft_model(m.lm, config)))


@pytest.mark.parametrize("graph_of", [recorded, traced])
def test_lora_wraps_a_model_and_removes_nothing(graph_of):
    model = language_model(llama)
    plain, tuned = graph_of(model, TOKENS), graph_of(with_lora(model, "q_proj", "v_proj"), TOKENS)
    added, frozen, moved, wrapped = diff(plain, tuned).changes
    assert (added.kind, frozen.kind) == ("added", "frozen")
    assert {edit.subject.rpartition(".")[2] for edit in added.edits} == {"lora_A", "lora_B"}
    layers = "lm.model.layers.0–2.self_attn"
    assert wrapped.message == f"{layers}.q_proj, {layers}.v_proj: now wrapped, as its base_layer (6 places)"
    assert moved.message == "lm: renamed to lm.base_model.model"
    assert told(tuned, plain)[-1].endswith("v_proj.base_layer: no longer wrapped (6 places)")


@pytest.mark.parametrize("graph_of", [recorded, traced, in_a_dot_file])
def test_a_further_adapter_is_not_taken_for_part_of_the_activation(graph_of):
    model = language_model(gpt2)
    changes = diff(*(graph_of(with_lora(model, "c_attn", *more), TOKENS) for more in ([], ["c_fc"])))
    assert [change.kind for change in changes.changes if change.kind != "renamed"] == ["added"]
    assert changes.ops_removed == 0


def test_an_adapter_on_another_layer_is_no_rename():
    model = language_model(llama)
    messages = told(*(recorded(with_lora(model, "q_proj", other), TOKENS) for other in ("v_proj", "k_proj")))
    assert "v_proj.lora_B (ModuleDict) were removed" in messages[0]
    assert "k_proj.lora_B (ModuleDict) were added" in messages[1]


@pytest.mark.parametrize("graph_of", [recorded, traced, in_a_dot_file, without_names])
def test_a_formula_for_an_activation_has_no_skip_connection_and_resizes_nothing(graph_of):
    model = language_model(gpt2)
    other = edited(model, lambda m: [setattr(block.mlp, "act", nn.ReLU()) for block in m.lm.transformer.h])
    (message,) = told(graph_of(model, TOKENS), graph_of(other, TOKENS))
    assert message.endswith("→ Relu (3 places)")


@pytest.mark.parametrize("at", range(3))
def test_a_frozen_block_in_a_dot_file_keeps_its_ops_and_the_depth(at):
    model = Stack(4)
    other = edited(model, lambda m: m.layers[at].requires_grad_(False))
    assert told(in_a_dot_file(model, X), in_a_dot_file(other, X)) == [f"layers.{at} is gone from the graph"]


def seq2seq(length):
    def forward(m, tokens):
        state, total = m.encoder(m.embed(tokens))[1][0], 0
        for token in tokens:
            state = m.decoder(m.embed(token), state)
            total = total + F.cross_entropy(m.out(state), token)
        return total

    parts = {"embed": nn.Embedding(9, 4), "encoder": nn.GRU(4, 4), "decoder": nn.GRUCell(4, 4), "out": nn.Linear(4, 9)}
    return recorded(Net(forward, **parts), torch.randint(9, (length, 2)))


@pytest.mark.parametrize(("before", "after"), [(8, 4), (4, 5)])
def test_a_sequence_of_another_length_is_only_another_loop(before, after):
    assert told(seq2seq(before), seq2seq(after)) == [
        f"encoder, loss: the loop runs {before} → {after} times (2 places)"
    ]


def test_a_few_more_steps_of_a_summed_loss_detach_nothing():
    assert "rewired" not in {change.kind for change in diff(seq2seq(2), seq2seq(3)).changes}


def mixture(chosen, join=lambda x, y: x + y):
    def forward(m, x):
        x = m.stem(x)
        weights, out = m.router(x).softmax(1), torch.zeros(2, 4)
        for at in chosen:
            out[[0]] = m.experts[at](x[[0]]) * weights[[0], at, None]
        return join(x, out)

    experts = nn.ModuleList(mlp(4, 4, 4) for _ in range(4))
    return recorded(Net(forward, stem=nn.Linear(4, 4), router=nn.Linear(4, 4), experts=experts), X)


def test_other_experts_detach_and_rewire_nothing():
    graphs = [mixture(chosen) for count in (2, 3) for chosen in itertools.combinations(range(4), count)]
    kinds = {change.kind for a, b in itertools.combinations(graphs, 2) for change in diff(a, b).changes}
    assert {"reached", "unreached"} <= kinds and "rewired" not in kinds


def test_a_detach_beside_other_experts_is_told():
    messages = told(mixture([0, 1]), mixture([1, 2], join=lambda x, y: x.detach() + y))
    assert messages[2:] == ["loss: the input of Add from Linear is now detached (or is data)"]
