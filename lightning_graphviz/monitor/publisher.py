"""Puts captures into their folder and their loggers: the record and DOT first, then the pictures.

The files, the pictures and each logger have a thread each, so that a layout or a service holds up no record.
What passes between them is immutable, and all that changes as a capture is written belongs to the files' thread.
"""

import os
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from weakref import WeakKeyDictionary

from ..compare import Diff
from ..outputs.diff_report import diff_picture, to_markdown
from ..outputs.loggers import Artifact, Delivery, Sink
from ..outputs.report import report_markdown
from ..picture.complete import complete_dot
from ..picture.drawing import Picture
from ..picture.engine import Engine
from ..picture.options import PictureOptions
from ..storage import record, runs
from ..storage.files import Place
from ..storage.folders import unused_version
from ..storage.history import FILE_NAME as HISTORY_FILE
from ..storage.history import encode as encode_history
from ..values import paths
from ..values.errors import GraphError
from ..values.graph import Capture, Finding, Graph
from ..values.history import History
from .options import MonitorOptions
from .worker import Job, Worker

_LAYOUTS_PER_PICTURE = 4  # the picture and its overview, each with a second try
SECONDS_BEFORE_A_WARNING = 5.0  # that training waits for the warning to be on disk
# Each waiting job keeps a capture in memory. A record is never dropped, so past its limit training waits.
MOST_RECORDS = 32
MOST_PICTURES = 8  # the end of a run waits for each; one that is dropped can be drawn from its record
_MOST_FOR_A_SINK = 256
_MOST_FAILURES = 8  # a broken disk fails every job in the same way
_TOO_MANY_PICTURES = (
    "graphs change faster than they can be drawn, so some have no picture; "
    "`lightning-graphviz render` draws them from their records"
)


@dataclass(frozen=True, eq=False)
class Entry:
    """Stands for one capture, which is published again with the same entry when its findings change."""

    diff: Diff | None = None
    against: str = ""  # what the diff compares it with
    baseline: str = ""  # that run's name; empty if it is compared with an earlier step of this run


@dataclass
class _Written:
    """How far one capture is written."""

    again: int  # how many earlier captures have its step
    folder: Place | None = None
    files: set[str] = field(default_factory=set)
    warnings_drawn: tuple[Finding, ...] | None = None
    unsettled_report: tuple[int, str] | None = None  # its step and text


class Publisher:
    """The public methods only queue or wait. All others run on the workers' threads."""

    draws_pictures = True  # most of a short run's time, which a test that looks at none can save

    def __init__(
        self, folder: Place, sinks: Sequence[Sink], options: MonitorOptions, say: Callable[[str], None]
    ) -> None:
        self._folder, self._say = folder, say
        self._picture_options = options.picture
        self._engine = Engine(options.timeout)
        self._began = time.time_ns() // 1000
        self._unsettled: list[Entry] = []
        self.failures: deque[Exception] = deque(maxlen=_MOST_FAILURES)
        self._files = Worker(self.failures, folder.patience)
        self._pictures = Worker(self.failures, folder.patience + _LAYOUTS_PER_PICTURE * options.timeout)
        self._sinks = {sink: Worker(self.failures, sink.patience) for sink in sinks}
        # The files' thread alone changes these.
        self._written: WeakKeyDictionary[Entry, _Written] = WeakKeyDictionary()
        self._version: int | None = None  # the N of `step=S-vN`, which tells this run from others in the folder
        self._first_folder: Place | None = None
        self._first_capture: Capture | None = None  # its report shows the history too
        self._history = History()
        self._captures_of_step: Counter[int] = Counter()
        self._warnings: dict[tuple[int, int], tuple[Finding, ...]] = {}  # by each capture's step and `again`

    # On the training thread

    def go_on_with(self, version: int) -> None:
        """Before the first capture, where the run that this fit resumes has that suffix in our folder."""
        self._version = version

    def publish(self, entry: Entry, capture: Capture, *, redraw: bool = False) -> None:
        """`redraw` is for pictures whose warnings are the same and whose figures are not."""
        self._queue(lambda: self._write_record(entry, capture, redraw))
        if entry not in self._unsettled:
            self._unsettled.append(entry)

    def settle(self, entry: Entry) -> None:
        """Its findings wait for no more batches."""
        if entry in self._unsettled:
            self._unsettled.remove(entry)
            self._queue(lambda: self._send_settled_report(entry))

    def publish_history(self, history: Callable[[], History], *, to_sinks: bool) -> None:
        self._queue(lambda: self._write_history(history(), to_sinks))

    def wait_for_records(self) -> None:
        """Before a warning is shown. A slow disk is no failure, so training then goes on."""
        if not self._files.wait(at_most=SECONDS_BEFORE_A_WARNING):
            self._say(f"writing to {self._folder} is slow, so the next warning is not on disk yet")

    def flush(self) -> None:
        """Wait for all jobs, for as long as they keep succeeding. What is given up on goes on in the background."""
        for entry in self._unsettled.copy():
            self.settle(entry)
        for worker in (self._files, self._pictures, self._files):  # each hands jobs to the next
            if not worker.wait():
                raise GraphError(f"writing to {self._folder} made no progress for {worker.patience:g} s")
        self._to_sinks(self._finish)
        answered = [worker.wait() for worker in self._sinks.values()]
        if not all(answered):
            raise GraphError(f"a logger does not answer, so it may lack the graph. The files are in {self._folder}")

    # From one thread to another

    def _queue(self, job: Job) -> None:
        if not self._files.wait(backlog=MOST_RECORDS - 1):
            raise GraphError("captures come faster than they can be written")
        self._files.add(job)

    def _to_sinks(self, send: Callable[[Sink], None]) -> None:
        for sink, worker in self._sinks.items():
            if worker.backlog < _MOST_FOR_A_SINK:
                worker.add(partial(send, sink))
            else:
                self.failures.append(GraphError("a logger does not keep up, so it lacks some graphs"))

    def _finish(self, sink: Sink) -> None:
        if remark := sink.finish():
            self._say(remark)

    # On the files' thread

    def _write_record(self, entry: Entry, capture: Capture, redraw: bool) -> None:
        if entry not in self._written:
            self._written[entry] = _Written(again=self._captures_of_step[capture.step])
            self._captures_of_step[capture.step] += 1
        written = self._written[entry]
        if self._first_folder in (None, written.folder):
            self._first_capture = capture
        self._warnings[capture.step, written.again] = capture.warnings
        artifacts = [Artifact("capture", "json", record.encode(capture, record.Fit(capture.run, self._began)))]
        if not written.files:  # these stay as they are when the findings change
            with self._noting_failure():
                artifacts += [Artifact(graph.name, "dot", complete_dot(graph).encode()) for graph in capture.graphs]
            if entry.diff is not None:
                with self._noting_failure():
                    against = _stored_name(entry.baseline) if entry.baseline else entry.against
                    artifacts.append(Artifact("diff", "md", to_markdown(entry.diff, against).encode()))
        with self._noting_failure():
            report = report_markdown(capture)
            artifacts.append(Artifact("report", "md", report.encode()))
            written.unsettled_report = capture.step, report
        try:
            self._deliver(entry, capture, artifacts)
            if capture is self._first_capture and self._history.spans:
                self._write_first_report()
        finally:  # the loggers still get the pictures
            if self.draws_pictures and (redraw or written.warnings_drawn != capture.warnings):
                written.warnings_drawn = capture.warnings
                self._queue_pictures(entry, capture, written)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """A failure of one artifact spares the others."""
        try:
            yield
        except Exception as error:
            self.failures.append(error)

    def _deliver(self, entry: Entry, capture: Capture, artifacts: Sequence[Artifact]) -> None:
        """To the folder and then, even if that fails, to the loggers."""
        written = self._written[entry]
        warnings = {(finding.code, finding.subjects) for some in self._warnings.values() for finding in some}
        delivery = Delivery(capture, artifacts, written.again, "", len(warnings))
        try:
            folder = self._claim_folder(written, capture.step)
            for name, data in delivery.files.items():
                (folder / name).write(data)
                self._files.progress()
            if not written.files:
                self._say(f"the graph of step {capture.step} is in {folder}")
            written.files.update(delivery.files)
            delivery = delivery._replace(folder=folder.name)
        finally:
            self._to_sinks(lambda sink: sink.send(delivery))

    def _claim_folder(self, written: _Written, step: int) -> Place:
        if self._version is None:
            self._version = unused_version(self._folder)
        if written.folder is None:
            written.folder, self._version = runs.claim(self._folder, step, self._version, written.again)
            self._first_folder = self._first_folder or written.folder
        return written.folder

    def _send_settled_report(self, entry: Entry) -> None:
        written = self._written[entry]
        report, written.unsettled_report = written.unsettled_report, None
        if report:
            self._to_sinks(lambda sink: sink.send_settled_report(*report))

    def _write_history(self, history: History, to_sinks: bool) -> None:
        self._history = history
        try:
            if self._first_folder and self._first_capture:
                fit = record.Fit(self._first_capture.run, self._began)
                (self._first_folder / HISTORY_FILE).write(encode_history(history, fit))
                self._write_first_report()
        finally:
            if to_sinks:
                self._to_sinks(lambda sink: sink.send_history(history))
                self._to_sinks(lambda sink: sink.rest())

    def _write_first_report(self) -> None:
        if self._first_folder and self._first_capture:
            (self._first_folder / "report.md").write(report_markdown(self._first_capture, self._history).encode())

    def _queue_pictures(self, entry: Entry, capture: Capture, written: _Written) -> None:
        diff = None
        if entry.diff is not None and (entry.diff or entry.diff.parted) and "diff.png" not in written.files:
            # Where runs share a folder, this one's name is known only once it has claimed its own.
            run = runs.run_name(written.folder or self._folder)
            diff = entry.diff
            before = diff.before._replace(name=_stored_name(entry.baseline or run))
            diff = replace(diff, before=before, after=diff.after._replace(name=_stored_name(run)))
        self._pictures.add(lambda: self._draw_all(entry, capture, diff), key=entry)
        if self._pictures.backlog > MOST_PICTURES:
            self._pictures.drop(slice(1, 2))  # the first and the latest matter most
            self.failures.append(GraphError(_TOO_MANY_PICTURES))

    # On the pictures' thread

    def _draw_all(self, entry: Entry, capture: Capture, diff: Diff | None) -> None:
        try:
            for graph in capture.graphs:
                options = _options_for(graph, capture, self._picture_options)
                self._draw(entry, capture, graph.name, Picture(graph, options, self._engine, findings=capture.findings))
            if diff is not None:
                self._draw(entry, capture, "diff", diff_picture(diff, self._engine))
        except GraphError:
            self._pictures.drop(slice(None))  # they would wait for the same engine
            raise

    def _draw(self, entry: Entry, capture: Capture, name: str, picture: Picture) -> None:
        drawn = picture.full(["svg", "png"])
        artifacts = [Artifact(name, "svg", drawn["svg"]), Artifact(name, "png", drawn["png"])]
        try:
            if any(sink.shows_overviews for sink in self._sinks):
                artifacts.append(Artifact(name, "overview", picture.overview()))
        finally:  # the picture does not depend on its overview
            self._queue(lambda: self._deliver(entry, capture, artifacts))
        self._pictures.progress()


def _stored_name(run: str) -> str:
    """Of an absolute path or a URL only the last step, as the rest may tell a user's name, a host or a token."""
    if not os.path.isabs(run) and "://" not in run:
        return run
    last_step = os.path.basename(run.partition("?")[0].rstrip("/"))
    return f"…/{last_step.rpartition('@')[2]}"


def _options_for(graph: Graph, capture: Capture, options: PictureOptions) -> PictureOptions:
    """A loss that does not pass through the chosen module is drawn whole, provided that another does."""
    module = options.module
    if not module or _passes_through(graph, module):
        return options
    if any(_passes_through(other, module) for other in capture.graphs):
        return replace(options, module=None)
    return options


def _passes_through(graph: Graph, module: str) -> bool:
    return any(paths.within(call.path, module) for call in graph.calls)
