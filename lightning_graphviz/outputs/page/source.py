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
from ...storage.load import load
from ...storage.reader import is_dot_file, read_file
from ...storage.runs import SavedRun, find_runs
from ...values.graph import Capture
from ...values.history import History


class CaptureHeader(msgspec.Struct, frozen=True):
    """The few facts that a list of runs needs, so that it need not read the record."""

    fingerprint: str
    step: int
    losses: tuple[str, ...]
    warnings: int
    whole: bool = True  # False if it may lack a part of its batch, so that its graph says nothing of a change
    run: str = ""  # its run's identity


def header_of(capture: Capture) -> CaptureHeader:
    losses = tuple(graph.name for graph in capture.graphs)
    is_partial = capture.is_partial
    return CaptureHeader(capture.fingerprint, capture.step, losses, len(capture.warnings), not is_partial, capture.run)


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


class FileSource:
    """The runs below a folder, and the DOT files in it; or one file."""

    def __init__(self, path: str) -> None:
        self._path, self._root = path, Place(path)

    def captures(self, environ: dict[str, Any], run: str | None = None) -> list[Stored]:
        root = self._root
        if not root.is_folder():
            return [_stored(root.name, root, partial(load, self._path))] if root.is_file() else []
        named = [(saved.name(root), saved) for saved in find_runs(root)]
        found = [stored for name, saved in named if run in (None, name) for stored in _captures_of(name, saved)]
        if not any(one.file.parent.path == root.path for _, saved in named for one in saved.captures):
            files = [file for file in root.children() if run in (None, file.name) and is_dot_file(file)]
            found += [_stored(file.name, file, partial(read_file, file)) for file in files]
        return found
