"""It is a file of its own, as the package imports it at once, and must start quickly."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar, cast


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
