"""What a part says of its constants, over all the turns that it stands for."""

from ..values.graph import Graph
from .constants import attribute_text, factor_text, number_text
from .outline import Item
from .parts import Part


def _constant(graph: Graph, item: Item) -> str:
    """Of an op, of a dropout, or of a module that is one op."""
    if item.kind == "module":
        if (rate := graph.calls[item.call].rate) is not None:
            return number_text(rate)
        if len(item.children) == 1:
            item = item.children[0]
    if item.kind != "op":
        return ""
    node = graph.nodes[item.nodes[-1]]
    return factor_text(node) or attribute_text(node)


class ConstantLabels:
    def __init__(self, part: Part) -> None:
        graph, turns = part.tree.outline.graph, part.turns
        self._texts = [_constant(graph, turn[0]) for turn in turns] if len(part.body) == 1 else [""]
        self._varies = len({tuple(item.constants for item in turn) for turn in turns}) > 1
        self._is_product = part.kind == "op" and bool(factor_text(graph.nodes[part.body[0].nodes[-1]]))
        # Beside a repeat's `×12`, a `× 0.1` would be misread.
        self._in_title = bool(self._texts[0]) and not self._varies and not part.period

    def title(self, name: str) -> str:
        """`Pow 2`, `Dropout 0.3`, or a product's factor alone."""
        if not self._in_title:
            return name
        return self._texts[0] if self._is_product else f"{name} {self._texts[0]}"

    @property
    def note(self) -> str:
        """What the title does not say."""
        first = self._texts[0]
        if not self._varies:
            return f"each {first}" if first and not self._in_title else ""
        last = next((text for text in reversed(self._texts) if text != first), None)
        return "constants vary" if last is None else f"varies: {first or 'none'} … {last or 'none'}"
