"""Reads one file, a record or a torchviz graph, whatever its name and encoding."""

import re

from charset_normalizer import from_bytes

from ..values.errors import GraphError
from ..values.graph import Capture
from . import dotfile, record
from .files import Place
from .torchviz import read_graph

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "cp1252"]
_FORMAT_FIELD = re.compile(rf'"format"\s*:\s*"{record.FORMAT}"')
_DOT_START = re.compile(r"(?:\s|(?://|#)[^\n]*\n)*(?:strict\s+)?digraph\b[^\n{]*\s*\{")
_FIRST_LINES, _HEAD = 2**10, 2**20  # bytes


def _text(data: bytes) -> str:
    match = from_bytes(data, cp_isolation=_ENCODINGS, threshold=10, preemptive_behaviour=False).best()
    if match is None:
        raise GraphError(f"it is a binary file, and {dotfile.NEITHER}")
    return re.sub("\r\r?\n?", "\n", str(match))  # a file that went through Windows twice has two carriage returns


def _start(place: Place, size: int) -> str:
    """Only its ASCII, as a cut may fall inside a character."""
    return place.read(size).decode("ascii", "ignore").replace("\0", "").replace("\r", "\n")


def is_dot_file(place: Place) -> bool:
    """By its suffix or else by how it starts, as torchviz's `render` gives its DOT file no suffix."""
    if place.name.endswith((".dot", ".gv")):
        return place.is_file()
    is_worth_a_look = place.is_local or "." not in place.name  # each look at a remote file is a request
    if not is_worth_a_look or place.name.startswith(".") or not place.is_file():
        return False
    try:
        return bool(_DOT_START.match(_start(place, _FIRST_LINES)))
    except OSError:
        return False


def _check_start(place: Place) -> None:
    """Refuse by its size and its start what would take long to refuse by its contents."""
    start = _start(place, _HEAD)
    if place.size() > record.MOST_BYTES:
        raise GraphError(f"it is larger than {record.MOST_BYTES // 2**20} MiB")
    if _FORMAT_FIELD.search(start):
        return
    if not re.search(r"digraph\b[^{]{0,999}\{", start, re.IGNORECASE):
        raise GraphError(f"it is {dotfile.NEITHER}")
    if place.size() > dotfile.MOST_BYTES:
        raise GraphError(f"it is no capture's record, and a DOT file may have {dotfile.MOST_BYTES // 2**20} MiB")


def read_file(place: Place) -> Capture:
    if place.size() > _HEAD:
        _check_start(place)
    data = place.read()
    if data.startswith(b'{"format"'):
        return record.decode(data)
    text = _text(data)
    del data
    if not text or text.isspace():
        raise GraphError("the file is empty")
    if re.match(r'\s*\{\s*("|$)', text):
        return record.decode(text)
    if _FORMAT_FIELD.search(text) and (start := re.search(r'\{\s*"', text)):  # in prose or a code fence
        return record.decode(text[start.start() : text.rfind("}") + 1])
    return record.checked(Capture((read_graph(dotfile.parse(text)),)))
