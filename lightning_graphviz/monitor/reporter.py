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
from ..storage.resumes import Resume, previous_capture
from ..storage.runs import run_name
from ..values import paths
from ..values.errors import GraphError
from ..values.graph import Capture, Finding
from ..values.history import History, Return
from ..values.numbers import Numbers
from ..values.run import Run
from ..values.text import printable
from . import console
from .history import HistoryKeeper
from .options import MonitorOptions
from .pending import PendingCapture
from .publisher import Entry, Publisher

MOST_STRUCTURES = 32  # of a run: enough to unfreeze a deep model layer by layer
MOST_CAPTURES = 40  # the rest is for captures that bring a new warning. One of a new code is always written
_MOST_RETURNS = 200  # the latest are kept; each takes 30 bytes of the history


class WarningLog:
    """Tells the user each warning once, and takes it back if later steps disprove it."""

    def __init__(self, *, speaks: bool) -> None:
        self._speaks = speaks
        self._subjects: dict[str, set[str]] = {}  # by code; the empty path stands for a finding without any

    def __contains__(self, finding: Finding) -> bool:
        return all(self._covers(finding.code, subject) for subject in finding.subjects or [""])

    def _covers(self, code: str, subject: str) -> bool:
        return not self._subjects.get(code, set()).isdisjoint([subject, *paths.lineage(subject)])

    def has_code(self, finding: Finding) -> bool:
        return bool(self._subjects.get(finding.code))

    def tell(self, capture: Capture) -> list[str]:
        """Warn of what is new, and give the texts."""
        new = [finding for finding in capture.warnings if finding not in self]
        for finding in new:
            self._subjects.setdefault(finding.code, set()).update(finding.subjects or [""])
            if self._speaks or _only_this_rank_knows(finding, capture):
                console.warn(_text(finding) if self._speaks else f"On rank {capture.rank}: {_text(finding)}")
        return list(map(_text, new))

    def withdraw(self, old: Capture, new: Capture) -> None:
        for finding in old.warnings:
            left = {subject for kept in new.warnings if kept.code == finding.code for subject in kept.subjects or [""]}
            above = {step for subject in left for step in paths.lineage(subject)}
            gone = [s for s in finding.subjects or [""] if s not in above and left.isdisjoint([s, *paths.lineage(s)])]
            self._subjects.get(finding.code, set()).difference_update(gone)
            if gone and self._speaks:
                about = f" about {paths.summary(gone)}" if finding.subjects else ""
                console.say(printable(f"the warning [{finding.code}]{about} is withdrawn: later steps disprove it"))


def _text(finding: Finding) -> str:
    return printable(str(finding))


def _only_this_rank_knows(finding: Finding, capture: Capture) -> bool:
    """The rank that DDP fails on, or whose own batch or op has raised or made a NaN."""
    observed = capture.observed
    made_here = finding.code in ("non-finite-loss", "forward-error") or (
        finding.code == "non-finite-gradient" and bool(finding.places)
    )
    if finding.code == "ranks-disagree":  # rank 0 may have ended before the other had come so far
        return True
    return observed is not None and (observed.loop.ddp == "failed" or (observed.trouble.alarm and made_here))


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
    def __init__(self, options: MonitorOptions, rank: int, history: HistoryKeeper | None, *, speaks: bool) -> None:
        self._options, self._rank, self._speaks = options, rank, speaks
        self._baseline = options.baseline
        self._identity = uuid.uuid4().hex  # from the system's entropy, and so from no generator of the user's
        self._resume: Resume | None = None  # until the first capture shows the model
        self._folder: Place | None = None  # None in a dry run
        self._publisher: Publisher | None = None
        self._published: WeakKeyDictionary[PendingCapture, _Published] = WeakKeyDictionary()
        self._offered: WeakSet[PendingCapture] = WeakSet()
        self._latest: _Published | None = None
        self._count = 0
        self._structures: dict[str, int] = {}  # the step at which each fingerprint was written
        self._current = ""  # the fingerprint that was captured last
        self._returns: deque[Return] = deque(maxlen=_MOST_RETURNS)
        self._warnings = WarningLog(speaks=speaks)
        self._failures: list[Exception] = []
        self._objections: list[str] = []
        self._history = history
        self._numbers: Numbers | None = None
        self._has_final_numbers = False
        self._first: _Published | None = None  # it has the numbers
        self._warned: dict[Entry, Capture] = {}  # each published capture, with nothing but its warnings
        self._awaited: tuple[Capture, str] | None = None  # the baseline and its name, until the runs have parted

    @property
    def latest(self) -> Capture | None:
        return self._latest.capture if self._latest else None

    def with_run(self, capture: Capture) -> Capture:
        """With what is known of the whole run by now."""
        run = Run(self._identity, tuple(self._warned.values()), self.history()())
        return run.completed(replace(capture, numbers=self._numbers))

    def take_numbers(self, numbers: Numbers, *, final: bool) -> None:
        """They are handed in again until they are `final`."""
        self._numbers, self._has_final_numbers = numbers, final
        if self._first and self._first.capture.numbers != self._stored_numbers(self._first):
            self._publish(self._first, self._first.capture)
        self.compare_whole_run()

    def _stored_numbers(self, published: _Published) -> Numbers | None:
        """Most runs add nothing after their first batch, and then need no second writing."""
        if self._numbers is None or published is not self._first:
            return None
        return self._numbers if self._has_final_numbers else replace(self._numbers, is_partial=False)

    def compare_whole_run(self) -> None:
        """The baseline's numbers may part from ours after the first batch."""
        if self._awaited and self._first:
            changes = diff(self._awaited[0], self.with_run(self._first.capture))
            if changes.parted:
                text, self._awaited = printable(f"compared with {self._awaited[1]}: {changes.parted}"), None
                self._say(text)
                self._objections += [text] if self._options.numbers else []

    def open(self, destination: Destination, first_step: int) -> None:
        if self._baseline == "previous":  # sought now, before any rank has written
            previous = previous_capture(destination.folder, first_step)
            self._baseline = str(previous) if previous else None
            if previous is None:
                self._say("there is no earlier run to compare with")
        self._folder = rank_folder(destination.folder, self._rank) if destination.writes else None
        if self._speaks and self._folder:
            self._publisher = Publisher(self._folder, destination.sinks, self._options, console.say)
            if first_step > 0:
                try:
                    self._resume = Resume(destination.folder, self._rank, first_step, destination.resumed_from)
                except Exception as error:  # each remote store has errors of its own; the fit is then a new run
                    let_through(error)
                    self._failures.append(error)

    def has_published(self, pending: PendingCapture) -> bool:
        return pending in self._published

    def has_told(self, finding: Finding) -> bool:
        return finding in self._warnings

    def offer(self, pending: PendingCapture) -> None:
        """After each judging. A structure is written once, unless it brings a new warning."""
        capture, is_first_offer = pending.capture, pending not in self._offered
        self._offered.add(pending)
        self._join_resumed_run(capture)
        if published := self._published.get(pending):
            self._update(published, pending)
        elif (is_first_offer and self._is_new_structure(capture)) or self._has_room_for_news(capture):
            self._latest = self._published[pending] = _Published(self._compare(capture), capture)
            self._first = self._first or self._latest
            self._count += 1
            self._publish(self._latest, capture)
        elif not all(map(self.has_told, capture.warnings)):
            problem = f"this run has had {MOST_CAPTURES} captures, so further modules with these faults go untold"
            self._failures.append(GraphError(problem))
        if self._publisher and pending.closed and pending in self._published:
            self._publisher.settle(self._published[pending].entry)

    def _has_room_for_news(self, capture: Capture) -> bool:
        is_known = self.has_told if self._count < MOST_CAPTURES else self._warnings.has_code
        return not all(map(is_known, capture.warnings))

    def _join_resumed_run(self, capture: Capture) -> None:
        resume, self._resume = self._resume, None
        if resume and self._publisher and (run := resume.run_of(capture)):
            self._identity = run.identity or self._identity
            if (version := resume.version_of(run)) is not None:
                self._publisher.go_on_with(version)

    def hand_over(self, old: PendingCapture, new: PendingCapture, *, redraw: bool) -> None:
        published = self._published[new] = self._published.pop(old)
        published.is_outdated = redraw

    def _is_new_structure(self, capture: Capture) -> bool:
        """It also notes a return to an old one."""
        observed, fingerprint = capture.observed, capture.fingerprint
        if (observed and observed.trouble.alarm) or fingerprint == self._current:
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

    def _update(self, published: _Published, pending: PendingCapture) -> None:
        """While it is open only its warnings are worth another writing, as its notes come and go."""
        old, new = published.capture, pending.capture
        published.is_outdated |= _learnt_later(old) != _learnt_later(new)
        if published.is_outdated or old.warnings != new.warnings or (pending.closed and old.findings != new.findings):
            self._warnings.withdraw(old, new)
            self._publish(published, new)

    def _publish(self, published: _Published, capture: Capture) -> None:
        capture = replace(capture, run=self._identity, numbers=self._stored_numbers(published))
        self._warned[published.entry] = Capture((), findings=capture.warnings, step=capture.step)
        if (
            self._folder
            and not self._publisher
            and any(_only_this_rank_knows(one, capture) for one in capture.warnings)
        ):
            self._publisher = Publisher(self._folder, (), self._options, console.say)
        if self._publisher:
            self._publisher.publish(published.entry, capture, redraw=published.is_outdated)
        published.capture, published.is_outdated = capture, False
        if self._publisher and not all(map(self.has_told, capture.warnings)):
            self.publish_history(to_sinks=False)
            self._publisher.wait_for_records()  # what the user has seen is on disk, should the run be killed
        self._objections += self._warnings.tell(capture)

    def history(self) -> Callable[[], History]:
        """As it is now. The writer's thread makes it of this snapshot."""
        make, returns = self._history.snapshot() if self._history else History, tuple(self._returns)
        return lambda: replace(make(), returns=returns)

    def publish_history(self, *, to_sinks: bool) -> None:
        if self._publisher and self._latest and (self._returns or (self._history and not self._history.is_empty)):
            self._publisher.publish_history(self.history(), to_sinks=to_sinks)

    def _compare(self, capture: Capture) -> Entry:
        before = self.latest
        against = f"step {before.step}" if before else self._baseline
        if not against or capture.is_partial or (before and before.fingerprint == capture.fingerprint):
            return Entry()
        try:
            other, against = (before, against) if before else self._read_baseline(against, capture.step)
            ours = replace(capture, run=self._identity, numbers=self._numbers)
            counts_numbers = self._options.numbers and before is None and self._rank == 0
            # The baseline's later warnings can't be gone yet.
            changes = diff(
                replace(other, run_warnings=()), ours, settings=self._options.settings, numbers=counts_numbers
            )
        except GraphError as error:
            self._failures.append(error)
            return Entry()
        if before is None and other.numbers and not changes.parted:
            self._awaited = other, against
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
        return read(file, path), str(file.parent) if note else path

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
