"""Where the page's captures come from. A request names one by its run and id, never by a path."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import msgspec

from ...findings import judge_saved
from ...storage import history
from ...storage.files import Place
from ...storage.folders import is_step_folder
from ...storage.load import load
from ...storage.reader import is_dot_file, read_file
from ...storage.runs import SavedRun, find_runs
from ...values.fingerprint import digest
from ...values.graph import Capture, Finding
from ...values.history import History
from ...values.regions import splice


class WarningHeader(msgspec.Struct, frozen=True):
    key: str  # equal for the same fault in another capture
    code: str
    message: str


class CaptureHeader(msgspec.Struct, frozen=True):
    """The few facts that a list of runs needs, so that it need not read the record."""

    fingerprint: str
    step: int
    losses: tuple[str, ...]
    warnings: int
    whole: bool = True  # False if it may lack a part of its batch, so that its graph says nothing of a change
    run: str = ""  # its run's identity
    warned: tuple[WarningHeader, ...] = ()  # older event files have only their count
    regions: str = ""  # a hash of the ops in compiled and checkpointed code, which the fingerprint does not cover


def _warning_header(finding: Finding) -> WarningHeader:
    key = digest([ascii((finding.code, finding.subjects)).encode()]).hex()
    return WarningHeader(key, finding.code, finding.message)


def header_of(capture: Capture) -> CaptureHeader:
    losses = tuple(graph.name for graph in capture.graphs)
    warned, is_whole = tuple(map(_warning_header, capture.warnings)), not capture.is_partial
    opened = sorted(splice(graph).graph.fingerprint.encode() for graph in capture.graphs if graph.regions)
    regions = digest(opened).hex() if opened else ""
    return CaptureHeader(capture.fingerprint, capture.step, losses, len(warned), is_whole, capture.run, warned, regions)


@dataclass(frozen=True)
class Stored:
    """Equal, and so found in caches, until the capture is written again."""

    run: str
    id: str
    stamp: Hashable
    header: Callable[[], CaptureHeader] = field(compare=False)
    capture: Callable[[], Capture] = field(compare=False)
    history: Callable[[], History] = field(default=History, compare=False)  # that of its fit
    fit: int = 1  # which of the run's fits it is from


class Source(Protocol):
    def captures(self, environ: dict[str, Any], run: str | None = None) -> list[Stored]:
        """Those of one run, or of all. Two of one step come in the order in which they were taken."""


def _stored(run: str, place: Place, read: Callable[[], Capture]) -> Stored:
    return Stored(run, place.parent.name, place.fs.ukey(place.path), lambda: header_of(judge_saved(read())), read)


def _captures_of(name: str, saved: SavedRun) -> Iterator[Stored]:
    for fit, captures in enumerate(saved.fits(), 1):
        read_history = partial(history.read_history, captures[0].history_file)
        for file, position, _ in captures:
            key = file.parent.name
            if position.folder.path != saved.start.folder.path:  # another folder may have the same names
                key += f"/fit={fit}"
            with suppress(FileNotFoundError):  # deleted since it was found
                yield replace(_stored(name, file, partial(read_file, file)), id=key, history=read_history, fit=fit)


def _dot_files(root: Place, run: str | None, ours: set[str]) -> Iterator[tuple[str, Place]]:
    """Each with its path from the root, which names it as a run. The folders in `ours` hold captures and their DOT."""
    pending = [("", root)]
    while pending:
        prefix, folder = pending.pop()
        if folder.path in ours or (prefix and is_step_folder(folder)):
            continue
        for child in folder.children():
            name = prefix + child.name
            is_on_the_way = not child.name.startswith(".") and (run is None or run.startswith(f"{name}/"))
            if run in (None, name) and is_dot_file(child):
                yield name, child
            elif is_on_the_way and child.is_folder() and not child.is_link():
                pending.append((f"{name}/", child))


class FileSource:
    """The runs and the DOT files below a folder; or one file."""

    def __init__(self, path: str) -> None:
        self._path, self._root = path, Place(path)

    def captures(self, environ: dict[str, Any], run: str | None = None) -> list[Stored]:
        root = self._root
        if not root.is_folder():
            return [_stored(root.name, root, partial(load, self._path))] if root.is_file() else []
        named = [(saved.name(root), saved) for saved in find_runs(root)]
        found = [stored for name, saved in named if run in (None, name) for stored in _captures_of(name, saved)]
        ours = {one.file.parent.path for _, saved in named for one in saved.captures}
        return found + [_stored(name, file, partial(read_file, file)) for name, file in _dot_files(root, run, ours)]
