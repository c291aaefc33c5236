"""Notices a raw `loss.backward()`, of which Lightning tells no callback, without patching torch.

A hook on each parameter fires in any backward pass that trains it. The loss is then an
argument of the `backward` call that the training thread is in.
"""

import threading
from collections.abc import Callable, Iterable

from torch import Tensor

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
        usable = (p for p in parameters if p.requires_grad and p.is_leaf and shape_of(p) is not None)
        # Not a hook on its accumulator: one made before the step would refuse a parameter that the step resizes.
        self._handles = [parameter.register_post_accumulate_grad_hook(self._fire) for parameter in usable]

    def _fire(self, _parameter: Tensor) -> None:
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
        while self._handles:
            self._handles.pop().remove()
