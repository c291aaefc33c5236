"""What the stages of a comparison of numbers share: the two records, and what counts as a difference."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...values import paths
from ...values.graph import Capture
from ...values.numbers import Numbers
from ..pair import Pair

Stage = Literal["weights", "batch", "forward", "backward", "gradient", "update", "state", "later"]


@dataclass(frozen=True)
class Parting:
    """The first thing in which two runs' numbers differ."""

    stage: Stage
    step: int
    subjects: tuple[str, ...]  # modules, parameters, entries of the batch or an op, as the second run names them
    headline: str
    details: str
    op: tuple[str, int] | None = field(default=None, compare=False)  # the second run's graph, and its node
    is_before: bool = False  # the cause lies just before the subject, in code that is of no module
    is_of_loss: bool = False  # the subject is a loss

    @property
    def message(self) -> str:
        return f"{self.headline} {self.details}"

    def __str__(self) -> str:
        return self.message


class Difference(NamedTuple):
    """What a stage has found."""

    stage: Stage
    subjects: tuple[str, ...]
    place: str  # goes on from "The runs part at step 0, "
    details: str
    op: tuple[str, int] | None = None
    step: int | None = None  # if it is not the first
    until: int | None = None  # if only a span of steps is known
    may_be_harmless: bool = False  # as the same values in another order, or a gradient that reaches no weight
    is_of_rate: bool = False
    is_of_loss: bool = False
    is_before: bool = False


class Tolerances(NamedTuple):
    """Past what rounding does. docs/reference/comparing.md says how they were measured."""

    forward: float
    backward: float  # one ReLU that flips changes a gradient by some percent
    jump: float  # over every earlier difference
    floor: float  # of a gradient, as a part of the largest in its module. That of a bias before batch norm is noise
    output_floor: float  # as a part of the usual size


SINGLE, HALF = Tolerances(1e-4, 5e-2, 10, 1e-2, 1e-3), Tolerances(5e-2, 0.1, 3, 0.5, 1e-2)
BY_CHANCE = 4  # under other seeds, the size of many values varies by less than this factor
_EXACT = 1e-3  # for what follows from the very same bits


@dataclass
class Comparison:
    old: Numbers
    new: Numbers
    captures: tuple[Capture, Capture]
    names: Mapping[str, str]  # from old paths to new ones
    pairs: list[Pair]
    other_seeds: bool = False
    by_chance: bool = False  # the runs have drawn other numbers by now, so only what is beyond chance counts
    other_samples: bool = False  # by design
    noise: float = 0.0  # the largest difference so far
    agreed: list[str] = field(default_factory=list)  # in words
    remarks: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.is_coarse = self.old.is_coarse or self.new.is_coarse
        self.tolerances = HALF if self.is_coarse else SINGLE
        self._taken = set(self.names.values())

    def renamed(self, path: str) -> str | None:
        """What the new run calls a module, a parameter or a buffer of the old."""
        if path in self.names:
            return self.names[path]
        if (parent := paths.parent(path)) and parent in self.names:
            path = paths.join(self.names[parent], paths.relative(path, parent))
        return None if path in self._taken else path

    @property
    def is_exact(self) -> bool:
        return not self.noise

    def gradient_tolerance(self, size: int, *, is_exact: bool) -> float:
        """In half precision only sizes are compared, and that of a few values varies more."""
        if self.is_coarse:
            return self.tolerances.backward if is_exact else self.tolerances.backward + 1.5 / max(size, 1) ** 0.5
        return _EXACT if is_exact else self.tolerances.backward

    def stands_out(self, distance: float, tolerance: float) -> bool:
        return distance > max(tolerance, self.tolerances.jump * self.noise)

    def note(self, distance: float) -> None:
        """A difference that did not stand out."""
        self.noise = max(self.noise, distance)

    def agree(self, what: str) -> None:
        if what not in self.agreed and not self.by_chance:
            self.agreed.append(what)
