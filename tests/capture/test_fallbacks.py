"""Each private torch API may be missing. Then less is known, and nothing false is said."""

from types import SimpleNamespace

import pytest
import torch
from helpers import Lit, Stack, captured, drawn, mlp, needs_constants, needs_shapes, recorded, svg_text

from lightning_graphviz import diff, make_dot
from lightning_graphviz.capture import private
from lightning_graphviz.capture.inventory import Inventory

X = torch.ones(2, 4)
OLD_NODE = SimpleNamespace(_raw_saved_self=object())  # it has no number or metadata, and shows no saved tensor


def without(monkeypatch, name):
    """Make one of our functions meet a node that lacks what it asks for."""
    real = getattr(private, name)
    if name == "op_numbers":
        monkeypatch.setattr(private, name, lambda fns: real([object()]))
    elif name == "saved_storages":
        monkeypatch.setattr(private, name, lambda fn, fields: real(OLD_NODE, ["_raw_saved_self"]))
    else:
        monkeypatch.setattr(private, name, lambda fn, *field: real(OLD_NODE, *(["_raw_saved_self"] if field else [])))


@pytest.mark.parametrize(
    "name",
    [
        "op_numbers",
        pytest.param("output_metadata", marks=needs_shapes),
        pytest.param("saved_storages", marks=needs_constants),
    ],
)
def test_a_node_that_tells_less(name, monkeypatch):
    full = captured(Lit(net=Stack(8)))
    without(monkeypatch, name)
    less = captured(Lit(net=Stack(8)))
    assert less.graph().nodes != full.graph().nodes
    assert (diff(full, less).changes, less.findings) == ((), ())
    assert "×8" in svg_text(drawn(less))


def test_make_dot_without_a_safe_look_at_saved_tensors(monkeypatch):
    without(monkeypatch, "unpack_saved")
    assert "self\n (?)" in make_dot(X.clone().requires_grad_().sin(), show_saved=True).source


def test_without_the_op_counter_modules_are_inferred(monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_get_sequence_nr")
    graph = recorded(Stack(8), X)
    assert len(graph.calls) == 1
    assert "Block ×8" in svg_text(drawn(graph))


def test_without_the_forward_ad_flag_nothing_counts_as_hidden(monkeypatch):
    monkeypatch.delattr(torch._C, "_is_fwd_grad_enabled")
    assert not private.in_custom_forward()


def test_without_a_modules_private_dicts():
    model = mlp(4, 1)[0]
    public = SimpleNamespace(named_children=model.named_children, named_parameters=model.named_parameters)
    assert list(Inventory(public).named()) == ["weight", "bias"]


def test_without_a_views_base():
    assert private.view_base(object()) is None
