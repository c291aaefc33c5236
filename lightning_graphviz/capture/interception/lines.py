"""Has a tracer follow the lines of chosen functions on this thread. Beside a debugger or coverage it does nothing."""

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from .frames import Both, Tracer, stack_of
from .table import Subscription
from .this_thread import this_thread


class LineWatcher:
    """From its making to `stop`, asks for a tracer for each frame: the running ones first, from the outermost."""

    def __init__(self, tracer_for: Callable[[FrameType], Tracer | None]) -> None:
        self._table, self._source = this_thread.line_table, this_thread.line_source
        self._subscription = Subscription({}, tracer_for=tracer_for)
        self._resumed: set[Both] = set()
        self.is_on = self._source.may_trace_lines()
        if self.is_on:
            self._table.add(self._subscription)
            for frame in reversed(list(stack_of(sys._getframe(1)))):
                if tracer := tracer_for(frame):
                    frame.f_trace = resumed = Both(tracer, frame.f_trace)
                    frame.f_trace_lines = True
                    self._resumed.add(resumed)
            self._source.refresh()

    def was_interrupted(self) -> bool:
        self._source.refresh()
        return not self.is_on or self._subscription.interrupted or not self._source.may_trace_lines()

    def stop(self) -> None:
        self._table.remove(self._subscription)
        self._source.refresh()
        for frame in stack_of(sys._getframe(1)) if self._resumed else ():
            if isinstance(frame.f_trace, Both):
                frame.f_trace = self._without_ours(frame.f_trace)
                forget_locals(frame)
        self._resumed = set()

    def _without_ours(self, tracer: Any) -> Any:
        """Another watcher's may be in front of it."""
        if not isinstance(tracer, Both):
            return tracer
        tracer.second = self._without_ours(tracer.second)
        return tracer.second if tracer in self._resumed else tracer


def forget_locals(frame: FrameType) -> None:
    """Before Python 3.13, tracing a function or reading its locals leaves a copy of them that keeps its tensors alive.

    Not for the frame whose own event is being handled: Python would write the emptied copy back.
    """
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        frame.f_locals.clear()
