"""Notices a raw `loss.backward()`, of which Lightning tells no callback, before it begins."""

from collections.abc import Callable
from types import FrameType

import torch
from torch import Tensor

from .calls import CallWatcher, OnEnd
from .calls.frames import stack_of
from .inventory import find_tensors

_BACKWARD = torch.autograd.backward.__code__


class RawBackward:
    """`began` and `ended` run inside the user's call, so they must not raise."""

    def __init__(self, began: Callable[[Tensor], None], ended: Callable[[], None]) -> None:
        self.announced = False  # in a backward pass that Lightning has told us of
        self._began, self._ended = began, ended
        self._calls = CallWatcher({_BACKWARD: self._starts})

    def _starts(self, frame: FrameType) -> OnEnd | None:
        nested = any(caller.f_code is _BACKWARD for caller in stack_of(frame.f_back))  # as checkpointing does
        if self.announced or nested:
            return None
        for _, loss in find_tensors(frame.f_locals["tensors"]):
            self._began(loss)
        return lambda returned: self._ended() if returned else None

    def remove(self) -> None:
        self._calls.stop()
