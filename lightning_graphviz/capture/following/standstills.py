"""Notices parameters that get a gradient, whose optimizer steps, and that never move.

Nearly all move at their first step, and are then never looked at again.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...values.measurements import Standstill, StandstillCause
from ..events import Optimizer
from ..norms import local_values, norm_of
from .followed import FollowedModel
from .readings import Readings, l2_norms

_ENOUGH_STEPS = 8  # an optimizer that updates only every few steps has done so by then
_STEPS_ALL_LOOKED_AT = 16  # and after these, only the powers of two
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
    fed: bool = False  # the last pass since the last step left it a finite gradient other than zero
    chances: int = 0  # the steps, up to the last look, with such a gradient and a rate that was no longer rising
    chances_at_rate_zero: int = 0
    unlooked_chances: int = 0
    cleared: bool = True  # no look has found its gradient still there after the step


class _Kind(NamedTuple):
    optimizer: str
    cause: StandstillCause
    dtype: str


class StandstillObserver:
    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self._still: dict[str, _Still] = {}
        self._met: set[str] = set()
        self._have_moved_some: set[str] = set()  # optimizers

    def meet(self, followed: FollowedModel, touched: Iterable[str], step: int) -> None:
        """After a backward pass, and before the step."""
        for name in followed.held.intersection(touched) - self._met:
            self._met.add(name)
            if checksum := _checksum(parameter := followed.parameters[name]):
                self._still[name] = _Still(checksum, step, parameter.dtype)

    def gradients_read(self, norms: Mapping[str, float]) -> None:
        for name, still in self._still.items():
            if name in norms:
                still.fed = 0 < norms[name] < float("inf")

    def optimizer_stepped(self, followed: FollowedModel, optimizer: Optimizer) -> None:
        held = followed.by_optimizer[id(optimizer)]
        if held.parameters.isdisjoint(self._still):
            return
        names = [name for name in self._still if name in held.parameters]
        for group in optimizer.param_groups:
            members = [name for p in group["params"] if (name := followed.name_of.get(id(p))) in self._still]
            self._ask_rate(group.get("lr"), partial(self._count_step, members))
        changes = {}
        for name in names:
            still = self._still[name]
            still.optimizer, still.age = held.optimizer, still.age + 1
            is_due = still.age <= _STEPS_ALL_LOOKED_AT or still.age.bit_count() == 1
            if is_due and (now := _checksum(followed.parameters[name])):
                changes[name] = now.differs(still.checksum)
        left = l2_norms({name: found for name in changes if (found := followed.parameters[name].grad) is not None})
        self._readings.ask([*changes.values(), *left.values()], partial(self._look, list(changes), list(left)))

    def _ask_rate(self, rate: object, then: Callable[[float | None], None]) -> None:
        """Also a plain rate waits for the read, so that its step is counted after its gradients have come in."""
        if isinstance(rate, Tensor):
            self._readings.ask([rate.detach().sum()], lambda numbers: then(numbers[0]))
        else:
            self._readings.ask([], lambda _: then(rate if isinstance(rate, (int, float)) else None))

    def _count_step(self, names: list[str], rate: float | None) -> None:
        for name in names:
            if still := self._still.get(name):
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

    def _cause(self, still: _Still, steps: int) -> StandstillCause | None:
        if still.chances < steps:
            return "zero rate" if still.rate == 0 and still.chances_at_rate_zero >= steps else None
        if still.cleared:
            return "cleared"
        if still.dtype in _NARROW:
            return "rounded"
        # In full precision one alone has a gradient of mere rounding noise, as a bias before a batch norm does.
        return None if still.optimizer in self._have_moved_some else "unknown"

    def found(self, *, final: bool) -> tuple[Standstill, ...]:
        groups: dict[_Kind, list[str]] = {}
        for name, still in self._still.items():
            if cause := self._cause(still, _FEWEST_STEPS if final else _ENOUGH_STEPS):
                dtype = str(still.dtype).removeprefix("torch.") if cause == "rounded" else ""
                groups.setdefault(_Kind(still.optimizer, cause, dtype), []).append(name)
        return tuple(self._standstill(kind, names) for kind, names in groups.items())

    def _standstill(self, kind: _Kind, names: list[str]) -> Standstill:
        step = min(self._still[name].step for name in names)
        return Standstill(kind.optimizer, tuple(sorted(names)), step, kind.cause, kind.dtype)
