"""One graph or one diff on the page: what is open, which turns are chosen, and the picture of it."""

import threading
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from ...compare import Diff
from ...compare.union import MergedGraph
from ...picture.drawing import Drawing, Picture
from ...picture.engine import Engine
from ...picture.fold import EDGES_PER_BOX, Folding, count_boxes
from ...picture.options import MOST_BOXES, PictureOptions
from ...picture.parts import Part, Turns
from ...values.errors import GraphError
from ...values.graph import Capture
from ..diff_report import diff_picture
from .panels import diff_panel, judged, loss_panel, parts_json
from .targets import PictureSearch, Targets, Trail, index_of

_MOST_EDGES = EDGES_PER_BOX * MOST_BOXES
_MOST_OPEN_PARTS = 4 * MOST_BOXES  # a part with one child adds no box, so there may be more of them than boxes
_LAYOUTS_KEPT = 32  # so that closing a part again is instant


class TooMuch(GraphError):
    """More was asked for than can be laid out."""


class Scene:
    def __init__(self, picture: Picture, panel: dict[str, Any], parting: Sequence[int] = ()) -> None:
        """`parting` has the nodes at which two runs part, where the eye is to start."""
        self._picture, self._panel, self._parting = picture, panel, set(parting)
        self._lock = threading.Lock()  # parts are made on demand
        self._laid_out = lru_cache(_LAYOUTS_KEPT)(self._lay_out)

    @classmethod
    def of_loss(cls, capture: Capture, loss: str | None, color: str, engine: Engine) -> "Scene":
        capture = judged(capture)
        graph = capture.graph(loss or capture.graphs[0].name)
        picture = Picture(graph, PictureOptions(color=color), engine, findings=capture.findings)
        return cls(picture, loss_panel(capture, graph))

    @classmethod
    def of_diff(cls, diff: Diff, engine: Engine) -> "Scene":
        union = MergedGraph(diff)
        return cls(diff_picture(diff, engine, union), diff_panel(diff, union), union.parting)

    def show(self, ids: list[str] | None, target: str, turns: str = "") -> dict[str, Any]:
        with self._lock:
            trail = self._targets.trail(target) if target else Trail([], {})
            opened = frozenset(self._opened(ids).union(trail.parts[:-1]))
            chosen = frozenset((self._turns(turns) | trail.turns).items())
        drawing = self._laid_out(opened, chosen, tooltips=False)
        with self._lock:
            parts = parts_json(drawing.view, chosen)
        parting = (box.part.id for box in drawing.view.boxes if self._parting.intersection(box.part.nodes))
        return {
            **self._panel,
            "svg": drawing.svg.decode(),
            "parts": parts,
            "links": drawing.view.edges,
            "open": sorted(part.id for part in opened),
            "turns": dict(sorted((part.id, turn) for part, turn in chosen)),
            "start": next(parting, None) if self._parting else None,
            "focus": trail.parts[-1].id if len(trail.parts) > 1 else None,
        }

    def download(self, ids: list[str] | None, suffix: str, turns: str = "") -> bytes:
        with self._lock:
            opened, chosen = frozenset(self._opened(ids)), frozenset(self._turns(turns).items())
        return self._laid_out(opened, chosen, tooltips=suffix != "png").file(suffix)

    def search(self, query: str) -> dict[str, Any]:
        return self._search.matches(query)

    @cached_property
    def _first(self) -> Drawing:
        """As the saved picture is folded."""
        return self._picture.fitted(tooltips=False)

    @property
    def _start(self) -> Folding:
        return self._first.view.folding

    @cached_property
    def _targets(self) -> Targets:
        return Targets(self._picture, self._start.tree.root)

    @cached_property
    def _search(self) -> PictureSearch:
        return PictureSearch(self._picture.outline)

    def _opened(self, ids: list[str] | None) -> set[Part]:
        tree = self._start.tree
        if ids is None:
            return set(self._start.opened)
        if len(ids) > _MOST_OPEN_PARTS:
            raise TooMuch(f"That would open {len(ids):,} parts. Close some first.")
        opened = {tree.root}
        for part in map(tree.find, sorted(ids, key=len)):
            if part and part.can_open and part.parent in opened:
                opened.add(part)
        return opened

    def _turns(self, text: str) -> dict[Part, int]:
        """From `ID:N,ID:N`. What names no turn of a repeat is passed over, as an address may be old."""
        chosen = {}
        for entry in filter(None, text.split(",")[:_MOST_OPEN_PARTS]):
            name, _, number = entry.partition(":")
            part, turn = self._start.tree.find(name), index_of(number)
            if part and part.period and turn is not None and turn < part.times:
                chosen[part] = turn
        return chosen

    def _lay_out(self, opened: frozenset[Part], turns: Turns, *, tooltips: bool) -> Drawing:
        if opened == self._start.opened and not turns and not tooltips:
            return self._first
        with self._lock:
            if (boxes := count_boxes(opened)) > MOST_BOXES:
                most = f"at most {MOST_BOXES} can be laid out"
                raise TooMuch(f"That would show {boxes:,} boxes, and {most}. Close some first.")
            view = self._picture.view(Folding(self._start.tree, opened), turns)
        if len(view.edges) > _MOST_EDGES:
            raise TooMuch(f"That would show {len(view.edges):,} edges, too many to lay out. Close some parts first.")
        return self._picture.draw(view, tooltips=tooltips, framed=opened - self._start.opened)
