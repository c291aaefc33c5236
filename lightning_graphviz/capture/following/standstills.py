"""Notices parameters that get a gradient, whose optimizer steps, and that never move.

Nearly all move at their first step, and are then never looked at again.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...values.measurements import Standstill
from ..events import Optimizer
from ..norms import local_values, norm_of
from .readings import Readings, l2_norms
from .subject import Subject

ENOUGH_STEPS = 8  # also how many are each looked at; after that, ever fewer
_FEWEST_STEPS = 2  # at the end of a short run
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size
_NARROW = (torch.bfloat16, torch.float16)


class _Checksum(NamedTuple):
    bits: Tensor
    norm: Tensor  # for where two changes cancel in the sum of the bits

    def differs(self, other: "_Checksum") -> Tensor:
        return ((self.bits != other.bits) | (self.norm != other.norm)).float()


def _checksum(parameter: Tensor) -> _Checksum | None:
    try:
        values = local_values(parameter)
        integers = _INTEGERS[values.element_size()]
        bits, norm = values.view(integers).sum(dtype=integers), norm_of(values, 2)
    except (RuntimeError, KeyError, TypeError):  # quantised, or of some other odd kind
        return None
    return _Checksum(bits, norm) if type(bits) is Tensor and norm is not None else None


@dataclass
class _Still:
    """A parameter that has not been seen to move."""

    checksum: _Checksum
    step: int  # at which it first had a gradient
    dtype: torch.dtype
    optimizer: str = ""
    age: int = 0  # its optimizer's steps since
    rate: float | None = None
    fed: bool = False  # it has had a finite gradient other than zero since the last step
    chances: int = 0  # the steps, up to the last look, with such a gradient and a rate that was no longer rising
    chances_at_rate_zero: int = 0
    unlooked_chances: int = 0
    cleared: bool = True  # no look has found its gradient still there after the step


class StandstillObserver:
    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self._still: dict[str, _Still] = {}
        self._met: set[str] = set()
        self._have_moved_some: set[str] = set()  # optimizers

    def backward_ends(self, subject: Subject, touched: Iterable[str], step: int) -> None:
        for name in subject.held.intersection(touched) - self._met if not self._met.issuperset(touched) else ():
            self._met.add(name)
            if checksum := _checksum(parameter := subject.parameters[name]):
                self._still[name] = _Still(checksum, step, parameter.dtype)

    def gradients_read(self, norms: Mapping[str, float]) -> None:
        for name, still in self._still.items():
            still.fed |= 0 < norms.get(name, 0) < float("inf")

    def optimizer_stepped(self, subject: Subject, optimizer: Optimizer, gradients: Mapping[str, Tensor]) -> None:
        holding = subject.holdings[id(optimizer)]
        if holding.parameters.isdisjoint(self._still):
            return
        rates = {
            subject.name_of.get(id(p)): group.get("lr") for group in optimizer.param_groups for p in group["params"]
        }
        names = [name for name in self._still if name in holding.parameters]
        self._readings.ask([], partial(self._count_step, {name: rates.get(name) for name in names}))
        changes = {}
        for name in names:
            still = self._still[name]
            still.optimizer, still.age = holding.optimizer, still.age + 1
            is_due = still.age <= 2 * ENOUGH_STEPS or still.age.bit_count() == 1
            if is_due and (now := _checksum(subject.parameters[name])):
                changes[name] = now.differs(still.checksum)
        left = l2_norms({name: gradients[name] for name in changes.keys() & gradients.keys()})
        self._readings.ask([*changes.values(), *left.values()], partial(self._look, list(changes), list(left)))

    def _count_step(self, rates: Mapping[str, object], _numbers: list[float]) -> None:
        for name, rate in rates.items():
            if still := self._still.get(name):
                rate = float(rate) if isinstance(rate, (int, float)) else None  # a tensor would have to be read
                rising = rate is not None and still.rate is not None and rate > still.rate
                if rising:  # a warm-up
                    still.chances = still.unlooked_chances = 0
                still.chances_at_rate_zero += still.fed and rate == 0
                still.unlooked_chances += still.fed and rate != 0 and not rising
                still.rate, still.fed = rate, False

    def _look(self, names: list[str], with_gradient: list[str], numbers: list[float]) -> None:
        left = dict(zip(with_gradient, numbers[len(names) :]))
        for name, changed in zip(names, numbers):
            if (still := self._still.get(name)) and changed:
                self._have_moved_some.add(self._still.pop(name).optimizer)
            elif still:
                still.chances, still.unlooked_chances = still.chances + still.unlooked_chances, 0
                still.cleared &= not left.get(name)

    def _cause(self, still: _Still, steps: int) -> Literal["cleared", "rounded", "zero rate", "unknown"] | None:
        if still.chances < steps:
            return "zero rate" if still.rate == 0 and still.chances_at_rate_zero >= steps else None
        if still.cleared:
            return "cleared"
        if still.dtype in _NARROW:
            return "rounded"
        # In full precision one alone has a gradient of mere rounding noise, as a bias before a batch norm does.
        return None if still.optimizer in self._have_moved_some else "unknown"

    def found(self, *, final: bool) -> tuple[Standstill, ...]:
        groups: dict[Standstill, list[str]] = {}
        for name, still in self._still.items():
            if cause := self._cause(still, _FEWEST_STEPS if final else ENOUGH_STEPS):
                dtype = str(still.dtype).removeprefix("torch.") if cause == "rounded" else ""
                groups.setdefault(Standstill(still.optimizer, (), 0, cause, dtype), []).append(name)
        return tuple(
            Standstill(
                kind.optimizer, tuple(sorted(names)), min(self._still[n].step for n in names), kind.cause, kind.dtype
            )
            for kind, names in groups.items()
        )
