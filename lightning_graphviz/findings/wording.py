"""How findings name things."""

from collections.abc import Collection

from .. import paths
from ..graph import Graph, Model
from ..ops import op_name


def modules_of(model: Model, names: Collection[str]) -> list[str]:
    """The largest modules whose trainable parameters are all among these; else the parameters."""
    chosen = set(names)
    others = (p.name for p in model.parameters if p.trainable and p.name not in chosen)
    return paths.cover((p.name for p in model.parameters if p.name in chosen), others)


def op_text(graph: Graph, index: int) -> str:
    """`Sqrt in encoder.norm (model.py:12)`."""
    node = graph.nodes[index]
    path = graph.call_of(node).path
    return op_name(node.name) + (f" in {path}" if path else "") + (f" ({node.source})" if node.source else "")


def module_of(graph: Graph, index: int) -> list[str]:
    path = graph.call_of(graph.nodes[index]).path
    return [path] if path else []
