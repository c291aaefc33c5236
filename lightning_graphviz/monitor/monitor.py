"""The monitor: takes a training loop's events from an adapter, and keeps our failures from the user's run."""

import os
from collections.abc import Callable
from typing import Any

from ..capture.events import Backward, Batch, Optimizer, Training
from ..capture.interruptions import is_interruption
from ..capture.mode import own_work, this_thread
from ..capture.norms import is_recording_cuda_graph
from ..capture.tape import Tape
from ..values.errors import GraphError
from ..values.graph import Capture
from .failures import Failures, Objection
from .options import MonitorOptions
from .reporter import Destination, Reporter
from .taping import Taping
from .tracker import Tracker

_NO_BACKWARD = "nothing was captured, as no backward pass through the model was seen. {advice}"
_ADVICE = "Call loss.backward() on this thread; torch.autograd.grad is not a backward pass."
_CUT_SHORT = "An exception ended this batch, so it may lack losses."


class Monitor:
    """An adapter sends its events through `guard`. After a failure of ours, or the run's end, they do nothing."""

    def __init__(
        self,
        options: MonitorOptions,
        training: Callable[[], Training],
        rank: int = 0,
        *,
        quiet: bool = False,
        patient: bool = False,
        advice: str = _ADVICE,
        on_raise: Callable[[Exception], None] = lambda _: None,
    ) -> None:
        """`advice` is for a run in which no backward pass is seen. If `patient`, the tape sits out long stretches.

        `on_raise` hears of each error that `strict` raises, for a loop that would not tell its adapter.
        """
        speaks = not quiet and (rank == 0 or options.all_ranks)
        self._advice, self._on_raise = advice, on_raise
        self._failures = Failures(strict=options.strict, speaks=speaks)
        self._reporter = Reporter(options, rank, speaks=speaks)
        self._taping = Taping(patient=patient)
        self._tracker: Tracker | None = Tracker(options, training, self._reporter, rank, self._taping)
        this_thread.mode.begin_afresh()
        self._process, self._expects_training = os.getpid(), False
        self.has_begun = self.has_ended = False

    @property
    def capture(self) -> Capture | None:
        """The last that was published."""
        return self._reporter.latest

    @property
    def is_attentive(self) -> bool:
        """Is a capture being taken or judged? Then no backward pass may be missed."""
        return self._tracker is not None and self._tracker.is_attentive

    @property
    def is_done(self) -> bool:
        """Is there nothing more to look at?"""
        return self._tracker is None or self._tracker.is_done

    @property
    def is_idle(self) -> bool:
        """Is it done, with nothing to tell the user either? Then it needs no events but the run's end."""
        return self.is_done and not self._reporter.has_failures

    @property
    def tape(self) -> Tape | None:
        """That of the running batch, if it is measured."""
        return self._taping.tape

    @property
    def last_op_error(self) -> Exception | None:
        """For a loop that tells of no error: that of an op after which no other has run."""
        failed = self.tape.failed if self.tape else None
        return RuntimeError(failed.message) if failed else None

    def guard(self, work: Callable[..., object], *arguments: Any) -> None:
        if os.getpid() != self._process:  # a forked child has neither our threads nor a claim on our files
            return
        try:
            if is_recording_cuda_graph():
                self.batch_abandoned()
            else:
                own_work(work, *arguments)
        except Exception as error:
            if is_interruption(error):
                self.batch_abandoned()
                raise
            was_running = self._tracker is not None
            if not isinstance(error, Objection):
                self.stop()
            if self._failures.stop_the_run:
                self._on_raise(error)
                raise
            self._failures.report(error, stops_us=was_running)

    def run_begins(self, destination: Destination, first_step: int = 0) -> None:
        self.has_begun = True
        self._reporter.open(destination, first_step)

    def expect_training(self) -> None:
        """Warn at the end if nothing was captured, even if nothing was seen of any training."""
        self._expects_training = True

    def batch_expected(self, batch: Batch) -> None:
        """For a loop that can tell of a batch only at its first backward pass: its forward pass may begin now."""
        if self._tracker:
            self._tracker.batch_expected(batch)

    def batch_begins(self, batch: Batch) -> None:
        self._expects_training = True
        if self._tracker:
            self._tracker.batch_begins(batch)

    def backward_begins(self, backward: Backward) -> None:
        if not backward.has_graph and self.explain_missing_graph(backward):
            return
        if self._tracker:
            self._tracker.backward_begins(backward)
        self._raise_objections()

    def explain_missing_graph(self, backward: Backward) -> bool:
        """Was a cause found? `strict` raises nothing here, as torch's own error is about to come."""
        return self._tracker is not None and self._tracker.explain_missing_graph(backward)

    def backward_ends(self) -> None:
        if self._tracker:
            self._tracker.backward_ends()
        self._raise_objections()

    def backward_failed(self) -> None:
        if self._tracker:
            self._tracker.backward_failed()

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._expects_training = True
        if self._tracker:
            self._tracker.optimizer_stepped(optimizer)

    def batch_ends(self) -> None:
        if self._tracker:
            self._tracker.batch_ends()
        self._report()

    def batch_abandoned(self) -> None:
        """The loop skipped the rest of the batch, if one is running."""
        if self._tracker:
            self._tracker.batch_abandoned()

    def run_ends(self, error: BaseException | None = None, *, with_batch: bool = False) -> None:
        """Conclude, and wait for the files. It guards itself, and never raises over an error.

        `with_batch` says that the running batch has come to its end too.
        """
        if self.has_ended:
            return
        self.has_ended = True
        if error:
            self._failures.never_raise()
        try:
            self.guard(lambda: self.conclude(error, with_batch=with_batch))
        finally:
            self.stop()
            self.flush()
        self._report()

    def conclude(self, error: BaseException | None = None, *, with_batch: bool = False) -> None:
        """Judge what is still in doubt, as no more batches will come."""
        if self._tracker is None:
            return
        if error:
            self._tracker.end_with_error(error, _CUT_SHORT)
        elif with_batch:
            self._tracker.batch_ends()
        self._tracker.conclude(error)
        if self._expects_training and self.capture is None and error is None:
            raise GraphError(_NO_BACKWARD.format(advice=self._advice))

    def flush(self) -> None:
        self.guard(self._reporter.flush)

    def stop(self) -> None:
        """Take the tape and the probes off, and let go of the model."""
        tracker, self._tracker = self._tracker, None
        if tracker:
            tracker.close()

    def _report(self) -> None:
        for failure in self._reporter.take_failures():
            self._failures.report(failure)
        self._raise_objections()

    def _raise_objections(self) -> None:
        objections = self._reporter.take_objections()
        if objections and self._failures.stop_the_run:
            raise Objection("strict=True stopped the run:\n" + "\n".join(objections))
