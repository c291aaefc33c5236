"""A capture in words: `report.md`, and the summary that the command line and the page give."""

from itertools import islice
from typing import NamedTuple

from ..values import paths
from ..values.base import numel
from ..values.graph import Capture, Finding, Graph, Parameter
from ..values.text import listing, markdown, params_text, plural

_MOST_ROWS = 40


class Row(NamedTuple):
    """Modules that the same losses reach and the same optimizers update."""

    modules: str
    size: str
    losses: str
    optimizers: str


def _reaches(graph: Graph) -> set[str]:
    hidden = {path for node in graph.nodes for path in node.hides}
    behind = (p.name for p in graph.model.parameters if p.trainable and not hidden.isdisjoint(paths.lineage(p.name)))
    return {node.name for node in graph.nodes if node.kind == "parameter"}.union(behind if hidden else ())


def _groups(capture: Capture) -> dict[tuple[str, str], list[Parameter]]:
    """The parameters, by the losses that reach them and the optimizers that hold them."""
    model = capture.model
    reached_by: dict[str, list[str]] = {}
    for graph in capture.graphs:
        for name in _reaches(graph):
            reached_by.setdefault(name, []).append(graph.name)
    measured = any(parameter.gradient is not None for parameter in model.parameters)
    groups: dict[tuple[str, str], list[Parameter]] = {}
    for p in model.parameters:
        # Compiled code is linked also to parameters that it sends no gradient.
        losses = "" if measured and p.gradient is None else ", ".join(reached_by.get(p.name, ()))
        held = "unknown" if model.optimizers is None else ", ".join(model.optimizers[i] for i in p.optimizers)
        groups.setdefault((losses or ("none" if p.trainable else "frozen"), held or "none"), []).append(p)
    return groups


def training_table(capture: Capture) -> list[Row]:
    """Which loss reaches which module, and which optimizer updates it."""
    groups = _groups(capture)
    index = paths.Index(p.name for p in capture.model.parameters)
    rows = []
    for (losses, held), members in islice(groups.items(), _MOST_ROWS):
        modules = paths.summary(index.cover([p.name for p in members]), 8)
        rows.append(Row(modules, params_text(sum(numel(p.shape) for p in members)), losses, held))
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


def summary_json(capture: Capture) -> dict[str, object]:
    return {
        "fingerprint": capture.fingerprint,
        "step": capture.step,
        "rank": capture.rank,
        "graphs": [
            {"name": g.name, "ops": g.ops, "leaves": g.leaves, "fingerprint": g.fingerprint} for g in capture.graphs
        ],
        "findings": list(map(finding_json, capture.findings)),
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
