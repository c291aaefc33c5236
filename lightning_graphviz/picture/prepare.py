"""Changes a graph for its picture only: cuts one module's part out, or adds what ran without a gradient.

Either first adds its nodes at the end, and then puts all in the order of the picture.
"""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import replace as replace_fields
from typing import NamedTuple

from msgspec.structs import replace

from ..values import paths
from ..values.errors import GraphError
from ..values.graph import Graph
from ..values.inferred_modules import weights
from ..values.measurements import Measured
from ..values.nodes import Call, Gradless, Node
from .marks import Marks

NO_GRAD = "no_grad"  # the attribute of a module call's node; as one, it keeps unlike calls from folding together


class Prepared(NamedTuple):
    graph: Graph
    marks: Marks
    moved: Mapping[int, int]  # the new index of each node


def _in_order(graph: Graph, marks: Marks, order: Iterable[int]) -> Prepared:
    """Of what else goes by node, it keeps only what a picture reads."""
    moved = {old: new for new, old in enumerate(order)}
    kept = (graph.nodes[at] for at in moved)
    nodes = tuple(replace(node, inputs=tuple(None if at is None else moved[at] for at in node.inputs)) for node in kept)
    if measured := graph.measured:
        sent = dict(enumerate(measured.flow))
        flow = tuple(sent.get(at, ())[: len(graph.nodes[at].inputs)] for at in moved) if sent else ()
        measured = Measured(measured.gradients, flow, discarded=measured.discarded)
    terms = tuple(replace(term, nodes=tuple(moved[at] for at in term.nodes)) for term in graph.terms)
    graph = replace(graph, nodes=nodes, measured=measured, terms=terms, gradless=Gradless(), varying=None)
    marks = replace_fields(
        marks,
        nodes={moved[at]: mark for at, mark in marks.nodes.items()},
        edges={(moved[source], moved[target]): kind for (source, target), kind in marks.edges.items()},
        links={(moved[source], moved[target]): kind for (source, target), kind in marks.links.items()},
    )
    return Prepared(graph, marks, moved)


def _refuse(graph: Graph, module: str) -> GraphError:
    if any(paths.within(path, module) for path, _ in graph.model.modules):
        return GraphError(f"module {module!r} has no op in the graph {graph.name!r}: it is frozen or not reached")
    known = sorted({step for call in graph.calls for step in paths.lineage(call.path)})
    close = difflib.get_close_matches(module, known) or [path for path in known if "." not in path][:5]
    return GraphError(f"there is no module {module!r}" + (f"; try {', '.join(close)}" if close else ""))


def focus(graph: Graph, marks: Marks, module: str) -> tuple[Graph, Marks]:
    """The module's ops and weights, with a stub for each tensor that enters or leaves."""
    nodes, leaf_of, consumers = list(graph.nodes), weights(graph), graph.consumers()
    inside = [paths.within(call.path, module) for call in graph.calls]
    kept: set[int] = set()
    for at, node in reversed(list(enumerate(nodes))):
        is_taken_weight = at in leaf_of and not kept.isdisjoint(consumers[at])
        if is_taken_weight or (at not in leaf_of and node.kind == "op" and inside[node.call]):
            kept.add(at)
    if not kept:
        raise _refuse(graph, module)
    order = []
    for at in sorted(kept):
        for source in nodes[at].inputs:
            if source is not None and source not in kept:
                nodes[source] = Node("input", "input", shapes=nodes[source].shapes[:1])
                order.append(source)
        order.append(at)
    for at in sorted(kept - leaf_of.keys()):
        if not kept.issuperset(consumers[at]):
            order.append(len(nodes))
            nodes.append(Node("output", "output", (at,), shapes=nodes[at].shapes[:1]))
    # What lies above the module becomes the root. Terms are of the whole loss, which is not in this picture.
    calls = tuple(call if inside[call.parent] else replace(call, parent=0) for call in graph.calls)
    owned = (p for p in graph.model.parameters if any(paths.within(name, module) for name in (p.name, *p.aliases)))
    model = replace(graph.model, parameters=tuple(owned))
    part = replace(graph, nodes=tuple(nodes), calls=calls, model=model, terms=())
    marks = Marks({at: mark for at, mark in marks.nodes.items() if at in kept}, marks.paths)
    return _in_order(part, marks, dict.fromkeys(order))[:2]


def with_stand_ins(graph: Graph, marks: Marks) -> Prepared:
    """With a node for each of the batch's tensors, and for each module call that left no op in the graph.

    Their links go into the marks. They are no op's inputs, so ops fold as they would without them.
    """
    nodes, calls, stand_ins = list(graph.nodes), list(graph.calls), graph.gradless.stand_ins
    if graph.gradless == Gradless():
        return Prepared(graph, marks, {at: at for at in range(len(nodes))})
    # Each stand-in comes before the node that followed it.
    places = [(at, 1, at) for at in range(len(nodes))]
    places += [(one.before, 0, at) for at, one in enumerate(stand_ins, len(nodes))]
    marks = replace_fields(marks, nodes=dict(marks.nodes), links={})
    inputs: dict[int, list[int]] = {}  # by which a stack of frozen layers is known as one
    for link in graph.gradless.links:
        kind = ("stopped" if link.stopped else "gradless") + ("-indirect" if link.indirect else "")
        marks.links[link.source, link.target] = kind
        if places[link.source] < places[link.target]:
            inputs.setdefault(link.target, []).append(link.source)
    active = paths.with_ancestors([*(call.path for call in calls), *(n.name for n in nodes if n.kind == "parameter")])
    of_modules = marks.of_modules(graph.model)
    for at, one in enumerate(stand_ins, len(nodes)):
        node = Node("input", one.kind or one.name, tuple(inputs.get(at, ())), shapes=(one.shape,), call=one.call)
        if one.kind:
            node = replace(node, attrs=((NO_GRAD, one.no_grad),))
        if one.kind and one.name:  # it `hides` a module that has no op elsewhere, which then needs no idle box
            node = replace(node, call=len(calls), hides=() if one.name in active else (one.name,))
            calls.append(Call(one.name, one.kind, one.call))
        marks.nodes.update((at, of_modules[path]) for path in node.hides if path in of_modules)
        nodes.append(node)
    return _in_order(replace(graph, nodes=tuple(nodes), calls=tuple(calls)), marks, (at for *_, at in sorted(places)))
