"""`watch`: the callback for any loop, as a block or as one line."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable, Mapping
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.optim import Optimizer

from ..capture import private
from ..capture.mode import this_thread
from ..capture.trace import require_module
from ..monitor import console
from ..monitor.options import MonitorOptions, Path, checked_options, checked_path
from ..monitor.reporter import Destination
from ..outputs.loggers import TensorBoardSink
from ..outputs.tensorboard.eventfile import EventFile
from ..storage.files import Place
from ..values.errors import GraphError
from ..values.graph import Capture
from .finalizer import Finalizer
from .known_optimizers import KnownOptimizers
from .plain_loop import Models, PlainLoop
from .strategies import ddp_needs_all_within, global_rank

_REPLACED = "this `watch` takes the place of the one before. To watch several models, give it a dict of them."
_without_block: dict[Watch, threading.Thread] = {}  # those that are running, and that no `with` will end


def _scopes() -> tuple[bool, bool]:
    """These change as an `inference_mode` opens, inside which the tape's mode can't leave."""
    return torch.is_inference_mode_enabled(), private.is_multithreading()


class Watch:
    """What `watch` gives. It holds the model only while it runs, as a notebook keeps each cell's value."""

    def __init__(self, model: nn.Module, optimizers: KnownOptimizers, logdir: str, options: MonitorOptions) -> None:
        self._optimizers, self._logdir, self._options = optimizers, logdir, options
        self._parts = WeakValueDictionary(model.items() if isinstance(model, Models) else [("", model)])
        self._title = ", ".join(self._parts) or type(model).__name__
        self._last_capture: Capture | None = None
        self._loop: PlainLoop | None = None
        self._finalizer: Finalizer | None = None
        self._begin(model)
        self._finalizer = Finalizer(self._end_without_block)
        _without_block[self] = threading.current_thread()

    @property
    def capture(self) -> Capture | None:
        """The latest, or None. A batch's comes once that batch is known to be over."""
        return self._loop.monitor.capture if self._loop else self._last_capture

    def close(self) -> None:
        """End the run, wait for its files, and let go of the model."""
        self._end_without_block(sys.exc_info()[1])  # as in a `finally`

    def __enter__(self) -> Watch:
        if _without_block.get(self) not in (None, threading.current_thread()):
            self._give_way()
        if self._loop is None:
            self._begin(self._parts[""] if "" in self._parts else Models(dict(self._parts)))
        self._call_off_other_ends()
        self._began_in_this_scope = self._scopes == _scopes()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            self._end(error)
        finally:
            if self._began_in_this_scope:
                this_thread.mode.leave()

    def __repr__(self) -> str:
        is_running = self._loop is not None and not self._loop.monitor.has_ended
        folder = self._options.dirpath or self._logdir
        return f"<watch of {self._title} in {folder}: {'running' if is_running else 'ended'}>"

    def _begin(self, model: nn.Module) -> None:
        rank, logdir, dirpath = global_rank(), self._logdir, self._options.dirpath

        def sinks() -> list[TensorBoardSink]:
            return [TensorBoardSink(EventFile(Place(logdir)))]

        self._loop = PlainLoop(
            self._options, lambda: model, self._optimizers, rank, lambda: ddp_needs_all_within(model)
        )
        self._loop.monitor.expects_training = True
        try:
            self._loop.begin(lambda: Destination.choose(dirpath, lambda: Place(logdir), sinks, rank))
        except BaseException as error:
            self._end(error)
            raise
        self._scopes = _scopes()

    def _give_way(self) -> None:
        """End for another run's sake, which is not to be stopped by what `strict` has against this one."""
        if self._loop and not self._loop.has_trained:
            self._loop.monitor.expects_training = False
        if self._finalizer:
            self._finalizer.end_now(None)

    def _call_off_other_ends(self) -> None:
        _without_block.pop(self, None)
        if self._finalizer:
            self._finalizer.cancel()

    def _end_without_block(self, error: BaseException | None) -> None:
        """No block tells of an error that the program has survived, as a notebook does."""
        if self._loop:
            self._end(error or self._loop.last_error or self._loop.monitor.last_op_error)

    def _end(self, error: BaseException | None) -> None:
        self._call_off_other_ends()
        if loop := self._loop:
            try:
                loop.end(error)
            finally:
                self._last_capture, self._loop = loop.monitor.capture, None

    @staticmethod
    def end_earlier() -> None:
        """A thread has one without a block, so that a cell that is run again, or a sweep, piles none up."""
        for earlier, thread in list(_without_block.items()):
            is_ours = thread is threading.current_thread()
            if is_ours and earlier._loop and not earlier._loop.has_trained:
                console.say(_REPLACED)
            if is_ours or not thread.is_alive():
                earlier._give_way()


def _checked_model(model: object) -> nn.Module:
    if isinstance(model, Mapping):
        try:
            return Models({str(name): require_module(part) for name, part in model.items()})
        except KeyError as error:
            raise GraphError(f"a model's name must be one that a submodule could have: {error.args[0]}") from None
    return require_module(model)


def _listed(given: object) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def checked_optimizers(optimizers: object) -> list[Optimizer] | None:
    if optimizers is None:
        return None
    given = _listed(optimizers)
    for one in given:
        if not hasattr(one, "param_groups"):
            raise GraphError(f"optimizers must be an optimizer or a list of them, not a {type(one).__name__}")
    return given


def _checked_schedulers(schedulers: object) -> list[object] | None:
    if schedulers is None:
        return None
    given = _listed(schedulers)
    for one in given:
        if not hasattr(one, "step"):
            wrong = schedulers if isinstance(schedulers, Mapping) else one
            raise GraphError(f"schedulers must be a scheduler or a list of them, not a {type(wrong).__name__}")
    return given


def watch(
    model: nn.Module | Mapping[str, nn.Module],
    optimizers: Optimizer | Iterable[Optimizer] | None = None,
    logdir: Path = "runs",
    *,
    schedulers: object = None,
    **options: Any,
) -> Watch:
    """Does for the loop that follows what `GraphCallback` does for a Trainer, and takes the same options.

    In a `with` it ends with the block. Otherwise it ends at `close()`, at this thread's next `watch`, or with Python.

    `model` is a module, or a dict of several by name. Optimizers that are left out are known once they step.
    `schedulers`, one or a list, are stored among the settings.
    Files go to `graphs/` in `logdir`, and TensorBoard's events to `logdir` itself.
    """
    checked, module = checked_options(options), _checked_model(model)
    home = checked_path("logdir", logdir) or "runs"
    known = KnownOptimizers(checked_optimizers(optimizers), _checked_schedulers(schedulers))
    Watch.end_earlier()
    return Watch(module, known, home, checked)
