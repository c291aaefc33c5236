"""Foresees a NaN gradient: before the backward pass, asks the ops near the loss that have a pole for their slope."""

from collections.abc import Sequence, Set
from functools import lru_cache

import torch
from torch import Tensor

from ..values.near_loss import Signature
from ..values.ops import op_name
from ..values.poles import ELEMENTWISE, power_has_pole
from . import private
from .interruptions import optional
from .norms import total_of
from .private import GradFn

_MOST_OPS = 12  # each costs some 30 microseconds
_MOST_ELEMENTS = 2**20  # past this, working a slope out twice would show in the step's time
_CHECKED = ELEMENTWISE | {"Atan2", "Hypot"}


def _has_pole(fn: GradFn, name: str) -> bool:
    if name == "Pow" and (exponent := private.plain_exponent(fn)) is not None:
        return power_has_pole(exponent)
    if name == "Div" and all(source is None for source, _ in fn.next_functions[1:]):
        return False  # a constant zero would show in the loss
    return not private.is_custom(fn)


@torch.no_grad()
def _slope(fn: GradFn) -> Tensor | None:
    """Calling an op frees nothing and runs no hook."""
    metadata = private.output_metadata(fn)
    if len(metadata) != 1 or not private.may_be_called(fn):
        return None
    output = metadata[0]
    ones = torch.ones((), dtype=output.dtype, device=output.device).expand(output.shape)
    if ones.numel() > _MOST_ELEMENTS:
        return None
    slopes = fn(ones)
    totals = [total_of(slope) for slope in (slopes if isinstance(slopes, tuple) else [slopes]) if slope is not None]
    return sum(totals[1:], totals[0]) if totals else None


@lru_cache(maxsize=64)
def _checked_positions(signature: Signature) -> list[int]:
    return [position for position, name in enumerate(signature) if op_name(name) in _CHECKED]


def slopes_near_loss(near: Sequence[GradFn], signature: Signature, muted: Set[int]) -> dict[int, Tensor]:
    """By position among `near`, a number that is finite if the op's slope is."""
    slopes: dict[int, Tensor] = {}
    for position in _checked_positions(signature):
        fn = near[position]
        # An op that can't be called will fail in the backward pass too, and say why.
        with optional("a slope"):
            is_asked = position not in muted and len(slopes) < _MOST_OPS and _has_pole(fn, op_name(signature[position]))
            if is_asked and type(slope := _slope(fn)) is Tensor:
                slopes[position] = slope
    return slopes
