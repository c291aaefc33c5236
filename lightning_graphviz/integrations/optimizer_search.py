"""Finds a model's optimizers, where the user names none or not all."""

import gc
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import TypeVar

from torch import nn
from torch.optim import Optimizer

from ..capture.interception.frames import stack_of
from ..capture.observers.optimizers import parameters_of

Kind = TypeVar("Kind")

_WRAPPERS = frozenset({"LightningOptimizer", "_FabricOptimizer", "AcceleratedOptimizer"})
STEP_CODE = Optimizer.profile_hook_step(print).__code__  # torch wraps every optimizer's `step` in this


def live_instances(base: type[Kind]) -> list[Kind]:
    """Not by `gc.get_objects`, whose list would hold other threads' half-built tuples."""
    kinds: list[type] = [base]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [found for found in gc.get_referrers(*kinds) if issubclass(type(found), base)]


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """Lightning, Fabric and Accelerate each wrap the user's optimizer."""
    while any(kind.__name__ in _WRAPPERS for kind in type(optimizer).__mro__):
        optimizer = optimizer.optimizer  # type: ignore[attr-defined]
    return optimizer


def _is_inner_step() -> bool:
    """Is the step that just ended part of another, as under ZeRO or Lookahead?"""
    return sum(frame.f_code is STEP_CODE for frame in stack_of(sys._getframe())) > 1


def _positions(optimizer: Optimizer, model: nn.Module) -> set[int]:
    """Of the model's parameters that it holds."""
    held = set(map(id, parameters_of(optimizer)))
    return {position for position, parameter in enumerate(model.parameters()) if id(parameter) in held}


class Optimizers:
    """Those that the user named, in that order; else those found, in the order of the model's parameters.

    They are held weakly: one that the user drops must take its state with it.
    """

    def __init__(self, named: Iterable[Optimizer] | None = None) -> None:
        self._known = [weakref.ref(unwrapped(optimizer)) for optimizer in named or ()]
        self._were_named = self._searched = named is not None
        self._others: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def alive(self) -> list[Optimizer]:
        return [optimizer for reference in self._known if (optimizer := reference()) is not None]

    def search(self, get_model: Callable[[], nn.Module]) -> None:
        """Once. Where two hold the same parameter one may be a leftover, so both wait until they step."""
        if self._searched:
            return
        self._searched, model = True, get_model()
        candidates = {unwrapped(found) for found in live_instances(Optimizer) if hasattr(found, "param_groups")}
        held = {optimizer: _positions(optimizer, model) for optimizer in candidates}
        for optimizer, own in held.items():
            if own and all(own.isdisjoint(other) for rival, other in held.items() if rival is not optimizer):
                self._add(optimizer, model)

    def identify(self, stepping: Optimizer, get_model: Callable[[], nn.Module]) -> Optimizer | None:
        """The model's optimizer that a step belongs to, if any. A wrapper shares its groups with what it wraps."""
        known = next((one for one in self.alive() if one.param_groups is stepping.param_groups), None)
        if known or stepping in self._others:
            return known
        model = get_model()
        if _is_inner_step() or not _positions(stepping, model):
            self._others.add(stepping)
            return None
        self._add(stepping, model)
        return stepping

    def _add(self, optimizer: Optimizer, model: nn.Module) -> None:
        optimizers = [*self.alive(), optimizer]
        if not self._were_named:
            optimizers.sort(key=lambda one: min(_positions(one, model), default=0))
        self._known = list(map(weakref.ref, optimizers))
