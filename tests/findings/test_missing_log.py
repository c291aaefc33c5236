"""`missing-log`: the ways that probabilities get into a loss of logs, and the losses that do take probabilities."""

import pytest
import torch
from helpers import Lit, captured, needs_shapes
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import check

DRAW = torch.Generator().manual_seed(0)
X, REWARDS = torch.randn(8, 4, generator=DRAW), torch.rand(8, 3, generator=DRAW) + 1
LABELS, SOFT = X[:, :3].argmax(1), X[:, :3].softmax(1)
HOT = F.one_hot(LABELS, 3).float()


def ctc(scores):
    return F.ctc_loss(scores[None].transpose(0, 1), torch.tensor([[1, 2]]), [8], [2])


def tversky(p):
    hits, misses = (HOT * p).sum(), (HOT * (torch.ones_like(p) - p)).sum()
    return 1 - hits / (hits + 0.7 * misses)


def focal(p):
    picked = -F.nll_loss(p, LABELS, reduction="none")
    return -((1 - picked) ** 2 * picked.log()).mean()


# Each takes the logits of two heads.
FAULTS = {
    "nll": lambda a, _: F.nll_loss(a.softmax(1), LABELS),
    "sigmoid": lambda a, _: F.nll_loss(a.sigmoid(), LABELS),
    "reshaped": lambda a, _: F.nll_loss(a.view(2, 4, 3).softmax(2).flatten(0, 1), LABELS),
    "pixels": lambda a, _: F.nll_loss(a.T.reshape(1, 3, 2, 4).softmax(1), LABELS.view(1, 2, 4)),
    "clamp and epsilon": lambda a, _: F.nll_loss(a.softmax(1).clamp(min=1e-8) + 1e-8, LABELS),
    "stacked ensemble": lambda a, b: F.nll_loss(torch.stack([a.softmax(1), b.softmax(1)]).mean(0), LABELS),
    "summed ensemble": lambda a, b: F.nll_loss(0.5 * (a.softmax(1) + b.softmax(1)), LABELS),
    "weighted": lambda a, _: (F.nll_loss(a.softmax(1), LABELS, reduction="none") * REWARDS[:, 0]).mean(),
    "ctc": lambda a, _: ctc(a.softmax(1)),
    "kl": lambda a, _: F.kl_div(a.softmax(1), SOFT, reduction="batchmean") * 4,
    "kl of a sigmoid": lambda a, _: F.kl_div(a.sigmoid(), REWARDS / 2, reduction="batchmean"),
    "kl, summed": lambda a, _: F.kl_div(a.softmax(1), SOFT, reduction="sum"),
    "kl, unreduced": lambda a, _: F.kl_div(a.softmax(1), SOFT, reduction="none").sum(1).mean(),
    "kl, log target": lambda a, _: F.kl_div(a.softmax(1), SOFT.log(), reduction="sum", log_target=True),
    "kl, live target": lambda a, b: F.kl_div(a.softmax(1), b.softmax(1), reduction="sum"),
    "kl, live log target": lambda a, b: F.kl_div(a.softmax(1), b.log_softmax(1), reduction="sum", log_target=True),
}
HEALTHY = {
    "log_softmax": lambda a, _: F.nll_loss(a.log_softmax(1), LABELS),
    "log with epsilon": lambda a, _: F.nll_loss((a.softmax(1) + 1e-8).log(), LABELS),
    "log of an ensemble": lambda a, b: F.nll_loss(((a.softmax(1) + b.softmax(1)) / 2).log(), LABELS),
    "gate over frozen logs": lambda a, _: F.nll_loss(a.sigmoid() * SOFT.log(), LABELS),
    "bonus on logs": lambda a, b: F.nll_loss(a.log_softmax(1) + b.sigmoid(), LABELS),
    "focal": lambda a, _: focal(a.softmax(1)),
    "ctc": lambda a, _: ctc(a.log_softmax(1)),
    "kl": lambda a, _: F.kl_div(a.log_softmax(1), SOFT, reduction="batchmean"),
    "kl, live target": lambda a, b: F.kl_div(a.log_softmax(1), b.softmax(1), reduction="batchmean"),
    "kl, only the target live": lambda a, _: F.kl_div(SOFT.log(), a.softmax(1), reduction="batchmean"),
    "expected reward": lambda a, _: -(REWARDS * a.softmax(1)).sum(1).mean(),
    "regret": lambda a, _: (REWARDS.max() - REWARDS * a.softmax(1)).mean(),
    "expected misses": lambda a, _: (HOT * (1 - a.softmax(1))).sum() / 8,
    "dice": lambda a, _: 1 - 2 * (HOT * a.sigmoid()).sum() / (HOT.sum() + a.sigmoid().sum()),
    "tversky": lambda a, _: tversky(a.softmax(1)),
    "brier": lambda a, _: (SOFT * (HOT - a.softmax(1)) ** 2).mean(),
    "bce": lambda a, _: F.binary_cross_entropy(a.sigmoid(), HOT),
}


def found(loss):
    net = nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 3)])
    findings = check(net, lambda: loss(net[0](X), net[1](X)), batches=1)
    return [finding for finding in findings if finding.code == "missing-log"]


@needs_shapes
@pytest.mark.parametrize("name", [pytest.param(n, marks=[needs_shapes] * n.startswith("kl")) for n in FAULTS])
def test_probabilities_in_place_of_logs_are_one_finding(name):
    (finding,) = found(FAULTS[name])
    assert ("logsigmoid" if "sigmoid" in name else "log_softmax") in finding.message


@pytest.mark.parametrize("name", HEALTHY)
def test_a_look_alike_is_left_alone(name):
    assert found(HEALTHY[name]) == []


def test_a_last_layer_is_named_in_a_trainer():
    net = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1))
    (finding,) = captured(Lit(lambda m, x, _: F.nll_loss(m.net(x), x[:, :3].argmax(1)), net=net)).warnings
    assert (finding.code, finding.subjects) == ("missing-log", ("net.1",))
    assert finding.message.startswith("Softmax in net.1 gives probabilities to NllLoss")
