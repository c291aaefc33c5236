"""Prints to a terminal or a pipe: colour only where it is wanted, and names that stay text."""

import os
import shutil
import sys
import textwrap
from collections.abc import Sequence
from itertools import zip_longest
from typing import TextIO

from ..values.text import printable

COLUMN_GAP = 2
_PIPE_SIZE = (160, 24)  # columns and lines, where no terminal tells them
_LEAST_COLUMN = 12  # a table that would need narrower ones overflows instead
_STYLES = {
    "bold": "1",
    "note": "2",
    "warning": "31",
    "finding": "31",
    "removed": "31",
    "unreached": "31",
    "added": "32",
}


def print_line(text: str = "", style: str = "", stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    text = printable(text).encode(stream.encoding or "utf-8", "backslashreplace").decode(stream.encoding or "utf-8")
    coloured = style and stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    print(f"\033[{_STYLES.get(style, '33')}m{text}\033[0m" if coloured else text, file=stream)


def _wrapped(text: str, width: int, indent: str = "") -> list[str]:
    """Names and paths stay whole, so that they can be copied."""
    return textwrap.wrap(text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def print_sentence(text: str, style: str = "") -> None:
    """A terminal would break it in the middle of a word. In a pipe it stays one line, for `grep`."""
    indent = " " * (len(text) - len(text.lstrip(" ")) + 2)
    for line in _wrapped(printable(text), terminal_width(), indent) if sys.stdout.isatty() else [text]:
        print_line(line, style)


def table_width(table: Sequence[Sequence[str]]) -> int:
    return sum(COLUMN_GAP + max(map(len, column)) for column in zip(*table)) - COLUMN_GAP


def _fitted_widths(columns: Sequence[Sequence[str]]) -> list[int]:
    """The widest columns give way first, each down to its longest word."""
    widths = [max(map(len, column)) for column in columns]
    least = [max([_LEAST_COLUMN, *map(len, " ".join(column).split())]) for column in columns]
    for _ in range(sum(widths) + COLUMN_GAP * (len(widths) - 1) - terminal_width()):
        yielding = [at for at, width in enumerate(widths) if width > least[at]]
        if not yielding:
            break
        widths[max(yielding, key=widths.__getitem__)] -= 1
    return widths


def print_table(table: Sequence[Sequence[str]]) -> None:
    """The first row has the headings. Empty columns are left out, and cells are wrapped to fit."""
    rows = [map(printable, row) for row in table]  # spelling out a character makes its cell wider
    columns = [column for column in zip(*rows) if any(column[1:])]
    widths = _fitted_widths(columns)
    for number, row in enumerate(zip(*columns)):
        cells = [[cell] if len(cell) <= width else _wrapped(cell, width) for cell, width in zip(row, widths)]
        for line in zip_longest(*cells, fillvalue=""):
            print_line((" " * COLUMN_GAP).join(map(str.ljust, line, widths)).rstrip(), "" if number else "bold")
    print_line()


def print_progress(done: int, total: int) -> None:
    if sys.stderr.isatty():
        print(f"\rreading run {done} of {total}", end="\r\033[K" if done == total else "", file=sys.stderr, flush=True)
    elif done % 50 == 0:
        print(f"read {done} of {total} runs", file=sys.stderr)


def terminal_width() -> int:
    return shutil.get_terminal_size(_PIPE_SIZE).columns
