"""The models behind tests/data/release-2, and the script that wrote it. Between them they have each observation.

The data stands for what users of the second release (commit 8758244) have on disk, so it is never written again, and
these models never change. It was made with torch 2.13, Lightning 2.6 and a checkout of that commit:

    PYTHONPATH=CHECKOUT python tests/support/release_2_runs.py

Only the records and the histories are kept.
"""

import copy
import os
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_graphviz import GraphCallback

DATA = Path(__file__).resolve().parents[1] / "data" / "release-2"


def mlp(*more):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), *more, nn.Linear(8, 1))


class Plain(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def training_step(self, batch, index):
        return F.mse_loss(self.net(batch[0]), batch[1]) + self.more(batch[0], index)

    def more(self, x, index):
        return 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class Faulty(Plain):
    """A cut, zeros, a dropout in eval mode, a leak, a replaced layer, a teacher and a trained target."""

    def __init__(self):
        super().__init__()
        self.net, self.cut, self.flat, self.late, self.kept = mlp(nn.Dropout(0.5)).eval(), mlp(), mlp(), mlp(), []
        self.online = mlp()
        self.target, self.teacher = copy.deepcopy(self.online), copy.deepcopy(self.online)

    def configure_optimizers(self):
        trained = [p for name, p in self.named_parameters() if not name.startswith("teacher")]
        self.late[0] = nn.Linear(4, 8)
        return torch.optim.SGD(trained, 0.01)

    def more(self, x, index):
        self.kept.append(self.online(x))
        of_faults = self.cut(x).detach() * self.late(x) + self.flat(x).round()
        return of_faults.mean() + F.mse_loss(self.online(x), self.target(x))


class Stopping(Plain):
    def __init__(self):
        super().__init__()
        self.head = mlp()

    def more(self, x, index):
        return self.head(x).mean() if index < 5 else 0


class Exploding(Plain):
    def more(self, x, index):
        return self.net(x).mean() * 0 - self.net[0].weight.square().sum() * 4.0**index


class Stale(Plain):
    def optimizer_zero_grad(self, *_):
        pass


class Rounded(Plain):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 1, dtype=torch.bfloat16)

    def training_step(self, batch, index):
        return F.mse_loss(self.net(batch[0].bfloat16()).float(), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-7)


RUNS = {kind.__name__.lower(): kind for kind in (Plain, Faulty, Stopping, Exploding, Stale, Rounded)}


def train(name, folder):
    torch.manual_seed(0)
    loader = DataLoader(TensorDataset(torch.randn(240, 4), torch.randn(240, 1)), batch_size=8)
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    trainer = pl.Trainer(callbacks=[GraphCallback(dirpath=folder)], accelerator="cpu", max_epochs=1, **off)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer.fit(RUNS[name](), loader)


if __name__ == "__main__":
    DATA.mkdir()  # fails rather than replace what the release wrote
    os.chdir(DATA)
    for name in RUNS:
        train(name, f"{name}/graphs")
    for path in DATA.rglob("*"):
        if path.is_file() and path.suffix != ".json":
            path.unlink()
