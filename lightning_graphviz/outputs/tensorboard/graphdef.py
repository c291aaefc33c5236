"""A graph as a GraphDef, for TensorBoard's own Graphs tab."""

import re
from collections import Counter
from typing import Any

from tensorboard.compat.proto.graph_pb2 import GraphDef

from ...values import paths
from ...values.graph import Graph
from ...values.inferred_modules import with_modules
from ...values.nodes import LEAF_KINDS, Node
from ...values.ops import op_name
from ...values.text import clip, shape_text

MOST_NODES = 20_000  # the page freezes on many more

# The page keeps names as keys of plain JavaScript objects.
_JS_KEYS = re.compile(
    r"constructor|hasOwnProperty|isPrototypeOf|propertyIsEnumerable|to(Locale)?String|valueOf|__\w+__"
)


def _word(text: str) -> str:
    """`/` would make a scope, and `:` or `^` would lose edges."""
    word = re.sub(r"[^\w.-]", "_", clip(text, 80)) or "_"
    return f"{word}." if _JS_KEYS.fullmatch(word) else word


def _scopes(graph: Graph) -> list[str]:
    scopes, counts = [""], Counter[str]()
    for call in graph.calls[1:]:
        steps = paths.relative(call.path, graph.calls[call.parent].path).split(".")
        scope = scopes[call.parent] + "/".join(map(_word, steps))
        scopes.append(f"{scope}[{counts[scope]}]/" if counts[scope] else f"{scope}/")
        counts[scope] += 1
    return scopes


def _names(graph: Graph) -> list[str]:
    """A distinct name for each node, within its module's scope."""
    scopes, counts = _scopes(graph), Counter[str]()
    names = []
    for node in graph.nodes:
        if node.kind == "op":
            word = op_name(node.name)
        else:
            word = node.name.rpartition(".")[2] or (node.kind if node.kind in LEAF_KINDS else graph.name)
        stem = scopes[node.call] + _word(word)
        names.append(f"{stem}({counts[stem]})")  # `Add_0` would be collapsed into a series
        counts[stem] += 1
    return names


def _add_attributes(nodedef: Any, node: Node) -> None:
    # The tab would print known shapes along the edges, over the ops' names; given none at all, it draws thick edges.
    nodedef.attr["_output_shapes"].list.shape.add(unknown_rank=True)
    if node.shapes:
        nodedef.attr["output shape"].s = ", ".join(map(shape_text, node.shapes)).encode()
    for key, value in (*node.attrs, *(("dtype", dtype) for dtype in node.dtypes[:1])):
        nodedef.attr[key].s = str(value).encode()


def to_graphdef(graph: Graph) -> Any:
    graphdef = GraphDef()
    graphdef.versions.producer = 22  # as torch's own `add_graph` writes
    if len(graph.nodes) > MOST_NODES:
        graphdef.node.add(name=f"{len(graph.nodes)} nodes are too many for this tab. See the Autograd tab", op="Note")
        return graphdef
    graph = with_modules(graph)
    names = _names(graph)
    for name, node in zip(names, graph.nodes):
        nodedef = graphdef.node.add(name=name, op=node.name if node.kind == "op" else node.kind)
        for position, source in enumerate(node.inputs):
            if source is not None:
                slot = node.slot_of(position)
                nodedef.input.append(f"{names[source]}:{slot}" if slot else names[source])
        _add_attributes(nodedef, node)
    return graphdef
