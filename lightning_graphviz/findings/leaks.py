"""`graph-leak`: something keeps the graphs of earlier batches."""

from collections.abc import Iterator

from ..values import paths
from ..values.graph import Capture
from ..values.text import plural
from .evidence import LOSS, Evidence, Suspicion, suspect


def graph_leak(_capture: Capture, evidence: Evidence) -> Iterator[Suspicion]:
    if not evidence.growth:
        return
    holders = [holder for holder in evidence.growth if holder != LOSS]
    counts = max(evidence.growth.values(), key=lambda counts: counts[-1])
    who = paths.summary(holders) + " and through it the loss" * (LOSS in evidence.growth) if holders else "The loss"
    message = (
        f"{who} keeps the graphs of earlier batches: {plural(counts[-1], 'op')} so far, and about "
        f"{counts[-1] // len(counts):,} more with each batch. Call detach() on what is carried from batch to batch."
    )
    yield suspect("graph-leak", holders, message, batches=0 if evidence.reran_old_graph else 3)
