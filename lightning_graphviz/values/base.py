"""What the record's values are made of. Their fields are its format (docs/reference/formats.md)."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Shape = tuple[Count | None, ...]  # None: a ragged or symbolic size
Size = Annotated[float, Meta(ge=0)] | Literal["non-finite"]  # of a gradient; JSON has no NaN


class Value(Struct, frozen=True, omit_defaults=True):
    """A frozen value whose defaults stay out of the record."""


def as_size(number: float) -> Size:
    return number if math.isfinite(number) else "non-finite"


def numel(shape: Shape | None) -> int:
    """The number of elements, or 0 where the shape is unknown."""
    return 0 if shape is None else math.prod(size or 0 for size in shape)
