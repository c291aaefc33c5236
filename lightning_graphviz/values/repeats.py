"""Finds the stretches of a sequence that repeat back to back, in near-linear time."""

import heapq
import operator
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

_SHORT = 12  # periods up to this are always tried: they are cheap, and common
_LIKELY = 12  # and this many of the longer ones, as each try is a pass over the sequence
_GRAM_WIDTHS = (1, 8)  # in a long body every single token comes again early, but eight in a row do not


class Stretch(NamedTuple):
    start: int
    stop: int
    period: int

    @property
    def turns(self) -> int:
        return (self.stop - self.start) // self.period


def _periods(tokens: Sequence[int]) -> list[int]:
    """A loop's period shows as the distance at which a token, or a few in a row, come again."""
    distances: Counter[int] = Counter()
    for width in _GRAM_WIDTHS:
        last: dict[tuple[int, ...], int] = {}
        for at, gram in enumerate(zip(*(tokens[skip:] for skip in range(width)))):
            distances[at - last.get(gram, at)] += 1
            last[gram] = at
    longer = [period for period in distances if _SHORT < period <= len(tokens) // 2]
    often = heapq.nlargest(_LIKELY, longer, key=lambda period: distances[period])
    wide = heapq.nlargest(_LIKELY, longer, key=lambda period: (distances[period] - 1) * period)
    return sorted({*range(1, min(_SHORT, len(tokens) // 2) + 1), *often, *wide})


def _stretches(tokens: Sequence[int], period: int) -> Iterator[Stretch]:
    agrees = bytes(map(operator.eq, tokens, tokens[period:]))
    for run in re.finditer(b"\1+", agrees):
        if run.end() - run.start() >= period:
            yield Stretch(run.start(), run.end() + period, period)


def find_repeats(sequence: Sequence[Hashable]) -> list[Stretch]:
    """Disjoint stretches of at least two turns, in order. The longest win, then the shortest period."""
    numbers: dict[Hashable, int] = {}
    tokens = [numbers.setdefault(item, len(numbers)) for item in sequence]
    queue = [(s.start - s.stop, s.period, s) for period in _periods(tokens) for s in _stretches(tokens, period)]
    heapq.heapify(queue)
    taken = bytearray(len(tokens))
    found = []
    while queue:
        _, _, stretch = heapq.heappop(queue)
        start, stop, period = stretch
        if taken.find(1, start, stop) < 0:
            taken[start:stop] = b"\1" * (stop - start)
            found.append(stretch)
            continue
        for free in re.finditer(b"\0+", taken[start:stop]):
            rest = Stretch(start + free.start(), start + free.end(), period)
            if rest.turns >= 2:
                heapq.heappush(queue, (rest.start - rest.stop, period, rest))
    return sorted(found)
