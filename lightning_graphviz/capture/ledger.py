"""The ledger: for each backward pass and each optimizer step, what became of each parameter and its gradient.

A column is the set of the parameters for which something holds. Figures stay on the device until the step's one wait
for it, and a row is entered once they have been read. `monitor/gradient_use.py` says what the rows mean.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..values.near_loss import Signature, which_loss
from . import private
from .attendance import Attendance
from .edges import nearest
from .events import Backward, Optimizer, Training, is_bad_loss
from .interruptions import forgive
from .inventory import Inventory
from .norms import Readings, can_read, joined, l2_norms, local_values, total_of
from .optimizers import optimizer_names, parameters_of
from .slopes import slopes_near_loss

Names = frozenset[str]
NONE: Names = frozenset()
_MOST_ROUNDS, _MOST_ROWS = 40, 2048  # a round is some passes, and the steps that follow them
_FIRST_LOOKS, _LOOK_EVERY = 16, 8  # for weights that have not moved yet, in rounds
_PASSES_PER_LISTING = 64  # listing the model anew costs as much as a whole row, and it seldom changes
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size


@dataclass(eq=False, slots=True)
class Pass:
    step: int
    signature: Signature = ()
    is_captured: bool = False
    loss_is_finite: bool = True
    slopes: dict[int, bool] = field(default_factory=dict)  # by position in the signature: is it finite?
    scale: float | None = None  # of the gradient scaler
    # As it began:
    present: Names = NONE  # had a gradient
    edited: Names = NONE  # which was written to or replaced since the last row
    kept: Names = NONE  # which was not zero. An edited one is measured only while we look closely
    # As it ended:
    written: Names = NONE
    nonzero: Names = NONE
    is_finite: bool = True


@dataclass(eq=False, slots=True)
class Step:
    step: int
    optimizer: int  # its id
    held: Names
    edited: Names = NONE  # their gradient was written to since the last row, as by clipping
    replaced: Names = NONE  # it is gone, or is another tensor
    # Only of those that have not moved yet:
    rates: dict[str, float] = field(default_factory=dict)
    with_gradient: Names | None = None  # other than zero. None if that was not measured


@dataclass(eq=False, slots=True)
class Look:
    """At the weights that had a gradient and were not seen to move."""

    still: Names = NONE


class Norms(NamedTuple):
    """The L2 norms that a pass left, without the trainer's scale."""

    names: Sequence[str]
    sizes: Sequence[float]


Row = Pass | Step | Look


class Ledger:
    def __init__(self, training: Callable[[], Training], on_norms: Callable[[Pass, Norms], None]) -> None:
        """`on_norms` gets each pass as it is entered."""
        self.rows: deque[Row] = deque()  # the latest
        self.reached, self.nonzero = Attendance(), Attendance()  # of all batches
        self.moved: set[str] = set()
        self.trained_strangers: set[int] = set()  # ids of tensors with a gradient that only an optimizer holds
        self.parameters: dict[str, Tensor] = {}  # frozen ones too, as they may be unfrozen
        self.optimizers: dict[int, tuple[str, Names]] = {}  # by id, its name and what it holds
        self._training, self._on_norms, self._readings = training, on_norms, Readings()
        self._strangers: list[Tensor] = []
        self._is_listed = self._reruns = self._has_stepped = False
        self._may_wait = True
        self._is_routine = self._assigns_by_hand = False
        self._passes = self._rounds = self._last_node = 0
        self._round_starts: deque[Pass] = deque()
        self._stamps: dict[str, tuple[int, int]] = {}  # of the gradients, as the last row left them; or empty
        self._last = Pass(0)  # that has ended
        self._running: tuple[Pass, float] | None = None  # with the trainer's factor
        self._still: set[str] = set()
        self._checksums: dict[str, tuple[float, float]] = {}
        self.batch_passes: list[Pass] = []
        self._read_passes: list[Pass] = []  # those that were entered during this batch
        self._assigned: list[Names] = []  # whose gradient was set by hand for a step of this batch
        self._list_model()

    def _list_model(self) -> None:
        training = self._training()
        named = {} if training.hidden_because else Inventory(training.model).named()
        self.parameters = {name: parameter for name, parameter in named.items() if parameter.is_leaf}
        self._list_optimizers(training)
        self._is_listed = True

    def _list_optimizers(self, training: Training) -> None:
        name_of = {id(parameter): name for name, parameter in self.parameters.items()}
        optimizers = () if training.hidden_because else training.optimizers or ()
        self.optimizers, self._strangers, self._reruns = {}, [], training.reruns_closure
        for optimizer, name in zip(optimizers, optimizer_names(optimizers)):
            held = list(parameters_of(optimizer))
            self.optimizers[id(optimizer)] = name, frozenset(name_of[id(one)] for one in held if id(one) in name_of)
            self._strangers += [one for one in held if id(one) not in name_of and one.is_leaf]

    def model_may_have_changed(self) -> None:
        self._is_listed = False

    def _gradients(self, names: Iterable[str]) -> dict[str, Tensor]:
        parameters = self.parameters
        return {name: gradient for name in names if (gradient := parameters[name].grad) is not None}

    def read(self) -> None:
        self._may_wait = False
        self._readings.read()

    # Backward passes

    def batch_begins(self) -> None:
        self._may_wait, self.batch_passes = True, []

    def backward_begins(
        self, backward: Backward, step: int, *, closely: bool, muted: Set[tuple[Signature, int]] | None
    ) -> Pass | None:
        """It waits for the device here, once in a step, as the graph can still tell what made a NaN loss.

        Ops near the loss are asked for their slope, but not those `muted` by loss and position; for None, none are.
        """
        self._running = None
        if self.batch_passes and self._reruns:
            return None  # its line search may well try a point that has a NaN
        if not all(tensor.requires_grad and can_read(tensor) for tensor in backward.tensors):
            return None
        loss = backward.likely_loss()
        near = nearest(loss.edge[0], self._last_node) if loss.edge[0] is not None else []
        self._last_node = private.op_counter()()
        row = Pass(step, tuple([type(fn).__name__ for fn in near]))
        self._note_leftovers(row, closely)
        slopes: dict[int, Tensor] = {}
        if muted is not None and backward.scale is None:  # under a scaler an infinite gradient is no fault
            positions = {position for which, position in muted if which == which_loss(row.signature)}
            slopes = slopes_near_loss(near, row.signature, positions)
        if backward.scale is not None:
            self._readings.ask([backward.scale.detach().sum()], lambda numbers: setattr(row, "scale", numbers[0]))
        self._readings.ask(
            [*slopes.values(), *map(total_of, backward.tensors)],
            partial(_note_loss, row, list(slopes), loss.tensor.dtype),
        )
        self._running = row, loss.scale
        if self._may_wait:
            self.read()
        return row

    def _note_leftovers(self, row: Pass, closely: bool) -> None:
        gradients = self._gradients(self.parameters)
        before, self._stamps = self._stamps, {name: private.stamp_of(one) for name, one in gradients.items()}
        # Most loops clear every gradient before each pass. Then there is no need to note what happens to them.
        self._is_routine = not (gradients or closely or self._assigns_by_hand or self._still)
        if not gradients:
            return
        row.present = frozenset(gradients)
        row.edited = frozenset(name for name, stamp in self._stamps.items() if before and before.get(name) != stamp)
        if closely or self._has_stepped:  # one that looks untouched may have been zeroed through `.data`
            self._ask_nonzero({n: gradients[n] for n in gradients if closely or n not in row.edited}, row, "kept")
        else:  # gradients are accumulated
            row.kept = row.present - row.edited

    def _ask_nonzero(self, gradients: Mapping[str, Tensor], row: Row, column: str) -> None:
        names, norms = frozenset(gradients), l2_norms(gradients)
        measured = list(norms)
        self._readings.ask(list(norms.values()), lambda sizes: setattr(row, column, _nonzero(names, measured, sizes)))

    def backward_ends(self) -> None:
        """A pass that gave the model no gradient gets no row."""
        if self._running is None:
            return
        (row, factor), self._running = self._running, None
        self._passes += 1
        if not self._is_listed or self._passes % _PASSES_PER_LISTING == 0:
            self._list_model()
        self.trained_strangers.update(id(tensor) for tensor in self._strangers if tensor.grad is not None)
        gradients = self._gradients(self.parameters)
        before = self._stamps
        self._stamps = {} if self._is_routine else {name: private.stamp_of(one) for name, one in gradients.items()}
        if before:
            gradients = {name: one for name, one in gradients.items() if before.get(name) != self._stamps[name]}
        if not gradients:
            return
        # Rows that are alike share one set, which is then quick to compare.
        row.written = self._last.written if gradients.keys() == self._last.written else frozenset(gradients)
        norms = l2_norms(gradients)
        self._readings.ask(list(norms.values()), partial(self._enter_pass, row, list(norms), factor, self._has_stepped))
        self._rounds += self._has_stepped
        has_newcomers = row.written is not self._last.written and self._meet(row.written)
        if has_newcomers or self._passes <= _FIRST_LOOKS or (self._has_stepped and self._is_look_due()):
            self.look_at_weights()
        self._last, self._has_stepped = row, False
        self.batch_passes.append(row)

    def _enter_pass(self, row: Pass, names: list[str], factor: float, begins_round: bool, sizes: list[float]) -> None:
        row.nonzero, row.is_finite = _nonzero(row.written, names, sizes), math.isfinite(sum(sizes))
        self.rows.append(row)
        self._read_passes.append(row)
        if begins_round:
            self._round_starts.append(row)
        oldest = self._round_starts.popleft() if len(self._round_starts) > _MOST_ROUNDS else None
        excess = self.rows.index(oldest) if oldest and oldest in self.rows else 0
        for _ in range(max(excess, len(self.rows) - _MOST_ROWS)):
            self.rows.popleft()
        divisor = factor * (row.scale or 1.0)
        self._on_norms(row, Norms(names, sizes if divisor == 1 else [size / divisor for size in sizes]))

    def batch_ends(self) -> None:
        if self.batch_passes:
            self.reached.note([row.written for row in self.batch_passes] + self._assigned, self.batch_passes[0].step)
        if self._read_passes:
            self.nonzero.note([row.nonzero for row in self._read_passes] + self._assigned, self._read_passes[0].step)
        self._assigned = []
        self.batch_passes, self._read_passes = [], []

    # Steps, and what they move

    def optimizer_stepped(self, optimizer: Optimizer, step: int) -> None:
        self._may_wait = True
        if id(optimizer) not in self.optimizers:
            self._list_optimizers(self._training())
        if id(optimizer) not in self.optimizers:
            return
        _, held = self.optimizers[id(optimizer)]
        row, self._has_stepped = Step(step, id(optimizer), held), True
        if not self._is_routine:
            self._note_edits(row)
        if still := held & self._still:
            self._note_rates(row, optimizer, still)
            if self._is_look_due():
                self._ask_nonzero(self._gradients(still), row, "with_gradient")
        self._readings.ask([], lambda _: self.rows.append(row))
        if len(self._readings.waiting) > _MOST_ROWS:  # the loop steps without backward passes that we can see
            self.read()
            self.rows.clear()

    def _note_edits(self, row: Step) -> None:
        stamps, before = {name: private.stamp_of(one) for name, one in self._gradients(row.held).items()}, self._stamps
        row.edited = frozenset(name for name, stamp in stamps.items() if before.get(name) != stamp)
        assigned = frozenset(name for name in row.edited if name not in before or before[name][0] != stamps[name][0])
        row.replaced = row.held.difference(stamps) | assigned
        before.update(stamps)
        if assigned:
            self._assigned, self._assigns_by_hand = [assigned.union(*self._assigned)], True

    def _note_rates(self, row: Step, optimizer: Optimizer, names: Set[str]) -> None:
        name_of = {id(self.parameters[name]): name for name in names}
        for group in optimizer.param_groups:
            members, rate = [name_of[id(one)] for one in group["params"] if id(one) in name_of], group.get("lr")
            if isinstance(rate, Tensor):
                self._readings.ask([rate.detach().sum()], partial(_note_rate, row, members))
            elif isinstance(rate, (int, float)):
                _note_rate(row, members, [rate])

    def _meet(self, written: Names) -> bool:
        """Is any of them new to us?"""
        new = written - self._still - self.moved
        self._still |= new
        return bool(new)

    def _is_look_due(self) -> bool:
        return self._rounds <= _FIRST_LOOKS or self._rounds % _LOOK_EVERY == 0

    def look_at_weights(self, *, only_unheld: bool = False) -> None:
        """Nearly all move at their first step, and are then never looked at again."""
        self._still &= self.parameters.keys()
        names = self._still.difference(*(held for _, held in self.optimizers.values())) if only_unheld else self._still
        values = {name: found for name in names if (found := _plain_values(self.parameters[name])) is not None}
        norms = l2_norms(values)  # for where two changes cancel in the sum of the bits
        if not norms:
            return
        sums = [_sum_of_bits(values[name]) for name in norms]
        bits = (joined(torch.stack, sums).long() & 0xFFFFFF).float()  # as much as a float holds
        figures = joined(torch.cat, [bits, joined(torch.stack, list(norms.values()))])
        self._readings.ask(figures, partial(self._enter_look, list(norms)))

    def _enter_look(self, names: list[str], numbers: list[float]) -> None:
        for name, checksum in zip(names, zip(numbers, numbers[len(names) :])):
            if name in self._still and self._checksums.setdefault(name, checksum) != checksum:
                self.moved.add(name)
                self._still.remove(name)
                del self._checksums[name]
        self.rows.append(Look(frozenset(self._still.intersection(names))))


def _nonzero(names: Names, measured: list[str], sizes: list[float]) -> Names:
    """One that could not be measured is not called zero."""
    return names if all(sizes) else names.difference(name for name, size in zip(measured, sizes) if not size)


def _note_loss(row: Pass, positions: list[int], dtype: torch.dtype, numbers: list[float]) -> None:
    row.slopes = {position: math.isfinite(number) for position, number in zip(positions, numbers)}
    row.loss_is_finite = not any(is_bad_loss(loss, row.scale or 1.0, dtype) for loss in numbers[len(positions) :])


def _note_rate(row: Step, names: list[str], numbers: list[float]) -> None:
    row.rates.update(dict.fromkeys(names, numbers[0]))


def _plain_values(parameter: Tensor) -> Tensor | None:
    try:
        values = local_values(parameter)
    except (RuntimeError, TypeError) as error:  # of some odd kind
        forgive(error, "a look at a weight")
        return None
    return values if type(values) is Tensor and values.element_size() in _INTEGERS else None


def _sum_of_bits(values: Tensor) -> Tensor:
    integers = _INTEGERS[values.element_size()]
    return values.view(integers).sum(dtype=integers)
