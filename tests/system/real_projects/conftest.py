"""Trains each model three times for all its tests, and keeps the captures and the table if asked."""

import shutil
from pathlib import Path

import pytest
import torch

from lightning_graphviz import load

from . import table
from .cases import PACKAGES
from .runs import run

torch.set_num_threads(1)

CASES = [pytest.param(case, id=f"{package}-{case.name}") for package, cases in PACKAGES.items() for case in cases]
CAPTURES = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--keep", type=Path, metavar="FOLDER", help="keep each model's run folder here, under its name")
    parser.addoption("--table", type=Path, metavar="PAGE", help="renew the tables of this page if all tests pass")


def pytest_configure(config):
    config.stash[CAPTURES] = {}


def pytest_sessionfinish(session, exitstatus):
    if (page := session.config.getoption("--table")) and exitstatus == pytest.ExitCode.OK:
        table.renew(page, session.config.stash[CAPTURES])


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def plain(case, tmp_path_factory):
    return run(case, tmp_path_factory.mktemp("plain"), seed=1, watched=False)


@pytest.fixture(scope="module")
def watched(case, tmp_path_factory, pytestconfig):
    result = run(case, tmp_path_factory.mktemp("watched"), seed=1, watched=True)
    pytestconfig.stash[CAPTURES][case.name] = load(result.folder)
    if kept := pytestconfig.getoption("--keep"):
        for step in (kept / case.name).glob("step=*"):  # of an earlier run
            shutil.rmtree(step)
        shutil.copytree(result.folder, kept / case.name, dirs_exist_ok=True)
    return result


@pytest.fixture(scope="module")
def other_seed(case, tmp_path_factory):
    return run(case, tmp_path_factory.mktemp("other_seed"), seed=2, watched=True)
