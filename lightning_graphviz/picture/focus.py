"""Cuts one module's part out of a graph."""

import difflib

from msgspec.structs import replace

from ..values import paths
from ..values.errors import GraphError
from ..values.graph import Graph, Model
from ..values.inferred_modules import weights
from ..values.measurements import Measured
from ..values.nodes import Gradless, Node
from .marks import Marks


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
    sent = {moved[index]: measured.flow[index] for index in kept} if measured.flow else {}
    flow = tuple(sent.get(index, ()) for index in range(nodes)) if sent else ()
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
