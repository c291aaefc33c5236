"""The thread that writes and draws, so that training waits for neither unless they fall far behind."""

import threading
from collections import deque
from collections.abc import Callable

from ..capture.interruptions import let_through
from ..values.errors import GraphError

Job = Callable[[], None]

# Each waiting job keeps a capture in memory. A record is never dropped, so past its limit training waits.
MOST_RECORDS = 32
MOST_PICTURES = 8  # the end of a run waits for each; one that is dropped can be drawn from its record
_MOST_FAILURES = 8  # a broken disk fails every job in the same way


class Worker:
    """Runs every waiting record before the next picture. Both queues are bounded."""

    def __init__(self, patience: float) -> None:
        self.failures: deque[Exception] = deque(maxlen=_MOST_FAILURES)
        self._patience = patience  # for one job, in seconds
        self._records: deque[Job] = deque()
        self._pictures: dict[object, Job] = {}
        self._changed = threading.Condition()
        self._running = False

    def add_record(self, job: Job) -> None:
        with self._changed:
            if not self._changed.wait_for(lambda: len(self._records) < MOST_RECORDS, self._patience):
                raise GraphError("captures come faster than they can be written")
            self._records.append(job)
            was_running, self._running = self._running, True
        if not was_running:
            try:
                # A daemon, so that a disk that hangs can't keep the process from ending.
                threading.Thread(target=self._run, name="lightning-graphviz", daemon=True).start()
            except RuntimeError as error:  # some Pythons start no thread once they are ending
                let_through(error)
                self._run()

    def add_picture(self, key: object, job: Job) -> None:
        """From a record's job. It replaces a waiting one of the same key."""
        with self._changed:
            self._pictures[key] = job
            if len(self._pictures) > MOST_PICTURES:
                del self._pictures[list(self._pictures)[1]]  # the first and the latest matter most
                problem = "graphs change faster than they can be drawn, so some have no picture"
                self.failures.append(
                    GraphError(f"{problem}; `lightning-graphviz render` draws them from their records")
                )

    def progress(self) -> None:
        """From a long job, to keep `flush` waiting."""
        with self._changed:
            self._changed.notify_all()

    def drop_pictures(self) -> None:
        with self._changed:
            self._pictures.clear()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.notify_all()
                if not self._records and not self._pictures:
                    self._running = False
                    return
                job = self._records.popleft() if self._records else self._pictures.pop(next(iter(self._pictures)))
            try:
                job()
            except Exception as error:
                self.failures.append(error)

    def flush(self) -> None:
        """Wait for all jobs, for as long as they keep finishing."""
        with self._changed:
            while self._running:
                if not self._changed.wait(self._patience):
                    self._records.clear()
                    self._pictures.clear()
                    raise GraphError(f"writing made no progress for {self._patience:g} s, and was given up")
