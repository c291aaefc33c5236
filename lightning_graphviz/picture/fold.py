"""Spends a picture's budget: chooses which parts to open."""

from collections.abc import Iterable
from enum import IntEnum
from itertools import takewhile
from typing import NamedTuple

from .outline import Item, Outline
from .parts import Part, Tree

# What a box, and the frame of an open module, take with their gaps, in pixels.
_BOX = (190, 76)
_FRAME = (30, 60)
_HEADER = 110


class Budget(NamedTuple):
    boxes: int
    width: int
    height: int
    depth: int | None = None
    detail: bool = True  # may runs of plain ops be opened?


class Folding(NamedTuple):
    tree: Tree
    opened: frozenset[Part]


class _Need(IntEnum):
    """Why a part is worth opening, best reason first."""

    MARK = 0
    LOSS = 1
    STRUCTURE = 2
    DETAIL = 3
    NONE = 4


def count_boxes(opened: Iterable[Part]) -> int:
    return 1 + sum(len(part.children) - 1 for part in opened)


def _size(root: Part, opened: set[Part]) -> tuple[int, int]:
    """An estimate of the picture's width and height: each part in the rank after its sources."""
    sizes: dict[Part, tuple[int, int]] = {}
    for part in sorted(opened, key=lambda part: -part.id.count("-")):
        ranks: list[int] = []
        ends: list[int] = []
        widths: dict[int, int] = {}
        for at, (child, feeding) in enumerate(zip(part.children, part.sources)):
            width, height = sizes.get(child, _BOX)
            if at and child.body[0].kind == part.children[at - 1].body[0].kind == "idle":
                feeding = {at - 1}  # idle modules stand in a column
            ranks.append(max((ranks[source] + 1 for source in feeding), default=0))
            ends.append(max((ends[source] for source in feeding), default=0) + height)
            widths[ranks[-1]] = widths.get(ranks[-1], 0) + width
        frame = (0, 0) if part.kind == "span" or part is root else _FRAME
        sizes[part] = max(widths.values()) + frame[0], max(ends) + frame[1]
    return sizes[root][0], sizes[root][1] + _HEADER


def _fits(root: Part, opened: set[Part], budget: Budget) -> bool:
    edges = sum(len(feeding) for part in opened for feeding in part.sources)
    if count_boxes(opened) > budget.boxes or edges > 4 * budget.boxes:
        return False
    width, height = _size(root, opened)
    return width <= budget.width and height <= budget.height


def _ends_the_step(item: Item, tree: Tree, most: int) -> bool:
    """Is it among the step's last few ops, which no module follows?"""
    tail = takewhile(lambda other: other.kind != "module", reversed(tree.outline.root.children[-most:]))
    return item in tail


def _need(part: Part, budget: Budget) -> _Need:
    marks, alike = part.marks
    if part.is_atom or (part.is_module and budget.depth and part.depth + 1 >= budget.depth):
        return _Need.NONE
    if marks and not alike:
        return _Need.MARK
    if part.tree.outline.marks.quiet or not part.nodes:
        return _Need.NONE
    inside = part.body[0].children if part.is_module else part.body
    if any(item.kind in ("module", "idle") for item in inside):
        return _Need.STRUCTURE
    if not budget.detail:
        return _Need.NONE
    if part.kind == "span" and part.depth == 0 and _ends_the_step(part.items[0], part.tree, budget.boxes // 2):
        return _Need.LOSS
    return _Need.STRUCTURE if part.kind == "repeat" and not part.is_module else _Need.DETAIL


def _family(part: Part) -> object:
    """Modules of one class open together, or else only the largest does. Containers go by their parent."""
    kind = part.tree.outline.graph.calls[part.body[0].call].kind if part.is_module else ""
    return (kind, part.parent) if kind == "Sequential" else kind or part


def _spend(tree: Tree, budget: Budget, *, sparing: bool = False) -> tuple[set[Part], bool]:
    """The parts to open, and whether they are all that are worth opening.

    `sparing` is for a graph that won't fit whole: one block then stands for its stacks, and plain ops
    may not fill the picture, as a few more of them would only be noise.
    """
    modest = budget._replace(boxes=budget.boxes * 2 // 3, height=budget.height * 2 // 3)
    opened, whole = {tree.root}, True
    waiting = {child: _need(child, budget) for child in tree.root.children}
    shown: set[object] = set()  # families of which one member stands for the rest
    while waiting and min(waiting.values()) < _Need.NONE:
        best = min(waiting, key=lambda part: (waiting[part], -len(part.nodes)))
        need = waiting[best]
        family = [part for part in waiting if _family(part) == _family(best) and waiting[part] == need]
        attempts = [family, [best]] if len(family) > 1 and need != _Need.DETAIL else [family]
        if need != _Need.MARK and _family(best) in shown:
            attempts = []
        elif sparing and need == _Need.STRUCTURE and any(part.period for part in family):
            attempts = [[best]]
        allowed = modest if sparing and need == _Need.DETAIL else budget
        chosen = next((parts for parts in attempts if _fits(tree.root, opened.union(parts), allowed)), [])
        whole &= len(chosen) == len(family)
        if chosen and (len(chosen) < len(family) or (sparing and need == _Need.MARK)):
            shown.add(_family(best))
        for part in chosen or (family if need == _Need.DETAIL else [best]):
            del waiting[part]
        opened.update(chosen)
        waiting.update((child, _need(child, budget)) for part in chosen for child in part.children)
    return opened, whole


def fold(outline: Outline, budget: Budget) -> Folding:
    """Every op, if the graph is small. Otherwise repeats rolled up, and the largest parts opened first."""
    if budget.boxes < 2:
        return Folding(Tree(outline), frozenset())
    if len(outline.rank) <= 4 * budget.boxes and not outline.marks.quiet and not budget.depth:
        tree = Tree(outline, fan=budget.boxes, roll=False)
        opened, whole = _spend(tree, budget)
        if whole and count_boxes(opened) <= budget.boxes // 2:
            return Folding(tree, frozenset(opened))
    tree = Tree(outline, fan=budget.boxes)
    opened, whole = _spend(tree, budget)
    if not whole and not budget.depth:
        opened, _ = _spend(tree, budget, sparing=True)
    return Folding(tree, frozenset(opened))
