"""One graph, as a comparison sees it. Most of a large graph is never asked about, so most is worked out late."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from msgspec.structs import replace

from ..values import paths
from ..values.fingerprint import LEAF, Core
from ..values.graph import Graph
from ..values.inferred_modules import Calls, module_calls, weights
from ..values.nodes import Term
from ..values.ops import op_name
from ..values.term_ops import term_of_ops, unnamed_terms
from .consumers import Consumers

SideName = Literal["old", "new"]


class Side:
    """`exact` is False if either graph came from a DOT file, so that both leave out the same."""

    def __init__(self, graph: Graph, exact: bool) -> None:
        self.graph, self.nodes = graph, graph.nodes
        self.recorded = len(graph.calls) > 1  # or else its modules are inferred
        self.core = Core(graph.nodes, exact)
        self.labels = self.core.labels
        self.leaf_named = {graph.nodes[leaf].name: leaf for leaf in self.core.leaves if graph.nodes[leaf].name}

    def inputs(self, index: int) -> list[int]:
        """The nodes that it takes a gradient to."""
        return [source for source in self.core.sources[index] if source is not None]

    @cached_property
    def consumers(self) -> Consumers:
        return Consumers(self.core)

    def weights(self, index: int) -> list[int]:
        """The leaves that an op takes, straight or transposed."""
        leaves = []
        for source in self.inputs(index):
            behind = self.inputs(source) if self.labels[source] == "T" else [source]
            leaves += [node for node in behind if self.labels[node] == LEAF]
        return leaves

    @cached_property
    def calls(self) -> Calls:
        return module_calls(self.graph)

    def call(self, index: int) -> int:
        return self.calls.of_node[index]

    def path(self, index: int) -> str:
        """Of the module that made a node."""
        return self.calls.calls[self.call(index)].path

    @cached_property
    def active(self) -> set[str]:
        """The modules and parameters that have a part in the graph, and all above them."""
        called = [call.path for call in self.graph.calls]
        aliases = [alias for leaf in self.core.leaves for alias in self.nodes[leaf].aliases]
        return {""} | paths.with_ancestors([*called, *self.leaf_named, *aliases])

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        return self.graph.terms or unnamed_terms(self.graph)

    @cached_property
    def term_of(self) -> dict[int, int]:
        """For each op of the loss's arithmetic, the index of its term, or `SUM`."""
        if len(self.terms) < 2:
            return {}
        owners = term_of_ops(replace(self.graph, terms=self.terms), weights(self.graph))
        return {index: term for index, term in owners.items() if index in self.labels}

    def title(self, index: int) -> str:
        """What a sentence calls a node."""
        label, node = self.labels[index], self.nodes[index]
        if label == "Matmul":
            return "Linear" if self.weights(index) or self._kind(self.call(index)) == "Linear" else label
        return op_name(node.name) if node.kind == "op" else node.kind

    def titles(self, nodes: Iterable[int]) -> tuple[str, ...]:
        """One for each node; or `Dropout`, for all ops of a module whose ops would say less."""
        nodes = sorted(nodes)
        ops = Counter(self.call(index) for index in nodes if self.nodes[index].kind == "op")
        titles: dict[object, str] = {}
        for index in nodes:
            call = self.call(index)
            says_little = ops[call] > 1 or self.labels[index] == "Mul"
            if says_little and ops[call] == self._ops_of_plain_calls.get(call):
                titles["call", call] = self._kind(call)
            else:
                titles[index] = self.title(index)
        return tuple(titles.values())

    def _kind(self, call: int) -> str:
        return self.calls.calls[call].kind

    @cached_property
    def _ops_of_plain_calls(self) -> dict[int, int]:
        """How many ops each call made, for recorded modules of a known class that have no submodules."""
        if not self.recorded:
            return {}
        holders = {"", *(paths.parent(path) for path, _ in self.graph.model.modules)}
        counts = Counter(self.nodes[index].call for index in self.labels if self.nodes[index].kind == "op")
        calls = self.graph.calls
        return {call: count for call, count in counts.items() if calls[call].kind and calls[call].path not in holders}
