"""Which settings differ between two captures (docs/settings.md)."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ...values.graph import Capture
from ...values.settings import comparable
from ...values.text import listing
from ..pair import Pair
from .change import Found, SettingChange, gather, with_echoes
from .constants import constant_changes
from .memory import memory_notes
from .modules import ModulePairs
from .training import optimizer_changes, trainer_changes

__all__ = ["SettingChange", "compare_settings"]


class ComparedSettings(NamedTuple):
    changes: list[SettingChange]
    notes: list[str]


def compare_settings(old: Capture, new: Capture, names: Mapping[str, str], pairs: Sequence[Pair]) -> ComparedSettings:
    """`names` maps old paths to new ones, and `pairs` are the graphs that both sides have."""
    was, now = old.model.settings, new.model.settings
    notes = [*_not_compared(old, new), *memory_notes(pairs)]
    if was is None and now is None and not _is_from_training(old, new):  # graphs that were traced without a model
        constants = constant_changes(pairs, [])
        return ComparedSettings(gather(constants.settings), [*_may_be_data(constants.unmeasured), *notes])
    if was is None or now is None:
        return ComparedSettings([], notes)
    was, now = comparable([was, now])
    modules = ModulePairs(replace(old.model, settings=was), replace(new.model, settings=now), names, pairs)
    of_modules = modules.own_changes()
    constants = constant_changes(pairs, of_modules)
    found = [
        *modules.untold(of_modules),
        *modules.mode_changes(),
        *optimizer_changes(was, now),
        *trainer_changes(was, now),
        *constants.settings,
    ]
    changes = list(with_echoes(found, list(modules.hyperparameter_changes())))
    return ComparedSettings(changes, [*_may_be_data(constants.unmeasured), *notes])


def _may_be_data(constants: Sequence[Found]) -> Iterator[str]:
    if constants:
        yield f"may be data, not a setting: {listing(change.message for change in gather(constants))}"


def _not_compared(old: Capture, new: Capture) -> Iterator[str]:
    was, now = old.model.settings, new.model.settings
    if was is None and now is None:
        if _is_from_training(old, new):
            yield "settings were not compared, as neither side has any stored"
    elif was is None or now is None:
        yield f"settings were not compared, as the {'second' if was else 'first'} side has none stored"
    elif (was.optimizers is None) != (now.optimizers is None):
        side = "first" if was.optimizers is None else "second"
        yield f"optimizers' settings were not compared, as the {side} side has none stored"


def _is_from_training(*captures: Capture) -> bool:
    return any(capture.model.optimizers is not None for capture in captures)
