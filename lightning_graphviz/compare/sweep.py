"""Groups the runs of a sweep by their graphs."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ..storage.files import Place
from ..storage.load import read_file
from ..storage.runs import find_runs
from ..values.errors import GraphError, explain
from ..values.graph import Capture
from . import Diff, diff


@dataclass
class Group:
    fingerprint: str
    example: Capture
    runs: list[str] = field(default_factory=list)
    warnings: int = 0  # the most that one of its runs has
    diff: Diff | None = None  # from the largest group


def sweep(logdir: str, progress: Callable[[int, int], None]) -> tuple[list[Group], dict[str, str]]:
    """The groups, by each run's first capture and largest first; and the damaged runs, with the cause."""
    root = Place(logdir)
    runs = find_runs(root)
    if not runs:
        raise GraphError(
            f"there is no run with a capture in {logdir}" if root.is_folder() else f"{logdir} is not a folder"
        )
    found: dict[str, Group] = {}
    damaged = {}
    for done, run in enumerate(runs, 1):
        try:
            capture = read_file(run.at(0))
        except (GraphError, OSError) as error:
            damaged[run.name(root)] = explain(error)
        else:
            group = found.setdefault(capture.fingerprint, Group(capture.fingerprint, capture))
            group.runs.append(run.name(root))
            group.warnings = max(group.warnings, len(capture.warnings))
        progress(done, len(runs))
    groups = sorted(found.values(), key=lambda group: -len(group.runs))
    for group in groups[1:]:
        group.diff = diff(groups[0].example, group.example)
    return groups, damaged
