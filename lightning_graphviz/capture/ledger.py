"""The ledger: for each backward pass and each optimizer step, what became of each parameter and its gradient.

A column is the set of the parameters for which something holds. Figures stay on the device until the step's one wait
for it, and a row is entered once they have been read. `monitor/gradient_use.py` says what the rows mean.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ..values.history import next_sparse
from ..values.near_loss import Signature, which_loss
from ..values.nodes import Term
from . import private
from .attendance import Attendance
from .edges import nearest
from .events import Backward, Optimizer, Training, is_bad_loss
from .inventory import Inventory
from .norms import Readings, can_read, joined, l2_norms, plain_values, sum_of_bits, total_of
from .optimizers import optimizer_names, parameters_of
from .ranks import DDP, RankCheck
from .slopes import slopes_near_loss
from .updates import Updates

Names = frozenset[str]
NONE: Names = frozenset()
_MOST_ROUNDS, _MOST_ROWS = 40, 2048  # a round is some passes, and the steps that follow them
_FIRST_LOOKS, _LOOK_EVERY = 16, 8  # for weights that have not moved yet, in rounds
_NO_RATE = 1e-9  # of the highest so far. A schedule that is stepped too often gets there, and never to zero itself
_PASSES_PER_LISTING = 64  # for what the inventory can't tell of, such as a further model or group of parameters


@dataclass(eq=False, slots=True)
class PassRow:
    step: int
    signature: Signature = ()
    is_captured: bool = False
    loss_is_finite: bool = True
    slopes: dict[int, bool] = field(default_factory=dict)  # by position in the signature: is it finite?
    scale: float | None = None  # of the gradient scaler
    loss: float | None = None  # without the trainer's scale. None if the pass is not of one number
    # As it began:
    in_eval: Names = NONE  # the modules
    present: Names = NONE  # had a gradient
    edited: Names = NONE  # which was written to or replaced since the last row
    kept: Names = NONE  # which was not zero. An edited one is measured only while we look closely
    # As it ended:
    written: Names = NONE
    nonzero: Names = NONE
    is_finite: bool = True
    terms: tuple[Term, ...] = ()  # at sparse steps


@dataclass(eq=False, slots=True)
class StepRow:
    step: int
    optimizer: int  # its id
    held: Names
    group_of: Mapping[str, int]  # each that it holds
    rates: list[float | None]  # of each group
    edited: Names = NONE  # their gradient was written to since the last row, as by clipping
    replaced: Names = NONE  # it is gone, or is another tensor
    with_gradient: Names | None = None  # other than zero, of those that have not moved yet. None: not measured
    updates: dict[str, tuple[float, float]] = field(default_factory=dict)  # at sparse steps: ‖Δw‖ and ‖w‖

    def rate_of(self, name: str) -> float | None:
        group = self.group_of[name]
        return self.rates[group] if group < len(self.rates) else None


@dataclass(eq=False, slots=True)
class Look:
    """At the weights that had a gradient and were not seen to move."""

    step: int
    still: Names


@dataclass(slots=True)
class Unmoved:
    """Of a weight that got a gradient, and was not seen to move."""

    since: int  # a step
    had_moved: bool = False  # before that
    checksum: tuple[float, float] | None = None  # at the first look
    is_confirmed: bool = False  # by a further look


class Norms(NamedTuple):
    """The L2 norms that a pass left, without the trainer's scale."""

    names: Sequence[str]
    sizes: Sequence[float]


Row = PassRow | StepRow | Look


class ListedOptimizer(NamedTuple):
    name: str
    held: Names
    group_of: dict[str, int]


class Reader(Protocol):
    """Hears of each row as it is entered."""

    def pass_entered(self, row: PassRow, norms: Norms, ledger: "Ledger") -> None: ...

    def step_entered(self, row: StepRow, ledger: "Ledger") -> None: ...


class Ledger:
    def __init__(self, training: Callable[[], Training], reader: Reader | None) -> None:
        """Without a reader, nothing is measured for the history."""
        self.rows: deque[Row] = deque()  # the latest
        self.reached, self.nonzero = Attendance(), Attendance()  # of all batches
        self.moved: set[str] = set()
        self.still: dict[str, Unmoved] = {}
        self.trained_strangers: set[int] = set()  # ids of tensors with a gradient that only an optimizer holds
        self.parameters: dict[str, Tensor] = {}  # frozen ones too, as they may be unfrozen
        self.stepped: set[int] = set()  # the ids of the optimizers that ever have
        self.replacements = 0  # of a parameter by another of its name, or of its optimizer by one that lacks it
        self.optimizers: dict[int, ListedOptimizer] = {}  # by id
        self.ranks: list[RankCheck] | None = None  # one for each DDP, from the first pass on
        self._training, self._reader, self.readings = training, reader, Readings()
        self._updates, self._next_sparse, self._step = Updates(), 0, 0
        self._modules: dict[str, nn.Module] = {}
        self._modes: tuple[list[bool], Names] = [], NONE  # of those, at the last pass
        self._strangers: list[Tensor] = []
        self._is_listed = self._reruns = self._has_stepped = False
        self._may_wait, self._highest_rate = True, 0.0
        self._is_routine = self._assigns_by_hand = False
        self._passes = self._rounds = self._last_node = 0
        self._round_starts: deque[PassRow] = deque()
        self._stamps: dict[str, tuple[int, int]] = {}  # of the gradients, as the last row left them; or empty
        self._last = PassRow(0)  # that has ended
        self._running: tuple[PassRow, float] | None = None  # with the trainer's factor
        self.batch_passes: list[PassRow] = []
        self._read_passes: list[PassRow] = []  # those that were entered during this batch
        self._assigned: list[Names] = []  # whose gradient was set by hand for a step of this batch
        self._list_model()

    def _list_model(self) -> None:
        training = self._training()
        self.inventory = Inventory(training.model)
        self._modules = dict(self.inventory.modules.values())
        named = {} if training.hidden_because else self.inventory.named()
        before, self.parameters = self.parameters, {name: one for name, one in named.items() if one.is_leaf}
        for name in before.keys() & self.parameters.keys():
            if before[name] is not self.parameters[name]:
                self._forget(name)
        self._list_optimizers(training)
        self._is_listed = True

    def _forget(self, replaced: str) -> None:
        """What we know of a parameter holds no longer."""
        self.replacements += 1
        self.moved.discard(replaced)
        self.still.pop(replaced, None)
        self._last = PassRow(0)  # so that the next pass meets it anew

    def _list_optimizers(self, training: Training) -> None:
        name_of = {id(parameter): name for name, parameter in self.parameters.items()}
        optimizers = () if training.hidden_because else training.optimizers or ()
        dropped = set[str]().union(*(listed.held for listed in self.optimizers.values()))
        self.optimizers, self._strangers, self._reruns = {}, [], training.reruns_closure
        for optimizer, name in zip(optimizers, optimizer_names(optimizers)):
            group_of: dict[str, int] = {}
            for index, group in enumerate(optimizer.param_groups):
                group_of.update((name_of[id(one)], index) for one in group["params"] if id(one) in name_of)
            self.optimizers[id(optimizer)] = ListedOptimizer(name, frozenset(group_of), group_of)
            self._strangers += [one for one in parameters_of(optimizer) if id(one) not in name_of and one.is_leaf]
            dropped -= group_of.keys()
        self.stepped &= self.optimizers.keys()
        for name in dropped & self.parameters.keys():
            self._forget(name)

    def model_may_have_changed(self) -> None:
        self._is_listed = False

    def _gradients(self, names: Iterable[str]) -> dict[str, Tensor]:
        parameters = self.parameters
        return {name: gradient for name in names if (gradient := parameters[name].grad) is not None}

    def read(self) -> None:
        self._may_wait = False
        self.readings.read()

    # Backward passes

    def batch_begins(self) -> None:
        self._may_wait, self.batch_passes = True, []

    def backward_begins(
        self, backward: Backward, step: int, *, closely: bool, muted: Set[tuple[Signature, int]] | None
    ) -> PassRow | None:
        """It waits for the device here, once in a step, as the graph can still tell what made a NaN loss.

        Ops near the loss are asked for their slope, but not those `muted` by loss and position; for None, none are.
        """
        self._running = None
        if self.batch_passes and self._reruns:
            return None  # its line search may well try a point that has a NaN
        if not all(tensor.requires_grad and can_read(tensor) for tensor in backward.tensors):
            return None
        if self.parameters and self.inventory.is_outdated():
            self._list_model()
        loss = backward.likely_loss()
        near = nearest(loss.edge[0], self._last_node) if loss.edge[0] is not None else []
        self._last_node = private.op_counter()()
        row = PassRow(step, tuple([type(fn).__name__ for fn in near]))
        self._step = step
        self._note_leftovers(row, closely)
        if self._reader:
            self._look_at_model(row)
        slopes: dict[int, Tensor] = {}
        if muted is not None and backward.scale is None:  # under a scaler an infinite gradient is no fault
            positions = {position for which, position in muted if which == which_loss(row.signature)}
            slopes = slopes_near_loss(near, row.signature, positions)
        if backward.scale is not None:
            self.readings.ask([backward.scale.detach().sum()], lambda numbers: setattr(row, "scale", numbers[0]))
        factor = None if backward.passes_gradient_on else loss.scale
        figures = [*slopes.values(), *map(total_of, backward.tensors)]
        self.readings.ask(figures, partial(_note_loss, row, list(slopes), loss.tensor.dtype, factor))
        self._running = row, loss.scale
        if self._may_wait:
            self.read()
        return row

    def _look_at_model(self, row: PassRow) -> None:
        modes = [module.training for module in self._modules.values()]
        if modes != self._modes[0]:
            self._modes = modes, frozenset(path for path, training in zip(self._modules, modes) if not training)
        row.in_eval = self._modes[1]
        if self.ranks is None:
            modules = (*self._training().wrappers(), *self.inventory.parallel)
            self.ranks = [RankCheck(one, self.parameters) for one in dict.fromkeys(modules) if isinstance(one, DDP)]
        for check in self.ranks:
            check.backward_begins()
        if row.step >= self._next_sparse:
            self._next_sparse = next_sparse(row.step)
            self._updates.begin({name: one for name, one in self.parameters.items() if one.requires_grad})
            for check in self.ranks:
                check.look(row.step, self.readings)

    def _note_leftovers(self, row: PassRow, closely: bool) -> None:
        gradients = self._gradients(self.parameters)
        before, self._stamps = self._stamps, {name: private.stamp_of(one) for name, one in gradients.items()}
        # Most loops clear every gradient before each pass. Then there is no need to note what happens to them.
        self._is_routine = not (gradients or closely or self._assigns_by_hand or self.still)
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
        self.readings.ask(list(norms.values()), lambda sizes: setattr(row, column, _nonzero(names, measured, sizes)))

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
        if not gradients and self.parameters:  # where they are hidden, the loss is still worth a row
            return
        # Rows that are alike share one set, which is then quick to compare.
        row.written = self._last.written if gradients.keys() == self._last.written else frozenset(gradients)
        norms = l2_norms(gradients)
        self.readings.ask(list(norms.values()), partial(self._enter_pass, row, list(norms), factor, self._has_stepped))
        self._rounds += self._has_stepped
        has_newcomers = row.written is not self._last.written and self._meet(row.written)
        if has_newcomers or self._passes <= _FIRST_LOOKS or (self._has_stepped and self._is_look_due()):
            self.look_at_weights()
        self._last, self._has_stepped = row, False
        self.batch_passes.append(row)

    def _enter_pass(
        self, row: PassRow, names: list[str], factor: float, begins_round: bool, sizes: list[float]
    ) -> None:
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
        if self._reader:
            unscaled = sizes if divisor == 1 else [size / divisor for size in sizes]
            self._reader.pass_entered(row, Norms(names, unscaled), self)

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
        self.stepped.add(id(optimizer))
        _, held, group_of = self.optimizers[id(optimizer)]
        row, self._has_stepped = StepRow(step, id(optimizer), held, group_of, []), True
        self._note_rates(row, optimizer)
        if not self._is_routine:
            self._note_edits(row)
        if self.still and self._is_look_due():
            self._ask_nonzero(self._gradients(held.intersection(self.still)), row, "with_gradient")
        if self._updates.are_awaited:
            self._note_updates(row)
        for check in self.ranks or ():
            check.optimizer_stepped()
        self.readings.ask([], lambda _: self._enter_step(row))
        if len(self.readings.waiting) > _MOST_ROWS:  # the loop steps without backward passes that we can see
            self.read()
            self.rows.clear()

    def _note_edits(self, row: StepRow) -> None:
        stamps, before = {name: private.stamp_of(one) for name, one in self._gradients(row.held).items()}, self._stamps
        row.edited = frozenset(name for name, stamp in stamps.items() if before.get(name) != stamp)
        assigned = frozenset(name for name in row.edited if name not in before or before[name][0] != stamps[name][0])
        row.replaced = row.held.difference(stamps) | assigned
        before.update(stamps)
        if assigned:
            self._assigned, self._assigns_by_hand = [assigned.union(*self._assigned)], True

    def _note_rates(self, row: StepRow, optimizer: Optimizer) -> None:
        for index, group in enumerate(optimizer.param_groups):
            rate = group.get("lr")
            row.rates.append(float(rate) if isinstance(rate, (int, float)) else None)
            if isinstance(rate, Tensor):
                self.readings.ask([rate.detach().sum()], partial(_note_rate, row, index))

    def _note_updates(self, row: StepRow) -> None:
        moves = self._updates.take(row.group_of, self.parameters)
        changes = l2_norms({name: move.change for name, move in moves.items()})
        sizes = l2_norms({name: moves[name].before for name in changes})
        scales = {name: math.sqrt(max(1, self.parameters[name].numel() / len(moves[name].before))) for name in sizes}

        def note(numbers: list[float]) -> None:
            for (name, scale), change, size in zip(scales.items(), numbers, numbers[len(scales) :]):
                row.updates[name] = change * scale, size * scale

        self.readings.ask([*(changes[name] for name in sizes), *sizes.values()], note)

    def _enter_step(self, row: StepRow) -> None:
        """A weight whose rate is zero, or whose sample did not move, is looked at again as a whole."""
        self.rows.append(row)
        if self._reader:
            self._reader.step_entered(row, self)
        self._highest_rate = max([self._highest_rate, *filter(None, row.rates)])
        row.rates = [0.0 if rate and abs(rate) < _NO_RATE * self._highest_rate else rate for rate in row.rates]
        stopped = {name for name, (change, _) in row.updates.items() if not change and name in self._last.nonzero}
        if 0 in row.rates:
            stopped.update(name for name in row.held if row.rate_of(name) == 0)
        for name in stopped & self.moved:
            self.moved.remove(name)
            self.still[name] = Unmoved(row.step, had_moved=True)
        row.updates = {}

    def _meet(self, written: Names) -> bool:
        """Is any of them new to us?"""
        new = written.difference(self.still, self.moved)
        self.still.update((name, Unmoved(self._step)) for name in new)
        return bool(new)

    def _is_look_due(self) -> bool:
        return self._rounds <= _FIRST_LOOKS or self._rounds % _LOOK_EVERY == 0

    def look_at_weights(self, *, only_unheld: bool = False) -> None:
        """Nearly all move at their first step, and are then never looked at again."""
        self.still = {name: one for name, one in self.still.items() if name in self.parameters}
        held = [optimizer.held for optimizer in self.optimizers.values()] if only_unheld else []
        values = {}
        for name in set(self.still).difference(*held):
            if (found := plain_values(self.parameters[name])) is not None and found.element_size() > 1:
                values[name] = found
        norms = l2_norms(values)  # for where two changes cancel in the sum of the bits
        if not norms:
            return
        sums = [sum_of_bits(values[name]) for name in norms]
        bits = (joined(torch.stack, sums).long() & 0xFFFFFF).float()  # as much as a float holds
        figures = joined(torch.cat, [bits, joined(torch.stack, list(norms.values()))])
        self.readings.ask(figures, partial(self._enter_look, self._step, list(norms)))

    def _enter_look(self, step: int, names: list[str], numbers: list[float]) -> None:
        for name, checksum in zip(names, zip(numbers, numbers[len(names) :])):
            if (unmoved := self.still.get(name)) is None:
                continue
            if unmoved.checksum is None:
                unmoved.checksum = checksum
            elif unmoved.checksum == checksum:
                unmoved.is_confirmed = True
            else:
                self.moved.add(name)
                del self.still[name]
        self.rows.append(Look(step, frozenset(self.still.keys() & names)))


def _nonzero(names: Names, measured: list[str], sizes: list[float]) -> Names:
    """One that could not be measured is not called zero."""
    return names if all(sizes) else names.difference(name for name, size in zip(measured, sizes) if not size)


def _note_loss(
    row: PassRow, positions: list[int], dtype: torch.dtype, factor: float | None, numbers: list[float]
) -> None:
    row.slopes = {position: math.isfinite(number) for position, number in zip(positions, numbers)}
    row.loss_is_finite = not any(is_bad_loss(loss, row.scale or 1.0, dtype) for loss in numbers[len(positions) :])
    total = sum(numbers[len(positions) :])
    if factor and (math.isfinite(total) or not row.loss_is_finite):  # a scaler's overflow tells nothing of the loss
        row.loss = total / factor / (row.scale or 1.0)


def _note_rate(row: StepRow, group: int, numbers: list[float]) -> None:
    row.rates[group] = numbers[0]
