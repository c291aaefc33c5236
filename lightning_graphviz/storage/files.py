"""Files, local or remote, through fsspec. Every write is atomic."""

import os
import posixpath
import secrets
from contextlib import suppress
from typing import Any

from fsspec.core import url_to_fs
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.local import LocalFileSystem

_CACHES = ("filecache::", "simplecache::", "blockcache::", "cached::")
# On a shared instance, our writes would join the transaction in which Lightning saves a checkpoint.
_UNSHARED = {"skip_instance_cache": True}


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/")


class Place:
    """A path on some file system."""

    def __init__(self, path: str, fs: Any = None) -> None:
        if fs is None:
            is_url = "://" in path or path.startswith(_CACHES)  # a local name may well have `::`
            fs, path = url_to_fs(path, **_UNSHARED) if is_url else (LocalFileSystem(**_UNSHARED), _absolute(path))
        while isinstance(fs, CachingFileSystem):  # it would serve a record that has since been rewritten
            fs = fs.fs
        self.fs, self.path, self.is_local = fs, path, isinstance(fs, LocalFileSystem)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Place) and (type(self.fs), self.path) == (type(other.fs), other.path)

    def __hash__(self) -> int:
        return hash(self.path)

    def __truediv__(self, name: str) -> "Place":
        return Place(posixpath.join(self.path, name), self.fs)

    def __str__(self) -> str:
        if self.is_local:
            return os.path.normpath(self.path).removeprefix(os.getcwd() + os.sep)
        return str(self.fs.unstrip_protocol(self.path))

    @property
    def patience(self) -> float:
        """The seconds that a write may take. A remote store that takes longer is down."""
        return 60 if self.is_local else 10

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> "Place":
        return Place(posixpath.dirname(self.path), self.fs)

    def is_file(self) -> bool:
        return bool(self.fs.isfile(self.path))

    def is_folder(self) -> bool:
        return bool(self.fs.isdir(self.path))

    def is_link(self) -> bool:
        return self.is_local and os.path.islink(self.path)

    def real_path(self) -> str:
        """The same for all links to it."""
        return os.path.realpath(self.path) if self.is_local else self.path

    def modified(self) -> float:
        """In seconds since 1970."""
        return float(self.fs.modified(self.path).timestamp())

    def size(self) -> int:
        return int(self.fs.size(self.path))

    def read(self, most: int | None = None) -> bytes:
        return bytes(self.fs.cat_file(self.path, start=0 if most else None, end=most))

    def children(self) -> list["Place"]:
        """Its files and folders; none where it can't be listed."""
        try:
            self.fs.invalidate_cache(self.path)
            listed = {path.rstrip("/") for path in self.fs.ls(self.path, detail=False)}
        except OSError:
            return []
        return [self / posixpath.basename(path) for path in sorted(listed - {self.path})]

    def folders(self) -> list["Place"]:
        return [child for child in self.children() if child.is_folder()]

    def write(self, data: bytes) -> None:
        if self.fs.async_impl:  # an object store shows an object whole or not at all
            self.fs.pipe_file(self.path, data)
            return
        self.fs.makedirs(self.parent.path, exist_ok=True)
        draft = self.parent / f".{secrets.token_hex(6)}.tmp"
        try:
            self.fs.pipe_file(draft.path, data)
            (os.replace if self.is_local else self.fs.mv)(draft.path, self.path)  # on Windows, fsspec would copy
        except BaseException:
            with suppress(OSError):
                self.fs.rm_file(draft.path)
            raise

    def claim(self) -> bool:
        """Make this folder ours, unless it is another's. Of two that race for it, at most one wins."""
        try:
            self.fs.makedirs(self.parent.path, exist_ok=True)
        except FileExistsError as error:
            raise NotADirectoryError(f"{error.filename} is a file, not a folder") from None
        if self.fs.exists(self.path):
            return False
        try:
            self.fs.makedirs(self.path, exist_ok=not self.is_local)
        except FileExistsError:
            return False
        return self.is_local or self._is_only_claim()

    def _is_only_claim(self) -> bool:
        """Not every store makes a folder exclusively. Each racer leaves a mark, and gives up if it sees another."""
        mark = self / f".claim-{secrets.token_hex(6)}"
        self.fs.pipe_file(mark.path, b"")
        return self.children() == [mark]
