"""Tells the monitor of each backward pass that no trainer announces, with what was put above the user's loss."""

import math
from collections.abc import Callable, Sequence
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor

from ..capture import passes, private
from ..capture.edges import edge_of
from ..capture.events import Backward, Scaling
from ..capture.user_code import stack_of
from ..monitor.monitor import Monitor


def _of_transformers(training_step: FrameType) -> list[Scaling]:
    """It either divides by the accumulation, or has the model count tokens and multiplies by the processes."""
    trainer, tokens = training_step.f_locals["self"], training_step.f_locals.get("num_items_in_batch")
    own_loss = getattr(trainer, "compute_loss_func", None) is not None
    counts_tokens = own_loss or (tokens is not None and getattr(trainer, "model_accepts_loss_kwargs", False))
    declared = getattr(trainer, "loss_is_scaled_for_ga", None)
    scalings = []
    if not (counts_tokens if declared is None else declared):
        batches = getattr(trainer, "current_gradient_accumulation_steps", trainer.args.gradient_accumulation_steps)
        scalings.append(Scaling("Div", batches))
    if counts_tokens and tokens is not None and getattr(trainer.args, "average_tokens_across_devices", False):
        scalings.append(Scaling("Mul", max(trainer.accelerator.num_processes, trainer.args.n_gpu)))
    return scalings


def scalings_by_callers(backward: FrameType) -> list[Scaling]:
    """Outermost first."""
    scalings = []
    for frame in stack_of(backward):
        function = frame.f_code.co_name
        if function == "backward" and frame.f_globals.get("__name__") == "accelerate.accelerator":
            scalings.append(Scaling("Div", frame.f_locals["self"].gradient_accumulation_steps))
        elif function == "training_step" and frame.f_globals.get("__name__") == "transformers.trainer":
            scalings += _of_transformers(frame)
    return scalings


CallSite = tuple[tuple[int, int], ...]  # the code and instruction of each caller
_MOST_SITES = 256  # code that is generated for each step must not fill the memory


def call_site(frame: FrameType) -> CallSite:
    return tuple([(id(caller.f_code), caller.f_lasti) for caller in stack_of(frame.f_back)])


class _Scaled(NamedTuple):
    scale: Tensor
    is_on_top: bool  # or else the user has worked on with the scaled loss


class BackwardCalls(passes.PassListener):
    """Listens from `listen` to `stop`, and calls back inside the monitor's guard."""

    def __init__(self, monitor: Monitor, begins: Callable[[Backward, FrameType], None], ends: Callable[[], None]):
        self.is_in_announced_pass = False
        self.last_error: Exception | None = None  # what the latest pass raised, without its frames
        self._monitor, self._begins, self._ends = monitor, begins, ends
        self._is_in_pass = False
        self._scaled: dict[CallSite, _Scaled | None] = {}
        self._node_at_last_pass = 0

    def listen(self) -> None:
        """Or stop, if the monitor is done."""
        if self._monitor.is_done:
            self.stop()
        else:
            passes.listen(self)

    def stop(self) -> None:
        passes.stop_listening(self)
        self._scaled.clear()

    def _is_users(self, call: passes.EngineCall) -> bool:
        return call.accumulates and not call.is_nested

    def pass_begins(self, call: passes.EngineCall) -> None:
        if self._is_users(call) and not self.is_in_announced_pass:
            self.last_error = None
            self._monitor.guard(self._begin, call)

    def _begin(self, call: passes.EngineCall) -> None:
        if tensors := [tensor for tensor in call.tensors if tensor.requires_grad]:
            self._is_in_pass = True
            scalings = scalings_by_callers(call.frame)
            self._begins(self.describe(tensors, scalings, call.frame, announced=False), call.frame)
        elif call.tensors:
            self._monitor.explain_missing_graph(Backward(call.tensors, announced=False))

    def pass_ends(self, call: passes.EngineCall, result: object) -> None:
        if self._is_users(call) and self._is_in_pass:
            self._is_in_pass = False
            self._monitor.guard(self._ends)

    def pass_failed(self, call: passes.EngineCall, error: BaseException) -> None:
        if self._is_users(call):
            self._is_in_pass = self.is_in_announced_pass = False
            self.last_error = RuntimeError(str(error) or "the backward pass failed")
            self._monitor.guard(self._monitor.backward_failed)

    def describe(
        self, tensors: Sequence[Tensor], scalings: Sequence[Scaling], frame: FrameType, *, announced: bool
    ) -> Backward:
        """With the scale, if a gradient scaler has scaled this loss. Between captures that goes by the call's place."""
        site, edge = call_site(frame), edge_of(tensors[0])
        factor = private.saved_tensors(edge[0]).get("other") if edge[0] and Scaling("Mul").may_be_at(edge) else None
        if len(self._scaled) > _MOST_SITES:
            self._scaled.clear()
        if self._monitor.tape:
            self._scaled[site] = self._scaled_on_tape(edge[0])
        elif site not in self._scaled:
            self._scaled[site] = _Scaled(factor, True) if factor is not None and _is_a_scale(factor) else None
        self._node_at_last_pass = private.op_counter()()
        scaled = self._scaled[site]
        if scaled is None or (scaled.is_on_top and not Scaling("Mul").may_be_at(edge)):
            return Backward(tensors, scalings, None, announced)
        if scaled.is_on_top:
            return Backward(tensors, [Scaling("Mul"), *scalings], scaled.scale if factor is None else factor, announced)
        return Backward(tensors, scalings, scaled.scale, announced)

    def _scaled_on_tape(self, top: private.GradFn) -> _Scaled | None:
        products = self._monitor.tape.scales if self._monitor.tape else []
        numbers = private.op_numbers([top]).values()
        for op, scale in products:
            if op.next_node - 1 in numbers:
                return _Scaled(scale, True)
        return next((_Scaled(scale, False) for op, scale in products if op.next_node > self._node_at_last_pass), None)


def _is_a_scale(factor: Tensor) -> bool:
    """For where there is no tape. A scaler keeps a large power of two in a float32 tensor."""
    if factor.dtype is not torch.float32 or factor.numel() != 1:
        return False
    scale = float(factor)
    return scale >= 256 and math.frexp(scale)[0] == 0.5
