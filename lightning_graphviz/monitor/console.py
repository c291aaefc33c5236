"""Lines and warnings for the user, kept clear of progress bars."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from ..capture.interruptions import log
from ..values.errors import GraphWarning


@contextmanager
def _tqdm_cleared() -> Iterator[None]:
    """Takes tqdm's bars off the screen, and draws them again afterwards.

    Of its two locks we take only that for threads. The other is shared with forks, and one that is killed keeps it.
    """
    tqdm = sys.modules.get("tqdm.std")
    if tqdm is None:
        yield
        return
    with tqdm.TqdmDefaultWriteLock.th_lock, tqdm.tqdm.external_write_mode(file=sys.stderr, nolock=True):
        yield


def _handlers() -> list[logging.Handler]:
    handlers: list[logging.Handler] = []
    logger: logging.Logger | None = log
    while logger:
        handlers += logger.handlers
        logger = logger.parent if logger.propagate else None
    return handlers


def _log(level: int, text: str) -> None:
    """While rich draws a bar it stands in for `sys.stderr`, but log handlers still hold the stream behind it."""
    behind_rich = getattr(sys.stderr, "rich_proxied_file", None)
    if behind_rich is None or not log.isEnabledFor(level):
        log.log(level, text)
        return
    record = log.makeRecord(log.name, level, __file__, 0, text, (), None)
    for handler in (handler for handler in _handlers() if level >= handler.level):
        if getattr(handler, "stream", None) is behind_rich:
            sys.stderr.write(handler.format(record) + "\n")
        else:
            handler.handle(record)


def _is_logging_set_up() -> bool:
    """Importing Lightning does that. Where nobody has chosen a level, Python would drop our lines."""
    has_level = bool(log.level or logging.getLogger("pytorch_lightning").level)
    return log.hasHandlers() if log.isEnabledFor(logging.INFO) else has_level


def say(text: str) -> None:
    with _tqdm_cleared():
        if _is_logging_set_up():
            _log(logging.INFO, f"GraphCallback: {text}")
        elif not log.manager.disable:
            print(f"GraphCallback: {text}", file=sys.stderr)


def warn(text: str) -> None:
    with _tqdm_cleared():
        try:
            warnings.warn_explicit(text, GraphWarning, "GraphCallback", 0, module=__name__)  # no line is to blame
        except GraphWarning:  # `-W error` must not make us stop a run; `strict` is for that
            _log(logging.WARNING, text)
