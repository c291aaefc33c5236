"""Pairs the nodes that are still free: first those that are beyond doubt, then outwards from all pairs.

Each pair votes for pairs among its neighbours, and the best candidate is taken next. An edit therefore
stops the growth only where it is, and the cost is near linear.
"""

import heapq
from collections.abc import Callable, Hashable, Iterable, Sequence

from ...values.fingerprint import LEAF, OUTPUT
from ..grouping import grouped
from .view import View

_MOST_CANDIDATES = 16  # for one group of like neighbours; a hub's are reached from elsewhere
_SURE = 1_000  # sure pairs all rank the same, and so go in running order: a longer loop then differs at its end
_MOST_VOTES = 50
_AT_HOME = 2 * _MOST_VOTES  # no number of votes takes an op out of its module while it has a candidate there
_LEAST_TURNS = 3

Key = Callable[[View, int], Hashable]


class Votes:
    """With `seek_renames`, parameters of different names may be paired, and so may their modules' ops."""

    def __init__(self, old: View, new: View, *, seek_renames: bool) -> None:
        self._old, self._new, self._seek_renames = old, new, seek_renames
        self._votes: dict[tuple[int, int], float] = {}
        self._queue: list[tuple[float, int, int]] = []
        self._unspread: list[int] = []

    def pair_free_nodes(self) -> None:
        old, new = self._old, self._new
        if not old.free() or not new.free():
            return
        self._unspread = self._rim()
        hashes = {old: old.hashes_of_free(), new: new.hashes_of_free()}
        self._seed(lambda view, index: (hashes[view].context[index], view.home(index)))
        self._seed(
            lambda view, index: (hashes[view].ancestry[index], view.home(index)) if view.side.inputs(index) else None
        )
        self._seed(_by_weights)
        self._seed(lambda view, index: view.side.labels[index] == OUTPUT or None)
        self._grow()
        # What is left is cut off by edits on all sides, as in a loop whose every turn was edited.
        self._seed(_by_weights, most=None)
        self._grow()
        self._seed(lambda view, index: (view.label(index), view.home(index)), least=_LEAST_TURNS, most=None)
        self._seed(_by_module, most=None)
        self._grow()
        self._unspread = self._rim()
        self._grow(hubs=True)

    def _rim(self) -> list[int]:
        """The paired nodes that have a free neighbour."""
        side, paired = self._old.side, self._old.partner
        near = (other for index in self._old.free() for other in (*side.inputs(index), *side.consumers[index]))
        return [index for index in dict.fromkeys(near) if index in paired]

    def _may_pair(self, a: int, b: int) -> bool:
        old, new = self._old, self._new
        if old.side.labels[a] == LEAF:
            was, now = old.side.nodes[a], new.side.nodes[b]
            return not (was.name and now.name) or (self._seek_renames and was.shape == now.shape)
        ours, theirs = old.weights(a), new.weights(b)
        if ours and theirs and ours.isdisjoint(theirs):
            return False
        return self._seek_renames or not (old.is_in_absent_module(a) or new.is_in_absent_module(b))

    def _pair(self, a: int, b: int) -> None:
        if a not in self._old.partner and b not in self._new.partner and self._may_pair(a, b):
            self._old.partner[a], self._new.partner[b] = b, a
            self._unspread.append(a)

    def _seed(self, key: Key, *, least: int = 1, most: int | None = 1) -> None:
        """Pair, in order, the free nodes of each key that both sides have equally often. None is no key."""
        old, new = (grouped((key(view, index), index) for index in view.free()) for view in (self._old, self._new))
        for shared, group in old.items():
            count = len(group)
            if shared is not None and count == len(new.get(shared, ())) and least <= count <= (most or count):
                for a, b in zip(group, new[shared]):
                    self._pair(a, b)

    def _grow(self, *, hubs: bool = False) -> None:
        old, new = self._old.side, self._new.side
        while self._unspread or self._queue:
            if self._unspread:
                a = self._unspread.pop()
                b = self._old.partner[a]
                self._spread(_by_position(self._old, a), _by_position(self._new, b), hubs)
                self._spread(dict.fromkeys(old.consumers[a], 0), dict.fromkeys(new.consumers[b], 0), hubs)
            else:
                _, a, b = heapq.heappop(self._queue)
                self._pair(a, b)

    def _spread(self, old_at: dict[int, int], new_at: dict[int, int], hubs: bool) -> None:
        """Vote among the neighbours of a pair, each given with its position as an argument."""
        old, new = self._old, self._new
        groups = grouped((old.label(a), a) for a in old_at if a not in old.partner)
        others = grouped((new.label(b), b) for b in new_at if b not in new.partner) if groups else {}
        for label, ours in groups.items():
            theirs = others.get(label, [])
            for a, b in _candidates(ours, theirs, hubs):
                self._vote(a, b, (1 + (old_at[a] == new_at[b]) / 2) / max(len(ours), len(theirs)))

    def _is_contradicted(self, a: int, b: int) -> bool:
        """Has `a` a neighbour whose partner is no neighbour of `b`? In a stack, each block looks like the next."""
        old, new, partner = self._old.side, self._new.side, self._old.partner
        for ours, theirs in ((old.core.sources[a], new.core.sources[b]), (old.consumers[a], new.consumers[b])):
            is_hub = len(ours) + len(theirs) > _MOST_CANDIDATES
            if not is_hub and any(index in partner and partner[index] not in theirs for index in ours):
                return True
        return False

    def _vote(self, a: int, b: int, weight: float) -> None:
        self._votes[a, b] = votes = self._votes.get((a, b), 0) + weight
        alike = self._old.surroundings(a) == self._new.surroundings(b) and not self._is_contradicted(a, b)
        at_home = self._old.home(a) == self._new.home(b)
        rank = _SURE if alike and at_home and weight >= 1 else min(votes, _MOST_VOTES) + alike + _AT_HOME * at_home
        heapq.heappush(self._queue, (-rank + self._joins_absent_module(a, b) / 2, a, b))

    def _joins_absent_module(self, a: int, b: int) -> bool:
        """Of two like ops, the one that takes a new module's output came with it, as an adapter's Add does."""
        return any(
            view.is_in_absent_module(source)
            for view, index in ((self._old, a), (self._new, b))
            for source in view.side.inputs(index)
        )


def _candidates(ours: Sequence[int], theirs: Sequence[int], hubs: bool) -> Iterable[tuple[int, int]]:
    if len(ours) * len(theirs) <= _MOST_CANDIDATES:
        return ((a, b) for a in ours for b in theirs)
    return zip(ours, theirs) if hubs else ()


def _by_position(view: View, index: int) -> dict[int, int]:
    return {source: at for source, _, at in view.side.core.edges(index)}


def _by_weights(view: View, index: int) -> Hashable:
    weights = view.weights(index)
    return (view.label(index), weights) if weights else None


def _by_module(view: View, index: int) -> Hashable:
    """The ops of a recorded module are that module's, whatever became of its neighbours."""
    return (view.label(index), view.home(index)) if view.side.recorded and view.side.path(index) else None
