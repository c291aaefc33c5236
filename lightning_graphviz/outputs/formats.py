"""The kinds of file that a user can ask for. This is the one place where a path's suffix is read."""

import os
from collections.abc import Sequence
from enum import Enum

from ..values.errors import GraphError


class Format(Enum):
    """Each value is the file's suffix, and for a picture also Graphviz's name for the format."""

    JSON = "json"
    DOT = "dot"
    SVG = "svg"
    PNG = "png"
    PDF = "pdf"
    HTML = "html"


PICTURES = (Format.SVG, Format.PNG, Format.PDF)


def format_of(path: str, offered: Sequence[Format]) -> Format:
    suffix = os.path.splitext(path)[1].lower().removeprefix(".")
    known = [choice.value for choice in offered]
    if suffix not in known:
        raise GraphError(f"cannot tell what to write to {path!r}; end it in one of .{', .'.join(known)}")
    return Format(suffix)
