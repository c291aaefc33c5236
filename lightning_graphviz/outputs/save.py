"""What `Showable` values are shown as: a file of the kind that its suffix names, or a notebook's cell."""

import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from ..compare import Diff
from ..picture.complete import complete_dot
from ..picture.drawing import Picture
from ..picture.engine import Engine
from ..picture.options import PictureOptions
from ..picture.svg import inline_svg
from ..storage import record
from ..storage.files import Place
from ..values.errors import GraphError
from ..values.graph import Capture, Finding, Graph
from .diff_report import diff_cell, diff_page, diff_picture
from .history_table import history_table
from .report import graph_line
from .tables import html_text, table_html, term_tables

_PICTURES = ("svg", "png", "pdf")
_ROW_STYLE = "display: flex; flex-wrap: wrap; gap: 1rem; align-items: flex-start"
_FIGURE_STYLE = "margin: 0; max-width: 100%; overflow: auto"


def save(value: Graph | Capture | Diff, path: str, options: dict[str, Any]) -> None:
    if isinstance(value, Diff):
        if options:
            raise GraphError("a diff's picture takes no options")
        data = _diff_file(value, _suffix_of(path, (*_PICTURES, "html")))
    else:
        capture = Capture((value,), value.model) if isinstance(value, Graph) else value
        suffix, loss = _suffix_of(path, ("json", "dot", *_PICTURES)), options.pop("loss", None)
        data = _capture_file(capture, suffix, loss, _picture_options(options))
    Place(path).write(data)


def _suffix_of(path: str, offered: Sequence[str]) -> str:
    suffix = os.path.splitext(path)[1].lower().removeprefix(".")
    if suffix not in offered:
        raise GraphError(f"cannot tell what to write to {path!r}; end it in one of .{', .'.join(offered)}")
    return suffix


def _picture_options(options: dict[str, Any]) -> PictureOptions:
    known = [field.name for field in fields(PictureOptions)]
    if unknown := sorted(set(options) - set(known)):
        raise GraphError(f"there is no option {unknown[0]!r}; the options are {', '.join(known)}")
    return PictureOptions(**options)


def _diff_file(diff: Diff, suffix: str) -> bytes:
    if suffix == "html":
        return diff_page(diff).encode()
    return diff_picture(diff, Engine()).full([suffix])[suffix]


def _capture_file(capture: Capture, suffix: str, loss: str | None, options: PictureOptions) -> bytes:
    if suffix == "json":
        if options != PictureOptions() or loss:
            raise GraphError("a .json file holds the whole record, so it takes no options")
        return record.encode(capture)
    graph = capture.graph(loss)
    # DOT is of the complete graph, unless an option asks for one module's part or for a folded picture.
    if suffix == "dot" and options in (PictureOptions(), PictureOptions(complete=True)):
        return complete_dot(graph).encode()
    picture = Picture(graph, options, Engine(), findings=capture.findings)
    if suffix == "dot" and options.complete:
        return complete_dot(picture.outline.graph).encode()
    return picture.full([suffix])[suffix]


def _svg(graph: Graph, findings: Sequence[Finding] = ()) -> bytes:
    return Picture(graph, PictureOptions(), Engine(), findings=findings).full(["svg"])["svg"]


def cell_svg(value: Graph | Capture | Diff) -> str | None:
    if isinstance(value, Capture) and len(value.graphs) == 1:
        return _svg(value.graphs[0], value.findings).decode()
    return _svg(value).decode() if isinstance(value, Graph) else None


def cell_html(value: Graph | Capture | Diff) -> str | None:
    if isinstance(value, Diff):
        return diff_cell(value)
    return _capture_cell(value) if isinstance(value, Capture) else None


def _figure(graph: Graph, capture: Capture) -> str:
    svg = inline_svg(_svg(graph, capture.findings))
    return f'<figure style="{_FIGURE_STYLE}"><figcaption>{html_text(graph_line(graph))}</figcaption>{svg}</figure>'


def _capture_cell(capture: Capture) -> str:
    items = [f"<li><b>{finding.severity}</b> {html_text(str(finding))}</li>" for finding in capture.findings]
    items += [f"<li>{html_text(limit)}</li>" for limit in capture.limits]
    of_terms = (table for graph in capture.graphs for table in term_tables(graph))
    tables = "".join(map(table_html, filter(None, [history_table(capture.history), *of_terms])))
    try:
        figures = "".join(_figure(graph, capture) for graph in capture.graphs)
    except GraphError as error:  # the findings are worth showing without Graphviz too
        figures = f"<p>{html_text(str(error))}</p>"
    # Jupyter would read the text between two `$` as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>Autograd graph at step {capture.step}</b></p>'
        f'<ul>{"".join(items)}</ul>{tables}<div style="{_ROW_STYLE}">{figures}</div></div>'
    )
