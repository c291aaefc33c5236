"""`make_dot`, as torchviz has it, without its recursion and without rerunning checkpointed blocks."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import graphviz
from torch import Tensor

from ..capture import private
from ..capture.edges import is_leaf, keep_freeing_flat
from ..capture.inventory import shape_of
from ..capture.private import PACKED, Edge, GradFn
from ..capture.trace import require_tensors
from ..picture.quoting import escape
from ..values import torchviz_style
from ..values.errors import GraphError
from .digraph import PortableDigraph


def make_dot(
    var: object,
    params: Mapping[str, Tensor] | None = None,
    show_attrs: bool = False,
    show_saved: bool = False,
    max_attr_chars: int = 50,
) -> graphviz.Digraph:
    """The complete graph of a tensor, or of several, as torchviz draws it.

    `params` names tensors. `show_attrs` lists what each op saved, clipped to `max_attr_chars`, and
    `show_saved` draws the saved tensors. One that a hook has packed away is drawn without its shape.
    """
    params = dict(params or {})
    if strays := [name for name, tensor in params.items() if not isinstance(tensor, Tensor)]:
        raise GraphError(f"params must map names to tensors, but {strays[0]!r} is something else")
    drawing = _DigraphBuilder(params, show_attrs, show_saved, max(max_attr_chars, 3))
    for _, tensor in require_tensors(var):
        drawing.output(tensor, torchviz_style.OUTPUT)
    keep_freeing_flat(drawing.edges)
    drawing.dot.graph_attr["size"] = torchviz_style.page_size(len(drawing.dot.body))
    return drawing.dot


def _is_tensor(value: object) -> bool:
    return value is PACKED or isinstance(value, Tensor)


def _saved_values(fn: GradFn) -> list[tuple[str, Any]]:
    if private.is_custom(fn):
        return []
    plain, tensors = private.saved_fields(type(fn))
    values = {name: getattr(fn, field) for name, field in plain}
    values.update((name, private.unpack_saved(fn, field)) for name, field in tensors)
    return sorted(values.items())


def _saved_tensors(saved: list[tuple[str, Any]]) -> Iterator[tuple[str, object]]:
    for attr, value in saved:
        if _is_tensor(value):
            yield attr, value
        elif type(value) is tuple:
            yield from ((f"{attr}[{at}]", member) for at, member in enumerate(value) if _is_tensor(member))


def _attr_text(value: object) -> str:
    if isinstance(value, tuple) and any(map(_is_tensor, value)):
        return "[saved tensors]"
    return "[saved tensor]" if _is_tensor(value) else str(value)


class _DigraphBuilder:
    """Statements come in torchviz's order, as a tensor's last declaration decides its look."""

    def __init__(self, params: dict[str, Tensor], show_attrs: bool, show_saved: bool, width: int) -> None:
        self.dot = PortableDigraph(node_attr=torchviz_style.NODE_STYLE)
        self.edges: dict[GradFn, Sequence[Edge]] = {}
        self._names = {id(tensor): str(name) for name, tensor in params.items()}
        self._show_attrs, self._show_saved, self._width = show_attrs, show_saved, width
        self._ids: dict[int, tuple[str, object]] = {}  # holding each object keeps its address its own
        self._drawn: set[int] = set()

    def _id(self, thing: object) -> str:
        return self._ids.setdefault(id(thing), (str(len(self._ids)), thing))[0]

    def _tensor(self, tensor: object, colour: str, name: str = "") -> str:
        shape = shape_of(tensor) if isinstance(tensor, Tensor) else None
        key = object() if tensor is PACKED else tensor
        self._drawn.add(id(key))
        label = torchviz_style.tensor_label(name or self._names.get(id(tensor), ""), shape)
        self.dot.node(self._id(key), graphviz.nohtml(escape(label)), fillcolor=colour)
        return self._id(key)

    def output(self, tensor: Tensor, colour: str) -> None:
        if id(tensor) in self._drawn:
            return
        name = self._tensor(tensor, colour)
        if tensor.grad_fn is not None:
            stack = [self._op(tensor.grad_fn)]
            while stack:
                source = next(stack[-1], None)
                if source is None:
                    stack.pop()
                else:
                    stack.append(self._op(source))
            self.dot.edge(self._id(tensor.grad_fn), name)
        if (base := private.view_base(tensor)) is not None:
            self.output(base, torchviz_style.BASE)  # a base is never a view itself
            self.dot.edge(self._id(base), name, style="dotted")

    def _op(self, fn: GradFn) -> Iterator[GradFn]:
        """Draw an op, pausing at each input for the caller to draw it."""
        if fn in self.edges:
            return
        self.edges[fn] = fn.next_functions
        name = self._id(fn)
        saved = _saved_values(fn) if self._show_attrs or self._show_saved else []
        if self._show_saved:
            for label, tensor in _saved_tensors(saved):
                self.dot.edge(name, self._tensor(tensor, torchviz_style.SAVED, label), dir="none")
        if is_leaf(fn):
            self.dot.edge(self._tensor(fn.variable, torchviz_style.LEAF), name)
        self.dot.node(name, graphviz.nohtml(escape(self._label(fn, saved if self._show_attrs else []))))
        for source, _ in self.edges[fn]:
            if source is not None:
                self.dot.edge(self._id(source), name)
                yield source
        if private.is_custom(fn):
            for tensor in filter(_is_tensor, private.unpack_saved(fn, private.CUSTOM_SAVED) or ()):
                self.dot.edge(self._tensor(tensor, torchviz_style.SAVED), name, dir="none")

    def _label(self, fn: GradFn, saved: list[tuple[str, Any]]) -> str:
        title = type(fn).__name__
        if not saved:
            return title
        rows = [(attr, _attr_text(value)) for attr, value in saved]
        left = max(len(attr) for attr, _ in rows)
        right = min(max(len(text) for _, text in rows), self._width)
        lines = [title, "-" * max(left + 2 + right, len(title))]
        for attr, text in rows:
            shown = text if len(text) <= right else text[: right - 3] + "..."
            lines.append(f"{attr:<{left}}: {shown:>{right}}")
        return "\n".join(lines)
