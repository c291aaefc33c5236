"""The names of a run's folders, `graphs/[rank=R/]step=S[.K][-vN]`, and the search for them.

K counts further captures of one step. In one folder, all that have the same N are of one run.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from .files import Place
from .history import FILE_NAME as HISTORY_FILE
from .record import FILE_NAME

GRAPHS = "graphs"

_STEP = re.compile(r"step=(?P<step>[0-9]+)(?:\.(?P<again>[0-9]+))?(?:-v(?P<version>[0-9]+))?")
_RANK = re.compile(r"rank=(?P<rank>[0-9]+)")
_INSIDE_A_HOME = re.compile(rf"{GRAPHS}|checkpoints|checkpoint-[0-9]+|{_RANK.pattern}|{_STEP.pattern}")
_MOST_DEPTH = 20  # below the folder given; Hydra, a logger and we together take about ten


class StepFolder(NamedTuple):
    """What the path of a capture's folder says."""

    folder: Place  # that holds rank 0's steps
    version: int = 0
    rank: int = 0
    step: int = 0
    again: int = 0


def is_step_folder(folder: Place) -> bool:
    return _STEP.fullmatch(folder.name) is not None


def position_of(folder: Place) -> StepFolder:
    """A folder of any other name than a step's is a run of its own."""
    named = _STEP.fullmatch(folder.name)
    if named is None:
        return StepFolder(folder)
    version, step, again = int(named["version"] or 0), int(named["step"]), int(named["again"] or 0)
    if ranked := _RANK.fullmatch(folder.parent.name):
        return StepFolder(folder.parent.parent, version, int(ranked["rank"]), step, again)
    return StepFolder(folder.parent, version, 0, step, again)


def rank_folder(folder: Place, rank: int) -> Place:
    return folder / f"rank={rank}" if rank else folder


def home_of(folder: Place) -> Place:
    """The folder that a user calls the run's: `version_3` for `version_3/checkpoints/graphs/step=0`."""
    while _INSIDE_A_HOME.fullmatch(folder.name):
        folder = folder.parent
    return folder


def unused_version(folder: Place) -> int:
    return 1 + max((position_of(below).version for below in folder.folders() if is_step_folder(below)), default=-1)


def natural(name: str) -> list[tuple[int, str]]:
    """A key by which version_9 comes before version_10."""
    return [(len(part), part) if part.isdecimal() else (0, part) for part in re.split("([0-9]+)", name)]


def is_event_file(place: Place) -> bool:
    return "tfevents" in place.name and place.is_file()


def holds_event_files(root: Place) -> bool:
    return any(is_event_file(file) for folder, _ in _folders_below(root) for file in folder.children())


def _has_capture(folder: Place) -> bool:
    """Also if only its record is gone, so that the loss is told."""
    names = [FILE_NAME, "report.md", HISTORY_FILE] if is_step_folder(folder) else [FILE_NAME]
    return any((folder / name).is_file() for name in names)


def _folders_below(root: Place) -> Iterator[tuple[Place, bool]]:
    """Each once, with whether it is a capture's, below which nothing is sought."""
    pending, seen = deque([(root, 0)]), set()
    while pending:
        folder, depth = pending.pop()
        if (real_path := folder.real_path()) in seen:
            continue
        seen.add(real_path)
        has_capture = _has_capture(folder)
        yield folder, has_capture
        if has_capture or depth == _MOST_DEPTH:
            continue
        for below in folder.folders():
            if below.name.startswith("."):
                continue
            if below.is_link():  # it waits, so that a folder goes by its own name
                pending.appendleft((below, depth + 1))
            else:
                pending.append((below, depth + 1))


def captures_below(root: Place) -> list[Place]:
    """The folders of all captures, at any depth."""
    return [folder for folder, has_capture in _folders_below(root) if has_capture]


def captures_in(folder: Place) -> list[Place]:
    return [below for below in folder.folders() if is_step_folder(below) and _has_capture(below)]


def captures_at_home(home: Place, rank: int) -> list[Place]:
    """The folders of one rank's captures, in the places where a run keeps them."""
    found = []
    for folder in (home, home / GRAPHS, home / "checkpoints" / GRAPHS):
        found += captures_in(rank_folder(folder, rank))
    return found
