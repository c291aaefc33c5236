"""The value of a term that no variable holds, worked out again from the tensors that its ops have saved."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ...values.graph import Graph
from ...values.ops import CAST, op_name
from ..private import GradFn, saved_tensors

_MOST_DEPTH = 8  # ops between a term and the nearest saved tensors; it bounds the recursion too
_REDUCTIONS = ("none", "mean", "sum")  # as torch numbers them

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": torch.abs,
    "Log": torch.log,
    "Log1P": torch.log1p,
    "Neg": torch.neg,
    "Sin": torch.sin,
    "Cos": torch.cos,
    "LogSigmoid": F.logsigmoid,
    CAST: torch.Tensor.float,
}
_LOSSES: dict[str, Callable[..., Tensor]] = {
    "MseLoss": F.mse_loss,
    "SmoothL1Loss": F.smooth_l1_loss,
    "HuberLoss": F.huber_loss,
    "NllLoss": F.nll_loss,
    "NllLoss2D": F.nll_loss,
    "BinaryCrossEntropy": F.binary_cross_entropy,
    "BinaryCrossEntropyWithLogits": F.binary_cross_entropy_with_logits,
}


class Recomputer:
    def __init__(self, graph: Graph, ops: Mapping[int, GradFn], known: Mapping[int, Tensor]) -> None:
        """`known` has the values of leaves, and of nodes that a variable holds."""
        self._graph, self._ops, self._known = graph, ops, known

    def of(self, index: int) -> Tensor | None:
        try:
            with torch.no_grad():
                return self._value(index, _MOST_DEPTH)
        except (RuntimeError, TypeError, ValueError, IndexError, KeyError):  # an op in a form that is not foreseen here
            return None

    def _value(self, index: int | None, depth: int) -> Tensor | None:
        if index in self._known and index is not None:
            return self._known[index].detach()
        if index is None or index not in self._ops or not depth:
            return None
        node = self._graph.nodes[index]
        name, attrs, saved = op_name(node.name), dict[str, Any](node.attrs), saved_tensors(self._ops[index])
        if "result" in saved:
            return saved["result"]
        first = saved["self"] if "self" in saved else self._value(next(iter(node.inputs), None), depth - 1)
        if first is None:
            return None
        if name in ("Mul", "Div", "Add", "Sub"):
            other = saved["other"] if "other" in saved else self._value(next(iter(node.inputs[1:]), None), depth - 1)
            alpha = {"alpha": attrs["alpha"]} if "alpha" in attrs else {}
            return None if other is None else getattr(torch, name.lower())(first, other, **alpha)
        return _applied(name, first, attrs, saved)


def _applied(name: str, first: Tensor, attrs: dict[str, Any], saved: dict[str, Tensor]) -> Tensor | None:
    if name in _UNARY:
        return _UNARY[name](first)
    if name in ("Mean", "Sum"):
        reduced: Tensor = getattr(first, name.lower())(
            **{key: attrs[key] for key in ("dim", "keepdim") if key in attrs}
        )
        return reduced
    if name == "Pow" and "exponent" in attrs:
        return first.pow(attrs["exponent"])
    if name == "Softplus":
        return F.softplus(first, attrs["beta"], attrs["threshold"])
    if name in _LOSSES:
        options = {key: value for key, value in saved.items() if key in ("weight", "pos_weight")}
        options |= {key: attrs[key] for key in ("beta", "delta", "ignore_index") if key in attrs}
        if not name.startswith("NllLoss") and first.shape != saved["target"].shape:
            return None  # torch would warn of it again
        return _LOSSES[name](first, saved["target"], reduction=_REDUCTIONS[attrs["reduction"]], **options)
    return None
