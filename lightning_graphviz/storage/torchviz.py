"""Reads a Graph out of the DOT that torchviz, in any of its three dialects, or we ourselves wrote.

A DOT file does not keep the order of an op's arguments, nor that in which ops ran. So nodes are put
in an order that follows from the structure alone, and a rewritten file gives the same Graph.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from ..values import torchviz_style
from ..values.base import Shape
from ..values.errors import GraphError
from ..values.fingerprint import hashes
from ..values.graph import Graph
from ..values.nodes import LEAF_KINDS, Attrs, Kind, Node, Scalar
from ..values.text import printable
from .dotfile import Attributes, DotFile, Html, label_text

_SHAPE = re.compile(r"\(([0-9L?, ]*)\)")  # Python 2 wrote `(2L, 3L)`
_OP = re.compile(r"[\w:.<>]+")
_GRAD_FN = re.compile(r"Backwards?\d*$|AccumulateGrad|CopySlices|CppFunction|CppNode")
_SIZE_ATTRIBUTE = re.compile("sizes|strides|_sym_|numel")  # they follow from the data, not from the code


@dataclass
class _DotNode:
    kind: Kind | None  # None: a saved tensor
    name: str
    shape: Shape | None = None
    attrs: Attrs = ()
    ends: bool = False  # the second dialect colours an output's op
    inputs: list[str] = field(default_factory=list)
    base: str | None = None


def _scalar(text: str) -> Scalar:
    if re.fullmatch(r"-?[0-9]{1,20}", text):
        return int(text) - 2**64 * (int(text) >= 2**63)
    if re.fullmatch(r"-?[0-9]{1,30}(\.[0-9]{1,30})?(e[-+]?[0-9]{1,2})?", text):
        return float(text)
    return {"True": True, "False": False, "None": None}.get(text, printable(text))


def _attrs(lines: list[str]) -> Attrs:
    """Those that `show_attrs` printed whole. None may be a tensor that was not needed."""
    found: list[tuple[str, Scalar | tuple[Scalar, ...]]] = []
    for name, _, text in (map(str.strip, line.partition(":")) for line in lines):
        if text.startswith("(") and text.endswith(")"):
            found.append((name, tuple(_scalar(part.strip()) for part in text[1:-1].split(",") if part.strip())))
        elif text and text != "None" and not text.startswith("[saved") and not text.endswith("..."):
            found.append((name, _scalar(text)))
    return tuple((name, value) for name, value in found if name.isidentifier() and not _SIZE_ATTRIBUTE.search(name))


def _look(defaults: Attributes, declarations: list[Attributes]) -> Attributes:
    # A tensor that is also saved is declared twice; its orange self says less.
    telling = [d for d in declarations if d.get("fillcolor") != torchviz_style.SAVED]
    if not any("label" in declaration for declaration in telling):
        telling = declarations
    return {key: value for declaration in (defaults, *telling) for key, value in declaration.items()}


def _label_lines(name: str, attributes: Attributes) -> list[str]:
    label = attributes.get("label", "\\N")
    if isinstance(label, Html) and "<" in label:
        raise GraphError(f"it is no autograd graph: node {name[:40]!r} has an HTML label")
    if label != "\\N":
        return label_text(label, name).split("\n")
    # Graphviz shows the name instead. If that is a mere id, the node's declaration was lost.
    lines = label_text(name).split("\n")
    if not (_GRAD_FN.search(lines[0]) or _SHAPE.fullmatch(lines[-1].strip())):
        raise GraphError(f"it is no autograd graph: node {name[:40]!r} has no label")
    return lines


def _box(name: str, attributes: Attributes) -> _DotNode:
    lines, colour = _label_lines(name, attributes), attributes.get("fillcolor", "")[:40].lower()
    if sizes := _SHAPE.fullmatch(lines[-1].strip()):
        shape = tuple(None if size == "?" else int(size[:18]) for size in re.findall(r"[0-9]+|\?", sizes[1]))
        kinds: dict[str, Kind] = {
            torchviz_style.LEAF: "parameter",
            torchviz_style.OUTPUT: "output",
            torchviz_style.BASE: "base",
        }
        return _DotNode(kinds.get(colour), printable(" ".join(lines[:-1]).strip()), shape)
    if not _OP.fullmatch(lines[0].strip()):
        raise GraphError(f"it is no autograd graph: {lines[0][:40]!r} is neither an op nor a tensor")
    return _DotNode("op", printable(lines[0].strip()), attrs=_attrs(lines[2:]), ends=colour == torchviz_style.OUTPUT)


class _DotEdge(NamedTuple):
    """An edge of the DOT file, between two boxes' names."""

    tail: str
    head: str
    dotted: bool  # from the base of a view to the view


def _boxes(dot: DotFile) -> dict[str, _DotNode]:
    if any("\0" in name for name in dot.nodes):  # nor does Graphviz take one; it sets our own names apart
        raise GraphError("the DOT is damaged: a node's name holds a NUL character")
    boxes = {name: _box(name, _look(dot.defaults[name], declarations)) for name, declarations in dot.nodes.items()}
    if not any(box.kind == "output" or (box.kind == "op" and _GRAD_FN.search(box.name)) for box in boxes.values()):
        raise GraphError("it is no autograd graph: no node is a backward op")
    return boxes


def _links(dot: DotFile) -> list[_DotEdge]:
    """Those that carry a gradient. An edge without an arrow leads to a saved tensor."""
    directed = ((tail, head, style) for tail, head, style in dot.edges if style.get("dir") != "none")
    return [_DotEdge(tail, head, dotted=style.get("style") == "dotted") for tail, head, style in directed]


def _accumulators(boxes: dict[str, _DotNode], links: list[_DotEdge]) -> dict[str, str]:
    """Each AccumulateGrad box, with its leaf's. Older dialects have none, and draw the two as one box."""
    return {
        link.head: link.tail
        for link in links
        if boxes[link.head].name == "AccumulateGrad" and boxes[link.tail].kind != "op"
    }


def _wire(boxes: dict[str, _DotNode], links: list[_DotEdge], leaf_of: dict[str, str]) -> None:
    """Give each box its inputs, with a leaf in place of its AccumulateGrad."""
    for leaf in leaf_of.values():
        boxes[leaf].kind = "parameter"
    for link in links:
        tail, head = boxes[link.tail], boxes[link.head]
        if head.kind is None and tail.kind == "op" and leaf_of:
            head.kind = "output"  # Graphviz kept only its orange declaration
        from_leaf = link.tail in leaf_of if leaf_of else tail.kind == "parameter"
        if link.dotted:
            head.base = link.tail
        elif link.head not in leaf_of and (tail.kind == "op" or from_leaf):
            head.inputs.append(leaf_of.get(link.tail, link.tail))


def _tell_leaves_from_parameters(boxes: dict[str, _DotNode]) -> None:
    """Where the parameters have names, a leaf without one is no parameter."""
    parameters = [box for box in boxes.values() if box.kind == "parameter"]
    if any(box.name for box in parameters):
        for box in parameters:
            if not box.name:
                box.kind = "leaf"


def _mend_rim(boxes: dict[str, _DotNode]) -> None:
    """Leaves take no inputs, only outputs have a base, and each last op gets an output."""
    consumed = {source for box in boxes.values() for source in box.inputs}
    for name, box in list(boxes.items()):
        if box.kind in LEAF_KINDS:
            box.inputs = []
        if box.base not in boxes or box.kind != "output":
            box.base = None
        if box.kind == "op" and (box.ends or name not in consumed):
            boxes[f"{name}\0output"] = _DotNode("output", "", inputs=[name])


def _connect(dot: DotFile) -> dict[str, _DotNode]:
    """The boxes that become nodes, each with its inputs."""
    boxes, links = _boxes(dot), _links(dot)
    leaf_of = _accumulators(boxes, links)
    _wire(boxes, links, leaf_of)
    kept = {name: box for name, box in boxes.items() if box.kind and name not in leaf_of}
    _tell_leaves_from_parameters(kept)
    _mend_rim(kept)
    return kept


def _postorder(roots: list[str], sources: dict[str, list[str]]) -> dict[str, int]:
    order: dict[str, int] = {}
    entered: set[str] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        name, leaving = stack.pop()
        if leaving:
            order[name] = len(order)
        elif name not in entered:
            entered.add(name)
            stack += [(name, True), *((source, False) for source in reversed(sources[name]))]
        elif name not in order:
            raise GraphError("it is no autograd graph: it has a cycle")
    return order


def read_graph(dot: DotFile) -> Graph:
    boxes = _connect(dot)
    sources = {name: box.inputs if box.base is None else [*box.inputs, box.base] for name, box in boxes.items()}
    number = _postorder(list(boxes), sources)
    names = list(number)
    edges = {number[name]: [(number[source], 0, -1) for source in sources[name]] for name in names}
    context = hashes(edges, lambda i: (boxes[names[i]].kind, boxes[names[i]].name, boxes[names[i]].shape)).context
    depth: dict[str, int] = {}
    for name in names:
        depth[name] = 1 + max((depth[source] for source in sources[name]), default=0)

    def rank(name: str) -> tuple[int, str, bytes]:  # the longest way first, so that weights come just before their op
        return -depth[name], boxes[name].name, context[number[name]]

    roots = sorted(
        (name for name, box in boxes.items() if box.kind != "op"), key=lambda n: (boxes[n].kind != "output", rank(n))
    )
    order = _postorder(roots + names, {name: sorted(found, key=rank) for name, found in sources.items()})
    return Graph(tuple(_node(boxes[name], order) for name in order), exact=False)


def _node(box: _DotNode, index_of: dict[str, int]) -> Node:
    assert box.kind
    inputs: list[int | None] = [*sorted(index_of[source] for source in box.inputs)]
    if box.base is not None:
        inputs = [*(inputs[:1] or [None]), index_of[box.base]]
    return Node(box.kind, box.name, tuple(inputs), shapes=() if box.shape is None else (box.shape,), attrs=box.attrs)
