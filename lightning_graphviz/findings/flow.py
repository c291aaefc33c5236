"""A graph's measured flow as plain numbers."""

import math

from ..values.graph import Graph

Flow = dict[int, list[float | None]]  # for each op that ran, the size of the gradient that it sent to each input


def flow_of(graph: Graph) -> Flow:
    measured = graph.measured.flow if graph.measured else ()
    return {
        index: [math.nan if isinstance(size, str) else size for size in sent]
        for index, sent in enumerate(measured)
        if sent
    }


def received(graph: Graph, flow: Flow) -> list[list[float]]:
    """The gradient sizes that each node got from its consumers."""
    sizes: list[list[float]] = [[] for _ in graph.nodes]
    for index, node in enumerate(graph.nodes):
        for source, size in zip(node.inputs, [1.0] if node.kind == "output" else flow.get(index, ())):
            if source is not None and size is not None:
                sizes[source].append(size)
    return sizes
