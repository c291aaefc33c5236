"""Turns a run's events into captures: records the batches that call for it, and hands them on to be judged."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from ..capture.batch_recorder import BatchRecorder, Recorded
from ..capture.events import Backward, Batch, Optimizer, Training, is_distributed
from ..capture.forward_errors import capture_forward_error, capture_graphless
from ..capture.inventory import Inventory
from ..capture.ledger import Ledger, Norms, Pass
from ..capture.settings.reader import SettingsReader
from ..findings.cuts import lost_to_checkpoint
from ..findings.rules.non_finite_gradient import MOST_SKIPS
from ..values.graph import Capture, has_nan
from ..values.measurements import Observed
from .follower import Follower
from .inquiries import Inquiries
from .inquiry import Inquiry, has_overflowed
from .nans import Aftermath, Overflows
from .options import MonitorOptions
from .reporter import Reporter
from .taping import Taping, what_is_missing
from .triggers import Reason, Triggers

_HISTORY_SECONDS = 60  # a run that is killed loses at most this much of its history
_FIRST_HISTORY_EVENT = 64  # batches. An event file only grows, so the next comes after twice as many
_NO_GRAPH = "The loss has no graph, so its backward pass fails."


def _is_spoilt(capture: Capture) -> bool:
    return has_nan(capture.graphs, scaled=capture.observed is not None and capture.observed.scale is not None)


class Tracker:
    """The monitor's events, unguarded. A batch's methods do nothing outside a batch."""

    def __init__(
        self, options: MonitorOptions, training: Callable[[], Training], reporter: Reporter, rank: int, taping: Taping
    ) -> None:
        self._options, self._training, self._reporter, self._rank = options, training, reporter, rank
        self._taping, self._settings = taping, SettingsReader()
        self._triggers, self._overflows, self._aftermath = Triggers(options), Overflows(), Aftermath()
        self._follower = Follower(self._overflows, self._aftermath) if options.follow else None
        if self._follower:
            reporter.history = self._follower.history
        self._inquiries = Inquiries(reporter, self._follower)
        self._ledger: Ledger | None = None  # without `follow`, only while a capture is taken or judged
        self._batch: Batch | None = None
        self._recorder: BatchRecorder | None = None
        self._reason = Reason.DUE  # of the recorder
        self._is_last_pass = self._on_cpu = False
        self._batches = self._step = 0
        self._history_time = time.monotonic()

    @property
    def is_attentive(self) -> bool:
        return self._taping.was_started or self._recorder is not None or self._inquiries.any_open

    @property
    def is_done(self) -> bool:
        return self._follower is None and self._triggers.are_spent and not self.is_attentive

    def _wants_tape(self, batch: Batch) -> bool:
        return self._triggers.is_due(batch) or (self._follower is not None and self._follower.awaits_a_loss)

    def batch_expected(self, batch: Batch) -> None:
        self._step = batch.step
        is_measured = self._recorder is not None and self._taping.was_started
        self._taping.batch_expected(wanted=is_measured or self._wants_tape(batch))

    def batch_begins(self, batch: Batch) -> None:
        self._drop_batch()
        self._batch, self._step = batch, batch.step
        self._taping.batch_begins(batch, wanted=self._wants_tape(batch))
        # One that became due only after its forward pass leaves its turn to the next.
        if self._triggers.is_due(batch) and (self._taping.was_started or not self._taping.is_ahead):
            self._start_recorder(batch, Reason.DUE)
        if self._follower is None and self._recorder is None and not self._inquiries.any_open:
            self._ledger = None
        elif self._ledger is None:
            self._ledger = Ledger(self._training, self._norms_read)
        if self._ledger:
            self._ledger.batch_begins()

    def backward_begins(self, backward: Backward) -> None:
        if self._batch is None:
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
        self._inquiries.backward_begins(backward)
        if self._recorder:
            self._recorder.backward_begins(backward, self._taping.tape, row)
            if row:
                row.is_captured = self._recorder.is_in_pass
        self._is_last_pass = self._taping.was_started and backward.announced and self._training().one_loss

    def backward_ends(self) -> None:
        if self._recorder:
            self._recorder.backward_ends()
        if self._ledger and self._batch:
            self._ledger.backward_ends()
        self._taping.pass_ended(is_last=self._is_last_pass)
        if self._options.strict and not self._aftermath.lasts:
            self._find_nan_before_step()

    def backward_failed(self) -> None:
        if self._recorder:
            self._recorder.close()  # a retry after running out of memory needs the graph to be freed

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        if self._ledger:
            self._ledger.optimizer_stepped(optimizer, self._batch.step if self._batch else self._step)

    def _norms_read(self, row: Pass, norms: Norms) -> None:
        if self._follower and self._ledger:
            self._follower.norms_read(row, norms, self._ledger)

    def batch_ends(self, error: BaseException | None = None, *, limit: str = "") -> None:
        """`limit` says why the batch ends before its time, if it does."""
        batch, recorder, ledger, follower = self._batch, self._recorder, self._ledger, self._follower
        if batch is None:
            return
        self._batch = self._recorder = None
        if ledger and (recorder or self._inquiries.any_open):
            ledger.look_at_weights(only_unheld=True)  # something else may update them, as from master weights
            ledger.read()
        recorded = self._finish(recorder, batch, limit) if recorder else None
        if not self._taping.is_ahead:
            self._taping.stop()
        has_changed = False
        if ledger:
            passes = len(ledger.batch_passes)
            ledger.batch_ends()
            has_changed = follower is not None and follower.batch_ends(ledger, passes)
        self._inquiries.batch_ends(ledger, error)
        if recorder and recorded:
            lacks_tape = self._reason is Reason.DUE and not recorder.is_taped
            self._add(recorded, final=bool(limit), error=error, provisional=lacks_tape and self._retake(batch))
        self._explain_missed_nan()
        if has_changed:
            self._triggers.trained_set_changed(batch.step)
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
            self._follower.captured(capture)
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

    def close(self) -> None:
        """Let go of the model at once: the ledger and we refer to each other."""
        self.batch_abandoned()
        self._ledger = None

    def conclude(self, error: BaseException | None) -> None:
        if self._ledger:
            self._ledger.look_at_weights()
            self._ledger.read()
            self._ledger.batch_ends()
            if self._follower:
                self._follower.review(self._ledger, final=True)
        self._explain_missed_nan()
        self._inquiries.judge(self._ledger, final=True, error=error)
        self._reporter.publish_history(to_sinks=True)

    # Batches that come to no backward pass

    def explain_missing_graph(self, backward: Backward) -> bool:
        """Report the loss at once if checkpointing has left it without a graph. False if that is not the cause."""
        if (tape := self._taping.tape) is None:
            return False
        capture = capture_graphless(backward.tensors[0], Inventory(self._training().model), tape)
        if not (capture.observed and lost_to_checkpoint(capture.observed.unreached, capture.observed)):
            return False
        self._add(Recorded(self._described(capture, self._step, Reason.DUE, _NO_GRAPH)), final=True)
        return True

    def end_with_error(self, error: BaseException, limit: str) -> None:
        """End the running batch, and explain the error if a forward pass raised it."""
        capture = None
        if self._batch or self._taping.is_ahead:
            capture = capture_forward_error(error, Inventory(self._training().model), self._taping.tape)
        self.batch_ends(error, limit=limit)
        if capture:
            self._add(Recorded(self._described(capture, self._step, Reason.ALARM)), final=True)

    # Captures

    def _start_recorder(self, batch: Batch, reason: Reason) -> None:
        self._recorder = BatchRecorder(self._training, batch, self._options.max_nodes, self._settings)
        self._reason = reason

    def _drop_batch(self) -> None:
        if self._recorder:
            self._recorder.close()
        self._batch = self._recorder = None

    def _described(self, capture: Capture, step: int, reason: Reason, limit: str = "") -> Capture:
        """With what only the run knows."""
        observed = capture.observed or Observed()
        if observed.scale is not None:
            self._overflows.note(step, overflowed=has_overflowed(capture))
        observed = replace(
            observed,
            ignore=self._options.ignore,
            cut_short=observed.cut_short or bool(limit),
            alarm=reason is Reason.ALARM,
            after_nan=self._aftermath.lasts,
            distributed=is_distributed(),
            growth=self._follower.growth() if self._follower and _is_spoilt(capture) else None,
            skipped_steps=self._overflows.skipped if has_overflowed(capture) else 0,
        )
        limits = (*capture.limits, limit) if limit else capture.limits
        return replace(capture, step=step, rank=self._rank, observed=observed, limits=limits)

    def _add(
        self, recorded: Recorded, *, final: bool, error: BaseException | None = None, provisional: bool = False
    ) -> None:
        inquiry = Inquiry(recorded, self._training, self._options.max_nodes)
        self._inquiries.add(inquiry, self._ledger, provisional=provisional, final=final, error=error)
        if _is_spoilt(recorded.capture):
            self._aftermath.begin()

    def _explain_missed_nan(self) -> None:
        capture = self._follower and self._follower.take_missed_nan()
        if capture and not self._aftermath.lasts:
            self._add(Recorded(self._described(capture, capture.step, Reason.ALARM)), final=True)

    def _find_nan_before_step(self) -> None:
        if self._recorder and self._recorder.has_nan:
            self.batch_ends(limit="The run was stopped at this backward pass, so the batch may lack losses.")
        elif self._follower and self._ledger and self._on_cpu:  # there is no device to wait for
            self._ledger.read()
            self._explain_missed_nan()

    def _awaits_scaler(self) -> bool:
        """Is each step to be captured until the scaler accepts one, or has skipped too many?"""
        if self._aftermath.lasts or self._overflows.skipped > MOST_SKIPS:
            return False
        return self._inquiries.await_accepted_step or self._overflows.look_suspicious

    def _keep_history(self) -> None:
        self._batches += 1
        to_sinks = self._batches >= _FIRST_HISTORY_EVENT and self._batches.bit_count() == 1
        if to_sinks or time.monotonic() > self._history_time + _HISTORY_SECONDS:
            self._history_time = time.monotonic()
            self._reporter.publish_history(to_sinks=to_sinks)
