"""Measures the weights and shares of a captured loss's terms in a later pass, which has no tape."""

from typing import NamedTuple

from msgspec.structs import replace

from ...values.graph import Graph
from ...values.nodes import Term
from .. import private
from ..events import Loss
from ..inventory import Inventory
from ..probes import MOST_NODES
from ..walk import Walk
from .finder import FoundTerms, TermFinder
from .naming import weight_of
from .shares import ShareProbe
from .split import LossPart, terms_by_node


class KnownTerms(NamedTuple):
    """As the tape showed them. In a later graph each is sought by the same way down from the loss."""

    found: FoundTerms
    ops: dict[int, str]  # the name of each node on those ways

    @classmethod
    def of(cls, graph: Graph, found: FoundTerms) -> "KnownTerms":
        parts = (above for group in found.groups for part in group for above in _from_loss(part))
        return cls(found._replace(masks=()), {part.node: graph.nodes[part.node].name for part in parts})


def _from_loss(part: LossPart) -> list[LossPart]:
    way = [part]
    while parent := way[-1].parent:
        way.append(parent)
    return way[::-1]


def _find_again(old: LossPart, known: KnownTerms, graph: Graph, finder: TermFinder) -> LossPart | None:
    """With today's weight. None if the loss is made in another way now."""
    part: LossPart | None = None
    for step in _from_loss(old):
        inputs = graph.nodes[part.node if part else -1].inputs
        node = inputs[step.position] if step.position < len(inputs) else None
        if node is None or graph.nodes[node].name != known.ops[step.node]:
            return None
        factor = step.factor
        if part and step.is_weighed:
            if (read := finder.factor_of(part.node)) is None:
                return None
            factor = read.size
        part = LossPart(node, (part.weight if part else 1.0) * factor, parent=part)
    return part


class TermProbe:
    """It measures from its making to `close`."""

    def __init__(self, known: KnownTerms, loss: Loss, inventory: Inventory) -> None:
        self._terms: list[Term] = []
        self._shares: ShareProbe | None = None
        walk = Walk(inventory)
        walk.add_ops([loss.edge[0]], 2 * MOST_NODES)
        walk.add_output("", loss.tensor, loss.edge)
        graph = walk.graph()
        finder, groups = TermFinder(graph, walk, None), []
        for old_group in known.found.groups:
            groups.append([part for old in old_group if (part := _find_again(old, known, graph, finder))])
            if len(groups[-1]) < len(old_group):
                return
        for term, group in zip(known.found.terms, groups):
            self._terms.append(replace(term, weight=weight_of(group), share=None))
        if not private.backward_is_compiled():
            ops = {index: fn for fn, index in walk.index.items() if graph.nodes[index].kind == "op"}
            self._shares = ShareProbe(graph, FoundTerms((), groups, terms_by_node(graph, groups)), ops)

    def terms(self) -> tuple[Term, ...]:
        """After the pass."""
        return self._shares.with_shares(self._terms) if self._shares else tuple(self._terms)

    def close(self) -> None:
        if self._shares:
            self._shares.close()
