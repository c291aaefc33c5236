"""Tells where a batch begins, in a loop that does not say."""

from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from ..capture.events import Backward, Optimizer
from ..capture.interception.frames import stack_of
from ..capture.observers.optimizers import optimizers_by_tensor
from ..capture.walk import discover, is_leaf
from .optimizer_search import STEP_CODE


class _Pass(NamedTuple):
    site: tuple[tuple[int, int], ...]  # the code and instruction of each caller
    trains: frozenset[int] | None  # the optimizers whose parameters it reaches, if that was looked up

    def repeats(self, other: "_Pass") -> bool:
        return self.site == other.site and (None in (self.trains, other.trains) or self.trains == other.trains)


def _reached_optimizers(backward: Backward, optimizers: Sequence[Optimizer]) -> frozenset[int]:
    holders = optimizers_by_tensor(optimizers)
    edges = discover(tensor.grad_fn for tensor in backward.tensors)
    leaves = {fn for incoming in edges.values() for fn, _ in incoming if is_leaf(fn)}
    return frozenset(index for leaf in leaves for index in holders.get(id(leaf.variable), ()))


class BatchBoundaries:
    """A backward pass begins a batch if it repeats one of the current batch, or if every optimizer has stepped."""

    def __init__(self) -> None:
        self._passes: list[_Pass] = []
        self._stepped: set[int] = set()
        self._in_closure = False

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._stepped.add(id(optimizer))
        self._in_closure = False

    def begins_batch(
        self, backward: Backward, frame: FrameType, optimizers: Sequence[Optimizer], *, closely: bool
    ) -> bool:
        """`closely` also tells apart the losses of several optimizers that one line takes in turn."""
        callers = list(stack_of(frame))
        in_closure = any(caller.f_code is STEP_CODE for caller in callers)
        if in_closure and self._in_closure:
            return False  # the optimizer runs its closure again
        self._in_closure = in_closure
        site = tuple((id(caller.f_code), caller.f_lasti) for caller in callers[1:])
        this = _Pass(site, _reached_optimizers(backward, optimizers) if closely and len(optimizers) > 1 else None)
        all_stepped = bool(optimizers) and self._stepped.issuperset(map(id, optimizers))
        begins = not self._passes or all_stepped or any(map(this.repeats, self._passes))
        if begins:
            self._passes, self._stepped = [], set()
        self._passes.append(this)
        return begins
