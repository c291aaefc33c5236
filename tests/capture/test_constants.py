"""Factors and dropout rates: in the record, on boxes, and in folding."""

import math
import re

import pytest
import torch
from helpers import Net, Stack, drawn, needs_constants, recorded, svg_boxes, svg_text
from torch import nn

from lightning_graphviz import diff, load, trace

X = torch.randn(2, 4)


def leaf():
    return torch.ones(2, 4, requires_grad=True)


def constants(graph):
    return [node.constant for node in graph.nodes if node.constant is not None]


def titles(graph):
    return [box.split(" | ")[0] for box in svg_boxes(drawn(graph))]


@needs_constants
@pytest.mark.parametrize(
    ("compute", "title"),
    [
        (lambda x: 0.1 * x, "× 0.1"),
        (lambda x: torch.tensor(3.0) * x, "× 3"),
        (lambda x: x / 7, "÷ 7"),
        (lambda x: torch.tensor(2.0) / x, "2 ÷"),
        (lambda x: x * X, "Mul"),
        (lambda x: x * torch.tensor(2.0, requires_grad=True), "Mul"),
        (lambda x: x * 1j, "Mul"),
        (lambda x: x**2, "Pow 2"),
        (lambda x: x.softmax(-1), "Softmax dim -1"),
        (lambda x: x.clamp(0, 1), "Clamp min 0 max 1"),
    ],
)
def test_a_box_shows_its_constant(compute, title):
    assert titles(trace(compute(leaf())))[0] == title


@needs_constants
def test_constants_that_are_not_finite_survive_the_record():
    trace(leaf() * math.nan * math.inf / -math.inf * 0).save("graph.json")
    assert constants(load("graph.json").graph()) == ["nan", "inf", "-inf", 0]


def test_nothing_is_read_from_another_device_or_through_a_hook():
    x = torch.ones(2, device="meta", requires_grad=True)
    assert constants(trace(x * torch.ones((), device="meta"))) == []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor / 2, lambda _: pytest.fail("unpacked")):
        y = leaf() * torch.tensor(3.0)
    assert constants(trace(y)) == []


def test_a_dropout_shows_its_rate():
    assert "1 · Dropout 0.3" in titles(recorded(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3)), X))


def test_constants_are_no_part_of_the_structure():
    a, b = (recorded(Net(lambda m, x: m.drop(x * m.drop.p), drop=nn.Dropout(p)), leaf()) for p in (0.1, 0.2))
    assert a != b
    assert a.fingerprint == b.fingerprint
    assert diff(a, b).same


def stack_with_rates(rates):
    model = Stack(len(rates))
    for block, rate in zip(model.layers, rates):
        block.mlp.append(nn.Dropout(rate))
    return svg_text(drawn(recorded(model, X)))


def test_a_block_with_another_constant_is_drawn_apart():
    text = stack_with_rates([0.1] * 7 + [0.5] + [0.1] * 12)
    assert sorted(map(int, re.findall(r"Block ×(\d+)", text))) == [7, 12]
    assert "vary" not in text


def test_a_rising_rate_folds_and_says_so():
    text = stack_with_rates([step / 100 for step in range(1, 21)])
    assert all(words in text for words in ("Block ×20", "constants vary", "varies: 0.01 … 0.2"))


@needs_constants
def test_a_discounted_loop_folds_and_says_so():
    x = leaf().cos()
    for turn in range(200):
        x = (x * 0.5**turn).sin() / 3
    text = svg_text(drawn(trace(x.sum())))
    assert all(words in text for words in ("Loop ×200", "varies: × 1 … × 1.245e-60", "÷ 3"))
