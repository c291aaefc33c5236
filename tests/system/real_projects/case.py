"""What a model must give to be tested."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from lightning_graphviz import GraphCallback

STEPS = 16  # a finding in doubt waits for 12 batches


class TrueWarning(NamedTuple):
    """A warning that a model has earned."""

    code: str
    subjects: tuple[str, ...]
    reason: str


@dataclass(frozen=True)
class Case:
    name: str
    train: Callable[[list[Any], int], nn.Module]  # takes the trainer's callbacks and the seed, which is already set
    warnings: tuple[TrueWarning, ...] = ()
    stored_seed: str | None = None  # the hyperparameter in which the package keeps the seed
    callback: Callable[..., Any] = GraphCallback
