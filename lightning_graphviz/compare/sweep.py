"""Groups the runs of a sweep by their graphs (docs/sweeps.md)."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..storage.files import Place
from ..storage.folders import natural
from ..storage.runs import Damage, SavedRun, find_runs, short_name
from ..values.errors import GraphError
from ..values.flat_settings import flat_settings, weight_subject
from ..values.graph import Capture
from ..values.run import Run
from ..values.settings import has_digest, with_digests
from . import Diff, diff
from .fingerprint_cache import FingerprintCache
from .settings.change import is_same_value

_MOST_TRIES = 3  # to find a group's twin; each takes a diff, so trying all would take quadratic time


class SweepRun(NamedTuple):
    """The fingerprint and the settings are those of its first capture that can be read."""

    name: str
    fingerprint: str
    warnings: int
    settings: dict[str, object] | None  # None if it has none stored
    changes_at: int | None  # the step of its first capture that has another graph
    damage: str  # why a later capture could not be read
    resumed_in: tuple[str, ...] = ()  # the other folders in which it goes on


@dataclass(eq=False)
class Group:
    example: Capture
    runs: list[SweepRun] = field(default_factory=list)
    diff: Diff | None = None  # from the largest group

    @property
    def fingerprint(self) -> str:
        """The most common one."""
        return self.example.fingerprint

    @property
    def warnings(self) -> int:
        """The most that one of its runs has."""
        return max(run.warnings for run in self.runs)


class Sweep(NamedTuple):
    groups: list[Group]  # by each run's first capture, and largest first
    damaged: dict[str, str]  # the runs that were passed over, with the cause
    damaged_files: list[Damage]  # of the other runs


def _is_whole(capture: Capture) -> bool:
    """One that a NaN called for, or that an exception ended, may lack a part of its batch."""
    return not (capture.observed and (capture.observed.alarm or capture.observed.cut_short))


def _later_change(run: Run, structures: FingerprintCache) -> int | None:
    """The step at which the graph is first known to differ."""
    for later in run.captures[1:]:
        if _is_whole(later) and not structures.are_same(run.captures[0], later):
            return later.step
    return None


def _later_damage(saved: SavedRun, damage: list[Damage]) -> str:
    later = [capture.file for capture in saved.captures[1:]]
    return next((f"{file.parent.name}: {reason}" for file, reason in damage if file in later), "")


def _resumed_in(saved: SavedRun, root: Place) -> tuple[str, ...]:
    homes = dict.fromkeys(short_name(capture.position.folder, root) for capture in saved.captures)
    return tuple(homes)[1:]


def _by_fingerprint(root: Place, saved_runs: list[SavedRun], progress: Callable[[int, int], None]) -> Sweep:
    structures = FingerprintCache()
    groups: dict[str, Group] = {}
    damaged, damaged_files = {}, []
    for done, saved in enumerate(saved_runs, 1):
        run, damage = saved.read()
        if run.captures:
            first = run.captures[0]
            row = SweepRun(
                name=saved.name(root),
                fingerprint=structures.fingerprint(first),
                warnings=len(run.warnings),
                settings=flat_settings(first),
                changes_at=_later_change(run, structures),
                damage=_later_damage(saved, damage),
                resumed_in=_resumed_in(saved, root),
            )
            groups.setdefault(row.fingerprint, Group(first)).runs.append(row)
            damaged_files += damage
        else:
            damaged[saved.name(root)] = damage[0].reason
        progress(done, len(saved_runs))
    return Sweep(_largest_first(list(groups.values())), damaged, damaged_files)


def _largest_first(groups: list[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: -len(group.runs))


def _compare_with_largest(groups: list[Group]) -> None:
    for group in groups:
        group.diff = None if group is groups[0] else diff(groups[0].example, group.example)


def _outline(group: Group) -> Hashable:
    """What groups with the same graph share: their parameters, and where they differ from the largest."""
    changes = () if group.diff is None else group.diff.changes
    parameters = frozenset((parameter.name, parameter.shape) for parameter in group.example.model.parameters)
    return parameters, frozenset((change.kind, change.subject) for change in changes)


def _messages(group: Group) -> set[str]:
    return set() if group.diff is None else {change.message for change in group.diff.changes}


def _twin(group: Group, candidates: list[Group]) -> Group | None:
    messages = _messages(group)
    likeliest = sorted(candidates, key=lambda other: _messages(other) != messages)[:_MOST_TRIES]
    return next((other for other in likeliest if diff(other.example, group.example).same), None)


def _with_twins_joined(groups: list[Group]) -> list[Group]:
    """Groups between which `diff` finds no change, such as a CPU's runs and a GPU's, become one."""
    largest, *others = groups
    kept = [largest]
    alike: defaultdict[Hashable, list[Group]] = defaultdict(list)
    for group in others:
        candidates = alike[_outline(group)]
        is_like_largest = group.diff is None or group.diff.same
        twin = largest if is_like_largest else _twin(group, candidates)
        if twin:
            twin.runs = sorted(twin.runs + group.runs, key=lambda run: natural(run.name))
        else:
            candidates.append(group)
            kept.append(group)
    return _largest_first(kept)


def sweep(logdir: str, progress: Callable[[int, int], None]) -> Sweep:
    root = Place(logdir)
    saved_runs = find_runs(root)
    if not saved_runs:
        raise GraphError(
            f"there is no run with a capture in {logdir}" if root.is_folder() else f"{logdir} is not a folder"
        )
    found = _by_fingerprint(root, saved_runs, progress)
    groups = found.groups
    if not groups:
        return found
    _compare_with_largest(groups)
    joined = _with_twins_joined(groups)
    if joined[0] is not groups[0]:
        _compare_with_largest(joined)
    return found._replace(groups=joined)


def varying_settings(groups: list[Group]) -> list[str]:
    """Those with several values, or that only some runs of a group have. Runs with none stored have no say.

    That a whole group lacks a setting follows from its graph, as when it has no dropout module.
    """
    values: dict[str, object] = {}
    varying: set[str] = set()
    every = [run.settings or {} for group in groups for run in group.runs]
    private = {subject for settings in every for subject, value in settings.items() if has_digest(value)}
    for group in groups:
        stored = [run.settings for run in group.runs if run.settings is not None]
        for settings in stored:
            for subject, stored_value in settings.items():
                value = with_digests(stored_value) if subject in private else stored_value
                if not is_same_value(values.setdefault(subject, value), value):
                    varying.add(subject)
            missing = settings.keys() ^ stored[0].keys()  # a weight is missing where it was not measured
            varying.update(subject for subject in missing if not subject.startswith(weight_subject("")))
    return [subject for subject in values if subject in varying]
