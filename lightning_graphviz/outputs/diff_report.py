"""A diff as JSON, Markdown, a picture, and HTML: a page that stands by itself, or a notebook's cell."""

import textwrap

from ..compare import Diff
from ..compare.changes import Change
from ..compare.numbers import NumbersDiff
from ..compare.result import Origin
from ..compare.union import MergedGraph
from ..picture.drawing import Picture
from ..picture.engine import Engine
from ..picture.options import PictureOptions
from ..picture.svg import inline_svg, svg_size
from ..values.errors import GraphError
from ..values.flat_settings import setting_texts
from ..values.text import clip_distinct, markdown, printable
from .report import finding_json
from .tables import html_text

_NAME_LENGTH = 56  # a longer name would widen a narrow picture
_LINE_LENGTH, _MOST_LINES = 72, 4  # of the headline, in a picture
_LEAST_SCALE = 0.7  # a picture that would have to shrink further scrolls instead, so that it can be read

# Each rule is under our own class, as a notebook's page is shared. Colours follow that page's theme.
# Nothing is sticky or positioned: the picture stands beside the text where it fits, and else below it.
_STYLE = """
.graph-diff { display: flex; flex-wrap: wrap; gap: 1.5em 2em; align-items: flex-start;
              font: 15px/1.5 Roboto, Helvetica, Arial, sans-serif }
.graph-diff section { flex: 1 1 28em; min-width: 0; max-width: 52em; overflow-wrap: anywhere }
.graph-diff h1 { font-size: 1.25em; line-height: 1.35; margin: 0 0 .5em }
.graph-diff h2 { font-size: 1.1em; margin: 1.4em 0 .3em }
.graph-diff section table { width: 100%; margin: 0; table-layout: fixed; border-collapse: collapse; font-size: 1em }
.graph-diff section table :is(th, td) { padding: .4em .8em .4em 0; border-top: 1px solid #8884;
                                        text-align: left; vertical-align: top }
.graph-diff th { font-size: .75em; line-height: 2; text-transform: uppercase; opacity: .75 }
.graph-diff th[scope=row] { width: 8em }
.graph-diff th[scope=col]:first-child { width: 50% }
.graph-diff figure { margin: 0; max-width: 100%; overflow-x: auto }
.graph-diff svg { width: 100%; height: auto }
"""


def numbers_json(numbers: NumbersDiff) -> dict[str, object]:
    parted = numbers.parted
    return {
        "parted": parted and {name: getattr(parted, name) for name in ("stage", "step", "subjects", "message")},
        "numbers": list(filter(None, [numbers.caveat, *numbers.remarks])),
    }


def _change_json(change: Change) -> dict[str, str]:
    return {"kind": change.kind, "subject": change.subject, "message": change.message}


def to_json(diff: Diff) -> dict[str, object]:
    later = diff.later and diff.later._asdict() | {"changes": list(map(_change_json, diff.later.changes))}
    return {
        "same": diff.same,
        "ops_added": diff.ops_added,
        "ops_removed": diff.ops_removed,
        "changes": list(map(_change_json, diff.changes)),
        "later": later,
        "settings": [{"subject": s.subject, "before": s.before, "after": s.after} for s in diff.settings],
        **numbers_json(diff.numbers),
        "notes": list(diff.notes),
        "findings_new": list(map(finding_json, diff.findings_new)),
        "findings_gone": list(map(finding_json, diff.findings_gone)),
    }


def to_markdown(diff: Diff, against: str) -> str:
    lines = [f"- {markdown(text)}" for _, text in diff.lines()]
    return "\n".join([f"# Compared with {markdown(against)}", "", markdown(diff.headline), "", *lines, ""])


def _origin_text(origin: Origin) -> str:
    step = "" if origin.step is None else f"step {origin.step}"
    return ", ".join(filter(None, [origin.name, step]))


def diff_picture(diff: Diff, engine: Engine, union: MergedGraph | None = None) -> Picture:
    """Headed by what was compared."""
    union = union or MergedGraph(diff)
    before, after = clip_distinct([printable(diff.before.name), printable(diff.after.name)], _NAME_LENGTH)
    subtitle = [
        *textwrap.wrap(printable(diff.headline), _LINE_LENGTH, max_lines=_MOST_LINES, placeholder=" …"),
        f"before: {_origin_text(diff.before._replace(name=before))}",
        f"after: {_origin_text(diff.after._replace(name=after))}",
    ]
    heading = "What changed", "\n".join(subtitle)
    return Picture(union.graph, PictureOptions(), engine, marks=union.marks, heading=heading)


def diff_page(diff: Diff) -> str:
    title = html_text(f"What changed from {_origin_text(diff.before)} to {_origin_text(diff.after)}")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><title>{title}</title>'
        f'<body style="margin: 2rem; color: #1b1f24; background: #fff">{_html(diff, _figure(diff))}</body></html>\n'
    )


def diff_cell(diff: Diff) -> str:
    try:
        figure = _figure(diff)
    except GraphError as error:  # the changes are worth showing without Graphviz too
        figure = f"<p>{html_text(str(error))}</p>"
    return _html(diff, figure)


def _html(diff: Diff, figure: str) -> str:
    text = [
        f"<h1>{html_text(diff.headline)}</h1>",
        f"<p>{html_text(diff.parted.details)}</p>" if diff.parted else "",
        _labelled([("before", _origin_text(diff.before)), ("after", _origin_text(diff.after))]),
    ]
    if changes := diff.change_lines():
        text += ["<h2>Changes of the graph</h2>", _labelled(changes)]
    if diff.settings:
        text += ["<h2>Settings</h2>", _settings_table(diff)]
    if remarks := list(diff.remark_lines()):
        text += ["<h2>Findings and notes</h2>", _labelled(remarks)]
    classes = "graph-diff tex2jax_ignore mathjax_ignore"  # Jupyter would read the text between two `$` as a formula
    return f'<style>{_STYLE}</style><div class="{classes}"><section>{"".join(text)}</section>{figure}</div>'


def _labelled(rows: list[tuple[str, str]]) -> str:
    body = ""
    for label, text in rows:
        body += f'<tr><th scope="row">{html_text(label)}</th><td>{html_text(text)}</td></tr>'
    return f"<table>{body}</table>"


def _settings_table(diff: Diff) -> str:
    rows = ["".join(f'<th scope="col">{title}</th>' for title in ("setting", "before", "after"))]
    for setting in diff.settings:
        cells = [setting.subject, *setting_texts([setting.before, setting.after])]
        rows.append("".join(f"<td>{html_text(cell)}</td>" for cell in cells))
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def _figure(diff: Diff) -> str:
    svg = diff_picture(diff, Engine()).full(["svg"])["svg"]
    width, _ = svg_size(svg)
    size = f"width: {width:.0f}px; min-width: {_LEAST_SCALE * width:.0f}px; max-width: 100%"
    return f'<figure><div style="{size}">{inline_svg(svg)}</div></figure>'
