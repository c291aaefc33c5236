"""Tells where a batch begins, in a loop that does not say. docs/loops.md has the rules in words."""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import NamedTuple

from ..capture.events import Optimizer
from ..capture.optimizers import optimizers_by_tensor
from .backward_calls import CallSite

_MOST_PASSES = 64  # a batch that seems to have more has an end that we can't see


class Sighting(NamedTuple):
    """What is known of a pass. Between captures no graph is walked and no fetch is seen, and those are None."""

    site: CallSite
    reached: Set[int] | None  # the ids of its parameters
    follows_fetch: bool | None  # of a DataLoader
    is_in_closure: bool
    passes_gradient_on: bool


class BatchBoundaries:
    def __init__(self) -> None:
        self._passes: list[Sighting] = []  # of this batch
        self._passes_since_step: list[Sighting] = []
        self._stepped: set[int] = set()
        self._in_closure = self._loop_fetches = False
        self._shared_sites: set[CallSite] = set()  # that have taken several losses in turn

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._stepped.add(id(optimizer))
        self.step_skipped()

    def step_skipped(self) -> None:
        self._passes_since_step, self._in_closure = [], False

    def batch_ended(self) -> None:
        self._passes, self._passes_since_step, self._stepped = [], [], set()

    def begins_batch(self, this: Sighting, optimizers: Sequence[Optimizer], unclaimed: Set[int]) -> bool:
        """`unclaimed` has the ids of the parameters whose optimizer may yet show itself."""
        if this.is_in_closure and self._in_closure:
            return False  # the optimizer runs its closure again
        self._in_closure = this.is_in_closure
        begins = not 0 < len(self._passes) < _MOST_PASSES or self._is_boundary(this, optimizers, unclaimed)
        if begins:
            self.batch_ended()
            self._loop_fetches = self._loop_fetches if this.follows_fetch is None else this.follows_fetch
        elif any(other.site == this.site and other.reached != this.reached for other in self._passes):
            self._shared_sites.add(this.site)
        self._passes.append(this)
        self._passes_since_step.append(this)
        return begins

    def _is_boundary(self, this: Sighting, optimizers: Sequence[Optimizer], unclaimed: Set[int]) -> bool:
        if this.passes_gradient_on and any(not other.passes_gradient_on for other in self._passes_since_step):
            return False  # a further part of that loss, as in gradient caching
        if same_line := [other for other in self._passes_since_step if other.site == this.site]:
            # The next turn of an accumulation, or else the next of several losses.
            return bool(this.follows_fetch) or any(self._repeats(this, other, ()) for other in same_line)
        all_stepped = bool(self._stepped) and self._stepped.issuperset(map(id, optimizers))
        has_more = bool(unclaimed - {key for other in self._passes for key in other.reached or ()})
        if (len(optimizers) > 1 or has_more) and self._loop_fetches and this.follows_fetch is False:
            # An inner loop, unless the whole round starts again on data that was fetched long ago.
            return all_stepped and not has_more and self._repeats(this, self._passes[0], optimizers)
        if all_stepped and (this.follows_fetch or unclaimed.isdisjoint(this.reached or ())):
            return True
        return any(self._repeats(this, other, optimizers) for other in self._passes)

    def _repeats(self, this: Sighting, other: Sighting, optimizers: Sequence[Optimizer]) -> bool:
        """Is it from the same line, and does it reach the same optimizers; or, without any, the same parameters?"""
        if this.site != other.site:
            return False
        if this.reached is None or other.reached is None:  # so it goes by what that line did before
            return bool(this.follows_fetch) or this.site not in self._shared_sites
        if not optimizers:
            return this.reached == other.reached
        holders = optimizers_by_tensor(optimizers)
        return {holders.get(key) for key in this.reached} == {holders.get(key) for key in other.reached}
