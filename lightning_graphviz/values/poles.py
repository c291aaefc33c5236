"""The ops that can make a NaN or an infinity out of numbers of an ordinary size."""

from .nodes import Node
from .opaque import opaque
from .ops import op_name

# Elementwise ops with a pole, or an edge to their domain, both in their value and in their slope.
ELEMENTWISE = frozenset(
    {"Sqrt", "Rsqrt", "Reciprocal", "Div", "Pow", "Log", "Log2", "Log10", "Log1P", "Xlogy", "Logit", "Exp", "Exp2"}
    | {"Expm1", "Acos", "Asin", "Acosh", "Atanh", "Cosh", "Sinh", "Tan", "Erfinv", "Lgamma", "Digamma"}
)
_MATRIX = frozenset(
    {"LinalgInvEx", "LinalgSolveEx", "LinalgSolveTriangular", "LinalgCholeskyEx", "CholeskySolve", "LinalgSlogdet"}
)
# These fail on too few values, on all being masked or ignored, or on a negative probability.
_ONLY_VALUE = frozenset({"Std", "Var", "StdMean", "VarMean", "NllLoss", "NllLoss2D", "CtcLoss", "KlDiv", "Attention"})
_ONLY_SLOPE = frozenset(
    {"Atan2", "Hypot", "Std", "StdMean", "LinalgSvd", "LinalgEigh", "LinalgEig", "LinalgQr", "LinalgDet", "Logsumexp"}
    | {"Logcumsumexp", "Logaddexp", "CtcLoss", "Attention"}
)


def is_users_code(node: Node) -> bool:
    """Compiled code or a custom Function may do anything. Torch numbers the names of its own ops."""
    return opaque(node) is not None or (node.kind == "op" and node.name.endswith("Backward"))


def power_has_pole(exponent: float) -> bool:
    return exponent < 0 or exponent != int(exponent)


def _has_pole(node: Node, others: frozenset[str]) -> bool:
    name, exponent = op_name(node.name), dict(node.attrs).get("exponent")
    if name == "Pow" and isinstance(exponent, (int, float)):
        return power_has_pole(exponent)
    return is_users_code(node) or (node.kind == "op" and (name in ELEMENTWISE or name in _MATRIX or name in others))


def value_has_pole(node: Node) -> bool:
    return _has_pole(node, _ONLY_VALUE)


def slope_has_pole(node: Node) -> bool:
    """Not a division by a constant: a zero there would show in the value first."""
    by_constant = op_name(node.name) == "Div" and all(source is None for source in node.inputs[1:])
    return not by_constant and _has_pole(node, _ONLY_SLOPE)
