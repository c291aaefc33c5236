"""Tells our own failures from exceptions that only pass through our code, as one from a signal handler does."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb
from types import FrameType

log = logging.getLogger("pytorch_lightning.graphviz")  # under Lightning's, so that it is shown and silenced alike


def _is_signal_handler(frame: FrameType, interrupted: FrameType) -> bool:
    """Python hands a handler the frame that it interrupts. Our own functions pass frames around too."""
    if str(frame.f_globals.get("__name__")).startswith("lightning_graphviz."):
        return False
    for value in frame.f_locals.values():
        if value is interrupted or (type(value) is tuple and any(item is interrupted for item in value)):
            return True
    return False


def is_interruption(error: BaseException) -> bool:
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    return not isinstance(error, Exception) or any(map(_is_signal_handler, frames[1:], frames))


def let_through(error: BaseException) -> None:
    """Every `except` on the training thread begins with this, as a handler may raise anything anywhere."""
    if is_interruption(error):
        raise error


def forgive(error: Exception, what: str) -> None:
    """For a failure that costs only `what`."""
    let_through(error)
    log.debug("GraphCallback goes on without %s", what, exc_info=error)


@contextmanager
def optional(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        forgive(error, what)
