"""Groups a sweep's runs by their graphs, and compares each group's numbers (docs/reference/commands.md)."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from ..storage.files import Place
from ..storage.folders import natural
from ..storage.runs import Damage, SavedRun, find_runs, short_name
from ..values.errors import GraphError
from ..values.fingerprint import digest
from ..values.flat_settings import flat_settings, in_common_terms, is_same_value, weight_subject
from ..values.graph import Capture
from ..values.opaque import opaque_ops
from ..values.regions import splice
from ..values.run import Run
from . import Diff, diff
from .grouping import grouped
from .numbers import NumbersDiff, compare_numbers, why_not_comparable


def _all_but_figures(capture: Capture) -> bytes:
    """All that a fingerprint depends on and more, yet without what a sweep's runs differ in."""
    graphs = [
        (
            graph.exact,
            graph.regions,
            [node if node.constant is None else replace(node, constant=None) for node in graph.nodes],
        )
        for graph in capture.graphs
    ]
    parameters = [replace(parameter, gradient=None) for parameter in capture.model.parameters]
    return digest([msgspec.json.encode((graphs, parameters, capture.model.optimizers))])


def _parameters(capture: Capture) -> Hashable:
    """`diff` finds a change wherever these differ, so it need not be asked."""
    return frozenset((parameter.name, parameter.shape) for parameter in capture.model.parameters)


class Structure(NamedTuple):
    """Captures that agree in it are the same to `diff`."""

    fingerprint: str
    of_regions: tuple[str, ...]  # the fingerprints with the ops of compiled and checkpointed code


class FingerprintCache:
    """Most runs of a sweep repeat a graph node for node. Seeing that takes a tenth of a fingerprint's time."""

    def __init__(self) -> None:
        self._structures: dict[bytes, Structure] = {}
        self._same: dict[tuple[Structure, Structure], bool] = {}

    def structure(self, capture: Capture) -> Structure:
        key = _all_but_figures(capture)
        if key not in self._structures:
            of_regions = tuple(splice(graph).graph.fingerprint for graph in capture.graphs if graph.regions)
            self._structures[key] = Structure(capture.fingerprint, of_regions)
        return self._structures[key]

    def are_same(self, a: Capture, b: Capture) -> bool:
        """Fingerprints may differ where the graphs do not, as by a device's kernels."""
        if _parameters(a) != _parameters(b):
            return False
        pair = self.structure(a), self.structure(b)
        if pair not in self._same:
            self._same[pair] = pair[0] == pair[1] or diff(a, b).same
        return self._same[pair]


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
    compared_with: str = ""  # the first run of its group and rank that has numbers; empty for that one
    numbers: NumbersDiff | None = None  # None if they were not compared
    obstacle: str = ""  # why they could not be


@dataclass(eq=False)
class Group:
    example: Capture
    runs: list[SweepRun] = field(default_factory=list)
    _diffs: dict[Group, Diff] = field(default_factory=dict)
    _firsts: dict[int, tuple[str, Capture]] = field(default_factory=dict)  # by rank, with its run's name

    @property
    def fingerprint(self) -> str:
        """The most common one."""
        return self.example.fingerprint

    @property
    def warnings(self) -> int:
        """The most that one of its runs has."""
        return max(run.warnings for run in self.runs)

    def diff_from(self, other: Group) -> Diff:
        """Made only on demand, as it takes longer than reading a run."""
        if other not in self._diffs:
            self._diffs[other] = diff(other.example, self.example)
        return self._diffs[other]

    def add(self, run: SweepRun, capture: Capture) -> None:
        """`capture` is the run's first, completed. It is not kept, as a sweep may have thousands."""
        if capture.numbers is None:
            self.runs.append(run._replace(obstacle="it has none stored"))
            return
        name, first = self._firsts.setdefault(capture.rank, (run.name, capture))
        if first is not capture:
            obstacle = why_not_comparable(first, capture)
            numbers = None if obstacle else _compare_numbers(first, capture)
            run = run._replace(compared_with=name, numbers=numbers, obstacle=obstacle)
        self.runs.append(run)


def _compare_numbers(first: Capture, other: Capture) -> NumbersDiff:
    """Their modules have the same names, so nothing is matched unless an op of the backward pass is to be named."""
    numbers = compare_numbers(first, other, names={}, pairs=(), changes=(), settings={})
    if numbers.parted and numbers.parted.stage == "backward":
        numbers = diff(first, other).numbers
    return dataclasses.replace(numbers, distances=dict)  # which would keep both captures


class Sweep(NamedTuple):
    groups: list[Group]  # by each run's first capture, and largest first
    damaged: dict[str, str]  # the runs that were passed over, with the cause
    damaged_files: list[Damage]  # of the other runs

    @property
    def runs(self) -> list[SweepRun]:
        return [run for group in self.groups for run in group.runs]


def _later_change(run: Run, fingerprints: FingerprintCache) -> int | None:
    """The step at which the graph is first known to differ. A partial capture may only lack a part of its batch."""
    for later in run.captures[1:]:
        if not later.is_partial and not fingerprints.are_same(run.captures[0], later):
            return later.step
    return None


def _row(
    saved: SavedRun, run: Run, damage: list[Damage], root: Place, fingerprint: str, changes_at: int | None
) -> SweepRun:
    later_files = [capture.file for capture in saved.captures[1:]]
    reasons = [f"{file.parent.name}: {reason}" for file, reason in damage if file in later_files]
    folders = dict.fromkeys(short_name(capture.position.folder, root) for capture in saved.captures)
    return SweepRun(
        name=saved.name(root),
        fingerprint=fingerprint,
        warnings=len(run.warnings),
        settings=flat_settings(run.captures[0]),
        changes_at=changes_at,
        damage=reasons[0] if reasons else "",
        resumed_in=tuple(folders)[1:],
    )


def _largest_first(groups: list[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: -len(group.runs))


def _changes(group: Group, largest: Group) -> frozenset[tuple[str, str]]:
    return frozenset((change.kind, change.subject) for change in group.diff_from(largest).changes)


def _twin(group: Group, candidates: list[Group], largest: Group) -> Group | None:
    """The likeliest are those that differ from the largest in the same words."""

    def messages(one: Group) -> set[str]:
        return {change.message for change in one.diff_from(largest).changes}

    likeliest = sorted(candidates, key=lambda other: messages(other) != messages(group))[:_MOST_TRIES]
    return next((other for other in likeliest if group.diff_from(other).same), None)


def _hides_ops(group: Group) -> bool:
    return any(len(opaque_ops(graph)) > len(graph.regions) for graph in group.example.graphs)


def _twins_among(groups: list[Group]) -> list[list[Group]]:
    """Those between which `diff` finds no change, such as a CPU's runs and a GPU's. Each list has its largest first."""
    if len(groups) == 1:
        return [groups]
    # A group whose ops are hidden is like all that differ only there, and must not draw those together.
    largest, *others = sorted(_largest_first(groups), key=_hides_ops)
    twins = {largest: [largest]}
    alike: defaultdict[Hashable, list[Group]] = defaultdict(list)
    for group in others:
        candidates = alike[_changes(group, largest)]
        twin = _twin(group, candidates, largest) if group.diff_from(largest) else largest
        if twin:
            twins[twin].append(group)
        else:
            candidates.append(group)
            twins[group] = [group]
    return list(twins.values())


def _joined(twins: list[Group], saved_runs: Mapping[str, SavedRun]) -> Group:
    """Its runs are read again, as they now have another first run to be compared with."""
    joined = Group(twins[0].example)
    for row in sorted((row for twin in twins for row in twin.runs), key=lambda row: natural(row.name)):
        run, _ = saved_runs[row.name].read()
        joined.add(row._replace(compared_with="", numbers=None, obstacle=""), run.completed(run.captures[0]))
    return joined


def _with_twins_joined(groups: list[Group], saved_runs: Mapping[str, SavedRun]) -> list[Group]:
    kept = []
    for alike in grouped((_parameters(group.example), group) for group in groups).values():
        kept += [_joined(twins, saved_runs) if len(twins) > 1 else twins[0] for twins in _twins_among(alike)]
    return _largest_first(sorted(kept, key=lambda group: natural(group.runs[0].name)))


def sweep(logdir: str, progress: Callable[[int, int], None]) -> Sweep:
    root = Place(logdir)
    saved_runs = find_runs(root)
    if not saved_runs:
        raise GraphError(
            f"there is no run with a capture in {logdir}" if root.is_folder() else f"{logdir} is not a folder"
        )
    fingerprints = FingerprintCache()
    groups: dict[Structure, Group] = {}
    damaged, damaged_files = {}, []
    for done, saved in enumerate(saved_runs, 1):
        run, damage = saved.read()
        if run.captures:
            first = run.completed(run.captures[0])
            structure = fingerprints.structure(first)
            row = _row(saved, run, damage, root, structure.fingerprint, _later_change(run, fingerprints))
            groups.setdefault(structure, Group(first)).add(row, first)
            damaged_files += damage
        else:
            damaged[saved.name(root)] = damage[0].reason
        progress(done, len(saved_runs))
    by_name = {saved.name(root): saved for saved in saved_runs}
    return Sweep(_with_twins_joined(list(groups.values()), by_name), damaged, damaged_files)


def varying_settings(groups: list[Group]) -> list[str]:
    """Those with several values, or that only some runs of a group have. Runs with none stored have no say.

    That a whole group lacks a setting follows from its graph, as when it has no dropout module.
    """
    stored = [(group, run.settings) for group in groups for run in group.runs if run.settings is not None]
    values: dict[str, object] = {}
    first_of: dict[Group, dict[str, object]] = {}
    varying: set[str] = set()
    for (group, _), settings in zip(stored, in_common_terms([settings for _, settings in stored])):
        for subject, value in settings.items():
            if not is_same_value(values.setdefault(subject, value), value):
                varying.add(subject)
        missing = settings.keys() ^ first_of.setdefault(group, settings).keys()
        for subject in missing:
            may_be_unknown = subject.startswith(weight_subject("")) or subject.endswith(" scheduler")
            if not may_be_unknown:
                varying.add(subject)
    return [subject for subject in values if subject in varying]
