"""What a picture must point out and never fold away: findings, changes, and where two runs part."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..values import paths
from ..values.graph import Finding, Graph, Model
from ..values.inferred_modules import weights

ROUNDING = 1e-4  # outputs that are nearer than this agree


class Mark(NamedTuple):
    kind: Literal["warning", "added", "removed", "changed", "parted"]
    text: str
    details: tuple[str, ...] = ()
    of_parameters: bool = False  # it says nothing of the ops that take none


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
    distances: Mapping[str, float] = field(default_factory=dict)  # how far each module's output differs between runs

    def of_path(self, path: str) -> Mark | None:
        """The mark on a module or on one above it."""
        return next((self.paths[step] for step in paths.lineage(path) if step in self.paths), None)

    def of_modules(self, model: Model) -> dict[str, Mark]:
        """For the box of a module without ops: the mark of its first marked parameter."""
        found: dict[str, Mark] = {}
        for parameter in reversed(model.parameters if self.paths else ()):
            if mark := self.of_path(parameter.name):
                found.update(dict.fromkeys(paths.lineage(parameter.name), mark))
        return found


def _mark_nodes_by_path(graph: Graph, marks: Marks) -> None:
    """A module's mark goes on its parameters and the ops that take or hide them. If it has none, on all its ops."""
    leaf_of = weights(graph)
    of_call = [marks.of_path(call.path) for call in graph.calls]
    for index, node in enumerate(graph.nodes):
        if node.kind == "parameter":
            found = [marks.of_path(node.name)]
        else:
            found = [marks.nodes.get(leaf_of[source]) for source in node.inputs if source in leaf_of]
            found += map(marks.of_path, node.hides)
        if (around := of_call[node.call]) and (node.hides or not around.of_parameters):
            found.append(around)
        if mark := next(filter(None, found), None):
            marks.nodes[index] = mark


def mark_findings(graph: Graph, findings: Iterable[Finding]) -> Marks:
    warnings = [finding for finding in findings if finding.severity == "warning"]
    marks = Marks()
    if codes := {subject: finding.code for finding in warnings if not finding.places for subject in finding.subjects}:
        holders = paths.with_ancestors(parameter.name for parameter in graph.model.parameters)
        marks.paths = {path: Mark("warning", code, of_parameters=path in holders) for path, code in codes.items()}
        _mark_nodes_by_path(graph, marks)
    for finding in warnings:
        mark = Mark("warning", finding.code, finding.details)
        marks.nodes.update((node, mark) for name, node in finding.places if name == graph.name)
        if finding.code == "dead-term" and any(name == graph.name for name, _ in finding.places):
            marks.terms.update((subject, Mark("warning", finding.code)) for subject in finding.subjects)
    return marks
