"""Keeps one dispatch mode on a thread for as long as anything watches its ops.

A forward pass is no block of code, so the mode comes and goes while the user's own modes and scopes are open. It
therefore lies at the bottom of the stack, where the `with` of another mode never meets it.
"""

import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from . import private
from .interruptions import optional
from .private import never_compiled

_aten = torch.ops.aten
# For each op: where its result has the values and the vectors, and the function for the values alone.
_SPECTRA: dict[int, tuple[int, int, Callable[..., Tensor]]] = {
    id(_aten._linalg_svd.default): (1, 0, lambda matrix, _args: torch.linalg.svdvals(matrix)),
    id(_aten._linalg_eigh.default): (0, 1, lambda matrix, args: torch.linalg.eigvalsh(matrix, *args[:1])),
    id(_aten.linalg_eig.default): (0, 1, lambda matrix, _args: torch.linalg.eigvals(matrix)),
}
_CTC = id(_aten._ctc_loss.Tensor)
AFFECTED = frozenset({*_SPECTRA, _CTC})  # by id, as an op's hash is slow


def undo_effect(frame: FrameType, function: Any, args: Any, result: Any) -> object:
    """For an op in `AFFECTED`. Keep what this gives until the op's caller has returned."""
    with optional("undoing the tape's effect on an op"):
        if id(function) == _CTC:
            private.wrap_recomputations(frame, _beside_a_mode)
        elif type(args[0]) is Tensor and not (args[0].requires_grad and torch.is_grad_enabled()):
            return _values_alone_if_unused(frame, function, args, result)
    return None


def _beside_a_mode(recompute: Callable[..., object], *args: object) -> object:
    """`ctc_loss` saves two tensors more beside a mode, and a checkpoint raises if its second run saves fewer."""
    with private.PassiveMode():  # type: ignore[no-untyped-call]
        return recompute(*args)


def _values_alone_if_unused(frame: FrameType, function: Any, args: Any, result: Any) -> object:
    """Beside a mode `svdvals` and its kin ask for the vectors too, which changes the values' last bits.

    They show themselves by dropping the vectors before the caller's instruction is over.
    """
    values_at, vectors_at, compute = _SPECTRA[id(function)]
    matrix, values = weakref.ref(args[0]), weakref.ref(result[values_at])
    instruction, options = (id(frame), frame.f_lasti), args[1:]

    @private.never_compiled
    def dropped(_reference: object) -> None:
        caller, source, target = sys._getframe(1), matrix(), values()
        if source is None or target is None or (id(caller), caller.f_lasti) != instruction:
            return
        if private.count_modes() == 1:  # beside a mode of the user's they would be asked for anyway
            modes = private.take_modes()
            try:
                target.copy_(compute(source, options))
            finally:
                private.push_modes(modes)

    return weakref.ref(result[vectors_at], dropped)


Result = TypeVar("Result")


class Paused(NamedTuple):
    """How things were before a pause."""

    was_paused: bool
    must_return: bool  # even if no watcher is left
    multithreading: bool


class Watcher(Protocol):
    def op_begins(self, frame: FrameType, function: Any, args: Any) -> None: ...

    def op_ran(self, frame: FrameType, function: Any, args: Any, kwargs: Any, result: object) -> None: ...

    def op_failed(self, frame: FrameType, function: Any, args: Any, error: Exception) -> None: ...


class Mode(private.WatchingMode):
    """There is one for each thread: `this_thread.mode`."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watchers: tuple[Watcher, ...] = ()
        self._thread = threading.get_ident()
        self._is_on = False
        self.is_paused = False
        self._multithreading = True
        self._undoing: object = None
        self._results: deque[weakref.ref[Tensor]] = deque(maxlen=8)

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        watchers = () if private.count_modes() else self._watchers  # only torch's tracers come after us
        for watcher in watchers:
            watcher.op_begins(sys._getframe(1), func, args)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            for watcher in watchers:
                watcher.op_failed(sys._getframe(1), func, args, error)
            raise
        if id(func) in AFFECTED and not private.count_modes():
            self._undoing = undo_effect(sys._getframe(1), func, args, result)
        for watcher in watchers:
            watcher.op_ran(sys._getframe(1), func, args, kwargs, result)
        if not self._watchers and type(result) is Tensor and not torch.is_inference_mode_enabled():
            # A mode can't leave from inside its own handler, so it leaves as one of these is freed.
            self._results.append(weakref.ref(result, self._result_freed))
        return result

    def add(self, watcher: Watcher) -> None:
        self._watchers = (*self._watchers, watcher)
        if not self.is_paused:
            self._switch(on=True)

    def remove(self, watcher: Watcher) -> None:
        """It may be called anywhere, also on another thread. The mode leaves as soon as that is safe."""
        self._watchers = tuple(other for other in self._watchers if other is not watcher)
        self._leave_if_unused()

    def leave(self) -> None:
        """For the end of a block that was begun without the mode, where leaving is always safe."""
        if not self._watchers and threading.get_ident() == self._thread:
            self._switch(on=False)

    def begin_afresh(self) -> None:
        """Ctrl-C may have cut a pause or a switch short."""
        self.is_paused &= private.in_backward_pass()
        if self._is_on and not private.count_modes():
            self._is_on = False
            private.set_multithreading(self._multithreading)

    def pause(self) -> Paused:
        before = Paused(self.is_paused, self._is_on and not self._may_leave(), private.is_multithreading())
        self.is_paused = True
        self._switch(on=False)
        return before

    def resume(self, before: Paused) -> None:
        self.is_paused = before.was_paused
        if before.must_return or (self._watchers and not self.is_paused):
            self._switch(on=True)
        if before.must_return:
            private.set_multithreading(before.multithreading)

    @never_compiled
    def _result_freed(self, _reference: object) -> None:
        self._leave_if_unused()

    def _leave_if_unused(self) -> None:
        if self._is_on and self._may_leave():
            self.leave()

    def _may_leave(self) -> bool:
        """An op that is on its way, and an `inference_mode` or a compiled function as it ends, count on the mode.

        `inference_mode(False)` shows only by turning multithreading on. We keep that off, as only backward uses it.
        """
        if torch.is_inference_mode_enabled() or private.is_multithreading():
            return False
        return not (private.is_dispatching() or private.in_compiled_function())

    def _switch(self, *, on: bool) -> None:
        if on == self._is_on:
            return
        modes = private.list_modes()
        others = [mode for mode in modes if mode is not self]
        if not on and len(others) == len(modes):
            return  # torch has set all modes aside for a while, and brings them back
        if on:
            self._multithreading = private.is_multithreading()
        try:
            self._place(others, on=on)
        except BaseException:  # a signal handler has raised in the middle of it
            self._place(others, on=on)
            raise

    def _place(self, others: list[Any], *, on: bool) -> None:
        private.take_modes()
        private.push_modes([self, *others] if on else others)
        private.set_multithreading(self._multithreading and not on)
        self._is_on = on
        self._results.clear()

    def forget_watchers(self) -> None:
        self._watchers = ()
        self._leave_if_unused()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.mode = Mode()


this_thread = _ThisThread()


def own_work(work: Callable[..., Result], *arguments: Any) -> Result:
    """Do work of ours in the middle of training: off the tape, and without the code of tensor subclasses."""
    mode, with_gradients = this_thread.mode, torch.is_grad_enabled()
    with private.subclasses_off():
        before = mode.pause()
        try:
            return work(*arguments)
        except BaseException:
            torch.set_grad_enabled(with_gradients)  # it may have come just as a `no_grad` began or ended
            raise
        finally:
            mode.resume(before)


if hasattr(os, "register_at_fork"):  # a DataLoader's worker would be watched, and slowed, for all its life
    os.register_at_fork(after_in_child=lambda: this_thread.mode.forget_watchers())
