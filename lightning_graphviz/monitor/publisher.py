"""Puts captures into their folder and their loggers: the record and DOT first, then the pictures."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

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
from .worker import Worker

_IMAGE_FORMATS = (Format.SVG, Format.PNG)
_LAYOUTS_PER_PICTURE = 4  # the picture and its overview, each with a second try
_SECONDS_TO_WRITE = 60  # for a slow disk or upload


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
    """The public methods only queue. All others run on the worker's thread."""

    def __init__(
        self, folder: Place, sinks: Sequence[Sink], options: MonitorOptions, say: Callable[[str], None]
    ) -> None:
        self._folder, self._sinks, self._say = folder, sinks, say
        self._picture_options = options.picture
        self._engine = Engine(options.timeout)
        self._began = time.time_ns() // 1000
        self._version: int | None = None  # the N of `step=S-vN`, which tells this run from others in the folder
        self._captures_of_step: Counter[int] = Counter()
        self._first_folder: Place | None = None
        self._unsettled: list[Entry] = []
        self.worker = Worker(patience=_SECONDS_TO_WRITE + _LAYOUTS_PER_PICTURE * options.timeout)

    def go_on_with(self, version: int) -> None:
        """Before the first capture, where the run that this fit resumes has that suffix in our folder."""
        self._version = version

    def publish(self, entry: Entry, capture: Capture, *, redraw: bool = False) -> None:
        """`redraw` is for pictures whose warnings are the same and whose figures are not."""
        self.worker.add_record(lambda: self._write_record(entry, capture, redraw))
        if entry not in self._unsettled:
            self._unsettled.append(entry)

    def settle(self, entry: Entry) -> None:
        """Its findings wait for no more batches."""
        if entry in self._unsettled:
            self._unsettled.remove(entry)
            self.worker.add_record(lambda: self._write_settled_report(entry))

    def settle_all(self) -> None:
        for entry in self._unsettled.copy():
            self.settle(entry)

    def publish_history(self, history: Callable[[], History], *, to_sinks: bool) -> None:
        self.worker.add_record(lambda: self._write_history(history(), to_sinks))

    def _write_settled_report(self, entry: Entry) -> None:
        report, entry.report = entry.report, None
        if report:
            for sink in self._sinks:
                with self._noting_failure():
                    sink.send_settled_report(*report)

    def _write_history(self, history: History, to_sinks: bool) -> None:
        data = encode_history(history)
        with self._noting_failure():
            if self._first_folder:
                (self._first_folder / HISTORY_FILE).write(data)
        for sink in self._sinks if to_sinks else ():
            with self._noting_failure():
                sink.send_history(data)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        """A failure of one artifact or one destination spares the others."""
        try:
            yield
        except Exception as error:
            self.worker.failures.append(error)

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
        self._send(entry, capture, artifacts)
        if redraw or entry.warnings_drawn != capture.warnings:
            entry.warnings_drawn = capture.warnings
            self.worker.add_picture(entry, lambda: self._write_pictures(entry, capture))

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
            self.worker.drop_pictures()  # they would wait for the same engine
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
            self._send(entry, capture, artifacts)
        self.worker.progress()

    def _send(self, entry: Entry, capture: Capture, artifacts: Sequence[Artifact]) -> None:
        folder = ""
        with self._noting_failure():
            folder = str(self._write_files(entry, capture.step, artifacts))
            if not entry.written:
                self._say(f"the graph of step {capture.step} is in {folder}")
            entry.written = True
        for sink in self._sinks:
            with self._noting_failure():
                sink.send(capture, artifacts, folder)

    def _write_files(self, entry: Entry, step: int, artifacts: Sequence[Artifact]) -> Place:
        if self._version is None:
            self._version = unused_version(self._folder)
        if entry.folder is None:
            entry.folder, self._version = runs.claim(self._folder, step, self._version, self._captures_of_step[step])
            self._captures_of_step[step] += 1
            self._first_folder = self._first_folder or entry.folder
        for file in files_among(artifacts):
            (entry.folder / file.file_name).write(file.data)
        return entry.folder


def _with_names(diff: Diff, baseline: str, run: str) -> Diff:
    """Where runs share a folder, this one's name is known only once it has claimed its own."""
    return replace(diff, before=diff.before._replace(name=baseline or run), after=diff.after._replace(name=run))


def _passes_through(graph: Graph, module: str) -> bool:
    return any(paths.within(call.path, module) for call in graph.calls)
