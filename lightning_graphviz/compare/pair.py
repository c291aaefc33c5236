"""Two matched graphs, and the connected regions in which they differ. Each region is one edit."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from .changes import Spot
from .match import Match
from .side import Side


@dataclass
class Region:
    removed: list[int] = field(default_factory=list)  # old nodes
    added: list[int] = field(default_factory=list)  # new nodes
    rewired: list[int] = field(default_factory=list)  # old nodes whose partners take other inputs


class Rewiring(NamedTuple):
    """How the inputs of a matched op differ."""

    lost: list[int]  # old nodes
    gained: list[int]  # new nodes


class Pair:
    """Two graphs that stand for the same loss, matched."""

    def __init__(self, number: int, old: Side, new: Side, names: dict[str, str], title: str, named: bool) -> None:
        self.number, self.old, self.new, self.title = number, old, new, title
        self._names, self.named = names, named
        match = Match(old, new, names)
        self.pairs, self.back = match.pairs, match.back
        self.is_isomorphic = same = match.is_isomorphic
        self.removed = [] if same else [index for index in old.labels if index not in self.pairs]
        self.added = [] if same else [index for index in new.labels if index not in self.back]
        self.rewired: dict[int, Rewiring] = {}  # by old node
        for a, b in () if same else self.pairs.items():
            was = [(self.pairs.get(source, -1 - source), slot, at) for source, slot, at in old.edges[a]]
            if was != new.edges[b] and (before := Counter(was)) != (after := Counter(new.edges[b])):
                lost = [self.back.get(source, -1 - source) for source, _, _ in before - after]
                self.rewired[a] = Rewiring(lost, [source for source, _, _ in after - before])

    def old_path(self, index: int) -> str:
        """In the new model's names, where it has any."""
        path = self.old.path(index)
        return self._names.get(path, path)

    def spots(self, removed: list[int], added: list[int]) -> tuple[Spot, ...]:
        return (*(Spot(self.number, "old", a) for a in removed), *(Spot(self.number, "new", b) for b in added))

    def _key(self, new: int) -> int:
        """One numbering for both sides: an old node is itself, and a new one its partner or else negative."""
        return self.back.get(new, -1 - new)

    def _links(self) -> Iterator[tuple[int, int]]:
        """The edges that tie two differences into one edit."""
        for side, nodes, key in ((self.old, self.removed, int), (self.new, self.added, self._key)):
            alone = set(nodes)
            for index in nodes:
                for source, _ in side.inputs[index]:
                    if source in alone or (side.is_lone_add(index) and key(source) in self.rewired):
                        yield key(index), key(source)
        for taker, (lost, gained) in self.rewired.items():
            sources = [*lost, *map(self._key, gained)]
            moved = lost and gained and all(source in self.pairs for source in sources)
            # Unless ops changed places, a source that is still there ties its takers together, but not to
            # an edit of its own inputs. So it goes by a number past all nodes.
            yield from ((taker, s + len(self.old.nodes) if s in self.pairs and not moved else s) for s in sources)

    def regions(self) -> Iterator[Region]:
        changed = [*self.removed, *map(self._key, self.added), *self.rewired]
        neighbours: dict[int, list[int]] = {key: [] for key in changed}
        for one, other in self._links():
            neighbours.setdefault(one, []).append(other)
            neighbours.setdefault(other, []).append(one)
        for first in changed:
            keys, stack = [], [first]
            while stack:
                if (key := stack.pop()) in neighbours:
                    stack += neighbours.pop(key)
                    keys.append(key)
            if keys:
                yield Region(
                    removed=sorted(key for key in keys if key in self.old.labels and key not in self.pairs),
                    added=sorted(-1 - key for key in keys if key < 0),
                    rewired=sorted(key for key in keys if key in self.rewired),
                )
