"""`dead-term`: a term is computed from the model, changes the loss's value, and trains nothing."""

from collections.abc import Iterator

from ..case import Case
from ..rule import Needs, Rule, Suspicion


def _find(case: Case) -> Iterator[Suspicion]:
    for loss in case.losses:
        optimized = bool(loss.measured.optimized_leaves)  # a fresh leaf may be trained on purpose
        for term in loss.graph.terms:
            changes_the_loss = term.value != 0  # unlike the zero leaf that a sum may start from
            if term.cut is not None and changes_the_loss and not (term.nodes and optimized):
                where = f"by {term.cut} at {term.source}" if term.cut else f"at {term.source}"
                message = (
                    f"The term {term.name} changes the loss's value and trains nothing: it is cut off from the model "
                    f"{where}. Keep its graph, or log it and leave it out of the loss."
                )
                yield Suspicion(
                    [term.name], message, list(map(loss.op, term.nodes)) or [loss.output], source=term.source
                )


RULE = Rule("dead-term", _find, Needs.TERMS)
