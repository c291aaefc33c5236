"""The look at each backward pass and each step: what it asks of the device, and what it makes of the answers."""

import math
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ...values.near_loss import NEAR, Signature
from .. import private
from ..events import Backward, Optimizer, Training
from ..walk import discover, is_leaf, nearest
from .leftovers import LeftoverObserver, Stamps, stamps_of
from .readings import Readings, can_read, l2_norms, total_of
from .slopes import slopes_near_loss
from .standstills import StandstillObserver
from .subject import Subject

_PASSES_PER_SUBJECT = 64  # listing the model anew costs as much as a whole look, and it seldom changes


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
        self.muted_ops: set[str] = set()  # whose poles have proved harmless
        self._subject: Subject | None = None
        self._passes = 0
        self._may_wait = True
        self._last_op = 0
        self._stamps: Stamps = {}
        self._factor = 1.0
        self._scale: list[Tensor] = []

    @property
    def subject(self) -> Subject:
        self._subject = self._subject or Subject(self._training())
        return self._subject

    def model_may_have_changed(self) -> None:
        self._subject = None

    def batch_begins(self) -> None:
        self._may_wait = True

    def backward_begins(self, backward: Backward, step: int) -> Pass | None:
        """None if the pass can't be looked at."""
        if not all(tensor.requires_grad and can_read(tensor) for tensor in backward.tensors):
            return None
        self._passes += 1
        if self._passes % _PASSES_PER_SUBJECT == 0:
            self.model_may_have_changed()
        loss = backward.likely_loss()
        near = nearest(loss.edge[0], NEAR, self._last_op) if loss.edge[0] is not None else []
        self._last_op = private.op_counter()()
        this = Pass(step, tuple([type(fn).__name__ for fn in near]))
        gradients = self.subject.gradients()
        self._stamps, self._factor = stamps_of(gradients), loss.scale
        self._scale = [backward.scaler.scale(torch.ones((), device=loss.tensor.device))] if backward.scaler else []
        self.leftovers.backward_begins(gradients, self._stamps)
        # Under a scaler an infinite gradient is no fault.
        slopes = {} if backward.scaler else slopes_near_loss(near, this.signature, self.muted_ops)
        self._readings.ask(
            [*slopes.values(), *map(total_of, backward.tensors)], partial(_note_forward, this, list(slopes))
        )
        if self._may_wait:
            self.read()
        return this

    def reaches(self, backward: Backward, names: Set[str]) -> bool:
        """It walks the whole graph."""
        edges = discover(tensor.grad_fn for tensor in backward.tensors)
        leaves = (fn.variable for incoming in edges.values() for fn, _ in incoming if is_leaf(fn))
        return any(self.subject.name_of.get(id(leaf)) in names for leaf in leaves)

    def backward_ends(self, this: Pass) -> None:
        gradients, before = self.subject.gradients(), self._stamps
        touched = {n: g for n, g in gradients.items() if before.get(n) != private.stamp_of(g)} if before else gradients
        this.touched = frozenset(touched)
        with torch.no_grad():
            norms = l2_norms(touched)
        self._readings.ask([*norms.values(), *self._scale], partial(self._note_norms, this, list(norms), self._factor))
        self.leftovers.backward_ends(gradients, this.touched)
        self.standstills.backward_ends(self.subject, this.touched, this.step)

    def _note_norms(self, this: Pass, names: list[str], factor: float, numbers: list[float]) -> None:
        this.scale = numbers[-1] if len(numbers) > len(names) else None
        divisor = factor * (this.scale or 1.0)
        this.norms = dict(zip(names, numbers if divisor == 1 else [number / divisor for number in numbers]))
        self.standstills.gradients_read(this.norms)
        self._on_norms(this)

    def optimizer_stepped(self, optimizer: Optimizer, step: int) -> None:
        self._may_wait = True
        if id(optimizer) not in self.subject.holdings and any(
            optimizer is one for one in self._training().optimizers or ()
        ):
            self.model_may_have_changed()
        if holding := self.subject.holdings.get(id(optimizer)):
            gradients = self.subject.gradients()
            self.leftovers.optimizer_stepped(holding, self.subject.held, gradients, step)
            self.standstills.optimizer_stepped(self.subject, optimizer, gradients)

    def read(self) -> None:
        self._may_wait = False
        self._readings.read()


def _note_forward(this: Pass, positions: list[int], numbers: list[float]) -> None:
    this.slopes = {position: math.isfinite(number) for position, number in zip(positions, numbers)}
    this.loss_is_finite = all(map(math.isfinite, numbers[len(positions) :]))
