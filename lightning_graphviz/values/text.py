"""Numbers, shapes and lists as people read them."""

import re
from collections.abc import Iterable, Sequence

from .base import Shape

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
# The last character of each match means something in Markdown.
_MARKUP = re.compile(
    r"""
    [&<>\\`*\[\]|\#~$]
    | (?<![^\W_])_ | _(?![^\W_])  # emphasis, unless inside a word
    | ^[-+=\s] | ^\d+[.)](?!\S)   # a list item, a rule, a heading's underline or indented code
    | \s$                         # a line break
    """,
    re.VERBOSE,
)

_CONTEXT = 8  # characters that are kept beside the part that differs


def printable(text: str) -> str:
    """Spell out what a terminal would obey or XML would refuse."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def clip(text: str, most: int) -> str:
    """Shorten from the middle: both ends of a path tell most."""
    if len(text) <= most:
        return text
    head = (most - 1) // 2
    return f"{text[:head]}…{text[head + 1 - most :]}"


def shape_text(shape: Shape | None) -> str:
    if shape is None:
        return "(?)"
    return f"({', '.join('?' if size is None else str(size) for size in shape)})"


def plural(count: int, noun: str, several: str = "") -> str:
    return f"{count:,} {noun if count == 1 else several or noun + 's'}"


def _scaled(value: float, units: Sequence[str]) -> str:
    for unit in units[:-1]:
        if value < 999.5:
            return f"{value:.3g}{unit}"
        value /= 1000
    return f"{value:.3g}{units[-1]}"


def number_text(number: float, digits: int = 3) -> str:
    """`0.0531`, `5,870` or `2.17e+11`."""
    text = f"{number:.{digits}g}"
    return f"{float(text):,.0f}" if 10**digits <= abs(float(text)) < 1e9 else text


def params_text(count: int) -> str:
    return "1 param" if count == 1 else f"{_scaled(min(count, 10**30), ['', 'k', 'M', 'B', 'T'])} params"


def bytes_text(count: int) -> str:
    return _scaled(count, [" B", " kB", " MB", " GB", " TB"])


def listing(words: Iterable[str], most: int = 4) -> str:
    """`a, b, c and 5 more`, without repeats."""
    unique = list(dict.fromkeys(words))
    if len(unique) <= most:
        return ", ".join(unique)
    return f"{', '.join(unique[: most - 1])} and {len(unique) - most + 1:,} more"


def markdown(text: str) -> str:
    """Text that stays text in Markdown, table cells included."""
    return _MARKUP.sub(lambda match: f"{match[0][:-1]}&#{ord(match[0][-1])};", printable(text))


def _shared_length(texts: Sequence[str]) -> int:
    """Of the start that all have."""
    columns = enumerate(zip(*texts))
    return next((position for position, letters in columns if len(set(letters)) > 1), min(map(len, texts)))


def _without_shared_ends(texts: Sequence[str]) -> list[str]:
    start = max(0, _shared_length(texts) - _CONTEXT)
    rests = [text[start:] for text in texts]
    end = max(0, _shared_length([rest[::-1] for rest in rests]) - _CONTEXT)
    return [("…" if start else "") + rest[: len(rest) - end] + ("…" if end else "") for rest in rests]


def clip_distinct(texts: Sequence[str], most: int) -> list[str]:
    """Each in `most` characters, or in as many more as it takes to keep different texts different."""
    different = len(set(texts))
    clipped = [clip(text, most) for text in texts]
    while len(set(clipped)) < different:
        clipped = [clip(text, most) for text in _without_shared_ends(texts)]
        most += most // 2
    return clipped
