"""One graph, as a comparison sees it."""

from collections import Counter
from functools import cached_property

from msgspec.structs import replace

from ..values.fingerprint import Core
from ..values.graph import Graph, Node
from ..values.inferred_modules import with_modules
from ..values.ops import op_name
from ..values.repeats import Stretch, find_repeats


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

    def is_lone_add(self, index: int) -> bool:
        """An Add of a constant: what is left of a layer's bias when it is frozen."""
        return self.labels[index] == "Add" and len(self.inputs[index]) == 1

    def weights(self, index: int) -> list[int]:
        """The leaves that an op takes, straight or transposed."""
        inputs, labels = self.inputs, self.labels
        sources = (inputs[s][0][0] if labels[s] == "T" and inputs[s] else s for s, _ in inputs[index])
        return [source for source in sources if labels[source] == "leaf"]

    @cached_property
    def loops(self) -> dict[int, Stretch]:
        """The loop that each op lies in, if any."""
        ops = [index for index, label in self.labels.items() if label != "leaf"]
        repeats = find_repeats([self.labels[index] for index in ops])
        return {index: loop for loop in repeats if loop.turns >= 3 for index in ops[loop.start : loop.stop]}

    def title(self, index: int) -> str:
        """What a sentence calls a node."""
        label = self.labels[index]
        if label == "Matmul":
            return "Linear" if self.weights(index) else label
        return op_name(self.nodes[index].name) if self.nodes[index].kind == "op" else label

    @cached_property
    def op_counts(self) -> Counter[int]:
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
            if wire and self.labels[wire.node] == "Matmul" and nodes[index].call == nodes[wire.node].call != 0:
                shown[wire.node] = replace(nodes[wire.node], shapes=nodes[index].shapes)
        return shown

    @cached_property
    def times_called(self) -> Counter[str]:
        return Counter(call.path for call in self.graph.calls)

    @cached_property
    def _subtrees(self) -> dict[int, range]:
        """In the tree that hangs each node under its deepest input, the preorder numbers of each subtree."""
        parents: dict[int, int] = {}
        depths = {-1: 0}
        for index, inputs in self.inputs.items():
            ops = (source for source, _ in inputs if self.labels[source] != "leaf")
            parents[index] = max(ops, key=depths.__getitem__, default=-1)
            depths[index] = depths[parents[index]] + 1
        sizes = Counter(parents.keys())
        for index in reversed(parents):
            sizes[parents[index]] += sizes[index]
        subtrees, next_number = {}, {-1: 0}
        for index, above in parents.items():
            subtrees[index] = range(next_number[above], next_number[above] + sizes[index])
            next_number[above] += sizes[index]
            next_number[index] = subtrees[index].start + 1
        return subtrees

    def feeds(self, start: int, end: int) -> bool:
        """Is `end` computed from `start`? The usual answers need no search, as a skip may span the whole graph."""
        if start == end or not self.consumers[start] or self.consumers[start][0][0] > end:
            return False
        if self._subtrees[end].start in self._subtrees[start]:
            return True
        seen, stack = set[int](), [end]
        while stack and start not in seen:
            fresh = {source for source, _ in self.inputs[stack.pop()] if source >= start} - seen
            seen |= fresh
            stack += fresh
        return start in seen

    @cached_property
    def callers(self) -> set[int]:
        """The calls that made further calls."""
        return {call.parent for call in self.graph.calls}

    @cached_property
    def ops_of_call(self) -> Counter[int]:
        return Counter(self.graph.nodes[index].call for index in self.labels if self.nodes[index].kind == "op")
