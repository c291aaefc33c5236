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

from ...compare import diff
from ...picture.engine import Engine, font_files
from ...values.errors import GraphError, explain
from ...values.graph import Capture
from ...values.history import History, joined_history
from ...values.run import Run
from .catalog import Catalog, Listed, SweepTable, labels, run_json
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


def _run_in_words(request: Request, prefix: str = "") -> str:
    side = ("From " if prefix else "To ") if "base_run" in request.args else ""
    return f"The {side}run '{request.args.get(f'{prefix}run', '')}'"


def _find(captures: list[Stored], request: Request, prefix: str = "") -> Stored:
    for stored in captures:
        if stored.id == request.args.get(f"{prefix}capture"):
            return stored
    raise _Missing(f"{_run_in_words(request, prefix)} has no such capture. Refresh the list of runs.")


def _history_of(chosen: Stored, joined: list[Listed]) -> History:
    histories = {chosen.fit: chosen.history()}
    for stored, _ in joined:
        if stored.fit not in histories:
            with suppress(GraphError, OSError):  # it is named when a capture of that fit is chosen
                histories[stored.fit] = stored.history()
    return joined_history(histories[fit] for fit in sorted(histories))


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
            return _json(self._history(request))
        if name not in ("view", "search", "download"):
            raise _Missing(f"There is no route {name!r}.")
        if not self._busy.acquire(timeout=_LAYOUT_SECONDS):
            return _json({"error": "The server is busy with other layouts. Try again."}, 503)
        try:
            return self._answer(name, request)
        finally:
            self._busy.release()

    def _captures_of_run(self, request: Request, prefix: str = "") -> list[Stored]:
        run = request.args.get(f"{prefix}run", "")
        captures = [stored for stored in self._source.captures(request.environ, run) if stored.run == run]
        if not captures:
            raise _Missing(f"{_run_in_words(request, prefix)} is not there. Refresh the list of runs.")
        return captures

    def _find_readable(self, captures: list[Stored], request: Request, prefix: str = "") -> Stored:
        stored = _find(captures, request, prefix)
        try:
            self._capture(stored)
        except GraphError as error:
            raise GraphError(f"{_run_in_words(request, prefix)} cannot be shown: {error}") from None
        return stored

    def _with_its_resumes(self, chosen: Stored, captures: list[Stored]) -> list[Listed]:
        """The captures of its fit, and of the fits of the same identity."""
        listed = self._catalog.run(chosen.run, captures).captures
        identities = {one.header.run for one in listed if one.stored.fit == chosen.fit} - {""}
        return [one for one in listed if one.stored.fit == chosen.fit or one.header.run in identities]

    def _history(self, request: Request) -> dict[str, Any]:
        """That of the given capture's fit, or else the first."""
        captures = self._captures_of_run(request)
        chosen = _find(captures, request) if request.args.get("capture") else min(captures, key=lambda one: one.fit)
        joined = self._with_its_resumes(chosen, captures)
        try:
            return self._timelines.json(joined, _history_of(chosen, joined))
        except (GraphError, OSError) as error:
            raise GraphError(f"{_run_in_words(request)} has no readable history: {explain(error)}") from None

    def _side(self, request: Request, prefix: str = "") -> _Side:
        captures = self._captures_of_run(request, prefix)
        chosen = self._find_readable(captures, request, prefix)
        joined, history = self._with_its_resumes(chosen, captures), History()
        with suppress(GraphError, OSError):  # the graphs and the first step can be compared without it
            history = _history_of(chosen, joined)
        # The first has the numbers. Of the others only new warnings count, and a long run has too many to read all.
        telling, known = list[Stored](), set[str]()
        for stored, header in joined:
            keys = {warning.key for warning in header.warned}
            if not telling or keys - known:
                telling.append(stored)
            known |= keys
        return _Side(chosen, tuple(telling), history)

    def _name_parts(self, request: Request) -> list[str]:
        """What a download is named after."""
        if "base_run" in request.args:
            return [*self._run_and_step(request, "base_"), "vs", *self._run_and_step(request)]
        loss = request.args.get("loss") or self._capture(_find(self._captures_of_run(request), request)).graphs[0].name
        return [*self._run_and_step(request), loss]

    def _run_and_step(self, request: Request, prefix: str = "") -> list[str]:
        captures = self._captures_of_run(request, prefix)
        stored = _find(captures, request, prefix)
        label = labels(self._catalog.run(stored.run, captures))[stored.id]
        return [stored.run, f"step={label}"]

    def _completed(self, side: _Side) -> Capture:
        capture, others = self._capture(side.stored), []
        for stored in side.others:
            with suppress(GraphError):  # it tells so when it is chosen
                others.append(self._capture(stored))
        return Run(capture.run, tuple(others), side.history).completed(capture)

    def _make_diff_scene(self, old: _Side, new: _Side) -> Scene:
        changes = diff(self._completed(old), self._completed(new))
        before, after = changes.before._replace(name=old.stored.run), changes.after._replace(name=new.stored.run)
        return Scene.of_diff(replace(changes, before=before, after=after), self._engine)

    def _make_loss_scene(self, stored: Stored, loss: str | None, color: str) -> Scene:
        return Scene.of_loss(self._capture(stored), loss, color, self._engine)

    def _answer(self, name: str, request: Request) -> Response:
        args = request.args
        if "base_run" in args:
            scene = self._diff_scene(self._side(request, "base_"), self._side(request))
        else:
            stored = self._find_readable(self._captures_of_run(request), request)
            scene = self._loss_scene(stored, args.get("loss"), args.get("color", "kind"))
        ids = args["open"].split(",") if "open" in args else None
        if name == "search":
            return _json(scene.search(args.get("q", "")))
        if name == "view":
            return _json(scene.show(ids, args.get("reveal", ""), args.get("turns", "")))
        if (suffix := args.get("format", "")) not in ("svg", "png", "dot"):
            raise GraphError("The format must be svg, png or dot.")
        headers = download_headers(file_name(self._name_parts(request), suffix))
        return Response(scene.download(ids, suffix, args.get("turns", "")), mimetype=_TYPES[suffix], headers=headers)
