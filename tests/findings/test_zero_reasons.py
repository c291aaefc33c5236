"""`zero-gradient` says which side of a product was zero."""

import pytest
import torch
from helpers import Lit, adam, captured, mlp, needs_shapes, regress
from torch import nn

from lightning_graphviz import watch

pytestmark = [needs_shapes, pytest.mark.filterwarnings("ignore::lightning_graphviz.GraphWarning")]
WEIGHT, INPUT, COMPUTED = "The weight that multiplies it", "The input that it multiplies", "computed by the model"


def zeroed(module):
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module


def gate():
    return nn.ParameterList([torch.zeros(4)])


def linear(**options):
    return nn.Linear(4, 4, **options)


# Each has `a`, which gets only zeros, then `b`, and what they compute.
CASES = {
    "LoRA": (linear, lambda: zeroed(linear(bias=False)), lambda m, x: m.b(m.a(x)), WEIGHT),
    "a gate": (linear, gate, lambda m, x: m.b[0] * m.a(x), WEIGHT),
    "a tanh gate": (linear, gate, lambda m, x: m.a(x) * m.b[0].tanh(), WEIGHT),
    "a zero convolution": (linear, lambda: zeroed(nn.Conv1d(4, 4, 1)), lambda m, x: m.b(m.a(x).T).T, WEIGHT),
    "a computed gate": (linear, lambda: zeroed(linear()), lambda m, x: m.b(x) * m.a(x), COMPUTED),
    "a zero state": (lambda: nn.GRUCell(4, 4), nn.Identity, lambda m, x: m.a(x), INPUT),
    "an empty entry": (linear, nn.Identity, lambda m, x: m.a(x * 0), INPUT),
    "an empty entry, no bias": (lambda: linear(bias=False), nn.Identity, lambda m, x: m.a(x * 0), INPUT),
    "an empty image": (lambda: nn.Conv1d(4, 4, 1), nn.Identity, lambda m, x: m.a(x.T * 0).T, INPUT),
    "a softmax of one": (lambda: nn.Linear(4, 1), nn.Identity, lambda m, x: x * m.a(x).softmax(-1), "axis of size 1"),
    "a norm of one": (lambda: nn.Linear(4, 1), lambda: nn.LayerNorm(1), lambda m, x: x * m.b(m.a(x)), "one feature"),
    "a mask": (linear, nn.Identity, lambda m, x: m.a(x) * (x > 9), "factor or mask of zero"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_reason_is_the_measured_one(name):
    a, b, forward, words = CASES[name]
    model, x = nn.ModuleDict({"a": a(), "b": b()}), torch.randn(8, 4)
    with watch(model, adam(model)) as run:
        (forward(model, x) - 1).square().mean().backward()
    (finding,) = run.capture.findings
    assert finding.code == "zero-gradient" and finding.subjects[0].startswith("a")
    assert [text for text in {WEIGHT, INPUT, COMPUTED, words} if text in finding.message] == [words]


def test_a_weight_whose_storage_is_freed_is_not_read():
    """As FSDP frees it between the forward and the backward pass."""
    layer = linear(bias=False)
    with watch(layer, adam(layer)) as run:
        loss = layer(torch.randn(8, 4).requires_grad_()).sum()
        storage = layer.weight.untyped_storage()
        storage.resize_(0)
        loss.register_hook(lambda _: storage.resize_(64).fill_(0) and None)
        loss.backward()
    assert run.capture.graph().measured.zero_operands == ()


def test_a_zero_state_stays_a_note_in_training():
    model = Lit(lambda m, x, y: regress(m, m.cell(x)[0], y), cell=nn.LSTMCell(4, 4), net=mlp())
    (finding,) = captured(model).findings
    assert (finding.severity, finding.subjects) == ("note", ("cell.weight_hh",))
    assert INPUT in finding.message
