"""`TransformersCallback`: the adapter for the Transformers Trainer, which is imported only for its users."""

from __future__ import annotations

import re
import sys
import threading
import weakref
from dataclasses import fields, replace
from enum import Enum
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from ..capture.events import Backward, Batch, Training
from ..capture.optimizers import OptimizerSteps
from ..capture.private import outside_compiler
from ..capture.user_code import stack_of
from ..monitor.monitor import Monitor
from ..monitor.options import MonitorOptions, checked_options
from ..monitor.reporter import Destination
from ..outputs.loggers import TensorBoardSink
from ..outputs.tensorboard.eventfile import EventFile, shared_file
from ..storage.files import Place
from ..values.errors import GraphError
from ..values.graph import Capture
from .backward_calls import BackwardCalls
from .finalizer import Finalizer
from .known_optimizers import unwrapped
from .strategies import ddp_needs_all_within, why_hidden

if TYPE_CHECKING:
    from transformers import TrainerState, TrainingArguments

    TrainerCallback = object
else:
    try:
        from transformers import TrainerCallback
    except ImportError:  # `from lightning_graphviz import *` must work without it
        TrainerCallback = object

# Training arguments that change nothing in what is learnt, or that differ from rank to rank.
_NO_SETTING = re.compile(
    r"^_|^log|^do_|save|eval|report|hub|push|output|run_name|project|track|local_rank|tqdm|resume|best|greater"
    r"|debug|memory|workers|prefetch|timeout|seen|per_second|(^|_)(dir|path|token|seed)$"
)


def _dispatching_frame() -> FrameType:
    """The call in which the Trainer's handler goes through its callbacks."""
    return next(frame for frame in stack_of(sys._getframe()) if frame.f_code.co_name == "call_event")


def _event_file(output_dir: str) -> EventFile:
    """That of the Trainer's own TensorBoard callback, if it has one. Only the handler that calls us knows."""
    for callback in _dispatching_frame().f_locals["self"].callbacks:
        if (writer := getattr(callback, "tb_writer", None)) is not None:
            return EventFile(Place(str(getattr(writer, "log_dir", output_dir))), shared_file(writer))
    return EventFile(Place(output_dir))


def _settings_among(args: TrainingArguments) -> dict[str, object]:
    """Those of a subclass too. Of texts only the choices of an enum are kept, as any other may be private."""
    settings = {}
    for field in fields(args):
        value = vars(args).get(field.name)
        if not _NO_SETTING.search(field.name) and isinstance(value, bool | int | float | Enum | None):
            settings[field.name] = value.value if isinstance(value, Enum) else value
    return settings


def _training_of(args: TrainingArguments, parts: dict[str, Any]) -> Training:
    model, optimizer, scheduler = parts["model"], parts.get("optimizer"), parts.get("lr_scheduler")
    return Training(
        model,
        [unwrapped(optimizer)] if optimizer else None,
        hidden_because=why_hidden(optimizer, *model.modules()),
        schedulers=lambda: scheduler and [getattr(scheduler, "scheduler", scheduler)],  # Accelerate may wrap it
        options=lambda: _settings_among(args),
        loader=lambda: parts.get("train_dataloader"),
        batch_size=lambda: args.train_batch_size,
    )


class _TransformersRun:
    """One `train`. The Trainer tells where batches begin and end, but not of their backward passes."""

    _training: Training  # from `begin` on

    def __init__(self, options: MonitorOptions, state: TrainerState, rank: int) -> None:
        self.monitor = monitor = Monitor(options, lambda: self._training, rank)
        monitor.on_raise = self.end
        self._options, self._rank = options, rank
        self._calls = BackwardCalls(monitor, self._backward_begins, monitor.backward_ends)
        self._steps = OptimizerSteps(lambda optimizer: monitor.guard(monitor.optimizer_stepped, optimizer))
        # The Trainer tells of no exception. After one, the run ends with the Trainer, with Python, or on request.
        self._finalizer = Finalizer(self.end_interrupted)
        self._state = weakref.ref(state, lambda _: self._finalizer())
        self._thread = threading.get_ident()
        self._loop: tuple[int, CodeType] | None = None  # the id and code of the training loop's frame
        self._may_need_all = False

    def begin(self, args: TrainingArguments, state: TrainerState, parts: dict[str, Any]) -> None:
        # The handler's `on_train_begin` calls it, and the training loop calls that.
        _, _, loop, *_ = stack_of(_dispatching_frame())
        self._loop = id(loop), loop.f_code
        self._training, self._may_need_all = _training_of(args, parts), args.gradient_accumulation_steps == 1
        home = str(args.output_dir)
        destination = Destination.choose(
            self._options.dirpath, lambda: Place(home), lambda: [TensorBoardSink(_event_file(home))], self._rank
        )
        self.monitor.run_begins(destination, state.global_step)

    @property
    def was_interrupted(self) -> bool:
        """Has this thread left its training loop? A traceback may keep that frame from being freed."""
        is_running = any((id(frame), frame.f_code) == self._loop for frame in stack_of(sys._getframe()))
        return threading.get_ident() == self._thread and not is_running

    def batch_begins(self, state: TrainerState) -> None:
        self.monitor.batch_begins(Batch(state.global_step, int(state.epoch or 0), is_in_keywords=True))
        self._calls.listen()

    def _backward_begins(self, backward: Backward, _frame: FrameType) -> None:
        if tape := self.monitor.tape:  # the model that the Trainer calls may be DDP's
            called = [module for call in tape.calls if call.parent is None and (module := call.module()) is not None]
            needs_all = self._may_need_all and any(map(ddp_needs_all_within, called))
            self._training = replace(self._training, ddp_needs_all=needs_all, wrappers=lambda: called)
        self.monitor.backward_begins(backward)

    def batch_ends(self) -> None:
        self.monitor.batch_ends()
        self._calls.listen()

    def end(self, error: BaseException | None = None) -> None:
        self._finalizer.cancel()
        self._calls.stop()
        self._steps.stop()
        try:
            self.monitor.run_ends(error)
        finally:  # we and the monitor refer to each other, so the model would wait for a garbage collection
            self._training = Training.of_nothing()

    def end_interrupted(self, error: BaseException | None = None) -> None:
        """If it has not ended by now, an exception has ended the training."""
        seen = self._calls.last_error or self.monitor.last_op_error
        self.end(error or seen or RuntimeError("training was interrupted"))


class TransformersCallback(TrainerCallback):
    """Does for `transformers.Trainer` what `GraphCallback` does for Lightning's, and takes the same options.

    Files go to `graphs/` in the `output_dir`.
    """

    def __init__(self, **options: Any) -> None:
        if TrainerCallback is object:
            raise GraphError("TransformersCallback needs the package transformers: pip install 'transformers[torch]'")
        self._options = checked_options(options)
        self._runs: dict[
            int, _TransformersRun
        ] = {}  # by the Trainer's state, as one callback may serve several at once
        self._capture: Capture | None = None  # of the run that ended last

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_runs": {}, "_capture": None}

    @property
    def capture(self) -> Capture | None:
        """The latest, or None. After an exception has ended the training, this also waits for the files."""
        for run in list(self._runs.values()):
            if run.was_interrupted:
                run.end_interrupted()
        captures = (run.monitor.capture for run in reversed(list(self._runs.values())))
        return next(filter(None, captures), self._capture)

    @outside_compiler
    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: object, **parts: Any) -> None:
        for key, earlier in list(self._runs.items()):
            if earlier.monitor.has_ended or earlier.was_interrupted:
                self._runs.pop(key, earlier).end_interrupted()
        run = self._runs[id(state)] = _TransformersRun(self._options, state, args.process_index)
        run.monitor.guard(run.begin, args, state, parts)

    @outside_compiler
    def on_step_begin(self, args: object, state: TrainerState, control: object, **parts: object) -> None:
        if run := self._runs.get(id(state)):
            run.monitor.guard(run.batch_begins, state)

    def on_substep_end(self, args: object, state: TrainerState, control: object, **parts: object) -> None:
        self.on_step_end(args, state, control)
        self.on_step_begin(args, state, control)

    @outside_compiler
    def on_step_end(self, args: object, state: object, control: object, **parts: object) -> None:
        if run := self._runs.get(id(state)):
            run.monitor.guard(run.batch_ends)

    @outside_compiler
    def on_train_end(self, args: object, state: object, control: object, **parts: object) -> None:
        if run := self._runs.pop(id(state), None):  # it holds the model
            try:
                run.end()
            finally:
                self._capture = run.monitor.capture

    def _refuse_lightning(self, *_arguments: object, **_keywords: object) -> NoReturn:
        raise GraphError("TransformersCallback is for transformers.Trainer. Give Lightning and Fabric a GraphCallback.")

    # What Lightning's Trainer and Fabric first ask of a callback.
    state_dict = setup = on_after_setup = __iter__ = _refuse_lightning

    def __getattr__(self, name: str) -> NoReturn:
        if name == "state_key":
            self._refuse_lightning()
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
