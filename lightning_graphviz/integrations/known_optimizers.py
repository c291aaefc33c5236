"""The optimizers of a loop that has no trainer to list them: those that the user named, and those that step."""

import sys
from collections.abc import Callable, Iterable, Set
from weakref import WeakKeyDictionary, WeakSet

from torch import nn
from torch.optim import Optimizer

from ..capture.optimizers import parameters_of
from ..capture.private import STEP_CODE
from ..capture.user_code import stack_of

_WRAPPERS = frozenset({"LightningOptimizer", "_FabricOptimizer", "AcceleratedOptimizer"})


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """Lightning, Fabric and Accelerate each wrap the user's optimizer."""
    while any(kind.__name__ in _WRAPPERS for kind in type(optimizer).__mro__):
        optimizer = optimizer.optimizer  # type: ignore[attr-defined]
    return optimizer


def _is_inner_step() -> bool:
    """Is the step that just ended part of another, as under ZeRO or Lookahead?"""
    return sum(frame.f_code is STEP_CODE for frame in stack_of(sys._getframe())) > 1


class KnownOptimizers:
    """Those that the user named are in that order; else they are in the order of the model's parameters.

    They are held weakly: one that the user drops must take its state with it.
    """

    def __init__(self, named: Iterable[Optimizer] | None = None, schedulers: Iterable[object] | None = None) -> None:
        self._order = WeakKeyDictionary((unwrapped(optimizer), 0) for optimizer in named or ())  # ties keep their turn
        bare = [getattr(one, "scheduler", one) for one in schedulers or ()]  # Accelerate wraps them
        self._schedulers = None if schedulers is None else WeakKeyDictionary(dict.fromkeys(bare))
        self.were_named, self.has_had_any = named is not None, bool(self._order)
        self._others: WeakSet[Optimizer] = WeakSet()  # whose steps are not the model's
        self._unrelated: WeakSet[Optimizer] = WeakSet()  # that hold nothing of the model, and are no neighbours yet
        self._neighbours: WeakKeyDictionary[Optimizer, None] = WeakKeyDictionary()
        self._reached: set[int] = set()  # the ids of the leaves of the model's losses

    def alive(self) -> list[Optimizer]:
        return sorted(self._order, key=self._order.__getitem__)

    def neighbours(self) -> list[Optimizer]:
        """Those of other networks that the model's loss runs through, as a generator's does through its critic."""
        return list(self._neighbours)

    def schedulers(self) -> list[object] | None:
        """None if they are unknown: an optimizer does not know its scheduler."""
        return None if self._schedulers is None else list(self._schedulers)

    def note_loss(self, reached: Set[int]) -> None:
        """By the ids of the parameters that a loss of the model reaches."""
        self._reached = set(reached)
        for optimizer in list(self._unrelated):
            self._meet_stranger(optimizer)

    def _meet_stranger(self, optimizer: Optimizer) -> None:
        if self._reached.isdisjoint(map(id, parameters_of(optimizer))):
            self._unrelated.add(optimizer)
        else:
            self._unrelated.discard(optimizer)
            self._neighbours[optimizer] = None

    def identify(self, stepping: Optimizer, model: Callable[[], nn.Module], *, claim: bool = False) -> Optimizer | None:
        """The model's optimizer that a step belongs to, if any. One that a trainer `claim`s counts in any case."""
        if stepping in self._order:
            return stepping
        known = next((one for one in self._order if one.param_groups is stepping.param_groups), None)  # of a wrapper
        if known or (stepping in self._others and not claim):
            return known
        held = set(map(id, parameters_of(stepping)))
        position = next((at for at, parameter in enumerate(model().parameters()) if id(parameter) in held), None)
        if not claim and (position is None or _is_inner_step()):
            self._others.add(stepping)
            if position is None:
                self._meet_stranger(stepping)
            return None
        self._order[stepping] = 0 if self.were_named else sys.maxsize if position is None else position
        self._unrelated.discard(stepping)
        self._neighbours.pop(stepping, None)
        self.has_had_any = True
        return stepping
