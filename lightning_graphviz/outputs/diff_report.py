"""A diff as JSON, Markdown, a picture or an HTML report."""

import html

from ..compare import Diff
from ..compare.sweep import Group
from ..compare.union import Union
from ..picture import Picture
from ..picture.engine import Engine
from ..picture.options import PictureOptions
from ..picture.svg import inline_svg
from ..storage.files import Place
from ..values.text import markdown, printable
from .formats import PICTURES, Format, format_of
from .report import finding_json

_STYLE = """
body { font: 15px/1.5 Roboto, Helvetica, Arial, sans-serif; color: #1b1f24; background: #fff; margin: 2rem;
       display: flex; flex-wrap: wrap; gap: 2rem; align-items: flex-start }
section { flex: 1 1 24rem; max-width: 40rem; position: sticky; top: 2rem; background: #fff }
h1 { font-size: 1.4rem; margin: 0 } ul { list-style: none; padding: 0 }
li { padding: .5rem 0; border-top: 1px solid #dde1e5; overflow-wrap: anywhere }
b { display: inline-block; min-width: 6rem; font-size: .75rem; color: #555e68; text-transform: uppercase }
figure { margin: 0; overflow: auto }
"""


def to_json(diff: Diff) -> dict[str, object]:
    return {
        "same": diff.same,
        "ops_added": diff.ops_added,
        "ops_removed": diff.ops_removed,
        "changes": [{"kind": c.kind, "subject": c.subject, "message": c.message} for c in diff.changes],
        "notes": list(diff.notes),
        "findings_new": list(map(finding_json, diff.findings_new)),
        "findings_gone": list(map(finding_json, diff.findings_gone)),
    }


def group_json(group: Group) -> dict[str, object]:
    """Runs that share a graph, with what sets them apart from the largest group."""
    changes = None if group.diff is None else to_json(group.diff)
    return {"fingerprint": group.fingerprint, "runs": group.runs, "warnings": group.warnings, "diff": changes}


def to_markdown(diff: Diff, against: str) -> str:
    lines = [f"- {markdown(text)}" for _, text in diff.lines()]
    return "\n".join([f"# Compared with {markdown(against)}", "", diff.headline, "", *lines, ""])


def picture(diff: Diff, engine: Engine, union: Union | None = None) -> Picture:
    union = union or Union(diff)
    return Picture(union.graph, PictureOptions(), engine, marks=union.marks, heading=("What changed", diff.headline))


def to_html(diff: Diff, svg: bytes) -> str:
    items = "".join(f"<li><b>{kind}</b> {html.escape(printable(text))}</li>" for kind, text in diff.lines())
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>What changed</title><style>{_STYLE}</style>'
        f"<section><h1>{diff.headline}</h1><ul>{items}</ul></section><figure>{inline_svg(svg)}</figure></html>\n"
    )


def save(diff: Diff, path: str) -> None:
    file_format = format_of(path, (*PICTURES, Format.HTML))
    image_format = Format.SVG if file_format is Format.HTML else file_format
    image = picture(diff, Engine()).full([image_format.value])[image_format.value]
    Place(path).write(to_html(diff, image).encode() if file_format is Format.HTML else image)
