"""One small rule for each fault, in a file named after its code: a record in, findings out (docs/findings.md)."""

from typing import Literal, NamedTuple

from msgspec.structs import replace

from ..values.graph import Capture, Finding
from ..values.measurements import Observed
from ..values.text import listing
from .ignore import Ignore
from .inside import SEE_INSIDE, Inside
from .rule import Confirmation, Needs, Rule, Suspicion
from .rules import CODES, RULES

__all__ = ["CODES", "Verdict", "judge", "judge_saved"]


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


def _is_confirmed(suspicion: Suspicion, rule: Rule, observed: Observed) -> bool:
    needed = rule.confirmed_by if suspicion.confirmed_by is None else suspicion.confirmed_by
    return needed is Confirmation.PROOF or (observed.final and observed.batches >= needed)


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
    observed = capture.observed or Observed(final=True)
    ignore = Ignore(observed.ignore)
    unjudged = tuple(rule for rule in RULES if not rule.needs.is_met_by(capture))
    capture = _without_ignored(capture, ignore)
    inside = Inside(capture)
    findings, doubts = [], []
    for rule in (rule for rule in RULES if rule not in unjudged and (rule.explains_nan or not observed.alarm)):
        seen = inside.capture if rule.code in SEE_INSIDE else capture
        for suspicion in rule.find(seen, observed):
            finding = _finding(rule, suspicion, seen)
            if seen is not capture:
                finding = inside.stored(finding)
            if ignore.drops(finding):
                continue
            if not suspicion.note and not _is_confirmed(suspicion, rule, observed):
                doubts.append(finding)
                finding = replace(
                    finding, severity="note", message=f"Not confirmed by enough batches: {finding.message}"
                )
            findings.append(finding)
    return Verdict(_merged(findings), tuple(doubts), unjudged)


def _finding(rule: Rule, suspicion: Suspicion, capture: Capture) -> Finding:
    places = tuple((spot.graph, spot.node) for spot in suspicion.spots)
    subjects, message = tuple(suspicion.subjects), suspicion.message
    lines = (capture.graph(spot.graph).nodes[spot.node].source for spot in suspicion.spots if not suspicion.source)
    if named_lines := listing(filter(None, lines), 3):
        message += f" See {named_lines}."
    source = suspicion.source or _line_of(suspicion, capture)
    severity: Literal["note", "warning"] = "note" if suspicion.note else "warning"
    return Finding(rule.code, severity, subjects, message, places, suspicion.step, source, details=suspicion.details)


def _line_of(suspicion: Suspicion, capture: Capture) -> str:
    """That of its first op; or else of the first op of its first module."""
    for spot in suspicion.spots[:1]:
        nodes = capture.graph(spot.graph).nodes
        return next((nodes[at].source for at in range(spot.node, -1, -1) if nodes[at].kind == "op"), "")
    return next((capture.first_lines.get(subject, "") for subject in suspicion.subjects), "")


def judge_saved(capture: Capture) -> Capture:
    """A trace or a torchviz file, judged as far as it can be, with what could not be among its limits.

    A capture from training is returned as it is: it was judged then.
    """
    if capture.observed or capture.findings or capture.limits or capture.model.optimizers is not None:
        return capture
    verdict = judge(capture)
    limits = (
        f"Not judged, as this file lacks {needs.value}: {', '.join(codes)}."
        for needs in Needs
        if (codes := [rule.code for rule in verdict.unjudged if rule.needs is needs])
    )
    return replace(capture, findings=verdict.findings, limits=tuple(limits))
