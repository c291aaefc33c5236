"""The monitor: takes a training loop's events from an adapter, and hands each to whoever is looking."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from ..capture.events import Backward, Batch, Optimizer, Training
from ..capture.observers import Observer
from ..capture.own_work import own_work
from ..capture.recorder import BatchRecorder, Recorded
from ..capture.timeline import Timeline
from ..values.errors import GraphError
from ..values.graph import Capture
from ..values.measurements import Observed
from .failures import Failures, Objection
from .inquiry import Inquiry
from .options import MonitorOptions
from .reporter import Destination, Reporter
from .triggers import Triggers

_NO_BACKWARD = (
    "nothing was captured, as no training batch had a backward pass that could be seen. Return the loss from "
    "training_step, or call self.manual_backward(loss) or loss.backward(); torch.autograd.grad is not a backward pass."
)
_CUT_SHORT = "An exception ended this batch, so it may lack losses."


class Monitor:
    """An adapter sends its events inside `guarded`, which keeps our failures from the user's run."""

    def __init__(
        self,
        options: MonitorOptions,
        training: Callable[[], Training],
        rank: int = 0,
        *,
        quiet: bool = False,
        on_raise: Callable[[Exception], None] = lambda _: None,
    ) -> None:
        """`on_raise` hears of each error that `strict` raises, for a loop that would not tell its adapter."""
        self._on_raise = on_raise
        self._options, self._training, self._rank = options, training, rank
        speaks = not quiet and (rank == 0 or options.all_ranks)
        self._failures = Failures(strict=options.strict, speaks=speaks)
        self._reporter = Reporter(options, rank, speaks=speaks)
        self._triggers = Triggers(options)
        self._batch: Batch | None = None  # that is running
        self._early_timeline: Timeline | None = None
        self._recorder: BatchRecorder | None = None
        self._inquiries: list[Inquiry] = []
        self._had_batch = self._stopped = self._ended = False

    @property
    def capture(self) -> Capture | None:
        return self._reporter.latest

    @property
    def is_attentive(self) -> bool:
        """Is a capture being taken or judged? Then no backward pass may be missed."""
        return bool(self._early_timeline or self._recorder or self._inquiries)

    @property
    def has_ended(self) -> bool:
        return self._ended

    @property
    def is_done(self) -> bool:
        """Is there nothing more to look at in this run?"""
        return self._stopped or (self._triggers.are_spent and not self.is_attentive)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            with own_work():
                yield
        except Exception as error:
            if not isinstance(error, Objection):
                self.stop()
            if self._failures.strict:
                self._on_raise(error)
                raise
            self._failures.report(error)

    def run_begins(self, destination: Destination, first_step: int = 0) -> None:
        self._reporter.open(destination, first_step)

    def batch_expected(self, batch: Batch) -> None:
        """For a loop that can tell of a batch only at its first backward pass: its forward pass may begin now."""
        self._drop_early_timeline()
        self._had_batch = True
        if self._is_due(batch):
            self._early_timeline = Timeline(source_lines=self._options.source_lines)

    def batch_begins(self, batch: Batch) -> None:
        self.batch_abandoned()
        self._batch, self._had_batch = batch, True
        if self._is_due(batch):
            timeline = self._early_timeline or Timeline(source_lines=self._options.source_lines)
            self._early_timeline = timeline  # so that `stop` finds it if the recorder can't be made
            self._recorder = BatchRecorder(self._training, timeline, self._options.max_nodes)
            self._early_timeline = None
        self._drop_early_timeline()

    def backward_begins(self, backward: Backward) -> None:
        for listener in self._listeners():
            listener.backward_begins(backward)

    def backward_ends(self) -> None:
        for listener in self._listeners():
            listener.backward_ends()

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        for listener in self._listeners():
            listener.optimizer_stepped(optimizer)

    def batch_ends(self) -> None:
        self._end_batch(None)
        self._report()

    def batch_abandoned(self) -> None:
        """The loop skipped the rest of the batch, if one is running."""
        recorder, self._recorder, self._batch = self._recorder, None, None
        if recorder:
            recorder.close()

    def run_ends(self, error: BaseException | None = None, *, with_batch: bool = False) -> None:
        """Judge what is still in doubt, and wait for the files. It guards itself, and never raises over an error.

        `with_batch` says that the running batch has come to its end too.
        """
        if self._ended:
            return
        self._ended = True
        self._failures.strict &= error is None
        try:
            with self.guarded():
                if with_batch:
                    self._end_batch(error)
                self.conclude(error)
        finally:
            self.stop()
            self.flush()
        self._report()

    def conclude(self, error: BaseException | None = None) -> None:
        """No more batches will come."""
        if error:
            self._end_batch(error)
        self._judge_inquiries(final=True, error=error)
        if self._had_batch and not self._stopped and self.capture is None and error is None:
            raise GraphError(_NO_BACKWARD)

    def flush(self) -> None:
        with self.guarded():
            self._reporter.flush()

    def stop(self) -> None:
        """Look at nothing more."""
        self.batch_abandoned()
        self._drop_early_timeline()
        self._inquiries, self._stopped = [], True

    def _is_due(self, batch: Batch) -> bool:
        return not self._stopped and self._triggers.is_due(batch)

    def _drop_early_timeline(self) -> None:
        timeline, self._early_timeline = self._early_timeline, None
        if timeline:
            timeline.stop()

    def _listeners(self) -> list[Observer | BatchRecorder]:
        if self._batch is None:
            return []
        observers = [observer for inquiry in self._inquiries for observer in inquiry.observers]
        return [*observers, self._recorder] if self._recorder else [*observers]

    def _end_batch(self, error: BaseException | None) -> None:
        if (batch := self._batch) is None:
            return
        recorded = self._recorder.finish() if self._recorder else None
        self._batch = self._recorder = None
        for inquiry in self._inquiries:
            inquiry.batch_ends()
        self._judge_inquiries(final=error is not None, error=error)
        if recorded:
            self._triggers.captured(batch)
            self._open_inquiry(recorded, batch, error)

    def _judge_inquiries(self, *, final: bool, error: BaseException | None) -> None:
        for inquiry in self._inquiries:
            inquiry.judge(final=final, error=error)
            self._reporter.update(inquiry)
        self._inquiries = [inquiry for inquiry in self._inquiries if not inquiry.closed]

    def _open_inquiry(self, recorded: Recorded, batch: Batch, error: BaseException | None) -> None:
        capture, cut_short = recorded.capture, error is not None
        observed = capture.observed or Observed()
        observed = replace(observed, ignore=self._options.ignore, cut_short=cut_short or observed.cut_short)
        limits = (*capture.limits, _CUT_SHORT) if cut_short else capture.limits
        capture = replace(capture, step=batch.step, rank=self._rank, observed=observed, limits=limits)
        inquiry = Inquiry(capture, recorded.observers)
        inquiry.batch_ends()
        inquiry.judge(final=cut_short, error=error)
        if self._reporter.is_news(inquiry.capture):
            self._reporter.add(inquiry, compare=not cut_short)
            if not inquiry.closed:
                self._inquiries.append(inquiry)

    def _report(self) -> None:
        for failure in self._reporter.take_failures():
            self._failures.report(failure)
        objections = self._reporter.take_objections()
        if objections and self._failures.strict:
            raise Objection("GraphCallback(strict=True) stopped the run:\n" + "\n".join(objections))
