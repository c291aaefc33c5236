"""Loops that run more often on one side."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from ...values.fingerprint import LEAF
from ...values.repeats import Stretch, find_repeats
from ..edits import Edit, Loop
from .ledger import Ledger

_LEAST_TURNS = 3


class _Loops:
    """The loops of one side."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._side = ledger, ledger.side

    @cached_property
    def _ops(self) -> list[int]:
        return [index for index, label in self._side.labels.items() if label != LEAF]

    @cached_property
    def _labels(self) -> list[str]:
        return [label for label in self._side.labels.values() if label != LEAF]

    def _loop_around(self, nodes: list[int]) -> Stretch | None:
        """Only as much of it as is needed to see its period."""
        middle, reach = bisect_left(self._ops, nodes[len(nodes) // 2]), (_LEAST_TURNS + 1) * (len(nodes) + 1)
        start = max(middle - reach, 0)
        for loop in find_repeats(self._labels[start : middle + reach]):
            if loop.turns >= _LEAST_TURNS and loop.start <= middle - start < loop.stop:
                return Stretch(start + loop.start, start + loop.stop, loop.period)
        return None

    def _whole(self, loop: Stretch) -> Stretch:
        labels, (start, stop, period) = self._labels, loop
        while start > 0 and labels[start - 1] == labels[start - 1 + period]:
            start -= 1
        while stop < len(labels) and labels[stop] == labels[stop - period]:
            stop += 1
        return Stretch(start, stop, period)

    @cached_property
    def _times_called(self) -> tuple[Counter[str], Counter[str]]:
        """On this side, and on the other."""
        own, other = (Counter(call.path for call in side.graph.calls) for side in (self._side, self._ledger.other.side))
        return own, other

    def extra_turns(self, nodes: list[int], opposite: int) -> Edit | None:
        """Are these free nodes whole turns of a loop, but for as many as stand for the `opposite` side's?"""
        labels = self._side.labels
        if len(nodes) - opposite < 2 or any(labels[node] == LEAF for node in nodes):
            return None
        loop = self._loop_around(nodes)
        if loop is None:
            return None
        body = set(self._labels[loop.start : loop.start + loop.period])
        turns = [node for node in nodes if labels[node] in body][opposite:]
        if len(turns) < max(loop.period - 1, 1) or len(body - {labels[op] for op in turns}) > 1:
            return None
        more = max(round(len(turns) / loop.period), 1)
        longer = self._turns(loop, turns, more)
        if longer <= more:
            return None
        what = Loop(longer - more, longer) if self._ledger.is_new else Loop(longer, longer - more)
        return self._ledger.give(Edit(self._ledger.subject(turns), what), turns)

    def _turns(self, loop: Stretch, extra: list[int], more: int) -> int:
        """A module's calls are surer than the count of equal turns, of which the first may look different."""
        if self._side.recorded and self._ledger.other.side.recorded:
            module = Counter(map(self._side.path, extra)).most_common(1)[0][0]
            own, other = self._times_called
            if own[module] - other[self._ledger.names.paths.get(module, module)] == more:
                return own[module]
        whole = self._whole(loop)
        return round((whole.stop - whole.start) / whole.period)


def loop_edits(old: Ledger, new: Ledger) -> Iterator[Edit]:
    old_loops, new_loops = _Loops(old), _Loops(new)
    for region in old.pair.regions:
        removed, added = list(filter(old.is_free, region.removed)), list(filter(new.is_free, region.added))
        if edit := old_loops.extra_turns(removed, len(added)) or new_loops.extra_turns(added, len(removed)):
            yield edit
