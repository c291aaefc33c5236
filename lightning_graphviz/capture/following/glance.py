"""The look at each backward pass and each step: what it asks of the device, and what it makes of the answers."""

import math
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ...values.near_loss import Signature, which_loss
from .. import private
from ..edges import discover, is_leaf, nearest
from ..events import Backward, Optimizer, Training
from .followed import FollowedModel
from .leftovers import LeftoverObserver, Stamps, stamps_of
from .readings import Readings, can_read, l2_norms, total_of
from .slopes import slopes_near_loss
from .standstills import StandstillObserver

_PASSES_PER_LISTING = 64  # listing the model anew costs as much as a whole look, and it seldom changes
_CLEAN_STARTS = 8  # passes in a row that found no gradient; from then on, each parameter is looked at in one of as many


@dataclass(eq=False)
class Pass:
    """What a glance learns of one backward pass. The numbers come in as they are read."""

    step: int
    signature: Signature
    loss_is_finite: bool = True
    slopes: dict[int, bool] = field(default_factory=dict)  # by position in the signature: is it finite?
    touched: frozenset[str] = frozenset()  # the parameters whose gradient it wrote to
    norms: dict[str, float] = field(default_factory=dict)  # of those, afterwards, without the trainer's scale
    scale: float | None = None  # of the gradient scaler
    recorded: bool = False


class Glance:
    """It waits for the device once in a step, before a backward pass: the graph can still tell of a NaN loss then."""

    def __init__(self, training: Callable[[], Training], on_norms: Callable[[Pass], None]) -> None:
        self._training, self._on_norms = training, on_norms
        self._readings = Readings()
        self.leftovers = LeftoverObserver(self._readings)
        self.standstills = StandstillObserver(self._readings)
        self.muted_ops: set[tuple[Signature, int]] = set()  # by loss and position: their poles have proved harmless
        self._followed: FollowedModel | None = None
        self._passes = self._clean_starts = 0
        self._may_wait = True
        self._last_op = 0
        self._stamps: Stamps = {}
        self._touched: frozenset[str] = frozenset()
        self._factor = 1.0
        self._scale: list[Tensor] = []

    @property
    def followed(self) -> FollowedModel:
        self._followed = self._followed or FollowedModel(self._training())
        return self._followed

    def model_may_have_changed(self) -> None:
        self._followed, self._touched = None, frozenset()

    def batch_begins(self) -> None:
        self._may_wait = True

    def backward_begins(self, backward: Backward, step: int) -> Pass | None:
        """None if the pass can't be looked at."""
        if not all(tensor.requires_grad and can_read(tensor) for tensor in backward.tensors):
            return None
        self._passes += 1
        if self._passes % _PASSES_PER_LISTING == 0:
            self.model_may_have_changed()
        loss = backward.likely_loss()
        near = nearest(loss.edge[0], self._last_op) if loss.edge[0] is not None else []
        self._last_op = private.op_counter()()
        seen = Pass(step, tuple([type(fn).__name__ for fn in near]))
        gradients = self._gradients_before_pass(step)
        self._stamps, self._factor = stamps_of(gradients), loss.scale
        self._scale = [backward.scaler.scale(torch.ones((), device=loss.tensor.device))] if backward.scaler else []
        self.leftovers.backward_begins(gradients, self._stamps)
        # Under a scaler an infinite gradient is no fault.
        muted = {position for which, position in self.muted_ops if which == which_loss(seen.signature)}
        slopes = {} if backward.scaler else slopes_near_loss(near, seen.signature, muted)
        self._readings.ask(
            [*slopes.values(), *map(total_of, backward.tensors)], partial(_note_forward, seen, list(slopes))
        )
        if self._may_wait:
            self.read()
        return seen

    @property
    def _always_starts_clean(self) -> bool:
        return self._clean_starts >= _CLEAN_STARTS

    def _gradients_before_pass(self, step: int) -> dict[str, Tensor]:
        """Most loops leave none. In those we mostly look at only a few parameters, each time at others."""
        if self._always_starts_clean and not self.followed.has_gradient_among(self._passes, _CLEAN_STARTS):
            return {}
        gradients = self.followed.gradients()
        if gradients and self._always_starts_clean:
            self.leftovers.begin_to_appear(step)
        self._clean_starts = 0 if gradients else self._clean_starts + 1
        return gradients

    def reaches(self, backward: Backward, names: Set[str]) -> bool:
        """It walks the whole graph."""
        edges = discover(tensor.grad_fn for tensor in backward.tensors)
        leaves = (fn.variable for incoming in edges.values() for fn, _ in incoming if is_leaf(fn))
        return any(self.followed.name_of.get(id(leaf)) in names for leaf in leaves)

    def backward_ends(self, seen: Pass) -> None:
        gradients, before = self.followed.gradients(), self._stamps
        touched = {n: g for n, g in gradients.items() if before.get(n) != private.stamp_of(g)} if before else gradients
        if touched.keys() != self._touched:  # or else the same set serves again, and is quick to compare
            self._touched = frozenset(touched)
            self.standstills.meet(self.followed, self._touched, seen.step)
        seen.touched, norms = self._touched, l2_norms(touched)
        if self._scale:
            self._readings.ask(self._scale, partial(_note_scale, seen))
        self._readings.ask(list(norms.values()), partial(self._note_norms, seen, list(norms), self._factor))
        self.leftovers.backward_ends(gradients, seen.touched)

    def _note_norms(self, seen: Pass, names: list[str], factor: float, numbers: list[float]) -> None:
        divisor = factor * (seen.scale or 1.0)
        seen.norms = dict(zip(names, numbers if divisor == 1 else [number / divisor for number in numbers]))
        self.standstills.gradients_read(seen.norms)
        self._on_norms(seen)

    def optimizer_stepped(self, optimizer: Optimizer, step: int) -> None:
        self._may_wait = True
        if id(optimizer) not in self.followed.by_optimizer and any(
            optimizer is one for one in self._training().optimizers or ()
        ):
            self.model_may_have_changed()
        if held := self.followed.by_optimizer.get(id(optimizer)):
            if not self._always_starts_clean:
                self.leftovers.optimizer_stepped(held, self.followed.held, self.followed.gradients(), step)
            self.standstills.optimizer_stepped(self.followed, optimizer)
            if self._readings.are_piling_up:  # the loop steps without backward passes that we can see
                self.read()

    def read(self) -> None:
        self._may_wait = False
        self._readings.read()


def _note_forward(seen: Pass, positions: list[int], numbers: list[float]) -> None:
    seen.slopes = {position: math.isfinite(number) for position, number in zip(positions, numbers)}
    seen.loss_is_finite = all(map(math.isfinite, numbers[len(positions) :]))


def _note_scale(seen: Pass, numbers: list[float]) -> None:
    (seen.scale,) = numbers
