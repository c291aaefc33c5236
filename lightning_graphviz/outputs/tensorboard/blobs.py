"""How a capture lies in an event file: a small header, then the compressed record (docs/format.md)."""

import gzip
import zlib

import msgspec

from ...storage import record
from ...values.errors import GraphError
from ...values.graph import Capture
from ..header import Header, header_of

_GZIP_LEVEL = 3  # quick, and a record repeats itself so much that it still packs well
_GZIP_FRAMING = 31  # zlib's `wbits` for a gzip stream


def tag_of(capture: Capture) -> str:
    """One tag for each capture, as TensorBoard keeps only a sample of a tag's steps."""
    return f"autograd/record/step={capture.step}/{capture.fingerprint}"


def pack(capture: Capture, encoded: bytes) -> list[bytes]:
    return [msgspec.json.encode(header_of(capture)), gzip.compress(encoded, _GZIP_LEVEL, mtime=0)]


def unpack_header(blob: bytes) -> Header:
    try:
        return msgspec.json.decode(blob, type=Header)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise GraphError(f"the record is damaged ({error})") from None


def unpack_capture(blob: bytes) -> Capture:
    try:
        data = zlib.decompressobj(wbits=_GZIP_FRAMING).decompress(blob, record.MOST_BYTES)
    except zlib.error as error:
        raise GraphError(f"the record is damaged ({error})") from None
    return record.decode(data)
