"""A table of plain text, and how it is written in Markdown and in HTML. Names in it stay text."""

import html
from collections.abc import Sequence
from typing import NamedTuple

from ..values.text import markdown, printable


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def html_text(text: str) -> str:
    return html.escape(printable(text))


def _markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(markdown, cells))} |"


def table_markdown(table: Table) -> str:
    heading = [f"## {markdown(table.title)}", ""]
    header = [_markdown_row(table.header), "|" + "---|" * len(table.header)]
    return "\n".join([*heading, *header, *map(_markdown_row, table.rows)])


def _html_row(cells: Sequence[str], tag: str) -> str:
    # Jupyter would align them to the right.
    return "<tr>" + "".join(f'<{tag} style="text-align: left">{html_text(cell)}</{tag}>' for cell in cells) + "</tr>"


def table_html(table: Table) -> str:
    head = _html_row(table.header, "th")
    body = "".join(_html_row(row, "td") for row in table.rows)
    return f"<p><b>{html_text(table.title)}</b></p><table><thead>{head}</thead><tbody>{body}</tbody></table>"
