"""Puts the recovered ops of compiled and checkpointed code in place of the nodes that hide them."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from operator import itemgetter
from typing import NamedTuple

from msgspec.structs import replace

from . import paths
from .graph import Finding, Graph
from .inferred_modules import with_modules
from .measurements import Measured
from .nodes import Call, Gradless, Node, Region, Term
from .opaque import Opaque, opaque
from .ops import op_name

Output = tuple[int | None, int]  # a node, and which of its outputs


class StoredNode(NamedTuple):
    """A node of the stored graph, or one of the nodes of its region."""

    node: int
    inner: int | None = None


class Spliced(NamedTuple):
    """An ordinary graph, and how its nodes go with those that are stored."""

    graph: Graph
    places: Sequence[StoredNode]  # of each of its nodes
    indices: dict[StoredNode, int]  # a region's own node is its last result. What does not reach the loss is missing

    def nodes_at(self, nodes: Sequence[int], inner: Sequence[int | None] = ()) -> tuple[int, ...]:
        places = (StoredNode(node, within) for node, within in zip_longest(nodes, inner))
        return tuple(self.indices[place] for place in places if place in self.indices)

    def finding(self, stored: Finding) -> Finding:
        """With its places in this graph as this graph numbers them."""
        places = []
        for (name, node), inner in zip_longest(stored.places, stored.inner_places):
            places += [(name, at) for at in (self.nodes_at([node], [inner]) if name == self.graph.name else [node])]
        return replace(stored, places=tuple(places), inner_places=())

    def stored_term(self, term: Term) -> Term:
        places = [self.places[node] for node in term.nodes]
        return replace(term, nodes=tuple(place.node for place in places), inner_nodes=inner_of(places))


def inner_of(places: Sequence[StoredNode]) -> tuple[int | None, ...]:
    """As it is stored: empty if no place is in a region."""
    return tuple(place.inner for place in places) if any(place.inner is not None for place in places) else ()


def _with_inputs(node: Node, inputs: Sequence[Output], call: int) -> Node:
    slots = tuple(slot for _, slot in inputs)
    return replace(node, inputs=tuple(source for source, _ in inputs), slots=slots if any(slots) else (), call=call)


def _members(graph: Graph) -> Counter[int]:
    """How many ops and calls each call has directly."""
    ops = (node.call for node in graph.nodes if node.kind == "op")
    return Counter([*ops, *(call.parent for call in graph.calls[1:])])


def _only_module(region: Region, merged: Sequence[bool]) -> int | None:
    """The one call that has all the region's ops, if there is one."""
    tops = [at for at, call in enumerate(region.calls) if not merged[at] and merged[call.parent]]
    has_own_ops = any(node.kind == "op" and merged[node.call] for node in region.nodes)
    return tops[0] if len(tops) == 1 and not has_own_ops else None


class _Splicer:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._members = graph, _members(graph)
        self.nodes: list[Node] = []
        self.places: list[StoredNode] = []
        self.calls = list(graph.calls)
        self.indices: dict[StoredNode, int] = {}
        self._results: dict[int, dict[int, Output]] = {}  # of each region, by its node's output
        self._parameters: dict[str, int] = {}  # a checkpoint has leaves of its own, which others may have too
        regions = {region.node: region for region in graph.regions}
        for index, node in enumerate(graph.nodes):
            inputs = [self._output(source, node.slot_of(at)) for at, source in enumerate(node.inputs)]
            if index in regions:
                self._add_region(regions[index], node, inputs)
            else:
                self._add(_with_inputs(node, inputs, node.call), StoredNode(index))

    def _output(self, source: int | None, slot: int) -> Output:
        if source is None:
            return None, 0
        if source not in self._results:
            return self.indices[StoredNode(source)], slot
        found = self._results[source].get(slot, (None, 0))
        if found[0] is not None:
            self.indices[StoredNode(source)] = max(found[0], self.indices.get(StoredNode(source), 0))
        return found

    def _add(self, node: Node, place: StoredNode) -> None:
        index = len(self.nodes)
        if node.kind == "parameter" and node.name:
            index = self._parameters.setdefault(node.name, index)
        self.indices[place] = index
        if index == len(self.nodes):
            self.nodes.append(node)
            self.places.append(place)

    def _add_region(self, region: Region, hiding: Node, arguments: Sequence[Output]) -> None:
        def output(source: int | None, slot: int) -> Output:
            if source is None:
                return None, 0
            return (
                arguments[source] if source < len(arguments) else (self.indices[StoredNode(region.node, source)], slot)
            )

        calls = self._add_calls(region, hiding)
        for inner, node in enumerate(region.nodes[len(arguments) :], len(arguments)):
            inputs = [output(source, node.slot_of(at)) for at, source in enumerate(node.inputs)]
            self._add(_with_inputs(node, inputs, calls[node.call]), StoredNode(region.node, inner))
        self._results[region.node] = {slot: output(source, at) for slot, source, at in region.outputs}

    def _add_calls(self, region: Region, hiding: Node) -> list[int]:
        """The region is marked on a module's call if it is all of that. Otherwise it gets a call of its own."""
        host, how = hiding.call, (opaque(hiding) or Opaque.CUSTOM).adjective
        path = self.calls[host].path
        merged = [not at or paths.within(path, call.path) for at, call in enumerate(region.calls)]
        marked = None
        if host and self._members[host] == 1:
            self.calls[host] = replace(self.calls[host], region=how)
        elif (marked := _only_module(region, merged)) is None:
            self.calls.append(Call(path, parent=host, region=how))
            host = len(self.calls) - 1
        indices: list[int] = []
        for at, call in enumerate(region.calls):
            indices.append(host if merged[at] else len(self.calls))
            if not merged[at]:
                self.calls.append(replace(call, parent=indices[call.parent], region=how if at == marked else ""))
        return indices


def _reaching_outputs(nodes: Sequence[Node]) -> list[int]:
    """Compiled code is linked to all its parameters, also through results that the loss does not use."""
    reached = {index for index, node in enumerate(nodes) if node.kind in ("output", "base")}
    for index in reversed(range(len(nodes))):
        if index in reached:
            reached.update(source for source in nodes[index].inputs if source is not None)
    return sorted(reached)


def _measured(measured: Measured, places: Sequence[StoredNode]) -> Measured:
    """What pictures and the rules on structure use. Nothing is measured inside a region."""
    flow = (measured.flow[node] if inner is None else () for node, inner in places) if measured.flow else ()
    return Measured(measured.gradients, tuple(flow), joint=measured.joint, discarded=measured.discarded)


def _takers_of_data(spliced: Spliced, nodes: Sequence[Node]) -> dict[int, list[int]]:
    """For each region, its ops that take a tensor without a gradient. A product's is a mask or a factor."""
    takers: dict[int, list[int]] = {}
    for index, (place, node) in enumerate(zip(spliced.places, nodes)):
        name = op_name(node.name)
        takes_target = "Loss" in name or "CrossEntropy" in name or not node.shape  # a recovered loss does not show it
        if place.inner is not None and (takes_target or (None in node.inputs and name not in ("Mul", "Div"))):
            takers.setdefault(place.node, []).append(index)
    return takers


def _gradless(graph: Graph, spliced: Spliced, nodes: Sequence[Node]) -> Gradless:
    """A link into a region leads, by other ops, to its result; or to its one op that takes data, if it has just one."""
    count, regions = len(spliced.places), {region.node for region in graph.regions}
    stand_ins = {len(graph.nodes) + at: count + at for at in range(len(graph.gradless.stand_ins))}
    sources = {place.node: index for place, index in spliced.indices.items() if place.inner is None} | stand_ins
    targets = sources | {at: ops[0] for at, ops in _takers_of_data(spliced, nodes).items() if len(ops) == 1}
    links = (
        replace(
            link,
            source=sources[link.source],
            target=targets[link.target],
            indirect=link.indirect or link.target in regions,
        )
        for link in graph.gradless.links
        if link.source in sources and link.target in targets
    )
    moved = (
        replace(one, before=bisect_left(spliced.places, one.before, hi=count - 1, key=itemgetter(0)))
        for one in graph.gradless.stand_ins
    )
    return Gradless(tuple(moved), tuple(links))


def with_modules_around_regions(graph: Graph) -> Graph:
    """As `with_modules`. A region knows its own modules, so the parameters that it takes say nothing of its place."""
    hiding = {region.node for region in graph.regions}
    if not hiding or len(graph.calls) > 1:
        return with_modules(graph)
    bare = tuple(replace(node, inputs=()) if at in hiding else node for at, node in enumerate(graph.nodes))
    placed = with_modules(replace(graph, nodes=bare))
    return replace(placed, nodes=tuple(replace(node, call=at.call) for node, at in zip(graph.nodes, placed.nodes)))


def splice(graph: Graph) -> Spliced:
    """The graph as it would be without compiling and checkpointing, as nearly as is known."""
    if not graph.regions:
        same = [StoredNode(index) for index in range(len(graph.nodes))]
        return Spliced(graph, same, {place: place.node for place in same})
    whole = _Splicer(graph)
    moved = {old: new for new, old in enumerate(_reaching_outputs(whole.nodes) or range(len(whole.nodes)))}
    kept = (whole.nodes[old] for old in moved)
    nodes = tuple(replace(n, inputs=tuple(None if s is None else moved[s] for s in n.inputs)) for n in kept)
    places = [whole.places[old] for old in moved]
    spliced = Spliced(graph, places, {place: moved[old] for place, old in whole.indices.items() if old in moved})
    terms = tuple(replace(t, nodes=spliced.nodes_at(t.nodes, t.inner_nodes), inner_nodes=()) for t in graph.terms)
    measured = graph.measured and _measured(graph.measured, places)
    opened = replace(graph, nodes=nodes, calls=tuple(whole.calls), terms=terms, measured=measured, regions=())
    varying = graph.varying and spliced.nodes_at(graph.varying)  # which says nothing of the ops in a region
    opened = replace(opened, gradless=_gradless(graph, spliced, nodes), varying=varying)
    return spliced._replace(graph=opened)
