"""What `Showable` values are shown as: a file of the kind that its suffix names, or a notebook's cell."""

from dataclasses import fields
from typing import Any

from ..compare import Diff
from ..picture import Picture, draw
from ..picture.complete import complete_dot
from ..picture.engine import Engine
from ..picture.options import PictureOptions
from ..storage import record
from ..storage.files import Place
from ..values.errors import GraphError
from ..values.graph import Capture, Graph
from . import diff_report, notebook
from .formats import PICTURES, Format, format_of


def save(value: Graph | Capture | Diff, path: str, options: dict[str, Any]) -> None:
    if isinstance(value, Diff):
        if options:
            raise GraphError("a diff's picture takes no options")
        diff_report.save(value, path)
    else:
        capture = Capture((value,), value.model) if isinstance(value, Graph) else value
        _save_capture(capture, path, options.pop("loss", None), options)


def cell_svg(value: Graph | Capture | Diff) -> str | None:
    if isinstance(value, Graph):
        return draw(value, ["svg"])["svg"].decode()
    if isinstance(value, Capture) and len(value.graphs) == 1:
        return draw(value.graphs[0], ["svg"], findings=value.findings)["svg"].decode()
    return None


def cell_html(value: Graph | Capture | Diff) -> str | None:
    if isinstance(value, Diff):
        return notebook.diff_cell(value)
    return notebook.capture_html(value) if isinstance(value, Capture) else None


def _save_capture(capture: Capture, path: str, loss: str | None, view: dict[str, Any]) -> None:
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
