"""The page's WSGI app: its static files, and the routes that answer from a Source."""

import json
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from werkzeug import Request, Response

from ...compare import diff, with_later_graph
from ...picture.engine import Engine, font_files
from ...values.errors import GraphError, explain
from ...values.graph import Capture
from ...values.history import History, joined_history
from ...values.run import Run
from .catalog import Catalog, Listed, ListedRun, SweepTable, first_warnings, labels, run_json
from .scene import Scene, TooMuch
from .source import Source, Stored
from .timeline import Timelines

_MOST_WORD_BYTES = 80  # two runs' names and the rest then fit the 255 that file systems take

_STATIC = {path.name: path for path in Path(__file__).with_name("static").iterdir()} | font_files()
_TYPES = {
    "js": "text/javascript",
    "css": "text/css",
    "html": "text/html",
    "ttf": "font/ttf",
    "svg": "image/svg+xml",
    "png": "image/png",
    "dot": "text/vnd.graphviz",
}
_LAYOUT_SECONDS = 10  # someone is waiting
_LAYOUTS_AT_ONCE = 3  # each is a process, on a machine that may be training
_CAPTURES_KEPT = 8  # each may take many megabytes


def _word(text: str) -> str:
    """A long one keeps its end, as that is where a sweep's names differ."""
    word = re.sub(r"[^\w.=+-]+", "_", text)
    return word.encode()[-_MOST_WORD_BYTES:].decode(errors="ignore").strip("._-")


def file_name(parts: Sequence[str], suffix: str) -> str:
    """Safe on any system, whatever the parts hold."""
    return f"{'_'.join(filter(None, map(_word, parts)))}.{suffix}"


def download_headers(name: str) -> dict[str, str]:
    """A header is ASCII, so other letters go percent-encoded."""
    plain, encoded = re.sub(r"[^ -~]", "_", name), quote(name, safe="")
    extended = "" if plain == name else f"; filename*=UTF-8''{encoded}"
    return {"Content-Disposition": f'attachment; filename="{plain}"{extended}', "X-File-Name": encoded}


class _Missing(GraphError):
    """There is no such thing here."""


def _json(value: object, status: int = 200) -> Response:
    return Response(json.dumps(value), status, mimetype="application/json")


def _read(stored: Stored) -> Capture:
    try:
        return stored.capture()
    except Exception as error:  # a data provider and a file system each have errors of their own
        raise GraphError(explain(error)) from None


class _Choice(NamedTuple):
    """The capture that a request names."""

    stored: Stored
    run: ListedRun
    words: str  # for its run, at the start of a message

    def with_resumes(self) -> list[Listed]:
        """The captures of its fit, and of the fits of the same identity."""
        fit = self.stored.fit
        identities = {header.run for stored, header in self.run.captures if stored.fit == fit} - {""}
        return [one for one in self.run.captures if one.stored.fit == fit or one.header.run in identities]

    def history(self) -> History:
        histories = {self.stored.fit: self.stored.history()}
        for stored, _ in self.with_resumes():
            if stored.fit not in histories:
                with suppress(GraphError, OSError):  # it is named when a capture of that fit is chosen
                    histories[stored.fit] = stored.history()
        return joined_history(histories[fit] for fit in sorted(histories))

    def side(self) -> "_Side":
        captures, history = self.with_resumes(), History()
        with suppress(GraphError, OSError):  # the graphs and the first step can be compared without it
            history = self.history()
        # The first has the numbers. Of the others only new graphs and warnings count, so the rest are not read.
        by_graph = {header.fingerprint: stored for stored, header in reversed(captures)}
        telling = {*by_graph.values(), *(stored for _, stored in first_warnings(captures))}
        return _Side(self.stored, tuple(stored for stored, _ in captures if stored in telling), history)

    def name_parts(self) -> list[str]:
        """What a download is named after."""
        return [self.run.name, f"step={labels(self.run)[self.stored.id]}"]


class _Side(NamedTuple):
    """A capture, with all else of its run that a comparison reads. So a cached one is never out of date."""

    stored: Stored
    others: tuple[Stored, ...]
    history: History


class App:
    def __init__(self, source: Source) -> None:
        self._source, self._engine = source, Engine(_LAYOUT_SECONDS)
        self._catalog, self._sweep, self._timelines = Catalog(), SweepTable(_read), Timelines(_read)
        self._capture = lru_cache(_CAPTURES_KEPT)(_read)
        self._loss_scene = lru_cache(_CAPTURES_KEPT)(self._make_loss_scene)
        self._diff_scene = lru_cache(_CAPTURES_KEPT)(self._make_diff_scene)
        self._busy = threading.BoundedSemaphore(_LAYOUTS_AT_ONCE)

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Any:
        request = Request(environ)
        try:
            response = self._route(request.path.rpartition("/")[2] or "index.html", request)
        except GraphError as error:
            response = _json({"error": str(error)}, {_Missing: 404, TooMuch: 413}.get(type(error), 422))
        except Exception as error:
            response = _json({"error": explain(error)}, 500)
        response.headers["X-Content-Type-Options"] = "nosniff"
        response.headers["Cache-Control"] = "no-cache"
        return response(environ, start_response)

    def _route(self, name: str, request: Request) -> Response:
        if name in _STATIC:
            return Response(_STATIC[name].read_bytes(), mimetype=_TYPES[name.rpartition(".")[2]])
        if name == "runs":
            return _json(list(map(run_json, self._catalog.runs(self._source.captures(request.environ)))))
        if name == "sweep":
            return _json(self._sweep.json(self._catalog.runs(self._source.captures(request.environ))))
        if name == "history":
            return _json(self._history(self._choice(request)))
        if name not in ("view", "search", "download"):
            raise _Missing(f"There is no route {name!r}.")
        if not self._busy.acquire(timeout=_LAYOUT_SECONDS):
            return _json({"error": "The server is busy with other layouts. Try again."}, 503)
        try:
            return self._answer(name, request)
        finally:
            self._busy.release()

    def _choice(self, request: Request, prefix: str = "") -> _Choice:
        """Without a capture's id, the run's first."""
        name, wanted = request.args.get(f"{prefix}run", ""), request.args.get(f"{prefix}capture")
        side = ("From " if prefix else "To ") if "base_run" in request.args else ""
        words = f"The {side}run '{name}'"
        for run in self._catalog.runs(one for one in self._source.captures(request.environ, name) if one.run == name):
            for stored in [*(one.stored for one in run.captures), *run.damaged]:
                if not wanted or stored.id == wanted:
                    return _Choice(stored, run, words)
            raise _Missing(f"{words} has no such capture. Refresh the list of runs.")
        raise _Missing(f"{words} is not there. Refresh the list of runs.")

    def _history(self, choice: _Choice) -> dict[str, Any]:
        try:
            return self._timelines.json(choice.with_resumes(), choice.history())
        except (GraphError, OSError) as error:
            raise GraphError(f"{choice.words} has no readable history: {explain(error)}") from None

    def _readable(self, choice: _Choice) -> _Choice:
        try:
            self._capture(choice.stored)
        except GraphError as error:
            raise GraphError(f"{choice.words} cannot be shown: {error}") from None
        return choice

    def _with_run(self, side: _Side) -> tuple[Capture, Run]:
        capture, others = self._capture(side.stored), []
        for stored in side.others:
            with suppress(GraphError):  # it tells so when it is chosen
                others.append(self._capture(stored))
        run = Run(capture.run, tuple(others), side.history)
        return run.completed(capture), run

    def _make_diff_scene(self, old: _Side, new: _Side) -> Scene:
        (a, old_run), (b, new_run) = self._with_run(old), self._with_run(new)
        changes = with_later_graph(diff(a, b), old_run, new_run)
        before, after = changes.before._replace(name=old.stored.run), changes.after._replace(name=new.stored.run)
        return Scene.of_diff(replace(changes, before=before, after=after), self._engine)

    def _make_loss_scene(self, stored: Stored, loss: str | None, color: str) -> Scene:
        return Scene.of_loss(self._capture(stored), loss, color, self._engine)

    def _answer(self, name: str, request: Request) -> Response:
        args = request.args
        old = self._readable(self._choice(request, "base_")) if "base_run" in args else None
        new = self._readable(self._choice(request))
        if old:
            scene = self._diff_scene(old.side(), new.side())
        else:
            scene = self._loss_scene(new.stored, args.get("loss"), args.get("color", "kind"))
        ids = args["open"].split(",") if "open" in args else None
        if name == "search":
            return _json(scene.search(args.get("q", "")))
        if name == "view":
            return _json(scene.show(ids, args.get("reveal", ""), args.get("turns", "")))
        if (suffix := args.get("format", "")) not in ("svg", "png", "dot"):
            raise GraphError("The format must be svg, png or dot.")
        loss = args.get("loss") or self._capture(new.stored).graphs[0].name
        words = [*old.name_parts(), "vs", *new.name_parts()] if old else [*new.name_parts(), loss]
        headers = download_headers(file_name(words, suffix))
        return Response(scene.download(ids, suffix, args.get("turns", "")), mimetype=_TYPES[suffix], headers=headers)
