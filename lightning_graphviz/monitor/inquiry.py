"""A capture whose findings wait for more batches."""

from collections.abc import Callable

from msgspec.structs import replace

from ..capture.observers import Observer
from ..findings import judge
from ..values.graph import Capture, Finding
from ..values.measurements import THE_LOSS, Observed

ENOUGH_BATCHES = 12  # a head that runs every few batches has run by then
MOST_BATCHES = 256  # while no optimizer has stepped, as under long accumulation

Revision = Callable[[Observed], Observed]  # brings in what the rest of the run shows


def _with_error(observed: Observed, error: BaseException) -> Observed:
    """What the error that ended training proves."""
    text = str(error)
    if "through the graph a second time" in text or "modified by an inplace operation" in text:
        return replace(observed, reran_old_graph=any(holder.name == THE_LOSS for holder in observed.holders))
    if "not used in producing" in text or "Expected to have finished reduction" in text:
        return replace(observed, ddp="failed")
    return observed


class Inquiry:
    """Its observers hear each batch until it is `closed`. After that, only a revision changes its findings."""

    def __init__(self, capture: Capture, observers: list[Observer]) -> None:
        self.capture, self.observers = capture, observers
        self.closed = False
        self.doubts: tuple[Finding, ...] = ()  # the warnings that wait to be confirmed
        self._batches = 0
        self._judged: Observed | None = None

    def batch_ends(self) -> None:
        self._batches += 1
        for observer in self.observers:
            observer.batch_ends()

    def judge(self, revise: Revision, *, final: bool = False, error: BaseException | None = None) -> None:
        """Bring the capture's findings up to date. `final` says that no batch will follow."""
        self._amend_graphs()
        observed = self.capture.observed or Observed()
        for observer in self.observers:
            observed = observer.report(observed)
        observed = revise(_with_error(observed, error) if error and not self.closed else observed)
        if not self.closed:
            awaits_step = bool(self.capture.model.optimizers) and not observed.stepped
            enough = self._batches >= (MOST_BATCHES if awaits_step else ENOUGH_BATCHES)
            observed = replace(observed, batches=self._batches, final=final or enough)
        if self._has_changed(observed):
            capture = replace(self.capture, observed=observed)
            verdict = judge(capture)
            self.capture, self.doubts = replace(capture, findings=verdict.findings), verdict.doubts
            self._judged = observed
        if observed.final or (self._batches > 1 and not self.doubts):  # a leak shows in the second batch
            self.closed, self.observers = True, []

    def _amend_graphs(self) -> None:
        for observer in self.observers:
            graphs = observer.amend(self.capture.graphs)
            if graphs != self.capture.graphs:  # a new capture would compute its fingerprint again
                self.capture = replace(self.capture, graphs=graphs)

    def _has_changed(self, observed: Observed) -> bool:
        """One more batch alone changes no finding, and judging a large model takes a while."""
        return self._judged is None or replace(observed, batches=self._judged.batches) != self._judged
