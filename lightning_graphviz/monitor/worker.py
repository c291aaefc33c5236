"""A queue of jobs with a thread of its own, so that neither training nor another queue waits for it."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable

from ..capture.interruptions import let_through

Job = Callable[[], object]


class Worker:
    """Its thread lives only while there are jobs. As a daemon, it lets Python end though a disk hangs."""

    def __init__(self, failures: deque[Exception], patience: float) -> None:
        """`patience` is the seconds that anyone waits without seeing a job succeed."""
        self.patience, self._failures = patience, failures
        self._jobs: dict[object, Job] = {}
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._last_success = 0.0

    @property
    def backlog(self) -> int:
        return len(self._jobs)

    def add(self, job: Job, key: object = None) -> None:
        """It takes the place of a waiting job with the same key."""
        with self._changed:
            self._jobs[job if key is None else key] = job
            self._start()

    def _start(self) -> None:
        """Also after Ctrl-C has cut an earlier start short."""
        if self._jobs and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._run, name="lightning-graphviz", daemon=True)
            handled = sys.exc_info()[1]
            try:
                self._thread.start()
            except Exception as error:
                if error.__context__ is not handled:  # `start` may fail over an interruption
                    let_through(error.__context__ or error)
                if "shutdown" not in str(error):  # some Pythons start no thread once they are ending
                    raise
                self._thread = threading.current_thread()
                self._run()

    def drop(self, which: slice) -> None:
        """Of the waiting jobs, in their order."""
        with self._changed:
            for key in list(self._jobs)[which]:
                del self._jobs[key]

    def _run(self) -> None:
        while job := self._next():
            try:
                job()
                self.progress()
            except Exception as error:
                self._failures.append(error)

    def _next(self) -> Job | None:
        with self._changed:
            self._changed.notify_all()
            if self._thread is not threading.current_thread():
                return None
            if not self._jobs:
                self._thread = None
                return None
            return self._jobs.pop(next(iter(self._jobs)))

    def progress(self) -> None:
        """From a long job, to keep others waiting."""
        self._last_success = time.monotonic()

    def wait(self, *, backlog: int | None = None, at_most: float = float("inf")) -> bool:
        """Until all jobs are done, or only `backlog` are waiting. False if that takes too long."""
        began = time.monotonic()
        with self._changed:
            self._start()
            while self._thread and (backlog is None or len(self._jobs) > backlog):
                left = min(max(began, self._last_success) + self.patience, began + at_most) - time.monotonic()
                if left <= 0:
                    return False
                self._changed.wait(left)
        return True
