"""Has a tracer follow the lines of chosen functions on this thread. Beside a debugger or coverage it does nothing."""

import ctypes
import inspect
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from .frames import Both, Tracer, stack_of
from .table import Subscription
from .this_thread import this_thread

# Tracers, and finalizers, which may run at any moment, are in these. Only the last are surely called by the user.
_RUN_IN_EVENTS = ("lightning_graphviz.", "weakref")
_CALLED_BY_USERS = ("lightning_graphviz.capture.trace", "lightning_graphviz.integrations.check")


class LineWatcher:
    """From its making to `stop`, asks for a tracer for each frame: first for the `running` ones, in order."""

    def __init__(self, tracer_for: Callable[[FrameType], Tracer | None], running: Sequence[FrameType]) -> None:
        self._table, self._source = this_thread.line_table, this_thread.line_source
        self._subscription = Subscription({}, tracer_for=tracer_for)
        self._resumed: set[Both] = set()
        self.is_on = self._source.may_trace_lines()
        if self.is_on:
            self._table.add(self._subscription)
            for frame in running:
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
                restore_tracer(frame, self._without_ours(frame.f_trace))
        self._resumed = set()

    def _without_ours(self, tracer: Any) -> Any:
        """Another watcher's may be in front of it."""
        if not isinstance(tracer, Both):
            return tracer
        tracer.second = self._without_ours(tracer.second)
        return tracer.second if tracer in self._resumed else tracer


def forget_locals(frame: FrameType) -> None:
    """Before Python 3.13, tracing a function or reading its locals leaves a copy that keeps its tensors alive."""
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED and not _may_be_in_event(frame):
        frame.f_locals.clear()
        # This marks the copy as done with, or the frame's next event would fill it again. With 0 it deletes nothing.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def restore_tracer(frame: FrameType, tracer: Any) -> None:
    """In the frame's own event ours stays, idle: Python 3.10 would go on to call it after it was freed."""
    if not _may_be_in_event(frame):
        frame.f_trace = tracer
        forget_locals(frame)


def _may_be_in_event(frame: FrameType) -> bool:
    """After a frame's own trace event Python writes the copy back, so emptying it then would delete the variables."""
    callee = next((inner for inner in stack_of(sys._getframe(1)) if inner.f_back is frame), None)
    module = str(callee.f_globals.get("__name__")) if callee else None
    return module is None or (module.startswith(_RUN_IN_EVENTS) and module not in _CALLED_BY_USERS)
