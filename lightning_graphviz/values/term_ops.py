"""Finds the ops that are each term's own arithmetic, and those that only weigh and sum the terms."""

from collections.abc import Mapping

from .graph import Graph
from .nodes import Node, Term
from .ops import MATMULS, op_name

SUM = -1  # in place of a term's index

_LAYERS = MATMULS | {"Convolution", "Embedding"}  # with a weight, these are the model even where no module says so


def is_split(graph: Graph) -> bool:
    """One term is the whole loss, and a frame around it would say nothing."""
    return len(graph.terms) > 1


def term_of_ops(graph: Graph, leaf_of: Mapping[int, int]) -> dict[int, int]:
    """For each op of the loss's arithmetic, the index of its term, or `SUM`.

    A term has its last ops, and back from there each op that feeds nothing else, up to the outputs of modules.
    """
    if not is_split(graph):
        return {}
    last_ops = {node: at for at, term in reversed(list(enumerate(graph.terms))) for node in term.nodes}
    after_terms = _descendants(graph, set(last_ops))
    consumers = graph.consumers()
    owners = {index: SUM for index, node in enumerate(graph.nodes) if node.kind == "output"}
    for index, node in reversed(list(enumerate(graph.nodes))):
        if node.kind != "op" or index in leaf_of or _is_layer(node, leaf_of):
            continue
        fed = {owners.get(consumer) for consumer in consumers[index]}
        owner = fed.pop() if len(fed) == 1 else None
        if index in last_ops:
            owners[index] = last_ops[index]
        elif owner == SUM:
            if index in after_terms:
                owners[index] = SUM
        elif owner is not None and not _is_module_output(graph, node, consumers[index]):
            owners[index] = owner
    return {index: owner for index, owner in owners.items() if graph.nodes[index].kind == "op"}


def _descendants(graph: Graph, roots: set[int]) -> set[int]:
    """The roots, and all that is computed from them."""
    found = set(roots)
    for index, node in enumerate(graph.nodes):
        if not found.isdisjoint(node.inputs):
            found.add(index)
    return found


def _is_layer(node: Node, leaf_of: Mapping[int, int]) -> bool:
    return op_name(node.name) in _LAYERS and any(source in leaf_of for source in node.inputs)


def _is_module_output(graph: Graph, node: Node, consumers: list[int]) -> bool:
    """Is the op's result used outside the call that made it? A loss module is arithmetic, and does not count."""
    if "Loss" in graph.call_of(node).kind:
        return False
    return not all(graph.is_within(graph.nodes[consumer].call, node.call) for consumer in consumers)


def unnamed_terms(graph: Graph) -> tuple[Term, ...]:
    """For a graph that has no terms stored: the scalars that its last ops weigh and add."""
    pending = [node.inputs[0] for node in graph.nodes if node.kind == "output" and node.inputs]
    seen: set[int] = set()
    terms = []
    while pending:
        if (index := pending.pop()) is None or index in seen:
            continue
        seen.add(index)
        node, name = graph.nodes[index], op_name(graph.nodes[index].name)
        if node.shape == () and (name in ("Add", "Sub") or (name in ("Mul", "Div") and None in node.inputs)):
            pending += reversed(node.inputs)
        else:
            terms.append(Term("", None, nodes=(index,)))
    return tuple(terms)
