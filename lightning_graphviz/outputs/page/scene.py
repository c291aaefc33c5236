"""One graph or one diff on the page: what is open, which turns are chosen, and the picture of it."""

import threading
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from ...compare import Diff
from ...compare.union import MergedGraph
from ...picture.drawing import Drawing, Fitted, Picture
from ...picture.engine import Engine
from ...picture.fold import EDGES_PER_BOX, Folding, count_boxes
from ...picture.labels import Labels
from ...picture.options import MOST_BOXES, PictureOptions
from ...picture.parts import Part, Turns, narrowed, turns_around
from ...picture.view import View, make_view
from ...values.errors import GraphError
from ...values.graph import Capture
from ..diff_report import diff_picture
from .panels import diff_panel, judged, loss_panel, parts_json
from .targets import PictureSearch, Targets, Trail, index_of

_MOST_EDGES = EDGES_PER_BOX * MOST_BOXES
_MOST_OPEN_PARTS = 4 * MOST_BOXES  # a part with one child adds no box, so there may be more of them than boxes
_LAYOUTS_KEPT = 32  # so that closing a part again is instant
_LABELS_KEPT = _MOST_OPEN_PARTS + MOST_BOXES  # the largest view's, so that the next labels only what is new


class TooMuch(GraphError):
    """More was asked for than can be laid out."""


def _labels(part: Part, turns: Turns) -> Labels:
    return Labels(narrowed(part, turns))


class Scene:
    def __init__(
        self, picture: Picture, engine: Engine, color: str, panel: dict[str, Any], parting: Sequence[int] = ()
    ) -> None:
        """`parting` has the nodes at which two runs part, where the eye is to start."""
        self._parting = set(parting)
        self._picture, self._engine, self._color, self._panel = picture, engine, color, panel
        self._lock = threading.Lock()  # parts are made on demand
        self._laid_out = lru_cache(_LAYOUTS_KEPT)(self._lay_out)
        self._labels = lru_cache(_LABELS_KEPT)(_labels)

    @classmethod
    def of_loss(cls, capture: Capture, loss: str | None, color: str, engine: Engine) -> "Scene":
        capture = judged(capture)
        graph = capture.graph(loss or capture.graphs[0].name)
        picture = Picture(graph, PictureOptions(color=color), engine, findings=capture.findings)
        return cls(picture, engine, color, loss_panel(capture, graph))

    @classmethod
    def of_diff(cls, diff: Diff, engine: Engine) -> "Scene":
        union = MergedGraph(diff)
        return cls(diff_picture(diff, engine, union), engine, "kind", diff_panel(diff, union), union.parting)

    def show(self, ids: list[str] | None, target: str, turns: str = "") -> dict[str, Any]:
        with self._lock:
            trail = self._targets.trail(target) if target else Trail([], {})
            opened = frozenset(self._opened(ids).union(trail.parts[:-1]))
            chosen = self._turns(turns) | trail.turns
        view, drawing = self._laid_out(opened, frozenset(chosen.items()), tooltips=False)
        with self._lock:
            parts = parts_json(view, frozenset(chosen.items()))
        return {
            **self._panel,
            "svg": drawing.svg.decode(),
            "parts": parts,
            "links": view.edges,
            "open": sorted(part.id for part in opened),
            "turns": {part.id: turn for part, turn in chosen.items()},
            "start": next((box.part.id for box in view.boxes if self._parting.intersection(box.part.nodes)), None),
            "focus": trail.parts[-1].id if len(trail.parts) > 1 else None,
        }

    def download(self, ids: list[str] | None, suffix: str, turns: str = "") -> bytes:
        with self._lock:
            opened, chosen = frozenset(self._opened(ids)), frozenset(self._turns(turns).items())
        return self._laid_out(opened, chosen, tooltips=suffix != "png")[1].file(suffix)

    def search(self, query: str) -> dict[str, Any]:
        return self._search.matches(query)

    @cached_property
    def _first(self) -> Fitted:
        """As the saved picture is folded."""
        return self._picture.within_budget(lambda part: self._labels(part, frozenset()), tooltips=False)

    @property
    def _start(self) -> Folding:
        return self._first.folding

    @cached_property
    def _targets(self) -> Targets:
        return Targets(self._start.tree, self._picture.moved)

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

    def _lay_out(self, opened: frozenset[Part], turns: Turns, *, tooltips: bool) -> tuple[View, Drawing]:
        if opened == self._start.opened and not turns and not tooltips:
            return self._first.view, self._first.drawing
        with self._lock:
            view = self._view(opened, turns)
        return view, Drawing(view, self._engine, self._color, framed=opened - self._start.opened, tooltips=tooltips)

    def _view(self, opened: frozenset[Part], turns: Turns) -> View:
        if (boxes := count_boxes(opened)) > MOST_BOXES:
            raise TooMuch(
                f"That would show {boxes:,} boxes, and at most {MOST_BOXES} can be laid out. Close some first."
            )
        view = make_view(
            Folding(self._start.tree, opened),
            self._picture.title,
            self._picture.subtitle,
            lambda part: self._labels(part, turns_around(part, turns)),
        )
        if len(view.edges) > _MOST_EDGES:
            raise TooMuch(f"That would show {len(view.edges):,} edges, too many to lay out. Close some parts first.")
        return view
