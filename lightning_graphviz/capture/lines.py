"""Notes the line that makes each op, by torch's count of ops, and shows `Scopes` each function that returns."""

import sys
from bisect import bisect_right
from collections import Counter
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from . import private
from .interception.frames import Tracer, stack_of
from .interception.line_watcher import LineWatcher, forget_locals, restore_tracer
from .private import never_compiled
from .scopes import Scopes
from .user_code import Owner, is_trainer, owner_of, source_text

# Code that makes no op, such as a data set's or a simulator's, is not followed for long.
_MOST_IDLE_LINES = 2_000
_MOST_IDLE_CALLS = 20
_ALWAYS_FOLLOWED = -sys.maxsize


class Line(NamedTuple):
    code: CodeType
    number: int

    def __str__(self) -> str:
        return source_text(self.code.co_filename, self.number)


class Stretch(NamedTuple):
    """Ops in a row that one line made, in one run of it."""

    line: Line | None = None  # the innermost that is followed
    own_line: Line | None = None  # the innermost of the user's own code
    scope: int = 0  # which call of the function
    line_run: int = 0  # which run of the line
    is_in_functional: bool = False  # made inside one function of torch.nn.functional


class _FrameTracer:
    """The tracer of one frame."""

    __slots__ = (
        "_caller",
        "_first_op",
        "_idle_lines",
        "_line_op",
        "_lines",
        "code",
        "is_own",
        "line",
        "line_run",
        "lines_with_ops",
        "scope",
    )

    @never_compiled
    def __init__(self, lines: "LineRecorder", frame: FrameType, owner: Owner) -> None:
        self._lines, self._caller, self._first_op, self._idle_lines = lines, lines.running, lines.catch_up(), 0
        self.code, self.line, self.is_own = frame.f_code, frame.f_lineno or 0, owner is Owner.USER
        self.scope = self.line_run = lines.next_id()
        self._line_op, self.lines_with_ops = self._first_op, set[int]()
        lines.running = self

    @never_compiled
    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        lines = self._lines
        if not lines.is_on:
            return
        before, now = self._line_op, self.finish_line()
        if event == "line":
            self.line, self.line_run, lines.running = frame.f_lineno or self.line, lines.next_id(), self
            self._idle_lines = self._idle_lines + 1 if now == before else 0
            if self._idle_lines > _MOST_IDLE_LINES and now == self._first_op and self._caller:
                frame.f_trace_lines = False
        elif event == "return":
            lines.running = self._caller
            lines.returned(frame, self, argument)

    @never_compiled
    def finish_line(self) -> int:
        now = self._lines.catch_up()
        if now != self._line_op:
            self.lines_with_ops.add(self.line)
            self._line_op = now
        return now

    @never_compiled
    def stretch(self) -> Stretch:
        own: _FrameTracer | None = self
        while own and not own.is_own:
            own = own._caller
        return Stretch(Line(self.code, self.line), Line(own.code, own.line) if own else None, self.scope, self.line_run)

    def with_callers(self) -> list["_FrameTracer"]:
        calls = [self]
        while caller := calls[-1]._caller:
            calls.append(caller)
        return calls


class LineRecorder:
    """Records which line makes each op on this thread, until `stop`."""

    def __init__(self) -> None:
        self._next_op = private.op_counter()
        self.scopes = Scopes()
        self.is_on = True
        self.running: _FrameTracer | None = None
        self.last_op = self._next_op()
        self._last_id = 0
        self._is_in_functional = False
        self._firsts: list[int] = [0]  # from each of these ops on, the ops are of the stretch beside it
        self._stretches = [Stretch()]
        self._idle_calls: Counter[int] = Counter()  # in a row, by code
        self._texts: dict[tuple[int, int], str] = {}
        # Not those that started the trainer: the line of `trainer.fit` makes no op.
        running = list(takewhile(lambda frame: not is_trainer(frame), stack_of(sys._getframe(1))))
        self._watcher = LineWatcher(self._tracer_for, running[::-1])

    def stop(self) -> None:
        if self.is_on:
            self.catch_up()
            self.is_on, self.running = False, None
            self._firsts.append(self.last_op)
            self._stretches.append(Stretch())
            self._watcher.stop()
            for frame in stack_of(sys._getframe(1)):
                if isinstance(frame.f_trace, _FrameTracer) and frame.f_trace._lines is self:
                    restore_tracer(frame, None)

    @never_compiled
    def next_id(self) -> int:
        self._last_id += 1
        return self._last_id

    @never_compiled
    def catch_up(self) -> int:
        """Give the ops made since the last event to the line that is running."""
        now = self._next_op()
        if now != self.last_op:
            stretch = self.running.stretch() if self.running else Stretch()
            self._firsts.append(self.last_op)
            self._stretches.append(stretch._replace(is_in_functional=True) if self._is_in_functional else stretch)
            self.last_op = now
        return now

    @never_compiled
    def _tracer_for(self, frame: FrameType) -> Tracer | None:
        owner = owner_of(frame)
        if owner is not Owner.FRAMEWORK:
            return _FrameTracer(self, frame, owner) if self._idle_calls[id(frame.f_code)] < _MOST_IDLE_CALLS else None
        if self._is_in_functional or self.running is None or frame.f_globals.get("__name__") != "torch.nn.functional":
            return None
        self.catch_up()
        self._is_in_functional, frame.f_trace_lines = True, False
        return self._in_functional

    @never_compiled
    def _in_functional(self, _frame: FrameType, event: str, _argument: object) -> None:
        if event == "return" and self.is_on:
            self.catch_up()
            self._is_in_functional = False

    @never_compiled
    def returned(self, frame: FrameType, call: _FrameTracer, value: object) -> None:
        code = id(frame.f_code)
        if call.lines_with_ops:
            self._idle_calls[code] = _ALWAYS_FOLLOWED
        elif torch.is_grad_enabled():  # a rollout's `forward` makes its ops later
            self._idle_calls[code] += 1
        self.scopes.note_return(
            frame, call.scope, self.running.scope if self.running else 0, call.lines_with_ops, value
        )

    def look_at_running_calls(self) -> None:
        """A loss may be a local of a function that has not returned."""
        if not self.is_on:
            return
        self.catch_up()
        if self._watcher.was_interrupted():  # a debugger has taken over, so no line can be trusted
            self._firsts, self._stretches = [0], [Stretch()]
            self.stop()
            return
        calls = self.running.with_callers() if self.running else []
        making = {stretch.scope for stretch in self._stretches}
        for frame in stack_of(sys._getframe(1)):
            if call := next((call for call in calls if call.code is frame.f_code), None):
                calls.remove(call)
                if call.scope in making:
                    call.finish_line()
                    self.scopes.note(frame, call.scope, 0, call.lines_with_ops)
                    forget_locals(frame)

    def stretch_of(self, op: int) -> tuple[Stretch, range]:
        """With the numbers of its ops."""
        after = bisect_right(self._firsts, op)
        stop = self._firsts[after] if after < len(self._firsts) else self.last_op
        return self._stretches[after - 1] if op < self.last_op else Stretch(), range(self._firsts[after - 1], stop)

    def here(self) -> Stretch:
        return self.running.stretch() if self.running else Stretch()

    def source_of(self, stretch: Stretch) -> str:
        line = stretch.own_line or stretch.line
        if line is None:
            return ""
        key = id(line.code), line.number
        return self._texts.get(key) or self._texts.setdefault(key, str(line))
