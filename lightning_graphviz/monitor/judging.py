"""A run's captures whose findings may yet change."""

from msgspec.structs import replace

from ..capture.events import Backward
from ..capture.ledger import Ledger
from ..values.graph import Capture
from ..values.measurements import Observed
from .follower import Follower
from .pending import PendingCapture, has_overflowed
from .reporter import Reporter


def _is_alarm(capture: Capture) -> bool:
    return capture.observed is not None and capture.observed.trouble.alarm


class Judging:
    def __init__(self, reporter: Reporter, follower: Follower | None) -> None:
        self._reporter, self._follower = reporter, follower
        self._all: list[PendingCapture] = []  # the open ones, and closed ones that later steps could revise
        self._first: PendingCapture | None = None
        self._unjudged: tuple[PendingCapture, bool] | None = (
            None  # it waits for optimizers to show; and is it provisional?
        )
        self._provisional: PendingCapture | None = None  # published, but to be measured again

    @property
    def any_open(self) -> bool:
        return self._unjudged is not None or not all(pending.closed for pending in self._all)

    @property
    def await_accepted_step(self) -> bool:
        waiting = self._unjudged[0] if self._unjudged else self._provisional
        return waiting is not None and has_overflowed(waiting.capture)

    def _open(self) -> list[PendingCapture]:
        return [pending for pending in self._all if not pending.closed] + [*(self._unjudged or ())[:1]]

    def backward_begins(self, backward: Backward) -> None:
        for pending in self._open():
            pending.backward_begins(backward)

    def add(
        self,
        pending: PendingCapture,
        ledger: Ledger | None,
        *,
        provisional: bool,
        final: bool,
        error: BaseException | None,
    ) -> None:
        """Judge a new capture, and publish it if it is news. The next of its graph replaces a `provisional` one."""
        self._judge_new(ledger, final=False, error=None)
        pending.batch_ends(ledger)
        self._unjudged = pending, provisional or has_overflowed(pending.capture)
        if not pending.awaits_optimizers(ledger) or final or _is_alarm(pending.capture):
            self._judge_new(ledger, final=final, error=error)

    def _judge_new(self, ledger: Ledger | None, *, final: bool, error: BaseException | None) -> None:
        if self._unjudged is None:
            return
        (pending, provisional), self._unjudged = self._unjudged, None
        old, capture = self._provisional, pending.capture
        if old and _has_same_graphs(old.capture, capture) and not _is_alarm(capture):
            self._take_over(old, pending)
        self._first = self._first or pending
        self._judge(pending, ledger, final=final, error=error)
        is_published = self._reporter.has_published(pending)
        if is_published and not _is_alarm(capture):
            self._provisional = pending if provisional else None
        # One unpublished capture at a time may wait for its doubts to become news.
        waiting = any(not self._reporter.has_published(other) for other in self._all)
        if is_published or (not waiting and not all(map(self._reporter.has_told, pending.doubts))):
            self._all.append(pending)
        self._drop_finished()

    def _take_over(self, old: PendingCapture, new: PendingCapture) -> None:
        capture, step = new.capture, old.capture.step
        later = "a later batch of it" if capture.step == step else f"step {capture.step}"
        if has_overflowed(old.capture):
            limit = f"The gradient scaler skipped step {step}, so the gradients are those of {later}."
        else:
            limit = f"Step {step} began with a long stretch of other ops, so the figures are of {later}."
        new.capture = replace(capture, step=step, limits=(*capture.limits, limit))
        self._reporter.hand_over(old, new, redraw=not has_overflowed(capture))
        self._all = [pending for pending in self._all if pending is not old]
        self._first = new if self._first is old else self._first

    def batch_ends(self, ledger: Ledger | None, error: BaseException | None) -> None:
        for pending in self._open():
            pending.batch_ends(ledger)
        self.judge(ledger, final=error is not None, error=error)

    def judge(self, ledger: Ledger | None, *, final: bool, error: BaseException | None = None) -> None:
        for pending in self._all:
            self._judge(pending, ledger, final=final, error=error)
        self._drop_finished()
        if self._unjudged and (not self._unjudged[0].awaits_optimizers(ledger) or final):
            self._judge_new(ledger, final=final, error=error)

    def _judge(
        self, pending: PendingCapture, ledger: Ledger | None, *, final: bool, error: BaseException | None
    ) -> None:
        def of_run(observed: Observed) -> Observed:
            return (
                self._follower.with_episodes_of_run(observed) if self._follower and pending is self._first else observed
            )

        before, was_closed = pending.capture, pending.closed
        pending.judge(ledger, of_run, final=final, error=error)
        if pending.capture is not before or not was_closed:
            self._reporter.offer(pending)

    def _drop_finished(self) -> None:
        self._all = [pending for pending in self._all if not pending.closed or self._may_be_revised(pending)]

    def _may_be_revised(self, pending: PendingCapture) -> bool:
        has_findings = pending is self._first or bool(pending.capture.findings)
        return self._follower is not None and has_findings and self._reporter.has_published(pending)


def _has_same_graphs(one: Capture, other: Capture) -> bool:
    """Their optimizers may differ, as one whose steps were all skipped has not shown itself."""
    return [graph.fingerprint for graph in one.graphs] == [graph.fingerprint for graph in other.graphs]
