"""Adds to a graph, for its picture only, the batch's tensors and the module calls that left no op in it."""

from collections.abc import Sequence
from dataclasses import replace as replace_fields
from typing import NamedTuple

from msgspec.structs import replace

from ..values import paths
from ..values.graph import Graph
from ..values.nodes import Call, Gradless, Link, Node
from .marks import Mark, Marks

NO_GRAD = "no_grad"  # the attribute of a module call's node; as one, it keeps unlike calls from folding together


class WithStandIns(NamedTuple):
    """Its links are in `marks`. They are no op's inputs, so ops fold as they would without them."""

    graph: Graph
    marks: Marks
    moved: Sequence[int]  # the new index of each node


def _edge_kind(link: Link) -> str:
    return ("stopped" if link.stopped else "gradless") + ("-indirect" if link.indirect else "")


def _new_indices(graph: Graph) -> list[int]:
    """For the nodes, then the stand-ins. Each of those comes before the node that followed it."""
    places = [(at, 1) for at in range(len(graph.nodes))] + [(one.before, 0) for one in graph.gradless.stand_ins]
    moved = [0] * len(places)
    for new, old in enumerate(sorted(range(len(places)), key=places.__getitem__)):
        moved[old] = new
    return moved


def _stand_in_nodes(graph: Graph, moved: list[int]) -> tuple[list[Node], list[Call]]:
    """Each has its module's call. It `hides` a module that has no op elsewhere, which then needs no idle box."""
    first, calls, nodes = len(graph.nodes), list(graph.calls), []
    active = paths.with_ancestors([*(c.path for c in calls), *(n.name for n in graph.nodes if n.kind == "parameter")])
    inputs: dict[int, list[int]] = {}  # by which a stack of frozen layers is known as one
    for link in graph.gradless.links:
        if link.target >= first and moved[link.source] < moved[link.target]:
            inputs.setdefault(link.target, []).append(moved[link.source])
    for at, one in enumerate(graph.gradless.stand_ins, first):
        node = Node("input", one.kind or one.name, tuple(inputs.get(at, ())), shapes=(one.shape,), call=one.call)
        if one.kind:
            node = replace(node, attrs=((NO_GRAD, one.no_grad),))
        if one.kind and one.name:
            node = replace(node, call=len(calls), hides=() if one.name in active else (one.name,))
            calls.append(Call(one.name, one.kind, one.call))
        nodes.append(node)
    return nodes, calls


def _marks_of_modules(graph: Graph, marks: Marks) -> dict[str, Mark]:
    """The mark of a parameter in each module, as its idle box would have had."""
    marked = ((p.name, marks.of_path(p.name)) for p in reversed(graph.model.parameters)) if marks.paths else ()
    return {step: mark for name, mark in marked if mark for step in paths.lineage(name)}


def _moved_marks(graph: Graph, marks: Marks, stand_ins: list[Node], moved: list[int]) -> Marks:
    of_modules = _marks_of_modules(graph, marks)
    nodes = {moved[at]: mark for at, mark in marks.nodes.items()}
    for at, node in enumerate(stand_ins, len(graph.nodes)):
        nodes.update((moved[at], of_modules[path]) for path in node.hides if path in of_modules)
    edges = {(moved[source], moved[target]): kind for (source, target), kind in marks.edges.items()}
    links = {(moved[link.source], moved[link.target]): _edge_kind(link) for link in graph.gradless.links}
    return replace_fields(marks, nodes=nodes, edges=edges, links=links)


def with_stand_ins(graph: Graph, marks: Marks) -> WithStandIns:
    if graph.gradless == Gradless():
        return WithStandIns(graph, marks, range(len(graph.nodes)))
    moved = _new_indices(graph)
    order = sorted(range(len(moved)), key=moved.__getitem__)
    stand_ins, calls = _stand_in_nodes(graph, moved)
    nodes = [replace(n, inputs=tuple(None if at is None else moved[at] for at in n.inputs)) for n in graph.nodes]
    nodes += stand_ins
    measured = graph.measured
    if measured and measured.flow:  # the picture reads no other measurement by node
        flow = [*measured.flow, *[()] * len(stand_ins)]
        measured = replace(measured, flow=tuple(flow[at] for at in order))
    drawn = replace(
        graph,
        nodes=tuple(nodes[at] for at in order),
        calls=tuple(calls),
        measured=measured,
        terms=tuple(replace(term, nodes=tuple(moved[at] for at in term.nodes)) for term in graph.terms),
        gradless=Gradless(),
        varying=None,
    )
    return WithStandIns(drawn, _moved_marks(graph, marks, stand_ins, moved), moved[: len(graph.nodes)])
