"""`watch`: the callback for any loop."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..capture.mode import this_thread
from ..capture.trace import require_module
from ..monitor.monitor import Monitor
from ..monitor.options import Path, checked_options, checked_path
from ..monitor.reporter import Destination
from ..outputs.loggers import TensorBoardSink
from ..outputs.tensorboard.eventfile import EventFile
from ..storage.files import Place
from ..values.errors import GraphError
from ..values.graph import Capture
from .known_optimizers import KnownOptimizers
from .plain_loop import Models, PlainLoop
from .strategies import ddp_needs_all_within, global_rank


class Watched:
    """What `watch` gives."""

    def __init__(self, monitor: Monitor) -> None:
        self._source: Monitor | Capture | None = monitor

    @property
    def capture(self) -> Capture | None:
        """The latest, or None. A batch's comes once that batch is known to be over."""
        return self._source.capture if isinstance(self._source, Monitor) else self._source

    def close(self) -> None:
        """Keep only the capture, as the monitor holds the model."""
        self._source = self.capture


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
            raise GraphError(f"schedulers must be a scheduler or a list of them, not a {type(schedulers).__name__}")
    return given


@contextmanager
def watch(
    model: nn.Module | Mapping[str, nn.Module],
    optimizers: Optimizer | Iterable[Optimizer] | None = None,
    logdir: Path = "runs",
    *,
    schedulers: object = None,
    **options: Any,
) -> Iterator[Watched]:
    """Does for the loop inside the block what `GraphCallback` does for a Trainer, and takes the same options.

    `model` is a module, or a dict of several by name. Optimizers that are left out are known once they step.
    `schedulers`, one or a list, are stored among the settings.
    Files go to `graphs/` in `logdir`, and TensorBoard's events to `logdir` itself.
    """
    checked, module, rank = checked_options(options), _checked_model(model), global_rank()
    home = checked_path("logdir", logdir) or "runs"
    known = KnownOptimizers(checked_optimizers(optimizers), _checked_schedulers(schedulers))
    loop = PlainLoop(checked, lambda: module, known, rank, lambda: ddp_needs_all_within(module))
    del optimizers, schedulers  # one that the user drops must take its state with it

    def sinks() -> list[TensorBoardSink]:
        return [TensorBoardSink(EventFile(Place(home)))]

    def destination() -> Destination:
        return Destination.choose(checked.dirpath, lambda: Place(home), sinks, rank)

    loop.monitor.expects_training = True
    watched = Watched(loop.monitor)
    try:
        loop.begin(destination)
        yield watched
        loop.end()
    except BaseException as error:
        loop.end(error)
        raise
    finally:
        watched.close()
        this_thread.mode.leave()
