"""The models behind tests/data/release-1, and the script that wrote it.

The data stands for what users of the first release (commit b29d37b) have on disk, so it is never written again, and
these models never change. It was made with torch 2.13, Lightning 2.6 and a checkout of that commit:

    PYTHONPATH=CHECKOUT python tests/support/release_1_runs.py

The files are as the release wrote them, except that pictures are left out, also from the event files, and that event
files are renamed so that they name no host.
"""

import json
import os
import warnings
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import TensorBoardLogger
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import lightning_graphviz
from lightning_graphviz import GraphCallback, GraphWarning, load, record, trace

DATA = Path(__file__).resolve().parents[1] / "data" / "release-1"
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu", "log_every_n_steps": 1}


def mlp(outputs=1, activation=nn.Tanh):
    return nn.Sequential(nn.Linear(4, 8), activation(), nn.Linear(8, outputs))


class Plain(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()

    def training_step(self, batch, batch_idx):
        x, y = batch
        return F.mse_loss(self.net(x), y)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class Faulty(Plain):
    """`spare` and `idle` never run, `gate` gets NaN, neither it nor `idle` is optimized, and the loss broadcasts."""

    def __init__(self):
        super().__init__()
        self.gate, self.spare, self.idle = nn.Linear(4, 4), nn.Linear(4, 3), nn.Linear(4, 2)

    def training_step(self, batch, batch_idx):
        x, y = batch
        h = self.gate(x)
        return (self.net(torch.where(h > 0, h.sqrt(), 0)) - y[:, 0]).pow(2).mean()

    def configure_optimizers(self):
        return torch.optim.SGD([*self.net.parameters(), *self.spare.parameters()], lr=0.01)


class Gan(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = mlp(4), mlp()

    def training_step(self, batch, batch_idx):
        real = batch[0]
        for_generator, for_critic = self.optimizers()
        fake = self.generator(torch.randn_like(real))
        self.update(for_critic, F.softplus(self.critic(fake.detach())).mean() + F.softplus(-self.critic(real)).mean())
        self.update(for_generator, F.softplus(-self.critic(fake)).mean())

    def update(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.generator.parameters()), torch.optim.SGD(self.critic.parameters(), lr=0.01)]


class Tied(Plain):
    """Tied weights, a frozen module, and a block behind reentrant checkpointing."""

    def __init__(self):
        super().__init__()
        self.net = mlp(4)
        self.embed, self.frozen, self.head = nn.Embedding(5, 4), nn.Linear(4, 4), nn.Linear(4, 5, bias=False)
        self.frozen.requires_grad_(False)
        self.head.weight = self.embed.weight

    def training_step(self, batch, batch_idx):
        tokens = batch[0].argmax(1)
        h = checkpoint(self.net, self.frozen(self.embed(tokens)), use_reentrant=True)
        return F.cross_entropy(self.head(h), tokens + 1)


class Thawed(Plain):
    """The first layer is frozen until step 2."""

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.net[0].requires_grad_(self.global_step >= 2)

    def on_fit_start(self):
        self.net[0].requires_grad_(False)


class Arithmetic(Plain):
    """Weighted terms, constants, dropout, an op with two outputs, and attributes of each type."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.GELU("tanh"), nn.Dropout(0.25), nn.Linear(8, 4))

    def training_step(self, batch, batch_idx):
        x, y = batch
        mean, log_variance = self.net(x).chunk(2, dim=1)
        error = F.smooth_l1_loss(mean.sum(1, keepdim=True), y, beta=0.5)
        divergence = -0.5 * (1 + log_variance - mean**2 - log_variance.exp()).mean()
        return error + 0.1 * divergence + 1e-3 * self.net[0].weight.abs().sum() / 4


# Each run's model, and its callback's options.
RUNS = {
    "arithmetic": (Arithmetic, {}),
    "faulty": (Faulty, {"source_lines": True}),
    "gan": (Gan, {}),
    "ranks": (Plain, {"all_ranks": True}),
    "thawed": (Thawed, {"every_n_steps": 2}),
    "tied": (Tied, {}),
}


def pinned():
    """Equal blocks with attention, and a loop."""
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    model = nn.ModuleDict({"encoder": nn.TransformerEncoder(layer, 2), "cell": nn.GRUCell(4, 4)})
    with record(model) as recording:
        state = None
        for x in model.encoder(torch.randn(2, 3, 4)).unbind(1):
            state = model.cell(x, state)
        return recording.trace(state.sum())


def traced():
    """Named outputs, one of them a view, and a leaf that is no parameter."""
    model = nn.Sequential(nn.Conv1d(2, 3, 2, stride=2), nn.BatchNorm1d(3), nn.ReLU())
    features = model(torch.randn(2, 2, 6, requires_grad=True))
    return trace({"score": features.double().softmax(-1).amax(), "first": features[:, 0]}, model)


GRAPHS = {"pinned.json": pinned, "traced.json": traced}


def loader():
    generator = torch.Generator().manual_seed(1)
    x, y = torch.randn(32, 4, generator=generator), torch.randn(32, 1, generator=generator)
    return DataLoader(TensorDataset(x, y), batch_size=8)


def fit(model, callback, **options):
    """Train for one epoch of four batches, and return the callback's warnings."""
    options = {**QUIET, "max_epochs": 1, "logger": False, "enable_checkpointing": False, **options}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        pl.Trainer(callbacks=[callback], **options).fit(model, loader())
    return [str(warning.message) for warning in caught if issubclass(warning.category, GraphWarning)]


def events_in(path):
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from tensorboard.compat.proto.event_pb2 import Event

    return [Event.FromString(raw) for raw in RawEventFileLoader(str(path)).Load()]


def _tidy(run):
    from tensorboard.summary.writer.record_writer import RecordWriter

    for path in [path for path in run.rglob("*") if path.suffix in (".png", ".svg", ".yaml")]:
        path.unlink()
    for number, path in enumerate(sorted(run.glob("events.out.*"))):
        with open(run / f"events.out.tfevents.{number}.release", "wb") as file:
            for event in events_in(path):
                if not any(value.HasField("image") for value in event.summary.value):
                    RecordWriter(file).write(event.SerializeToString())
        path.unlink()


def _fingerprints(path):
    capture = load(path)
    return {"capture": capture.fingerprint, "graphs": {graph.name: graph.fingerprint for graph in capture.graphs}}


def main():
    print("Writing with", lightning_graphviz.__file__)
    DATA.mkdir(parents=True)  # fails rather than replace what the release wrote
    os.chdir(DATA.parents[1])  # paths are stored relative to the working directory
    for name, (model, options) in RUNS.items():
        torch.manual_seed(0)
        ranks = {"devices": 2, "strategy": "ddp_spawn"} if options.get("all_ranks") else {}
        logger = TensorBoardLogger(DATA, name="runs", version=name, default_hp_metric=False)
        fit(model(), GraphCallback(**options), logger=logger, **ranks)
        _tidy(DATA / "runs" / name)
    for name, make in GRAPHS.items():
        make().save(DATA / name)
    load(DATA / "runs/arithmetic").save(DATA / "arithmetic.dot")  # in the run's folder, it would stand for the record
    load(DATA / "arithmetic.dot").save(DATA / "from-dot.json")
    paths = sorted([*DATA.rglob("*.json"), DATA / "arithmetic.dot"])
    fingerprints = {path.relative_to(DATA).as_posix(): _fingerprints(path) for path in paths}
    (DATA / "fingerprints.json").write_text(json.dumps(fingerprints, indent=2) + "\n")


if __name__ == "__main__":
    main()
