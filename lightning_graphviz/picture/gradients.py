"""The gradients of one loss, as its picture shows them."""

import math
from collections.abc import Iterable, Sequence

from ..values.base import Size, numel
from ..values.graph import Graph, Parameter
from ..values.nodes import Node

_MOST_ELEMENTS = 10**30  # a shape comes from a file, and a larger count may not fit a float


def _number(size: Size) -> float:
    return math.inf if isinstance(size, str) else size


def _own_norms(graph: Graph, reached: set[str]) -> dict[str, Size]:
    if graph.measured:
        return {gradient.parameter: gradient.norm for gradient in graph.measured.gradients}
    # The first release kept one figure for all losses. It can be this loss's only where this loss reaches.
    return {p.name: p.gradient for p in graph.model.parameters if p.gradient is not None and p.name in reached}


class Gradients:
    def __init__(self, graph: Graph) -> None:
        self._nodes = graph.nodes
        in_graph = {node.name for node in graph.nodes if node.kind == "parameter"}
        self._norms = _own_norms(graph, in_graph)
        self.reached = in_graph | self._norms.keys()  # a checkpointed block reaches its parameters out of sight
        self._flow = graph.measured.flow if graph.measured else ()
        self.discarded = frozenset(graph.measured.discarded if graph.measured else ())

    def of_parameters(self, parameters: Iterable[Parameter]) -> float | None:
        """The root mean square over all their elements."""
        measured = [parameter for parameter in parameters if parameter.name in self._norms]
        if not measured:
            return None
        norm = math.hypot(*(_number(self._norms[parameter.name]) for parameter in measured))
        elements = sum(numel(parameter.shape) for parameter in measured)
        return norm / math.sqrt(min(max(1, elements), _MOST_ELEMENTS))

    def passed_back(self, members: Sequence[int]) -> float | None:
        """The mean absolute value of the gradients that some nodes send to their inputs from elsewhere.

        What arrives at a node would not do: it is a sum over edges, of which only each edge's norm is known.
        """
        if not self._flow:
            return None
        inside, total, elements = set(members), 0.0, 0
        for index in members:
            node = self._nodes[index]
            for position, (source, norm) in enumerate(zip(node.inputs, self._flow[index])):
                if source is None or source in inside or norm is None:
                    continue
                if count := _elements(self._nodes[source], node.slot_of(position)):
                    total += _number(norm)
                    elements += count
        return total / min(elements, _MOST_ELEMENTS) if elements else None


def _elements(node: Node, slot: int) -> int:
    """Of one of its outputs; 0 if that is not known."""
    return numel(node.shapes[slot]) if slot < len(node.shapes) else 0
