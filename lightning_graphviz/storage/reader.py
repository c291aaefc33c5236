"""Reads one file, a record or a torchviz graph, whatever its name and encoding."""

import codecs
import re

from ..values.errors import GraphError
from ..values.graph import Capture
from . import dotfile, record
from .files import Place
from .torchviz import read_graph

_BYTE_ORDER_MARKS = [(codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16")]
_FORMAT_FIELD = re.compile(rf'"format"\s*:\s*"{record.FORMAT}"')
_DOT_START = re.compile(r"(?:\s|(?://|#)[^\n]*\n)*(?:strict\s+)?digraph\b[^\n{]*\s*\{")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a]")
_MOST_CONTROLS = 8  # in the first bytes of a text
_SMALL = 2**20
_START_BYTES = 1024  # enough for a few lines of comment


def _text(data: bytes) -> str:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding or "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode(encoding or "cp1252", errors="replace")  # what older Windows tools write
    return text


def _with_newlines(text: str) -> str:
    """A file that went through Windows twice ends its lines with two carriage returns."""
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def is_dot_file(place: Place) -> bool:
    """By its suffix or else by how it starts, as torchviz's `render` gives its DOT file no suffix."""
    if place.name.endswith((".dot", ".gv")):
        return place.is_file()
    is_worth_a_look = place.is_local or "." not in place.name  # each look at a remote file is a request
    if not is_worth_a_look or place.name.startswith(".") or not place.is_file():
        return False
    try:
        return bool(_DOT_START.match(_with_newlines(_text(place.read_start(_START_BYTES)))))
    except OSError:
        return False


def _check_start(place: Place) -> None:
    """Refuse by its size and its first bytes what would take long to refuse by its contents."""
    start = _text(place.read_start(_START_BYTES))
    if place.size() > record.MOST_BYTES:
        raise GraphError(f"it is larger than {record.MOST_BYTES // 2**20} MiB")
    if not _DOT_START.match(start) and len(_CONTROL.findall(start)) > _MOST_CONTROLS:
        raise GraphError("it is a binary file, and neither a capture's record nor a DOT digraph")
    if place.size() > dotfile.MOST_BYTES and not _FORMAT_FIELD.search(start):
        raise GraphError(f"it is no capture's record, and a DOT file may have {dotfile.MOST_BYTES // 2**20} MiB")


def read_file(place: Place) -> Capture:
    if place.size() > _SMALL:
        _check_start(place)
    data = place.read()
    if data.startswith(b'{"format"'):
        return record.decode(data)
    text = _text(data)
    del data
    text = _with_newlines(text)
    if not text or text.isspace():
        raise GraphError("the file is empty")
    if re.match(r'\s*\{\s*("|$)', text):
        return record.decode(text)
    if _FORMAT_FIELD.search(text) and (start := re.search(r'\{\s*"', text)):  # in prose or a code fence
        return record.decode(text[start.start() : text.rfind("}") + 1])
    return record.checked(Capture((read_graph(dotfile.parse(text)),)))
