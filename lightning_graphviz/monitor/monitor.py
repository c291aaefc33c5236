"""The monitor: takes a loop's events from an adapter, records the batches that call for it, and has them judged."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from ..capture.batch_recorder import BatchRecorder, Recorded
from ..capture.events import Backward, Batch, Optimizer, Training, is_distributed
from ..capture.forward_errors import capture_forward_error, capture_graphless
from ..capture.interruptions import optional
from ..capture.inventory import Inventory
from ..capture.ledger import Ledger
from ..capture.mode import this_thread
from ..capture.numbers_recorder import NumbersRecorder
from ..capture.settings.reader import SettingsReader
from ..capture.summaries import free_signs
from ..capture.tape import Tape
from ..capture.updates import free_positions
from ..findings.rules.no_gradient import lost_to_checkpoint
from ..findings.rules.non_finite_gradient import MOST_SKIPS
from ..values.errors import GraphError
from ..values.graph import Capture, has_nan
from ..values.measurements import Observed, Trouble
from .follower import AfterNan, Follower, Overflows
from .guard import Guard, StrictError
from .judging import Judging
from .options import MonitorOptions
from .pending import PendingCapture, has_overflowed
from .reporter import Destination, Reporter
from .schedule import Reason, Taping, Triggers, what_is_missing

HISTORY_SECONDS = 30.0  # between two writings of it
_NO_GRAPH = "The loss has no graph, so its backward pass fails."
_NO_BACKWARD = "nothing was captured, as no backward pass through the model was seen. {advice}"
_ADVICE = "Call loss.backward() on this thread; torch.autograd.grad is not a backward pass."
_CUT_SHORT = "An exception ended this batch, so it may lack losses."


def _is_spoilt(capture: Capture) -> bool:
    return has_nan(capture.graphs, scaled=capture.is_scaled)


class Monitor(Guard):
    """An adapter sends its events through `guard`. They do nothing once it has stopped, nor a batch's outside one."""

    def __init__(
        self,
        options: MonitorOptions,
        training: Callable[[], Training],
        rank: int = 0,
        *,
        quiet: bool = False,
        patient: bool = False,
        advice: str = _ADVICE,
    ) -> None:
        """`advice` is for a run in which no backward pass is seen. If `patient`, the tape sits out long stretches."""
        speaks = not quiet and (rank == 0 or options.all_ranks)
        super().__init__(strict=options.strict, speaks=speaks)
        self._options, self._training, self._rank, self._advice = options, training, rank, advice
        self._numbers = NumbersRecorder(training) if speaks else None  # until they are published whole
        self._taping, self._settings = Taping(self._prepare_tape, patient=patient), SettingsReader()
        self._triggers, self._overflows, self._after_nan = Triggers(options), Overflows(), AfterNan()
        self._follower = Follower(self._overflows, self._after_nan) if options.follow else None
        history = self._follower.curves.history if self._follower else None
        self._reporter = Reporter(options, rank, history, speaks=speaks)
        self._judging = Judging(self._reporter, self._follower)
        self._ledger: Ledger | None = None  # without `follow`, only while a capture is taken or judged
        self._batch: Batch | None = None
        self._recorder: BatchRecorder | None = None
        self._reason = Reason.DUE  # of the recorder
        self._is_last_pass = self._on_cpu = False
        self._step = 0
        self._history_time = time.monotonic()
        self.has_begun = self.has_ended = False
        self.expects_training = False  # then a run that captures nothing is told why
        this_thread.mode.begin_afresh()

    @property
    def capture(self) -> Capture | None:
        """The last that was published, with what is known of its run."""
        latest = self._reporter.latest
        return latest and self._reporter.with_run(latest)

    @property
    def has_captured(self) -> bool:
        return self._reporter.latest is not None

    @property
    def tape(self) -> Tape | None:
        """That of the running batch, if it is measured."""
        return self._taping.tape

    @property
    def last_op_error(self) -> Exception | None:
        """For a loop that tells of no error: that of an op after which no other has run."""
        failed = self.tape.failed if self.tape else None
        return RuntimeError(failed.message) if failed else None

    @property
    def is_attentive(self) -> bool:
        """Is a capture being taken or judged? Then no backward pass may be missed."""
        return self._taping.was_started or self._recorder is not None or self._judging.any_open

    @property
    def is_done(self) -> bool:
        """Is there nothing more to look at?"""
        has_work = self._follower or self._numbers or self.is_attentive
        return self.is_stopped or (self._triggers.are_spent and not has_work)

    @property
    def is_idle(self) -> bool:
        """Is it done, with nothing to tell the user either? Then it needs no events but the run's end."""
        return self.is_done and not self._reporter.has_failures

    # The run

    def run_begins(self, destination: Destination, first_step: int = 0) -> None:
        self.has_begun = True
        self._reporter.open(destination, first_step)

    def run_ends(self, error: BaseException | None = None, *, with_batch: bool = False) -> None:
        """Conclude, and wait for the files. It guards itself, and never raises over the user's error.

        `with_batch` says that the running batch has come to its end too.
        """
        if self.has_ended:
            return
        self.has_ended = True
        if error:
            self.raises = False
        try:
            self.guard(lambda: self.conclude(error, with_batch=with_batch))
        finally:
            self.stop()
            self.flush()
        self._report()

    def conclude(self, error: BaseException | None = None, *, with_batch: bool = False) -> None:
        """Judge what is still in doubt, as no more batches will come."""
        if self.is_stopped:
            return
        if error:
            self._end_batch_with_error(error)
        elif with_batch:
            self._end_batch()
        if self._ledger:
            self._ledger.look_at_weights()
            self._ledger.read()
            self._ledger.batch_ends()
            if self._follower:
                self._follower.review(self._ledger, final=True)
        self._explain_missed_nan()
        self._judging.judge(self._ledger, final=True, error=error)
        if self._numbers and error:
            self._numbers.is_done = True
        elif self._numbers:
            self._numbers.finish(after_forward=self._taping.is_ahead)
        self._hand_in_numbers()
        self._reporter.compare_whole_run()
        self._reporter.publish_history(to_sinks=True)
        if self.expects_training and not self.has_captured and error is None:
            raise GraphError(_NO_BACKWARD.format(advice=self._advice))

    def flush(self) -> None:
        self.guard(self._reporter.flush)

    def stop(self) -> None:
        """Take the tape and the probes off, and let go of the model at once."""
        super().stop()
        self.batch_abandoned()
        self._ledger = self._follower = self._numbers = None
        free_signs()
        free_positions()
        self._judging, self._training = Judging(self._reporter, None), Training.of_nothing

    def _report(self) -> None:
        for failure in self._reporter.take_failures():
            self.failed(failure)
        self._raise_objections()

    def _raise_objections(self) -> None:
        objections = self._reporter.take_objections()
        if objections and self.raises:
            raise StrictError("strict=True stopped the run:\n" + "\n".join(objections))

    # A batch

    def _wants_tape(self, batch: Batch) -> bool:
        is_awaited = self._follower is not None and self._follower.awaits_a_loss
        return not self.is_stopped and (is_awaited or self._triggers.is_due(batch))

    def batch_expected(self, batch: Batch) -> None:
        """For a loop that can tell of a batch only at its first backward pass: its forward pass may begin now."""
        self._step = batch.step
        is_measured = self._recorder is not None and self._taping.was_started
        self._taping.batch_expected(wanted=is_measured or self._wants_tape(batch))

    def batch_begins(self, batch: Batch) -> None:
        self.expects_training = True
        if self.is_stopped:
            return
        self._drop_batch()
        self._batch, self._step = batch, batch.step
        if self._numbers:
            self._numbers.batch_begins(after_forward=self._taping.is_ahead)
            if self._numbers.has_first_batch and self.tape:
                self.tape.crossings = None
            if self._numbers.is_done:
                self._hand_in_numbers()
        self._taping.batch_begins(batch, wanted=self._wants_tape(batch))
        # One that became due only after its forward pass leaves its turn to the next.
        if self._triggers.is_due(batch) and (self._taping.was_started or not self._taping.is_ahead):
            self._start_recorder(batch, Reason.DUE)
        if self._follower is None and self._recorder is None and not self._judging.any_open:
            self._ledger = None
        elif self._ledger is None:
            self._ledger = Ledger(self._training, self._follower)
        if self._ledger:
            self._ledger.batch_begins()

    def backward_begins(self, backward: Backward) -> None:
        if (not backward.has_graph and self.explain_missing_graph(backward)) or self._batch is None:
            return
        follower, ledger, row = self._follower, self._ledger, None
        if ledger:
            closely, muted = self.is_attentive, follower.muted_ops if follower else None
            row = ledger.backward_begins(backward, self._batch.step, closely=closely, muted=muted)
        if follower and ledger and row:
            reason = follower.reason_to_capture(row, backward, ledger)
            self._explain_missed_nan()
            if reason and not self._recorder:
                self._start_recorder(self._batch, reason)
        self._on_cpu = backward.is_on_cpu
        self._judging.backward_begins(backward)
        if self._recorder:
            self._recorder.backward_begins(backward, self._taping.tape, row)
            if row:
                row.is_captured = self._recorder.is_in_pass
        if self._numbers and (self._numbers.has_first_batch or (self._recorder and self._recorder.is_in_pass)):
            self._numbers.backward_begins(self._batch.step, self.tape)
        if follower and ledger and row:
            follower.curves.backward_begins(row, backward, self._batch, ledger)
        self._is_last_pass = self._taping.was_started and backward.announced and self._training().one_loss
        self._raise_objections()

    def backward_ends(self) -> None:
        if self._recorder:
            self._recorder.backward_ends()
        if self._follower:
            self._follower.curves.backward_ends()
        if self._ledger and self._batch:
            self._ledger.backward_ends()
        self._taping.pass_ended(is_last=self._is_last_pass)
        if self._options.strict and not self._after_nan.lasts:
            self._find_nan_before_step()
        self._raise_objections()

    def backward_failed(self) -> None:
        self._let_go_of_graph()  # a retry after running out of memory needs it to be freed

    def _let_go_of_graph(self) -> None:
        if self._recorder:
            self._recorder.close()
        if self._follower:
            self._follower.curves.close()

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self.expects_training = True
        if self._numbers:
            self._numbers.optimizer_stepped(optimizer)
        if self._ledger:
            self._ledger.optimizer_stepped(optimizer, self._batch.step if self._batch else self._step)

    def batch_ends(self) -> None:
        self._end_batch()
        self._report()

    def _end_batch(self, error: BaseException | None = None, *, limit: str = "") -> None:
        """`limit` says why the batch ends before its time, if it does."""
        batch, recorder, ledger, follower = self._batch, self._recorder, self._ledger, self._follower
        if batch is None:
            return
        self._batch = self._recorder = None
        if ledger and (recorder or self._judging.any_open):
            ledger.look_at_weights(only_unheld=True)  # something else may update them, as from master weights
            ledger.read()
        recorded = self._finish(recorder, batch, limit) if recorder else None
        if not self._taping.is_ahead:
            self._taping.stop()
        has_changed = False
        if ledger:
            passes = ledger.batch_passes
            ledger.batch_ends()
            has_changed = follower is not None and follower.batch_ends(ledger, passes)
        if recorder:
            self._hand_in_numbers()
        self._judging.batch_ends(ledger, error)
        if recorder and recorded:
            lacks_tape = self._reason is Reason.DUE and not recorder.is_taped
            self._add(recorded, final=bool(limit), error=error, provisional=lacks_tape and self._retake(batch))
        self._explain_missed_nan()
        # A new loss shows too late for the tape, which alone knows its terms and cuts.
        if has_changed or (recorder and self._reason is Reason.NEW_LOSS and not recorder.is_taped):
            self._triggers.something_changed(batch.step)
        if self._awaits_scaler():
            self._triggers.capture_from(batch.step + 1)
        self._keep_history()

    def _finish(self, recorder: BatchRecorder, batch: Batch, limit: str) -> Recorded | None:
        if (recorded := recorder.finish(with_failed=bool(limit))) is None:
            return None
        capture = self._described(recorded.capture, batch.step, self._reason, limit)
        if self._reason is Reason.DUE:
            self._triggers.captured(batch)
            capture = capture if recorder.is_taped else replace(capture, limits=(*capture.limits, what_is_missing()))
        if self._follower and self._ledger:
            capture = capture if self._reason is Reason.DUE else self._follower.complete(capture, self._ledger)
            self._follower.captured(capture, self._ledger, was_due=self._reason is Reason.DUE)
            for graph, row, terms in zip(recorded.capture.graphs, recorded.rows, recorded.known_terms):
                self._follower.curves.captured(graph, row, terms)
            self._ledger.model_may_have_changed()
        return recorded._replace(capture=capture)

    def _retake(self, batch: Batch) -> bool:
        """Will the next batch be measured in the place of this one?"""
        if not self._taping.try_longer():
            return False
        self._triggers.capture_from(batch.step)
        return True

    def batch_abandoned(self) -> None:
        self._drop_batch()
        self._taping.stop()

    # Batches that come to no backward pass

    def explain_missing_graph(self, backward: Backward) -> bool:
        """Report the loss at once if checkpointing has left it without a graph. False if that is not the cause.

        `strict` raises nothing here, as torch's own error is about to come.
        """
        if (tape := self._taping.tape) is None:
            return False
        capture = capture_graphless(backward.tensors[0], Inventory(self._training().model), tape)
        if not (capture.observed and lost_to_checkpoint(capture.observed.parameters.unreached, capture.observed)):
            return False
        self._add(Recorded(self._described(capture, self._step, Reason.DUE, _NO_GRAPH)), final=True)
        return True

    def _end_batch_with_error(self, error: BaseException) -> None:
        """End the running batch, and explain the error if a forward pass raised it."""
        capture = None
        if self._batch or self._taping.is_ahead:
            capture = capture_forward_error(error, Inventory(self._training().model), self._taping.tape)
        self._end_batch(error, limit=_CUT_SHORT)
        if capture:
            self._add(Recorded(self._described(capture, self._step, Reason.ALARM)), final=True)

    # Captures

    def _start_recorder(self, batch: Batch, reason: Reason) -> None:
        numbers = self._numbers if self._numbers and not self._numbers.has_first_batch else None
        self._recorder = BatchRecorder(self._training, batch, self._options.max_nodes, self._settings, numbers)
        self._reason = reason

    def _prepare_tape(self, tape: Tape) -> None:
        tape.crossings = self._numbers.crossings() if self._numbers else None
        with optional("a look at the model, which Fabric has not shown yet"):
            tape.spare(lambda: self._training().model)

    def _hand_in_numbers(self) -> None:
        if self._numbers and (numbers := self._numbers.numbers()):
            self._reporter.take_numbers(numbers, final=self._numbers.is_done)
            if self._numbers.is_done:
                self._numbers = None
                free_signs()

    def _drop_batch(self) -> None:
        self._let_go_of_graph()
        self._batch = self._recorder = None

    def _described(self, capture: Capture, step: int, reason: Reason, limit: str = "") -> Capture:
        """With what only the run knows."""
        observed = capture.observed or Observed()
        if observed.loop.scale is not None:
            self._overflows.note(step, overflowed=has_overflowed(capture))
        skipped = self._overflows.skipped if has_overflowed(capture) else 0
        loop = replace(observed.loop, distributed=is_distributed(), skipped_steps=skipped)
        cut_short = observed.trouble.cut_short or bool(limit)
        trouble = Trouble(alarm=reason is Reason.ALARM, cut_short=cut_short, after_nan=self._after_nan.lasts)
        observed = replace(observed, ignore=self._options.ignore, loop=loop, trouble=trouble)
        if self._follower:
            episodes = self._follower.episodes_of_capture(has_nan=_is_spoilt(capture))
            trouble = replace(trouble, after_spike=self._follower.curves.has_spike)
            observed = replace(observed.with_episodes([], episodes), trouble=trouble)
        limits = (*capture.limits, limit) if limit else capture.limits
        return replace(capture, step=step, rank=self._rank, observed=observed, limits=limits)

    def _add(
        self, recorded: Recorded, *, final: bool, error: BaseException | None = None, provisional: bool = False
    ) -> None:
        pending = PendingCapture(recorded, self._training, self._options.max_nodes)
        self._judging.add(pending, self._ledger, provisional=provisional, final=final, error=error)
        if _is_spoilt(recorded.capture):
            self._after_nan.begin()

    def _explain_missed_nan(self) -> None:
        capture = self._follower and self._follower.take_missed_nan()
        if capture and not self._after_nan.lasts:
            self._add(Recorded(self._described(capture, capture.step, Reason.ALARM)), final=True)

    def _find_nan_before_step(self) -> None:
        if self._recorder and self._recorder.has_nan:
            self._end_batch(limit="The run was stopped at this backward pass, so the batch may lack losses.")
        elif self._follower and self._ledger and self._on_cpu:  # there is no device to wait for
            self._ledger.read()
            self._explain_missed_nan()

    def _awaits_scaler(self) -> bool:
        """Is each step to be captured until the scaler accepts one, or has skipped too many?"""
        if self._after_nan.lasts or self._overflows.skipped > MOST_SKIPS:
            return False
        return self._judging.await_accepted_step or self._overflows.look_suspicious

    def _keep_history(self) -> None:
        if time.monotonic() > self._history_time + HISTORY_SECONDS:
            self._history_time = time.monotonic()
            self._reporter.publish_history(to_sinks=True)
