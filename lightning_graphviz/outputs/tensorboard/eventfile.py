"""Appends events to a file so that a failure is ours alone.

A logger's writer can't be used: one failed write ends its thread, and the user's next `log` then raises.
"""

import io
import os
import shutil
import sys
import time
from typing import Any, NamedTuple

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from ...storage.files import Place

_TURNS = 200
_ROOM_TO_SHARE = 256 * 2**20  # with this much free, neither our write nor the user's next ones fill the disk


class SharedFile(NamedTuple):
    """A logger's own file. An append is not atomic on every system, so we take turns with the logger's thread."""

    path: str
    lock: Any  # which the logger takes to queue an event
    queue: Any  # of the events that its thread has yet to write

    def try_append(self, data: bytes) -> bool:
        for _ in range(_TURNS if _has_room(self.path, len(data)) else 0):
            with self.lock:
                if not self.queue.unfinished_tasks:
                    _append(self.path, data)
                    return True
            time.sleep(0.01)
        return False


def shared_file(summary_writer: Any) -> SharedFile | None:
    """The local file of a SummaryWriter, if that opens it anew for each event, and so lets others append to it."""
    try:
        events = summary_writer._get_file_writer().event_writer
        file, writer = events._general_file_writer, events._async_writer
        is_local = type(file.fs).__name__ == "LocalFileSystem"
        return SharedFile(os.fsdecode(file.filename), writer._lock, writer._byte_queue) if is_local else None
    except AttributeError:  # TensorFlow's or tensorboardX's, which keep their place in the file
        return None


def _has_room(path: str, size: int) -> bool:
    if sys.platform != "win32":
        import resource

        if resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
            return False
    return os.path.isfile(path) and shutil.disk_usage(os.path.dirname(path) or ".").free > size + _ROOM_TO_SHARE


def _append(path: str, data: bytes) -> None:
    """All or nothing: half an event would hide every later one."""
    with open(path, "ab", buffering=0) as file:
        written = file.write(data)
        if written < len(data):
            end = file.tell()
            if os.path.getsize(path) == end:
                file.truncate(end - written)
            raise OSError(f"there is no room for {len(data):,} more bytes in {path}")


def _framed(event: Any) -> bytes:
    buffer = io.BytesIO()
    RecordWriter(buffer).write(event.SerializeToString())
    return buffer.getvalue()


class EventFile:
    """Writes to `shared`, the logger's own file, while there is plenty of room; otherwise to a file of our own.

    While a run is live, TensorBoard's Python loader follows only the last file of a folder, by name. So sharing
    keeps both the user's events and ours in sight, and our own file has a name that comes first.
    """

    def __init__(self, folder: Place, shared: SharedFile | None = None) -> None:
        self.folder, self._shared = folder, shared
        self._name = f"events.out.tfevents.0000000000.autograd.{time.time_ns()}"
        self._own = b""  # all that a remote file holds, as it can't be appended to

    def write(self, event: Any) -> None:
        data = _framed(event)
        if self._shared and self._shared.try_append(data):
            return
        place = self.folder / self._name
        header = _framed(Event(wall_time=time.time(), file_version="brain.Event:2"))
        if place.is_local:
            os.makedirs(self.folder.path, exist_ok=True)
            _append(place.path, data if place.is_file() and place.size() else header + data)
        else:
            place.write(whole := (self._own or header) + data)
            self._own = whole
