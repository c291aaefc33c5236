"""Tells autograd's name and attributes for a forward op, from the steps of its backward."""

import math
import re
from collections.abc import Sequence, Set
from typing import Any

from ...values.nodes import Attrs
from .backward_graph import BackwardStep, Doubt, TensorSpec

_OWN_BACKWARD = re.compile(r"_?(\w+?)(?:_dense)?_backward(?:_data)?")
_SPELLINGS = {
    "iadd": "add",
    "isub": "sub",
    "subtract": "sub",
    "imul": "mul",
    "multiply": "mul",
    "truediv": "div",
    "itruediv": "div",
    "true_divide": "div",
    "divide": "div",
    "square": "pow",
    "clip": "clamp",
    "getitem": "index",
    "BCEWithLogitsLoss": "binary_cross_entropy_with_logits",
}
_ARITHMETIC = frozenset({"add", "sub", "rsub", "mul", "div"})
# What autograd adds to any backward, to give a gradient its input's shape and dtype.
_FITTING = frozenset({"view", "_unsafe_view", "reshape", "clone", "sum", "_to_copy", "alias", "detach"})
_BY_STEPS = {
    frozenset(steps.split()): name
    for steps, name in {
        "t": "t",
        "transpose": "transpose",
        "permute": "permute",
        "unsqueeze": "squeeze",
        "squeeze": "unsqueeze",
        "expand": "sum",
        "unsqueeze expand": "sum",
        "expand div": "mean",
        "unsqueeze expand div": "mean",
        "cat": "split",
        "stack": "unbind",
        "slice": "cat",
        "select": "stack",
    }.items()
}
# Functions of several ops. Elsewhere a backward that only multiplies may be that of any elementwise op.
_COMPOSITE = re.compile("dropout|kl_?div|cross_?entropy|attention|transformer|norm|l1_?loss|einsum|cell", re.IGNORECASE)
# Where the backward only multiplies, by how it computes the factor.
_BY_SLOPE = {frozenset(): "mul", frozenset({"sgn"}): "abs", frozenset({"pow", "mul"}): "pow"}
_KEPT_ARGUMENTS = ("dim", "start", "end", "step", "index", "reduction", "normalized_shape", "stride", "padding")
_ALONG_A_DIM = frozenset({"Softmax", "LogSoftmax", "Cat", "Stack", "Split", "Unbind", "Select", "Slice", "Gather"})


def camel_case(name: str) -> str:
    words = re.sub(r"(?<=\d)d", "D", name).split("_")
    return "".join(word[:1].upper() + word[1:] for word in words)


def _of_composite(core: Set[str], helpers: Set[str]) -> str:
    if core == {"mul"}:
        return _BY_SLOPE.get(frozenset(helpers - _FITTING), "")
    if core == {"neg"}:
        return "sub"
    return "div" if "div" in core and core <= {"div", "neg", "mul"} else ""


def _snake_name(steps: Sequence[BackwardStep], function: str, helpers: Set[str]) -> str:
    atens = {step.aten for step in steps}
    core = frozenset(atens - _FITTING - {""})
    function = _SPELLINGS.get(function, function.strip("_"))
    if function == "CustomFunction":
        return function
    if len(core) == 1 and (own := _OWN_BACKWARD.fullmatch(min(core))):
        return "relu" if own[1] == "threshold" and function.lower() != "threshold" else own[1]
    if "mm" in core and core <= {"mm", "t", "mul"}:
        return "addmm" if "sum" in atens or function == "addmm" else "mm"
    if "bmm" in core and core <= {"bmm", "transpose"} and function != "baddbmm":
        return "bmm"
    if function in _ARITHMETIC:
        return function
    if not core:
        return "expand" if "sum" in atens else "to_copy" if "_to_copy" in atens else "view"
    if "copy" in core and not function:
        return "copy_slices"
    composite = _of_composite(core, helpers) if not function or _COMPOSITE.search(function) else ""
    return _BY_STEPS.get(core) or composite or function


def name_of(steps: Sequence[BackwardStep], function: str, helpers: Set[str]) -> str:
    """Such as `Softmax`. `function` is what the user's code called, which may have made several ops.

    It is empty for an op that writes into a view.
    """
    name = camel_case(_snake_name(steps, function, helpers))
    if not name.isidentifier():
        raise Doubt("an op has no name")
    return name


def _first(steps: Sequence[BackwardStep], argument: str) -> Any:
    return next((step.arguments[argument] for step in steps if argument in step.arguments), None)


def _transposed(steps: Sequence[BackwardStep]) -> dict[str, Any]:
    if (order := _first(steps, "dims")) is None:
        return {"dim0": _first(steps, "dim0"), "dim1": _first(steps, "dim1")}
    moved = [dim for dim, source in enumerate(order) if dim != source % len(order)] or [0, 0]
    return {"dim0": moved[0], "dim1": moved[-1]}


def _attributes(name: str, steps: Sequence[BackwardStep], result: TensorSpec) -> dict[str, Any]:
    if name == "Transpose":
        return _transposed(steps)
    if name == "Permute":  # the backward has the inverse
        order = _first(steps, "dims") or ()
        return {"dims": tuple(sorted(range(len(order)), key=lambda dim: order[dim] % len(order)))}
    if name in ("Mean", "Sum"):
        return {"dim": tuple(step.arguments.get("dim") for step in steps if step.target == "unsqueeze") or None}
    whole = next((step for step in steps if step.target == step.aten and "_backward" in step.aten), None)
    if whole:
        return {key: whole.arguments.get(key) for key in _KEPT_ARGUMENTS}
    if name in _ALONG_A_DIM:
        dim = _first(steps, "dim")
        return {"dim": dim[0] if isinstance(dim, tuple) and len(dim) == 1 else dim}
    return {"reduction": 0} if name.startswith("NllLoss") and result.shape else {}


def _is_plain(value: object) -> bool:
    return all(isinstance(one, int) for one in (value if type(value) is tuple else (value,)))


def attrs_of(name: str, steps: Sequence[BackwardStep], result: TensorSpec) -> Attrs:
    """Those that the backward shows, also where the compiler has taken it apart."""
    return tuple(sorted((key, value) for key, value in _attributes(name, steps, result).items() if _is_plain(value)))


def constant_of(name: str, steps: Sequence[BackwardStep]) -> float | None:
    """The number by which a product or a quotient scales."""
    scaling = [step for step in steps if step.aten not in _FITTING]
    if name not in ("Mul", "Div") or [step.target for step in scaling] != [name.lower()]:
        return None
    number = scaling[0].arguments.get("other")
    return float(number) if isinstance(number, (int, float)) and math.isfinite(number) else None
