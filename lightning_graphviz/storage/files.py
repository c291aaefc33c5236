"""Files, local or remote, through fsspec. Every write is atomic."""

import os
import posixpath
import secrets
from contextlib import suppress
from typing import Any

_CACHES = ("filecache::", "simplecache::", "blockcache::", "cached::")


def _resolve(url: str) -> tuple[Any, str]:
    """A URL's file system, or None for the local one, and the path on it."""
    from fsspec.core import url_to_fs
    from fsspec.implementations.cached import CachingFileSystem
    from fsspec.implementations.local import LocalFileSystem

    fs, path = url_to_fs(url)
    # A cache would serve a record that has since been rewritten.
    while isinstance(fs, CachingFileSystem):
        fs = fs.fs
    return None if isinstance(fs, LocalFileSystem) else fs, path


class Place:
    """A path on some file system. Reading a local one spares the command line fsspec's slow import."""

    def __init__(self, path: str, remote: Any = None) -> None:
        if remote is None and ("://" in path or path.startswith(_CACHES)):
            remote, path = _resolve(path)
        self._remote = remote
        self.is_local = remote is None
        self.path = os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/") if self.is_local else path

    @property
    def fs(self) -> Any:
        import fsspec

        return self._remote or fsspec.filesystem("file")

    @property
    def patience(self) -> float:
        """The seconds that a write may take. A remote store that takes longer is down."""
        return 60 if self.is_local else 10

    def __truediv__(self, name: str) -> "Place":
        return Place(posixpath.join(self.path, name), self._remote)

    def __str__(self) -> str:
        if not self.is_local:
            return str(self.fs.unstrip_protocol(self.path))
        return os.path.normpath(self.path).removeprefix(os.getcwd() + os.sep)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Place":
        return Place(posixpath.dirname(self.path), self._remote)

    def is_file(self) -> bool:
        return os.path.isfile(self.path) if self.is_local else bool(self.fs.isfile(self.path))

    def is_folder(self) -> bool:
        return os.path.isdir(self.path) if self.is_local else bool(self.fs.isdir(self.path))

    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    def real_path(self) -> str:
        """The same for all links to it."""
        return os.path.realpath(self.path) if self.is_local else self.path

    def modified(self) -> float:
        """In seconds since 1970."""
        return os.path.getmtime(self.path) if self.is_local else float(self.fs.modified(self.path).timestamp())

    def size(self) -> int:
        return os.path.getsize(self.path) if self.is_local else int(self.fs.size(self.path))

    def read(self) -> bytes:
        with open(self.path, "rb") if self.is_local else self.fs.open(self.path, "rb") as file:
            return bytes(file.read())

    def read_start(self, size: int) -> bytes:
        if not self.is_local:
            return bytes(self.fs.cat_file(self.path, start=0, end=size))
        with open(self.path, "rb") as file:
            return file.read(size)

    def folders(self) -> list["Place"]:
        """The folders in this one, links followed; none where it can't be listed."""
        try:
            if self.is_local:
                with os.scandir(self.path) as entries:
                    names = [entry.name for entry in entries if entry.is_dir()]
            else:
                self.fs.invalidate_cache(self.path)
                listed = [e["name"].rstrip("/") for e in self.fs.ls(self.path, detail=True) if e["type"] == "directory"]
                names = [posixpath.basename(name) for name in listed if name != self.path]
        except OSError:
            return []
        return [self / name for name in sorted(names)]

    def write(self, data: bytes) -> None:
        if not self.is_local and self.fs.async_impl:  # an object store shows an object whole or not at all
            self.fs.pipe_file(self.path, data)
            return
        self.fs.makedirs(self.parent.path, exist_ok=True)
        draft = self.parent / f".{secrets.token_hex(6)}.tmp"
        try:
            self.fs.pipe_file(draft.path, data)
            (os.replace if self.is_local else self.fs.mv)(draft.path, self.path)
        except BaseException:
            with suppress(OSError):
                self.fs.rm_file(draft.path)
            raise

    def claim(self) -> bool:
        """Make this folder ours, unless it is another's. Of two that race for it, at most one wins."""
        try:
            if self.is_local:
                os.makedirs(self.parent.path, exist_ok=True)
            elif self.fs.exists(self.path):
                return False
            else:
                self.fs.makedirs(self.path, exist_ok=True)
        except FileExistsError as error:
            raise NotADirectoryError(f"{error.filename} is a file, not a folder") from None
        if not self.is_local:
            return self._claim_remote()
        try:
            os.mkdir(self.path)
        except FileExistsError:
            return False
        return True

    def _claim_remote(self) -> bool:
        """Not every store can create a file exclusively. Each racer leaves a mark, and gives up if it sees another."""
        mark = self / f".claim-{secrets.token_hex(6)}"
        self.fs.pipe_file(mark.path, b"")
        self.fs.invalidate_cache(self.path)
        names = {posixpath.basename(path.rstrip("/")) for path in self.fs.ls(self.path, detail=False)}
        return names - {self.name} == {mark.name}
