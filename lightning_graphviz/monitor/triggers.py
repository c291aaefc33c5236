"""Decides which batches are captured."""

import math
from enum import Enum, auto

from ..capture.events import Batch
from .options import MonitorOptions

_PROMPT_CHANGES = 8  # more than a schedule of unfreezing has in quick succession


def _next_multiple(now: int, every: int | None) -> float:
    return (now // every + 1) * every if every else math.inf


class Reason(Enum):
    """Why a batch is captured."""

    DUE = auto()  # known before it began
    NEW_LOSS = auto()  # these two are known only as a backward pass begins
    ALARM = auto()


class Triggers:
    """The first batch with a backward pass, then those that `every_n_steps`, `every_n_epochs` or the run call for."""

    def __init__(self, options: MonitorOptions) -> None:
        self._options = options
        self._step: float = 0
        self._epoch: float = 0
        self._changes = 0

    def is_due(self, batch: Batch) -> bool:
        return batch.step >= self._step or batch.epoch >= self._epoch

    @property
    def are_spent(self) -> bool:
        return self._step == self._epoch == math.inf

    def captured(self, batch: Batch) -> None:
        self._step = _next_multiple(batch.step, self._options.every_n_steps)
        self._epoch = _next_multiple(batch.epoch, self._options.every_n_epochs)

    def capture_from(self, step: int) -> None:
        self._step = min(self._step, step)

    def trained_set_changed(self, step: int) -> None:
        """Where that keeps happening, as among experts, each capture waits twice as long as the last."""
        due = step + 2 ** max(0, self._changes - _PROMPT_CHANGES) - 1
        if due < self._step:
            self._step, self._changes = due, self._changes + 1
