"""What a machine can hold of any default picture. Each check reads only the SVG and the graph."""

import re
from functools import cache
from itertools import pairwise
from xml.etree import ElementTree

from helpers import (
    SVG,
    svg_boxes,
)
from PIL import ImageFont

from lightning_graphviz.picture.engine import font_files
from lightning_graphviz.picture.svg import svg_size

RESHAPES = {"View", "UnsafeView", "Reshape", "ReshapeAlias", "Expand", "Alias", "T"}


def groups(svg, kind):
    return [group for group in ElementTree.fromstring(svg).iter(f"{SVG}g") if group.get("class") == kind]


def outline(group):
    path = next(group.iter(f"{SVG}path")).get("d")
    return [(float(x), float(y)) for x, y in re.findall(r"(-?[\d.]+),(-?[\d.]+)", path)]


def lines(group):
    return [text.text or "" for text in group.iter(f"{SVG}text")]


def upward_edges(svg):
    """Solid edges whose target does not lie wholly below their source."""
    heights = {box.findtext(f"{SVG}title"): [y for _, y in outline(box)] for box in groups(svg, "node")}
    solid = (edge for edge in groups(svg, "edge") if not next(edge.iter(f"{SVG}path")).get("stroke-dasharray"))
    ends = (edge.findtext(f"{SVG}title").split("->") for edge in solid)
    return [(source, target) for source, target in ends if min(heights[target]) < max(heights[source])]


@cache
def font(is_bold):
    return ImageFont.truetype(font_files()["Roboto-Bold.ttf" if is_bold else "Roboto-Regular.ttf"], 100)


def points_on(edge):
    """By de Casteljau's construction."""
    curve = outline(edge)
    for start in range(0, len(curve) - 3, 3):
        for t in (step / 60 for step in range(61)):
            points = curve[start : start + 4]
            while len(points) > 1:
                points = [(x + t * (u - x), y + t * (v - y)) for (x, y), (u, v) in pairwise(points)]
            yield points[0]


def crossed_titles(svg):
    points = [point for edge in groups(svg, "edge") for point in points_on(edge)]
    crossed = []
    for text in (text for frame in groups(svg, "cluster") for text in frame.iter(f"{SVG}text")):
        left, base, size = (float(text.get(name)) for name in ("x", "y", "font-size"))
        right = left + font(text.get("font-weight") == "bold").getlength(text.text) * size / 100
        if any(left < x < right and base - 0.7 * size < y < base for x, y in points):
            crossed.append(text.text)
    return crossed


def unnamed_modules(svg, graph):
    """The top-level modules that made an op, and that no box or frame names."""
    words = " ".join(line for kind in ("node", "cluster") for group in groups(svg, kind) for line in lines(group))
    working = {graph.call_of(node).path for node in graph.nodes if node.saved or len(node.inputs) > 1}
    tops = {
        path.partition(".")[0] for path in working if path and "Loss" not in dict(graph.model.modules).get(path, "")
    }
    return sorted(top for top in tops if not top.isdigit() and not re.search(rf"(?<!\w){re.escape(top)}(?!\w)", words))


def reshape_boxes(svg):
    boxes = map(lines, groups(svg, "node"))
    return [box[0] for box in boxes if box[0] in RESHAPES and not any(line.startswith("!") for line in box)]


def flaws(svg, graph):
    """Empty for a good picture."""
    found = {
        "upward edges": upward_edges(svg),
        "crossed titles": crossed_titles(svg),
        "unnamed modules": unnamed_modules(svg, graph),
        "reshapes": reshape_boxes(svg),
        "too large": len(groups(svg, "node")) > 60 or max(svg_size(svg)) > 3200,
    }
    return {name: what for name, what in found.items() if what}


def within_budget(svg, boxes=60):
    return len(svg_boxes(svg)) <= boxes and max(svg_size(svg)) <= 3200


def tooltips(svg):
    return [a.get("{http://www.w3.org/1999/xlink}title") for a in ElementTree.fromstring(svg).iter(f"{SVG}a")]
