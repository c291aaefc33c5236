"""`diff`: what changed between two graphs or captures (docs/comparing.md)."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product

from ..storage.load import load
from ..values.errors import GraphError
from ..values.gc_pause import collector_paused
from ..values.graph import Capture, Finding, Graph
from ..values.text import plural
from .changes import Change, Edit, gather
from .details import attribute_edits, precision_edits, remarks, unnamed_shape_edits
from .pair import Pair
from .parameters import Parameters
from .sentences import region_edits
from .side import Side

Comparable = Graph | Capture | str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Diff:
    """Falsy when the two are the same. `notes` and findings are mentioned, and do not count."""

    changes: tuple[Change, ...]
    ops_added: int
    ops_removed: int
    notes: tuple[str, ...]
    findings_new: tuple[Finding, ...]
    findings_gone: tuple[Finding, ...]
    pairs: tuple[Pair, ...] = field(compare=False)  # for the picture

    def __bool__(self) -> bool:
        return bool(self.changes)

    @property
    def same(self) -> bool:
        return not self.changes

    @property
    def headline(self) -> str:
        if self.same:
            return "The graphs are the same."
        ops = f"{plural(self.ops_added, 'op')} added, {self.ops_removed:,} removed"
        return f"{plural(len(self.changes), 'change')}: {ops}."

    def lines(self) -> Iterator[tuple[str, str]]:
        """Each sentence after the headline, with its kind."""
        yield from ((change.kind, change.message) for change in self.changes)
        yield from (("finding", f"new finding: {finding}") for finding in self.findings_new)
        yield from (("finding", f"finding gone: {finding}") for finding in self.findings_gone)
        yield from (("note", f"not counted: {note}") for note in self.notes)

    def __repr__(self) -> str:
        return "\n  ".join([self.headline, *(text for _, text in self.lines())])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the marked picture (.svg, .png, .pdf) or a self-contained report (.html)."""
        from ..outputs.diff_report import save

        save(self, os.fspath(path))


def _capture(thing: Comparable) -> Capture:
    if isinstance(thing, Graph):
        return Capture((thing,), thing.model)
    if isinstance(thing, (Capture, str, os.PathLike)):
        return thing if isinstance(thing, Capture) else load(thing)
    raise GraphError(f"diff takes graphs, captures or paths, not a {type(thing).__name__}; trace a tensor first")


def _likenesses(old: Capture, new: Capture) -> dict[tuple[int, int], tuple[bool, float, bool]]:
    """For each old and each new graph: the same fingerprint, the share of common parameters, the same name."""
    old_leaves, new_leaves = (
        [{node.name or node.shape for node in graph.nodes if node.kind == "parameter"} for graph in capture.graphs]
        for capture in (old, new)
    )
    scores = {}
    for (i, was), (j, now) in product(enumerate(old.graphs), enumerate(new.graphs)):
        common = len(old_leaves[i] & new_leaves[j])
        share = common / max(1, len(old_leaves[i]) + len(new_leaves[j]) - common)
        scores[i, j] = was.fingerprint == now.fingerprint, share, was.name == now.name
    return scores


def _pair_losses(old: Capture, new: Capture) -> list[tuple[Graph | None, Graph | None]]:
    """By what they train, as a loss's name changes when another joins it."""
    if len(old.graphs) == len(new.graphs) == 1:
        return [(old.graphs[0], new.graphs[0])]
    scores = _likenesses(old, new)
    found: dict[int, int] = {}
    for i, j in sorted(scores, key=scores.__getitem__, reverse=True):
        if i not in found and j not in found.values() and (any(scores[i, j]) or len(old.graphs) == len(new.graphs)):
            found[i] = j
    pairs: list[tuple[Graph | None, Graph | None]] = [
        (graph, new.graphs[found[i]] if i in found else None) for i, graph in enumerate(old.graphs)
    ]
    return pairs + [(None, graph) for j, graph in enumerate(new.graphs) if j not in found.values()]


def _count_ops(pairs: list[Pair]) -> tuple[int, int]:
    added = removed = 0
    for pair in pairs:
        old, new = pair.old.op_counts, pair.new.op_counts
        shifts = [new[b] - old[a] for a, b in (*pair.pairs.items(), (-1, -1))]
        added += sum(new[index] for index in pair.added) + sum(shift for shift in shifts if shift > 0)
        removed += sum(old[index] for index in pair.removed) - sum(shift for shift in shifts if shift < 0)
    return added, removed


def _only_in(capture: Capture, other: Capture) -> tuple[Finding, ...]:
    """A side whose optimizers are unknown was never checked, so it can't be said to lack a finding."""
    if other.model.optimizers is None:
        return ()
    known = {(finding.code, finding.subjects) for finding in other.warnings}
    return tuple(finding for finding in capture.warnings if (finding.code, finding.subjects) not in known)


@collector_paused()
def diff(a: Comparable, b: Comparable) -> Diff:
    """What changed from `a` to `b`: graphs, captures, or paths that `load` takes."""
    old, new = _capture(a), _capture(b)
    parameters = Parameters(old, new)
    pairs: list[Pair] = []
    matched: list[Pair] = []
    edits: list[Edit] = []
    for was, now in _pair_losses(old, new):
        either = now or was
        assert either
        exact = (was or either).exact and either.exact
        left, right = (Side(graph or Graph(()), exact) for graph in (was, now))
        pairs.append(pair := Pair(len(pairs), left, right, parameters.names, either.name, parameters.named))
        if was and now:
            matched.append(pair)
        else:
            edits.append(
                Edit(
                    "loss",
                    either.name,
                    ": this loss is " + ("new" if now else "gone"),
                    pair.spots(pair.removed, pair.added),
                )
            )
    edits += parameters.edits(matched)
    resized = any(edit.kind == "shape" for edit in edits)
    for pair in matched:
        edits += [*region_edits(pair), *unnamed_shape_edits(pair), *attribute_edits(pair, resized)]
    edits += precision_edits(matched, alone=not edits)
    notes = list(remarks(matched))
    if parameters.renumbered:
        before, after = parameters.renumbered[0]
        text = f"{plural(len(parameters.renumbered), 'parameter')} renumbered, such as {before} → {after}"
        if edits:
            notes.append(text)
        else:
            edits.append(Edit("renamed", "model", f": {text}"))
    added, removed = _count_ops(pairs) if edits else (0, 0)
    return Diff(
        tuple(gather(edits)), added, removed, tuple(notes), _only_in(new, old), _only_in(old, new), tuple(pairs)
    )
