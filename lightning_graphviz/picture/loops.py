"""Finds the runs of sibling items that are equal and wired alike: stacks, loops and fans."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from ..values import paths
from ..values.repeats import Stretch, find_repeats
from .outline import Item, Outline

_TRIES = 8  # of other phases and longer periods, for a stretch whose wiring does not repeat with its ops

_ALWAYS_FOLDED = 5  # turns; fewer can be read side by side, as `q_proj, k_proj, v_proj` can
_MANY_MODULES = 6  # a few turns are folded too if they hold this many modules
_CLEARLY_MORE = 1.25  # a longer period shows a larger body, so it must fold this much more to win
_NEARLY_ALL = 0.8  # of a stretch; no longer period can then fold clearly more
_MOST_RUNS = 3  # of turns with equal constants, as one odd block makes. More are a schedule, such as a discount


class _Origin(NamedTuple):
    """The op that an input comes from."""

    item: int  # counted from the start of this turn, so negative in the turn before
    op: int  # counted from the start of that item


Wiring = list[_Origin | str]


class Loop(NamedTuple):
    start: int
    period: int
    turns: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.turns


class _Siblings:
    def __init__(self, outline: Outline, items: Sequence[Item]) -> None:
        self.items, self.rank = items, outline.rank
        self.position = {node: at for at, item in enumerate(items) for node in item.nodes}

    def uses(self, start: int, period: int) -> list[int | None]:
        return [use for item in self.items[start : start + period] for use in item.uses]

    def wiring(self, start: int, period: int) -> Wiring:
        """Where each input of a turn comes from: this turn, the one before, elsewhere or nowhere."""
        wiring: Wiring = []
        for use in self.uses(start, period):
            at = -1 if use is None else self.position.get(use, -1)
            if use is not None and at >= max(0, start - period):
                wiring.append(_Origin(at - start, self.rank[use] - self.items[at].start))
            else:
                wiring.append("nowhere" if use is None else "elsewhere")
        return wiring

    def leads_into(self, start: int, period: int) -> bool:
        """Is this turn as the next, but for the state that it starts from, which may be constant?"""
        began: dict[int | None, int | None] = {None: None}
        first = zip(self.uses(start, period), self.wiring(start, period))
        second = zip(self.uses(start + period, period), self.wiring(start + period, period))
        for (use, wire), (next_use, next_wire) in zip(first, second):
            internal = any(isinstance(w, _Origin) and w.item >= 0 for w in (wire, next_wire))
            if wire != next_wire if internal else began.setdefault(next_use, use) != use:
                return False
        return True

    def split(self, stretch: Stretch, period: int) -> list[Loop]:
        start, stop = stretch.start, stretch.stop
        phases = range(start, start + min(_TRIES, (stop - start) % period) + 1)
        start = next((phase for phase in phases if self.leads_into(phase, period)), start)
        loops: list[Loop] = []
        for _, turns in groupby(range(start, stop - period + 1, period), lambda at: self.wiring(at, period)):
            starts = list(turns)
            loop = Loop(starts[0], period, len(starts))
            if loops and loops[-1].turns == 1 and self.leads_into(loops[-1].start, period):
                loop = Loop(loops.pop().start, period, loop.turns + 1)
            loops.append(loop)
        return [loop for loop in loops if self.is_worth_folding(loop)]

    def split_by_constants(self, loop: Loop) -> list[Loop]:
        """Set apart the turns whose constants differ. If they change often the loop stays, and its label says so."""
        starts = range(loop.start, loop.stop, loop.period)
        by_constants = groupby(starts, lambda at: [item.constants for item in self.items[at : at + loop.period]])
        runs = [list(turns) for _, turns in by_constants]
        if len(runs) > _MOST_RUNS:
            return [loop]
        pieces = (Loop(run[0], loop.period, len(run)) for run in runs)
        return [piece for piece in pieces if self.is_worth_folding(piece)]

    def is_worth_folding(self, loop: Loop) -> bool:
        """A few turns are, only if their modules are named alike and are large, many or idle."""
        if loop.turns < 2:
            return False
        if loop.turns >= _ALWAYS_FOLDED:
            return True
        items = self.items[loop.start : loop.stop]
        alike = all(paths.pattern(a.path) == paths.pattern(b.path) for a, b in zip(items, items[loop.period :]))
        blocks = any(child.kind == "module" for item in items for child in item.children)
        modules = sum(item.kind == "module" for item in items)
        return alike and (blocks or modules >= _MANY_MODULES or all(item.kind == "idle" for item in items))


def _covered(loops: list[Loop]) -> int:
    return sum(loop.stop - loop.start for loop in loops)


def find_loops(outline: Outline, items: Sequence[Item]) -> Iterator[Loop]:
    stretches = find_repeats([item.key for item in items])
    siblings = _Siblings(outline, items if stretches else ())
    for stretch in stretches:
        best: list[Loop] = []
        for multiple in range(1, min(_TRIES, stretch.turns // 2) + 1):
            loops = siblings.split(stretch, stretch.period * multiple)
            if _covered(loops) > _CLEARLY_MORE * _covered(best):
                best = loops
            if _covered(best) > _NEARLY_ALL * (stretch.stop - stretch.start):
                break
        for loop in best:
            yield from siblings.split_by_constants(loop)
