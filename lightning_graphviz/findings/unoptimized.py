"""Sorts the parameters that get a gradient and are in no optimizer by the likely cause."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ..values.base import Shape
from ..values.graph import Capture, Parameter
from ..values.measurements import Observed


class _Pool:
    """Those not yet explained."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self._by_shape: dict[Shape | None, list[str]] = {}
        self._shapes_by_rank: dict[int, set[Shape | None]] = {}
        for p in parameters:
            if p.trainable and p.gradient is not None and not p.optimizers:
                self._by_shape.setdefault(p.shape, []).append(p.name)
                self._shapes_by_rank.setdefault(len(p.shape or ()), set()).add(p.shape)

    def take_replacements(self, old_shapes: list[Shape | None]) -> list[str]:
        """A replaced layer mostly keeps its shapes, or at least their ranks."""
        shapes = set(old_shapes)
        if any(len(self._by_shape.get(shape, ())) != count for shape, count in Counter(old_shapes).items()):
            shapes = {like for shape in shapes for like in self._shapes_by_rank.pop(len(shape or ()), ())}
        return [name for shape in shapes for name in self._by_shape.pop(shape, ())]

    def rest(self) -> set[str]:
        return {name for names in self._by_shape.values() for name in names}


class Unoptimized(NamedTuple):
    replacements: list[list[str]]  # for each of `Observed.foreign`, the parameters that seem to have replaced them
    rest: set[str]


def unoptimized(capture: Capture, observed: Observed) -> Unoptimized:
    pool = _Pool(capture.model.parameters if capture.model.optimizers else ())
    return Unoptimized([pool.take_replacements(list(foreign.shapes)) for foreign in observed.foreign], pool.rest())
