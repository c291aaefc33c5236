"""The parameters that are followed, and the optimizers that hold them."""

from typing import NamedTuple

from torch import Tensor

from ..events import Training
from ..inventory import Inventory
from ..observers.optimizers import optimizer_names, parameters_of


class OptimizerParameters(NamedTuple):
    optimizer: str
    parameters: frozenset[str]


class FollowedModel:
    """As they were at one moment. Frozen parameters are among them, as they may be unfrozen."""

    def __init__(self, training: Training) -> None:
        named = {} if training.hidden_because else Inventory(training.model).named()
        self.parameters = {name: parameter for name, parameter in named.items() if parameter.is_leaf}
        self._in_order = list(self.parameters.values())
        self.name_of = {id(parameter): name for name, parameter in self.parameters.items()}
        optimizers = training.optimizers or ()
        self.by_optimizer = {  # by the optimizer's id
            id(optimizer): OptimizerParameters(
                name, frozenset(filter(None, map(self.name_of.get, map(id, parameters_of(optimizer)))))
            )
            for optimizer, name in zip(optimizers, optimizer_names(optimizers))
        }
        self.reruns = training.reruns_closure
        self.held = frozenset().union(*(held.parameters for held in self.by_optimizer.values()))

    def gradients(self) -> dict[str, Tensor]:
        return {
            name: gradient for name, parameter in self.parameters.items() if (gradient := parameter.grad) is not None
        }

    def has_gradient_among(self, start: int, every: int) -> bool:
        """Of one parameter in `every`."""
        return any(parameter.grad is not None for parameter in self._in_order[start % every :: every] or self._in_order)
