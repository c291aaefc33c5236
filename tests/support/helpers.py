"""Small models, a real Trainer, and ways to look at what they make."""

import copy
import gc
import multiprocessing
import os
import shutil
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import networkx as nx
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_graphviz import GraphCallback, GraphWarning, load, record
from lightning_graphviz.storage import dotfile
from lightning_graphviz.values.ops import op_name

SHOWS_SHAPES = hasattr(torch.ones(1, requires_grad=True).sin().grad_fn, "_input_metadata")
needs_shapes = pytest.mark.skipif(not SHOWS_SHAPES, reason="this torch shows neither an op's shapes nor its constants")
SHOWS_SAVED = hasattr(torch._C._autograd.SavedTensor, "data")
needs_constants = pytest.mark.skipif(not SHOWS_SAVED, reason="this torch does not show saved tensors")
ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared" / "graphs"
DATA = ROOT / "tests" / "data"
QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu", "log_every_n_steps": 1}
SVG = "{http://www.w3.org/2000/svg}"


def mlp(*widths):
    widths = widths or (4, 8, 1)
    layers = [layer for a, b in zip(widths, widths[1:]) for layer in (nn.Linear(a, b), nn.Tanh())]  # noqa: RUF007
    return nn.Sequential(*layers[:-1])


def data(batch_size=8, rows=128, **options):
    generator = torch.Generator().manual_seed(1)
    tensors = torch.randn(rows, 4, generator=generator), torch.randn(rows, 1, generator=generator)
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size, **options)


def regress(m, x, y):
    return F.mse_loss(m.net(x), y)


def adam(m):
    return torch.optim.Adam(m.parameters(), lr=0.01)


class Lit(pl.LightningModule):
    """`step(self, x, y)` is the training step, and the keywords are the modules."""

    def __init__(self, step=regress, optimizers=adam, manual=False, **parts):
        super().__init__()
        self.step, self.make_optimizers, self.automatic_optimization = step, optimizers, not manual
        for name, part in (parts or {"net": mlp()}).items():
            setattr(self, name, part)

    def training_step(self, batch, batch_idx):
        self.batch_idx = batch_idx
        return self.step(self, *batch)

    def configure_optimizers(self):
        return self.make_optimizers(self)


def update(m, optimizer, loss, backward=None):
    optimizer.zero_grad()
    (backward or m.manual_backward)(loss)
    optimizer.step()


def gan(backward=None, toggle=False, critic_steps=1):
    def step(m, x, _y):
        for_g, for_d = m.optimizers()
        fake = m.generator(torch.randn_like(x))
        update(m, for_d, F.softplus(m.critic(fake.detach())).mean() + F.softplus(-m.critic(x)).mean(), backward)
        if (m.batch_idx + 1) % critic_steps == 0:
            if toggle:
                m.toggle_optimizer(for_g)
            update(m, for_g, F.softplus(-m.critic(fake)).mean(), backward)
            if toggle:
                m.untoggle_optimizer(for_g)

    return Lit(step, lambda m: [adam(m.generator), adam(m.critic)], True, generator=mlp(4, 8, 4), critic=mlp())


def fit(model, callback=None, *, loader=None, ckpt_path=None, callbacks=(), **options):
    """Train, and return the trainer with the callback's warnings as `.warned`."""
    callbacks = [*callbacks] if callback is False else [callback or GraphCallback(), *callbacks]
    trainer = pl.Trainer(callbacks=callbacks, **{**QUIET, "max_steps": 3, **options})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(model, data() if loader is None else loader, ckpt_path=ckpt_path)
    trainer.caught = [str(warning.message) for warning in caught]
    trainer.warned = [str(warning.message) for warning in caught if warning.category is GraphWarning]
    return trainer


def captured(model, *, options=None, **trainer_options):
    """The capture of a run that gave no warning but its findings."""
    trainer = fit(model, GraphCallback(**(options or {})), **trainer_options)
    capture = load(trainer.logger.log_dir)
    assert trainer.warned == [] or sorted(trainer.warned) == sorted(map(str, capture.warnings))
    assert len(trainer.warned) == len(capture.warnings)
    return capture


def in_child(work):
    """The result of a function that may crash or limit its process. A fork spares the import of torch."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _inherit, [work]) as pool:
        return pool.submit(_run_inherited).result(120)


def _inherit(work):
    gc.freeze()  # a collection would copy every page of the parent
    _run_inherited.work = work


def _run_inherited():
    return _run_inherited.work()


def no_listener():
    """Is nothing of ours left on this thread: no dispatch mode, and no wrapper around the backward pass?"""
    is_unwrapped = torch.autograd._engine_run_backward is torch.autograd.graph._engine_run_backward
    return is_unwrapped and not torch._C._len_torch_dispatch_stack() and torch._C._is_multithreading_enabled()


def inject_failure(monkeypatch, target):
    """Make the package's function `target` raise ZeroDivisionError. The list that is returned grows with each call."""
    calls = []

    def fail(*_, **__):
        calls.append(target)
        return 1 / 0

    monkeypatch.setattr(f"lightning_graphviz.{target}", fail)
    return calls


def limit_file_size(size):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def op_names(graph):
    return [op_name(node.name) for node in graph.nodes if node.kind == "op"]


def recorded(model, *inputs):
    with record(model) as recording:
        loss = model(*inputs).sum()
    return recording.trace(loss)


def files_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def svg_boxes(svg):
    """The text of each box."""
    groups = ElementTree.fromstring(svg).iter(f"{SVG}g")
    return [" | ".join(t.text for t in g.iter(f"{SVG}text")) for g in groups if g.get("class") == "node"]


def svg_text(svg):
    return "\n".join(text.text or "" for text in ElementTree.fromstring(svg).iter(f"{SVG}text"))


def drawn(graph, **options):
    graph.save("drawn.svg", **options)
    return Path("drawn.svg").read_bytes()


def dot_network(source):
    """What Graphviz would show of a DOT text: labels, colours and edges."""
    parsed, network = dotfile.parse(source), nx.MultiDiGraph()
    for name, declarations in parsed.nodes.items():
        look = {key: value for declaration in declarations for key, value in declaration.items()}
        label = "\n".join(line.strip() for line in dotfile.label_text(look["label"]).split("\n"))
        network.add_node(name, look=(label, look.get("fillcolor")))
    for tail, head, style in parsed.edges:
        network.add_edge(tail, head, look=str(sorted(style.items())))
    return network


def isomorphic(a, b):
    same_edges = nx.isomorphism.categorical_multiedge_match("look", None)
    return nx.is_isomorphic(a, b, lambda x, y: x["look"] == y["look"], same_edges)


class Block(nn.Module):
    def __init__(self, width=4, hidden=8, act=nn.GELU):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), act(), nn.Linear(hidden, width))
        self.join = torch.add

    def forward(self, x):
        return self.join(x, self.mlp(self.norm(x)))


class Stack(nn.Module):
    def __init__(self, depth=12, **block):
        super().__init__()
        self.embed = nn.Linear(4, 4)
        self.layers = nn.ModuleList(Block(**block) for _ in range(depth))
        self.head = nn.Linear(4, 1)

    def forward(self, x):
        x = self.embed(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Net(nn.Module):
    """`forward(self, *inputs)` as a function, and the modules as keywords."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.function = forward
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def edited(model, edit):
    model = copy.deepcopy(model)
    edit(model)
    return model


STEP_0 = "lightning_logs/version_0/checkpoints/graphs/step=0"


FILES = ["capture.json", "history.json", "loss.dot", "loss.png", "loss.svg", "report.md"]


def scaler_plugin(**options):
    scaler = torch.amp.GradScaler("cpu", **options)
    return pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)


def logging_step(m, x, y):
    m.log("index", float(m.batch_idx))
    return regress(m, x, y)


def save_run(name, model):
    recorded(model, torch.ones(2, 4)).save(f"logs/{name}/checkpoints/graphs/step=0/capture.json")
    return f"logs/{name}"


def program(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{names[0]} is not installed")
    return path
