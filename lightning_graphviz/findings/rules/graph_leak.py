"""`graph-leak`: something keeps the graphs of earlier batches."""

from collections.abc import Iterator

from ...values import paths
from ...values.measurements import THE_LOSS
from ...values.text import plural
from ..case import Case
from ..rule import Confirmation, Rule, Suspicion


def _find(case: Case) -> Iterator[Suspicion]:
    observed = case.observed
    counts = max((holder.old_ops for holder in observed.holders), key=lambda counts: counts[-1:], default=())
    if not counts:
        return
    names = [holder.name for holder in observed.holders if holder.name != THE_LOSS]
    who = paths.summary(names) if names else "The loss"
    if names and len(names) < len(observed.holders):
        who += " and through it the loss"
    message = (
        f"{who} keeps the graphs of earlier batches: {plural(counts[-1], 'op')} so far, and about "
        f"{counts[-1] // len(counts):,} more with each batch. Call detach() on what is carried from batch to batch."
    )
    yield Suspicion(names, message, confirmed_by=Confirmation.PROOF if observed.trouble.reran_old_graph else None)


RULE = Rule("graph-leak", _find, confirmed_by=Confirmation.THREE_BATCHES)
