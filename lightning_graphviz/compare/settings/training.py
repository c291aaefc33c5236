"""The changed settings of optimizers, their schedulers and the trainer."""

from collections.abc import Iterator

from ...values.flat_settings import group_owner, scheduler_names, scheduler_owner
from ...values.settings import OptimizerSettings, Settings
from .change import Found, differing


def trainer_changes(old: Settings, new: Settings) -> Iterator[Found]:
    return (Found("", "", *change) for change in differing(old.trainer, new.trainer))


def optimizer_changes(old: Settings, new: Settings) -> Iterator[Found]:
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
    by_class: dict[str, list[OptimizerSettings]] = {}
    for optimizer in optimizers:
        by_class.setdefault(optimizer.kind, []).append(optimizer)
    return {kind: found[0] for kind, found in by_class.items() if len(found) == 1}


def _group_changes(old: OptimizerSettings, new: OptimizerSettings) -> Iterator[Found]:
    groups: dict[tuple[str, object, object], list[int]] = {}
    for index, (was, now) in enumerate(zip(old.groups, new.groups)):
        for change in differing(was, now):
            groups.setdefault(change, []).append(index)
    return (Found("", group_owner(new, indices), *change) for change, indices in groups.items())


def _regrouping(old: OptimizerSettings, new: OptimizerSettings) -> Iterator[Found]:
    """No group has a partner, so each name is compared by the values that it takes in any."""
    yield Found("", new.name, "parameter groups", len(old.groups), len(new.groups))
    was, now = _values_by_name(old), _values_by_name(new)
    for name in now:
        if name in was and set(was[name]) != set(now[name]):
            before, after = (values[0] if len(values) == 1 else tuple(values) for values in (was[name], now[name]))
            yield Found("", new.name, name, before, after)


def _values_by_name(optimizer: OptimizerSettings) -> dict[str, list[object]]:
    values: dict[str, dict[object, None]] = {}
    for group in optimizer.groups:
        for name, value in group:
            values.setdefault(name, {})[value] = None
    return {name: list(found) for name, found in values.items()}


def _scheduler_changes(old: OptimizerSettings, new: OptimizerSettings) -> Iterator[Found]:
    if (before := scheduler_names(old)) != (after := scheduler_names(new)):
        yield Found("", new.name, "scheduler", before, after)
        return
    for was, now in zip(old.schedulers or (), new.schedulers or ()):
        yield from (Found("", scheduler_owner(new, now), *change) for change in differing(was.entries, now.entries))
