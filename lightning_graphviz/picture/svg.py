"""What we read from, and mend in, the SVG that Graphviz wrote."""

import re

from ..values.errors import GraphError

_BOX = re.compile(rb'class="node">.*?<path [^>]*\bd="([^"]*)".*?</g>', re.DOTALL)
_TEXT_START = re.compile(rb'text-anchor="start" x="[^"]*"')


def svg_size(svg: bytes) -> tuple[float, float]:
    """Width and height in pixels."""
    match = re.search(rb'<svg width="([\d.]+)pt" height="([\d.]+)pt"', svg)
    if match is None:
        raise GraphError("Graphviz wrote an SVG without a size")
    return float(match[1]) * 4 / 3, float(match[2]) * 4 / 3


def inline_svg(svg: bytes) -> str:
    """Without the XML prolog, to stand inside an HTML page."""
    return svg[svg.index(b"<svg") :].decode()


def centre_text(svg: bytes) -> bytes:
    """Graphviz fixes where each line starts, so in a viewer's wider font it would run out of its box."""

    def centred(box: re.Match[bytes]) -> bytes:
        xs = [float(x) for x in re.findall(rb"(-?[\d.]+),", box[1])]
        return _TEXT_START.sub(b'text-anchor="middle" x="%.2f"' % ((min(xs) + max(xs)) / 2), box[0])

    return _BOX.sub(centred, svg)
