"""The numbers that a box shows beside its op: `× 0.1`, `Pow 2`, `Softmax dim 1`."""

from ..values.nodes import Node, Scalar
from ..values.ops import op_name

_SIGNS = {"Mul": "×", "Div": "÷"}

# The attributes that say what an op computes, each with the word before its value. The tooltip has the rest.
_DIM = {"dim": "dim"}
_SHOWN_ATTRIBUTES = {
    "Pow": {"exponent": ""},
    "LeakyRelu": {"negative_slope": ""},
    "Clamp": {"min": "min", "max": "max"},
    "ClampMin": {"min": ""},
    "ClampMax": {"max": ""},
    "Softmax": _DIM,
    "LogSoftmax": _DIM,
    "Logsumexp": _DIM,
    "Sum": _DIM,
    "Mean": _DIM,
}


def factor_of(node: Node) -> Scalar | tuple[Scalar, ...]:
    """What an op multiplies or divides by, if that is a plain number. Some of torch's ops keep it as an attribute."""
    if node.constant is None and node.attrs and op_name(node.name) in _SIGNS:
        return dict(node.attrs).get("other")
    return node.constant


def factor_text(node: Node) -> str:
    factor, name = factor_of(node), op_name(node.name)
    if factor is None or name not in _SIGNS:
        return ""
    if name == "Div" and node.inputs[:1] == (None,):
        return f"{number_text(factor)} ÷"
    return f"{_SIGNS[name]} {number_text(factor)}"


def attribute_text(node: Node) -> str:
    attrs, shown = dict(node.attrs), _SHOWN_ATTRIBUTES.get(op_name(node.name), {})
    given = [name for name in shown if attrs.get(name) not in (None, ())]
    return " ".join(f"{shown[name]} {number_text(attrs[name])}".strip() for name in given)


def number_text(value: Scalar | tuple[Scalar, ...]) -> str:
    if isinstance(value, tuple):
        return ", ".join(map(number_text, value))
    if isinstance(value, float):
        is_count = value.is_integer() and abs(value) < 1e6  # 65536 is better known than 6.554e+04
        return str(int(value)) if is_count else f"{value:.4g}"
    return str(value)
