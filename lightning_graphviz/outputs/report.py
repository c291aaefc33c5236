"""A capture in words: `report.md`, and the summary that the command line and the page give."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from ..values import paths
from ..values.base import numel
from ..values.graph import Capture, Finding, Graph, Model, Parameter
from ..values.text import listing, markdown, params_text, plural

_MOST_ROWS = 40  # about a screenful
_MOST_MODULES = 8  # named in one row, so that the table stays narrow


class Row(NamedTuple):
    """Modules that the same losses reach and the same optimizers update."""

    modules: str
    size: str
    losses: str
    optimizers: str


class _Training(NamedTuple):
    """A row's last two cells."""

    losses: str
    optimizers: str


def _reaches(graph: Graph) -> set[str]:
    """The parameters in the graph, and the trainable ones of modules that ran inside an opaque op."""
    reached = {node.name for node in graph.nodes if node.kind == "parameter"}
    if hidden := {path for node in graph.nodes for path in node.hides}:
        trainable = (parameter.name for parameter in graph.model.parameters if parameter.trainable)
        reached.update(name for name in trainable if not hidden.isdisjoint(paths.lineage(name)))
    return reached


def _training_of(parameter: Parameter, losses: list[str], model: Model) -> _Training:
    reached_by = ", ".join(losses) or ("none" if parameter.trainable else "frozen")
    if model.optimizers is None:
        return _Training(reached_by, "unknown" if losses or parameter.trainable else "none")
    holders = ", ".join(model.optimizers[index] for index in parameter.optimizers)
    if holders and not losses:  # an optimizer passes over a parameter that has no gradient
        return _Training(reached_by, f"none (held by {holders})")
    return _Training(reached_by, holders or "none")


def _groups(capture: Capture) -> dict[_Training, list[Parameter]]:
    """The parameters, by the losses that reach them and the optimizers that update them."""
    model = capture.model
    reached_by: dict[str, list[str]] = {}
    for graph in capture.graphs:
        for name in _reaches(graph):
            reached_by.setdefault(name, []).append(graph.name)
    measured = any(parameter.gradient is not None for parameter in model.parameters)
    groups: dict[_Training, list[Parameter]] = {}
    for parameter in model.parameters:
        # Compiled code is linked also to parameters that it sends no gradient.
        losses = [] if measured and parameter.gradient is None else reached_by.get(parameter.name, [])
        groups.setdefault(_training_of(parameter, losses, model), []).append(parameter)
    return groups


def training_table(capture: Capture) -> list[Row]:
    """Which loss reaches which module, and which optimizer updates it."""
    groups = _groups(capture)
    index = paths.Index(p.name for p in capture.model.parameters)
    rows = []
    for training, members in islice(groups.items(), _MOST_ROWS):
        modules = paths.summary(index.cover([p.name for p in members]), _MOST_MODULES)
        size = params_text(sum(numel(p.shape) for p in members))
        rows.append(Row(modules, size, training.losses, training.optimizers))
    if len(groups) > _MOST_ROWS:
        rows.append(Row(f"{len(groups) - _MOST_ROWS} more rows", "", "", ""))
    return rows


def graph_line(graph: Graph) -> str:
    return f"{graph.name}: {plural(graph.ops, 'op')}, {plural(graph.leaves, 'leaf', 'leaves')}"


def finding_json(finding: Finding) -> dict[str, object]:
    return {
        "code": finding.code,
        "severity": finding.severity,
        "subjects": list(finding.subjects),
        "message": finding.message,
    }


class DatedFinding(NamedTuple):
    finding: Finding
    step: int
    source: str  # file:line, or empty


def run_findings(captures: Iterable[Capture]) -> list[DatedFinding]:
    """Each once, where it first was a warning or else a note. Warnings come first."""
    dated = [_dated(finding, capture) for capture in captures for finding in capture.findings]
    first: dict[tuple[str, tuple[str, ...]], list[DatedFinding]] = {}
    for one in sorted(dated, key=lambda one: one.finding.severity == "note"):
        alike = first.setdefault((one.finding.code, one.finding.subjects), [])
        if not alike or (alike[0].step, alike[0].finding.severity) == (one.step, one.finding.severity):
            alike.append(one)
    return [one for alike in first.values() for one in alike]


def _dated(finding: Finding, capture: Capture) -> DatedFinding:
    sources = (capture.graph(name).nodes[node].source for name, node in finding.places)
    return DatedFinding(
        finding, capture.step if finding.step is None else finding.step, next(filter(None, sources), "")
    )


def summary_json(capture: Capture, findings: Iterable[DatedFinding]) -> dict[str, object]:
    return {
        "fingerprint": capture.fingerprint,
        "step": capture.step,
        "rank": capture.rank,
        "graphs": [
            {"name": g.name, "ops": g.ops, "leaves": g.leaves, "fingerprint": g.fingerprint} for g in capture.graphs
        ],
        "findings": [{**finding_json(one.finding), "step": one.step, "source": one.source} for one in findings],
        "limits": list(capture.limits),
    }


def report_markdown(capture: Capture) -> str:
    lines = [f"# Autograd graph at step {capture.step}", ""]
    lines += [f"Fingerprint `{capture.fingerprint}`. {markdown(listing(map(graph_line, capture.graphs), 16))}.", ""]
    findings = [f"- **{f.severity}** `{f.code}`: {markdown(f.message)}" for f in capture.findings]
    lines += ["## Findings", "", *(findings or ["None."]), ""]
    if rows := training_table(capture):
        lines += ["## What trains what", "", "| modules | size | reached by | updated by |", "|---|---|---|---|"]
        lines += [*(f"| {' | '.join(map(markdown, row))} |" for row in rows), ""]
    if capture.limits:
        lines += ["## What this capture could not see", "", *(f"- {markdown(limit)}" for limit in capture.limits), ""]
    return "\n".join(lines)
