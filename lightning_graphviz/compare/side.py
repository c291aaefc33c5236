"""One graph, as a comparison sees it."""

from collections import Counter
from functools import cached_property

from msgspec.structs import replace

from ..canonical import Core
from ..graph import Graph, Node
from ..inference import with_modules
from ..ops import op_name


class Side:
    """`exact` is False if either graph came from a DOT file, so that both leave out the same."""

    def __init__(self, graph: Graph, exact: bool) -> None:
        self.recorded = len(graph.calls) > 1
        self.graph = with_modules(graph)
        self.nodes = graph.nodes
        self.core = Core(graph, exact)
        self.labels = self.core.labels
        self.edges = {index: self.core.edges(index) for index in self.labels}
        self.inputs = {index: [(source, at) for source, _, at in edges] for index, edges in self.edges.items()}
        self.consumers: dict[int, list[tuple[int, int]]] = {index: [] for index in self.labels}
        for index, inputs in self.inputs.items():
            for source, at in inputs:
                self.consumers[source].append((index, at))
        self.leaf_named = {graph.nodes[leaf].name: leaf for leaf in self.core.leaves if graph.nodes[leaf].name}

    def path(self, index: int) -> str:
        return self.graph.call_of(self.graph.nodes[index]).path

    def title(self, index: int) -> str:
        """What a sentence calls a node."""
        label = self.labels[index]
        if label == "Matmul":
            sources = (
                self.inputs[s][0][0] if self.labels[s] == "T" and self.inputs[s] else s for s, _ in self.inputs[index]
            )
            return "Linear" if any(self.labels[source] == "leaf" for source in sources) else label
        return op_name(self.nodes[index].name) if self.nodes[index].kind == "op" else label

    @cached_property
    def weight(self) -> Counter[int]:
        """How many of the graph's ops each node stands for: itself, and those left out behind it."""
        weight: Counter[int] = Counter()
        for index, node in enumerate(self.nodes):
            if node.kind == "op":
                weight[index if index in self.labels else (self.core.stand_ins[index] or (-1,))[0]] += 1
        return weight

    @cached_property
    def shown(self) -> dict[int, Node]:
        """Each node, with the shape that it has after the reshapes that its own module does next."""
        nodes = self.graph.nodes
        shown = {index: nodes[index] for index in self.labels}
        for index, wire in self.core.stand_ins.items():
            if wire and self.labels[wire[0]] == "Matmul" and nodes[index].call == nodes[wire[0]].call != 0:
                shown[wire[0]] = replace(nodes[wire[0]], shapes=nodes[index].shapes)
        return shown

    @cached_property
    def callers(self) -> set[int]:
        """The calls that made further calls."""
        return {call.parent for call in self.graph.calls}

    @cached_property
    def ops_of_call(self) -> Counter[int]:
        return Counter(self.graph.nodes[index].call for index in self.labels if self.nodes[index].kind == "op")
