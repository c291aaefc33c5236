"""Follows the addends of a sum such as `policy + 0.04 * kl`, one number for each token, down to the loss.

Each mask, weight and mean that the sum goes through is applied to its addends too. That gives each one's part of the
result. Only the latest sums are followed, and only small ones, so that the peak of memory stays as it is.
"""

from typing import Any

import torch
from torch import Tensor

from .tape_ops import Amounts, Op

_MOST_ELEMENTS = 2**16
_MOST_SUMS, _MOST_ADDENDS = 2, 12
_SUMS = frozenset({"add", "sub", "add_", "sub_"})
_LINEAR = frozenset(
    {"mul", "div", "neg", "sum", "mean", "index", "masked_select", "masked_fill", "where", "slice", "select"}
    | {"view", "_unsafe_view", "squeeze", "unsqueeze", "clone", "_to_copy", "t", "transpose"}
)


class Addends:
    def __init__(self) -> None:
        self._open: dict[int, Amounts] = {}  # by the op whose result they make up

    def clear(self) -> None:
        self._open.clear()

    def follow(self, op: Op, function: Any, args: Any, kwargs: Any, result: object) -> Amounts | None:
        """For each op that has a gradient. It gives the amounts once they are single numbers."""
        if not self._open and op.name not in _SUMS:
            return None
        before = [self._open.get(getattr(source, "index", -1), {}) for source in op.takes]
        if type(result) is not Tensor or result.is_nested or result.ndim > 2 or result.numel() > _MOST_ELEMENTS:
            return None
        if op.name in _SUMS:
            amounts = _of_sum(op, before, args, kwargs.get("alpha", 1), result) if result.numel() > 1 else {}
        elif op.name in _LINEAR and op.live.bit_count() == 1:
            amounts = before[op.live.bit_length() - 1]
            amounts = {key: function(*_for_addend(op, args, addend), **kwargs) for key, addend in amounts.items()}
        else:
            return None
        if result.numel() == 1:
            return amounts or None
        for source in op.takes:  # a mere reduction, as for a log, leaves them to the next op
            self._open.pop(getattr(source, "index", -1), None)
        if 0 < len(amounts) <= _MOST_ADDENDS:
            self._open[op.index] = amounts
        if len(self._open) > _MOST_SUMS:
            del self._open[next(iter(self._open))]
        return None


def _for_addend(op: Op, args: Any, addend: Tensor) -> list[object]:
    """The op's arguments, with an addend in the place of the sum. What a mask fills in belongs to no addend."""
    arguments = [addend if isinstance(value, Tensor) and value.requires_grad else value for value in args]
    if op.name == "masked_fill":
        arguments[2] = addend.new_zeros(()) if isinstance(args[2], Tensor) else 0
    elif op.name == "where":
        arguments[1:] = [value if value is addend else torch.zeros_like(value) for value in arguments[1:]]
    return arguments


def _of_sum(op: Op, before: list[Amounts], args: Any, alpha: float, result: Tensor) -> Amounts:
    factor = -alpha if op.name.startswith("sub") else alpha
    amounts = dict(before[0])
    if len(before) == 2:
        amounts.update((key, factor * addend) for key, addend in before[1].items())
    if op.live == 0b11 and args[0].shape == args[1].shape:
        amounts[op.index, 1] = second = args[1].detach() if factor == 1 else factor * args[1].detach()
        amounts[op.index, 0] = result.detach() - second if op.name.endswith("_") else args[0].detach()
    return {key: addend for key, addend in amounts.items() if addend.shape == result.shape}
