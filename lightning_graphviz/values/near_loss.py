"""The nodes nearest to a loss: the part of a graph that is cheap enough to look at in every step."""

from itertools import islice

from .graph import LEAF_KINDS, Graph

NEAR = 160  # nodes: most losses' own arithmetic, in a tenth of a millisecond
Signature = tuple[str, ...]  # their grad_fn classes, breadth first


def near_loss(graph: Graph) -> list[int]:
    """In the order in which `capture.walk.nearest` meets them."""
    found = [source for source in graph.nodes[-1].inputs[:1] if source is not None]
    seen = set(found)
    for index in islice(found, NEAR):
        for source in graph.nodes[index].inputs:
            if source is not None and source not in seen:
                seen.add(source)
                found.append(source)
    return found[:NEAR]


def signature_of(graph: Graph) -> Signature:
    nodes = (graph.nodes[index] for index in near_loss(graph))
    return tuple("AccumulateGrad" if node.kind in LEAF_KINDS else node.name for node in nodes)


def which_loss(signature: Signature) -> Signature:
    """The last few ops tell one loss from another, whatever path the data takes through the model."""
    return signature[:5]
