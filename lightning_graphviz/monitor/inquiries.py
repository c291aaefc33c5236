"""A run's captures whose findings may yet change."""

from msgspec.structs import replace

from ..capture.observers import Observer
from ..values.graph import Capture
from ..values.measurements import Observed
from .following.follower import Follower
from .inquiry import Inquiry
from .reporter import Reporter


def has_overflowed(capture: Capture) -> bool:
    scaled = capture.observed is not None and capture.observed.scale is not None
    return scaled and any(parameter.gradient == "non-finite" for parameter in capture.model.parameters)


class Inquiries:
    def __init__(self, reporter: Reporter, follower: Follower | None) -> None:
        self._reporter, self._follower = reporter, follower
        self._all: list[Inquiry] = []  # the open ones, and closed ones that later steps could revise
        self._first: Inquiry | None = None
        self._overflowed: Inquiry | None = None  # published with gradients that its scaler threw away

    @property
    def any_open(self) -> bool:
        return not all(inquiry.closed for inquiry in self._all)

    @property
    def await_accepted_step(self) -> bool:
        return self._overflowed is not None

    def observers(self) -> list[Observer]:
        return [observer for inquiry in self._all for observer in inquiry.observers]

    def add(self, capture: Capture, observers: list[Observer], *, final: bool, error: BaseException | None) -> None:
        """Judge a new capture, and publish it if it is news."""
        inquiry = Inquiry(capture, observers)
        if self._overflowed and self._overflowed.capture.fingerprint == capture.fingerprint and not _is_alarm(capture):
            self._take_over(self._overflowed, inquiry)
        self._first = self._first or inquiry
        inquiry.batch_ends()
        self._judge(inquiry, final=final, error=error)
        is_published = self._reporter.has_published(inquiry)
        if is_published and not _is_alarm(capture):
            self._overflowed = inquiry if has_overflowed(capture) else None
        # One unpublished capture at a time may wait for its doubts to become news.
        waiting = any(not self._reporter.has_published(other) for other in self._all)
        if is_published or (not waiting and not all(map(self._reporter.has_told, inquiry.doubts))):
            self._all.append(inquiry)
        self._drop_finished()

    def _take_over(self, old: Inquiry, new: Inquiry) -> None:
        """The same graph, measured again, takes the place of one whose gradients overflowed."""
        capture, step = new.capture, old.capture.step
        limit = f"The gradient scaler skipped step {step}, so the gradients are those of step {capture.step}."
        new.capture = replace(capture, step=step, limits=(*capture.limits, limit))
        self._reporter.hand_over(old, new, redraw=not has_overflowed(capture))
        self._all = [inquiry for inquiry in self._all if inquiry is not old]
        self._first = new if self._first is old else self._first

    def batch_ends(self, error: BaseException | None) -> None:
        for inquiry in self._all:
            inquiry.batch_ends()
        self.judge(final=error is not None, error=error)

    def judge(self, *, final: bool, error: BaseException | None = None) -> None:
        revisit = self._follower is not None and self._follower.take_revisions()
        for inquiry in self._all:
            if revisit or not inquiry.closed:
                self._judge(inquiry, final=final, error=error)
        self._drop_finished()

    def _judge(self, inquiry: Inquiry, *, final: bool, error: BaseException | None) -> None:
        def revise(observed: Observed) -> Observed:
            return self._follower.revise(observed, is_first=inquiry is self._first) if self._follower else observed

        inquiry.judge(revise, final=final, error=error)
        self._reporter.offer(inquiry)

    def _drop_finished(self) -> None:
        self._all = [inquiry for inquiry in self._all if not inquiry.closed or self._may_be_revised(inquiry)]

    def _may_be_revised(self, inquiry: Inquiry) -> bool:
        has_findings = inquiry is self._first or bool(inquiry.capture.findings)
        return self._follower is not None and has_findings and self._reporter.has_published(inquiry)


def _is_alarm(capture: Capture) -> bool:
    return capture.observed is not None and capture.observed.alarm
