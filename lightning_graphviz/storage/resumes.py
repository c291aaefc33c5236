"""Which saved run a checkpoint is from. It is a pickle, so it is never opened."""

import math
import re
from contextlib import suppress

from ..values.base import Shape
from ..values.graph import Capture, Model
from .files import Place
from .folders import captures_at_home, captures_in, home_of, rank_folder
from .runs import SavedRun, find_runs, oldest_first, runs_of


def _written(checkpoint: Place | None) -> float:
    """In microseconds since 1970; infinite if that is not known."""
    with suppress(OSError, NotImplementedError):
        if checkpoint:
            return checkpoint.modified() * 1e6
    return math.inf


def possible_writers(runs: list[SavedRun], checkpoint: Place | None, steps_done: float) -> list[SavedRun]:
    """Those that were under way by the checkpoint's time and step. The one that last began a fit comes first."""
    written, began = _written(checkpoint), {}
    for run in oldest_first(runs):
        times = [one.fit.began for one in run.captures if one.fit.began <= written and one.position.step < steps_done]
        if times:
            began[run] = max(times)
    return sorted(began, key=began.__getitem__)[::-1]


def _outline(model: Model) -> tuple[dict[str, str], dict[str, Shape | None]]:
    """What a resume keeps, while it may well change the graph, the settings and what is frozen."""
    return dict(model.modules), {parameter.name: parameter.shape for parameter in model.parameters}


class Resume:
    """The runs that a fit may go on with. Make it as the fit begins, before its checkpoint is written over."""

    def __init__(self, folder: Place, rank: int, step: int, checkpoint: Place | None) -> None:
        self._knows_checkpoint = checkpoint is not None
        self._own = runs_of(captures_in(rank_folder(folder, rank)))
        beside = runs_of(captures_at_home(home_of(checkpoint.parent), rank)) if checkpoint else []
        # The checkpoint's own run may have left no capture, while an earlier resume from it has.
        from_same_step = [run for run in self._own if any(fit[0].position.step == step for fit in run.fits())]
        self._candidates = [
            *possible_writers(beside, checkpoint, step),
            *possible_writers(self._own, checkpoint, step),
            *reversed(oldest_first(from_same_step)),
        ]

    def run_of(self, first: Capture) -> SavedRun | None:
        """The likeliest that has this model. With no checkpoint to go by, one that also had this graph is preferred."""
        outline, of_this_model = _outline(first.model), []
        for run in self._candidates:
            captures = run.read()[0].captures
            if not any(_outline(capture.model) == outline for capture in captures):
                continue
            if self._knows_checkpoint or any(capture.fingerprint == first.fingerprint for capture in captures):
                return run
            of_this_model.append(run)
        return of_this_model[0] if of_this_model else None

    def version_of(self, run: SavedRun) -> int | None:
        """The suffix that it last had in the fit's own folder; None if it is not there."""
        first_file = run.captures[0].file.real_path()
        for own in self._own:
            if own.captures[0].file.real_path() == first_file or (run.identity and own.identity == run.identity):
                return own.captures[-1].position.version
        return None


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
