"""Which parameters change though no optimizer holds them, as under master weights or an update by hand."""

from collections.abc import Mapping

from msgspec.structs import replace
from torch import Tensor

from ...values.measurements import Observed
from ..norms import gradient_of, sample
from . import Observer


class MovementObserver(Observer):
    def __init__(self, unheld: Mapping[str, Tensor]) -> None:
        self._still = dict(unheld)
        self._first_values: dict[str, str] = {}  # from when each first had a gradient; as text, so that NaN is equal
        self._moved: list[str] = []

    def backward_ends(self) -> None:
        for name, parameter in self._still.items():
            if name not in self._first_values and gradient_of(parameter) is not None:
                self._first_values[name] = repr(sample(parameter))

    def batch_ends(self) -> None:
        for name, first in self._first_values.items():
            if name in self._still and repr(sample(self._still[name])) != first:
                self._moved.append(name)
                del self._still[name]

    def report(self, observed: Observed) -> Observed:
        return replace(observed, moved=tuple(self._moved))
