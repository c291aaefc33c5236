"""Which constants are settings. What was measured is given here, so that these tests do not depend on measuring it."""

import pytest
import torch
from helpers import needs_constants
from msgspec.structs import replace
from setting_diffs import told, traced
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lightning_graphviz import Capture, GraphError, diff, load
from lightning_graphviz.compare.kernels import with_common_kernels
from lightning_graphviz.picture.marks import Marks
from lightning_graphviz.picture.prepare import focus, with_stand_ins
from lightning_graphviz.values.flat_settings import flat_settings
from lightning_graphviz.values.nodes import Term

pytestmark = needs_constants


def measured(graph, *data):
    """With the ops that have one of these constants as those that vary."""
    return replace(graph, varying=tuple(at for at, node in enumerate(graph.nodes) if node.constant in data))


def unmeasured(graph):
    return replace(graph, varying=None)


def scaled(factor, rows=8):
    return traced(nn.Linear(4, 6), lambda y: (factor * y).tanh().sum(), (rows, 4))


@pytest.mark.parametrize(
    ("before", "after", "text"), [(16, 24, "16 → 24"), (1 / 0.07, 1 / 0.05, "14.29 → 20"), (2, torch.inf, "2 → inf")]
)
def test_a_steady_constant_is_a_setting_if_either_side_measured_it(before, after, text):
    a, b = measured(scaled(before)), measured(scaled(after))
    for old, new in ((a, b), (unmeasured(a), b), (a, unmeasured(b))):
        assert told(old, new) == [f"loss Mul factor: {text}"]
        assert diff(old, new).notes == ()


def test_a_constant_that_varies_on_either_side_is_not_told():
    a, b = scaled(2), scaled(3)
    for old, new in ((measured(a, 2), measured(b)), (measured(a), measured(b, 3)), (unmeasured(a), measured(b, 3))):
        result = diff(old, new)
        assert (result.settings, result.notes) == ((), ())


def test_a_constant_that_no_side_measured_is_only_a_note():
    result = diff(unmeasured(scaled(2)), unmeasured(scaled(3)), settings=True)
    assert result.same
    assert result.notes == ("may be data, not a setting: loss Mul factor: 2 → 3",)


@pytest.mark.parametrize("side", [measured, unmeasured])
def test_a_constant_that_goes_with_the_batchs_size_is_no_further_change(side):
    result = diff(side(scaled(1 / 8, 8)), side(scaled(1 / 10, 10)))
    assert result.settings == ()
    assert not any("may be data" in note for note in result.notes)


def test_attentions_scale_goes_with_its_width():
    def graph(width):
        with sdpa_kernel(SDPBackend.MATH):
            return traced(nn.Linear(4, width), lambda y: F.scaled_dot_product_attention(y, y, y).sum(), (2, 3, 5, 4))

    assert told(measured(graph(6)), measured(graph(10))) == []


def summed(factor, count, weight):
    """`(fit + factor * size) / count`, with `weight` stored for `size`."""
    graph = traced(nn.Linear(4, 6), lambda y: (y.var() + factor * y.norm()) / count)
    fit, size = (at for at, node in enumerate(graph.nodes) if node.name.startswith(("Var", "LinalgVectorNorm")))
    return replace(graph, terms=(Term("fit", 1.0, nodes=(fit,)), Term("size", weight, nodes=(size,))))


def weight_in_a_sweep(graph):
    return flat_settings(Capture((graph,), graph.model)).get("weight of size")


def test_a_weight_is_a_setting_beside_a_count_that_is_no_part_of_it():
    a, b = measured(summed(1 / 3, 17, 1 / 3), 17), measured(summed(0.5, 19, 0.5), 19)
    assert told(a, b) == ["weight of size: 0.3333 → 0.5"]
    assert weight_in_a_sweep(a) == 1 / 3


def test_a_weight_that_varies_or_was_not_measured_is_no_setting():
    a, b = summed(0.25, 2, 0.125), summed(0.5, 2, 0.25)
    assert told(measured(a, 0.25), measured(b, 0.5)) == []
    assert diff(unmeasured(a), unmeasured(b)).notes == ("may be data, not a setting: weight of size: 0.125 → 0.25",)
    assert [weight_in_a_sweep(graph) for graph in (measured(a), measured(a, 0.25), unmeasured(a))] == [
        0.125,
        None,
        None,
    ]


def test_what_varies_is_known_after_kernels_are_brought_to_common_terms():
    def graph(backend, count):
        def loss(y):
            return F.scaled_dot_product_attention(y, y, y).sum() / count

        with sdpa_kernel(backend):
            return measured(traced(nn.Linear(4, 8), loss, (2, 3, 5, 4)), count)

    apart, fused = graph(SDPBackend.MATH, 17), graph(SDPBackend.FLASH_ATTENTION, 19)
    common, _ = with_common_kernels(apart, fused)
    assert len(common.nodes) < len(apart.nodes)
    assert [common.nodes[at].constant for at in common.varying] == [17]
    assert told(apart, measured(fused)) == []


def test_pictures_that_renumber_nodes_forget_what_varies():
    graph = measured(traced(nn.Sequential(nn.Linear(4, 4)), lambda y: y.sum() / 17), 17)
    assert focus(graph, Marks(), "0")[0].varying is None
    assert with_stand_ins(graph, Marks()).graph.varying is None


@pytest.mark.parametrize("varying", [None, ()])
def test_the_record_tells_unmeasured_from_steady(varying):
    replace(scaled(2), varying=varying).save("graph.json")
    assert load("graph.json").graph().varying == varying


@pytest.mark.parametrize("node", [0, 99])
def test_only_an_op_of_the_graph_can_vary(node):
    with pytest.raises(GraphError, match="a varying constant"):
        replace(scaled(2), varying=(node,)).lint()
