"""`Graph.save` and `Capture.save`: one file, of the kind that its suffix names."""

import os
from dataclasses import fields
from typing import Any

from ..picture import Picture
from ..picture.complete import complete_dot
from ..picture.engine import Engine
from ..picture.options import Options
from ..storage import record
from ..storage.files import Place
from ..values.errors import GraphError
from ..values.graph import Capture

PICTURES = ("svg", "png", "pdf")


def suffix_of(path: str, known: tuple[str, ...]) -> str:
    suffix = os.path.splitext(path)[1].lower().removeprefix(".")
    if suffix not in known:
        raise GraphError(f"cannot tell what to write to {path!r}; end it in one of .{', .'.join(known)}")
    return suffix


def save(capture: Capture, path: str, loss: str | None, view: dict[str, Any]) -> None:
    suffix = suffix_of(path, ("json", "dot", *PICTURES))
    known = [field.name for field in fields(Options)]
    if unknown := sorted(set(view) - set(known)):
        raise GraphError(f"there is no option {unknown[0]!r}; the options are {', '.join(known)}")
    options = Options(**view)
    if suffix == "json":
        if options != Options() or loss:
            raise GraphError("a .json file holds the whole record, so it takes no options")
        Place(path).write(record.encode(capture))
        return
    graph = capture.graph(loss)
    if suffix == "dot" and options in (Options(), Options(complete=True)):
        data = complete_dot(graph).encode()
    else:
        picture = Picture(graph, options, Engine(), findings=capture.findings)
        if suffix == "dot" and options.complete:
            data = complete_dot(picture.outline.graph).encode()
        else:
            data = picture.full([suffix] if suffix in PICTURES else [])[suffix]
    Place(path).write(data)
