"""`squashed-logits`, and the bounded outputs that it leaves alone."""

import pytest
import torch
from helpers import Lit, captured, mlp
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import check

LABELS = torch.arange(8) % 3


def entropy(logits):
    return F.cross_entropy(logits, LABELS)


def binary(logits):
    return F.binary_cross_entropy_with_logits(logits, F.one_hot(LABELS).float())


FAULTS = {
    "sigmoid": lambda h: entropy(h.sigmoid()),
    "by hand": lambda h: F.nll_loss(h.sigmoid().view(8, 3).log_softmax(1), LABELS),
    "pixels": lambda h: F.cross_entropy(h.sigmoid().view(8, 3, 1, 1), LABELS.view(8, 1, 1)),
    "ReLU": lambda h: binary(h.relu()),
    "softmax": lambda h: binary(h.softmax(1)),
}
HEALTHY = {
    "logits": lambda h: entropy(h) + binary(h),
    "a soft cap": lambda h: entropy(30 * (h / 30).tanh()),
    "a temperature": lambda h: entropy(h.sigmoid() / 0.05),
    "pooled after a ReLU": lambda h: entropy(h.view(8, 3, 1).relu().mean(2)),
    "probabilities": lambda h: F.binary_cross_entropy(h.sigmoid(), F.one_hot(LABELS).float()),
    "a soft target": lambda h: F.binary_cross_entropy_with_logits(h, h.softmax(1)),
}


def codes(loss):
    net, x = mlp(4, 8, 3), torch.randn(8, 4)
    return [finding.code for finding in check(net, lambda: loss(net(x)))]


@pytest.mark.parametrize("name", FAULTS)
def test_bounded_logits_are_named(name):
    assert codes(FAULTS[name]) == ["squashed-logits"]


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_logits(name):
    assert codes(HEALTHY[name]) == []


def test_a_relu_before_a_cross_entropy_is_a_note():
    (finding,) = captured(Lit(lambda m, x, _y: entropy(m.net(x)), net=mlp(4, 8, 3).append(nn.ReLU()))).findings
    assert (finding.code, finding.severity, finding.subjects) == ("squashed-logits", "note", ("net.3",))
