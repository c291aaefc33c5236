"""`GraphCallback`: the hooks of Lightning's Trainer and of Fabric, each handed on to an adapter."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import pytorch_lightning as pl
from torch import Tensor, nn

from .capture.private import never_compiled, outside_compiler
from .integrations.fabric import FabricRuns
from .integrations.lightning import LightningRun
from .monitor.monitor import Monitor
from .monitor.options import checked_options
from .values.errors import GraphError
from .values.graph import Capture

if TYPE_CHECKING:
    from lightning_fabric import Fabric


def _callback_classes() -> tuple[type, ...]:
    """Each of Lightning's two packages accepts only its own `Callback`."""
    try:
        from lightning.pytorch import Callback
    except Exception:  # not installed, or broken, and so not in use
        return (pl.Callback,)
    return tuple(dict.fromkeys([pl.Callback, Callback]))


@never_compiled
def _unused_hook(*_: object, **__: object) -> None:
    """Lightning's own would refuse the arguments of a Fabric loop's `fabric.call`."""


if TYPE_CHECKING:
    _Callback = pl.Callback
else:
    _hooks = [name for name in vars(pl.Callback) if name.startswith("on_")]
    _Callback = type("Callback", _callback_classes(), dict.fromkeys(_hooks, _unused_hook))


class GraphCallback(_Callback):
    """Captures the autograd graph of the first training batch, checks it, and draws it.

    Args:
        dirpath: Where to write. By default, `graphs/` in the checkpoint, log or root directory.
        every_n_steps: Capture again this often, and write if the graph has changed.
        every_n_epochs: The same, in epochs.
        baseline: A run or file to compare with, or "previous" for this experiment's last version.
        strict: Raise on a warning, a difference from the baseline or a failure of the callback.
        settings: Count a changed setting, such as a learning rate, as a difference from the baseline.
        numbers: Count it as a difference from the baseline if the numbers of the two runs part.
        ignore: Codes of findings, and patterns of modules, to keep silent about.
        module: Draw only this module.
        depth: Open modules down to this depth.
        max_boxes: The picture's budget. By default 60.
        complete: Draw every node, as torchviz does.
        color: Colour boxes by "kind", "gradient" or "memory".
        all_ranks: Have every rank write its own capture.
        follow: Follow every step, to explain the first NaN and to notice faults and losses that come later.
        source_lines: Has no effect, as lines are always noted.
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
        settings: bool = False,
        numbers: bool = False,
        ignore: str | Sequence[str] = (),
        module: str | None = None,
        depth: int | None = None,
        max_boxes: int | None = None,
        complete: bool = False,
        color: str = "kind",
        all_ranks: bool = False,
        follow: bool = True,
        source_lines: bool = False,
        max_nodes: int = 500_000,
        timeout: float = 20,
    ) -> None:
        self._options = checked_options({name: value for name, value in locals().items() if name != "self"})
        self._runs: dict[int, LightningRun] = {}  # by Trainer, as one callback may serve several at once
        self._fabric_runs: FabricRuns | None = None
        self._monitor: Monitor | None = None  # of the run that began last, while it lasts
        self._capture: Capture | None = None  # of the run that ended last

    def __getstate__(self) -> dict[str, Any]:
        """Without any run, and without the module's `log`, which Lightning sets on us for each."""
        state = {key: value for key, value in vars(self).items() if not key.startswith("log")}
        return state | {"_runs": {}, "_fabric_runs": None, "_monitor": None, "_capture": None}

    @property
    def capture(self) -> Capture | None:
        """The latest, or None. Under Fabric, whose loop has no end, this also waits for the files."""
        of_fabric = self._fabric_runs.capture if self._fabric_runs else None
        return (self._monitor and self._monitor.capture) or self._capture or of_fabric

    @property
    @never_compiled
    def state_key(self) -> str:
        """Each Lightning package takes the other's `state_dict` for an override, and then wants a key per callback."""
        return f"GraphCallback@{id(self):x}"

    # Lightning's Trainer. A Fabric loop may call hooks of these names with any arguments.

    @outside_compiler
    def _tell(self, trainer: object, event: Callable[[LightningRun], None]) -> None:
        if (run := self._runs.get(id(trainer))) and not run.monitor.is_idle:
            run.monitor.guard(event, run)

    @outside_compiler
    def on_train_start(self, trainer: Any = None, *_: Any, **__: Any) -> None:
        if hasattr(trainer, "fit_loop"):
            run = self._runs[id(trainer)] = LightningRun(trainer, self._options)
            self._monitor = run.monitor
            self._tell(trainer, LightningRun.begin)

    @outside_compiler
    def on_train_batch_start(
        self, trainer: Any = None, pl_module: Any = None, batch: Any = None, *_: Any, **__: Any
    ) -> None:
        self._tell(trainer, lambda run: run.batch_begins(batch))

    @outside_compiler
    def on_before_backward(self, trainer: Any = None, pl_module: Any = None, loss: Tensor | None = None) -> None:
        if loss is not None:
            self._tell(trainer, lambda run: run.backward_begins(loss))

    @outside_compiler
    def on_after_backward(self, trainer: Any = None, *_: Any, **__: Any) -> None:
        self._tell(trainer, LightningRun.backward_ends)

    @outside_compiler
    def on_train_batch_end(self, trainer: Any = None, *_: Any, **__: Any) -> None:
        self._tell(trainer, LightningRun.batch_ends)

    @outside_compiler
    def on_validation_start(self, trainer: Any = None, *_: Any, **__: Any) -> None:
        self._tell(trainer, LightningRun.batch_abandoned)  # a batch that the module skipped never ends

    @outside_compiler
    def on_train_epoch_end(self, trainer: Any = None, *_: Any, **__: Any) -> None:
        self._tell(trainer, LightningRun.batch_abandoned)

    def on_train_end(self, trainer: Any = None, *_: Any, **__: Any) -> None:
        self._end(trainer, None)

    def on_exception(self, trainer: Any = None, pl_module: Any = None, exception: BaseException | None = None) -> None:
        self._end(trainer, exception)

    @outside_compiler
    def _end(self, trainer: object, error: BaseException | None) -> None:
        if run := self._runs.pop(id(trainer), None):
            try:
                run.end(error)
            finally:
                self._capture = run.monitor.capture
                self._monitor = None if self._monitor is run.monitor else self._monitor
        elif self._fabric_runs and error is None:
            self._fabric_runs.end()

    # Fabric

    @outside_compiler
    def on_after_setup(self, fabric: "Fabric", module: nn.Module) -> None:
        self._fabric().model_set_up(fabric, module)

    @outside_compiler
    def on_after_optimizer_step(self, strategy: object, optimizer: Any) -> None:
        self._fabric().optimizer_stepped(strategy, optimizer)

    def _fabric(self) -> FabricRuns:
        self._capture = None  # an earlier Trainer's is no longer the latest
        self._fabric_runs = self._fabric_runs or FabricRuns(self._options)
        return self._fabric_runs

    # The Transformers Trainer's first hooks

    def on_init_end(self, *_: object, **__: object) -> NoReturn:
        raise GraphError("GraphCallback is for Lightning and Fabric. Give transformers.Trainer a TransformersCallback.")

    def on_train_begin(self, args: object = None, *_: object, **__: object) -> None:
        if hasattr(args, "output_dir"):
            self.on_init_end()
