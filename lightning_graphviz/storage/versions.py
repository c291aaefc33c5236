"""The `version_N` folders in which Lightning keeps an experiment's runs."""

import re

from .files import Place
from .runs import find_runs, oldest_first


def _version(folder: Place) -> int:
    """The N of `version_N`, or else -1."""
    match = re.fullmatch("version_([0-9]+)", folder.name)
    return int(match[1]) if match else -1


def versions_before(folder: Place) -> list[Place]:
    """Latest first."""
    earlier = [other for other in folder.parent.folders() if 0 <= _version(other) < _version(folder)]
    return sorted(earlier, key=_version, reverse=True)


def previous_capture(folder: Place, step: int) -> Place | None:
    """That of the latest earlier version; or, where runs share a folder, of the last run in it."""
    version = next((above for above in (folder.parent, folder.parent.parent) if _version(above) >= 0), None)
    for home in versions_before(version) if version else [folder]:
        if runs := [run for run in find_runs(home) if not run.start.rank]:
            return oldest_first(runs)[-1].at(step)
    return None
