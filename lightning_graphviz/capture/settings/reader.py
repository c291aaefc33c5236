"""Reads all the settings of a training run. Those of optimizers are without what schedulers have made of them since."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from msgspec.structs import replace
from torch import Tensor
from torch.optim import Optimizer

from ...values.settings import Entries, OptimizerSettings, Scheduler, Settings
from ...values.text import printable
from .. import private
from ..events import Training
from ..inventory import Inventory
from ..optimizers import optimizer_names
from .modules import init_arguments, read_model, torchs_arguments
from .plain import entries


class SettingsReader:
    """One for each run."""

    def __init__(self) -> None:
        self._optimizers = _OptimizerReader()

    def read(self, training: Training, inventory: Inventory) -> Settings:
        options = training.options()
        trainer = entries(options.items(), len(options), public_keys=True)
        return replace(read_model(inventory), optimizers=self.of_optimizers(training), trainer=trainer)

    def of_optimizers(self, training: Training) -> tuple[OptimizerSettings, ...] | None:
        """A strategy's own optimizer may show no groups."""
        optimizers = training.optimizers
        if optimizers is None or not all(hasattr(optimizer, "param_groups") for optimizer in optimizers):
            return None
        schedulers, names = training.schedulers(), optimizer_names(optimizers)
        return tuple(self._optimizers.read(name, optimizer, schedulers) for name, optimizer in zip(names, optimizers))


_MOST_ENTRIES = 32  # of a group or a scheduler
_MOST_GROUPS = 1_000
_MOST_SCHEDULERS = 16

_KERNEL_CHOICES = ("foreach", "fused", "capturable")  # trainers make them by the device
_NOT_OF_A_GROUP = frozenset({"params", "param_names", "initial_lr", "step", *_KERNEL_CHOICES})
_NOT_OF_A_SCHEDULER = frozenset({"optimizer", "verbose", "schedulers", "num_training_steps"})  # the last is the data's


class _OptimizerReader:
    """One for each run. A group is read when it is first seen, as loops also move its rate by hand."""

    def __init__(self) -> None:
        self._groups: WeakKeyDictionary[Optimizer, list[Entries]] = WeakKeyDictionary()

    def read(self, name: str, optimizer: Optimizer, schedulers: Sequence[object] | None) -> OptimizerSettings:
        """`schedulers` are those of any optimizer, or None if they are unknown."""
        own = None if schedulers is None else _schedulers_of(optimizer, schedulers)
        return OptimizerSettings(printable(name), printable(type(optimizer).__name__), self._groups_of(optimizer), own)

    def _groups_of(self, optimizer: Optimizer) -> tuple[Entries, ...]:
        known = self._groups.setdefault(optimizer, [])
        public = torchs_arguments(type(optimizer))
        known += (_read_group(group, public) for group in optimizer.param_groups[len(known) : _MOST_GROUPS])
        return tuple(known[: len(optimizer.param_groups)])


def _read_group(group: dict[str, Any], public: set[str]) -> Entries:
    values = {name: value for name, value in group.items() if name not in _NOT_OF_A_GROUP}
    if "initial_lr" in group:
        values["lr"] = group["initial_lr"]
    if "max_momentum" in group:  # a scheduler cycles it
        values.pop("momentum", None)
        if "betas" in values:
            values["beta2"] = values.pop("betas")[1]
    if type(rate := values.get("lr")) is Tensor and rate.is_cpu and rate.numel() == 1:
        values["lr"] = rate.item()
    return entries(values.items(), _MOST_ENTRIES, public)


def _fields(scheduler: object) -> dict[str, Any]:
    return getattr(scheduler, "__dict__", {})


def _schedulers_of(optimizer: Optimizer, schedulers: Sequence[object]) -> tuple[Scheduler, ...]:
    """A wrapper shares its groups with the optimizer that it wraps."""
    own = [
        scheduler
        for scheduler in schedulers
        if getattr(_fields(scheduler).get("optimizer"), "param_groups", None) is optimizer.param_groups
    ]
    inner = {id(part) for scheduler in own for part in private.scheduler_parts(scheduler)}
    found = sorted((one for one in own if id(one) not in inner), key=lambda one: type(one).__name__)
    for scheduler in found:
        found += private.scheduler_parts(scheduler)[: max(0, _MOST_SCHEDULERS - len(found))]
    return tuple(map(_read_scheduler, found))


def _read_scheduler(scheduler: object) -> Scheduler:
    kind = type(scheduler)
    return Scheduler(printable(kind.__name__), entries(_arguments(scheduler), _MOST_ENTRIES, torchs_arguments(kind)))


def _arguments(scheduler: object) -> Iterator[tuple[str, object]]:
    """What it kept of its arguments. All else is its progress."""
    fields = _fields(scheduler)
    for name in dict.fromkeys(init_arguments(type(scheduler))):
        kept = next((fields[key] for key in (name, f"_{name}", f"{name}s") if key in fields), ...)
        if name == "lr_lambda" and type(kept) is list and kept and type(kept[0]) is partial:
            yield from _of_partial(kept[0])
        elif name not in _NOT_OF_A_SCHEDULER:
            yield name, sorted(kept.elements()) if type(kept) is Counter else kept


def _of_partial(schedule: "partial[object]") -> Iterator[tuple[str, object]]:
    """Each schedule of Transformers is a LambdaLR of such a function."""
    yield "lr_lambda", getattr(schedule.func, "__name__", None)
    yield from ((name, value) for name, value in schedule.keywords.items() if name not in _NOT_OF_A_SCHEDULER)
