"""A diff as HTML: a report that stands by itself, or a notebook's cell."""

from ..compare import Diff
from ..picture.svg import inline_svg, svg_size
from ..values.flat_settings import setting_texts
from .diff_picture import origin_text
from .tables import html_text

_LEAST_SCALE = 0.7  # a picture that would have to shrink further scrolls instead, so that it can be read

# Each rule is under our own class, as a notebook's page is shared. Colours follow that page's theme.
# Nothing is sticky or positioned: the picture stands beside the text where it fits, and else below it.
_STYLE = """
.graph-diff { display: flex; flex-wrap: wrap; gap: 1.5em 2em; align-items: flex-start;
              font: 15px/1.5 Roboto, Helvetica, Arial, sans-serif }
.graph-diff section { flex: 1 1 28em; min-width: 0; max-width: 52em; overflow-wrap: anywhere }
.graph-diff h1 { font-size: 1.4em; margin: 0 0 .5em }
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


def _labelled(rows: list[tuple[str, str]]) -> str:
    cells = "".join(
        f'<tr><th scope="row">{html_text(label)}</th><td>{html_text(text)}</td></tr>' for label, text in rows
    )
    return f"<table>{cells}</table>"


def _section(title: str, rows: list[tuple[str, str]]) -> str:
    return f"<h2>{title}</h2>{_labelled(rows)}" if rows else ""


def _settings(diff: Diff) -> str:
    if not diff.settings:
        return ""
    head = "".join(f'<th scope="col">{title}</th>' for title in ("setting", "before", "after"))
    rows = [(setting.subject, *setting_texts([setting.before, setting.after])) for setting in diff.settings]
    body = "".join("<tr>" + "".join(f"<td>{html_text(cell)}</td>" for cell in row) + "</tr>" for row in rows)
    return f"<h2>Settings</h2><table><tr>{head}</tr>{body}</table>"


def _text(diff: Diff) -> str:
    parts = [
        f"<h1>{html_text(diff.headline)}</h1>",
        _labelled([("before", origin_text(diff.before)), ("after", origin_text(diff.after))]),
        _section("Changes of the graph", diff.change_lines()),
        _settings(diff),
        _section("Findings and notes", list(diff.remark_lines())),
    ]
    return f"<section>{''.join(parts)}</section>"


def figure(svg: bytes) -> str:
    width, _ = svg_size(svg)
    size = f"width: {width:.0f}px; min-width: {_LEAST_SCALE * width:.0f}px; max-width: 100%"
    return f'<figure><div style="{size}">{inline_svg(svg)}</div></figure>'


def fragment(diff: Diff, picture_html: str) -> str:
    # Jupyter would read the text between two `$` as a formula.
    classes = "graph-diff tex2jax_ignore mathjax_ignore"
    return f'<style>{_STYLE}</style><div class="{classes}">{_text(diff)}{picture_html}</div>'


def report(diff: Diff, svg: bytes) -> str:
    title = html_text(f"What changed from {origin_text(diff.before)} to {origin_text(diff.after)}")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><title>{title}</title>'
        f'<body style="margin: 2rem; color: #1b1f24; background: #fff">{fragment(diff, figure(svg))}</body></html>\n'
    )
