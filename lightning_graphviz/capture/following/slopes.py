"""Foresees a NaN gradient: before the backward pass, asks the ops near the loss that have a pole for their slope."""

from collections.abc import Sequence, Set

import torch
from torch import Tensor

from ...values.ops import op_name
from ...values.poles import ELEMENTWISE
from .. import private
from ..private import GradFn
from .readings import total_of

_MOST_OPS = 12  # each costs some 30 microseconds
_MOST_ELEMENTS = 2**20  # past this, working a slope out twice would show in the step's time
_CHECKED = ELEMENTWISE | {"Atan2", "Hypot"}


def _has_pole(fn: GradFn, name: str) -> bool:
    if name == "Pow" and (exponent := private.plain_exponent(fn)) is not None:
        return exponent < 0 or exponent != int(exponent)
    return not private.is_custom(fn)


def _slope(fn: GradFn) -> Tensor | None:
    """Calling an op frees nothing and runs no hook."""
    metadata = private.output_metadata(fn)
    if len(metadata) != 1 or not private.saves_without_hooks(fn):
        return None
    output = metadata[0]
    ones = torch.ones((), dtype=output.dtype, device=output.device).expand(output.shape)
    if ones.numel() > _MOST_ELEMENTS:
        return None
    slopes = fn(ones)
    totals = [total_of(slope) for slope in (slopes if isinstance(slopes, tuple) else [slopes]) if slope is not None]
    return sum(totals[1:], totals[0]) if totals else None


def slopes_near_loss(near: Sequence[GradFn], names: Sequence[str], muted: Set[str]) -> dict[int, Tensor]:
    """By position among `near`, a number that is finite if the op's slope is."""
    slopes: dict[int, Tensor] = {}
    risky = {name for name in set(names) - muted if op_name(name) in _CHECKED}
    with torch.no_grad():
        for position, name in enumerate(names) if risky else ():
            if name not in risky or len(slopes) == _MOST_OPS:
                continue
            try:
                slope = _slope(near[position]) if _has_pole(near[position], op_name(name)) else None
            except (RuntimeError, AttributeError, TypeError):  # the backward pass will meet the same, and say so
                continue
            if type(slope) is Tensor:
                slopes[position] = slope
    return slopes
