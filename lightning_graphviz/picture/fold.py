"""Spends a picture's budget: chooses which parts to open, by the size that they are reckoned to take."""

from collections.abc import Iterable
from enum import IntEnum
from itertools import takewhile
from typing import NamedTuple

from .outline import Item, Outline
from .parts import ROW_WIDTH, Part, PartTree

_HEADER_HEIGHT = 110

EDGES_PER_BOX = 4  # a denser picture is a tangle, and slow to lay out
_OPS_PER_BOX = 4  # a layer's box holds a few ops; a graph with more than this for each box can't be shown whole


class Pixels(NamedTuple):
    width: int
    height: int


# What a box, and the frame of an open module, take with their gaps.
BOX = Pixels(190, 76)
TERM_BOX = Pixels(120, 76)  # a name and a weight
_FRAME = Pixels(40, 60)
_NO_FRAME = Pixels(0, 0)


class Rows(NamedTuple):
    sizes: dict[Part, Pixels]  # of the open parts
    stacked: list[tuple[Part, Part]]  # siblings that no edge joins, of which the second must stand below the first


def plan_rows(opened: Iterable[Part]) -> Rows:
    """Where parts will stand, reckoned before any layout: each in a row below its sources, and no row too wide."""
    rows = Rows({}, [])
    for part in sorted(opened, key=lambda part: (-part.id.count("-"), part.id)):  # the innermost first
        inner = _plan_children(part, rows)
        frame = _NO_FRAME if part.kind == "span" or part.parent is None else _FRAME
        rows.sizes[part] = Pixels(inner.width + frame.width, inner.height + frame.height)
    return rows


def _is_idle(part: Part) -> bool:
    return part.body[0].kind == "idle"


def _plan_children(part: Part, rows: Rows) -> Pixels:
    children = part.children
    row_of: list[int] = []
    bottoms: list[int] = []
    members: dict[int, list[int]] = {}
    widths: dict[int, int] = {}
    for at, (child, feeding) in enumerate(zip(children, part.sources)):
        size = rows.sizes.get(child, TERM_BOX if child.term else BOX)
        above = None  # the sibling that it must stand below, though no edge joins them
        row = max((row_of[source] + 1 for source in feeding), default=0)
        if at and _is_idle(child) and _is_idle(children[at - 1]):  # idle modules are a column
            above, row = at - 1, row_of[at - 1] + 1
        while row in widths and widths[row] + size.width > part.tree.row_width:
            column = len(members.get(row + 1, ())) % len(members[row])
            above = members[row][column]
            row += 1
        top = max((bottoms[source] for source in feeding), default=0)
        if above is not None:
            rows.stacked.append((children[above], child))
            top = max(top, bottoms[above])
        row_of.append(row)
        bottoms.append(top + size.height)
        members.setdefault(row, []).append(at)
        widths[row] = widths.get(row, 0) + size.width
    working = next((child for child in children if not _is_idle(child)), None)
    if working and _is_idle(children[0]) and part.parent:  # or it would rise to the top, and stretch its frame
        rows.stacked.append((working, children[0]))
    return Pixels(max(widths.values()), max(bottoms))


class Budget(NamedTuple):
    boxes: int
    width: int
    height: int
    depth: int | None = None
    detail: bool = True  # may runs of plain ops be opened?
    module: str | None = None  # the one that was asked for


class Folding(NamedTuple):
    tree: PartTree
    opened: frozenset[Part]


class _Need(IntEnum):
    """Why a part is worth opening, best reason first."""

    TOP_NAMES = 0
    MARK = 1
    TERM_NAMES = 2
    NAMES = 3
    LOSS = 4
    STRUCTURE = 5
    DETAIL = 6
    NONE = 7


def count_boxes(opened: Iterable[Part]) -> int:
    return 1 + sum(len(part.children) - 1 for part in opened)


def _fits(root: Part, opened: set[Part], budget: Budget) -> bool:
    edges = sum(len(feeding) for part in opened for feeding in part.sources)
    if count_boxes(opened) > budget.boxes or edges > EDGES_PER_BOX * budget.boxes:
        return False
    size = plan_rows(opened).sizes[root]
    return size.width <= budget.width and size.height + _HEADER_HEIGHT <= budget.height


def _ends_the_step(item: Item, tree: PartTree, most: int) -> bool:
    """Is it among the step's last few ops, which no module follows?"""
    tail = takewhile(lambda other: other.kind != "module", reversed(tree.outline.root.children[-most:]))
    return item in tail


def _need(part: Part, budget: Budget) -> _Need:
    if part.is_atom or (part.is_module and budget.depth and part.depth + 1 >= budget.depth):
        return _Need.NONE
    if part.is_module and part.tree.outline.is_recurrent(part.body[0]) and part.body[0].path != budget.module:
        return _Need.NONE  # its ops are torch's own, and another device has others
    hides_names = part.kind == "span" and any(item.path for item in part.body) and not part.tree.outline.marks.quiet
    if hides_names and part.depth == 0:
        return _Need.TOP_NAMES
    if part.marks.found and not part.marks.uniform:
        return _Need.MARK
    if part.kind == "span" and any(item.term for item in part.body):
        return _Need.TERM_NAMES
    if hides_names:
        return _Need.NAMES
    if not part.nodes or part.kind == "sum":
        return _Need.NONE
    if (marks := part.tree.outline.marks).quiet:  # where nothing is marked, the shades are all that there is to see
        inside = part.body[0].children if part.is_module else part.body
        has_shades = not marks.nodes and any(item.path in marks.distances for item in inside)
        return _Need.STRUCTURE if has_shades else _Need.NONE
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
    if kind == "Sequential":
        return kind, part.parent
    return kind or part


class _Opener:
    """Opens parts, best reason first, for as long as the picture fits its budget.

    `sparing` is for a graph that won't fit whole: one block then stands for its stacks, and plain ops
    may fill only two thirds of the picture, as a few more of them would only be noise.
    """

    def __init__(self, tree: PartTree, budget: Budget, *, sparing: bool = False) -> None:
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
        return Folding(PartTree(outline), frozenset())
    abreast = budget.width // TERM_BOX.width
    row_width = min(budget.width, max(ROW_WIDTH, budget.width // 3))
    if len(outline.rank) <= _OPS_PER_BOX * budget.boxes and not outline.marks.quiet and not budget.depth:
        tree = PartTree(outline, fan=budget.boxes, roll=False, abreast=abreast, row_width=row_width)
        unrolled = _Opener(tree, budget)
        folding = unrolled.run()
        # Past half the budget, repeats read better rolled up.
        if unrolled.opened_all and count_boxes(folding.opened) <= budget.boxes // 2:
            return folding
    tree = PartTree(outline, fan=budget.boxes, abreast=abreast, row_width=row_width)
    rolled = _Opener(tree, budget)
    folding = rolled.run()
    if rolled.opened_all or budget.depth:
        return folding
    return _Opener(tree, budget, sparing=True).run()
