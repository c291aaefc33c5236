"""Judges a record by the rules: one small file for each fault, named after its code, in `rules/`."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from msgspec.structs import replace

from ..values import paths
from ..values.errors import GraphError
from ..values.graph import Capture, Finding
from ..values.regions import StoredNode, inner_of, splice
from ..values.text import listing
from .case import Case
from .rule import Confirmation, Needs, Rule, Suspicion
from .rules import CODES, RULES

__all__ = ["CODES", "Ignore", "Verdict", "checked_entries", "judge", "judge_saved"]


class Inside:
    """A case with its regions spliced in, and the way back for what is found there."""

    def __init__(self, case: Case) -> None:
        capture = case.capture
        self._spliced = {graph.name: splice(graph) for graph in capture.graphs if graph.regions}
        graphs = (self._spliced[graph.name].graph if graph.regions else graph for graph in capture.graphs)
        self.case = Case(replace(capture, graphs=tuple(graphs))) if self._spliced else case
        self._maybe_shifted = {
            (graph.name, StoredNode(region.node, inner))
            for graph in capture.graphs
            for region in graph.regions
            for inner in region.maybe_shifted
        }

    def stored(self, finding: Finding, rule: Rule) -> Finding:
        """With the places of the stored graphs."""
        names = [name for name, _ in finding.places]
        places = [
            self._spliced[name].places[at] if name in self._spliced else StoredNode(at) for name, at in finding.places
        ]
        if rule.needs_direct_edge and (names[0], places[0]) in self._maybe_shifted:
            message = f"Unless the compiled code adds something to it, which can't be seen: {finding.message}"
            finding = replace(finding, severity="note", message=message)
        stored = tuple((name, place.node) for name, place in zip(names, places))
        return replace(finding, places=stored, inner_places=inner_of(places))


def checked_entries(option: str | Iterable[str]) -> tuple[str, ...]:
    if not isinstance(option, Iterable):
        raise GraphError(f"ignore must be a list of codes and module patterns, not {option!r}")
    entries = (option,) if isinstance(option, str) else tuple(option)
    for entry in entries:
        if not isinstance(entry, str) or not entry:
            raise GraphError(f"ignore takes codes and module patterns, not {entry!r}")
        meant_as_code = entry.replace("_", "-") in CODES or ("-" in entry and not set(entry) & set(".*?["))
        if meant_as_code and entry not in CODES:
            raise GraphError(f"ignore has the unknown code {entry!r}; the codes are {', '.join(CODES)}")
    return entries


class Ignore:
    """Codes, and glob patterns for modules. A module's pattern covers all that is inside it."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = set(entries)
        self._globs: dict[str, list[str]] = {}  # by the module that is spelt out before the first wildcard
        for entry in self._entries:
            if wildcard := re.search(r"[*?[]", entry):
                self._globs.setdefault(paths.parent(entry[: wildcard.start()]), []).append(entry)

    def covers(self, path: str) -> bool:
        if not self._entries:
            return False
        steps = list(paths.lineage(path))
        spellings = steps + [step + "." for step in steps]
        globs = [glob for step in ("", *steps) for glob in self._globs.get(step, ())]
        return not self._entries.isdisjoint(spellings) or any(fnmatchcase(s, glob) for s in spellings for glob in globs)

    def drops(self, finding: Finding) -> bool:
        return finding.code in self._entries or (bool(finding.subjects) and all(map(self.covers, finding.subjects)))


class Verdict(NamedTuple):
    findings: tuple[Finding, ...]
    doubts: tuple[Finding, ...] = ()  # the warnings that more batches could confirm
    unjudged: tuple[Rule, ...] = ()  # for want of what they need


def _without_ignored(capture: Capture, ignore: Ignore) -> Capture:
    """To the rules an ignored parameter is a frozen one, so that it drops out of a finding that has others."""
    parameters = tuple(
        replace(p, trainable=False, gradient=None) if ignore.covers(p.name) else p for p in capture.model.parameters
    )
    return replace(capture, model=replace(capture.model, parameters=parameters))


def _merged(findings: list[Finding]) -> tuple[Finding, ...]:
    """The same fault in another loss, or in another turn of a loop, is one finding with more places."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.code, finding.message), []).append(finding)
    return tuple(sorted(map(_as_one, groups.values()), key=lambda finding: finding.severity == "note"))


def _as_one(group: list[Finding]) -> Finding:
    places = tuple(place for one in group for place in one.places)
    inner = tuple(at for one in group for at in one.inner_places or [None] * len(one.places))
    return replace(group[-1], places=places, inner_places=inner if any(one.inner_places for one in group) else ())


def judge(capture: Capture) -> Verdict:
    """A suspicion stays a note until it is confirmed."""
    ignore = Ignore(capture.observed.ignore if capture.observed else ())
    unjudged = tuple(rule for rule in RULES if not rule.needs.is_met_by(capture))
    case = Case(_without_ignored(capture, ignore))
    inside, observed = Inside(case), case.observed
    findings, doubts = [], []
    for rule in RULES:
        if rule in unjudged or (observed.trouble.alarm and not rule.explains_nan):
            continue
        for suspicion in rule.find(inside.case if rule.sees_inside else case):
            finding = _finding(rule, suspicion, capture)
            if rule.sees_inside:
                finding = inside.stored(finding, rule)
            if ignore.drops(finding):
                continue
            needed = rule.confirmed_by if suspicion.confirmed_by is None else suspicion.confirmed_by
            is_confirmed = needed is Confirmation.PROOF or (observed.final and observed.batches >= needed)
            if not suspicion.note and not is_confirmed:
                doubts.append(finding)
                message = f"Not confirmed by enough batches: {finding.message}"
                finding = replace(finding, severity="note", message=message)
            findings.append(finding)
    return Verdict(_merged(findings), tuple(doubts), unjudged)


def _finding(rule: Rule, suspicion: Suspicion, capture: Capture) -> Finding:
    """Its line is its own; or else that of its first op, or of the first op of its first module."""
    subjects, message, ops, source = tuple(suspicion.subjects), suspicion.message, suspicion.ops, suspicion.source
    if not source and ops:
        if lines := listing((op.node.source for op in ops if op.node.source), 3):
            message += f" See {lines}."
        nodes = ops[0].loss.nodes
        source = next((nodes[at].source for at in range(ops[0].at, -1, -1) if nodes[at].kind == "op"), "")
    elif not source and subjects:
        source = capture.first_lines.get(subjects[0], "")
    severity: Literal["note", "warning"] = "note" if suspicion.note else "warning"
    places = tuple((op.graph_name, op.at) for op in ops)
    return Finding(rule.code, severity, subjects, message, places, suspicion.step, source, details=suspicion.details)


def judge_saved(capture: Capture) -> Capture:
    """A trace or a torchviz file, judged as far as it can be, with what could not be among its limits.

    A capture from training is returned as it is: it was judged then.
    """
    if capture.observed:
        return capture
    verdict = judge(capture)
    limits = (
        f"Not judged, as this file lacks {needs.value}: {', '.join(codes)}."
        for needs in Needs
        if (codes := [rule.code for rule in verdict.unjudged if rule.needs is needs])
    )
    return replace(capture, findings=verdict.findings, limits=tuple(limits))
