"""What a failure of ours costs: one warning for the run or, under `strict`, the run."""

from ..values.errors import GraphError, explain
from . import console


class Objection(GraphError):
    """Under `strict`, a warning or a difference from the baseline stops the run."""


class Failures:
    def __init__(self, *, strict: bool, speaks: bool) -> None:
        self.strict = strict
        self._may_warn = speaks

    def report(self, error: Exception) -> None:
        if self.strict:
            raise error
        console.log.debug("GraphCallback failed", exc_info=error)
        if self._may_warn:
            self._may_warn = False
            console.warn(f"{explain(error).rstrip('.')}. Training is not affected.")
