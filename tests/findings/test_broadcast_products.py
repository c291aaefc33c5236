"""`broadcast-loss` for a product: the ways that people write it, and what only looks like it."""

import pytest
import torch
from helpers import Lit, captured, mlp, needs_shapes
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import check

pytestmark = needs_shapes

N = 12
DRAW = torch.Generator().manual_seed(0)
X, COLUMN, ROW, MATRIX = (torch.rand(shape, generator=DRAW) + 0.5 for shape in [(N, 4), (N, 1), (N,), (N, N)])
MASK = MATRIX > 1


def ppo(row, advantage):
    ratio = (row - ROW).exp()
    first = ratio * advantage
    second = ratio.clamp(0.1, 5) * advantage
    return -torch.min(first, second).mean()


# Each takes an (N) and an (N, 1) that have gradients.
FAULTS = {
    "policy gradient": lambda row, _: -(row * COLUMN).mean(),
    "data first": lambda row, _: (-COLUMN * row).sum(),
    "weighted losses": lambda _, column: (F.mse_loss(column, COLUMN, reduction="none") * ROW).mean(),
    "both have gradients": lambda row, column: (-row * (COLUMN - column)).mean(),
    "ppo": lambda row, _: ppo(row, COLUMN),
    "negated and scaled": lambda row, _: (-(row * COLUMN) * 0.5 / 3).mean(),
    "quotient": lambda row, _: (row / COLUMN).mean(),
    "learnt divisor": lambda _, column: (ROW / column.exp()).mean(),
    "padding mask": lambda row, _: (row * (COLUMN > 1)).sum() / N,
    "two factors": lambda row, _: (row * COLUMN * ROW).mean(),
    "with an entropy bonus": lambda row, _: (row * COLUMN - 0.01 * row.exp()).mean(),
    "hinge": lambda _, column: (1 - ROW * column).clamp(min=0).mean(),
    "cross-entropy": lambda _, c: -(ROW * c.sigmoid().log() + (1 - ROW) * (1 - c.sigmoid()).log()).mean(),
    "a column of the batch": lambda _, column: (column * X[:, 0]).mean(),
}
HEALTHY = {
    "rows": lambda row, _: (row * ROW).mean(),
    "columns": lambda _, column: (column * COLUMN).mean(),
    "ppo": lambda row, _: ppo(row, ROW),
    "unsqueeze": lambda row, _: (row.unsqueeze(1) * ROW).mean(),
    "new axis, then exp": lambda row, column: (row[:, None].exp() * column[:, 0]).mean(),
    "outer": lambda row, column: torch.outer(row, column[:, 0]).sum(),
    "transposed": lambda _, column: (column * column.T).mean(),
    "against itself": lambda _, column: (column * column[:, 0]).mean(),
    "matrix of weights": lambda row, _: (row * MATRIX).mean(),
    "matrix over a column": lambda _, column: (MATRIX / column.exp()).mean(),
    "mask": lambda _, column: (column * MASK).sum(),
    "corner of a mask": lambda row, _: (row * torch.ones(16, 16, dtype=torch.bool).tril()[:N, :N]).sum(),
    "masked pairs": lambda row, column: (row * column * MASK).sum(),
    "weight for each row of a matrix": lambda row, column: ((row - column).tanh() * COLUMN).mean(),
    "weights for the pairs": lambda row, column: (row * column * (row - column).tanh()).mean(),
    "low-rank fit": lambda row, column: (row * column - MATRIX).pow(2).mean(),
    "similarities": lambda row, column: F.cross_entropy(row * column, torch.arange(N)),
}


def found(loss):
    net = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])
    findings = check(net, lambda: loss(net[0](X)[:, 0], net[1](X)), batches=1)
    return [finding for finding in findings if finding.code == "broadcast-loss"]


@pytest.mark.parametrize("name", FAULTS)
def test_a_broadcast_product_is_one_finding(name):
    (finding,) = found(FAULTS[name])
    assert "broadcasts (12) against (12, 1) to (12, 12)" in finding.message


@pytest.mark.parametrize("name", HEALTHY)
def test_a_look_alike_is_left_alone(name):
    assert found(HEALTHY[name]) == []


def test_a_policy_gradient_in_a_trainer():
    (finding,) = captured(Lit(lambda m, x, y: -(m.net(x).log_softmax(1)[:, 0] * y).mean(), net=mlp(4, 3))).warnings
    assert finding.code == "broadcast-loss"
    assert finding.message.startswith("Mul broadcasts (8) against (8, 1)")
