"""What the optimizers hold, and which of them step."""

from collections.abc import Iterator, Sequence, Set

from msgspec.structs import replace
from torch import Tensor
from torch.optim import Optimizer

from ...values.measurements import ForeignParameters, Observed
from ..inventory import shape_of
from . import Observer


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def optimizer_names(optimizers: Sequence[Optimizer]) -> tuple[str, ...]:
    names = [type(optimizer).__name__ for optimizer in optimizers]
    return tuple(names if len(names) == 1 else (f"{name} ({index})" for index, name in enumerate(names)))


def optimizers_by_tensor(optimizers: Sequence[Optimizer]) -> dict[int, tuple[int, ...]]:
    """For the id of each tensor that optimizers hold, which do."""
    holders: dict[int, tuple[int, ...]] = {}
    for index, optimizer in enumerate(optimizers):
        for parameter in parameters_of(optimizer):
            holders[id(parameter)] = (*holders.get(id(parameter), ()), index)
    return holders


class OptimizerObserver(Observer):
    def __init__(self, optimizers: Sequence[Optimizer], known: Set[int]) -> None:
        """`known` has the ids of the tensors that the model or a loss has."""
        self._index_of = {id(optimizer): index for index, optimizer in enumerate(optimizers)}
        self._stepped: set[int] = set()
        self._foreign = tuple(
            ForeignParameters(index, shapes)
            for index, optimizer in enumerate(optimizers)
            if (shapes := tuple(shape_of(p) for p in parameters_of(optimizer) if id(p) not in known))
        )

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        if id(optimizer) in self._index_of:
            self._stepped.add(self._index_of[id(optimizer)])

    def report(self, observed: Observed) -> Observed:
        return replace(observed, stepped=tuple(sorted(self._stepped)), foreign=self._foreign)
