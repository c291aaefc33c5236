"""Edits to a graph's ops, gathered under the old indices and applied at once."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from ...values.base import Shape
from ...values.graph import Graph
from ...values.nodes import Gradless, Node
from ...values.ops import op_name


class NodeOutput(NamedTuple):
    """One of a node's outputs."""

    node: int
    slot: int


Wire = NodeOutput | None  # None carries no gradient


def wires_of(node: Node) -> list[Wire]:
    slots = node.slots or (0,) * len(node.inputs)
    return [None if source is None else NodeOutput(source, slot) for source, slot in zip(node.inputs, slots)]


def wired(node: Node, wires: Iterable[Wire]) -> Node:
    wires = list(wires)
    slots = tuple(wire.slot if wire else 0 for wire in wires)
    return replace(node, inputs=tuple(wire.node if wire else None for wire in wires), slots=slots if any(slots) else ())


def is_masking(node: Node) -> bool:
    """Could it be a dropout? Without a fused kernel, that is a product with a tensor that has no gradient."""
    if node.name == "MulBackward0":
        return None in node.inputs and node.constant is None
    return op_name(node.name) == "Dropout"


class Draft:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes = graph.nodes
        self.names = {node.name for node in graph.nodes if node.kind == "op"}
        self._replaced: dict[int, Node] = {}
        self._inserted: dict[int, dict[int, Node]] = {}  # before an old index, each under an index of its own
        self._next_index = len(graph.nodes)
        self._absorbed: dict[int, int] = {}  # the op that each has become a part of
        self._slots: dict[NodeOutput, int] = {}  # which output of that op an old output has become

    def named(self, names: Collection[str]) -> Iterator[tuple[int, Node]]:
        if not self.names.isdisjoint(names):
            yield from ((index, node) for index, node in enumerate(self.nodes) if node.name in names)

    def op(self, wire: Wire) -> str:
        """The name of the op that gives a value; empty for a leaf, or for a value without a gradient."""
        return op_name(self.nodes[wire.node].name) if wire and self.nodes[wire.node].kind == "op" else ""

    def argument(self, wire: NodeOutput, position: int = 0) -> Wire:
        wires = wires_of(self.nodes[wire.node])
        return wires[position] if position < len(wires) else None

    def before(self, wire: Wire, ops: Collection[str]) -> Wire:
        """The value before any of these ops were applied to it."""
        while wire and self.op(wire) in ops:
            wire = self.argument(wire)
        return wire

    def shape(self, wire: NodeOutput) -> Shape | None:
        return self.nodes[wire.node].shape_at(wire.slot)

    def dtype(self, wire: Wire) -> str:
        return "".join(self.nodes[wire.node].dtypes[wire.slot : wire.slot + 1]) if wire else ""

    @cached_property
    def consumers(self) -> list[list[int]]:
        return self.graph.consumers()

    def put(self, index: int, node: Node) -> None:
        self._replaced[index] = node

    def insert(self, node: Node, before: int) -> NodeOutput:
        self._inserted.setdefault(before, {})[self._next_index] = node
        self._next_index += 1
        return NodeOutput(self._next_index - 1, 0)

    def merge(self, indices: Collection[int], node: Node, slots: dict[NodeOutput, int] | None = None) -> None:
        """`node` takes the place of the last of these ops, and all that they saved."""
        last = max(indices)
        saved = {storage for index in indices for storage in self.nodes[index].saved}
        self.put(last, replace(node, saved=tuple(sorted(saved))))
        self._absorbed.update((index, last) for index in indices if index != last)
        self._slots.update(slots or {})

    def after_merges(self, wire: NodeOutput) -> NodeOutput:
        return NodeOutput(self._absorbed.get(wire.node, wire.node), self._slots.get(wire, wire.slot))

    def finish(self) -> Graph:
        if not self._replaced:
            return self.graph
        kept = dict(self._kept())
        places = {index: place for place, index in enumerate(kept)}
        places.update({index: places[host] for index, host in self._absorbed.items()})

        def moved(wire: Wire) -> Wire:
            return wire and NodeOutput(places[wire.node], self._slots.get(wire, wire.slot))

        nodes: Iterable[Node] = kept.values()
        if self._absorbed or self._inserted or self._slots:
            nodes = (wired(node, map(moved, wires_of(node))) for node in nodes)
        terms = tuple(replace(term, nodes=tuple(places[node] for node in term.nodes)) for term in self.graph.terms)
        varying = self.graph.varying and tuple(sorted({places[node] for node in self.graph.varying}))
        bare = replace(self.graph, measured=None, regions=(), gradless=Gradless())
        return replace(bare, nodes=tuple(nodes), terms=terms, varying=varying)

    def _kept(self) -> Iterator[tuple[int, Node]]:
        for index, node in enumerate(self.nodes):
            if index in self._inserted:
                yield from self._inserted[index].items()
            if index not in self._absorbed:
                yield index, self._replaced.get(index, node)
