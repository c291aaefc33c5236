"""Which terms reach which nodes and parameters. A set of terms is an integer, with one bit for each."""

from collections.abc import Sequence

from ...values import paths
from ...values.graph import Graph
from .split import Part


def terms_by_node(graph: Graph, groups: Sequence[Sequence[Part]]) -> list[int]:
    """It is 0 for the ops that only weigh and sum."""
    masks = [0] * len(graph.nodes)
    for bit, group in enumerate(groups):
        for part in group:
            masks[part.node] |= 1 << bit
    for index in reversed(range(len(masks))):
        for source in graph.nodes[index].inputs:
            if source is not None:
                masks[source] |= masks[index]
    return masks


def trained_by(graph: Graph, masks: Sequence[int], terms: int) -> list[tuple[str, ...]]:
    """For each term, the fewest paths that cover its parameters, and no other trainable one."""
    reached = {node.name: mask for node, mask in zip(graph.nodes, masks) if node.kind == "parameter" and node.name}
    hidden: dict[str, int] = {}
    for node, mask in zip(graph.nodes, masks):
        for module in node.hides:
            hidden[module] = hidden.get(module, 0) | mask
    by_name = {p.name: reached.get(p.name, 0) for p in graph.model.parameters if p.trainable or p.name in reached}
    for name in by_name if hidden else ():
        for step in paths.lineage(name):
            by_name[name] |= hidden.get(step, 0)
    covers = []
    for bit in (1 << term for term in range(terms)):
        chosen = (name for name, mask in by_name.items() if mask & bit)
        covers.append(tuple(paths.cover(chosen, (name for name, mask in by_name.items() if not mask & bit))))
    return covers
