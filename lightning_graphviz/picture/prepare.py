"""Changes a graph for its picture only: cuts one module's part out, or adds what ran without a gradient."""

import difflib
from collections.abc import Sequence
from dataclasses import replace as replace_fields
from typing import NamedTuple

from msgspec.structs import replace

from ..values import paths
from ..values.errors import GraphError
from ..values.graph import Graph, Model
from ..values.inferred_modules import weights
from ..values.measurements import Measured
from ..values.nodes import Call, Gradless, Link, Node
from .marks import Mark, Marks

NO_GRAD = "no_grad"  # the attribute of a module call's node; as one, it keeps unlike calls from folding together


def _refuse(graph: Graph, module: str) -> GraphError:
    if any(paths.within(path, module) for path, _ in graph.model.modules):
        return GraphError(f"module {module!r} has no op in the graph {graph.name!r}: it is frozen or not reached")
    known = sorted({step for call in graph.calls for step in paths.lineage(call.path)})
    close = difflib.get_close_matches(module, known) or [path for path in known if "." not in path][:5]
    return GraphError(f"there is no module {module!r}" + (f"; try {', '.join(close)}" if close else ""))


def _kept_nodes(graph: Graph, inside: list[bool], leaf_of: dict[int, int]) -> set[int]:
    """The ops of the calls that are `inside`, and the weights that they take."""
    kept = {i for i, node in enumerate(graph.nodes) if node.kind == "op" and inside[node.call] and i not in leaf_of}
    for index in reversed(range(len(graph.nodes))):
        if index in kept:
            kept.update(source for source in graph.nodes[index].inputs if source in leaf_of)
    return kept


def _copy_nodes(graph: Graph, kept: set[int]) -> tuple[list[Node], dict[int, int]]:
    """The kept nodes with a stub for each input from outside, and the new index of each."""
    nodes: list[Node] = []
    moved: dict[int, int] = {}
    for index in sorted(kept):
        node = graph.nodes[index]
        for source in node.inputs:
            if source is not None and source not in moved:
                moved[source] = len(nodes)
                nodes.append(Node("input", "input", shapes=graph.nodes[source].shapes[:1]))
        moved[index] = len(nodes)
        nodes.append(replace(node, inputs=tuple(None if s is None else moved[s] for s in node.inputs)))
    return nodes, moved


def _model_within(model: Model, module: str) -> Model:
    owned = (p for p in model.parameters if any(paths.within(name, module) for name in (p.name, *p.aliases)))
    return replace(model, parameters=tuple(owned))


def _measured_within(measured: Measured, kept: set[int], moved: dict[int, int], nodes: int) -> Measured:
    """What a picture shows of the measurements, with the nodes numbered anew."""
    if not measured.flow:
        return Measured(measured.gradients, discarded=measured.discarded)
    sent = {moved[index]: measured.flow[index] for index in kept}
    flow = tuple(sent.get(index, ()) for index in range(nodes))
    return Measured(measured.gradients, flow, discarded=measured.discarded)


def focus(graph: Graph, marks: Marks, module: str) -> tuple[Graph, Marks]:
    """The module's ops and weights, with a stub for each tensor that enters or leaves."""
    leaf_of = weights(graph)
    inside = [paths.within(call.path, module) for call in graph.calls]
    kept = _kept_nodes(graph, inside, leaf_of)
    if not kept:
        raise _refuse(graph, module)
    nodes, moved = _copy_nodes(graph, kept)
    for index, consumers in enumerate(graph.consumers()):
        if index in kept and index not in leaf_of and not kept.issuperset(consumers):
            nodes.append(Node("output", "output", (moved[index],), shapes=graph.nodes[index].shapes[:1]))
    # What lies above the module becomes the root.
    calls = tuple(call if inside[call.parent] else replace(call, parent=0) for call in graph.calls)
    measured = graph.measured and _measured_within(graph.measured, kept, moved, len(nodes))
    model = _model_within(graph.model, module)
    # Terms are of the whole loss, which is not in this picture.
    part = replace(graph, nodes=tuple(nodes), calls=calls, model=model, measured=measured)
    part = replace(part, terms=(), gradless=Gradless(), varying=None)
    return part, Marks({moved[i]: mark for i, mark in marks.nodes.items() if i in kept}, marks.paths)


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
    """The mark of the first marked parameter in each module, as its idle box would have had."""
    found: dict[str, Mark] = {}
    if marks.paths:
        for parameter in reversed(graph.model.parameters):
            if mark := marks.of_path(parameter.name):
                found.update(dict.fromkeys(paths.lineage(parameter.name), mark))
    return found


def _moved_marks(graph: Graph, marks: Marks, stand_ins: list[Node], moved: list[int]) -> Marks:
    of_modules = _marks_of_modules(graph, marks)
    nodes = {moved[at]: mark for at, mark in marks.nodes.items()}
    for at, node in enumerate(stand_ins, len(graph.nodes)):
        nodes.update((moved[at], of_modules[path]) for path in node.hides if path in of_modules)
    edges = {(moved[source], moved[target]): kind for (source, target), kind in marks.edges.items()}
    links = {(moved[link.source], moved[link.target]): _edge_kind(link) for link in graph.gradless.links}
    return replace_fields(marks, nodes=nodes, edges=edges, links=links)


def with_stand_ins(graph: Graph, marks: Marks) -> WithStandIns:
    """With a node for each of the batch's tensors, and for each module call that left no op in the graph."""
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
