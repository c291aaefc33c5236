"""Puts captures into their folder and their loggers: the record and DOT first, then the pictures."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ..compare import Diff
from ..outputs import diff_report
from ..outputs.loggers import OVERVIEW, Files, Sink, TensorBoardSink
from ..outputs.report import report_markdown
from ..picture import Picture
from ..picture.complete import complete_dot
from ..picture.engine import Engine
from ..storage import record, runs
from ..storage.files import Place
from ..values import paths
from ..values.errors import GraphError
from ..values.graph import Capture, Graph
from .options import Settings
from .worker import Worker


@dataclass(eq=False)
class Entry:
    """One capture's place. It is published again when its findings change."""

    diff: Diff | None = None
    against: str = ""
    folder: Place | None = None
    sent: bool = False
    drawn: object = field(default=None, repr=False)  # the warnings that its pictures show


class Publisher:
    def __init__(self, folder: Place, sinks: list[Sink], settings: Settings, say: Callable[[str], None]) -> None:
        self._folder, self._sinks, self._options, self._say = folder, sinks, settings.picture, say
        self._engine = Engine(settings.timeout)
        self._version = 0
        self.worker = Worker(patience=60 + 4 * settings.timeout)

    def publish(self, entry: Entry, capture: Capture) -> None:
        self.worker.add_record(lambda: self._write_record(entry, capture))

    @contextmanager
    def _apart(self) -> Iterator[None]:
        """A failure of one destination spares the others."""
        try:
            yield
        except Exception as error:
            self.worker.failures.append(error)

    def _send(self, entry: Entry, capture: Capture, files: Files) -> None:
        folder = ""
        with self._apart():
            if entry.folder is None:
                entry.folder, self._version = runs.claim(self._folder, capture.step, self._version)
            for name, data in files.items():
                if not name.endswith(OVERVIEW):
                    (entry.folder / name).write(data)
            folder = str(entry.folder)
            if not entry.sent:
                self._say(f"the graph of step {capture.step} is in {folder}")
        entry.sent = True
        for sink in self._sinks:
            with self._apart():
                sink.send(capture, files, folder)

    def _write_record(self, entry: Entry, capture: Capture) -> None:
        files = {record.FILE_NAME: record.encode(capture)}
        if not entry.sent:
            files.update((f"{graph.name}.dot", complete_dot(graph).encode()) for graph in capture.graphs)
            if entry.diff is not None:
                files["diff.md"] = diff_report.to_markdown(entry.diff, entry.against).encode()
        files["report.md"] = report_markdown(capture).encode()
        self._send(entry, capture, files)
        if entry.drawn != capture.warnings:
            entry.drawn = capture.warnings
            self.worker.add_picture(entry, lambda: self._write_pictures(entry, capture))

    def _pictures(self, entry: Entry, capture: Capture) -> Iterator[tuple[str, Picture]]:
        wanted = [graph for graph in capture.graphs if self._shows_module(graph)]
        for graph in capture.graphs:  # a loss that does not pass through the module is drawn whole
            options = replace(self._options, module=None) if wanted and graph not in wanted else self._options
            yield graph.name, Picture(graph, options, self._engine, findings=capture.findings)
        if entry.diff:
            yield "diff", diff_report.picture(entry.diff, self._engine)
            entry.diff = None

    def _shows_module(self, graph: Graph) -> bool:
        module = self._options.module
        return not module or any(paths.within(call.path, module) for call in graph.calls)

    def _write_pictures(self, entry: Entry, capture: Capture) -> None:
        try:
            for name, picture in self._pictures(entry, capture):
                drawn = picture.full(["svg", "png"])
                files = {f"{name}.{suffix}": drawn[suffix] for suffix in ("svg", "png")}
                if any(isinstance(sink, TensorBoardSink) for sink in self._sinks):
                    files[name + OVERVIEW] = picture.overview()
                self._send(entry, capture, files)
                self.worker.progress()
        except GraphError:
            self.worker.drop_pictures()  # they would wait for the same engine
            raise
