"""Keeps our failures from the user's run. They cost one warning or, under `strict`, the run."""

import os
from collections.abc import Callable
from typing import Any

from ..capture.interruptions import is_interruption, log
from ..capture.mode import own_work
from ..capture.norms import is_recording_cuda_graph
from ..values.errors import GraphError, explain
from . import console


class StrictError(GraphError):
    """Under `strict`, a warning or a difference from the baseline stops the run."""


class Guard:
    """A subclass says what is to be dropped when our work can't go on."""

    def __init__(self, *, strict: bool, speaks: bool) -> None:
        self.raises, self._speaks = strict, speaks
        self.on_raise: Callable[[Exception], None] = lambda _: None  # for a loop that would not tell of our error
        self.is_stopped = self._has_warned = False
        self._process = os.getpid()

    def batch_abandoned(self) -> None:
        """The rest of the batch, if one is running, will not be told."""

    def stop(self) -> None:
        """Nothing more is looked at."""
        self.is_stopped = True

    def guard(self, work: Callable[..., object], *arguments: Any) -> None:
        if os.getpid() != self._process:  # a forked child has neither our threads nor a claim on our files
            return
        try:
            if is_recording_cuda_graph():
                self.batch_abandoned()
            else:
                own_work(work, *arguments)
        except Exception as error:
            if is_interruption(error):
                self.batch_abandoned()
                raise
            was_running = not self.is_stopped
            if not isinstance(error, StrictError):
                self.stop()
            if self.raises:
                self.on_raise(error)
                raise
            self.failed(error, stops_us=was_running)

    def failed(self, error: Exception, *, stops_us: bool = False) -> None:
        """A failure after which we look at nothing more is told even if a lesser one came first."""
        if self.raises:
            raise error
        log.debug("GraphCallback failed", exc_info=error)
        if self._speaks and (stops_us or not self._has_warned):
            self._has_warned = True
            console.warn(f"{explain(error).rstrip('.')}. Training is not affected.")
