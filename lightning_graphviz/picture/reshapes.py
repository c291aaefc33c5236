"""Reshapes get no box of their own: each rides with a neighbouring op."""

from collections.abc import Mapping

from ..values.graph import Graph
from ..values.nodes import Node
from ..values.ops import RESHAPES, op_name
from .marks import Marks

_RIDERS = RESHAPES | {"T", "Squeeze", "Unsqueeze"}
_TRANSPOSES = frozenset({"Transpose", "Permute"})
_FEW_OPS = 40  # among more, transposes ride too


class Reshapes:
    """`origin` has, for each that rides, the node whose values it passes on. `riding_with` is by host."""

    def __init__(self, graph: Graph, weights: Mapping[int, int], marks: Marks) -> None:
        self._graph = graph
        self.origin = self._origins(weights, marks)
        self.riding_with: dict[int, list[int]] = {}
        takers = self._takers() if self.origin else {}
        for rider, origin in self.origin.items():
            self.riding_with.setdefault(takers.get(rider, origin), []).append(rider)

    def transposes_with(self, host: int) -> list[Node]:
        """Those of its own module. Unlike a view, they tell two blocks apart."""
        nodes = self._graph.nodes
        riders = (nodes[rider] for rider in self.riding_with.get(host, ()))
        return [rider for rider in riders if rider.call == nodes[host].call and op_name(rider.name) in _TRANSPOSES]

    def _origins(self, weights: Mapping[int, int], marks: Marks) -> dict[int, int]:
        nodes = self._graph.nodes
        names = _RIDERS | _TRANSPOSES if self._graph.ops > _FEW_OPS else _RIDERS
        reshapes = {i for i, node in enumerate(nodes) if node.kind == "op" and op_name(node.name) in names}
        working = self._calls_with_other_ops(reshapes)  # a module that only reshapes, as Flatten does, keeps its box
        origins: dict[int, int] = {}
        for index in sorted(reshapes - weights.keys()):
            node = nodes[index]
            source = node.inputs[0] if len(node.inputs) == 1 else None
            if (
                source is not None
                and node.call in working
                and marks.nodes.get(index) in (None, marks.nodes.get(source))
            ):
                origins[index] = origins.get(source, source)
        return origins

    def _calls_with_other_ops(self, reshapes: set[int]) -> set[int]:
        graph = self._graph
        calls = {0} | {node.call for i, node in enumerate(graph.nodes) if node.kind == "op" and i not in reshapes}
        for index in reversed(range(len(graph.calls))):  # a call comes after its parent
            if index in calls:
                calls.add(graph.calls[index].parent)
        return calls

    def _takers(self) -> dict[int, int]:
        """For those that prepare the input of one op of their own module, that op."""
        nodes, consumers = self._graph.nodes, self._graph.consumers()
        takers: dict[int, int] = {}
        for rider in reversed(self.origin):
            if len(consumers[rider]) == 1:
                (consumer,) = consumers[rider]
                taker = takers.get(consumer) if consumer in self.origin else consumer
                if taker is not None and nodes[taker].kind == "op" and nodes[taker].call == nodes[rider].call:
                    takers[rider] = taker
        return takers
