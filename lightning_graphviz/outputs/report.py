"""A capture in words: `report.md`, and the summary that the command line and the page give."""

import math
from collections.abc import Iterable

from msgspec.structs import replace

from ..values.graph import Capture, Finding, Graph
from ..values.history import History
from ..values.nodes import Term
from ..values.run import Run
from ..values.text import listing, markdown, plural
from .history_table import history_table
from .tables import TRAINING_HEADER, Table, memory_json, memory_tables, table_markdown, term_tables, training_table


def graph_line(graph: Graph) -> str:
    return f"{graph.name}: {plural(graph.ops, 'op')}, {plural(graph.leaves, 'leaf', 'leaves')}"


def finding_json(finding: Finding, *more: str) -> dict[str, object]:
    return {key: getattr(finding, key) for key in ("code", "severity", "subjects", "message", *more)}


def dated(finding: Finding, capture: Capture) -> Finding:
    """With its step and its line, also where they are just those of its capture and its op."""
    lines = (capture.graph(name).nodes[node].source for name, node in finding.places)
    step = capture.step if finding.step is None else finding.step
    return replace(finding, step=step, source=finding.source or next(filter(None, lines), ""))


def run_findings(captures: Iterable[Capture]) -> list[Finding]:
    """Each from the capture in which it first was a warning, or else a note. Warnings come first."""
    every = [(finding, capture) for capture in captures for finding in capture.findings]
    every.sort(key=lambda pair: pair[0].severity == "note")
    first: dict[tuple[str, tuple[str, ...]], Capture] = {}
    found = []
    for finding, capture in every:
        # Several in one capture, such as one for each loss or spike, are all kept.
        if first.setdefault((finding.code, finding.subjects), capture) is capture:
            found.append(dated(finding, capture))
    return found


def _term_json(term: Term) -> dict[str, object]:
    """JSON has no NaN or infinity."""
    fields = {key: getattr(term, key) for key in ("name", "weight", "value", "trains", "share", "met_at", "source")}
    bad = [key for key, value in fields.items() if isinstance(value, float) and not math.isfinite(value)]
    return fields | dict.fromkeys(bad, "non-finite")


def _graph_json(graph: Graph) -> dict[str, object]:
    return {
        "name": graph.name,
        "ops": graph.ops,
        "leaves": graph.leaves,
        "fingerprint": graph.fingerprint,
        "terms": [_term_json(term) for term in graph.terms],
        "saved_for_backward": memory_json(graph),
    }


def summary_json(capture: Capture, findings: Iterable[Finding]) -> dict[str, object]:
    return {
        "fingerprint": capture.fingerprint,
        "step": capture.step,
        "rank": capture.rank,
        "graphs": [_graph_json(graph) for graph in capture.graphs],
        "findings": [finding_json(finding, "step", "source") for finding in findings],
        "limits": list(capture.limits),
    }


def capture_tables(capture: Capture, run: Run | None = None, *, memory: bool) -> list[Table]:
    """What trains what, and then each loss's terms and memory."""
    rows = training_table(capture, run)
    may_change = run and capture.observed and (len(run.captures) > 1 or not run.history.spans)
    title = f"What trains what, as of step {capture.step}" if may_change else "What trains what"
    tables = [Table(title, TRAINING_HEADER, rows)] if rows else []
    for graph in capture.graphs:
        tables += term_tables(graph)
        if memory:
            tables += memory_tables(graph)
    return tables


def report_markdown(capture: Capture, history: History | None = None) -> str:
    lines = [f"# Autograd graph at step {capture.step}", ""]
    lines += [f"Fingerprint `{capture.fingerprint}`. {markdown(listing(map(graph_line, capture.graphs), 16))}.", ""]
    findings = [f"- **{f.severity}** `{f.code}`: {markdown(f.message)}" for f in capture.findings]
    lines += ["## Findings", "", *(findings or ["None."]), ""]
    for table in filter(None, [history_table(history or capture.history), *capture_tables(capture, memory=True)]):
        lines += [table_markdown(table), ""]
    if capture.limits:
        lines += ["## What this capture could not see", "", *(f"- {markdown(limit)}" for limit in capture.limits), ""]
    return "\n".join(lines)
