"""Gathers the numbers of a run's first batch, and of the optimizer steps that follow from it."""

import sys
import zlib
from collections.abc import Callable, Iterable, Mapping

import torch
from msgspec.structs import replace
from torch import Tensor, distributed
from torch.utils.data import RandomSampler, SequentialSampler

from ..values.numbers import Numbers, Pass, Step, Summary, WeightNumbers
from ..values.settings import Entries, Plain
from ..values.text import printable
from . import private
from .crossings import HALVES, Crossings
from .events import Optimizer, Training, batch_size_of, is_distributed
from .inventory import Inventory
from .norms import gradient_of, sum_of_bits
from .optimizers import parameters_of
from .summaries import Sums, measure, read_checksums, read_named, readable, together
from .tape import Tape
from .updates import Updates

_MOST_WEIGHTS = 256  # in a larger model, they are taken together at the depth that fits
_MOST_PASSES, _MOST_STEPS = 4, 8
_SAMPLERS = ("base_dataloader", "batch_sampler", "sampler")  # where each holds the next
_MOST_BATCHES = 1024  # without a step. No accumulation is longer


def _measured(tensors: Mapping[str, Tensor | None]) -> dict[str, Sums]:
    return read_named({name: measure(tensor) for name, tensor in tensors.items()})


class NumbersRecorder:
    """It takes the run's events until it `is_done`."""

    def __init__(self, training: Callable[[], Training]) -> None:
        self.is_done = self.has_first_batch = self._is_whole = False
        self._training = training
        self._numbers: Numbers | None = None  # from the first backward pass on, and without its weights
        self._batches = self._passes_since_step = 0
        self._moves = Updates()
        # By the name of a parameter or a buffer:
        self._start: dict[str, Sums] = {}
        self._stamps: dict[str, tuple[int, int]] = {}  # at the start
        self._halves: set[str] = set()
        self._trained: dict[str, int] = {}  # by which step
        self._gradients: dict[str, Sums] = {}
        self._updates: dict[str, Sums] = {}
        self._after: dict[str, Sums] = {}
        self._stuck: set[str] = set()
        self._weights: tuple[WeightNumbers, ...] = ()  # made of all those, until one changes

    def crossings(self) -> Crossings | None:
        """For a tape that begins now."""
        return None if self.has_first_batch or self.is_done else Crossings(self._model_begins)

    def _model_begins(self) -> None:
        training = self._training()
        if self._numbers is None and not training.hidden_because:
            self._note_start(Inventory(training.model).buffers())

    def _note_start(self, tensors: Mapping[str, Tensor]) -> None:
        self._start |= _measured(tensors)
        self._stamps |= {
            name: private.stamp_of(tensor) for name, tensor in tensors.items() if not tensor.is_inference()
        }
        self._halves |= {name for name, tensor in tensors.items() if tensor.dtype in HALVES}

    def batch_begins(self, *, after_forward: bool) -> None:
        if self._numbers is None:
            return
        self.has_first_batch = True
        self._batches += 1
        if self._numbers.steps or self._batches > _MOST_BATCHES:
            self.finish(after_forward=after_forward)

    def backward_begins(self, step: int, tape: Tape | None) -> None:
        """Lazy parameters exist only now, and a forward pass changes no others."""
        if self._numbers is None:
            training = self._training()
            inventory = Inventory(training.model)
            parameters = {} if training.hidden_because else inventory.named()
            self._note_start(parameters)
            self._moves.begin(parameters)  # also of frozen ones, as a GAN freezes each network for the other's turn
            self._numbers = Numbers(
                step,
                is_coarse=any(map(private.may_round_coarsely, {parameter.device for parameter in parameters.values()})),
                seed=str(torch.initial_seed()),
                draws=zlib.crc32(bytes(torch.get_rng_state().tolist())),
                ranks=distributed.get_world_size() if is_distributed() else 1,
                conditions=_conditions(training, inventory, tape),
            )
        elif step > self._numbers.step + len(self._numbers.steps):  # a scaler has skipped it, or we did not see it
            self.is_done = True
        self._passes_since_step += 1

    def pass_ended(self, one: Pass, *, is_coarse: bool) -> None:
        if (numbers := self._numbers) and not self.has_first_batch and len(numbers.passes) < _MOST_PASSES:
            passes = *numbers.passes, replace(one, after_steps=len(numbers.steps))
            self._numbers = replace(numbers, passes=passes, is_coarse=numbers.is_coarse or is_coarse)

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        numbers, training = self._numbers, self._training()
        if numbers is None or self.is_done or len(numbers.steps) == _MOST_STEPS or training.hidden_because:
            return
        if training.reruns_closure or private.scaler_found_overflow(optimizer):
            self.is_done = True  # the gradient is not that of the pass that was measured, or was not used
            return
        inventory, held = Inventory(training.model), set(map(id, parameters_of(optimizer)))
        stepped = {
            name: parameter
            for name, parameter in inventory.named().items()
            if id(parameter) in held and name not in self._trained and gradient_of(parameter) is not None
        }
        if not stepped:
            return
        edited = _edited_by(optimizer)
        self._weights = ()
        self._trained |= dict.fromkeys(stepped, len(numbers.steps))
        self._gradients |= _measured({name: one.grad for name, one in stepped.items() if id(one) not in edited})
        self._updates |= _measured({name: move.change for name, move in self._moves.take(stepped, stepped).items()})
        rates = tuple(_rate(group.get("lr")) for group in optimizer.param_groups)
        step = Step(printable(type(optimizer).__name__), self._passes_since_step, rates)
        self._numbers, self._passes_since_step = replace(numbers, steps=(*numbers.steps, step)), 0
        self._note_after(inventory.buffers())

    def _note_after(self, tensors: Mapping[str, Tensor]) -> None:
        """A frozen model may be large, so only what has changed is measured again."""
        checksums = {}
        for name, tensor in tensors.items():
            if name in self._start and (values := readable(tensor)) is not None:
                checksums[name] = sum_of_bits(values)
        found = zip(checksums, read_checksums(list(checksums.values())))
        changed = {name: tensors[name] for name, checksum in found if checksum != self._start[name].checksum}
        before = self._after.copy(), self._stuck.copy()
        self._after |= _measured(changed)
        for name in checksums.keys() & self._stamps.keys():
            if name not in changed and private.stamp_of(tensors[name]) != self._stamps[name]:
                self._stuck.add(name)
        if before != (self._after, self._stuck):
            self._weights = ()

    def finish(self, *, after_forward: bool = False) -> None:
        """The user's own code may write to an average of the weights at any time up to now.

        `after_forward` says that the next forward pass has run, so what the first one wrote is of the next by now.
        """
        if self._numbers and self._numbers.steps and not self.is_done:
            inventory = Inventory(self._training().model)
            tensors = inventory.named() | inventory.buffers()
            left_out = {*self._trained, *(self._after if after_forward else ())}
            self._note_after({name: tensor for name, tensor in tensors.items() if name not in left_out})
            self._is_whole = True
        self.is_done = True

    def numbers(self) -> Numbers | None:
        """As far as they have come."""
        if self._numbers is None:
            return None
        self._weights = self._weights or tuple(self._weight(*group) for group in _groups(self._start).items())
        return replace(self._numbers, weights=self._weights, is_partial=not self._is_whole)

    def _weight(self, name: str, members: list[str]) -> WeightNumbers:
        def summary(of: Mapping[str, Sums]) -> Summary | None:
            parts = [of[member] for member in members if member in of]
            return together(parts).summary() if parts else None

        start = together([self._start[member] for member in members]).summary()
        step = min((self._trained[member] for member in members if member in self._trained), default=None)
        untrained = {
            member: self._after.get(member, self._start[member]) for member in members if member not in self._trained
        }
        after = summary(untrained) if self._after.keys() & untrained.keys() else None
        is_half, is_stuck = not self._halves.isdisjoint(members), not after and not self._stuck.isdisjoint(untrained)
        return WeightNumbers(
            name, start, is_half, step, summary(self._gradients), summary(self._updates), after, is_stuck
        )


def _groups(names: Iterable[str]) -> dict[str, list[str]]:
    steps = {name: name.split(".") for name in names}
    groups: dict[str, list[str]] = {}
    for depth in range(max(map(len, steps.values()), default=0), 0, -1):
        groups = {}
        for name, parts in steps.items():
            groups.setdefault(".".join(parts[:depth]), []).append(name)
        if len(groups) <= _MOST_WEIGHTS:
            break
    return groups


def _rate(rate: object) -> float | None:
    if isinstance(rate, Tensor) and rate.numel() == 1:
        rate = rate.item()
    return float(rate) if isinstance(rate, (int, float)) and abs(rate) < float("inf") else None


def _edited_by(optimizer: Optimizer) -> set[int]:
    """The ids of the parameters whose `.grad` is not what it got, as one kernel adds Nesterov's momentum to it."""
    edited = set()
    for group in optimizer.param_groups:
        if group.get("nesterov") and not group.get("weight_decay") and group.get("foreach") is not False:
            edited |= {id(one) for one in group["params"] if group.get("foreach") or not one.is_cpu}
    return edited


def _conditions(training: Training, inventory: Inventory, tape: Tape | None) -> Entries:
    loader = training.loader()
    if loader is None and tape:
        loader = tape.batch_sampler
    found: dict[str, Plain] = {
        "batch size": training.batch_size() or batch_size_of(loader),
        "shuffle": _shuffles(loader),
    }
    packages = {type(owned.module).__module__.partition(".")[0] for owned in inventory.modules.values()}
    for package in sorted({"torch", *packages} - {"__main__"}):
        version = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
        found[printable(package)] = printable(str(version))[:40] if isinstance(version, str) else None
    return tuple((name, value) for name, value in found.items() if value is not None)


def _shuffles(loader: object) -> bool | None:
    """Trainers wrap a sampler in others of their own. None for one that is not torch's."""
    for _ in range(4):
        fields = getattr(loader, "__dict__", {})
        if isinstance(loader, (RandomSampler, SequentialSampler)):
            return isinstance(loader, RandomSampler)
        if type(fields.get("shuffle")) is bool:
            return bool(fields["shuffle"])
        loader = next((fields[name] for name in _SAMPLERS if fields.get(name) is not None), None)
    return None
