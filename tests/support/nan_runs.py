"""Runs that get a NaN at a chosen step, in the forward or the backward pass."""

import torch
from helpers import Lit, Net, data, fit, mlp, regress

from lightning_graphviz import GraphCallback

BAD = 20


def train(model, steps=BAD + 6, options=None, **trainer_options):
    callback = GraphCallback(dirpath="out", **(options or {}))
    quiet = {"logger": False, "enable_checkpointing": False, "loader": data(4, 1024)}
    return fit(model, callback, max_steps=steps, **quiet | trainer_options).warned


def hurting(hurt, **parts):
    """A parameterless module between two others, which gets its input and whether this is the bad step."""
    middle = Net(lambda _, h: hurt(h, float(model.global_step == BAD)))
    model = Lit(
        lambda m, x, y: regress(m, m.middle(m.encoder(x)), y),
        encoder=mlp(4, 4),
        middle=middle,
        **{"net": mlp()} | parts,
    )
    return model


class Explodes(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bad):
        ctx.bad = bad
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * (torch.nan if ctx.bad else 1), None


FORWARD = {
    "Log": lambda h, bad: (h.sigmoid() - bad).log().pow(2).add(1).sqrt(),
    "Sqrt": lambda h, bad: (h.sigmoid().log().exp() - bad).sqrt().exp(),
    "Div": lambda h, bad: (h / (h.sigmoid() * (1 - bad))).exp().log1p(),
    "Exp": lambda h, bad: (h + 1000 * bad).exp().sqrt().sin(),
    "Acos": lambda h, bad: (h.tanh() + 3 * bad).acos().square(),
    "Pow": lambda h, bad: (h.sigmoid() - bad).pow(1.5).exp(),
    "Softmax": lambda h, bad: h.tanh().masked_fill(torch.full((4,), bool(bad), device=h.device), -torch.inf).softmax(1),
}


BACKWARD = {
    "Sqrt": lambda h, bad: ((h * (1 - bad)).square().sum(1, keepdim=True).sqrt() + 1).log() + h,
    "Log": lambda h, bad: torch.where(torch.tensor(bool(bad)), h, (h.sigmoid() * (1 - bad)).log()).exp(),
    "Acos": lambda h, bad: (h.tanh() * (1 - bad) + bad).acos().add(1).sqrt(),
    "Explodes": lambda h, bad: Explodes.apply(h.exp(), bad).add(1).log(),
}
