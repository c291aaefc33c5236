"""The fingerprint: a hash of a graph's core, which does not depend on the order of independent statements.

The core leaves out what varies between equal runs or between torch versions: reshapes, casts, activation shapes,
and how a bias gets added. It is built for each fingerprint and comparison, so the usual op takes a short path.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from hashlib import blake2b
from itertools import chain
from typing import NamedTuple

from .nodes import LEAF_KINDS, Attrs, Node
from .ops import CAST, MATMULS, RESHAPES, is_extent, op_name

LEAF, OUTPUT = "leaf", "output"  # the labels of what is no op
ANY_POSITION = -1

Sources = tuple[int | None, ...]  # the node that each argument takes; None carries no gradient
Edge = tuple[int, int, int]  # the source, which of its outputs, and the argument's position

_COMMUTATIVE = frozenset({"Add", "Mul", "Maximum", "Minimum", "Dot"})
_ALIASES = {"Threshold": "Relu", **dict.fromkeys(MATMULS, "Matmul")}
_MAY_BE_LEFT_OUT = RESHAPES | {CAST, "Slice", "Copy"}
_DEFAULTS = (("alpha", 1), ("beta", 1))


@lru_cache(maxsize=4096)
def _plain_label(grad_fn: str) -> str:
    """Of an op that always counts as it is; otherwise empty."""
    name = op_name(grad_fn)
    return "" if name in _MAY_BE_LEFT_OUT or name in ("Add", "Addmm") else _ALIASES.get(name, name)


class Core:
    """The nodes that count, under their indices in the graph: leaves first, then in running order."""

    def __init__(self, nodes: Sequence[Node], exact: bool) -> None:
        self.nodes = nodes
        self.exact = exact
        self.leaves = [index for index, node in enumerate(nodes) if node.kind in LEAF_KINDS]
        self.labels = dict.fromkeys(self.leaves, LEAF)
        self.sources: dict[int, Sources] = dict.fromkeys(self.leaves, ())
        self.slots: dict[int, tuple[int, ...]] = {}  # which output of each source; only where one is not the first
        self.stand_ins: dict[int, int | None] = {}  # for each node left out, what its consumers get instead
        self.casts: set[int] = set()  # the ops left out that change the dtype
        self._stand_in_slots: dict[int, int] = {}
        self._add_nodes()

    def _add_nodes(self) -> None:
        labels, sources, left_out = self.labels, self.sources, self.stand_ins.keys()
        for index, node in enumerate(self.nodes):
            if node.kind != "op":
                if node.kind not in LEAF_KINDS:
                    self._add_rim(index, node)
            elif (label := _plain_label(node.name)) and not node.slots and left_out.isdisjoint(node.inputs):
                labels[index], sources[index] = label, node.inputs
            else:
                self._add_op(index, node)

    def _add_op(self, index: int, node: Node) -> None:
        name = op_name(node.name)
        sources, slots = self._arguments(node)
        if name in _MAY_BE_LEFT_OUT and len(sources) == 1 and self._is_transparent(name, node):
            self.stand_ins[index] = sources[0]
            if slots:
                self._stand_in_slots[index] = slots[0]
            if name == CAST and node.dtypes != self._input_dtypes(node):
                self.casts.add(index)
        elif name != "Add" or not self._fold_bias(index, node, sources, slots):
            if name == "Addmm":  # the bias goes last, as in a convolution
                sources, slots = sources[1:] + sources[:1], slots[1:] + slots[:1]
            self.labels[index], self.sources[index] = _ALIASES.get(name, name), sources
            if slots:
                self.slots[index] = slots

    def _add_rim(self, index: int, node: Node) -> None:
        sources, slots = self._arguments(node)
        if node.kind != "output" or not sources or sources[0] is None:
            self.stand_ins[index] = None
            return
        self.labels[index], self.sources[index] = OUTPUT, sources[:1]
        if any(slots[:1]):
            self.slots[index] = slots[:1]

    def _arguments(self, node: Node) -> tuple[Sources, tuple[int, ...]]:
        """The sources, past the nodes left out; and their slots, or nothing if all are the first."""
        if self.stand_ins.keys().isdisjoint(node.inputs):
            if not node.slots or not self.exact:
                return node.inputs, ()
            if len(node.inputs) == 1 and (only := node.inputs[0]) is not None:
                return node.inputs, node.slots if node.slots[0] and self.labels[only] != "Unbind" else ()
        sources, slots = [], []
        for position, source in enumerate(node.inputs):
            if source is None:
                slot = 0
            elif source in self.stand_ins:
                slot = self._stand_in_slots.get(source, 0)
                source = self.stand_ins[source]
            else:
                slot = node.slots[position] if node.slots and self.exact and self.labels[source] != "Unbind" else 0
            sources.append(source)
            slots.append(slot)
        return tuple(sources), tuple(slots) if any(slots) else ()

    def _input_dtypes(self, node: Node) -> tuple[str, ...]:
        source, slot = node.inputs[0], node.slots[0] if node.slots else 0
        return () if source is None else self.nodes[source].dtypes[slot : slot + 1]

    def _is_transparent(self, name: str, node: Node) -> bool:
        if name == "Slice":  # torch drops `[:n]` when n is the whole length
            attrs = dict(node.attrs)
            end = attrs.get("end")
            from_end = isinstance(end, int) and end < 0
            return not self.exact or not (attrs.get("start") or from_end or attrs.get("step", 1) != 1)
        return name != "Copy" or not self.exact

    def _fold_bias(self, index: int, node: Node, sources: Sources, slots: tuple[int, ...]) -> bool:
        """`x @ w + b` is one op or two, by version and by memory layout. Make it one."""
        if len(sources) != 2:
            return False
        for layer_at, bias_at in ((0, 1), (1, 0)):
            layer, bias, last = sources[layer_at], sources[bias_at], node.inputs[layer_at]
            if layer is None or last is None or self.labels[layer] not in ("Matmul", "Convolution"):
                continue
            if (
                self._is_bias(bias, layer, last)
                and dict(node.attrs).get("alpha", 1) == 1
                and self._only_use(layer, last)
            ):
                self._give_bias(layer, bias, slots[bias_at] if slots else 0)
                self.stand_ins[index], self._stand_in_slots[index] = layer, slots[layer_at] if slots else 0
                return True
        return False

    def _give_bias(self, layer: int, bias: int | None, slot: int) -> None:
        taken = self.sources[layer][:2]
        slots = (*self.slots.pop(layer, (0, 0))[: len(taken)], slot)
        self.sources[layer] = (*taken, bias)
        if any(slots):
            self.slots[layer] = slots

    def _is_bias(self, bias: int | None, layer: int, last: int) -> bool:
        """`last` is the op that hands the layer's result to the Add. A layer takes an input, a weight and a bias."""
        taken = self.sources[layer]
        if bias is None:  # a frozen Linear, as torch computes it for an input that is not contiguous
            names = [op_name(self.nodes[at].name) for at in (layer, last)]
            return names in (["Mm", "UnsafeView"], ["Bmm", "UnsafeView"]) and taken[1:] == (None,)
        return self._is_vector(bias, before=layer) and all(source is None for source in taken[2:])

    def _is_vector(self, index: int, before: int) -> bool:
        """A leaf of rank 1; or a piece of one, as attention splits its biases."""
        is_piece = self.labels[index] in ("Split", "SplitWithSizes") and index < before
        if is_piece and (whole := next(iter(self.sources[index]), None)) is not None:
            index = whole
        return self.labels[index] == LEAF and len(self.nodes[index].shape or ()) == 1

    def _only_use(self, first: int, last: int | None) -> bool:
        """Does one chain lead from `first` to `last`, and nothing else take from it?"""
        while last is not None and last != first and self.uses[last] == 1:
            last = self.nodes[last].inputs[0]
        return last == first and self.uses[first] == 1

    @cached_property
    def uses(self) -> list[int]:
        """How often each of the graph's nodes is taken."""
        uses = [0] * len(self.nodes)
        for node in self.nodes:
            for source in node.inputs:
                if source is not None:
                    uses[source] += 1
        return uses

    def is_ordered(self, index: int) -> bool:
        return self.exact and self.labels[index] not in _COMMUTATIVE

    def edges(self, index: int) -> list[Edge]:
        ordered, slots = self.is_ordered(index), self.slots.get(index)
        return [
            (source, slots[at] if slots else 0, at if ordered else ANY_POSITION)
            for at, source in enumerate(self.sources[index])
            if source is not None
        ]

    def structural_attrs(self, index: int) -> Attrs:
        """The attributes that the code chose, rather than the data."""
        node, label = self.nodes[index], self.labels[index]
        if not node.attrs:
            return ()
        return tuple(
            (name, value)
            for name, value in node.attrs
            if not is_extent(label, name) and not (label == "Matmul" and (name, value) in _DEFAULTS)
        )

    @cached_property
    def dtypes(self) -> list[str]:
        distinct = {node.dtypes for node in self.nodes if node.kind == "op"}
        return sorted(set(chain.from_iterable(distinct)) - {""})


def digest(parts: Iterable[bytes]) -> bytes:
    return blake2b(b"\0".join(parts), digest_size=8).digest()


class Hashes(NamedTuple):
    ancestry: dict[int, bytes]  # of a node and all that feeds it
    context: dict[int, bytes]  # of that, and all that it feeds


def hashes(edges: Mapping[int, Sequence[Edge]], label: Callable[[int], object]) -> Hashes:
    """Hashes that do not depend on how nodes are numbered. `edges` lists each node after its sources."""
    ancestry: dict[int, bytes] = {}
    for index, incoming in edges.items():
        parts = sorted(b"%b%d,%d" % (ancestry[source], slot, at) for source, slot, at in incoming)
        ancestry[index] = digest([ascii(label(index)).encode(), *parts])
    context: dict[int, bytes] = {}
    feeds: dict[int, list[bytes]] = {}
    for index in reversed(list(edges)):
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
        node, settings = core.nodes[index], core.structural_attrs(index)
        other = chosen.setdefault((node.name, node.attrs), settings)
        if settings and ascii(settings) < ascii(other):
            chosen[node.name, node.attrs] = settings
    return chosen


def graph_fingerprint(nodes: Sequence[Node], exact: bool) -> str:
    core = Core(nodes, exact)
    settings = _one_spelling(core)

    def label(index: int) -> object:
        node = nodes[index]
        if node.kind in LEAF_KINDS:
            return (node.name, node.shape if node.kind == "parameter" else None)
        return (core.labels[index], settings[node.name, node.attrs] if exact else ())

    context = hashes({index: core.edges(index) for index in core.labels}, label).context
    return digest([ascii((core.dtypes, len(core.casts))).encode(), *sorted(context.values())]).hex()
