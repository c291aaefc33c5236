"""Spends a picture's budget: chooses which parts to open."""

from collections.abc import Iterable
from enum import IntEnum
from itertools import takewhile
from typing import NamedTuple

from .outline import Item, Outline
from .parts import Part, Tree


class _Pixels(NamedTuple):
    width: int
    height: int


# What a box, and the frame of an open module, take with their gaps.
_BOX = _Pixels(190, 76)
_TERM_BOX = _Pixels(120, 76)  # a name and a weight
_FRAME = _Pixels(30, 60)
_NO_FRAME = _Pixels(0, 0)
_HEADER_HEIGHT = 110

EDGES_PER_BOX = 4  # a denser picture is a tangle, and slow to lay out
_OPS_PER_BOX = 4  # a layer's box holds a few ops; a graph with more than this for each box can't be shown whole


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
    TERM_NAMES = 1
    LOSS = 2
    STRUCTURE = 3
    DETAIL = 4
    NONE = 5


def count_boxes(opened: Iterable[Part]) -> int:
    return 1 + sum(len(part.children) - 1 for part in opened)


def _estimate_size(root: Part, opened: set[Part]) -> _Pixels:
    """The picture's size before any layout, with each part in the rank after its sources."""
    sizes: dict[Part, _Pixels] = {}
    for part in sorted(opened, key=lambda part: -part.id.count("-")):  # the innermost first
        ranks: list[int] = []
        ends: list[int] = []
        widths: dict[int, int] = {}
        for at, (child, feeding) in enumerate(zip(part.children, part.sources)):
            size = sizes.get(child, _TERM_BOX if child.term else _BOX)
            if at and child.body[0].kind == part.children[at - 1].body[0].kind == "idle":
                feeding = {at - 1}  # idle modules stand in a column
            ranks.append(max((ranks[source] + 1 for source in feeding), default=0))
            ends.append(max((ends[source] for source in feeding), default=0) + size.height)
            widths[ranks[-1]] = widths.get(ranks[-1], 0) + size.width
        frame = _NO_FRAME if part.kind == "span" or part is root else _FRAME
        sizes[part] = _Pixels(max(widths.values()) + frame.width, max(ends) + frame.height)
    return _Pixels(sizes[root].width, sizes[root].height + _HEADER_HEIGHT)


def _fits(root: Part, opened: set[Part], budget: Budget) -> bool:
    edges = sum(len(feeding) for part in opened for feeding in part.sources)
    if count_boxes(opened) > budget.boxes or edges > EDGES_PER_BOX * budget.boxes:
        return False
    size = _estimate_size(root, opened)
    return size.width <= budget.width and size.height <= budget.height


def _ends_the_step(item: Item, tree: Tree, most: int) -> bool:
    """Is it among the step's last few ops, which no module follows?"""
    tail = takewhile(lambda other: other.kind != "module", reversed(tree.outline.root.children[-most:]))
    return item in tail


def _need(part: Part, budget: Budget) -> _Need:
    if part.is_atom or (part.is_module and budget.depth and part.depth + 1 >= budget.depth):
        return _Need.NONE
    if part.marks.found and not part.marks.uniform:
        return _Need.MARK
    if part.kind == "span" and any(item.term for item in part.body):
        return _Need.TERM_NAMES
    if part.tree.outline.marks.quiet or not part.nodes or part.kind == "sum":
        return _Need.NONE
    return _need_without_marks(part, budget)


def _need_without_marks(part: Part, budget: Budget) -> _Need:
    inside = part.body[0].children if part.is_module else part.body
    if any(item.kind in ("module", "idle") for item in inside):
        return _Need.STRUCTURE
    if not budget.detail:
        return _Need.NONE
    if part.term:  # ahead of the model, the terms together get a third of the boxes
        allowance = budget.boxes // 3 // len(part.tree.outline.graph.terms)
        return _Need.LOSS if len(part.children) <= allowance else _Need.DETAIL
    if part.kind == "span" and part.depth == 0 and _ends_the_step(part.items[0], part.tree, budget.boxes // 2):
        return _Need.LOSS
    return _Need.STRUCTURE if part.kind == "repeat" and not part.is_module else _Need.DETAIL


def _precedence(part: Part) -> tuple[int, int]:
    """Among equal needs: terms from the shortest, as a formula reads best whole; then the rest from the largest."""
    return (0, len(part.nodes)) if part.term else (1, -len(part.nodes))


def _family(part: Part) -> object:
    """Modules of one class open together, or else only the largest does. Containers go by their parent."""
    kind = part.tree.outline.graph.calls[part.body[0].call].kind if part.is_module else ""
    return (kind, part.parent) if kind == "Sequential" else kind or part


class _Opener:
    """Opens parts, best reason first, for as long as the picture fits its budget.

    `sparing` is for a graph that won't fit whole: one block then stands for its stacks, and plain ops
    may fill only two thirds of the picture, as a few more of them would only be noise.
    """

    def __init__(self, tree: Tree, budget: Budget, *, sparing: bool = False) -> None:
        self._tree, self._budget, self._sparing = tree, budget, sparing
        self._opened = {tree.root}
        self._waiting = {child: _need(child, budget) for child in tree.root.children}
        self._represented: set[object] = set()  # families of which one open member stands for the rest
        self.opened_all = True  # of the parts that are worth opening

    def run(self) -> Folding:
        waiting = self._waiting
        while waiting and min(waiting.values()) < _Need.NONE:
            self._consider(min(waiting, key=lambda part: (waiting[part], *_precedence(part))))
        return Folding(self._tree, frozenset(self._opened))

    def _consider(self, best: Part) -> None:
        """Open a part with its family, or alone, or give it up."""
        waiting, need = self._waiting, self._waiting[best]
        family = [part for part in waiting if _family(part) == _family(best) and waiting[part] == need]
        chosen = self._first_that_fits(self._attempts(best, family, need), need)
        self.opened_all &= len(chosen) == len(family)
        if not chosen:
            for part in family if need == _Need.DETAIL else [best]:
                del waiting[part]
            return
        if len(chosen) < len(family) or (self._sparing and need == _Need.MARK):
            self._represented.add(_family(best))
        self._open(chosen)

    def _attempts(self, best: Part, family: list[Part], need: _Need) -> list[list[Part]]:
        if need != _Need.MARK and _family(best) in self._represented:
            return []
        if self._sparing and need == _Need.STRUCTURE and any(part.period for part in family):
            return [[best]]
        return [family, [best]] if len(family) > 1 and need != _Need.DETAIL else [family]

    def _first_that_fits(self, attempts: list[list[Part]], need: _Need) -> list[Part]:
        budget = self._budget
        if self._sparing and need == _Need.DETAIL:
            budget = budget._replace(boxes=budget.boxes * 2 // 3, height=budget.height * 2 // 3)
        return next((parts for parts in attempts if _fits(self._tree.root, self._opened.union(parts), budget)), [])

    def _open(self, parts: list[Part]) -> None:
        for part in parts:
            del self._waiting[part]
            self._opened.add(part)
            self._waiting.update((child, _need(child, self._budget)) for child in part.children)


def fold(outline: Outline, budget: Budget) -> Folding:
    """Every op, if the graph is small. Otherwise repeats rolled up, and the largest parts opened first."""
    if budget.boxes < 2:
        return Folding(Tree(outline), frozenset())
    abreast = budget.width // _TERM_BOX.width
    if len(outline.rank) <= _OPS_PER_BOX * budget.boxes and not outline.marks.quiet and not budget.depth:
        unrolled = _Opener(Tree(outline, fan=budget.boxes, roll=False, abreast=abreast), budget)
        folding = unrolled.run()
        # Past half the budget, repeats read better rolled up.
        if unrolled.opened_all and count_boxes(folding.opened) <= budget.boxes // 2:
            return folding
    tree = Tree(outline, fan=budget.boxes, abreast=abreast)
    rolled = _Opener(tree, budget)
    folding = rolled.run()
    return folding if rolled.opened_all or budget.depth else _Opener(tree, budget, sparing=True).run()
