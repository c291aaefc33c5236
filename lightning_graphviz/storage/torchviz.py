"""Reads a Graph out of the DOT that torchviz, in any of its three dialects, or we ourselves wrote.

A DOT file does not keep the order of an op's arguments, nor that in which ops ran. So nodes are put
in an order that follows from the structure alone, and a rewritten file gives the same Graph.
"""

import re
from dataclasses import dataclass, field

from ..values import torchviz_style
from ..values.base import Shape
from ..values.errors import GraphError
from ..values.fingerprint import hashes
from ..values.graph import Attrs, Graph, Kind, Node, Scalar
from ..values.text import printable
from .dotfile import Attributes, DotFile, label_text
from .dottokens import Html

_SHAPE = re.compile(r"\(([0-9L?, ]*)\)")  # Python 2 wrote `(2L, 3L)`
_OP = re.compile(r"[\w:.<>]+")
_GRAD_FN = re.compile(r"Backwards?\d*$|AccumulateGrad|CopySlices|CppFunction|CppNode")


@dataclass
class _Box:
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
    return tuple(
        attr for attr in found if attr[0].isidentifier() and not re.search("sizes|strides|_sym_|numel", attr[0])
    )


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


def _box(name: str, attributes: Attributes) -> _Box:
    lines, colour = _label_lines(name, attributes), attributes.get("fillcolor", "")[:40].lower()
    if sizes := _SHAPE.fullmatch(lines[-1].strip()):
        shape = tuple(None if size == "?" else int(size[:18]) for size in re.findall(r"[0-9]+|\?", sizes[1]))
        kinds: dict[str, Kind] = {
            torchviz_style.LEAF: "parameter",
            torchviz_style.OUTPUT: "output",
            torchviz_style.BASE: "base",
        }
        return _Box(kinds.get(colour), printable(" ".join(lines[:-1]).strip()), shape)
    if not _OP.fullmatch(lines[0].strip()):
        raise GraphError(f"it is no autograd graph: {lines[0][:40]!r} is neither an op nor a tensor")
    return _Box("op", printable(lines[0].strip()), attrs=_attrs(lines[2:]), ends=colour == torchviz_style.OUTPUT)


def _connect(dot: DotFile) -> dict[str, _Box]:
    if any("\0" in name for name in dot.nodes):  # nor does Graphviz take one; it sets our own names apart
        raise GraphError("the DOT is damaged: a node's name holds a NUL character")
    boxes = {name: _box(name, _look(dot.defaults[name], declarations)) for name, declarations in dot.nodes.items()}
    if not any(box.kind == "output" or (box.kind == "op" and _GRAD_FN.search(box.name)) for box in boxes.values()):
        raise GraphError("it is no autograd graph: no node is a backward op")
    edges = [(tail, head, style) for tail, head, style in dot.edges if style.get("dir") != "none"]
    accumulated = {
        head: tail for tail, head, _ in edges if boxes[head].name == "AccumulateGrad" and boxes[tail].kind != "op"
    }
    for leaf in accumulated.values():
        boxes[leaf].kind = "parameter"
    for tail, head, style in edges:
        if boxes[head].kind is None and boxes[tail].kind == "op" and accumulated:
            boxes[head].kind = "output"  # Graphviz kept only its orange declaration
        if style.get("style") == "dotted":
            boxes[head].base = tail
        elif head not in accumulated and (
            boxes[tail].kind == "op" or tail in accumulated or (not accumulated and boxes[tail].kind == "parameter")
        ):
            boxes[head].inputs.append(accumulated.get(tail, tail))
    kept = {name: box for name, box in boxes.items() if box.kind and name not in accumulated}
    if any(box.name for box in kept.values() if box.kind == "parameter"):
        for box in kept.values():
            box.kind = "leaf" if box.kind == "parameter" and not box.name else box.kind
    consumed = {source for box in kept.values() for source in box.inputs}
    for name, box in list(kept.items()):
        box.inputs = [] if box.kind in ("parameter", "leaf") else box.inputs
        box.base = box.base if box.base in kept and box.kind == "output" else None
        if box.kind == "op" and (box.ends or name not in consumed):
            kept[f"{name}\0output"] = _Box("output", "", inputs=[name])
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
    nodes = []
    for name in order:
        box = boxes[name]
        assert box.kind
        inputs: list[int | None] = [*sorted(order[source] for source in box.inputs)]
        if box.base is not None:
            inputs = [*(inputs[:1] or [None]), order[box.base]]
        nodes.append(
            Node(box.kind, box.name, tuple(inputs), shapes=() if box.shape is None else (box.shape,), attrs=box.attrs)
        )
    return Graph(tuple(nodes), exact=False)
