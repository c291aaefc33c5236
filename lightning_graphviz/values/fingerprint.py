"""What counts when two graphs are called the same, and the fingerprint of that.

The core of a graph leaves out what varies between equal runs or between torch versions: reshapes,
casts, activation shapes, the order of independent statements, and how a bias gets added.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from hashlib import blake2b
from typing import NamedTuple

from .graph import LEAF_KINDS, Attrs, Capture, Graph, Node
from .ops import CAST, MATMULS, RESHAPES, is_extent, op_name


class Output(NamedTuple):
    """One of a node's outputs."""

    node: int
    slot: int


Wire = Output | None  # what an argument takes; None carries no gradient

_COMMUTATIVE = frozenset({"Add", "Mul", "Maximum", "Minimum", "Dot"})
_ALIASES = {"Threshold": "Relu", **dict.fromkeys(MATMULS, "Matmul")}
_DEFAULTS = (("alpha", 1), ("beta", 1))


class Core:
    """The nodes that count, under their indices in the graph: leaves first, then in running order."""

    def __init__(self, graph: Graph, exact: bool) -> None:
        self.graph = graph
        self.exact = exact
        self.labels = {i: "leaf" for i, node in enumerate(graph.nodes) if node.kind in LEAF_KINDS}
        self.leaves = list(self.labels)
        self.wires: dict[int, list[Wire]] = {leaf: [] for leaf in self.leaves}
        self.stand_ins: dict[int, Wire] = {}  # for each node left out, what its consumers get instead
        self.casts = 0
        self._uses = [len(consumers) for consumers in graph.consumers()]
        for index, node in enumerate(graph.nodes):
            if node.kind == "op":
                self._add_op(index, node)
            elif node.kind == "output" and any(wires := self._wires(node)[:1]):
                self.labels[index], self.wires[index] = "output", wires
            elif node.kind not in LEAF_KINDS:
                self.stand_ins[index] = None

    def _wires(self, node: Node) -> list[Wire]:
        wires: list[Wire] = []
        for position, source in enumerate(node.inputs):
            if source is None or source in self.stand_ins:
                wires.append(None if source is None else self.stand_ins[source])
            else:
                counted = self.exact and node.slots and self.labels[source] != "Unbind"
                wires.append(Output(source, node.slots[position] if counted else 0))
        return wires

    def _add_op(self, index: int, node: Node) -> None:
        name, wires = op_name(node.name), self._wires(node)
        if len(wires) == 1 and self._is_transparent(name, node):
            self.stand_ins[index] = wires[0]
            self.casts += name == CAST and node.dtypes != self._input_dtypes(node)
        elif not (name == "Add" and self._fold_bias(index, node, wires)):
            if name == "Addmm":
                wires = [*wires[1:], *wires[:1]]
            self.labels[index], self.wires[index] = _ALIASES.get(name, name), wires

    def _input_dtypes(self, node: Node) -> tuple[str, ...]:
        source, slot = node.inputs[0], node.slots[0] if node.slots else 0
        return () if source is None else self.graph.nodes[source].dtypes[slot : slot + 1]

    def _is_transparent(self, name: str, node: Node) -> bool:
        if name == "Slice":  # torch drops `[:n]` when n is the whole length
            attrs = dict(node.attrs)
            end = attrs.get("end")
            from_end = isinstance(end, int) and end < 0
            return not self.exact or not (attrs.get("start") or from_end or attrs.get("step", 1) != 1)
        return name in RESHAPES or name == CAST or (name == "Copy" and not self.exact)

    def _fold_bias(self, index: int, node: Node, wires: list[Wire]) -> bool:
        """`x @ w + b` is one op or two, by version and by memory layout. Make it one."""
        if len(wires) != 2 or dict(node.attrs).get("alpha", 1) != 1:
            return False
        for source, layer, bias in zip(node.inputs, wires, reversed(wires)):
            if source is None or layer is None or self.labels[layer.node] not in ("Matmul", "Convolution"):
                continue
            if self._is_bias(bias, layer.node, source) and self._only_use(layer.node, source):
                self.wires[layer.node][2:] = [bias]
                self.stand_ins[index] = layer
                return True
        return False

    def _is_bias(self, bias: Wire, layer: int, last: int) -> bool:
        """`last` is the op that hands the layer's result to the Add. A layer takes an input, a weight and a bias."""
        taken = self.wires[layer]
        if bias is None:  # a frozen Linear, as torch computes it for an input that is not contiguous
            names = [op_name(self.graph.nodes[at].name) for at in (layer, last)]
            return names in (["Mm", "UnsafeView"], ["Bmm", "UnsafeView"]) and taken[1:] == [None]
        return self._is_vector(bias.node, before=layer) and not any(taken[2:])

    def _is_vector(self, index: int, before: int) -> bool:
        """A leaf of rank 1; or a piece of one, as attention splits its biases."""
        is_piece = self.labels[index] in ("Split", "SplitWithSizes") and index < before
        if is_piece and (whole := next(iter(self.wires[index]), None)):
            index = whole.node
        return self.labels[index] == "leaf" and len(self.graph.nodes[index].shape or ()) == 1

    def _only_use(self, first: int, last: int | None) -> bool:
        """Does one chain lead from `first` to `last`, and nothing else take from it?"""
        while last is not None and last != first and self._uses[last] == 1:
            last = self.graph.nodes[last].inputs[0]
        return last == first and self._uses[first] == 1

    def is_ordered(self, index: int) -> bool:
        return self.exact and self.labels[index] not in _COMMUTATIVE

    def edges(self, index: int) -> list[tuple[int, int, int]]:
        """Source, its output, and the argument's position (-1 where that does not count)."""
        ordered = self.is_ordered(index)
        return [(*wire, at if ordered else -1) for at, wire in enumerate(self.wires[index]) if wire]

    def settings(self, index: int) -> Attrs:
        """The attributes that the code chose, rather than the data."""
        node, label = self.graph.nodes[index], self.labels[index]
        if not node.attrs:
            return ()
        return tuple(
            (name, value)
            for name, value in node.attrs
            if not is_extent(label, name) and not (label == "Matmul" and (name, value) in _DEFAULTS)
        )

    @property
    def dtypes(self) -> list[str]:
        floats = {dtype for node in self.graph.nodes if node.kind == "op" for dtype in node.dtypes}
        return sorted(floats - {""})


def digest(parts: Iterable[bytes]) -> bytes:
    return blake2b(b"\0".join(parts), digest_size=8).digest()


class Hashes(NamedTuple):
    ancestry: dict[int, bytes]  # of a node and all that feeds it
    context: dict[int, bytes]  # of that, and all that it feeds


def hashes(edges: dict[int, list[tuple[int, int, int]]], label: Callable[[int], object]) -> Hashes:
    """Hashes that do not depend on how nodes are numbered. `edges` lists each node after its sources."""
    ancestry: dict[int, bytes] = {}
    for index, incoming in edges.items():
        parts = sorted(b"%b%d,%d" % (ancestry[source], slot, at) for source, slot, at in incoming)
        ancestry[index] = digest([ascii(label(index)).encode(), *parts])
    context: dict[int, bytes] = {}
    feeds: dict[int, list[bytes]] = {}
    for index in reversed(edges):
        context[index] = own = digest([ancestry[index], *sorted(feeds.pop(index, ()))])
        for source, _, at in edges[index]:
            feeds.setdefault(source, []).append(b"%b%d" % (own, at))
    return Hashes(ancestry, context)


def _one_spelling(core: Core) -> dict[tuple[str, Attrs], Attrs]:
    """The settings for each op name and attributes. Beside an `x**2`, a `y**2.0` counts as `y**2`.

    A graph that has only `2.0` keeps it, so that fingerprints which users have stored stay valid.
    """
    chosen: dict[tuple[str, Attrs], Attrs] = {}
    for index in core.labels:
        node, settings = core.graph.nodes[index], core.settings(index)
        other = chosen.setdefault((node.name, node.attrs), settings)
        if settings and ascii(settings) < ascii(other):
            chosen[node.name, node.attrs] = settings
    return chosen


def graph_fingerprint(graph: Graph) -> str:
    core = Core(graph, graph.exact)
    settings = _one_spelling(core)

    def label(index: int) -> object:
        node = graph.nodes[index]
        if node.kind in LEAF_KINDS:
            return (node.name, node.shape if node.kind == "parameter" else None)
        return (core.labels[index], settings[node.name, node.attrs] if graph.exact else ())

    context = hashes({index: core.edges(index) for index in core.labels}, label).context
    return digest([ascii((core.dtypes, core.casts)).encode(), *sorted(context.values())]).hex()


def capture_fingerprint(capture: Capture) -> str:
    """Where a capture says no more than its one graph, the two have one fingerprint."""
    reached = {node.name for graph in capture.graphs for node in graph.nodes if node.kind == "parameter"}
    optimizers = capture.model.optimizers or ()
    facts = sorted(
        ascii((p.name, p.shape, p.trainable, sorted(optimizers[index] for index in p.optimizers)))
        for p in capture.model.parameters
        if p.name not in reached or p.optimizers
    )
    parts = sorted(graph.fingerprint for graph in capture.graphs) + facts
    return parts[0] if len(parts) == 1 else digest(part.encode() for part in parts).hex()
