"""Runs on disk: which captures belong together, and reading them into a `Run` (docs/reference/commands.md)."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from ..values.errors import GraphError, explain
from ..values.graph import Capture
from ..values.history import History, joined_history
from ..values.run import Run
from ..values.text import listing
from . import history, record
from .files import Place
from .folders import (
    StepFolder,
    captures_at_home,
    captures_below,
    home_of,
    is_step_folder,
    natural,
    position_of,
    unused_version,
)
from .reader import read_file


def claim(folder: Place, step: int, version: int, again: int = 0) -> tuple[Place, int]:
    """A new folder for a step: with the suffix `version` if that is free, and else with one that no run has."""
    name = f"step={step}.{again}" if again else f"step={step}"
    while True:
        place = folder / (f"{name}-v{version}" if version else name)
        if place.claim():
            return place, version
        version = max(version + 1, unused_version(folder))


class SavedCapture(NamedTuple):
    file: Place
    position: StepFolder
    fit: record.Fit

    @property
    def history_file(self) -> Place:
        return self.file.parent / history.FILE_NAME


class Damage(NamedTuple):
    file: Place
    reason: str

    def __str__(self) -> str:
        return f"{self.file}: {self.reason}"


@dataclass(eq=False)
class SavedRun:
    """The captures of one rank of one `fit`, and of those that resumed it."""

    captures: list[SavedCapture]  # in the order in which they were taken

    @property
    def identity(self) -> str:
        return self.captures[0].fit.run

    @property
    def start(self) -> StepFolder:
        return self.captures[0].position

    @property
    def times(self) -> set[int]:
        """When its fits began."""
        return {capture.fit.began for capture in self.captures}

    def fits(self) -> list[list[SavedCapture]]:
        """Its captures, split where a fit resumed it. A fit has its history beside its first capture."""
        fits: list[list[SavedCapture]] = []
        for capture in self.captures:
            if not fits or capture.fit != fits[-1][0].fit or capture.history_file.is_file():
                fits.append([])
            fits[-1].append(capture)
        return fits

    def at(self, step: int) -> Place:
        """The capture that held at a step."""
        earlier = [one for one in self.captures if one.position.step <= step and not one.position.again]
        if not earlier:
            return self.captures[0].file
        held, by_step = earlier[-1], {one.position.step: one for one in earlier}
        if held.position.step < step and len(earlier) > 1:
            fit = next(fit for fit in self.fits() if held in fit)
            with suppress(GraphError, OSError):  # a damaged history only loses the returns
                for back in history.read_history(fit[0].history_file).returns:
                    if earlier[-1].position.step < back.step <= step:
                        held = by_step.get(back.capture, held)
        return held.file

    def _read_history(self, damage: list[Damage]) -> History:
        histories = []
        for first, *_ in self.fits():
            with _noting_damage(first.history_file, damage):
                histories.append(history.read_history(first.history_file))
        return joined_history(histories)

    def read(self, at_hand: Mapping[str, Capture] | None = None) -> tuple[Run, list[Damage]]:
        """All of it that can be read, and the files that can't. `at_hand` has captures by their paths."""
        captures, damage = [], list[Damage]()
        for saved in self.captures:
            with _noting_damage(saved.file, damage):
                captures.append((at_hand or {}).get(saved.file.path) or read_file(saved.file))
        return Run(self.identity, tuple(captures), self._read_history(damage)), damage

    def name(self, root: Place) -> str:
        """As short as tells it from the others below `root`, such as `version_3` or `version_3 rank 1`."""
        return _with_version_and_rank(short_name(self.start.folder, root), self.start)


@contextmanager
def _noting_damage(file: Place, damage: list[Damage]) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        damage.append(Damage(file, "the file is missing"))
    except (GraphError, OSError) as error:
        damage.append(Damage(file, explain(error)))


def short_name(folder: Place, root: Place) -> str:
    """The path from `root` to the home of a run's folder."""
    home = home_of(folder)
    if len(home.path) <= len(root.path):
        return root.name
    return home.path.removeprefix(root.path).strip("/")


def _with_version_and_rank(name: str, position: StepFolder) -> str:
    if position.version:
        name += f" -v{position.version}"
    if position.rank:
        name += f" rank {position.rank}"
    return name


def run_name(place: Place) -> str:
    """A path without our part of it: `logs/a/graphs/rank=1/step=0/capture.json` gives `logs/a rank 1`."""
    position = position_of(place.parent if place.name == record.FILE_NAME else place)
    home = home_of(position.folder)
    path = str(home) if home.is_local else str(home).partition("?")[0]  # a URL's query may hold a token
    return _with_version_and_rank(path, position)


def _by_step(capture: SavedCapture) -> tuple[int, int]:
    return capture.position.step, capture.position.again


def _by_name(run: SavedRun) -> tuple[list[tuple[int, str]], int, int]:
    return natural(run.start.folder.path), run.start.version, run.start.rank


def _parts(folders: Iterable[Place]) -> list[SavedRun]:
    """The captures that share a folder, a suffix and an identity."""
    by_suffix = defaultdict(list)
    for folder in folders:
        file, position = folder / record.FILE_NAME, position_of(folder)
        capture = SavedCapture(
            file, position, record.read_fit(file) or record.read_fit(folder / history.FILE_NAME) or record.Fit()
        )
        by_suffix[position.folder.path, position.version, position.rank].append(capture)
    parts = defaultdict(list)
    for suffix, captures in by_suffix.items():
        captures.sort(key=_by_step)
        fit = next((capture.fit for capture in captures if capture.fit.run), record.Fit())
        for capture in captures:
            if capture.fit.run:  # one that names no run, as it is damaged or older, goes with its neighbour
                fit = capture.fit
            parts[suffix, fit.run].append(capture._replace(fit=fit))
    return list(map(SavedRun, parts.values()))


def _nearest(runs: list[SavedRun], part: SavedRun) -> SavedRun:
    return max(runs, key=lambda run: len(posixpath.commonpath([run.start.folder.path, part.start.folder.path])))


def runs_of(folders: Iterable[Place]) -> list[SavedRun]:
    """The runs that these captures' folders make up, by name."""
    runs: list[SavedRun] = []
    by_identity: defaultdict[tuple[str, int], list[SavedRun]] = defaultdict(list)
    for part in sorted(_parts(folders), key=lambda part: (min(part.times), _by_name(part))):
        alike = by_identity[part.identity, part.start.rank] if part.identity else []
        resumed = [run for run in alike if run.times.isdisjoint(part.times)]  # a copy of a folder resumes nothing
        if resumed:
            _nearest(resumed, part).captures += part.captures
        else:
            alike.append(part)
            runs.append(part)
    for run in runs:
        run.captures.sort(key=lambda capture: (capture.fit.began, _by_step(capture)))
    return sorted(runs, key=_by_name)


def find_runs(root: Place) -> list[SavedRun]:
    """The runs below a folder, as far as they lie below it."""
    return runs_of(captures_below(root))


def whole_runs(root: Place) -> list[SavedRun]:
    """The runs below a folder. Where that is one run's home or in it, with their parts in the homes beside it."""
    inside = {folder.real_path(): folder for folder in captures_below(root)}
    home, folders = home_of(root), dict(inside)
    at_home = [one for one in inside.values() if is_step_folder(one) and home_of(one).path == home.path]
    for rank in {position_of(folder).rank for folder in at_home}:
        for other in [home, *sorted(home.parent.folders(), key=Place.is_link)]:
            for folder in captures_at_home(other, rank):
                folders.setdefault(folder.real_path(), folder)
    runs = runs_of(folders.values())
    return [run for run in runs if any(one.file.parent.real_path() in inside for one in run.captures)]


def oldest_first(runs: list[SavedRun]) -> list[SavedRun]:
    """By when their last fit began. One that does not say comes right after the one before it by name."""
    times, time = {}, 0
    for run in sorted(runs, key=_by_name):
        time = times[run] = max(run.times) or time
    return sorted(times, key=times.__getitem__)


def latest(runs: list[SavedRun]) -> SavedRun:
    """It refuses runs of which neither a stored time nor a number in the name tells the order."""
    names = {re.sub("[0-9]+", "", home_of(run.start.folder).path) for run in runs}
    if len(names) > 1 and not any(run.identity for run in runs):
        choices = listing(str(run.captures[0].file.parent) for run in runs)
        raise GraphError(f"it holds {len(runs)} runs that don't say which is the latest; choose one of {choices}")
    return oldest_first(runs)[-1]
