"""Which settings differ between two captures (docs/reference/comparing.md)."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from ..values import paths
from ..values.flat_settings import (
    MODE,
    LocalChange,
    by_module,
    differing,
    group_owner,
    in_common_terms,
    mode_of,
    module_subject,
    one_or_all,
    scalar_if_uniform,
    scheduler_names,
    scheduler_owner,
)
from ..values.graph import Capture, Model
from ..values.ops import Role, role_of
from ..values.settings import OptimizerSettings, Plain, Settings, safe_name
from ..values.text import listing
from .constants import constant_changes
from .grouping import grouped
from .pair import Pair
from .result import SettingChange


def compare_settings(
    old: Capture, new: Capture, names: Mapping[str, str], pairs: Sequence[Pair]
) -> tuple[dict[SettingChange, list[LocalChange]], list[str]]:
    """The changes with their places, and notes.

    `names` maps old paths to new ones, and `pairs` are the graphs that both sides have."""
    was, now = old.model.settings, new.model.settings
    if was is None and now is None and not _is_from_training(old, new):
        was = now = Settings()  # graphs that were traced without a model still have constants
    notes = list(_not_compared(was, now))
    if was is None or now is None:
        return {}, notes
    modules = _ModulePairs(old.model, new.model, names, pairs)
    of_modules = modules.own_changes()
    constants, unmeasured = constant_changes(pairs, of_modules)
    if unmeasured:
        messages = (change.message for change, _ in _gather(unmeasured))
        notes.insert(0, f"may be data, not a setting: {listing(messages)}")
    found = [change for change in of_modules if not modules.is_told(change)]
    found += modules.mode_changes()
    found += _optimizer_changes(was, now)
    found += [LocalChange("", "", *change) for change in differing(was.trainer, now.trainer)]
    return _with_echoes(_gather(found + constants), list(modules.hyperparameter_changes())), notes


def _gather(found: Iterable[LocalChange]) -> list[tuple[SettingChange, list[LocalChange]]]:
    """The same change in many modules is one."""
    gathered = []
    for alike in grouped((one._replace(path="any" if one.path else ""), one) for one in found).values():
        first = alike[0]
        subject = module_subject(paths.summary(one.path for one in alike), first.owner, first.name)
        gathered.append((SettingChange(subject, first.before, first.after), alike))
    return gathered


def _with_echoes(
    gathered: list[tuple[SettingChange, list[LocalChange]]], hyperparameters: Sequence[LocalChange]
) -> dict[SettingChange, list[LocalChange]]:
    """A hyperparameter and the settings that took its value are one change: `hparams.lr (Adam lr)`."""
    sources = Counter(source.values for source in hyperparameters)
    by_values = grouped((places[0].values, at) for at, (_, places) in enumerate(gathered))
    untold = dict(enumerate(change for change, _ in gathered))
    changes = {}
    for source in hyperparameters:
        # Flags and counts have the same values by chance, so they must have the same name too.
        is_telling = sources[source.values] == 1 and any(isinstance(value, float) for value in source.values)
        echoes, places = [], [source]
        for at in by_values.get(source.values, ()):
            if at in untold and (is_telling or gathered[at][1][0].name == source.name.rpartition(".")[2]):
                echoes.append(untold.pop(at).subject)
                places += gathered[at][1]
        subject = f"{source.name} ({listing(echoes)})" if echoes else source.name
        changes[SettingChange(subject, source.before, source.after)] = places
    return changes | dict(gathered[at] for at in untold)


def _not_compared(was: Settings | None, now: Settings | None) -> Iterator[str]:
    if was is None and now is None:
        yield "settings were not compared, as neither side has any stored"
    elif was is None or now is None:
        yield f"settings were not compared, as the {'second' if was else 'first'} side has none stored"
    elif (was.optimizers is None) != (now.optimizers is None):
        side = "first" if was.optimizers is None else "second"
        yield f"optimizers' settings were not compared, as the {side} side has none stored"


def _is_from_training(*captures: Capture) -> bool:
    return any(capture.model.optimizers is not None for capture in captures)


_CHOOSE_PARAMETERS = frozenset({"bias", "affine", "elementwise_affine"})


class _ModulePairs:
    """A module that was added, removed or replaced by another class is in no pair."""

    def __init__(self, old: Model, new: Model, names: Mapping[str, str], pairs: Sequence[Pair]) -> None:
        self._old, self._new, self._names, self._pairs = old, new, names, pairs
        self._was, self._now = by_module(old), by_module(new)
        self._kinds, old_kinds = dict(new.modules), dict(old.modules)
        paired = {a: b for a, b in {"": "", **names}.items() if a in self._was and b in self._now}
        if len(paired) < min(len(self._was), len(self._now)):
            paired |= self._paired_by_ops(paired)
        # A script's own class may be renamed, and it is still the model.
        self._paths = {a: b for a, b in paired.items() if old_kinds[a] == self._kinds[b] or not (a or b)}

    def _paired_by_ops(self, paired: Mapping[str, str]) -> dict[str, str]:
        """Modules without parameters that were renamed."""
        old, new = self._was.keys() - paired.keys(), self._now.keys() - paired.values()
        found = ((pair.old.path(a), pair.new.path(b)) for pair in self._pairs for a, b in pair.pairs.items())
        return {a: b for a, b in found if a in old and b in new}

    def own_changes(self) -> list[LocalChange]:
        """In the new model's order."""
        old_paths = {b: a for a, b in self._paths.items()}
        changes = []
        for path, now in self._now.items():
            if path in old_paths:
                for change in differing(self._was[old_paths[path]].entries, now.entries):
                    changes.append(LocalChange(path, self._kinds[path], *change))
        return changes

    def is_told(self, change: LocalChange) -> bool:
        """Does a change of a parameter's shape, or of an op's attribute, tell it already?"""
        told = self._told[change.path]
        if change.name in told or change.values in told:
            return True
        if change.name in _CHOOSE_PARAMETERS:
            return isinstance(change.after, bool)
        before, after = change.before, change.after
        if isinstance(before, tuple) and isinstance(after, tuple) and len(before) == len(after):
            return all(a == b or (a, b) in told for a, b in zip(before, after))
        return False

    @cached_property
    def _told(self) -> defaultdict[str, set[object]]:
        """By module: the old and new values that changed in its structure, and the names of its ops' attributes."""
        told: defaultdict[str, set[object]] = defaultdict(set)
        shapes = {parameter.name: parameter.shape for parameter in self._new.parameters}
        for parameter in self._old.parameters:
            twin = self._names.get(parameter.name, "")
            if sizes := [(a, b) for a, b in zip(parameter.shape or (), shapes.get(twin) or ()) if a != b]:
                for module in (*paths.lineage(twin), ""):
                    told[module].update(sizes)
        for pair in self._pairs:
            for a, b in pair.unlike:
                for name, before, after in differing(pair.old.nodes[a].attrs, pair.new.nodes[b].attrs):
                    if role_of(pair.new.labels[b], name) is Role.STRUCTURE:
                        told[pair.new.path(b)] |= {name, (scalar_if_uniform(before), scalar_if_uniform(after))}
        return told

    def mode_changes(self) -> Iterator[LocalChange]:
        """`eval()` sets a whole subtree, so each is told by its top."""
        if all(self._was[a].training == self._now[b].training for a, b in self._paths.items()):
            return
        modes = {b: (mode_of(self._was[a]), mode_of(self._now[b])) for a, b in self._paths.items()}
        for change in (("train", "eval"), ("eval", "train")):
            chosen = [path for path, mode in modes.items() if mode == change]
            others = [path for path, mode in modes.items() if mode != change]
            tops = [""] if chosen and not others else paths.cover(chosen, others)
            yield from (LocalChange(top, "" if top else "model", MODE, *change) for top in tops)

    def hyperparameter_changes(self) -> Iterator[LocalChange]:
        """Of the configs that both have."""
        new = _configs(self._new)
        for (owner, name), entries in _configs(self._old).items():
            twin = self._paths.get(owner)
            if twin is None or (twin, name) not in new:
                continue
            was, now = in_common_terms([entries, new[twin, name]])
            for key in now | was:
                if was.get(key) != now.get(key):
                    yield LocalChange("", "", paths.join(twin, key), was.get(key), now.get(key))


def _configs(model: Model) -> dict[tuple[str, str], dict[str, Plain]]:
    """By the module that holds each, and its name there."""
    modules = dict(model.modules)
    configs: dict[tuple[str, str], dict[str, Plain]] = {}
    for path, value in model.settings.hyperparameters if model.settings else ():
        owner = paths.nearest(path, modules)
        key = safe_name(paths.relative(path, owner))
        configs.setdefault((owner, key.partition(".")[0]), {})[key] = value
    return configs


def _optimizer_changes(old: Settings, new: Settings) -> Iterator[LocalChange]:
    """By position. If one came or went, only those whose class leaves no doubt are compared."""
    was, now = old.optimizers or (), new.optimizers or ()
    pairs = list(zip(was, now))
    if len(was) != len(now):
        before, after = _alone_of_their_class(was), _alone_of_their_class(now)
        pairs = [(before[kind], optimizer) for kind, optimizer in after.items() if kind in before]
    for a, b in pairs:
        yield from _group_changes(a, b) if len(a.groups) == len(b.groups) else _regrouping(a, b)
        if a.schedulers is not None and b.schedulers is not None:
            yield from _scheduler_changes(a, b)


def _alone_of_their_class(optimizers: tuple[OptimizerSettings, ...]) -> dict[str, OptimizerSettings]:
    counts = Counter(optimizer.kind for optimizer in optimizers)
    return {optimizer.kind: optimizer for optimizer in optimizers if counts[optimizer.kind] == 1}


def _group_changes(old: OptimizerSettings, new: OptimizerSettings) -> Iterator[LocalChange]:
    groups: dict[tuple[str, object, object], list[int]] = {}
    for index, (was, now) in enumerate(zip(old.groups, new.groups)):
        for change in differing(was, now):
            groups.setdefault(change, []).append(index)
    return (LocalChange("", group_owner(new, indices), *change) for change, indices in groups.items())


def _regrouping(old: OptimizerSettings, new: OptimizerSettings) -> Iterator[LocalChange]:
    """No group has a partner, so each name is compared by the values that it takes in any."""
    yield LocalChange("", new.name, "parameter groups", len(old.groups), len(new.groups))
    groups = in_common_terms([dict(group) for group in (*old.groups, *new.groups)])
    was = grouped(entry for group in groups[: len(old.groups)] for entry in group.items())
    now = grouped(entry for group in groups[len(old.groups) :] for entry in group.items())
    for name in now:
        if name in was and set(was[name]) != set(now[name]):
            yield LocalChange("", new.name, name, one_or_all(was[name]), one_or_all(now[name]))


def _scheduler_changes(old: OptimizerSettings, new: OptimizerSettings) -> Iterator[LocalChange]:
    if (before := scheduler_names(old)) != (after := scheduler_names(new)):
        yield LocalChange("", new.name, "scheduler", before, after)
        return
    for was, now in zip(old.schedulers or (), new.schedulers or ()):
        yield from (
            LocalChange("", scheduler_owner(new, now), *change) for change in differing(was.entries, now.entries)
        )
