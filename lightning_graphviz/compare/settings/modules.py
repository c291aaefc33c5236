"""The changed settings, modes and hyperparameters of the modules that both models have."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

from ...values import paths
from ...values.flat_settings import MODE, by_module, mode_of
from ...values.graph import Model
from ...values.ops import Role, role_of
from ...values.settings import Plain
from ..pair import Pair
from .change import Found, differing, scalar_if_uniform

_CHOOSE_PARAMETERS = frozenset({"bias", "affine", "elementwise_affine"})


class ModulePairs:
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

    def own_changes(self) -> list[Found]:
        """In the new model's order."""
        old_paths = {b: a for a, b in self._paths.items()}
        return [
            Found(path, self._kinds[path], *change)
            for path, now in self._now.items()
            if path in old_paths and (was := self._was[old_paths[path]]).entries != now.entries
            for change in differing(was.entries, now.entries)
        ]

    def untold(self, changes: Sequence[Found]) -> Iterator[Found]:
        """Those that no change of a parameter's shape, or of an op's attribute, tells already."""
        return (change for change in changes if not self._is_told(change))

    def _is_told(self, change: Found) -> bool:
        told = self._told.get(change.path, set())
        if change.name in told or change.values in told:
            return True
        if change.name in _CHOOSE_PARAMETERS:
            return isinstance(change.after, bool)
        before, after = change.before, change.after
        if isinstance(before, tuple) and isinstance(after, tuple) and len(before) == len(after):
            return all(a == b or (a, b) in told for a, b in zip(before, after))
        return False

    @cached_property
    def _told(self) -> dict[str, set[object]]:
        """By module: the old and new values that changed in its structure, and the names of its ops' attributes."""
        told: dict[str, set[object]] = {}
        for path, sizes in self._resized():
            for module in (*paths.lineage(path), ""):
                told.setdefault(module, set()).update(sizes)
        for path, name, before, after in self._changed_attributes():
            told.setdefault(path, set()).update((name, (scalar_if_uniform(before), scalar_if_uniform(after))))
        return told

    def _resized(self) -> Iterator[tuple[str, list[tuple[object, object]]]]:
        shapes = {parameter.name: parameter.shape for parameter in self._new.parameters}
        for parameter in self._old.parameters:
            name = self._names.get(parameter.name, "")
            if parameter.shape != (shape := shapes.get(name)):
                yield name, [(a, b) for a, b in zip(parameter.shape or (), shape or ()) if a != b]

    def _changed_attributes(self) -> Iterator[tuple[str, str, object, object]]:
        for pair in self._pairs:
            for a, b in pair.unlike:
                if (was := pair.old.nodes[a].attrs) != (now := pair.new.nodes[b].attrs):
                    for name, before, after in differing(was, now):
                        if role_of(pair.new.labels[b], name) is Role.STRUCTURE:
                            yield pair.new.path(b), name, before, after

    def mode_changes(self) -> Iterator[Found]:
        """`eval()` sets a whole subtree, so each is told by its top."""
        if all(self._was[a].training == self._now[b].training for a, b in self._paths.items()):
            return
        modes = {b: (mode_of(self._was[a]), mode_of(self._now[b])) for a, b in self._paths.items()}
        for change in (("train", "eval"), ("eval", "train")):
            chosen = [path for path, mode in modes.items() if mode == change]
            others = [path for path, mode in modes.items() if mode != change]
            tops = [""] if chosen and not others else paths.cover(chosen, others)
            yield from (Found(top, "" if top else "model", MODE, *change) for top in tops)

    def hyperparameter_changes(self) -> Iterator[Found]:
        """Of the configs that both have."""
        old, new = _configs(self._old), _configs(self._new)
        for (owner, name), was in old.items():
            if owner in self._paths and (now := new.get((self._paths[owner], name))) is not None:
                config = paths.join(self._paths[owner], name)
                keys = (key for key in now | was if was.get(key) != now.get(key))
                yield from (Found("", "", f"{config}.{key}", was.get(key), now.get(key)) for key in keys)


def _configs(model: Model) -> dict[tuple[str, str], dict[str, Plain]]:
    """By the module that holds each, and its name there."""
    modules = dict(model.modules)
    configs: dict[tuple[str, str], dict[str, Plain]] = {}
    for path, value in model.settings.hyperparameters if model.settings else ():
        owner = next((step for step in paths.lineage(path) if step in modules), "")
        name, _, key = paths.relative(path, owner).partition(".")
        configs.setdefault((owner, name), {})[key] = value
    return configs
