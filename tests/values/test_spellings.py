"""Numbers that are equal and spelled differently, such as 2 and 2.0."""

import pytest
import torch
from helpers import needs_shapes

from lightning_graphviz import Graph, diff, trace
from lightning_graphviz.values.nodes import Node

SPELLINGS = [(2, 2.0), (1, True), (0.0, -0.0)]


def powers(first, second, *, swap=False):
    x = torch.ones(3, requires_grad=True)
    if swap:
        b, a = x.sin() ** second, x**first
    else:
        a, b = x**first, x.sin() ** second
    return trace((a + b).sum())


def exponents(graph):
    return sorted(repr(dict(node.attrs)["exponent"]) for node in graph.nodes if node.name == "PowBackward0")


@pytest.mark.parametrize(("first", "second"), SPELLINGS)
def test_the_order_of_statements_does_not_count(first, second):
    one, other = powers(first, second), powers(first, second, swap=True)
    assert one.fingerprint == other.fingerprint
    assert exponents(one) == exponents(other) == sorted([repr(first), repr(second)])


@needs_shapes
def test_stored_fingerprints_stay_valid():
    assert powers(2, 2).fingerprint == powers(2, 2.0).fingerprint == "7c183c2f0c883b4d"
    assert powers(2.0, 2.0).fingerprint == "b156a4a58dfcd8f1"


@pytest.mark.parametrize(("first", "second"), [*SPELLINGS, ((1, 2), (1.0, 2.0))])
def test_a_spelling_is_no_change(first, second):
    def graph(*values):
        ops = [Node("op", "PowBackward0", (0,), attrs=(("exponent", value),)) for value in values]
        return Graph((Node("leaf"), *ops, Node("op", "SubBackward0", (1, 2))))

    assert graph(first, second).fingerprint == graph(second, first).fingerprint
    for value in (first, second):
        changes = diff(graph(value, value), graph(first, second))
        assert not changes
    assert diff(graph(first, 3), graph(first, second))
