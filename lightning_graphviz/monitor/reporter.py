"""What becomes of a judged capture: it is compared, published and told to the user, as far as it is news."""

import uuid
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from msgspec.structs import replace

from ..capture.interruptions import let_through
from ..compare import diff
from ..outputs.loggers import Sink
from ..storage.files import Place
from ..storage.folders import GRAPHS, rank_folder
from ..storage.load import locate, read
from ..storage.resumes import Resume
from ..storage.runs import run_name
from ..storage.versions import previous_capture
from ..values.errors import GraphError
from ..values.graph import Capture, Finding
from ..values.history import History, Return
from . import console
from .inquiry import Inquiry
from .options import MonitorOptions
from .publisher import Entry, Publisher
from .warning_log import WarningLog

MOST_STRUCTURES = 32  # of a run: enough to unfreeze a deep model layer by layer
MOST_CAPTURES = 40  # the rest is kept for captures that bring a new warning
_MOST_RETURNS = 1_000  # the latest are kept; each takes 30 bytes of the history


class Destination(NamedTuple):
    folder: Place  # that holds the steps' folders
    sinks: Sequence[Sink] = ()
    writes: bool = True  # False in a dry run
    resumed_from: Place | None = None  # the checkpoint, where the loop knows it

    @classmethod
    def choose(
        cls, dirpath: str | None, home: Callable[[], Place], sinks: Callable[[], Sequence[Sink]], rank: int
    ) -> "Destination":
        """`dirpath`, or else `graphs/` in the loop's `home`. Only rank 0 has sinks."""
        return cls(Place(dirpath) if dirpath else home() / GRAPHS, () if rank else sinks())


@dataclass
class _Published:
    entry: Entry
    capture: Capture
    is_outdated: bool = False  # other than by its findings


def _learnt_later(capture: Capture) -> list[object]:
    """What the next batches add to it, beside findings."""
    return [capture.limits, *((one.measured and one.measured.discarded, one.varying or ()) for one in capture.graphs)]


class Reporter:
    def __init__(self, options: MonitorOptions, rank: int, *, speaks: bool) -> None:
        self._options, self._rank, self._speaks = options, rank, speaks
        self._baseline = options.baseline
        self._identity = uuid.uuid4().hex  # from the system's entropy, and so from no generator of the user's
        self._resume: Resume | None = None  # until the first capture shows the model
        self._publisher: Publisher | None = None
        self._published: WeakKeyDictionary[Inquiry, _Published] = WeakKeyDictionary()
        self._offered: WeakSet[Inquiry] = WeakSet()
        self._latest: _Published | None = None
        self._count = 0
        self._structures: dict[str, int] = {}  # the step at which each fingerprint was written
        self._current = ""  # the fingerprint that was captured last
        self._returns: deque[Return] = deque(maxlen=_MOST_RETURNS)
        self._warnings = WarningLog(speaks=speaks)
        self._failures: list[Exception] = []
        self._objections: list[str] = []
        self.history: Callable[[], Callable[[], History] | None] = lambda: None  # gives a snapshot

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
            self._publisher = Publisher(folder, destination.sinks, self._options, console.say)
            if first_step > 0:
                try:
                    self._resume = Resume(destination.folder, self._rank, first_step, destination.resumed_from)
                except Exception as error:  # each remote store has errors of its own; the fit is then a new run
                    let_through(error)
                    self._failures.append(error)

    def has_published(self, inquiry: Inquiry) -> bool:
        return inquiry in self._published

    def has_told(self, finding: Finding) -> bool:
        return finding in self._warnings

    def offer(self, inquiry: Inquiry) -> None:
        """After each judging. A structure is written once, unless it brings a new warning."""
        capture, is_first_offer = inquiry.capture, inquiry not in self._offered
        self._offered.add(inquiry)
        self._join_resumed_run(capture)
        if published := self._published.get(inquiry):
            self._update(published, inquiry)
        elif (is_first_offer and self._is_new_structure(capture)) or (
            self._count < MOST_CAPTURES and not all(map(self.has_told, capture.warnings))
        ):
            self._latest = self._published[inquiry] = _Published(self._compare(capture), capture)
            self._count += 1
            self._publish(self._latest, capture)
        elif not all(map(self.has_told, capture.warnings)):
            self._failures.append(GraphError(f"this run has had {MOST_CAPTURES} captures, so later warnings are lost"))
        if self._publisher and inquiry.closed and inquiry in self._published:
            self._publisher.settle(self._published[inquiry].entry)

    def _join_resumed_run(self, capture: Capture) -> None:
        resume, self._resume = self._resume, None
        if resume and self._publisher and (run := resume.run_of(capture)):
            self._identity = run.identity or self._identity
            if (version := resume.version_of(run)) is not None:
                self._publisher.go_on_with(version)

    def hand_over(self, old: Inquiry, new: Inquiry, *, redraw: bool) -> None:
        published = self._published[new] = self._published.pop(old)
        published.is_outdated = redraw

    def _is_new_structure(self, capture: Capture) -> bool:
        """It also notes a return to an old one."""
        observed, fingerprint = capture.observed, capture.fingerprint
        if (observed and observed.alarm) or fingerprint == self._current:
            return False
        self._current = fingerprint
        if fingerprint in self._structures:
            self._returns.append(Return(capture.step, self._structures[fingerprint]))
            return False
        if len(self._structures) == MOST_STRUCTURES:
            return False
        self._structures[fingerprint] = capture.step
        if len(self._structures) == MOST_STRUCTURES:
            self._say(
                f"this run has had {MOST_STRUCTURES} different graphs; only one with a new warning is still written"
            )
        return True

    def _update(self, published: _Published, inquiry: Inquiry) -> None:
        """While it is open only its warnings are worth another writing, as its notes come and go."""
        old, new = published.capture, inquiry.capture
        published.is_outdated |= _learnt_later(old) != _learnt_later(new)
        if published.is_outdated or old.warnings != new.warnings or (inquiry.closed and old.findings != new.findings):
            self._warnings.withdraw(old, new)
            self._publish(published, new)

    def _publish(self, published: _Published, capture: Capture) -> None:
        capture = replace(capture, run=self._identity)
        if self._publisher:
            self._publisher.publish(published.entry, capture, redraw=published.is_outdated)
        published.capture, published.is_outdated = capture, False
        if self._publisher and not all(map(self.has_told, capture.warnings)):
            self.publish_history(to_sinks=False)
            self._publisher.wait_for_records()  # what the user has seen is on disk, should the run be killed
        self._objections += self._warnings.tell(capture)

    def publish_history(self, *, to_sinks: bool) -> None:
        """The writer's thread makes the history of the snapshot."""
        snapshot = self.history()
        history, returns = snapshot or History, tuple(self._returns)
        if self._publisher and self._latest and (snapshot or returns):
            self._publisher.publish_history(lambda: replace(history(), returns=returns), to_sinks=to_sinks)

    def _compare(self, capture: Capture) -> Entry:
        before, observed = self.latest, capture.observed
        against = f"step {before.step}" if before else self._baseline
        is_partial = observed is not None and (observed.alarm or observed.cut_short)
        if not against or is_partial or (before and before.fingerprint == capture.fingerprint):
            return Entry()
        try:
            other, against = (before, against) if before else self._read_baseline(against, capture.step)
            changes = diff(other, capture, settings=self._options.settings)
        except GraphError as error:
            self._failures.append(error)
            return Entry()
        text = f"compared with {against}: {changes}"
        self._say(text)
        if changes and before is None:
            self._objections.append(text)
        return Entry(changes, against, baseline="" if before else run_name(Place(against)))

    def _read_baseline(self, path: str, step: int) -> tuple[Capture, str]:
        """With a path that names its run."""
        file, note = locate(path, step)
        if note:
            self._say(note)
        return read(file), str(file.parent) if note else path

    def _say(self, text: str) -> None:
        if self._speaks:
            console.say(text)

    def flush(self) -> None:
        """Wait for the files."""
        if self._publisher:
            self._publisher.flush()

    @property
    def has_failures(self) -> bool:
        return self._publisher is not None and bool(self._publisher.failures)

    def take_failures(self) -> list[Exception]:
        """Those that did not stop the work at hand."""
        failures, self._failures = self._failures, []
        while self._publisher and self._publisher.failures:
            failures.append(self._publisher.failures.popleft())
        return failures

    def take_objections(self) -> list[str]:
        """The warnings, and the differences from the baseline, for which `strict` stops the run."""
        objections, self._objections = self._objections, []
        return objections
