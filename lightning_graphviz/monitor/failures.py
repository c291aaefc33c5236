"""What a failure of ours costs: one warning for the run or, under `strict`, the run."""

from ..capture.interruptions import log
from ..values.errors import GraphError, explain
from . import console


class Objection(GraphError):
    """Under `strict`, a warning or a difference from the baseline stops the run."""


class Failures:
    def __init__(self, *, strict: bool, speaks: bool) -> None:
        self._strict, self._speaks = strict, speaks
        self._has_warned = False

    @property
    def stop_the_run(self) -> bool:
        return self._strict

    def never_raise(self) -> None:
        """Once the user's own error is on its way, ours must not take its place."""
        self._strict = False

    def report(self, error: Exception, *, stops_us: bool = False) -> None:
        """A failure after which we look at nothing more is told even if a lesser one came first."""
        if self._strict:
            raise error
        log.debug("GraphCallback failed", exc_info=error)
        if self._speaks and (stops_us or not self._has_warned):
            self._has_warned = True
            console.warn(f"{explain(error).rstrip('.')}. Training is not affected.")
