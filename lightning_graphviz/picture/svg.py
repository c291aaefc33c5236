"""What we read from, and mend in, the SVG that Graphviz wrote."""

import io
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from ..values.errors import GraphError

TITLE_MARKER = "#010203"  # the background of a frame's title, which only tells us its extent

_SVG, _XLINK = "http://www.w3.org/2000/svg", "http://www.w3.org/1999/xlink"
_PIXELS_PER_POINT = 4 / 3
_CLEARANCE = 3  # points between a title and an edge
_INSET = 7  # points between a title and its frame
_STEPS = 12  # straight pieces for one curve
_ARROWS = {"→": ("—", ">"), "←": ("<", "—")}  # Roboto has none, so each is two letters pushed together

Point = tuple[float, float]


class _Extent(NamedTuple):
    left: float
    right: float
    top: float
    bottom: float


def svg_size(svg: bytes) -> tuple[float, float]:
    """Width and height in pixels."""
    try:
        _, root = next(ElementTree.iterparse(io.BytesIO(svg), ["start"]))
        width, height = (float(root.attrib[side].removesuffix("pt")) for side in ("width", "height"))
    except (ElementTree.ParseError, KeyError, ValueError):
        raise GraphError("Graphviz wrote an SVG without a size") from None
    return width * _PIXELS_PER_POINT, height * _PIXELS_PER_POINT


def inline_svg(svg: bytes) -> str:
    """Without the XML prolog, to stand inside an HTML page."""
    return svg[svg.index(b"<svg") :].decode()


class Svg:
    """A laid-out picture, to be mended and then turned into `bytes`."""

    def __init__(self, data: bytes) -> None:
        try:
            self._root = ElementTree.fromstring(data.decode(errors="replace"))
        except ElementTree.ParseError as error:
            raise GraphError(f"Graphviz wrote an SVG that cannot be read ({error})") from None
        # HTML knows only these spellings, and ElementTree could be told of them only for the whole process.
        for element in self._root.iter():
            element.tag = element.tag.removeprefix(f"{{{_SVG}}}")
            element.attrib = {name.replace(f"{{{_XLINK}}}", "xlink:"): value for name, value in element.items()}
        self._root.attrib |= {"xmlns": _SVG, "xmlns:xlink": _XLINK}

    def __bytes__(self) -> bytes:
        return bytes(ElementTree.tostring(self._root, "utf-8", xml_declaration=True))

    def _groups(self, kind: str) -> list[Element]:
        return self._root.findall(f".//g[@class='{kind}']")

    def centre_text(self) -> None:
        """Graphviz fixes where each line starts, so in a viewer's wider font it would run out of its box."""
        for box in self._groups("node"):
            bounds = _extent(_path_of(box))
            for text in box.iter("text"):
                text.attrib |= {"text-anchor": "middle", "x": f"{(bounds.left + bounds.right) / 2:.2f}"}

    def place_titles(self) -> dict[str, float]:
        """Graphviz lets edges cross a frame's title, so slide each to where none does.

        It returns, by id, the width of each frame that had no such place.
        """
        frames, crossed = self._groups("cluster"), {}
        pieces = sorted(self._edge_pieces()) if frames else []
        for frame in frames:
            for holder in frame.findall(f".//polygon[@fill='{TITLE_MARKER}']/.."):
                (marker,) = holder.findall(f"polygon[@fill='{TITLE_MARKER}']")
                holder.remove(marker)
                bounds, title = _extent(_path_of(frame)), _extent(_points(marker.attrib["points"]))
                left = _free_left(bounds, title, pieces)
                if left is None:
                    crossed[frame.attrib["id"]] = bounds.right - bounds.left
                    continue
                for text in frame.iter("text"):
                    text.set("x", f"{float(text.attrib['x']) + left - title.left:.2f}")
        return crossed

    def _edge_pieces(self) -> Iterator[_Extent]:
        """Small rectangles that cover every edge and arrowhead."""
        for edge in self._groups("edge"):
            for (x0, y0), (x1, y1) in pairwise(_along(_path_of(edge))):
                yield _Extent(min(x0, x1), max(x0, x1), min(y0, y1), max(y0, y1))
            for head in edge.iter("polygon"):
                yield _extent(_points(head.attrib["points"]))

    def prepare_for_resvg(self, zoom: float) -> None:
        # resvg-py's own zoom takes only whole numbers. The `viewBox` makes the drawing follow its size.
        for side in ("width", "height"):
            self._root.set(side, f"{float(self._root.attrib[side].removesuffix('pt')) * zoom:.3f}pt")
        for polygon in self._root.findall(".//polygon[@stroke='transparent']"):
            polygon.set("stroke", "none")  # resvg would paint it
        for text in self._root.findall(".//text"):
            _spell_arrows(text)

    def letters(self) -> set[str]:
        """Those that can be seen."""
        shown = "".join("".join(text.itertext()) for text in self._root.iter("text"))
        return {letter for letter in set(shown) if not letter.isspace()}


def _points(text: str) -> list[Point]:
    return [(float(x), float(y)) for x, y in re.findall(r"(-?[\d.]+),(-?[\d.]+)", text)]


def _path_of(group: Element) -> list[Point]:
    """The control points of a box's or a frame's outline, or of an edge's curve."""
    path = group.find(".//path")
    return [] if path is None else _points(path.attrib["d"])


def _extent(points: list[Point]) -> _Extent:
    xs, ys = zip(*points)
    return _Extent(min(xs), max(xs), min(ys), max(ys))


def _along(curve: list[Point]) -> Iterator[Point]:
    """Points on a chain of cubic Bézier curves."""
    for start in range(0, len(curve) - 3, 3):
        (x0, y0), (x1, y1), (x2, y2), (x3, y3) = curve[start : start + 4]
        for step in range(_STEPS + 1):
            t = step / _STEPS
            a, b, c, d = (1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3
            yield a * x0 + b * x1 + c * x2 + d * x3, a * y0 + b * y1 + c * y2 + d * y3


def _free_left(frame: _Extent, title: _Extent, pieces: list[_Extent]) -> float | None:
    """The leftmost place in the title's own line that no edge crosses. `pieces` are sorted from the left."""
    left, width = frame.left + _INSET, title.right - title.left
    for piece in pieces:
        if piece.left - _CLEARANCE >= left + width:
            break
        if piece.bottom > title.top and piece.top < title.bottom:
            left = max(left, piece.right + _CLEARANCE)
    return left if left + width <= frame.right - _CLEARANCE else None


def _spell_arrows(text: Element) -> None:
    text.text, *pieces = re.split("([→←])", text.text or "")
    for arrow, after in zip(pieces[::2], pieces[1::2]):
        first, second = _ARROWS[arrow]
        ElementTree.SubElement(text, "tspan").text = first
        pushed = ElementTree.SubElement(text, "tspan", dx="-0.45em")
        pushed.text, pushed.tail = second, after
