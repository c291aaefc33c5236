"""The complete graph as DOT, every node, in the look that torchviz made known."""

from ..values.graph import Graph
from ..values.nodes import LEAF_KINDS, Node
from ..values.text import clip
from ..values.torchviz_style import BASE, LEAF, NODE_STYLE, OUTPUT, page_size, tensor_label
from .quoting import quote

_MOST_LABEL_CHARS = 2000  # Graphviz refuses a very long string


def _declare(name: str, node: Node) -> list[str]:
    """A node's statements. `name` is its quoted id. A leaf is two boxes: the tensor and its AccumulateGrad."""
    if node.kind == "op":
        plain = node.name.isascii() and node.name.isidentifier() and "Backward" in node.name  # so no DOT keyword
        return [f"{name} [label={node.name if plain else quote(clip(node.name, _MOST_LABEL_CHARS))}]"]
    label = quote(tensor_label(node.name, node.shape))
    if node.kind in LEAF_KINDS:
        tensor = f'{name[:-1]}/tensor"'
        return [f"{tensor} [label={label} fillcolor={LEAF}]", f"{tensor} -> {name}", f"{name} [label=AccumulateGrad]"]
    return [f"{name} [label={label} fillcolor={OUTPUT if node.kind == 'output' else BASE}]"]


def complete_dot(graph: Graph, *, page: bool = True) -> str:
    """`page` adds torchviz's page size, to which Graphviz shrinks a picture."""
    ids = [quote(name) for name in graph.ids()]
    body = []
    for name, node in zip(ids, graph.nodes):
        body += _declare(name, node)
        for position, source in enumerate(node.inputs):
            if source is not None:
                body.append(f"{ids[source]} -> {name}{' [style=dotted]' if position and node.kind == 'output' else ''}")
    head = [f'graph [size="{page_size(len(body))}"]'] if page else []
    head.append(f"node [{' '.join(f'{key}={value}' for key, value in NODE_STYLE.items())}]")
    return "digraph {\n\t" + "\n\t".join(head + body) + "\n}\n"
