"""Models whose training draws random numbers and keeps state, so that any disturbance shows."""

import os
import random
from unittest import mock

import numpy as np
import pytorch_lightning as pl
import torch
from helpers import Lit, fit, mlp
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


def noisy():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(8, 1))


def checkpointed(reentrant):
    def step(m, x, y):
        return F.mse_loss(checkpoint(m.net, m.first(x), use_reentrant=reentrant), y)

    return Lit(step, first=mlp(4, 4), net=noisy())


def outcome(build, options, callback):
    """The trainer of a seeded run, the tensors that it left, and the state of Python's and NumPy's generators."""
    with mock.patch.dict(os.environ):  # `seed_everything` writes there
        pl.seed_everything(3, workers=False)
        model = build()
        trainer = fit(model, callback, **{"max_steps": 6, **options()})
    return trainer, (model.state_dict(), torch.get_rng_state()), (random.getstate(), np.random.get_state()[1].tolist())
