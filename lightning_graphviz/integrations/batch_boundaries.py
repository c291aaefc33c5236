"""Tells where a batch begins, in a loop that does not say."""

from collections.abc import Sequence, Set
from types import FrameType
from typing import NamedTuple

from torch import nn

from ..capture.edges import discover, is_leaf
from ..capture.events import Backward, Optimizer
from ..capture.interception.frames import stack_of
from ..capture.observers.optimizers import optimizers_by_tensor
from ..capture.private import STEP_CODE

_MOST_PASSES = 64  # a batch that seems to have more has an end that we can't see

_Site = tuple[tuple[int, int], ...]  # the code and instruction of each caller


class _Pass(NamedTuple):
    """What it reaches is None if its graph was not walked."""

    site: _Site
    parameters: Set[int] | None
    optimizers: Set[int] | None


def reached_parameters(backward: Backward) -> frozenset[int]:
    """Their ids. It walks the whole graph."""
    edges = discover(tensor.grad_fn for tensor in backward.tensors)
    leaves = (fn.variable for incoming in edges.values() for fn, _ in incoming if is_leaf(fn))
    return frozenset(id(leaf) for leaf in leaves if isinstance(leaf, nn.Parameter))


def _holders(parameters: Set[int], optimizers: Sequence[Optimizer]) -> set[int]:
    holders = optimizers_by_tensor(optimizers)
    return {index for parameter in parameters for index in holders.get(parameter, ())}


class BatchBoundaries:
    """docs/loops.md has the rules in words."""

    def __init__(self) -> None:
        self._passes: list[_Pass] = []  # of this batch
        self._passes_since_step: list[_Pass] = []
        self._stepped: set[int] = set()
        self._in_closure = False
        self._fetched = False  # since the last pass
        self._began_with_fetch = False
        self._shared_sites: set[_Site] = set()  # that have taken several losses in turn

    def data_fetched(self) -> None:
        self._fetched = True

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._stepped.add(id(optimizer))
        self._passes_since_step, self._in_closure = [], False

    def begins_batch(self, frame: FrameType, reached: Set[int] | None, optimizers: Sequence[Optimizer]) -> bool:
        """For a call of `backward`, with its `reached_parameters` if they are known."""
        callers = list(stack_of(frame))
        in_closure = any(caller.f_code is STEP_CODE for caller in callers)
        if in_closure and self._in_closure:
            return False  # the optimizer runs its closure again
        self._in_closure = in_closure
        site = tuple((id(caller.f_code), caller.f_lasti) for caller in callers[1:])
        this = _Pass(site, reached, None if reached is None else _holders(reached, optimizers))
        if begins := not 0 < len(self._passes) < _MOST_PASSES or self._is_boundary(this, optimizers):
            self._passes, self._passes_since_step, self._stepped = [], [], set()
            self._began_with_fetch = self._fetched
        elif any(other.site == site and other.parameters != reached for other in self._passes):
            self._shared_sites.add(site)
        self._passes.append(this)
        self._passes_since_step.append(this)
        self._fetched = False
        return begins

    def _is_boundary(self, this: _Pass, optimizers: Sequence[Optimizer]) -> bool:
        if same_line := [other for other in self._passes_since_step if other.site == this.site]:
            # The next turn of an accumulation, or else the next of several losses.
            is_turn = any(self._reach_the_same(this.site, this.parameters, other.parameters) for other in same_line)
            return is_turn or self._fetched or not optimizers
        all_stepped = bool(self._stepped) and self._stepped.issuperset(map(id, optimizers))
        if len(optimizers) > 1 and self._began_with_fetch and not self._fetched:
            # An inner loop, unless the whole round starts again on data that was fetched long ago.
            return all_stepped and self._repeats(this, self._passes[0])
        return all_stepped or any(self._repeats(this, other) for other in self._passes)

    def _repeats(self, this: _Pass, other: _Pass) -> bool:
        return this.site == other.site and self._reach_the_same(this.site, this.optimizers, other.optimizers)

    def _reach_the_same(self, site: _Site, one: Set[int] | None, other: Set[int] | None) -> bool:
        """Between captures no graph is walked, so it goes by what that line did before."""
        if one is None or other is None:
            return self._fetched or site not in self._shared_sites
        return one == other
