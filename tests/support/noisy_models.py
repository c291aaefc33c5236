"""Models whose training draws random numbers and keeps state, so that any disturbance shows."""

from helpers import Lit, mlp
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def noisy():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 1))


def checkpointed(reentrant):
    def step(m, x, y):
        return F.mse_loss(checkpoint(m.net, m.first(x), use_reentrant=reentrant), y)

    return Lit(step, first=mlp(4, 4), net=noisy())
