"""A capture whose findings wait for more batches."""

from msgspec.structs import replace

from ..capture.observers import Observer
from ..findings import judge
from ..values.graph import Capture
from ..values.measurements import THE_LOSS, Observed

ENOUGH_BATCHES = 12  # a head that runs every few batches has run by then
MOST_BATCHES = 256  # while no optimizer has stepped, as under long accumulation


def _with_error(observed: Observed, error: BaseException) -> Observed:
    """What the error that ended training proves."""
    text = str(error)
    if "through the graph a second time" in text or "modified by an inplace operation" in text:
        return replace(observed, reran_old_graph=any(holder.name == THE_LOSS for holder in observed.holders))
    if "not used in producing" in text or "Expected to have finished reduction" in text:
        return replace(observed, ddp="failed")
    return observed


class Inquiry:
    """Its observers hear each batch until it is `closed`."""

    def __init__(self, capture: Capture, observers: list[Observer]) -> None:
        self.capture, self.observers = capture, observers
        self.closed = False
        self._batches = 0
        self._judged: Observed | None = None
        self._doubtful = False

    def batch_ends(self) -> None:
        self._batches += 1
        for observer in self.observers:
            observer.batch_ends()

    def judge(self, *, final: bool = False, error: BaseException | None = None) -> None:
        """Bring the capture's findings up to date. `final` says that no batch will follow."""
        observed = self.capture.observed or Observed()
        for observer in self.observers:
            observed = observer.report(observed)
        if error:
            observed = _with_error(observed, error)
        awaits_step = bool(self.capture.model.optimizers) and not observed.stepped
        final = final or self._batches >= (MOST_BATCHES if awaits_step else ENOUGH_BATCHES)
        observed = replace(observed, batches=self._batches, final=final)
        if self._is_news(observed):
            capture = replace(self.capture, observed=observed)
            verdict = judge(capture)
            self.capture, self._doubtful = replace(capture, findings=verdict.findings), verdict.doubtful
            self._judged = observed
        self.closed = final or (self._batches > 1 and not self._doubtful)  # a leak shows in the second batch

    def _is_news(self, observed: Observed) -> bool:
        """One more batch alone changes no finding, and judging a large model takes a while."""
        return self._judged is None or replace(observed, batches=self._judged.batches) != self._judged
