"""Decides which batches are captured."""

import math

from ..capture.events import Batch
from .options import MonitorOptions


def _next_multiple(now: int, every: int | None) -> float:
    return (now // every + 1) * every if every else math.inf


class Triggers:
    """The first batch that has a backward pass, and then what `every_n_steps` and `every_n_epochs` ask for."""

    def __init__(self, options: MonitorOptions) -> None:
        self._options = options
        self._step: float = 0
        self._epoch: float = 0

    def is_due(self, batch: Batch) -> bool:
        return batch.step >= self._step or batch.epoch >= self._epoch

    @property
    def are_spent(self) -> bool:
        return self._step == self._epoch == math.inf

    def captured(self, batch: Batch) -> None:
        self._step = _next_multiple(batch.step, self._options.every_n_steps)
        self._epoch = _next_multiple(batch.epoch, self._options.every_n_epochs)
