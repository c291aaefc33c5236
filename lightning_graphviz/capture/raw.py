"""Notices a raw `loss.backward()`, of which Lightning tells no callback, without patching torch.

A hook on each parameter's accumulator fires in any backward pass that trains it. The loss is then an
argument of the `backward` call that the training thread is in.
"""

import threading
from collections.abc import Callable, Iterable

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from . import private
from .inventory import find_tensors, shape_of


class RawBackward:
    """`began` and `ended` run inside the user's backward pass, so they must not raise."""

    def __init__(
        self, parameters: Iterable[Tensor], began: Callable[[Tensor], None], ended: Callable[[], None]
    ) -> None:
        self.busy = False  # in a backward pass that is already known
        self._began, self._ended = began, ended
        self._thread = threading.get_ident()
        # An accumulator lives only while something holds it.
        usable = (p for p in parameters if p.requires_grad and p.is_leaf and shape_of(p) is not None)
        self._accumulators = [get_gradient_edge(parameter).node for parameter in usable]
        self._handles = [accumulator.register_prehook(self._fire) for accumulator in self._accumulators]

    def _fire(self, _gradients: object) -> None:
        if self.busy:
            return
        tensors, nested = private.running_backward(self._thread)
        losses = find_tensors(tensors)
        # Reentrant checkpointing runs a nested pass, whose end is not that of the user's.
        if losses and not nested and private.after_this_backward(self._end):
            self.busy = True
            for _, loss in losses:
                self._began(loss)

    def _end(self) -> None:
        self.busy = False
        self._ended()

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._accumulators = [], []
