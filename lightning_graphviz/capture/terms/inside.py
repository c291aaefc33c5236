"""Splits a term that is summed inside a recovered region. No op is taped there, so its parts have no values."""

from msgspec.structs import replace

from ...values.graph import Graph
from ...values.nodes import Term
from ...values.ops import op_name
from ...values.regions import Spliced, splice
from .naming import group_turns, names_for, weight_of
from .split import Factor, Known, LossPart, Splitter, terms_by_node, trained_by


def _parts_of(graph: Graph, root: int) -> list[list[LossPart]]:
    def factor_of(index: int) -> Factor | None:
        node = graph.nodes[index]
        if not isinstance(node.constant, float):
            return None
        if op_name(node.name) == "Mul":
            return Factor(node.constant)
        return Factor(1 / node.constant) if node.constant and node.inputs[0] is not None else None

    return group_turns(graph, Splitter(graph, Known(factor_of)).split(root).terms, lambda _: None)


def _terms_in(spliced: Spliced, whole: Term, root: int) -> list[Term]:
    """With the nodes of the spliced graph. There are none unless it is a sum."""
    graph = spliced.graph
    groups = _parts_of(graph, root)
    if len(groups) < 2:
        return []
    terms = []
    for group, trains in zip(groups, trained_by(graph, terms_by_node(graph, groups), len(groups))):
        nodes = tuple(dict.fromkeys(part.node for part in group))
        inner = weight_of(group)
        weight = None if inner is None or whole.weight is None else inner * whole.weight
        terms.append(Term("", weight, None, nodes, trains, source=graph.nodes[nodes[-1]].source))
    return terms


def _outputs_taken(graph: Graph, index: int) -> set[int]:
    return {node.slot_of(at) for node in graph.nodes for at, source in enumerate(node.inputs) if source == index}


def with_inner_terms(graph: Graph) -> Graph:
    """A term that stands for several results of one region stays whole."""
    in_regions = {(region.node,) for region in graph.regions} & {term.nodes for term in graph.terms}
    lone_outputs = {nodes for nodes in in_regions if len(_outputs_taken(graph, nodes[0])) == 1}
    if not lone_outputs:
        return graph
    spliced, terms = splice(graph), list[Term]()
    for stored, term in zip(graph.terms, spliced.graph.terms):
        inner = _terms_in(spliced, term, term.nodes[0]) if stored.nodes in lone_outputs and term.nodes else []
        terms += inner or [term]
    if len(terms) == len(graph.terms):
        return graph
    names = names_for(
        spliced.graph, [term.nodes[-1] if term.nodes else None for term in terms], [t.name for t in terms]
    )
    return replace(graph, terms=tuple(spliced.stored_term(replace(t, name=name)) for t, name in zip(terms, names)))
