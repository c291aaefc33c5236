"""Reads captures from event files, through TensorBoard's data provider."""

from functools import partial
from typing import Any

from tensorboard import plugin_util
from tensorboard.data.provider import RunTagFilter

from ...values.errors import GraphError
from ...values.graph import Capture
from ..header import Header
from ..page.source import Stored
from . import PLUGIN_NAME, blobs

_HEADER_BLOB, _RECORD_BLOB = 0, 1  # as `blobs.pack` orders them


class EventSource:
    def __init__(self, provider: Any) -> None:
        self._provider = provider

    def captures(self, environ: dict[str, Any], run: str | None = None) -> list[Stored]:
        context = plugin_util.context(environ)
        found = self._provider.read_blob_sequences(
            context,
            experiment_id=plugin_util.experiment_id(environ),
            plugin_name=PLUGIN_NAME,
            downsample=1,  # the last, which has the final findings
            run_tag_filter=RunTagFilter(runs=None if run is None else [run]),
        )
        return [
            Stored(
                name,
                tag,
                (last.step, last.wall_time),
                partial(self._header, context, last),
                partial(self._capture, context, last),
            )
            for name, tags in found.items()
            for tag, series in tags.items()
            for last in series[-1:]
        ]

    def _blob(self, context: Any, datum: Any, index: int) -> bytes:
        if len(datum.values) <= _RECORD_BLOB:
            raise GraphError("the record is damaged (a part of it is missing)")
        return bytes(self._provider.read_blob(context, blob_key=datum.values[index].blob_key))

    def _header(self, context: Any, datum: Any) -> Header:
        return blobs.unpack_header(self._blob(context, datum, _HEADER_BLOB))

    def _capture(self, context: Any, datum: Any) -> Capture:
        return blobs.unpack_capture(self._blob(context, datum, _RECORD_BLOB))
