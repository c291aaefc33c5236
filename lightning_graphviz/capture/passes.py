"""The one wrapper around torch's way into a backward pass. It is in place only while something listens."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import private
from .mode import this_thread
from .private import never_compiled, outside_compiler


class EngineCall(NamedTuple):
    tensors: Sequence[Tensor]
    accumulates: bool  # into `.grad`, as `backward` does and `autograd.grad` does not
    is_nested: bool  # in another pass, as that of a reentrant checkpoint is
    frame: FrameType  # of torch's function that was called


class PassListener:
    """Hears of the passes of its own thread, from `listen` to `stop_listening`."""

    hears_all_threads = False

    def pass_begins(self, call: EngineCall) -> None:
        """The graph is still whole."""

    def pass_ends(self, call: EngineCall, result: object) -> None:
        """The result is that of `autograd.grad`."""

    def pass_failed(self, call: EngineCall, error: BaseException) -> None:
        """The error goes on to the user."""


_listeners: dict[PassListener, int] = {}  # with their threads
_wrappers: dict[Callable[..., Any], Callable[..., Any]] = {}  # ours, with what it wraps
_lock = threading.RLock()


@outside_compiler
def _begin(listeners: list[PassListener], call: EngineCall) -> None:
    for listener in listeners:
        listener.pass_begins(call)


@outside_compiler
def _end(listeners: list[PassListener], call: EngineCall, result: object, error: BaseException | None) -> None:
    for listener in listeners:
        if error is None:
            listener.pass_ends(call, result)
        else:
            listener.pass_failed(call, error)


@outside_compiler
def _call_of(outputs: Sequence[object], accumulates: bool, frame: FrameType) -> tuple[EngineCall, list[PassListener]]:
    tensors = [output for output in outputs if isinstance(output, Tensor)]
    thread = threading.get_ident()
    listeners = [one for one, own in _listeners.copy().items() if own == thread or one.hears_all_threads]
    call = EngineCall(tensors, accumulates, private.in_backward_pass(), frame)
    return call, [] if torch.compiler.is_compiling() else listeners


_pause = outside_compiler(lambda: this_thread.mode.pause())
_resume = outside_compiler(lambda before: this_thread.mode.resume(before))


def _wrap(engine: Callable[..., Any]) -> Callable[..., Any]:
    def run_backward(outputs: Sequence[object], *args: Any, **kwargs: Any) -> Any:
        call, listeners = _call_of(outputs, kwargs.get("accumulate_grad", True), sys._getframe(1))
        before = _pause()  # under a mode some ops compute their gradient in another way
        try:
            _begin(listeners, call)
            try:
                result = engine(outputs, *args, **kwargs)
            except BaseException as error:
                _end(listeners, call, None, error)
                raise
            _end(listeners, call, result, None)
            return result
        finally:
            _resume(before)

    return never_compiled(run_backward, nor_callees=False)


def listen(listener: PassListener) -> None:
    with _lock:
        _listeners[listener] = threading.get_ident()
        if not _wrappers:
            engine = private.engine()
            wrapper = _wrap(engine)
            _wrappers[wrapper] = engine
            private.set_engine(wrapper)


def stop_listening(listener: PassListener) -> None:
    """If another tool has wrapped our wrapper, ours stays below it and only passes calls on."""
    with _lock:
        _listeners.pop(listener, None)
        if not _listeners and private.engine() in _wrappers:
            private.set_engine(_wrappers.pop(private.engine()))


def _forget_in_child() -> None:
    global _lock
    _lock = threading.RLock()  # another thread may have held it
    for listener in list(_listeners):
        stop_listening(listener)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
