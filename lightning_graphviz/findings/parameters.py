"""Which parameters a batch really trains, and why some that get a gradient are in no optimizer."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ..values.base import Shape
from ..values.graph import Capture, Parameter
from ..values.measurements import Observed


def trained_parameters(capture: Capture) -> set[str]:
    """A loss reaches them, their gradient is not thrown away, and an optimizer holds them, if any is known."""
    reached: set[str] = set()
    for graph in capture.graphs:
        leaves = {node.name for node in graph.nodes if node.kind == "parameter"}
        reached |= leaves.difference(graph.measured.discarded if graph.measured else ())
    return reached - frozen_parameters(capture)


def frozen_parameters(capture: Capture) -> set[str]:
    """Leaving a parameter out of the optimizers is one way to freeze it."""
    model = capture.model
    return {p.name for p in model.parameters if not p.trainable or (model.optimizers and not p.optimizers)}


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
    replacements: list[list[str]]  # for each of `Loop.foreign`, the parameters that seem to have replaced them
    rest: set[str]


def unoptimized(capture: Capture, observed: Observed) -> Unoptimized:
    pool = _Pool(capture.model.parameters if capture.model.optimizers else ())
    return Unoptimized([pool.take_replacements(list(foreign.shapes)) for foreign in observed.loop.foreign], pool.rest())
