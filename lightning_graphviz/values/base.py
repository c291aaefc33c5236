"""What the record's values are made of. Their fields are its format (docs/reference/formats.md)."""

import math
import os
from collections.abc import Callable
from types import ModuleType
from typing import Annotated, Any, ClassVar, Literal, cast

from msgspec import Meta, Struct

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Shape = tuple[Count | None, ...]  # None: a ragged or symbolic size
Size = Annotated[float, Meta(ge=0)] | Literal["non-finite"]  # of a gradient; JSON has no NaN


class Value(Struct, frozen=True, omit_defaults=True):
    """A frozen value whose defaults stay out of the record."""


class Showable:
    """A value that users save or see in a notebook. It does not know how: the package's `__init__` says who does."""

    __slots__ = ()
    outputs: ClassVar[Callable[[], ModuleType]]

    def save(self, path: str | os.PathLike[str], **options: Any) -> None:
        """Write the kind of file that the suffix names: .json, .dot, .svg, .png or .pdf, and for a diff .html."""
        Showable.outputs().save(self, os.fspath(path), options)

    def _repr_svg_(self) -> str | None:
        return cast("str | None", Showable.outputs().cell_svg(self))

    def _repr_html_(self) -> str | None:
        return cast("str | None", Showable.outputs().cell_html(self))


def as_size(number: float) -> Size:
    return number if math.isfinite(number) else "non-finite"


def numel(shape: Shape | None) -> int:
    """The number of elements, or 0 where the shape is unknown."""
    return 0 if shape is None else math.prod(size or 0 for size in shape)
