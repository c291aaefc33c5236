"""The tree of parts that a picture can show closed, as one box, or open, as their children."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate, groupby, takewhile
from typing import Literal

from ..values.nodes import Term
from ..values.ops import LAYOUT, op_name
from .loops import find_loops
from .marks import PartMarks
from .outline import GROUPS, Item, ItemKind, Outline

FAN = 24  # more children than this are gathered into spans
ROW_WIDTH = 1300  # pixels of parts side by side; further ones go into another row
_CROWD = 12  # among fewer siblings than this, loose ops are no clutter
_LEAST_LOOSE_OPS = 4  # a span of fewer saves too little to be worth hiding them
_LEAST_UNCHANGED = 3  # the same in a diff, where unchanged parts matter less
_PARTS_PER_SPAN = 6  # what opening a span should show, where a long row is cut up
_MOST_SPANS = 12  # for one row; a longer row gets longer spans, which are cut up in turn
_MOST_ID_DIGITS = 6  # an id comes from a request, and `int` is slow on a huge one


@dataclass(eq=False)
class Part:
    """Inside a repeat a part stands for one place in every turn, so it has a copy for each."""

    tree: Tree = field(repr=False)
    kind: ItemKind | Literal["repeat", "span"]
    copies: list[Sequence[Item]] = field(repr=False)
    period: int = 0  # of a repeat
    members: Sequence[Part] = field(default=(), repr=False)  # of a span
    id: str = "p"
    parent: Part | None = field(default=None, repr=False)
    depth: int = 0  # how many modules lie around it
    turn: int | None = None  # of a repeat that was narrowed to one turn, which; see `turns.py`
    whole: Part | None = field(default=None, repr=False)  # the part that it was narrowed from

    @property
    def items(self) -> Sequence[Item]:
        """The copy that speaks for all: the last, as a first turn may lack inputs."""
        return self.copies[-1]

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
        return [node for copy in self.copies for item in copy for node in item.nodes]

    @cached_property
    def turn_of(self) -> dict[int, int]:
        """For each of its nodes, the turn that it is in."""
        return {node: turn for turn, items in enumerate(self.turns) for item in items for node in item.nodes}

    @cached_property
    def marks(self) -> PartMarks:
        return self.tree.outline.marks_in(item for copy in self.copies for item in copy)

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
    position = {node: at for at, part in enumerate(parts) for item in part.items for node in item.nodes}
    feeding = [
        {position[use] for item in part.items for use in item.uses if use is not None and position.get(use, at) < at}
        for at, part in enumerate(parts)
    ]
    for source, target in parts[0].tree.outline.marks.links if parts else ():
        if position.get(source, len(parts)) < position.get(target, 0):
            feeding[position[target]].add(position[source])
    return feeding


def _distance(one: int, other: int) -> int:
    return abs(one - other)


class Tree:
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
        change = [0] * (len(parts) + 1)
        for at, feeding in enumerate(sources(parts)):
            for source in feeding:
                change[source + 1] += 1
                change[at + 1] -= 1
        crossing = list(accumulate(change))
        reach = inner // count // 3  # a cut moves by a third of a span at most, so that no span is empty
        cuts = [0]
        for even in (inner * step // count for step in range(1, count)):
            nearest_first = sorted(range(even - reach, even + reach + 1), key=partial(_distance, even))
            cuts.append(min(nearest_first, key=crossing.__getitem__))
        return [self._span(parts[a:b]) for a, b in zip(cuts, [*cuts[1:], inner])] + parts[inner:]
