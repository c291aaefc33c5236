"""Trains a case once, and keeps what the tests look at."""

import contextlib
import random
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from lightning_graphviz import GraphWarning

from .case import Case


class Run(NamedTuple):
    weights: dict[str, bytes]  # buffers too
    random_state: dict[str, object]
    warned: list[str]
    folder: Path  # of the captures


def run(case: Case, folder: Path, *, seed: int, watched: bool) -> Run:
    graphs = folder / "graphs"
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    with contextlib.chdir(folder), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = case.train([case.callback(dirpath=graphs)] if watched else [], seed)
    weights = {name: _bits(value) for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    warned = [str(warning.message) for warning in caught if warning.category is GraphWarning]
    return Run(weights, _random_state(), warned, graphs)


def _bits(tensor: torch.Tensor) -> bytes:
    return tensor.numpy().tobytes()


def _random_state() -> dict[str, object]:
    _, keys, *position = np.random.get_state()
    return {"python": random.getstate(), "numpy": (keys.tobytes(), position), "torch": _bits(torch.get_rng_state())}
