"""What a path means: a capture for `load`, and whole runs for `show` and `check` (docs/reference/commands.md)."""

import math
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from ..values.errors import GraphError, GraphWarning
from ..values.graph import Capture
from ..values.run import Run
from . import history, record
from .files import Place
from .folders import GRAPHS, captures_below, captures_in, home_of, is_step_folder
from .reader import read_file
from .resumes import possible_writers
from .runs import Damage, SavedRun, find_runs, latest, oldest_first, run_name, runs_of, whole_runs

_BESIDE_A_RECORD = (".svg", ".png", ".pdf", ".md", ".html", history.FILE_NAME)


def load(path: str | os.PathLike[str]) -> Capture:
    """Read a run folder, any folder or file below one, a checkpoint's path, a record or a torchviz file.

    Of a run's several captures this gives the first; for a checkpoint, the one that held at its step.
    Of several runs it reads the latest, with a warning that says so.
    """
    return load_with_run(os.fspath(path))[0]


def load_with_run(path: str) -> tuple[Capture, Run | None]:
    """A file by itself has no run."""
    file, note = locate(path)
    if note:
        warnings.warn(note, GraphWarning, stacklevel=3)
    return _read_with_run(file, path)


def locate(path: str, step: int = 0) -> tuple[Place, str]:
    """The file of the capture that a path means; and, if it holds several runs, a note on which this is."""
    with _naming_the_cause(path):
        place, is_folder = _resolve(Place(path))
        if not is_folder:
            return place, ""
        runs = _of_first_rank(find_runs(place), place)
        run = latest(runs)
        return run.at(step), _note(run, len(runs), place)


def read(file: Place, found_at: str) -> Capture:
    """With what else is known of its run below the path at which it was found, or beside the file."""
    return _read_with_run(file, found_at)[0]


def _read_with_run(file: Place, found_at: str) -> tuple[Capture, Run | None]:
    with _naming_the_cause(str(file)):
        capture, root = read_file(file), Place(found_at)
        if not is_step_folder(file.parent):
            return capture, None
        is_above = file.parent.parent.path.startswith(root.path)
        runs = find_runs(root) if is_above else runs_of(captures_in(file.parent.parent))
        saved = next((run for run in runs if any(one.file == file for one in run.captures)), None)
        if saved is None:
            return capture, None
        run, _ = saved.read({file.path: capture})
        return run.completed(capture), run


class Opened(NamedTuple):
    run: Run
    named: int  # which of its captures the path names; or else the first
    name: str
    note: str  # which run this is, if there was a choice
    damage: Sequence[Damage] = ()


def open_run(path: str) -> Opened:
    """The whole run that a path leads into, or the latest in a folder of several."""
    with _naming_the_cause(path):
        place, runs = _runs_at(path)
        if not runs:
            return _open_file(place)
        runs = _of_first_rank(runs, place)
        run = latest(runs)
        return _open(run, place, _note(run, len(runs), place))


def open_runs(paths: Sequence[str]) -> Iterator[Opened | GraphError]:
    """Each run that the paths hold, once; of those that share a folder, the latest, with its other ranks.

    A failure spares the rest.
    """
    seen = set()
    for path in paths:
        try:
            with _naming_the_cause(path):
                place, runs = _runs_at(path)
                if not runs:
                    yield _open_file(place)._replace(note=path if len(paths) > 1 else "")
        except GraphError as error:
            yield error
            continue
        for run, note in _with_other_ranks(_latest_of_each_folder(_of_first_rank(runs, place) if runs else []), runs):
            if (first_file := run.captures[0].file.real_path()) in seen:
                continue
            seen.add(first_file)
            if len(paths) > 1 or len(runs) > 1 or run.start.version:
                note = note or f"run {_name(run)}"
            try:
                with _naming_the_cause(_name(run)):
                    yield _open(run, place, note)
            except GraphError as error:
                yield error


def _latest_of_each_folder(runs: list[SavedRun]) -> list[tuple[SavedRun, str]]:
    """Each with a note, if it stands for several."""
    by_folder: dict[str, list[SavedRun]] = {}
    for run in oldest_first(runs):
        for path in {capture.position.folder.path for capture in run.captures}:
            by_folder.setdefault(path, []).append(run)
    notes: dict[SavedRun, str] = {}
    for sharing in by_folder.values():
        run = sharing[-1]
        notes[run] = notes.get(run) or _note(run, len(sharing), home_of(sharing[0].start.folder))
    return [(run, notes[run]) for run in runs if run in notes]


def _with_other_ranks(chosen: list[tuple[SavedRun, str]], runs: list[SavedRun]) -> Iterator[tuple[SavedRun, str]]:
    """A rank may write only once it has a warning of its own, and then has another suffix than rank 0."""
    of_other_ranks = [run for run in runs if run.start.rank]
    for first, note in chosen:
        yield first, note
        for run in of_other_ranks:
            is_as_new = run.start.version == first.start.version or max(run.times) > min(first.times)
            if is_as_new and run.start.folder in {capture.position.folder for capture in first.captures}:
                yield run, ""


def _runs_at(path: str) -> tuple[Place, list[SavedRun]]:
    """The file or folder that a path means, and its runs; none if it is a file by itself."""
    place, is_folder = _resolve(Place(path))
    if not is_folder:
        if place.name != record.FILE_NAME or not is_step_folder(place.parent):
            return place, []
        place = place.parent
    if not (runs := whole_runs(place)):
        raise _no_capture_in(place)
    return place, runs


def _open_file(file: Place) -> Opened:
    capture = read_file(file)
    return Opened(Run(capture.run, (capture,), capture.history), 0, str(file), note="")


def _open(saved: SavedRun, folder: Place, note: str) -> Opened:
    run, damage = saved.read()
    if not run.captures:
        raise GraphError("; ".join(map(str, damage)))
    unread = {one.file for one in damage}
    files = [one.file for one in saved.captures if one.file not in unread]
    named = (index for index, file in enumerate(files) if file.path.startswith(f"{folder.path}/"))
    return Opened(run, next(named, 0), _name(saved), note, damage)


def _name(run: SavedRun) -> str:
    return run_name(run.captures[0].file)


def _note(run: SavedRun, count: int, folder: Place) -> str:
    if count == 1:
        return ""
    return f"run {_name(run)}, the latest of {count} in {run_name(folder)}"


def _of_first_rank(runs: list[SavedRun], folder: Place) -> list[SavedRun]:
    """Or all, where there is none of rank 0."""
    if not runs:
        raise _no_capture_in(folder)
    return [run for run in runs if not run.start.rank] or runs


def _no_capture_in(folder: Place) -> GraphError:
    return GraphError(f"there is no {record.FILE_NAME} in {folder} or below it")


@contextmanager
def _naming_the_cause(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:  # fsspec gives the last two for a URL that it can't open
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise GraphError(f"cannot load {name}: {reason}") from None


def _resolve(place: Place) -> tuple[Place, bool]:
    """The file to read or the folder to search, and whether it is a folder."""
    for checkpoint in (place, place.parent):
        if _is_checkpoint(checkpoint) and not place.name.endswith((".dot", ".gv", record.FILE_NAME)):
            return _held_at_checkpoint(checkpoint), False
    if place.is_folder():
        return _with_captures(place), True
    if not place.is_file():
        raise GraphError("there is no such file or folder")
    if _was_written_with_a_record(place):
        return place.parent / record.FILE_NAME, False
    if _is_log_of_a_run(place):
        return place.parent, True
    return place, False


def _is_checkpoint(place: Place) -> bool:
    """Lightning's file or folder, the folder of Transformers, or saved weights in a run's folder of checkpoints."""
    is_weights = place.parent.name == "checkpoints" and place.name.endswith((".pt", ".pth", ".bin", ".safetensors"))
    return is_weights or re.fullmatch(r".*\.ckpt|checkpoint-[0-9]+", place.name) is not None


def _with_captures(folder: Place) -> Place:
    """A run's folder of checkpoints, if it holds no capture, stands for the run's home."""
    if folder.name.startswith("checkpoint") and not captures_below(folder):
        return home_of(folder)
    return folder


def _held_at_checkpoint(checkpoint: Place) -> Place:
    """It goes by the checkpoint's name and time."""
    if not (checkpoint.is_file() or checkpoint.is_folder()):
        raise GraphError("there is no such checkpoint")
    folder = _with_captures(checkpoint.parent)
    runs = _of_first_rank(find_runs(folder), folder)
    named = re.search(r"(?:step=|^checkpoint-)([0-9]+)", checkpoint.name)
    writers = possible_writers(runs, checkpoint, int(named[1]) if named else math.inf)
    run = writers[0] if writers else latest(runs)
    return run.at(int(named[1]) - 1 if named else run.captures[-1].position.step)


def _was_written_with_a_record(file: Place) -> bool:
    """Is it a picture, report or DOT file of the capture in its folder?"""
    beside = file.parent / record.FILE_NAME
    if file.name == record.FILE_NAME or not file.parent.name.startswith("step=") or not beside.is_file():
        return False
    if not file.name.endswith(".dot"):
        return file.name.endswith(_BESIDE_A_RECORD)
    try:
        return any(file.name == f"{graph.name}.dot" for graph in read_file(beside).graphs)
    except GraphError:  # so that the damage is named, and the rest of the run is found
        return True


def _is_log_of_a_run(file: Place) -> bool:
    is_log = "tfevents" in file.name or file.name.endswith((".yaml", ".csv", ".log"))
    return is_log and ((file.parent / GRAPHS).is_folder() or (file.parent / "checkpoints" / GRAPHS).is_folder())
