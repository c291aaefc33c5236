"""The page's WSGI app: its static files, and the routes that answer from a Source."""

import json
import re
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from werkzeug import Request, Response

from ...compare import Diff, diff
from ...picture.engine import Engine, font_files
from ...values.errors import GraphError, explain
from ...values.graph import Capture
from ...values.history import joined_history
from .catalog import Catalog, SweepTable, labels, run_json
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


class App:
    def __init__(self, source: Source) -> None:
        self._source, self._engine = source, Engine(_LAYOUT_SECONDS)
        self._catalog, self._sweep, self._timelines = Catalog(), SweepTable(_read), Timelines(_read)
        self._capture = lru_cache(_CAPTURES_KEPT)(_read)
        self._scene = lru_cache(_CAPTURES_KEPT)(self._make_scene)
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

    def _find(self, request: Request, prefix: str = "") -> Stored:
        for stored in self._captures_of_run(request, prefix):
            if stored.id == request.args.get(f"{prefix}capture"):
                return stored
        raise _Missing(f"{_run_in_words(request, prefix)} has no such capture. Refresh the list of runs.")

    def _find_readable(self, request: Request, prefix: str = "") -> Stored:
        stored = self._find(request, prefix)
        try:
            self._capture(stored)
        except GraphError as error:
            raise GraphError(f"{_run_in_words(request, prefix)} cannot be shown: {error}") from None
        return stored

    def _history(self, request: Request) -> dict[str, Any]:
        """That of the given capture's fit, or else the first, together with the fits of the same identity."""
        captures = self._captures_of_run(request)
        chosen = self._find(request) if request.args.get("capture") else min(captures, key=lambda stored: stored.fit)
        listed = self._catalog.run(chosen.run, captures).captures
        identities = {one.header.run for one in listed if one.stored.fit == chosen.fit} - {""}
        joined = [one for one in listed if one.stored.fit == chosen.fit or one.header.run in identities]
        try:
            histories = {chosen.fit: chosen.history()}
        except (GraphError, OSError) as error:
            raise GraphError(f"{_run_in_words(request)} has no readable history: {explain(error)}") from None
        for stored, _ in joined:
            if stored.fit not in histories:
                with suppress(GraphError, OSError):  # it is named when a capture of that fit is chosen
                    histories[stored.fit] = stored.history()
        return self._timelines.json(joined, joined_history(histories[fit] for fit in sorted(histories)))

    def _name_parts(self, request: Request) -> list[str]:
        """What a download is named after."""
        if "base_run" in request.args:
            return [*self._run_and_step(request, "base_"), "vs", *self._run_and_step(request)]
        loss = request.args.get("loss") or self._capture(self._find(request)).graphs[0].name
        return [*self._run_and_step(request), loss]

    def _run_and_step(self, request: Request, prefix: str = "") -> list[str]:
        stored = self._find(request, prefix)
        label = labels(self._catalog.run(stored.run, self._captures_of_run(request, prefix)))[stored.id]
        return [stored.run, f"step={label}"]

    def _diff(self, base: Stored, stored: Stored) -> Diff:
        changes = diff(self._capture(base), self._capture(stored))
        before, after = changes.before._replace(name=base.run), changes.after._replace(name=stored.run)
        return replace(changes, before=before, after=after)

    def _make_scene(self, stored: Stored, base: Stored | None, loss: str | None, color: str) -> Scene:
        if base:
            return Scene.of_diff(self._diff(base, stored), self._engine)
        return Scene.of_loss(self._capture(stored), loss, color, self._engine)

    def _answer(self, name: str, request: Request) -> Response:
        args = request.args
        base = self._find_readable(request, "base_") if "base_run" in args else None
        scene = self._scene(self._find_readable(request), base, args.get("loss"), args.get("color", "kind"))
        ids = args["open"].split(",") if "open" in args else None
        if name == "search":
            return _json(scene.search(args.get("q", "")))
        if name == "view":
            return _json(scene.show(ids, args.get("reveal", ""), args.get("turns", "")))
        if (suffix := args.get("format", "")) not in ("svg", "png", "dot"):
            raise GraphError("The format must be svg, png or dot.")
        headers = download_headers(file_name(self._name_parts(request), suffix))
        return Response(scene.download(ids, suffix, args.get("turns", "")), mimetype=_TYPES[suffix], headers=headers)
