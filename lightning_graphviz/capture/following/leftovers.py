"""Notices an optimizer stepping on a gradient that was left from before a step, its own or another's."""

from collections import Counter
from collections.abc import Mapping, Set
from functools import partial

from torch import Tensor

from ...values.measurements import Leftover
from ..private import stamp_of
from .readings import Readings, l2_norms
from .subject import Holding

_TIMES = 2  # once may be a first step after some trial pass
# A gradient that looks untouched may have been zeroed through `.data`, so its norm is read. Where that keeps
# happening it would double our cost, so after the first few times only some steps are checked.
_ALWAYS_CHECKED, _CHECK_EVERY = 16, 64

Stamps = dict[str, tuple[int, int]]


def stamps_of(gradients: Mapping[str, Tensor]) -> Stamps:
    return {name: stamp_of(gradient) for name, gradient in gradients.items()}


class LeftoverObserver:
    def __init__(self, readings: Readings) -> None:
        self.found: dict[tuple[str, str], Leftover] = {}  # by the optimizer and the step that the gradient outlived
        self._readings = readings
        self._stamps: Stamps = {}  # as of the last step, or of the last pass if anything is carried
        self._last_pass: Set[str] = set()  # what it gave a gradient to
        self._steppers: set[str] = set()  # the optimizers that have stepped on that
        self._outlived: dict[str, set[str]] = {}  # by optimizer, the gradients that were there at its latest step
        self._carried: dict[str, set[str]] = {}  # those of them that a later pass found still there
        self._leaks: list[Leftover] = []  # unless another optimizer steps on the same pass
        self._first: dict[tuple[str, str], Leftover] = {}
        self._times: Counter[tuple[str, str]] = Counter()
        self._checks = 0

    def backward_begins(self, gradients: Mapping[str, Tensor], stamps: Stamps) -> None:
        # Several optimizers that share a loss may well step at different rates.
        for leak in self._leaks if len(self._steppers) == 1 else ():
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
        self, holding: Holding, held_by_any: Set[str], gradients: Mapping[str, Tensor], step: int
    ) -> None:
        name, own = holding.optimizer, holding.parameters & gradients.keys()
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

    def _note(self, leftover: Leftover) -> None:
        key = leftover.optimizer, leftover.after
        self._times[key] += 1
        if self._times[key] == _TIMES:
            self.found[key] = self._first[key]
        self._first.setdefault(key, leftover)
