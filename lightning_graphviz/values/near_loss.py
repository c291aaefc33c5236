"""The nodes nearest to a loss: the part of a graph that is cheap enough to look at in every step."""

from .graph import Graph
from .nodes import LEAF_KINDS

Signature = tuple[str, ...]  # their grad_fn classes, breadth first

# Each node costs about two microseconds. The walk is for the loss's own arithmetic, so it ends early once it is
# among the layers: there, which parameters have a NaN gradient tells closely enough where that was made.
_FEWEST_NODES, _MOST_NODES, _ENOUGH_LEAVES = 40, 160, 6


def is_far_enough(nodes: int, leaves: int) -> bool:
    return nodes >= (_FEWEST_NODES if leaves >= _ENOUGH_LEAVES else _MOST_NODES)


def near_loss(graph: Graph) -> list[int]:
    """In the order in which `capture.edges.nearest` meets them."""
    queue = [source for source in graph.nodes[-1].inputs[:1] if source is not None]
    seen, leaves = set(queue), 0
    for count, index in enumerate(queue, 1):
        leaves += graph.nodes[index].kind in LEAF_KINDS
        if is_far_enough(count, leaves):
            return queue[:count]
        for source in graph.nodes[index].inputs:
            if source is not None and source not in seen:
                seen.add(source)
                queue.append(source)
    return queue


def signature_of(graph: Graph) -> Signature:
    nodes = (graph.nodes[index] for index in near_loss(graph))
    return tuple("AccumulateGrad" if node.kind in LEAF_KINDS else node.name for node in nodes)


def which_loss(signature: Signature) -> Signature:
    """The last five ops tell one loss from another, whatever path the data takes through the model."""
    return signature[:5]
