"""The tree of parts that a picture can show closed, as one box, or open, as their children.

A run of siblings that are equal and wired alike, such as a stack, a loop or a fan, is one part: a repeat.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise, takewhile
from typing import Literal, NamedTuple

from ..values import paths
from ..values.nodes import Term
from ..values.ops import LAYOUT, op_name
from ..values.repeats import Stretch, find_repeats
from .marks import PartMarks
from .outline import GROUPS, Item, ItemKind, Outline

# For finding repeats
_TRIES = 8  # of other phases and longer periods, for a stretch whose wiring does not repeat with its ops
_ALWAYS_FOLDED = 5  # turns; fewer can be read side by side, as `q_proj, k_proj, v_proj` can
_MANY_MODULES = 6  # a few turns are folded too if they hold this many modules
_CLEARLY_MORE = 1.25  # a longer period shows a larger body, so it must fold this much more to win
_NEARLY_ALL = 0.8  # of a stretch; no longer period can then fold clearly more
_MOST_RUNS = 3  # of turns with equal constants, as one odd block makes. More are a schedule, such as a discount

# For gathering siblings into spans
FAN = 24  # more children than this are gathered into spans
ROW_WIDTH = 1300  # pixels of parts side by side; further ones go into another row
_CROWD = 12  # among fewer siblings than this, loose ops are no clutter
_LEAST_LOOSE_OPS = 4  # a span of fewer saves too little to be worth hiding them
_LEAST_UNCHANGED = 3  # the same in a diff, where unchanged parts matter less
_PARTS_PER_SPAN = 6  # what opening a span should show, where a long row is cut up
_MOST_SPANS = 12  # for one row; a longer row gets longer spans, which are cut up in turn
_MOST_ID_DIGITS = 6  # an id comes from a request, and `int` is slow on a huge one


class _Wire(NamedTuple):
    """The op that an input comes from."""

    item: int  # counted from the start of this turn, so negative in the turn before
    op: int  # counted from the start of that item


Wiring = list[_Wire | str]


class SiblingLoop(NamedTuple):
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
                wiring.append(_Wire(at - start, self.rank[use] - self.items[at].start))
            else:
                wiring.append("nowhere" if use is None else "elsewhere")
        return wiring

    def leads_into(self, start: int, period: int) -> bool:
        """Is this turn as the next, but for the state that it starts from, which may be constant?"""
        began: dict[int | None, int | None] = {None: None}
        first = zip(self.uses(start, period), self.wiring(start, period))
        second = zip(self.uses(start + period, period), self.wiring(start + period, period))
        for (use, wire), (next_use, next_wire) in zip(first, second):
            is_from_own_turn = any(isinstance(one, _Wire) and one.item >= 0 for one in (wire, next_wire))
            if is_from_own_turn and wire != next_wire:
                return False
            if not is_from_own_turn and began.setdefault(next_use, use) != use:
                return False
        return True

    def split(self, stretch: Stretch, period: int) -> list[SiblingLoop]:
        start, stop = stretch.start, stretch.stop
        phases = range(start, start + min(_TRIES, (stop - start) % period) + 1)
        start = next((phase for phase in phases if self.leads_into(phase, period)), start)
        loops: list[SiblingLoop] = []
        for _, turns in groupby(range(start, stop - period + 1, period), lambda at: self.wiring(at, period)):
            starts = list(turns)
            loop = SiblingLoop(starts[0], period, len(starts))
            if loops and loops[-1].turns == 1 and self.leads_into(loops[-1].start, period):
                loop = SiblingLoop(loops.pop().start, period, loop.turns + 1)
            loops.append(loop)
        return [loop for loop in loops if self.is_worth_folding(loop)]

    def split_by_constants(self, loop: SiblingLoop) -> list[SiblingLoop]:
        """Set apart the turns whose constants differ. If they change often the loop stays, and its label says so."""
        starts = range(loop.start, loop.stop, loop.period)
        by_constants = groupby(starts, lambda at: [item.constants for item in self.items[at : at + loop.period]])
        runs = [list(turns) for _, turns in by_constants]
        if len(runs) > _MOST_RUNS:
            return [loop]
        pieces = (SiblingLoop(run[0], loop.period, len(run)) for run in runs)
        return [piece for piece in pieces if self.is_worth_folding(piece)]

    def is_worth_folding(self, loop: SiblingLoop) -> bool:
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


def _covered(loops: list[SiblingLoop]) -> int:
    return sum(loop.stop - loop.start for loop in loops)


def find_loops(outline: Outline, items: Sequence[Item]) -> Iterator[SiblingLoop]:
    stretches = find_repeats([item.key for item in items])
    siblings = _Siblings(outline, items if stretches else ())
    for stretch in stretches:
        best: list[SiblingLoop] = []
        for multiple in range(1, min(_TRIES, stretch.turns // 2) + 1):
            loops = siblings.split(stretch, stretch.period * multiple)
            if _covered(loops) > _CLEARLY_MORE * _covered(best):
                best = loops
            if _covered(best) > _NEARLY_ALL * (stretch.stop - stretch.start):
                break
        for loop in best:
            yield from siblings.split_by_constants(loop)


@dataclass(eq=False)
class Part:
    """Inside a repeat a part stands for one place in every turn, so it has a copy for each."""

    tree: PartTree = field(repr=False)
    kind: ItemKind | Literal["repeat", "span"]
    copies: list[Sequence[Item]] = field(repr=False)
    period: int = 0  # of a repeat
    members: Sequence[Part] = field(default=(), repr=False)  # of a span
    id: str = "p"
    parent: Part | None = field(default=None, repr=False)
    depth: int = 0  # how many modules lie around it
    turn: int | None = None  # of a repeat that was narrowed to one turn, which; see `narrowed`
    whole: Part | None = field(default=None, repr=False)  # the part that it was narrowed from

    @property
    def items(self) -> Sequence[Item]:
        """The copy that speaks for all: the last, as a first turn may lack inputs."""
        return self.copies[-1]

    @property
    def all_items(self) -> list[Item]:
        return [item for copy in self.copies for item in copy]

    @property
    def turns(self) -> list[Sequence[Item]]:
        step = self.period or len(self.items)
        return [copy[at : at + step] for copy in self.copies for at in range(0, len(copy), step)]

    @property
    def times(self) -> int:
        """How many turns each copy has."""
        return len(self.items) // self.period if self.period else 1

    @property
    def body(self) -> Sequence[Item]:
        return self.items[-self.period :]

    @property
    def is_module(self) -> bool:
        """One module, or a repeat of one: either opens straight to the module's inside."""
        return len(self.body) == 1 and self.body[0].kind == "module"

    @property
    def term(self) -> Term | None:
        return self.items[0].term if self.kind == "term" else None

    @property
    def is_terms(self) -> bool:
        """One term, or a span of nothing else."""
        return all(item.kind == "term" for item in self.body)

    @property
    def can_open(self) -> bool:
        return len(self.body) > 1 or self.is_module or bool(self.body[0].children)

    @cached_property
    def nodes(self) -> list[int]:
        return [node for item in self.all_items for node in item.nodes]

    @cached_property
    def turn_of(self) -> dict[int, int]:
        """For each of its nodes, the turn that it is in."""
        return {node: turn for turn, items in enumerate(self.turns) for item in items for node in item.nodes}

    @cached_property
    def marks(self) -> PartMarks:
        return self.tree.outline.marks_in(self.all_items)

    @cached_property
    def is_atom(self) -> bool:
        """Is it one computation, as a Linear is, however many ops get its tensors into position?"""
        if len(self.body) > 1 or self.body[0].kind not in GROUPS:
            return not self.can_open
        inside = self.body[0].children
        if any(item.kind in ("module", "idle") for item in inside):
            return False
        names = [self.tree.op_of(item) for item in inside if self.tree.op_of(item) not in LAYOUT]
        return len(names) <= 1 or names == ["Mm", "Add"]

    @cached_property
    def children(self) -> list[Part]:
        if self.kind == "span":
            children = self.tree.bound(list(self.members))
        elif self.is_module or self.kind in GROUPS:
            children = self.tree.arrange([turn[0].children for turn in self.turns])
        else:
            children = self.tree.arrange(self.turns) if self.can_open else []
        for position, child in enumerate(children):
            child.id, child.parent, child.depth = f"{self.id}-{position}", self, self.depth + self.is_module
        return children

    @cached_property
    def sources(self) -> list[set[int]]:
        return sources(self.children)


def sources(parts: Sequence[Part]) -> list[set[int]]:
    """For each part, the earlier siblings that feed it."""
    position: dict[int | None, int] = {}
    for at, part in enumerate(parts):
        for item in part.items:
            position.update(dict.fromkeys(item.nodes, at))
    feeding = []
    for at, part in enumerate(parts):
        uses = (use for item in part.items for use in item.uses)
        feeding.append({position[use] for use in uses if position.get(use, at) < at})
    links = parts[0].tree.outline.marks.links if parts else {}
    for source, target in links:
        if source in position and target in position and position[source] < position[target]:
            feeding[position[target]].add(position[source])
    return feeding


def _edges_across(parts: Sequence[Part]) -> list[int]:
    """For each part, how many edges a cut just before it would sever."""
    change = [0] * (len(parts) + 1)
    for at, feeding in enumerate(sources(parts)):
        for source in feeding:
            change[source + 1] += 1
            change[at + 1] -= 1
    return list(accumulate(change))


def _best_cut(crossing: list[int], near: int, reach: int) -> int:
    return min(range(near - reach, near + reach + 1), key=lambda at: (crossing[at], abs(at - near)))


def _is_op_of_a_parting(part: Part) -> bool:
    """Any of a module's own ops may be the cause, so they share a box."""
    return part.kind == "op" and [mark.kind for mark in part.marks.found] == ["parted"]


class PartTree:
    """Parts are made as they are asked for, so a picture pays only for what it opens."""

    def __init__(
        self, outline: Outline, *, fan: int = FAN, roll: bool = True, abreast: int = FAN, row_width: int = ROW_WIDTH
    ) -> None:
        """`abreast` is how many terms have room side by side."""
        self.outline, self._fan, self._roll = outline, max(2, min(fan, FAN)), roll
        self.row_width = row_width
        self._most_terms = min(abreast, self._fan // 2)  # the other half is for the model
        self.root = Part(self, "module", [[outline.root]], depth=-1)

    def op_of(self, item: Item) -> str:
        return op_name(self.outline.graph.nodes[item.nodes[-1]].name) if item.kind == "op" else ""

    def find(self, name: str) -> Part | None:
        """The part with that id."""
        part = self.root
        for step in name.split("-")[1:]:
            if not step.isdecimal() or len(step) > _MOST_ID_DIGITS or int(step) >= len(part.children):
                return None
            part = part.children[int(step)]
        return part

    def arrange(self, copies: list[Sequence[Item]]) -> list[Part]:
        """Parts for aligned lists of items: loops rolled up, and loose ops gathered between modules."""
        items = copies[-1]
        loops = {loop.start: loop for loop in find_loops(self.outline, items)} if self._roll else {}
        parts = []
        at = 0
        while at < len(items):
            loop = loops.get(at)
            stop = loop.stop if loop else at + 1
            cut = [copy[at:stop] for copy in copies]
            parts.append(Part(self, "repeat", cut, loop.period) if loop else Part(self, items[at].kind, cut))
            at = stop
        if self.outline.marks.quiet:
            parts = self._gather(parts, lambda part: not part.marks.found and part.kind != "tensor", _LEAST_UNCHANGED)
            parts = self._gather(parts, _is_op_of_a_parting, 2)
        elif len(parts) > _CROWD and any(part.kind in ("module", "repeat") for part in parts):
            parts = self._gather(self._sink_layout(parts), lambda part: part.kind == "op", _LEAST_LOOSE_OPS)
        parts = self._gather(parts, lambda part: part.kind == "term", self._most_terms + 1)
        return self.bound(parts)

    def _span(self, members: Sequence[Part]) -> Part:
        if len(members) == 1:
            return members[0]
        aligned = zip(*(member.copies for member in members))
        return Part(self, "span", [[item for items in copy for item in items] for copy in aligned], members=members)

    def _gather(self, parts: list[Part], loose: Callable[[Part], bool], least: int) -> list[Part]:
        gathered: list[Part] = []
        for is_loose, group in groupby(parts, loose):
            run = list(group)
            gathered += [self._span(run)] if is_loose and least <= len(run) < len(parts) else run
        return gathered

    def _sink_layout(self, parts: list[Part]) -> list[Part]:
        """Move each transpose or view down to its first consumer, so that it joins that op's span."""
        position = list(range(len(parts)))
        first_use: dict[int, int] = {}
        for at, feeding in reversed(list(enumerate(sources(parts)))):
            if parts[at].kind == "op" and self.op_of(parts[at].items[0]) in LAYOUT:
                position[at] = first_use.get(at, at)
            for source in feeding:
                first_use[source] = min(first_use.get(source, len(parts)), position[at])
        return [parts[at] for at in sorted(range(len(parts)), key=position.__getitem__)]

    def _ends(self, parts: list[Part]) -> int:
        """How many of the last parts stay in sight: the loss and, if there is room, its terms and their sum."""
        if parts[-1].kind != "tensor":
            return 0
        arithmetic = takewhile(lambda part: part.is_terms or part.kind == "sum", reversed(parts[:-1]))
        ends = 1 + len(list(arithmetic))
        return ends if ends < self._fan else 1

    def bound(self, parts: list[Part]) -> list[Part]:
        """At most `fan` parts: consecutive ones are gathered, cutting where the fewest edges cross."""
        if len(parts) <= self._fan:
            return parts
        ends = self._ends(parts)
        count = max(2 - ends, min(self._fan - ends, _MOST_SPANS, math.ceil(len(parts) / _PARTS_PER_SPAN)))
        inner = len(parts) - ends
        crossing = _edges_across(parts)
        reach = inner // count // 3  # a cut moves by a third of a span at most, so that no span is empty
        cuts = [_best_cut(crossing, inner * step // count, reach) for step in range(1, count)]
        return [self._span(parts[start:stop]) for start, stop in pairwise([0, *cuts, inner])] + parts[inner:]


Turns = frozenset[tuple[Part, int]]  # repeats, each with the one turn of it to show, from 0


def narrowed(part: Part, turns: Turns) -> Part:
    """A stand-in for its labels, with only the turns that a reader chose. It is in no tree, and never opened."""
    lineage = [part]
    while parent := lineage[0].parent:
        lineage.insert(0, parent)
    chosen = {repeat: turn for repeat, turn in turns if repeat in lineage}
    if not chosen:
        return part
    kept = [0]
    for outer in lineage[:-1]:  # a child has a copy for each turn of each copy of its parent
        shown = [chosen[outer]] if outer in chosen else range(outer.times)
        kept = [copy * outer.times + turn for copy in kept for turn in shown]
    copies = [part.copies[copy] for copy in kept]
    if (turn := chosen.get(part)) is not None:
        copies = [copy[turn * part.period : (turn + 1) * part.period] for copy in copies]
    return replace(part, copies=copies, turn=turn, whole=part)
