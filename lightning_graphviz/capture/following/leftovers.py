"""Notices an optimizer stepping on a gradient that was left from before a step, its own or another's."""

from collections.abc import Mapping, Set
from functools import partial

from msgspec.structs import replace
from torch import Tensor

from ...values.measurements import Leftover
from ..private import stamp_of
from .followed import OptimizerParameters
from .readings import Readings, l2_norms

# A gradient that looks untouched may have been zeroed through `.data`, so its norm is read. Where that keeps
# happening it would double our cost, so after the first few times only some steps are checked.
_ALWAYS_CHECKED, _CHECK_EVERY = 16, 16

Stamps = dict[str, tuple[int, int]]
_Key = tuple[str, str]  # a Leftover's optimizer, and the one whose step it outlived


def stamps_of(gradients: Mapping[str, Tensor]) -> Stamps:
    return {name: stamp_of(gradient) for name, gradient in gradients.items()}


class LeftoverObserver:
    """A GAN's leak goes through it so:

    1. The generator's pass writes to both networks' gradients.
    2. Its optimizer steps. Both have now `outlived` that step.
    3. The critic's pass finds the critic's untouched and not zero, so that is `carried`.
    4. The critic's optimizer steps on it. If no other steps on the same pass, it is a leak.
    """

    def __init__(self, readings: Readings) -> None:
        self.found: dict[_Key, Leftover] = {}
        self._readings = readings
        self._stamps: Stamps = {}  # of the gradients as the last step or pass left them
        self._last_pass: Set[str] = set()  # the parameters that the last pass wrote to
        self._steppers: set[str] = set()  # the optimizers that have stepped on the last pass
        self._outlived: dict[str, set[str]] = {}  # both by the optimizer whose step it was
        self._carried: dict[str, set[str]] = {}
        self._leaks: list[Leftover] = []  # of step 4
        self._first: dict[_Key, Leftover] = {}  # once may be a first step after some trial pass
        self._checks = 0
        self._appeared: int | None = None

    def begin_to_appear(self, step: int) -> None:
        """After passes that were not looked at closely. It takes a step to tell whether they are leftovers."""
        self._appeared, self._stamps, self._outlived = step, {}, {}

    def backward_begins(self, gradients: Mapping[str, Tensor], stamps: Stamps) -> None:
        if len(self._steppers) == 1:  # several optimizers that share a loss may well step at different rates
            for leak in self._leaks:
                self._note(leak)
        untouched = {name for name, stamp in stamps.items() if self._stamps.get(name) == stamp}
        new = {optimizer: left for optimizer, names in self._outlived.items() if (left := names & untouched)}
        self._carried = {optimizer: left for optimizer, names in self._carried.items() if (left := names & untouched)}
        self._leaks, self._steppers, self._outlived = [], set(), {}
        if new:
            self._checks += 1
            if self._checks <= _ALWAYS_CHECKED or self._checks % _CHECK_EVERY == 0:
                norms = l2_norms({name: gradients[name] for name in set().union(*new.values())})
                self._readings.ask(list(norms.values()), partial(self._carry, new, list(norms)))

    def _carry(self, new: dict[str, set[str]], names: list[str], norms: list[float]) -> None:
        nonzero = {name for name, norm in zip(names, norms) if norm}
        for optimizer, left in new.items():
            self._carried.setdefault(optimizer, set()).update(left & nonzero)

    def backward_ends(self, gradients: Mapping[str, Tensor], touched: Set[str]) -> None:
        self._last_pass = touched
        self._stamps = stamps_of(gradients) if self._carried else {}

    def optimizer_stepped(
        self, held: OptimizerParameters, held_by_any: Set[str], gradients: Mapping[str, Tensor], step: int
    ) -> None:
        name, own = held.optimizer, held.parameters & gradients.keys()
        for carried in self._carried.values():
            carried -= {parameter for parameter in carried & own if self._was_replaced(parameter, gradients[parameter])}
        repeated = self._carried.get(name, set()) & own
        if repeated:
            self._note(Leftover(name, tuple(sorted(repeated)), step))
        for other, carried in self._carried.items():
            if other != name and (leaked := (carried & own & self._last_pass) - repeated):
                self._leaks.append(Leftover(name, tuple(sorted(leaked)), step, after=other))
            carried -= own
        if not own.isdisjoint(self._last_pass):
            self._steppers.add(name)
        self._outlived[name] = {*own, *(self._last_pass & held_by_any if name in self._steppers else ())}
        self._stamps = stamps_of(gradients)

    def _was_replaced(self, name: str, gradient: Tensor) -> bool:
        """By hand, since the last pass. Clipping writes to what that pass gave, and does not replace it."""
        before, now = self._stamps.get(name, (0, 0)), stamp_of(gradient)
        return before[0] != now[0] if name in self._last_pass else before != now

    def _note(self, leftover: Leftover) -> None:
        key = leftover.optimizer, leftover.after
        if key in self._first:
            self.found[key] = self._first[key]
        else:
            self._checks = 0  # look for its second time at once
        is_sequel = self._appeared is not None and leftover.step == self._appeared + 1
        self._first.setdefault(key, replace(leftover, step=leftover.step - is_sequel))
