"""`diff`: what changed between two graphs or captures (docs/reference/comparing.md).

`matching` finds what stands for what, `explaining` makes edits of the rest, and `changes` gathers those that are alike.
"""

from __future__ import annotations

import os
from dataclasses import replace

from ..storage.files import Place
from ..storage.load import load_with_run
from ..storage.runs import run_name
from ..values.errors import GraphError
from ..values.graph import Capture, Finding, Graph
from ..values.measurements import Trouble
from ..values.run import Run
from .changes import Change, Edit, gather
from .explaining import explain
from .explaining.model import renumbering
from .matching import match
from .notes import count_ops, memory_notes, note_on_kernels, notes_on_classes, notes_on_nodes, precision_edits
from .numbers import NumbersDiff, compare_numbers, why_not_comparable
from .result import Diff, LaterGraph, Origin
from .settings import compare_settings

__all__ = ["Diff", "diff"]

# These are of the whole run, and are kept in its first capture.
_TOLD_ONCE = ("loss-spike", "no-update", "ranks-disagree", "stale-gradient")

Comparable = Graph | Capture | str | os.PathLike[str]


def _read(thing: Comparable) -> tuple[Capture, Run | None]:
    if isinstance(thing, Capture):
        return thing, None
    if isinstance(thing, Graph):
        return Capture((thing,), thing.model), None
    if isinstance(thing, (str, os.PathLike)):
        return load_with_run(os.fspath(thing))
    raise GraphError(f"diff takes graphs, captures or paths, not a {type(thing).__name__}; trace a tensor first")


def _origin(given: Comparable, capture: Capture) -> Origin:
    """What to call a side, for a reader who was not there. `capture` is what `given` holds."""
    model = capture.graphs[0].calls[0].kind
    of_model = f" of {model}" if model else ""
    if isinstance(given, Graph):
        return Origin(f"graph {given.name!r}{of_model}")
    step = capture.step if capture.observed else None  # a graph that was saved by itself has none
    if isinstance(given, Capture):
        return Origin(f"a capture{of_model}", step)
    return Origin(run_name(Place(os.fspath(given))), step)


def _warnings(capture: Capture, *, in_one_run: bool) -> tuple[Finding, ...]:
    return capture.warnings if in_one_run else (*capture.warnings, *capture.run_warnings)


def _only_in(capture: Capture, other: Capture, *, in_one_run: bool) -> tuple[Finding, ...]:
    """The warnings that `other` lacks. None if its optimizers are unknown, as it was then never checked."""
    if other.model.optimizers is None:
        return ()
    known = {(finding.code, finding.subjects) for finding in _warnings(other, in_one_run=in_one_run)}
    lacking = [one for one in _warnings(capture, in_one_run=in_one_run) if (one.code, one.subjects) not in known]
    return tuple(one for one in lacking if not in_one_run or other.step < capture.step or _would_have(other, one))


def _would_have(later: Capture, finding: Finding) -> bool:
    """Would a later capture of its run have it too, if it still held?"""
    trouble = later.observed.trouble if later.observed else Trouble()
    return finding.code not in _TOLD_ONCE and not (later.is_partial or trouble.after_nan or trouble.after_spike)


def _with_later_losses(change: Change, old: Capture, new: Capture) -> Change:
    """A loss that only one capture has may take turns with others in the other's run."""
    in_both_runs = all(any(loss.name == change.subject for loss in one.history.of_kind("loss")) for one in (old, new))
    if change.kind != "loss" or not in_both_runs or old.run == new.run:
        return change
    side = "first" if any(graph.name == change.subject for graph in new.graphs) else "second"
    return change._replace(message=f"{change.subject}: in the {side} run this loss is only in other batches")


def diff(a: Comparable, b: Comparable, *, settings: bool = False, numbers: bool = False) -> Diff:
    """What changed from `a` to `b`: graphs, captures, or paths that `load` takes.

    Settings, such as a learning rate, are always listed. With `settings=True` they also count as a difference.
    Likewise `numbers=True` counts the place where the numbers of two runs part.
    """
    (old, old_run), (new, new_run) = _read(a), _read(b)
    in_one_run = old.run == new.run != ""
    if numbers and (obstacle := why_not_comparable(old, new)):
        raise GraphError(f"the numbers can't be compared, as {obstacle}")
    names, pairs, kernels_differ = match(old, new)
    matched = [pair for pair in pairs if pair.is_on_both_sides]
    counts = count_ops(pairs)
    edits = explain(names, pairs, in_one_run=in_one_run)
    edits += precision_edits(matched, 0 if kernels_differ else counts.more_casts)
    notes = [*notes_on_nodes(matched, counts), *notes_on_classes(names, matched)]
    if kernels_differ:
        notes.append(note_on_kernels(counts))
    if renumbered := renumbering(names):
        if edits:  # it follows from one of them
            notes.append(renumbered)
        else:
            edits.append(Edit("model", "renamed", renumbered))
    setting_changes, setting_notes = compare_settings(old, new, names.paths, matched)
    has_other_ops = not all(edit.only_shows_or_hides for edit in edits)
    changes, of_numbers = tuple(_with_later_losses(change, old, new) for change in gather(edits)), NumbersDiff()
    if old.observed and new.observed and not in_one_run:
        places = {change.message: found for change, found in setting_changes.items()}
        of_numbers = compare_numbers(old, new, names.paths, matched, changes, places)
    if numbers and of_numbers.is_void:
        raise GraphError("the numbers can't be compared, as the runs recorded no tensor in common")
    found = Diff(
        changes=changes,
        ops_added=counts.all_added if has_other_ops else 0,
        ops_removed=counts.all_removed if has_other_ops else 0,
        notes=(*notes, *setting_notes, *memory_notes(matched)),
        findings_new=_only_in(new, old, in_one_run=in_one_run),
        findings_gone=_only_in(old, new, in_one_run=in_one_run),
        settings=tuple(setting_changes),
        settings_count=settings,
        numbers=of_numbers,
        numbers_count=numbers,
        before=_origin(a, old),
        after=_origin(b, new),
        pairs=tuple(pairs),
    )
    return with_later_graph(found, old_run, new_run) if old_run and new_run else found


def with_later_graph(found: Diff, old: Run, new: Run) -> Diff:
    """With the first graph that only one run came to, if those that were compared are the same."""
    step = found.before.step
    if found.changes or step is None or step != found.after.step or not (old.history.spans and new.history.spans):
        return found
    olds, news = old.graphs_that_lack_in(new, step), new.graphs_that_lack_in(old, step)
    take_turns = len(old.history.of_kind("loss")) != len(new.history.of_kind("loss"))
    vary = old.history.returns or new.history.returns or min(len(olds), len(news)) > 1
    if take_turns or vary or not (olds or news):
        return found
    first = min(olds + news, key=lambda capture: capture.step)
    side, run, others = ("first", old, news) if olds and first is olds[0] else ("second", new, olds)
    if any(diff(other, first).same for other in others):  # as with another device's kernels
        return found
    changes = diff(run.whole_before(first), first).changes
    by_chance = {"skipped", "loop"}  # the kinds that experts and random lengths make
    if run.history.has_modules_that_come_and_go:
        by_chance |= {"reached", "unreached"}
    if not changes or any(change.kind in by_chance for change in changes):
        return found
    return replace(found, later=LaterGraph(first.step, side, changes))
