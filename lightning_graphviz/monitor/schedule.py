"""Decides which batches are captured, and when the tape runs."""

import math
from collections.abc import Callable
from enum import Enum, auto

from ..capture import private
from ..capture.events import Batch
from ..capture.tape import LONG_PATIENCE, PATIENCE, Tape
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

    def something_changed(self, step: int) -> None:
        """Where that keeps happening, as among experts, each capture waits twice as long as the last."""
        due = step + 2 ** max(0, self._changes - _PROMPT_CHANGES) - 1
        if due < self._step:
            self._step, self._changes = due, self._changes + 1


_MISSING = "each op's module is inferred, and there are no lines, cuts, names of terms or edges without a gradient."


class Taping:
    """It sees to it that a long stretch without a backward pass is not slowed for long."""

    def __init__(self, prepare: Callable[[Tape], None], *, patient: bool) -> None:
        self._prepare = prepare  # for each new tape
        self._tape: Tape | None = None
        self._patience = LONG_PATIENCE if patient else PATIENCE
        self._after_last_pass = 0  # an index on the tape
        self._had_pass = False
        self.is_ahead = False  # the loop tells of a batch only once its forward pass is over

    @property
    def tape(self) -> Tape | None:
        """If it has missed nothing."""
        return self._tape if self._tape and self._tape.is_whole else None

    @property
    def was_started(self) -> bool:
        return self._tape is not None

    def batch_expected(self, *, wanted: bool) -> None:
        self.is_ahead = True
        if not wanted:
            self.stop()
        elif self._tape is None or (self._had_pass and not self._tape.is_whole):
            self._start()

    def batch_begins(self, batch: Batch, *, wanted: bool) -> None:
        if self.is_ahead:
            if self._tape:
                self._tape.forget_before(self._after_last_pass)
            return
        self.stop()
        if wanted and self._patience > 0:
            tape = self._start()
            tape.name_batch(batch.data())
            if batch.is_in_keywords:
                tape.take_keywords_for_batch()

    def _start(self) -> Tape:
        self._tape, self._after_last_pass, self._had_pass = Tape(self._patience), 0, False
        self._prepare(self._tape)
        return self._tape

    def pass_ended(self, *, is_last: bool) -> None:
        self._had_pass = True
        self._patience = max(self._patience, PATIENCE)
        if self._tape:
            self._after_last_pass = self._tape.end
            if is_last:
                self._tape.stop()

    def try_longer(self) -> bool:
        """After a capture that the tape had given up on. Training has now begun, so once more is worth the wait."""
        if self._patience == LONG_PATIENCE or private.why_no_mode():
            return False
        self._patience = LONG_PATIENCE
        if self._tape:
            self._tape.patience = LONG_PATIENCE
        return True

    def stop(self) -> None:
        tape, self._tape = self._tape, None
        if tape:
            self._patience -= 0 if self._had_pass or self.is_ahead else max(tape.end, tape.idle_ops)
            tape.close()


def what_is_missing() -> str:
    """For the limits of a capture that has no tape."""
    if obstacle := private.why_no_mode():
        return f"This torch can't watch ops beside {obstacle}, so {_MISSING}"
    return f"The ops of the forward pass could not be followed to its end, so {_MISSING}"
