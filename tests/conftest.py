import gc
import io
import json
import logging
import os
import socket
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from helpers import SHARED, program
from hypothesis import HealthCheck, settings
from PIL import Image

from lightning_graphviz.capture import private
from lightning_graphviz.cli import main
from lightning_graphviz.monitor.publisher import Publisher
from lightning_graphviz.picture.engine import Engine

SYSTEM = Path(__file__).parent / "system"
SLOWEST_FIRST = [
    "tab",
    "op_database",
    "compiler",
    "sharding",
    "distributed",
    "faults",
    "following",
    "fresh_process",
    "real_graphs",
    "deep_graphs",
    "findings",
    "loops",
    "harmless",
    "release_1",
]

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=1500)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "seeded"))
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would put the files with the most tests first


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses
def pytest_collection_modifyitems(items):
    """The slow files go first, so that the workers end together."""
    for item in items:
        if item.path.is_relative_to(SYSTEM):
            item.add_marker("system")
    places = {f"test_{name}": place for place, name in enumerate(SLOWEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path.stem, len(places)))


@pytest.fixture(autouse=True, scope="module")
def libraries_frozen():
    """The libraries are millions of objects, which each garbage collection, also in a fork, would go through."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def pictures_only_if_marked(request, monkeypatch):
    """Drawing takes most of a short run's time. Under `pictures(png=False)` only the SVGs are real."""
    marker = request.node.get_closest_marker("pictures")
    if marker is None:
        monkeypatch.setattr(Publisher, "draws_pictures", False)
    elif not marker.kwargs.get("png", True):
        blank, render = io.BytesIO(), Engine.render
        Image.new("RGB", (1, 1)).save(blank, "png")
        monkeypatch.setattr(Engine, "rasterize", lambda *_: blank.getvalue())
        monkeypatch.setattr(
            Engine, "render", lambda self, dot, _: render(self, dot, ["svg"]) | {"png": blank.getvalue()}
        )


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    """Tables wrap to its width, which a worker of xdist would take for 80."""
    monkeypatch.setenv("COLUMNS", "160")


@pytest.fixture(autouse=True)
def nothing_compiled_yet():
    """On older torch the tape stays off once anything has been compiled, and while a tensor subclass exists."""
    if private.why_no_mode():
        torch.compiler.reset()
        gc.collect()


@pytest.fixture(scope="session")
def dot():
    return program("dot")


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("other people's torchviz files are not part of this repository")
    return SHARED


@pytest.fixture
def console():
    """The lines that the callback prints."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger = logging.getLogger("pytorch_lightning.graphviz")
    logger.addHandler(handler)
    yield lines
    logger.removeHandler(handler)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    path = program("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    """Through Mozilla's own driver, as Playwright needs a Firefox of its own making."""
    from marionette_driver.marionette import Marionette

    path, folder = program("firefox-esr", "firefox"), tmp_path_factory.mktemp("firefox")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    driver = Marionette(bin=path, port=port, headless=True, workspace=str(folder), gecko_log=str(folder / "log"))
    driver.start_session()
    driver.set_window_rect(width=1440, height=900)
    yield driver
    driver.quit(in_app=False, clean=True)


class Printed(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """Run the command line in this process."""

    def run(*words):
        capsys.readouterr()
        return Printed(main([str(word) for word in words]), *capsys.readouterr())

    return run
