"""Each loss's picture shows that loss's own gradients."""

import re

import pytest
import torch
from helpers import Lit, Net, captured, drawn, needs_shapes, recorded, svg_boxes, update
from msgspec.structs import replace
from torch import nn

from lightning_graphviz.values.measurements import Gradient, Measured

X = torch.randn(2, 4)


def figures(graph, words="gradient", **options):
    """By the first word of each box that has one."""
    boxes = svg_boxes(drawn(graph, color="gradient", **options))
    return {box.split()[0]: float(found[1]) for box in boxes if (found := re.search(rf"{words} (\d\S+)", box))}


def two_losses():
    def step(m, _x, _y):
        ones = torch.ones(1, 4)
        update(m, m.optimizers(), (m.shared(ones) * 2).sum() + m.first(ones).sum())
        update(m, m.optimizers(), (m.shared(ones) * 0.03).sum())

    return captured(Lit(step, manual=True, shared=nn.Linear(4, 4), first=nn.Linear(4, 4)))


def test_each_loss_has_its_own_and_none_where_it_does_not_reach():
    first, second = two_losses().graphs
    assert figures(first) == {"shared": 2, "first": 1}
    assert figures(second) == {"shared": 0.03}


def test_an_old_record_shows_its_one_figure_only_where_the_loss_reaches():
    assert figures(replace(two_losses().graphs[1], measured=None)) == {"shared": 2}


@needs_shapes
def test_a_box_without_parameters_shows_what_it_passes_back():
    net = Net(lambda m, x: (m.fc(x).neg() * 0.25).abs(), fc=nn.Linear(4, 4))
    graph = captured(Lit(lambda m, x, _y: m.net(x).sum(), net=net)).graph()
    passed = figures(graph, "passes back")
    assert (passed["Abs"], passed["Neg"], "fc" in passed) == (1, 0.25, False)
    assert figures(graph, "passes back", module="net")["Neg"] == 0.25


@pytest.mark.parametrize("color", ["kind", "gradient"])
def test_a_gradient_that_is_never_used_does_not_count_as_training(color):
    graph = recorded(Net(lambda m, x: m.critic(m.actor(x)), actor=nn.Linear(4, 4), critic=nn.Linear(4, 1)), X)
    gradients = tuple(Gradient(parameter.name, 1.0) for parameter in graph.model.parameters)
    svg = drawn(replace(graph, measured=Measured(gradients, discarded=("critic.weight", "critic.bias"))), color=color)
    assert [box.split()[0] for box in svg_boxes(svg) if "reached, not updated by this loss" in box] == ["critic"]
    assert svg.count(b'fill="#d3e8f7"') == (2 if color == "kind" else 0)  # the actor, and the legend
