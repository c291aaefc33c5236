"""`scaled_dot_product_attention` is one op in a fused kernel, and about twenty in torch's "math" kernel.

A CPU takes the math kernel whenever there is dropout. Where the other side has one op, the twenty become one too.
"""

import math
from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import replace

from ...values.nodes import Node, Scalar
from ...values.ops import CAST, RESHAPES, op_name
from .draft import Draft, NodeOutput, Wire, is_masking, wired, wires_of

_SCALING = "MulBackward1"  # Python's `*` never makes this one, so attention written by hand is left alone
_HALVES = ("float16", "bfloat16")


@dataclass
class Attention:
    """One call, in whichever kernel."""

    ops: list[int] = field(default_factory=list)
    arguments: list[Wire] = field(default_factory=list)  # query, key, value, mask
    scale: float | None = None  # None: the default
    fused: Node | None = None
    masked: bool = False  # these two are what the math kernel shows of `is_causal` and `dropout_p`
    dropped: bool = False


class _AttentionReader:
    """Gathers the ops of one call, outwards from its softmax or its fused op."""

    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._found = Attention()

    def read_fused(self, index: int) -> Attention:
        found, node = self._found, self._draft.nodes[index]
        found.ops, found.fused = [index], node
        found.arguments = [*wires_of(node), None][:4]
        self._take_padding()
        scale = dict(node.attrs).get("scale")
        self._set_scale(scale if isinstance(scale, float) else None)
        return found

    def read_math(self, softmax: int) -> Attention | None:
        found = self._found
        found.ops = [softmax]
        scores, mask = self._take_mask(self._draft.argument(NodeOutput(softmax, 0)))
        scores = self._take_all(scores, RESHAPES)
        product = self._take_result()
        if self._draft.op(scores) != "Bmm" or scores is None or product is None:
            return None
        found.ops.append(scores.node)
        query, key = (self._take_all(wire, RESHAPES) for wire in wires_of(self._draft.nodes[scores.node]))
        scalings = [self._draft.nodes[wire.node] for wire in (query, key) if wire]
        if any(node.name != _SCALING for node in scalings):
            return None
        start = min(wire.node for wire in (query, key) if wire)
        query, key = self._take(query, "Mul"), self._take(self._take(key, "Mul"), "Transpose")
        value = self._take_all(self._draft.argument(product, 1), RESHAPES, after=start)
        key, value = (self._take_repeat(wire, after=start) for wire in (key, value))
        found.arguments = [*self._take_casts([query, key, value]), mask]
        root = dict(scalings[0].attrs).get("other")  # query and key each get the scale's root
        self._set_scale(root**2 if isinstance(root, float) else None)
        return found

    def _take(self, wire: Wire, op: str) -> Wire:
        """The argument of `op`, if that is what gives the value; or else the value."""
        if wire is None or self._draft.op(wire) != op:
            return wire
        self._found.ops.append(wire.node)
        return self._draft.argument(wire)

    def _take_all(self, wire: Wire, ops: frozenset[str], after: int = -1) -> Wire:
        while wire and wire.node > after and (op := self._draft.op(wire)) in ops:
            wire = self._take(wire, op)
        return wire

    def _next(self) -> Node | None:
        """The only op that takes the latest one's result."""
        consumers = self._draft.consumers[max(self._found.ops)]
        return self._draft.nodes[consumers[0]] if len(consumers) == 1 else None

    def _take_next(self, *ops: str) -> NodeOutput | None:
        node = self._next()
        if node is None or op_name(node.name) not in ops:
            return None
        self._found.ops += self._draft.consumers[max(self._found.ops)]
        return NodeOutput(self._found.ops[-1], 0)

    def _take_mask(self, scores: Wire) -> tuple[Wire, Wire]:
        if scores is None or self._draft.op(scores) != "Add":
            return scores, None
        self._found.masked = True
        return self._take(scores, "Add"), self._draft.argument(scores, 1)

    def _take_result(self) -> NodeOutput | None:
        """From the softmax to the product with the values."""
        if (node := self._next()) and is_masking(node):
            self._found.dropped = bool(self._take_next("Mul", "Dropout"))
        while self._take_next(*RESHAPES):
            pass
        product = self._take_next("Bmm")
        self._take_next("UnsafeView")
        return product

    def _take_repeat(self, wire: Wire, after: int) -> Wire:
        """With `enable_gqa`, the math kernel repeats keys and values for each head."""
        return self._take_all(wire, RESHAPES | {"Unsqueeze"}, after)

    def _take_casts(self, wires: list[Wire]) -> list[Wire]:
        """The math kernel computes 16-bit inputs in 32 bits, and casts the result back."""
        draft, last = self._draft, self._next()
        casts = [wire for wire in wires if wire]
        widened = all(draft.op(wire) == CAST and draft.dtype(draft.argument(wire)) in _HALVES for wire in casts)
        if widened and last and "".join(last.dtypes) in _HALVES and self._take_next(CAST):
            return [self._take(wire, CAST) for wire in wires]
        return wires

    def _take_padding(self) -> None:
        """A GPU's kernels want widths that are multiples of 8, so torch pads the inputs and slices the result."""
        draft, found = self._draft, self._found
        *tensors, mask = found.arguments
        if all(draft.op(wire) == "ConstantPadNd" for wire in tensors if wire) and self._take_next("Slice"):
            found.arguments[:3] = [self._take(wire, "ConstantPadNd") for wire in tensors]
        sliced = draft.before(mask, RESHAPES)
        if sliced and draft.op(sliced) == "Slice" and draft.op(draft.argument(sliced)) == "ConstantPadNd":
            found.arguments[3] = self._take(self._take(self._take_all(mask, RESHAPES), "Slice"), "ConstantPadNd")

    def _set_scale(self, scale: float | None) -> None:
        """Some kernels save the default, one over the root of the query's width, as a number."""
        wire = next(filter(None, self._found.arguments[:2]), NodeOutput(max(self._found.ops), 0))
        shape = self._draft.shape(wire)
        width = shape[-1] if shape else None
        if scale and width and not math.isclose(scale**2 * width, 1, rel_tol=1e-5):
            self._found.scale = scale


_SOFTMAXES = {"SafeSoftmaxBackward0", "SoftmaxBackward0"}  # the second in torch 2.4


def fuse(left: Draft, right: Draft) -> None:
    if _fused_names(left) == _fused_names(right):
        return
    on_left, on_right = _find_all(left), _find_all(right)
    if on_left and on_right:
        _rewrite_all(left, on_left, on_right)
        _rewrite_all(right, on_right, on_left)


def _fused_names(draft: Draft) -> set[str]:
    return {name for name in draft.names if name.startswith("ScaledDotProduct")}


def _find_all(draft: Draft) -> dict[tuple[str, int], Attention]:
    """In running order, by module and by turn in that module."""
    found, turns = {}, Counter[str]()
    for index, node in draft.named(_fused_names(draft) | _SOFTMAXES):
        reader = _AttentionReader(draft)
        attention = reader.read_math(index) if node.name in _SOFTMAXES else reader.read_fused(index)
        if attention and all(set(draft.consumers[op]) <= set(attention.ops) for op in sorted(attention.ops)[:-1]):
            path = draft.graph.call_of(node).path
            found[path, turns[path]] = attention
            turns[path] += 1
    return found


def _rewrite_all(draft: Draft, own: dict[tuple[str, int], Attention], others: dict[tuple[str, int], Attention]) -> None:
    in_order = list(others.values())
    for position, (place, attention) in enumerate(own.items()):
        counterpart = others.get(place) or in_order[min(position, len(in_order) - 1)]
        if template := attention.fused or counterpart.fused:
            last = draft.nodes[max(attention.ops)]
            attrs = dict(template.attrs) | _settings(attention, template)
            node = replace(last, name=template.name, attrs=tuple(attrs.items()), constant=None)
            draft.merge(attention.ops, wired(node, attention.arguments))


def _settings(attention: Attention, template: Node) -> dict[str, Scalar]:
    """What the math kernel does not show is taken from the template, as far as it agrees with what it does show."""
    scale = attention.scale
    settings: dict[str, Scalar] = {"scale": scale and float(f"{scale:.6g}")}
    if not attention.fused:
        attrs = dict(template.attrs)
        if not attention.masked:
            settings["is_causal"] = False
        if attention.dropped != bool(attrs.get("dropout_p")):
            settings["dropout_p"] = "above 0" if attention.dropped else 0.0
    return settings
