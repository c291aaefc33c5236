"""The look that torchviz made known, which we both write and read."""

from .base import Shape
from .text import clip, shape_text

NODE_STYLE = {
    "align": "left",
    "fontname": "monospace",
    "fontsize": "10",
    "height": "0.2",
    "ranksep": "0.1",
    "shape": "box",
    "style": "filled",
}
LEAF = "lightblue"
OUTPUT = "darkolivegreen1"
BASE = "darkolivegreen3"
SAVED = "orange"


def tensor_label(name: str, shape: Shape | None) -> str:
    return f"{clip(name, 2000)}\n {shape_text(shape)}"  # older Graphviz refuses strings past 16 kB


def page_size(statements: int) -> str:
    inches = max(12, statements * 0.15)
    return f"{inches},{inches}"
