"""Sees each call of `backward` before its pass begins, also where no trainer tells of it."""

from collections.abc import Callable, Sequence
from types import FrameType

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from ..capture import private
from ..capture.events import Backward, Optimizer, Scaler, Scaling
from ..capture.interception import CallWatcher, OnEnd
from ..capture.interception.frames import stack_of
from ..capture.inventory import find_tensors
from ..monitor.monitor import Monitor
from .scalings import scalings_by_callers

_METHOD, _FUNCTION = Tensor.backward.__code__, torch.autograd.backward.__code__


def _is_nested(frame: FrameType) -> bool:
    """The method calls the function, and reentrant checkpointing runs passes inside the user's."""
    return any(caller.f_code is _METHOD or caller.f_code is _FUNCTION for caller in stack_of(frame.f_back))


class BackwardCalls:
    """Watches from `attend` on, and calls back inside the monitor's guard."""

    def __init__(
        self,
        monitor: Monitor,
        begins: Callable[[Backward, FrameType], None],
        ends: Callable[[], None],
        scaler_stepped: Callable[[Optimizer], None] = lambda _: None,
    ) -> None:
        """`scaler_stepped` follows each `GradScaler.step`, whether or not that let the optimizer step."""
        self.announced = False  # the trainer has told of the pass that comes next
        self.has_seen_any = False
        self._monitor, self._begins, self._ends, self._scaler_stepped = monitor, begins, ends, scaler_stepped
        self._watcher: CallWatcher | None = None
        self._next_op = private.op_counter()
        self._scaler: Scaler | None = None  # the last that scaled a loss
        self._scaled_ops = range(0)  # the numbers of the ops that it made then

    def attend(self, *, everywhere: bool = False) -> None:
        """Watch as closely as the monitor now needs, or else `everywhere`."""
        if self._monitor.is_done:
            self.stop()
            return
        if self._watcher is None:
            self._watcher = CallWatcher(
                {
                    _METHOD: self._backward_starts,
                    _FUNCTION: self._backward_starts,
                    GradScaler.scale.__code__: self._scale_starts,
                    GradScaler.step.__code__: self._scaler_step_starts,
                }
            )
        self._watcher.keep_to_routes(not (everywhere or self._monitor.is_attentive))

    def stop(self) -> None:
        watcher, self._watcher = self._watcher, None
        if watcher:
            watcher.stop()

    def describe(self, tensors: Sequence[Tensor], scalings: Sequence[Scaling], *, announced: bool) -> Backward:
        """With the gradient scaler, if one has been at work."""
        tops = private.op_numbers(tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None)
        on_top = any(number in self._scaled_ops for number in tops.values())
        return Backward(tensors, [Scaling("Mul"), *scalings] if on_top else scalings, self._scaler, announced)

    def _learn_route(self, frame: FrameType) -> None:
        self.has_seen_any = True
        if self._watcher:
            self._watcher.learn_route(frame)

    def _scaler_step_starts(self, frame: FrameType) -> OnEnd:
        optimizer = frame.f_locals["optimizer"]
        self._learn_route(frame)

        def step_ends(_returned: bool) -> None:
            with self._monitor.guarded():
                self._scaler_stepped(optimizer)

        return step_ends

    def _scale_starts(self, frame: FrameType) -> OnEnd:
        scaler, first = frame.f_locals["self"], self._next_op()
        self._learn_route(frame)

        def scale_ends(_returned: bool) -> None:
            if self._next_op() > first:
                self._scaler, self._scaled_ops = scaler, range(first, self._next_op())

        return scale_ends

    def _backward_starts(self, frame: FrameType) -> OnEnd | None:
        if self.announced or _is_nested(frame) or torch.compiler.is_compiling():
            return None
        with self._monitor.guarded():
            given = frame.f_locals["self" if frame.f_code is _METHOD else "tensors"]
            if tensors := [tensor for _, tensor in find_tensors(given) if tensor.requires_grad]:
                self._learn_route(frame)
                self._begins(self.describe(tensors, scalings_by_callers(frame), announced=False), frame)
                return self._backward_returns
        return None

    def _backward_returns(self, returned: bool) -> None:
        if returned:
            with self._monitor.guarded():
                self._ends()
