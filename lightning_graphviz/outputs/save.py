"""`Graph.save` and `Capture.save`: one file, of the kind that its suffix names."""

from dataclasses import fields
from typing import Any

from ..picture import Picture
from ..picture.complete import complete_dot
from ..picture.engine import Engine
from ..picture.options import PictureOptions
from ..storage import record
from ..storage.files import Place
from ..values.errors import GraphError
from ..values.graph import Capture, Graph
from .formats import PICTURES, Format, format_of


def save(capture: Capture, path: str, loss: str | None, view: dict[str, Any]) -> None:
    file_format = format_of(path, (Format.JSON, Format.DOT, *PICTURES))
    options = _picture_options(view)
    if file_format is Format.JSON:
        if options != PictureOptions() or loss:
            raise GraphError("a .json file holds the whole record, so it takes no options")
        data = record.encode(capture)
    elif file_format is Format.DOT:
        data = _dot(capture, capture.graph(loss), options)
    else:
        picture = Picture(capture.graph(loss), options, Engine(), findings=capture.findings)
        data = picture.full([file_format.value])[file_format.value]
    Place(path).write(data)


def _picture_options(view: dict[str, Any]) -> PictureOptions:
    known = [field.name for field in fields(PictureOptions)]
    if unknown := sorted(set(view) - set(known)):
        raise GraphError(f"there is no option {unknown[0]!r}; the options are {', '.join(known)}")
    return PictureOptions(**view)


def _dot(capture: Capture, graph: Graph, options: PictureOptions) -> bytes:
    """The complete graph, unless an option asks for one module's part or for a folded picture."""
    if options in (PictureOptions(), PictureOptions(complete=True)):
        return complete_dot(graph).encode()
    picture = Picture(graph, options, Engine(), findings=capture.findings)
    if options.complete:
        return complete_dot(picture.outline.graph).encode()
    return picture.full([])[Format.DOT.value]
