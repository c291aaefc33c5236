"""A changed setting, its wording, and how the same change in many places becomes one."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...values import paths
from ...values.flat_settings import module_subject, setting_texts
from ...values.settings import Entries
from ...values.text import listing
from ..grouping import grouped


class SettingChange(NamedTuple):
    subject: str
    before: object  # plain data; None also if that side does not have it
    after: object

    @property
    def message(self) -> str:
        before, after = setting_texts([self.before, self.after])
        return f"{self.subject}: {before} → {after}"


class Found(NamedTuple):
    """One changed setting in one place."""

    path: str  # of its module, in the new model; empty for the model itself, or if it is no module's
    owner: str  # the module's class, the op or the optimizer
    name: str
    before: object
    after: object

    @property
    def values(self) -> tuple[object, object]:
        return scalar_if_uniform(self.before), scalar_if_uniform(self.after)


def scalar_if_uniform(value: object) -> object:
    """A kernel of `(3, 3)` is one of `3`."""
    return value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value


def is_same_value(one: object, other: object) -> bool:
    """`3` is `(3, 3)`, but `(3, 3)` is not `(3, 3, 3)`."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return one == other
    return scalar_if_uniform(one) == scalar_if_uniform(other)


def differing(was: Entries, now: Entries) -> Iterator[tuple[str, object, object]]:
    """Of the names that both have: another version of a library may have more."""
    old = dict(was)
    return ((name, old[name], value) for name, value in now if name in old and not is_same_value(old[name], value))


def gather(found: Iterable[Found]) -> list[SettingChange]:
    return [_as_one(group) for group in _groups(found)]


def _groups(found: Iterable[Found]) -> list[list[Found]]:
    return list(grouped(((bool(one.path), one.owner, one.name, one.before, one.after), one) for one in found).values())


def _as_one(group: Sequence[Found]) -> SettingChange:
    first = group[0]
    subject = module_subject(paths.summary(one.path for one in group), first.owner, first.name)
    return SettingChange(subject, first.before, first.after)


def with_echoes(found: Iterable[Found], hyperparameters: Sequence[Found]) -> Iterator[SettingChange]:
    """A hyperparameter and the settings that took its value are one change: `hparams.lr (Adam lr)`."""
    groups = _groups(found)
    by_values = grouped((group[0].values, group) for group in groups)
    told: set[int] = set()
    for source in hyperparameters:
        alike = by_values.get(source.values, [])
        rivals = [other for other in hyperparameters if other.values == source.values] if alike else []
        echoes = [group for group in alike if id(group) not in told and _echoes(group[0], source, len(rivals) == 1)]
        told.update(map(id, echoes))
        also = f" ({listing(_as_one(group).subject for group in echoes)})" if echoes else ""
        yield SettingChange(source.name + also, source.before, source.after)
    yield from (_as_one(group) for group in groups if id(group) not in told)


def _echoes(setting: Found, hyperparameter: Found, is_only_source: bool) -> bool:
    """Flags and counts have the same values by chance, so they must have the same name too."""
    has_float = any(isinstance(value, float) for value in setting.values)
    return (has_float and is_only_source) or setting.name == hyperparameter.name.rpartition(".")[2]
