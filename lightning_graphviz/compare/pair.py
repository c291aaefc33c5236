"""Two matched graphs, and where they differ."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import filterfalse
from typing import NamedTuple

from ..values.fingerprint import Edge
from .grouping import connected
from .side import Side, SideName

_NO_PARTNER = -1


class Rewiring(NamedTuple):
    """How the inputs of a matched op differ."""

    lost: list[Edge]  # from old nodes
    gained: list[Edge]  # from new nodes


class Region(NamedTuple):
    """Nodes that came or went and touch each other, with the matched ops that take from them."""

    removed: list[int]  # old nodes
    added: list[int]  # new nodes
    takers: list[int]  # old nodes


class Pair:
    """Two graphs that stand for the same loss. `pairs` maps old nodes to new ones, and `back` the other way.

    Only the `unchecked` old nodes may take other inputs, or have other settings, than their partners.
    """

    def __init__(self, old: Side, new: Side, pairs: dict[int, int], unchecked: Sequence[int]) -> None:
        self.old, self.new, self.pairs, self.unchecked = old, new, pairs, unchecked
        self.title = new.graph.name or old.graph.name

    def swapped(self) -> Pair:
        mirror = Pair(self.new, self.old, self.back, sorted(self.pairs[a] for a in self.unchecked))
        mirror.back = self.pairs
        return mirror

    @property
    def is_on_both_sides(self) -> bool:
        return bool(self.old.nodes and self.new.nodes)

    @cached_property
    def back(self) -> dict[int, int]:
        return dict(zip(self.pairs.values(), self.pairs))

    @cached_property
    def removed(self) -> list[int]:
        return list(filterfalse(self.pairs.__contains__, self.old.labels))

    @cached_property
    def added(self) -> list[int]:
        return list(filterfalse(self.back.__contains__, self.new.labels))

    @cached_property
    def rewired(self) -> dict[int, Rewiring]:
        """By old node."""
        return {a: rewiring for a in self.unchecked if any(rewiring := self._rewiring(a))}

    @cached_property
    def unlike(self) -> list[tuple[int, int]]:
        """The partners that differ in a shape, an attribute or a constant, in the old running order."""
        old, new = self.old.nodes, self.new.nodes
        return sorted(
            (a, b)
            for a, b in self.pairs.items()
            if (was := old[a]).shapes != (now := new[b]).shapes
            or was.attrs != now.attrs
            or was.constant != now.constant
        )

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

    def _links(self) -> Iterator[tuple[tuple[SideName, int], tuple[SideName, int]]]:
        for index in self.removed:
            yield from ((("old", index), ("old", s)) for s in self.old.inputs(index) if s not in self.pairs)
        for index in self.added:
            yield from ((("new", index), ("new", s)) for s in self.new.inputs(index) if s not in self.back)
        for taker, (lost, gained) in self.rewired.items():
            yield from ((("old", taker), ("old", s)) for s, _, _ in lost if s not in self.pairs)
            yield from ((("old", taker), ("new", s)) for s, _, _ in gained if s not in self.back)

    @cached_property
    def regions(self) -> list[Region]:
        members: list[tuple[SideName, int]] = [("old", a) for a in (*self.removed, *self.rewired)]
        members += [("new", b) for b in self.added]
        return [
            Region(
                removed=[node for side, node in keys if side == "old" and node not in self.pairs],
                added=[node for side, node in keys if side == "new"],
                takers=[node for side, node in keys if side == "old" and node in self.pairs],
            )
            for keys in connected(members, self._links())
        ]
