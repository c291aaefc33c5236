"""The source of calls before Python 3.12: the thread's trace function or, if that is taken, its profile function.

Either slows all Python code while it is set. So it is taken off while `torch.compile` compiles, during our own work,
and, in a long watch, during each call that is on no route to a watched function.
"""

import dis
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from .. import private
from ..private import never_compiled, outside_compiler
from .frames import when_freed
from .table import Table

_RETURN = dis.opmap["RETURN_VALUE"]
_SUSPENDS = 0x20 | 0x80 | 0x200  # the flags of generators and coroutines, whose frames outlive their turn
_OWN_PACKAGES = (__package__, private.__package__)  # to pass over the code that takes the slot back would never end


class _Slot(NamedTuple):
    get: Callable[[], object]
    set: Callable[[Any], None]


# The trace slot comes first: torch 2.4's profiler fails if it starts while there is a profile function.
_SLOTS = _Slot(sys.gettrace, sys.settrace), _Slot(sys.getprofile, sys.setprofile)


class Source:
    """Feeds the table of the thread that made it."""

    def __init__(self, table: Table) -> None:
        self._table, self._thread = table, threading.get_ident()
        self._listener = self._on_event  # one bound method, to be known by its identity
        self._listening = False
        self._pauses = 0
        self._forget_compiler: private.Undo | None = None

    @outside_compiler
    def refresh(self) -> None:
        """Hold a slot if and only if there is something to watch."""
        if threading.get_ident() != self._thread:
            return  # that thread lets go at its next call
        if self._listening and all(slot.get() is not self._listener for slot in _SLOTS):
            self._listening = False
            self._note_interruption()
        wanted = bool(self._table.subscriptions)
        if self._pauses or not wanted:
            self._let_go()
        if wanted and not self._forget_compiler:
            self._forget_compiler = private.around_compilation(self.pause, self.resume)
        elif self._forget_compiler and not wanted and not self._pauses:
            self._forget_compiler()
            self._forget_compiler = None
        if wanted and not self._pauses and not self._listening:
            self._take_a_slot()

    def pause(self) -> None:
        if threading.get_ident() == self._thread:
            self._pauses += 1
            self.refresh()

    def resume(self) -> None:
        if threading.get_ident() == self._thread:
            self._pauses = max(0, self._pauses - 1)
            self.refresh()

    def _take_a_slot(self) -> None:
        self._let_go()
        if slot := next((slot for slot in _SLOTS if slot.get() is None), None):
            self._listening = True
            slot.set(self._listener)
        else:
            self._note_interruption()

    def _let_go(self) -> None:
        """Of both slots: a tool that saves and restores one may have put us back in it."""
        self._listening = False
        for slot in _SLOTS:
            if slot.get() is self._listener:
                slot.set(None)

    def _note_interruption(self) -> None:
        for subscription in self._table.subscriptions:
            subscription.interrupted = True

    @never_compiled
    def _on_event(self, frame: FrameType, event: str, _argument: object) -> object:
        """This is the hot path. In the trace slot, what it returns gets the frame's later events."""
        if event == "call":
            table = self._table
            if id(frame.f_code) in table.starters:
                return self._started(frame)
            if table.routes is not None and id(frame.f_code) not in table.routes:
                self._pass_over(frame)
        elif event == "return" and id(frame) in self._table.enders:
            self._table.ended(frame, frame.f_code.co_code[frame.f_lasti] == _RETURN)
        return None

    @never_compiled
    def _started(self, frame: FrameType) -> object:
        if sys.gettrace() is not self._listener:
            self._table.started(frame)
            return None
        if sys.getprofile() is self._listener:
            sys.setprofile(None)  # or each call would be told twice
        frame.f_trace_lines = False
        self._table.started(frame)
        return self._listener

    @outside_compiler
    def _pass_over(self, frame: FrameType) -> None:
        if not self._table.subscriptions:
            self.refresh()
        elif frame.f_code.co_flags & _SUSPENDS or frame.f_globals.get("__package__") in _OWN_PACKAGES:
            return
        elif when_freed(frame, self.refresh):
            self._let_go()
