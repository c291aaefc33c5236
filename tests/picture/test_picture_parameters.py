"""What boxes say of parameters: who holds them, which are trained, and which a finding is about."""

import pytest
import torch
from helpers import Lit, Net, Stack, captured, drawn, mlp, recorded, svg_boxes, svg_text, update
from torch import nn

from lightning_graphviz import diff
from lightning_graphviz.picture.drawing import Picture
from lightning_graphviz.picture.engine import Engine
from lightning_graphviz.picture.options import PictureOptions
from lightning_graphviz.values.graph import Finding

X = torch.ones(2, 3, 4)


def recurrent(kind, layers=1):
    return recorded(Net(lambda m, x: m.rnn(x)[0], rnn=kind(4, 4, layers, bidirectional=True)), X)


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_recurrent_module_is_closed_unless_it_is_asked_for(kind):
    graph = recurrent(kind)
    assert f"rnn · {kind.__name__}" in [box.split(" | ")[0] for box in svg_boxes(drawn(graph))]
    assert "weight_ih_l0" in svg_text(drawn(graph, module="rnn"))


def test_a_class_of_the_same_name_is_opened():
    own = type("GRU", (nn.Sequential,), {})(*mlp())
    assert "1 · Tanh" in svg_text(drawn(recorded(Net(lambda m, x: m.rnn(x), rnn=own), X)))


def test_a_further_recurrent_layer_marks_one_box():
    boxes = svg_boxes(drawn(diff(recurrent(nn.GRU), recurrent(nn.GRU, 2))))
    assert [box.split(" | ")[0] for box in boxes if "added" in box] == ["rnn · GRU"]


def test_a_diffs_edges_are_in_its_legend():
    before, after = (recorded(Net(step, fc=mlp()), X) for step in (lambda m, x: m.fc(x), lambda m, x: m.fc(x).exp()))
    assert {"—— edge added", "– – edge removed"} <= set(svg_text(drawn(diff(before, after))).splitlines())


def with_finding(graph, subject, **options):
    finding = Finding("stale-gradient", "warning", (subject,), "")
    picture = Picture(graph, PictureOptions(**options), Engine(), findings=[finding])
    return svg_boxes(picture.full(["svg"])["svg"])


@pytest.mark.parametrize(("subject", "marked"), [("net", ["0 · Linear", "2 · Linear"]), ("net.1", ["1 · Tanh"])])
def test_a_finding_marks_a_modules_parameters_if_it_has_any(subject, marked):
    graph = recorded(Net(lambda m, x: m.net(x), net=mlp()), X)
    assert [box.split(" | ")[0] for box in with_finding(graph, subject) if "stale-gradient" in box] == marked


def test_a_finding_about_all_parameters_of_a_module_is_no_reason_to_open_it():
    graph = recorded(Net(lambda m, x: m.large(m.small(x)), small=mlp(4, 4, 4), large=Stack()), X)
    plain = [box.split(" | ")[0] for box in svg_boxes(drawn(graph, max_boxes=6))]
    assert "small · Sequential" in plain
    assert [box.split(" | ")[0] for box in with_finding(graph, "small", max_boxes=6)] == plain


def test_a_box_that_is_partly_trained_says_which_part():
    def step(m, x, _y):
        for_actor, for_critic = m.optimizers()
        update(m, for_actor, m.agent(x).sum())
        update(m, for_critic, m.agent.critic(x).sum())

    def optimizers(m):
        return [torch.optim.SGD(part.parameters(), 0.1) for part in (m.agent.actor, m.agent.critic)]

    parts = {"actor": mlp(4, 4), "critic": mlp(), "target": mlp().requires_grad_(False)}
    agent = Net(lambda m, x: m.critic(m.actor(x)) + m.target(x), **parts)
    svg = drawn(captured(Lit(step, optimizers, True, agent=agent)).graphs[0], depth=1)
    assert [box.split(" | ")[-1] for box in svg_boxes(svg) if box.startswith("agent")] == ["trains only actor"]
    assert "partly trained" in svg_text(svg)
