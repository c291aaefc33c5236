"""Real runs, and a real TensorBoard that serves them."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
import torch
from helpers import Lit, Net, Stack, edited, fit, gan, mlp, regress
from pytorch_lightning.loggers import TensorBoardLogger
from servers import LOADERS, tensorboard, viewer
from torch import nn

from lightning_graphviz import GraphCallback
from lightning_graphviz.monitor.publisher import Publisher
from lightning_graphviz.outputs.tensorboard import PLUGIN_NAME
from lightning_graphviz.outputs.tensorboard.eventfile import EventFile
from lightning_graphviz.outputs.tensorboard.writer import EventWriter
from lightning_graphviz.storage.files import Place

HOSTILE = ["<script>alert(1)</script>", '"];', "constructor", "a:1", "^b", "<img src=x onerror=alert(1)>"]


def train(logs, name, model, callback=None, **options):
    logger = TensorBoardLogger(logs, name="", version=name, log_graph=name == "base_0")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Publisher, "draws_pictures", name in ("base_0", "gan"))  # the tab draws its own
        return fit(model, callback, logger=logger, enable_checkpointing=False, **options)


def two_terms(m, x, y):
    code = m.encoder(x)
    error, spread = regress(m, code, y), code.abs().mean()
    return error + 0.1 * spread


def growing(m, x, y):
    loss = regress(m, x, y)
    for _ in range(m.global_step):
        loss = loss.tanh()
    return loss


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    first = Lit(net=Stack())
    first.example_input_array, first.forward = torch.ones(1, 4), first.net.forward
    train(logs, "base_0", first)
    train(logs, "base_1", Lit(net=Stack(), optimizers=lambda m: torch.optim.Adam(m.parameters(), 0.5)))
    train(logs, "terms", Lit(two_terms, encoder=nn.Linear(4, 4), net=mlp()))
    broken = edited(Stack(), lambda m: m.layers[7].mlp.__setitem__(1, Net(lambda m, x: x.round())))
    train(logs, "broken", Lit(net=broken, spare=mlp()))
    train(logs, "gan", gan())
    train(logs, "growing", Lit(growing), GraphCallback(every_n_steps=1), max_steps=13)
    hostile = Lit(lambda m, x, y: sum(getattr(m, name)(x).sum() for name in HOSTILE), unused=nn.Identity())
    for width, name in enumerate([*HOSTILE, "<b>idle</b>"], 1):
        hostile.add_module(name, nn.Linear(4, width))
    train(logs, "hostile", hostile)
    EventWriter(EventFile(Place(str(logs / "damaged"))))._strings(
        "autograd/record/step=0/0", 0, [b"{", b""], PLUGIN_NAME
    )
    for folder in logs.glob("*/graphs"):  # the tab needs the event files alone
        shutil.move(folder, logs.parent / f"{logs.name}-files" / folder.parent.name)
    return logs


def get(url, **params):
    with urlopen(f"{url}?{urlencode(params)}", timeout=30) as response:
        return response.read()


def wait_for(condition):
    deadline = time.monotonic() + 40
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def listed(board):
    return {run["name"]: run["captures"] for run in json.loads(get(f"{board}data/plugin/{PLUGIN_NAME}/runs"))}


def is_loaded(board):
    runs = listed(board)
    return len(runs) >= 8 and len(runs["growing"]) == 13 and runs["hostile"][0].get("warnings")


@pytest.fixture(scope="module")
def servers(logs):
    """A TensorBoard under each loader, and `view`. They start side by side, as each takes seconds."""
    starts = {name: tensorboard(logs, *flags) for name, flags in LOADERS.items()}
    starts["view"] = viewer(logs.parent / f"{logs.name}-files")
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            urls = dict(zip(starts, pool.map(stack.enter_context, starts.values())))
        wait_for(lambda: all(is_loaded(urls[name]) for name in LOADERS))
        yield urls


@pytest.fixture(params=LOADERS)
def each_board(request, servers):
    return servers[request.param]


@pytest.fixture(scope="module")
def board(servers):
    """The browser sees only the routes, which answer alike under both loaders. This one also has a path prefix."""
    return servers["Python loader"]
