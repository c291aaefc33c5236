"""`GraphCallback`: Lightning's lifecycle, and what a failure costs."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl

from .capture.calls import calls_unwatched
from .capture.private import never_compiled, outside_compiler, subclasses_off
from .findings import Ignore
from .monitor import console
from .monitor.fit import Fit, Voice
from .monitor.options import Settings, path_option
from .picture.options import Options
from .values.errors import GraphError, explain


def _callback_classes() -> tuple[type, ...]:
    """Each of Lightning's two packages accepts only its own `Callback`."""
    try:
        from lightning.pytorch import Callback
    except Exception:  # not installed, or broken, and so not in use
        return (pl.Callback,)
    return tuple(dict.fromkeys([pl.Callback, Callback]))


if TYPE_CHECKING:
    _Callback = pl.Callback
else:
    _Callback = type("Callback", _callback_classes(), {})


class GraphCallback(_Callback):
    """Captures the autograd graph of the first training batch, checks it, and draws it.

    Args:
        dirpath: Where to write. By default, `graphs/` in the checkpoint, log or root directory.
        every_n_steps: Capture again this often, and write if the graph has changed.
        every_n_epochs: The same, in epochs.
        baseline: A run or file to compare with, or "previous" for this experiment's last version.
        strict: Raise on a warning, a difference from the baseline or a failure of the callback.
        ignore: Codes of findings, and patterns of modules, to keep silent about.
        module: Draw only this module.
        depth: Open modules down to this depth.
        max_boxes: The picture's budget. By default 60.
        complete: Draw every node, as torchviz does.
        color: Colour boxes by "kind", "gradient" or "memory".
        all_ranks: Have every rank write its own capture.
        source_lines: Note the file and line of each op. This can change the captured step's results.
        max_nodes: Give up on a graph with more ops than this.
        timeout: Seconds that Graphviz may take for one picture.
    """

    def __init__(
        self,
        *,
        dirpath: str | os.PathLike[str] | None = None,
        every_n_steps: int | None = None,
        every_n_epochs: int | None = None,
        baseline: str | os.PathLike[str] | None = None,
        strict: bool = False,
        ignore: str | Sequence[str] = (),
        module: str | None = None,
        depth: int | None = None,
        max_boxes: int | None = None,
        complete: bool = False,
        color: str = "kind",
        all_ranks: bool = False,
        source_lines: bool = False,
        max_nodes: int = 500_000,
        timeout: float = 20,
    ) -> None:
        self._settings = Settings(
            dirpath=path_option("dirpath", dirpath),
            every_n_steps=every_n_steps,
            every_n_epochs=every_n_epochs,
            baseline=path_option("baseline", baseline),
            strict=strict,
            ignore=Ignore(ignore),
            all_ranks=all_ranks,
            source_lines=source_lines,
            max_nodes=max_nodes,
            timeout=timeout,
            picture=Options(module, depth, max_boxes, complete, color),
        )
        self._fits: dict[int, Fit] = {}  # by thread: one callback may serve several Trainers at once
        self._may_warn = True

    @property
    def _fit(self) -> Fit | None:
        return self._fits.get(threading.get_ident())

    def __getstate__(self) -> dict[str, Any]:
        """Without the run under way, and without the module's `log`, which Lightning sets on us for each."""
        return {**{key: value for key, value in vars(self).items() if not key.startswith("log")}, "_fits": {}}

    @property
    @never_compiled
    def state_key(self) -> str:
        """We keep no state, but with two bases we look as if we did, and two of us must then differ."""
        return f"GraphCallback@{id(self):x}"

    def _failed(self, error: Exception, *, may_raise: bool = True) -> None:
        if self._settings.strict and may_raise:
            raise error
        console.log.debug("GraphCallback failed", exc_info=error)
        if self._may_warn:
            self._may_warn = False
            console.warn(f"{explain(error).rstrip('.')}. Training is not affected.")

    def _guarded(self, work: Callable[[Fit], None], *, may_raise: bool = True) -> None:
        if (fit := self._fit) is None:
            return
        try:
            with calls_unwatched(), subclasses_off():
                work(fit)
        except Exception as error:
            fit.give_up()
            self._failed(error, may_raise=may_raise)

    def _report(self, fit: Fit, *, may_raise: bool = True) -> None:
        for failure in fit.take_failures():
            self._failed(failure, may_raise=may_raise)
        objections = fit.take_objections()
        if objections and self._settings.strict and may_raise:
            raise GraphError("GraphCallback(strict=True) stopped the run:\n" + "\n".join(objections))

    def _finish(self, error: BaseException | None) -> None:
        if (fit := self._fit) is None:
            return
        try:
            self._guarded(lambda fit: fit.end(error), may_raise=error is None)
        finally:
            self._guarded(Fit.flush, may_raise=error is None)
            del self._fits[threading.get_ident()]
        self._report(fit, may_raise=error is None)

    @outside_compiler
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._may_warn = trainer.global_rank == 0 or self._settings.all_ranks
        try:
            self._fits[threading.get_ident()] = Fit(self._settings, trainer, Voice(console.say, console.warn))
        except Exception as error:
            self._failed(error)

    @outside_compiler
    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._guarded(Fit.batch_start)

    @outside_compiler
    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        self._guarded(lambda fit: fit.before_backward(loss))

    @outside_compiler
    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._guarded(Fit.after_backward)

    @outside_compiler
    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._guarded(lambda fit: fit.optimizer_step(optimizer))

    @outside_compiler
    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._guarded(Fit.batch_end)
        if self._fit:
            self._report(self._fit)

    @outside_compiler
    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        self._guarded(Fit.close)  # a batch that the module skipped never ends

    @outside_compiler
    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._guarded(Fit.close)

    @outside_compiler
    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._finish(None)

    @outside_compiler
    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(exception)
