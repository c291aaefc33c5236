"""`scaled_dot_product_attention` is one op in a fused kernel, and about twenty in torch's "math" kernel.

A CPU takes the math kernel whenever there is dropout. Where the other side has one op, the twenty become one too.
"""

from collections import Counter

from msgspec.structs import replace

from ...values.nodes import Node, Scalar
from .attention_reader import Attention, AttentionReader
from .draft import Draft, wired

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
        reader = AttentionReader(draft)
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
