"""`history.json`: a run's History with a format version (docs/reference/formats.md)."""

import msgspec

from ..values.errors import GraphError
from ..values.history import History
from .files import Place
from .record import MOST_BYTES, Fit

FORMAT = "lightning-graphviz-history"
VERSION = 1
FILE_NAME = "history.json"  # beside the record of the run's first capture


class _HistoryFile(msgspec.Struct, kw_only=True, omit_defaults=True):
    format: str
    version: int
    fit: Fit | None = None  # so that it is known whose it is, should the record beside it be damaged
    history: History


def encode(history: History, fit: Fit | None = None) -> bytes:
    return msgspec.json.encode(_HistoryFile(format=FORMAT, version=VERSION, fit=fit, history=history)) + b"\n"


def decode(data: bytes) -> History:
    try:
        file = msgspec.json.decode(data, type=_HistoryFile)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise GraphError(f"the history is damaged or cut off ({error})") from None
    if (file.format, file.version) != (FORMAT, VERSION):
        raise GraphError(f"the history is not of format {FORMAT}, version {VERSION}; upgrade lightning-graphviz")
    file.history.lint()
    return file.history


def read_history(place: Place) -> History:
    """Empty if there is none."""
    if not place.is_file():
        return History()
    if place.size() > MOST_BYTES:
        raise GraphError("the history is too large")
    return decode(place.read())
