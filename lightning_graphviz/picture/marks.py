"""What a picture must point out and never fold away: findings and changes."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..values import paths
from ..values.graph import Finding, Graph


class Mark(NamedTuple):
    kind: Literal["warning", "added", "removed", "changed"]
    text: str
    details: tuple[str, ...] = ()


class PartMarks(NamedTuple):
    """The marks inside one part of a picture."""

    found: list[Mark]  # without repeats
    uniform: bool  # all that is in the part has the same mark, so opening it would tell no more


@dataclass
class Marks:
    nodes: dict[int, Mark] = field(default_factory=dict)
    paths: dict[str, Mark] = field(default_factory=dict)  # for modules that have no node
    edges: dict[tuple[int, int], str] = field(default_factory=dict)  # added or removed
    links: dict[tuple[int, int], str] = field(default_factory=dict)  # edges without a gradient, and their kinds
    terms: dict[str, Mark] = field(default_factory=dict)  # by name, for terms that have no op
    quiet: bool = False  # fold away all that has no mark

    def of_path(self, path: str) -> Mark | None:
        """The mark on a module or on one above it."""
        return next((self.paths[step] for step in paths.lineage(path) if step in self.paths), None)


def _mark_nodes_by_path(graph: Graph, marks: Marks) -> None:
    """Each op and parameter takes the mark of its module."""
    of_call = [marks.of_path(call.path) for call in graph.calls]
    for index, node in enumerate(graph.nodes):
        if mark := of_call[node.call] or (marks.of_path(node.name) if node.kind == "parameter" else None):
            marks.nodes[index] = mark


def mark_findings(graph: Graph, findings: Iterable[Finding]) -> Marks:
    warnings = [finding for finding in findings if finding.severity == "warning"]
    marks = Marks(paths={subject: Mark("warning", f.code) for f in warnings if not f.places for subject in f.subjects})
    if marks.paths:
        _mark_nodes_by_path(graph, marks)
    for finding in warnings:
        mark = Mark("warning", finding.code, finding.details)
        marks.nodes.update((node, mark) for name, node in finding.places if name == graph.name)
        if finding.code == "dead-term" and any(name == graph.name for name, _ in finding.places):
            marks.terms.update((subject, Mark("warning", finding.code)) for subject in finding.subjects)
    return marks
