"""Puts captures into their folder and their loggers: the record and DOT first, then the pictures.

The files, the pictures and each logger have a queue each, so that a layout or a service holds up no record.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from ..compare import Diff
from ..outputs import diff_picture, diff_report
from ..outputs.artifacts import Artifact, Dot, Image, Markdown, Overview, Record, files_among
from ..outputs.formats import Format
from ..outputs.loggers import Sink
from ..outputs.report import report_markdown
from ..picture import Picture
from ..picture.complete import complete_dot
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

_IMAGE_FORMATS = (Format.SVG, Format.PNG)
_LAYOUTS_PER_PICTURE = 4  # the picture and its overview, each with a second try
_SECONDS_BEFORE_A_WARNING = 5  # that training waits for the warning to be on disk
# Each waiting job keeps a capture in memory. A record is never dropped, so past its limit training waits.
MOST_RECORDS = 32
MOST_PICTURES = 8  # the end of a run waits for each; one that is dropped can be drawn from its record
_MOST_FOR_A_SINK = 256
_MOST_FAILURES = 8  # a broken disk fails every job in the same way
_TOO_MANY_PICTURES = (
    "graphs change faster than they can be drawn, so some have no picture; "
    "`lightning-graphviz render` draws them from their records"
)


@dataclass(eq=False)
class Entry:
    """How far one capture is published. It is published again, with the same entry, when its findings change."""

    diff: Diff | None = None
    against: str = ""  # what the diff compares it with
    baseline: str = ""  # that run's name; empty if it is compared with an earlier step of this run
    folder: Place | None = None
    report: tuple[int, str] | None = field(default=None, repr=False)  # its step and text, until it is settled
    written: bool = False  # its folder has all that is written only once
    warnings_drawn: tuple[Finding, ...] | None = field(default=None, repr=False)


class Publisher:
    """The public methods only queue or wait. All others run on the workers' threads."""

    def __init__(
        self, folder: Place, sinks: Sequence[Sink], options: MonitorOptions, say: Callable[[str], None]
    ) -> None:
        self._folder, self._say = folder, say
        self._picture_options = options.picture
        self._engine = Engine(options.timeout)
        self._began = time.time_ns() // 1000
        self._version: int | None = None  # the N of `step=S-vN`, which tells this run from others in the folder
        self._captures_of_step: Counter[int] = Counter()
        self._first_folder: Place | None = None
        self._unsettled: list[Entry] = []
        self.failures: deque[Exception] = deque(maxlen=_MOST_FAILURES)
        self._files = Worker(self.failures, folder.patience)
        self._pictures = Worker(self.failures, folder.patience + _LAYOUTS_PER_PICTURE * options.timeout)
        self._sinks = {sink: Worker(self.failures, sink.patience) for sink in sinks}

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
            self._queue(lambda: self._write_settled_report(entry))

    def publish_history(self, history: Callable[[], History], *, to_sinks: bool) -> None:
        self._queue(lambda: self._write_history(history(), to_sinks))

    def wait_for_records(self) -> None:
        self._files.wait(at_most=_SECONDS_BEFORE_A_WARNING)

    def flush(self) -> None:
        """Wait for all jobs, for as long as they keep succeeding. What is given up on goes on in the background."""
        for entry in self._unsettled.copy():
            self.settle(entry)
        for worker in (self._files, self._pictures, self._files):  # each hands jobs to the next
            if not worker.wait():
                raise GraphError(f"writing to {self._folder} made no progress for {worker.patience:g} s")
        self._to_sinks(lambda sink: sink.finish())
        answered = [worker.wait() for worker in self._sinks.values()]
        if not all(answered):
            raise GraphError(f"a logger does not answer, so it may lack the graph. The files are in {self._folder}")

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

    def _write_settled_report(self, entry: Entry) -> None:
        report, entry.report = entry.report, None
        if report:
            self._to_sinks(lambda sink: sink.send_settled_report(*report))

    def _write_history(self, history: History, to_sinks: bool) -> None:
        data = encode_history(history)
        try:
            if self._first_folder:
                (self._first_folder / HISTORY_FILE).write(data)
        finally:
            if to_sinks:
                self._to_sinks(lambda sink: sink.send_history(data))

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """A failure of one artifact spares the others."""
        try:
            yield
        except Exception as error:
            self.failures.append(error)

    def _write_record(self, entry: Entry, capture: Capture, redraw: bool) -> None:
        artifacts: list[Artifact] = [Record(record.encode(capture, record.Fit(capture.run, self._began)))]
        if not entry.written:  # these stay as they are when the findings change
            with self._noting_failure():
                artifacts += [Dot(graph, complete_dot(graph).encode()) for graph in capture.graphs]
            if entry.diff is not None:
                with self._noting_failure():
                    artifacts.append(Markdown("diff", diff_report.to_markdown(entry.diff, entry.against).encode()))
        with self._noting_failure():
            report = report_markdown(capture)
            artifacts.append(Markdown("report", report.encode()))
            entry.report = capture.step, report
        try:
            self._send(entry, capture, artifacts)
        finally:  # the loggers still get the pictures
            if redraw or entry.warnings_drawn != capture.warnings:
                entry.warnings_drawn = capture.warnings
                self._queue_pictures(entry, capture)

    def _queue_pictures(self, entry: Entry, capture: Capture) -> None:
        self._pictures.add(lambda: self._write_pictures(entry, capture), key=entry)
        if self._pictures.backlog > MOST_PICTURES:
            self._pictures.drop(slice(1, 2))  # the first and the latest matter most
            self.failures.append(GraphError(_TOO_MANY_PICTURES))

    def _write_pictures(self, entry: Entry, capture: Capture) -> None:
        try:
            for graph, options in zip(capture.graphs, self._options_for(capture.graphs)):
                picture = Picture(graph, options, self._engine, findings=capture.findings)
                self._write_picture(entry, capture, graph.name, picture)
            if entry.diff:
                changes = _with_names(entry.diff, entry.baseline, runs.run_name(entry.folder or self._folder))
                self._write_picture(entry, capture, "diff", diff_picture.picture(changes, self._engine))
                entry.diff = None  # it is drawn once, and holds both runs' graphs
        except GraphError:
            self._pictures.drop(slice(None))  # they would wait for the same engine
            raise

    def _options_for(self, graphs: Sequence[Graph]) -> list[PictureOptions]:
        """A loss that does not pass through the chosen module is drawn whole, provided that another does."""
        options = self._picture_options
        has_module = [not options.module or _passes_through(graph, options.module) for graph in graphs]
        whole = replace(options, module=None) if any(has_module) else options
        return [options if found else whole for found in has_module]

    def _write_picture(self, entry: Entry, capture: Capture, name: str, picture: Picture) -> None:
        drawn = picture.full([kind.value for kind in _IMAGE_FORMATS])
        artifacts: list[Artifact] = [Image(name, kind, drawn[kind.value]) for kind in _IMAGE_FORMATS]
        try:
            if any(sink.shows_overviews for sink in self._sinks):
                artifacts.append(Overview(name, picture.overview()))
        finally:  # the picture does not depend on its overview
            self._queue(lambda: self._send(entry, capture, artifacts))
        self._pictures.progress()

    def _send(self, entry: Entry, capture: Capture, artifacts: Sequence[Artifact]) -> None:
        folder = ""
        try:
            folder = str(self._write_files(entry, capture.step, artifacts))
            if not entry.written:
                self._say(f"the graph of step {capture.step} is in {folder}")
            entry.written = True
        finally:
            self._to_sinks(lambda sink: sink.send(capture, artifacts, folder))

    def _write_files(self, entry: Entry, step: int, artifacts: Sequence[Artifact]) -> Place:
        if self._version is None:
            self._version = unused_version(self._folder)
        if entry.folder is None:
            entry.folder, self._version = runs.claim(self._folder, step, self._version, self._captures_of_step[step])
            self._captures_of_step[step] += 1
            self._first_folder = self._first_folder or entry.folder
        for file in files_among(artifacts):
            (entry.folder / file.file_name).write(file.data)
            self._files.progress()
        return entry.folder


def _with_names(diff: Diff, baseline: str, run: str) -> Diff:
    """Where runs share a folder, this one's name is known only once it has claimed its own."""
    return replace(diff, before=diff.before._replace(name=baseline or run), after=diff.after._replace(name=run))


def _passes_through(graph: Graph, module: str) -> bool:
    return any(paths.within(call.path, module) for call in graph.calls)
