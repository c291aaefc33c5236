"""What becomes of a judged capture: it is compared, published and told to the user, as far as it is news."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..compare import diff
from ..outputs.loggers import Sink
from ..storage.files import Place
from ..storage.load import load_at
from ..storage.runs import rank_folder
from ..storage.versions import previous_capture
from ..values.errors import GraphError
from ..values.graph import Capture, Finding
from ..values.text import printable
from . import console
from .inquiry import Inquiry
from .options import MonitorOptions
from .publisher import Entry, Publisher


class Destination(NamedTuple):
    folder: Place  # that holds the steps' folders
    sinks: Sequence[Sink] = ()
    writes: bool = True  # False in a dry run


@dataclass
class _Published:
    entry: Entry
    capture: Capture


class Reporter:
    def __init__(self, options: MonitorOptions, rank: int, *, speaks: bool) -> None:
        self._options, self._rank, self._speaks = options, rank, speaks
        self._baseline = options.baseline
        self._publisher: Publisher | None = None
        self._published: dict[Inquiry, _Published] = {}  # those whose findings may still change
        self._told: set[tuple[str, tuple[str, ...]]] = set()
        self._failures: list[Exception] = []
        self._objections: list[str] = []
        self._latest: _Published | None = None

    @property
    def latest(self) -> Capture | None:
        return self._latest.capture if self._latest else None

    def open(self, destination: Destination, first_step: int) -> None:
        if self._baseline == "previous":  # sought now, before any rank has written
            previous = previous_capture(destination.folder, first_step)
            self._baseline = str(previous) if previous else None
            if previous is None:
                self._say("there is no earlier run to compare with")
        if self._speaks and destination.writes:
            folder = rank_folder(destination.folder, self._rank)
            self._publisher = Publisher(folder, list(destination.sinks), self._options, console.say)

    def is_news(self, capture: Capture) -> bool:
        """Has it another structure than the last, or a warning that the user has not had?"""
        same = self.latest is not None and self.latest.fingerprint == capture.fingerprint
        return not same or any((finding.code, finding.subjects) not in self._told for finding in capture.warnings)

    def add(self, inquiry: Inquiry, *, compare: bool) -> None:
        entry = self._compare(inquiry.capture) if compare else Entry()
        self._latest = self._published[inquiry] = _Published(entry, inquiry.capture)
        self._publish(inquiry)

    def update(self, inquiry: Inquiry) -> None:
        """While it is open only its warnings are worth another writing, as its notes come and go."""
        old, new = self._published[inquiry].capture, inquiry.capture
        if old.warnings != new.warnings or (inquiry.closed and old.findings != new.findings):
            self._publish(inquiry)
        elif inquiry.closed:
            del self._published[inquiry]

    def _publish(self, inquiry: Inquiry) -> None:
        published = self._published.pop(inquiry) if inquiry.closed else self._published[inquiry]
        published.capture = capture = inquiry.capture
        if self._publisher:
            self._publisher.publish(published.entry, capture)
        for finding in capture.warnings:
            self._tell(finding, capture)

    def _compare(self, capture: Capture) -> Entry:
        before = self.latest
        against = f"step {before.step}" if before else self._baseline
        if not against:
            return Entry()
        try:
            changes = diff(before or load_at(against, capture.step), capture)
        except GraphError as error:
            self._failures.append(error)
            return Entry()
        text = f"compared with {against}: {changes}"
        self._say(text)
        if changes and before is None:
            self._objections.append(text)
        return Entry(changes, against)

    def _say(self, text: str) -> None:
        if self._speaks:
            console.say(text)

    def _tell(self, finding: Finding, capture: Capture) -> None:
        if (finding.code, finding.subjects) in self._told:
            return
        self._told.add((finding.code, finding.subjects))
        self._objections.append(text := printable(str(finding)))
        # The rank that DDP fails on may be the only one that knows why.
        if self._speaks or (capture.observed and capture.observed.ddp == "failed"):
            console.warn(text)

    def flush(self) -> None:
        """Wait for the files."""
        if self._publisher:
            self._publisher.worker.flush()

    def take_failures(self) -> list[Exception]:
        """Those that did not stop the work at hand."""
        failures, self._failures = self._failures, []
        while self._publisher and self._publisher.worker.failures:
            failures.append(self._publisher.worker.failures.popleft())
        return failures

    def take_objections(self) -> list[str]:
        """The warnings, and the differences from the baseline, for which `strict` stops the run."""
        objections, self._objections = self._objections, []
        return objections
