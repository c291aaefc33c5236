"""A sink for each of Lightning's and Fabric's loggers that can take a capture.

Loggers are known by their classes' names, as `lightning`, `pytorch_lightning` and `lightning_fabric`
each have their own classes.
"""

from collections.abc import Callable, Iterable
from typing import Any

from ..capture.interruptions import let_through
from ..outputs.loggers import Delivery, MLflowSink, Sink, TensorBoardSink, WandbSink
from ..outputs.tensorboard.eventfile import EventFile, shared_file
from ..storage.files import Place
from ..storage.resumes import versions_before
from ..values.errors import GraphError, explain


def _tensorboard_sink(logger: Any) -> Sink:
    shared = shared_file(logger.experiment)
    return TensorBoardSink(EventFile(Place(str(logger.log_dir)), shared))


_SINK_MAKERS: dict[str, Callable[[Any], Sink]] = {
    "TensorBoardLogger": _tensorboard_sink,
    "WandbLogger": lambda logger: WandbSink(logger.experiment),
    "MLFlowLogger": lambda logger: MLflowSink(logger.experiment.tracking_uri, logger.run_id),
}


class _UnavailableSink(Sink):
    """Stands in for a sink that could not be made. It fails once, and is reported as any failed write is."""

    def __init__(self, problem: str) -> None:
        self._problem = problem
        self._reported = False

    def send(self, delivery: Delivery) -> None:
        if not self._reported:
            self._reported = True
            raise GraphError(self._problem)


def _sink_for(logger: object) -> Sink | None:
    for kind in type(logger).__mro__:
        if make_sink := _SINK_MAKERS.get(kind.__name__):
            try:
                return make_sink(logger)
            except Exception as error:
                let_through(error)
                return _UnavailableSink(f"no graph can be sent to the {type(logger).__name__}: {explain(error)}")
    return None


def sinks_for(loggers: Iterable[object]) -> list[Sink]:
    """Call it on the training thread: a logger starts its run when it is first asked for it."""
    return [sink for logger in loggers if (sink := _sink_for(logger))]


def log_folder(loggers: Iterable[Any], rank: int) -> Place | None:
    """That of the first logger that has one."""
    path = next((logger.log_dir for logger in loggers if isinstance(logger.log_dir, str)), None)
    folder = Place(path) if path else None
    if folder and rank and not folder.is_folder():  # this rank has counted past rank 0's version
        return next(iter(versions_before(folder)), folder)
    return folder
