"""`TransformersCallback`: the adapter for the Transformers Trainer, which is imported only for its users."""

import sys
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from torch import nn

from ..capture.events import Batch, Optimizer, Training
from ..capture.interception.frames import stack_of, when_freed
from ..capture.optimizer_steps import OptimizerSteps
from ..monitor.monitor import Monitor
from ..monitor.options import MonitorOptions
from ..monitor.reporter import Destination
from ..outputs.loggers import TensorBoardSink
from ..outputs.tensorboard.eventfile import EventFile, appendable_file
from ..storage.files import Place
from ..storage.runs import GRAPHS
from ..values.errors import GraphError
from ..values.graph import Capture
from .backward_calls import BackwardCalls
from .optimizer_search import unwrapped
from .strategies import why_hidden

if TYPE_CHECKING:
    from transformers import TrainerState, TrainingArguments

    TrainerCallback = object
else:
    try:
        from transformers import TrainerCallback
    except ImportError:  # `from lightning_graphviz import *` must work without it
        TrainerCallback = object


def _dispatching_frame() -> FrameType:
    """The call in which the Trainer's handler goes through its callbacks."""
    return next(frame for frame in stack_of(sys._getframe()) if frame.f_code.co_name == "call_event")


def _event_file(output_dir: str) -> EventFile:
    """That of the Trainer's own TensorBoard callback, if it has one. Only the handler that calls us knows."""
    for callback in _dispatching_frame().f_locals["self"].callbacks:
        if (writer := getattr(callback, "tb_writer", None)) is not None:
            return EventFile(Place(str(getattr(writer, "log_dir", output_dir))), appendable_file(writer))
    return EventFile(Place(output_dir))


class _Run:
    """One `train`. The Trainer tells where batches begin and end, but not of their backward passes."""

    def __init__(self, options: MonitorOptions, training: Training, rank: int) -> None:
        self.monitor = monitor = Monitor(options, lambda: training, rank, on_raise=self.end)
        self._options, self._rank = options, rank
        self._calls = BackwardCalls(
            monitor, lambda backward, _: monitor.backward_begins(backward), monitor.backward_ends
        )
        self._steps = OptimizerSteps(self._optimizer_stepped)

    def begin(self, output_dir: str, step: int) -> None:
        folder = Place(self._options.dirpath) if self._options.dirpath else Place(output_dir) / GRAPHS
        sinks = [] if self._rank else [TensorBoardSink(_event_file(output_dir))]
        self.monitor.run_begins(Destination(folder, sinks), step)

    def batch_begins(self, state: "TrainerState") -> None:
        self.monitor.batch_begins(Batch(state.global_step, int(state.epoch or 0)))
        self._calls.attend()

    def batch_ends(self) -> None:
        self.monitor.batch_ends()
        self._calls.attend()

    def _optimizer_stepped(self, optimizer: Optimizer) -> None:
        with self.monitor.guarded():
            self.monitor.optimizer_stepped(optimizer)

    def end(self, error: BaseException | None = None) -> None:
        self._calls.stop()
        self._steps.stop()
        self.monitor.run_ends(error)

    def end_interrupted(self) -> None:
        """If it has not ended by now, an exception that we did not see has ended the training."""
        self.end(RuntimeError("training was interrupted"))


class TransformersCallback(TrainerCallback):
    """Does for `transformers.Trainer` what `GraphCallback` does for Lightning's, and takes the same options.

    Files go to `graphs/` in the `output_dir`.
    """

    def __init__(self, **options: Any) -> None:
        if TrainerCallback is object:
            raise GraphError("TransformersCallback needs the package transformers: pip install 'transformers[torch]'")
        self._options = MonitorOptions(**options)
        self._run: _Run | None = None
        self._capture: Capture | None = None  # of the run that ended last

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None, "_capture": None}

    @property
    def capture(self) -> Capture | None:
        """The latest, or None."""
        return self._run.monitor.capture if self._run else self._capture

    def on_train_begin(self, args: "TrainingArguments", state: "TrainerState", control: object, **parts: Any) -> None:
        if self._run:
            self._run.end_interrupted()
        model: nn.Module = parts["model"]
        optimizer = parts.get("optimizer")
        hidden = why_hidden(optimizer, *model.modules())
        training = Training(model, [unwrapped(optimizer)] if optimizer else None, hidden_because=hidden)
        self._run = run = _Run(self._options, training, args.process_index)
        with run.monitor.guarded():
            run.begin(str(args.output_dir), state.global_step)
            # The handler's `on_train_begin` calls it, and the training loop calls that.
            _, _, loop, *_ = stack_of(_dispatching_frame())
            when_freed(loop, run.end_interrupted)

    def on_step_begin(self, args: object, state: "TrainerState", control: object, **parts: object) -> None:
        if run := self._run:
            with run.monitor.guarded():
                run.batch_begins(state)

    def on_substep_end(self, args: object, state: "TrainerState", control: object, **parts: object) -> None:
        if run := self._run:
            with run.monitor.guarded():
                run.batch_ends()
                run.batch_begins(state)

    def on_step_end(self, args: object, state: object, control: object, **parts: object) -> None:
        if run := self._run:
            with run.monitor.guarded():
                run.batch_ends()

    def on_train_end(self, args: object, state: object, control: object, **parts: object) -> None:
        if self._run:
            self._run.end()
            self._run, self._capture = None, self.capture  # the run holds the model

    def _refuse_lightning(self, *_arguments: object, **_keywords: object) -> NoReturn:
        raise GraphError("TransformersCallback is for transformers.Trainer. Give Lightning and Fabric a GraphCallback.")

    # What Lightning's Trainer and Fabric first ask of a callback.
    state_dict = setup = on_after_setup = __iter__ = _refuse_lightning

    def __getattr__(self, name: str) -> NoReturn:
        if name == "state_key":
            self._refuse_lightning()
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
