"""One graph or one diff on the page: what is open, what a search finds, and the picture of it."""

import threading
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any

from ...compare import Diff
from ...compare.union import Union
from ...picture import Picture
from ...picture.dot import to_dot
from ...picture.engine import Engine
from ...picture.fold import Folding, count_boxes
from ...picture.options import MOST_BOXES, Options
from ...picture.parts import Part
from ...picture.svg import centre_text
from ...picture.view import View, make_view
from ...values import paths
from ...values.errors import GraphError
from ...values.graph import Capture, Finding
from ...values.ops import op_name
from .. import diff_report
from ..report import finding_json

_MOST_EDGES = 4 * MOST_BOXES
_MOST_MATCHES = 40


class TooMuch(GraphError):
    """More was asked for than can be laid out."""


def _first_place(finding: Finding, loss: str) -> dict[str, str]:
    """A target is `node:INDEX` or `path:PATH`."""
    for name, node in sorted(finding.places, key=lambda place: place[0] != loss):
        return {"loss": name, "target": f"node:{node}"}
    return {"loss": loss, "target": f"path:{finding.subjects[0]}" if finding.subjects else ""}


class Scene:
    def __init__(self, picture: Picture, engine: Engine, color: str, notes: dict[str, Any]) -> None:
        self._picture, self._engine, self._color, self._notes = picture, engine, color, notes
        self._lock = threading.Lock()  # parts are made on demand
        self._render = lru_cache(32)(self._lay_out)

    def _lay_out(self, dot: str, suffix: str) -> bytes:
        data = self._engine.render(dot, [suffix])[suffix]
        return centre_text(data) if suffix == "svg" else data

    @classmethod
    def of_loss(cls, capture: Capture, loss: str | None, color: str, engine: Engine) -> "Scene":
        graph = capture.graph(loss or capture.graphs[0].name)
        findings = [{**finding_json(finding), **_first_place(finding, graph.name)} for finding in capture.findings]
        picture = Picture(graph, Options(color=color), engine, findings=capture.findings)
        return cls(picture, engine, color, {"findings": findings, "limits": capture.limits})

    @classmethod
    def of_diff(cls, diff: Diff, engine: Engine) -> "Scene":
        union = Union(diff)
        spots = [next((spot for edit in change.edits for spot in edit.spots), None) for change in diff.changes]
        targets = ["" if spot is None else f"node:{union.index[spot]}" for spot in spots]
        lines = [{"kind": kind, "message": text, "target": ""} for kind, text in diff.lines()]
        for line, target in zip(lines, targets):
            line["target"] = target
        return cls(
            diff_report.picture(diff, engine, union), engine, "kind", {"headline": diff.headline, "changes": lines}
        )

    @cached_property
    def _start(self) -> Folding:
        """As the saved picture is folded."""
        return self._picture.within_budget([]).folding

    def _opened(self, ids: list[str] | None) -> set[Part]:
        tree = self._start.tree
        if ids is None:
            return set(self._start.opened)
        if len(ids) > 4 * MOST_BOXES:
            raise TooMuch(f"That would open {len(ids):,} parts. Close some first.")
        opened = {tree.root}
        for part in map(tree.find, sorted(ids, key=len)):
            if part and part.can_open and part.parent in opened:
                opened.add(part)
        return opened

    def _path_to(self, target: str) -> list[Part]:
        """The parts from the root down to the one that shows a target."""
        kind, _, name = target.partition(":")
        graph = self._picture.outline.graph
        node = int(name) if kind in ("node", "op") and name.isdecimal() and len(name) < 10 else None
        if kind == "path":
            calls = {index for index, call in enumerate(graph.calls) if paths.within(call.path, name)}
            node = next(
                (i for i, n in enumerate(graph.nodes) if n.call in calls or (n.kind == "parameter" and n.name == name)),
                None,
            )
        trail = [self._start.tree.root]
        while below := next((child for child in trail[-1].children if _holds(child, node, name)), None):
            trail.append(below)
            whole = kind == "path" and below.is_module and any(paths.within(turn[0].path, name) for turn in below.turns)
            if whole or (below.is_atom and kind != "op"):
                break
        return trail

    def _view(self, opened: set[Part]) -> tuple[View, str]:
        if (boxes := count_boxes(opened)) > MOST_BOXES:
            raise TooMuch(
                f"That would show {boxes:,} boxes, and at most {MOST_BOXES} can be laid out. Close some first."
            )
        view = make_view(Folding(self._start.tree, frozenset(opened)), self._picture.title, self._picture.subtitle)
        if len(view.edges) > _MOST_EDGES:
            raise TooMuch(f"That would show {len(view.edges):,} edges, too many to lay out. Close some parts first.")
        return view, to_dot(view, self._color, framed=opened - self._start.opened)

    def show(self, ids: list[str] | None, target: str) -> dict[str, Any]:
        with self._lock:
            trail = self._path_to(target) if target else []
            opened = self._opened(ids).union(trail[:-1])
            view, dot = self._view(opened)
            parts = {
                box.part.id: {
                    "title": " · ".join(filter(None, box.labels.title)),
                    "details": box.labels.details,
                    "opens": box.part.can_open,
                    "atom": box.part.is_atom,
                }
                for box in view.boxes + view.frames
            }
        return {
            **self._notes,
            "svg": self._render(dot, "svg").decode(),
            "parts": parts,
            "open": sorted(part.id for part in opened),
            "focus": trail[-1].id if len(trail) > 1 else None,
        }

    def download(self, ids: list[str] | None, suffix: str) -> bytes:
        with self._lock:
            dot = self._view(self._opened(ids))[1]
        return dot.encode() if suffix == "dot" else self._render(dot, suffix)

    def _entries(self) -> Iterator[tuple[str, str, str]]:
        outline = self._picture.outline
        graph = outline.graph
        idle = {path: kind for path, kind in outline.kinds.items() if path in outline.owned}
        for path, kind in {**{call.path: call.kind for call in graph.calls[1:]}, **idle}.items():
            yield path, kind or "module", f"path:{path}"
        leaves = [node.name for node in graph.nodes if node.kind == "parameter" and node.name]
        for name in dict.fromkeys([*(parameter.name for parameter in graph.model.parameters), *leaves]):
            yield name, "parameter", f"path:{name}"
        firsts: dict[tuple[str, str], int] = {}
        for index, node in enumerate(graph.nodes):
            if node.kind == "op":
                firsts.setdefault((node.name, graph.call_of(node).path), index)
        for (name, path), index in firsts.items():
            yield op_name(name), f"{name} in {path}" if path else name, f"op:{index}"

    def search(self, query: str) -> dict[str, Any]:
        words = query.lower().split()
        found = [entry for entry in self._entries() if all(word in f"{entry[0]} {entry[1]}".lower() for word in words)]
        found.sort(key=lambda entry: not entry[0].lower().endswith(query.lower().strip()))
        return {
            "matches": [dict(zip(("name", "kind", "target"), entry)) for entry in found[:_MOST_MATCHES]],
            "total": len(found),
        }


def _holds(part: Part, node: int | None, path: str) -> bool:
    """Is the node in it; or, for a module that has no node, that module's idle box?"""
    if node is not None:
        return node in part.nodes
    stack = [item for copy in part.copies for item in copy]
    while stack:
        item = stack.pop()
        if item.kind == "idle" and (paths.within(path, item.path) or paths.within(item.path, path)):
            return True
        stack += item.children
    return False
