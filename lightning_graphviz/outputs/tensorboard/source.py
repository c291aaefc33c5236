"""Reads captures and histories from event files, through TensorBoard's data provider."""

import re
import zlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec
from tensorboard import plugin_util
from tensorboard.data.provider import RunTagFilter

from ...storage import history, record
from ...values.errors import GraphError
from ...values.graph import Capture
from ...values.history import History, joined_history
from ..page.source import CaptureHeader, Stored
from . import HISTORY_PLUGIN_NAME, HISTORY_TAG, HISTORY_TAIL_TAG, PLUGIN_NAME

_HEADER_BLOB, _RECORD_BLOB = 0, 1
_FIT = re.compile(r"/fit=([0-9]{1,20})$")  # the time at which it began
_GZIP_FRAMING = 31  # zlib's `wbits` for a gzip stream
_REVISIONS_READ = 10  # the last has the final findings, and the first tells when the capture was taken


class EventSource:
    def __init__(self, provider: Any) -> None:
        self._provider = provider

    def captures(self, environ: dict[str, Any], run: str | None = None) -> list[Stored]:
        found = self._series(environ, PLUGIN_NAME, RunTagFilter(runs=None if run is None else [run]))
        return [stored for name, by_tag in found.items() for stored in self._captures_of(environ, name, by_tag)]

    def _series(self, environ: dict[str, Any], plugin: str, wanted: RunTagFilter) -> Any:
        """By run and tag, the revisions of each."""
        return self._provider.read_blob_sequences(
            plugin_util.context(environ),
            experiment_id=plugin_util.experiment_id(environ),
            plugin_name=plugin,
            downsample=_REVISIONS_READ,
            run_tag_filter=wanted,
        )

    def _captures_of(self, environ: dict[str, Any], run: str, by_tag: dict[str, Any]) -> Iterator[Stored]:
        written = sorted((tag for tag in by_tag if by_tag[tag]), key=lambda tag: by_tag[tag][0].step)
        fits = sorted(set(map(_fit_of, written)))
        for tag in written:
            last, fit = by_tag[tag][-1], _fit_of(tag)
            yield Stored(
                run,
                tag,
                stamp=(last.step, last.wall_time),
                header=partial(self._header, environ, last),
                capture=partial(self._capture, environ, last),
                history=partial(self._history, environ, run, fit),
                fit=fits.index(fit) + 1,
            )

    def _blob(self, environ: dict[str, Any], datum: Any, index: int) -> bytes:
        if len(datum.values) <= index:
            raise GraphError("the record is damaged (a part of it is missing)")
        return bytes(self._provider.read_blob(plugin_util.context(environ), blob_key=datum.values[index].blob_key))

    def _header(self, environ: dict[str, Any], datum: Any) -> CaptureHeader:
        try:
            return msgspec.json.decode(self._blob(environ, datum, _HEADER_BLOB), type=CaptureHeader)
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            raise GraphError(f"the record is damaged ({error})") from None

    def _capture(self, environ: dict[str, Any], datum: Any) -> Capture:
        return record.decode(_unpacked(self._blob(environ, datum, _RECORD_BLOB), "record"))

    def _history(self, environ: dict[str, Any], run: str, fit: int) -> History:
        tags = [f"{tag}/fit={fit}" if fit else tag for tag in (HISTORY_TAG, HISTORY_TAIL_TAG)]
        found = self._series(environ, HISTORY_PLUGIN_NAME, RunTagFilter(runs=[run], tags=tags)).get(run, {})
        latest = [found[tag][-1] for tag in tags if found.get(tag)]
        current = [datum for datum in latest if datum.step >= latest[0].step]  # a tail may be older than the whole
        return joined_history(history.decode(_unpacked(self._blob(environ, one, 0), "history")) for one in current)


def _fit_of(tag: str) -> int:
    """0 for a tag that names none."""
    found = _FIT.search(tag)
    return int(found[1]) if found else 0


def _unpacked(blob: bytes, what: str) -> bytes:
    try:
        return zlib.decompressobj(wbits=_GZIP_FRAMING).decompress(blob, record.MOST_BYTES)
    except zlib.error as error:
        raise GraphError(f"the {what} is damaged ({error})") from None
