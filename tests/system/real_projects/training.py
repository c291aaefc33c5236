"""A Trainer for every model, and a Lightning module for those whose package has none."""

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .case import STEPS

TRAINER_OPTIONS = {
    "accelerator": "cpu",
    "enable_checkpointing": False,
    "enable_model_summary": False,
    "enable_progress_bar": False,
    "logger": False,
}


class Wrapper(pl.LightningModule):
    def __init__(self, net: nn.Module, loss_of: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self.net, self.loss_of = net, loss_of

    def training_step(self, batch: Tensor) -> Tensor:
        return self.loss_of(self.net)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW((weight for weight in self.parameters() if weight.requires_grad), lr=1e-3)


def fit(model: pl.LightningModule, loader: DataLoader, callbacks: list[Any]) -> nn.Module:
    pl.Trainer(callbacks=callbacks, max_steps=STEPS, **TRAINER_OPTIONS).fit(model, loader)
    return model


def in_lightning(
    build: Callable[[], nn.Module], loss_of: Callable[[Any], Tensor]
) -> Callable[[list[Any], int], nn.Module]:
    """A case's `train`. `loss_of` takes the net and draws its own batch, so that each seed has other data."""
    return lambda callbacks, _seed: fit(Wrapper(build(), loss_of), DataLoader(range(STEPS)), callbacks)
