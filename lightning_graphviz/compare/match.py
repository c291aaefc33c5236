"""Pairs the nodes of two graphs: first those that are beyond doubt, then outwards from them.

Each pair votes for pairs among its neighbours, and the best candidate is taken next. An edit therefore
stops the growth only where it is, and the cost is near linear.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Hashable, Iterable

from ..values.fingerprint import hashes
from .side import Side

_MOST_CANDIDATES = 16  # for one group of like neighbours; a hub's are reached from elsewhere

Keys = Callable[[int], Hashable]


def _grouped(items: Iterable[tuple[Hashable, int]]) -> dict[Hashable, list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for key, index in items:
        groups.setdefault(key, []).append(index)
    return groups


def _by_value(value: object) -> object:
    """2 for 2.0, 1 for True and 0 for -0.0, also in tuples: hashes go by spelling, which is no change."""
    if isinstance(value, tuple):
        return tuple(map(_by_value, value))
    return int(value) if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()) else value


class _View:
    """A side, with its names in the terms that both sides share."""

    def __init__(self, side: Side, names: dict[str, str]) -> None:
        self.side, self.names = side, names
        self.partner: dict[int, int] = {}
        self.label: dict[int, Hashable] = dict(side.labels)
        self.detail: dict[int, Hashable] = {}
        for index, label in side.labels.items():
            node = side.nodes[index]
            if label == "leaf":
                self.label[index] = ("leaf", names[node.name]) if node.name and node.name in names else "leaf"
            self.detail[index] = self.label[index], _by_value(side.core.settings(index)) if side.core.exact else ()
        self.hashes = hashes(side.edges, self.detail.__getitem__)
        self._surroundings: dict[int, Hashable] = {}

    def path(self, index: int) -> str | None:
        return self.names.get(self.side.path(index))

    def surroundings(self, index: int) -> Hashable:
        if index not in self._surroundings:
            side = self.side
            near = (frozenset((self.label[n], at) for n, at in way[index]) for way in (side.inputs, side.consumers))
            shape = side.nodes[index].shape if side.nodes[index].kind == "parameter" else None
            self._surroundings[index] = self.detail[index], shape, *near
        return self._surroundings[index]

    def weights(self, index: int) -> Hashable:
        """An op with the named parameters that it takes."""
        names = frozenset(self.label[leaf] for leaf in self.side.weights(index)) - {"leaf"}
        return (self.label[index], names) if names else None

    def free(self) -> list[int]:
        return [index for index in self.label if index not in self.partner]


class Match:
    """`pairs` maps old nodes to new ones. `names` maps the old paths that are known to be the new ones."""

    def __init__(self, old: Side, new: Side, names: dict[str, str]) -> None:
        self._a, self._b = a, b = _View(old, names), _View(new, {name: name for name in names.values()})
        self.pairs, self.back = a.partner, b.partner
        self._votes: dict[tuple[int, int], float] = {}
        self._queue: list[tuple[float, int, int]] = []
        self._unspread: list[int] = []
        self._seed(lambda view: view.hashes.context.__getitem__)
        self._seed(lambda view: lambda index: view.label[index] if isinstance(view.label[index], tuple) else None)
        self._seed(lambda view: lambda index: view.hashes.ancestry[index] if view.side.inputs[index] else None)
        self._seed(lambda view: view.weights)
        self._seed(lambda view: lambda index: view.label[index] == "output" or None)
        self._grow()
        # What is left is cut off by edits on all sides, as in a loop whose every turn was edited.
        self._seed(lambda view: view.weights, lambda count: True)
        self._grow()
        self._seed(lambda view: lambda index: (view.label[index], view.path(index)), lambda count: count >= 3)
        self._grow()
        self._unspread = list(self.pairs)
        self._grow(hubs=True)
        # Symmetric parts may have been paired crosswise, though nothing differs.
        self.is_isomorphic = Counter(a.hashes.context.values()) == Counter(b.hashes.context.values())

    def _pair(self, a: int, b: int) -> None:
        old, new = self._a.side.nodes[a], self._b.side.nodes[b]
        if self._a.label[a] == "leaf" and old.name and new.name and old.shape != new.shape:
            return  # another name and another shape: another parameter
        self.pairs[a], self.back[b] = b, a
        self._unspread.append(a)

    def _seed(self, keys: Callable[[_View], Keys], enough: Callable[[int], bool] = lambda count: count == 1) -> None:
        """Pair, in order, the free nodes of each key that both sides have equally often."""
        old, new = (_grouped((keys(view)(index), index) for index in view.free()) for view in (self._a, self._b))
        for key, group in old.items():
            if key is not None and len(group) == len(new.get(key, ())) and enough(len(group)):
                for a, b in zip(group, new[key]):
                    self._pair(a, b)

    def _grow(self, *, hubs: bool = False) -> None:
        while self._unspread or self._queue:
            if self._unspread:
                a = self._unspread.pop()
                old, new, b = self._a.side, self._b.side, self.pairs[a]
                self._spread(old.inputs[a], new.inputs[b], hubs)
                self._spread(old.consumers[a], new.consumers[b], hubs)
            else:
                _, a, b = heapq.heappop(self._queue)
                if a not in self.pairs and b not in self.back:
                    self._pair(a, b)

    def _spread(self, old: list[tuple[int, int]], new: list[tuple[int, int]], hubs: bool) -> None:
        old_at = {index: at for index, at in old if index not in self.pairs}
        new_at = {index: at for index, at in new if index not in self.back} if old_at else {}
        if not new_at:
            return
        theirs = _grouped((self._b.label[index], index) for index in new_at)
        for label, ours in _grouped((self._a.label[index], index) for index in old_at).items():
            others = theirs.get(label, [])
            if len(ours) * len(others) <= _MOST_CANDIDATES:
                candidates: Iterable[tuple[int, int]] = ((a, b) for a in ours for b in others)
            else:
                candidates = zip(ours, others) if hubs else ()
            for a, b in candidates:
                self._vote(a, b, (1 + (old_at[a] == new_at[b]) / 2) / max(len(ours), len(others)))

    def _is_contradicted(self, a: int, b: int) -> bool:
        """Has `a` a neighbour whose partner is no neighbour of `b`? In a stack, each block looks like the next."""
        old, new = self._a.side, self._b.side
        for ours, theirs in ((old.inputs[a], new.inputs[b]), (old.consumers[a], new.consumers[b])):
            if len(ours) + len(theirs) <= _MOST_CANDIDATES:
                near = {index for index, _ in theirs}
                if any(index in self.pairs and self.pairs[index] not in near for index, _ in ours):
                    return True
        return False

    def _vote(self, a: int, b: int, weight: float) -> None:
        self._votes[a, b] = score = self._votes.get((a, b), 0) + weight
        alike = self._a.surroundings(a) == self._b.surroundings(b) and not self._is_contradicted(a, b)
        at_home = self._a.path(a) == self._b.path(b)
        # Sure pairs all rank the same, and so go in running order: a longer loop then differs at its end.
        heapq.heappush(self._queue, (-100 if alike and weight >= 1 else -min(score, 50) - alike - at_home, a, b))
