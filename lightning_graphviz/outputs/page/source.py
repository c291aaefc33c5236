"""Where the page's captures come from. A request names one by its run and id, never by a path."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from ...storage.files import Place
from ...storage.load import load, read_file
from ...storage.runs import find_runs
from ...values.graph import Capture
from ..header import Header, header_of


@dataclass(frozen=True)
class Stored:
    """Equal, and so found in caches, until the capture is written again."""

    run: str
    id: str
    stamp: Hashable
    header: Callable[[], Header] = field(compare=False)
    capture: Callable[[], Capture] = field(compare=False)


class Source(Protocol):
    def captures(self, environ: dict[str, Any], run: str | None = None) -> list[Stored]:
        """Those of one run, or of all."""


def _stored(run: str, place: Place, read: Callable[[], Capture]) -> Stored:
    return Stored(run, place.parent.name, place.fs.ukey(place.path), lambda: header_of(read()), read)


class FileSource:
    """The runs below a folder, and the DOT files in it; or one file."""

    def __init__(self, path: str) -> None:
        self._path, self._root = path, Place(path)

    def captures(self, environ: dict[str, Any], run: str | None = None) -> list[Stored]:
        root = self._root
        if not root.is_folder():
            return [_stored(root.name, root, partial(load, self._path))]
        places = [(found.name(root), place) for found in find_runs(root) for place in found.captures]
        if not any(place.parent.path == root.path for _, place in places):
            files = (root / path.rpartition("/")[2] for path in sorted(root.fs.ls(root.path, detail=False)))
            places += [(file.name, file) for file in files if file.name.endswith((".dot", ".gv")) and file.is_file()]
        return [_stored(name, place, partial(read_file, place)) for name, place in places if run in (None, name)]
