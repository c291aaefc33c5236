"""Ends a run whose loop may never say that it has ended."""

import atexit
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable

from ..capture.private import outside_compiler
from ..monitor import console


class Finalizer:
    """A finalizer. It calls `end` on the thread that made it, or else as Python ends, unless it is cancelled.

    The collector may run a finalizer on any thread, even our writer's, where waiting for the files would never end.
    """

    def __init__(self, end: Callable[[BaseException | None], None]) -> None:
        self._end: Callable[[BaseException | None], None] | None = end
        self._process, self._thread = os.getpid(), threading.get_ident()
        atexit.register(self._end_at_exit)
        if multiprocessing.parent_process():  # one that it has forked ends without `atexit`
            multiprocessing.util.Finalize(None, self._end_with_worker, exitpriority=0)

    @outside_compiler
    def __call__(self) -> None:
        if threading.get_ident() == self._thread:
            self.end_now(None)

    def cancel(self) -> None:
        self._end = None
        atexit.unregister(self._end_at_exit)

    def _end_at_exit(self) -> None:
        """With the exception that is ending Python, if there is one. At a prompt, that one was survived."""
        self.end_now(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))

    def _end_with_worker(self) -> None:
        self.end_now(sys.exc_info()[1])

    def end_now(self, cause: BaseException | None) -> None:
        end, self._end = self._end, None
        try:
            if end and os.getpid() == self._process:  # a forked child has no claim on the run
                end(cause)
        except Exception as error:  # under `strict`. There is no caller to raise it to
            console.warn(str(error))
