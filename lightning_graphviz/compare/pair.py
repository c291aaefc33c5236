"""A graph as a comparison sees it, and two matched graphs with the places where they differ."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from ..values import paths
from ..values.fingerprint import LEAF, Core, Edge
from ..values.graph import Graph
from ..values.inferred_modules import weights, with_modules
from ..values.nodes import Call, Term
from ..values.opaque import Opaque
from ..values.ops import op_name
from ..values.term_ops import term_of_ops, unnamed_terms
from .grouping import connected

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
    def consumers(self) -> dict[int, list[int]]:
        """The nodes that take each node, once for each edge."""
        consumers: dict[int, list[int]] = {index: [] for index in self.labels}
        for index, sources in self.core.sources.items():
            for source in sources:
                if source is not None:
                    consumers[source].append(index)
        return consumers

    def neighbours(self, index: int) -> list[int]:
        return [*self.inputs(index), *self.consumers[index]]

    def first_takers(self, unpaired: list[int], shared_node: Callable[[int], int]) -> dict[int, int | None]:
        """For each of all the unpaired nodes, the earliest paired op that it leads to, by its shared number."""
        takers: dict[int, int | None] = {}
        for node in reversed(unpaired):
            found = (takers[c] if c in takers else shared_node(c) for c in self.consumers[node])
            takers[node] = min((taker for taker in found if taker is not None), default=None)
        return takers

    def weights(self, index: int) -> list[int]:
        """The leaves that an op takes, straight or transposed."""
        leaves = []
        for source in self.inputs(index):
            behind = self.inputs(source) if self.labels[source] == "T" else [source]
            leaves += [node for node in behind if self.labels[node] == LEAF]
        return leaves

    @cached_property
    def _placed(self) -> Graph:
        return with_modules(self.graph)

    @cached_property
    def calls(self) -> tuple[Call, ...]:
        """Recorded or inferred."""
        return self._placed.calls

    def call(self, index: int) -> int:
        return self._placed.nodes[index].call

    def path(self, index: int) -> str:
        """Of the module that made a node."""
        return self.calls[self.call(index)].path

    def place(self, index: int) -> str:
        """A leaf's name, or an op's module."""
        return self.nodes[index].name if self.labels[index] == LEAF else self.path(index)

    @cached_property
    def region_of(self) -> dict[int, int]:
        """For each op of compiled or checkpointed code that was opened, the call that is marked as such."""
        regions: dict[int, int] = {}
        for index, call in enumerate(self.graph.calls):
            if call.region or call.parent in regions:
                regions[index] = regions.get(call.parent, index)
        if not regions:
            return {}
        ops = (index for index in self.labels if self.nodes[index].kind == "op")
        return {op: regions[self.call(op)] for op in ops if self.call(op) in regions}

    def hidden_by(self, op: int) -> Opaque | None:
        """What hid an op from autograd, if it lies in code that was opened."""
        how = self.graph.calls[self.region_of[op]].region if op in self.region_of else None
        return next((why for why in Opaque if why.adjective == how), None)

    @cached_property
    def active(self) -> set[str]:
        """The modules and parameters that have a part in the graph, and all above them."""
        called = [call.path for call in self.graph.calls]
        aliases = [alias for leaf in self.core.leaves for alias in self.nodes[leaf].aliases]
        return {""} | paths.with_ancestors([*called, *self.leaf_named, *aliases])

    @cached_property
    def times_called(self) -> Counter[str]:
        return Counter(call.path for call in self.graph.calls[1:])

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
            return "Linear" if self.weights(index) or self.calls[self.call(index)].kind == "Linear" else label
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
                titles["call", call] = self.calls[call].kind
            else:
                titles[index] = self.title(index)
        return tuple(titles.values())

    @cached_property
    def _ops_of_plain_calls(self) -> dict[int, int]:
        """How many ops each call made, for recorded modules of a known class that have no submodules."""
        if not self.recorded:
            return {}
        holders = {"", *(paths.parent(path) for path, _ in self.graph.model.modules)}
        counts = Counter(self.nodes[index].call for index in self.labels if self.nodes[index].kind == "op")
        calls = self.graph.calls
        return {call: count for call, count in counts.items() if calls[call].kind and calls[call].path not in holders}


_NO_PARTNER = -1


class Rewiring(NamedTuple):
    """How the inputs of a matched op differ."""

    lost: list[Edge]  # from old nodes
    gained: list[Edge]  # from new nodes


class Hunk(NamedTuple):
    """Nodes that came or went and touch each other, with the matched ops that take from them."""

    removed: list[int]  # old nodes
    added: list[int]  # new nodes
    takers: list[int]  # old nodes


class Pair:
    """Two graphs that stand for the same loss. `pairs` maps old nodes to new ones, and `back` the other way.

    Ties are broken by the running order of the `leading` side, so that swapping the sides gives the mirror image.
    """

    def __init__(self, old: Side, new: Side, pairs: dict[int, int], leading: SideName = "new") -> None:
        self.old, self.new, self.pairs, self.leading = old, new, pairs, leading
        self.title = new.graph.name or old.graph.name

    def swapped(self) -> Pair:
        return Pair(self.new, self.old, self.back, "old" if self.leading == "new" else "new")

    @property
    def is_on_both_sides(self) -> bool:
        return bool(self.old.nodes and self.new.nodes)

    @cached_property
    def back(self) -> dict[int, int]:
        return dict(zip(self.pairs.values(), self.pairs))

    @cached_property
    def removed(self) -> list[int]:
        return [a for a in self.old.labels if a not in self.pairs]

    @cached_property
    def added(self) -> list[int]:
        return [b for b in self.new.labels if b not in self.back]

    @cached_property
    def rewired(self) -> dict[int, Rewiring]:
        """By old node."""
        old, new = self.old.core, self.new.core
        partner: dict[Any, int] = dict.fromkeys(self.removed, _NO_PARTNER) | self.pairs  # None stays None
        suspects = [
            a
            for a, b in self.pairs.items()
            if tuple(map(partner.get, old.sources[a])) != new.sources[b] or old.slots.get(a) != new.slots.get(b)
        ]
        rewirings = {a: self._rewiring(a) for a in sorted(suspects)}
        return {a: rewiring for a, rewiring in rewirings.items() if rewiring.lost or rewiring.gained}

    @cached_property
    def unlike(self) -> list[tuple[int, int]]:
        """The partners that differ in a shape, an attribute or a constant, in the old running order."""
        unlike = []
        for a, b in self.pairs.items():
            was, now = self.old.nodes[a], self.new.nodes[b]
            if was.shapes != now.shapes or was.attrs != now.attrs or was.constant != now.constant:
                unlike.append((a, b))
        return sorted(unlike)

    def _rewiring(self, a: int) -> Rewiring:
        unexplained = Counter(self.new.core.edges(self.pairs[a]))
        lost = []
        for source, slot, at in self.old.core.edges(a):
            twin = self.pairs.get(source, _NO_PARTNER), slot, at
            if unexplained[twin]:
                unexplained[twin] -= 1
            else:
                lost.append((source, slot, at))
        return Rewiring(lost, list(unexplained.elements()))

    @cached_property
    def hunks(self) -> list[Hunk]:
        # Old nodes go by their index here, and new ones by its complement, which is negative.
        links = []
        for a in self.removed:
            links += [(a, source) for source in self.old.inputs(a) if source not in self.pairs]
        for b in self.added:
            links += [(~b, ~source) for source in self.new.inputs(b) if source not in self.back]
        for taker, (lost, gained) in self.rewired.items():
            links += [(taker, source) for source, _, _ in lost if source not in self.pairs]
            links += [(taker, ~source) for source, _, _ in gained if source not in self.back]
        hunks = []
        for nodes in connected([*self.removed, *self.rewired, *(~b for b in self.added)], links):
            removed = [a for a in nodes if a >= 0 and a not in self.pairs]
            hunks.append(Hunk(removed, [~b for b in nodes if b < 0], [a for a in nodes if a in self.pairs]))
        return hunks
