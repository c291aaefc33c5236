"""The tags of captures and histories, which tell apart the fits that log to one folder (docs/format.md)."""

import re
import time

from ...storage.files import Place
from ...storage.folders import files_in, is_event_file
from ...values.graph import Capture

FIRST_FIT = 0  # a later one goes by the time of its first capture, in microseconds

_RECORDS = "autograd/record/"
_FIT = re.compile(r"/fit=([0-9]{1,20})$")
_MOST_BYTES_SEARCHED = 64 * 2**20


def _with_fit(tag: str, fit: int) -> str:
    return tag if fit == FIRST_FIT else f"{tag}/fit={fit}"


def capture_tag(capture: Capture, fit: int, again: int) -> str:
    """One tag for each capture, as TensorBoard keeps only a sample of a tag's steps."""
    tag = f"{_RECORDS}step={capture.step}/{capture.fingerprint}"
    return _with_fit(f"{tag}/again={again}" if again else tag, fit)


def history_tag(fit: int) -> str:
    return _with_fit("autograd/history", fit)


def fit_of(tag: str) -> int:
    found = _FIT.search(tag)
    return int(found[1]) if found else FIRST_FIT


def _may_hold_captures(folder: Place) -> bool:
    """In doubt it does: a longer tag costs nothing, while a shared one loses a capture."""
    try:
        files = list(filter(is_event_file, files_in(folder)))
        if sum(file.size() for file in files) > _MOST_BYTES_SEARCHED:
            return True
        return any(_RECORDS.encode() in file.read() for file in files)
    except OSError:
        return True


def new_fit(folder: Place) -> int:
    """What a fit goes by that is about to write its first capture to this folder."""
    return time.time_ns() // 1000 if _may_hold_captures(folder) else FIRST_FIT
