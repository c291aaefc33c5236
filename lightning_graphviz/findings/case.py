"""`Case`: a capture as the rules see it, and the words that several of them share."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from ..values import paths
from ..values.base import Shape
from ..values.graph import Capture
from ..values.measurements import Observed
from ..values.text import number_text, plural
from .lookup import Loss, Op

_FEW_OPS = 4  # a longer list of suspects helps no one
OVERFLOW_ADVICE = "The numbers have grown too large: lower the learning rate, or clip the gradient."


class Unoptimized(NamedTuple):
    """The parameters that get a gradient, and are in no optimizer."""

    replacements: list[list[str]]  # for each of `Loop.foreign`, those that seem to have replaced them
    rest: set[str]


class Case:
    """What is looked up in it is worked out once for all rules, so that no finding goes through the whole model."""

    def __init__(self, capture: Capture) -> None:
        self.capture, self.model = capture, capture.model
        self.observed = capture.observed or Observed(final=True)
        self.losses = [Loss(graph) for graph in capture.graphs]
        self.kinds = dict(self.model.modules)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {parameter.name: position for position, parameter in enumerate(self.model.parameters)}

    @cached_property
    def trainable(self) -> set[str]:
        """Without the parameters that are frozen or ignored."""
        return {parameter.name for parameter in self.model.parameters if parameter.trainable}

    @cached_property
    def _index(self) -> paths.Index:
        return paths.Index(self.trainable)

    def holding(self, names: Iterable[str]) -> list[str]:
        """The largest modules whose trainable parameters are all among these; else the parameters."""
        chosen = sorted(filter(self._positions.__contains__, names), key=self._positions.__getitem__)
        return self._index.cover(chosen) if chosen else []

    def container_of(self, module: str) -> str | None:
        """The list or dict that has the module as a member, if any: members may be chosen by the data."""
        container, _, name = module.rpartition(".")
        kind = self.kinds.get(container, "")
        return container if container and (kind.endswith("Dict") or (name.isdigit() and kind != "Sequential")) else None

    @cached_property
    def frozen(self) -> set[str]:
        """Leaving a parameter out of the optimizers is one way to freeze it."""
        model = self.model
        return {p.name for p in model.parameters if not p.trainable or (model.optimizers and not p.optimizers)}

    @cached_property
    def trained(self) -> set[str]:
        """A loss reaches them, their gradient is not thrown away, and they are not frozen."""
        reached: set[str] = set()
        for loss in self.losses:
            reached |= {node.name for node in loss.nodes if node.kind == "parameter"}.difference(
                loss.measured.discarded
            )
        return reached - self.frozen

    @cached_property
    def unoptimized(self) -> Unoptimized:
        """A replaced layer mostly keeps its shapes, or at least their ranks."""
        by_shape: dict[Shape | None, list[str]] = {}
        shapes_by_rank: dict[int, set[Shape | None]] = {}
        for p in self.model.parameters if self.model.optimizers else ():
            if p.trainable and p.gradient is not None and not p.optimizers:
                by_shape.setdefault(p.shape, []).append(p.name)
                shapes_by_rank.setdefault(len(p.shape or ()), set()).add(p.shape)
        replacements = []
        for foreign in self.observed.loop.foreign:
            shapes = set(foreign.shapes)
            if any(len(by_shape.get(shape, ())) != count for shape, count in Counter(foreign.shapes).items()):
                shapes = {like for shape in shapes for like in shapes_by_rank.pop(len(shape or ()), ())}
            replacements.append([name for shape in shapes for name in by_shape.pop(shape, ())])
        return Unoptimized(replacements, {name for names in by_shape.values() for name in names})

    def lead_up(self) -> str:
        """A sentence on what came before a NaN, if anything did."""
        for growth in self.observed.episodes_of("grew"):
            factor, steps = growth.after / growth.before, plural((growth.until or 0) - growth.step, "step")
            return f" The gradient of {growth.names[0]} grew {times(factor)} in the last {steps}."
        return ""

    def silent_since(self, subjects: Iterable[str]) -> int | None:
        """The step from which all that is silent in these modules has been, if they were trained before."""
        inside, silences = set(subjects), self.observed.episodes_of("silent")
        return max((one.step for one in silences if inside & paths.with_ancestors(one.names)), default=None)


def modules_of(ops: Iterable[Op]) -> list[str]:
    return list(dict.fromkeys(op.path for op in ops if op.path))


def are_few(ops: Iterable[Op]) -> bool:
    """The turns of a loop count as one."""
    return len(set(map(str, ops))) <= _FEW_OPS


def one_of(ops: Iterable[Op]) -> str:
    """`Sqrt`, or `one of Sqrt or Log in head`."""
    *others, last = dict.fromkeys(map(str, ops))
    return f"one of {', '.join(others)} or {last}" if others else last


def the_loss(name: str) -> str:
    return "the loss" if name == "loss" else f"the loss {name}"


def times(factor: float) -> str:
    return f"{number_text(factor, 2)} times" if factor < 1e9 else f"{factor:.0e} times"
