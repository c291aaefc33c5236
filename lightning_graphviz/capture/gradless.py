"""The way into a graph that autograd does not show: which values went where without a gradient, as the tape saw."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ..values import paths
from ..values.graph import Graph
from ..values.nodes import Gradless, Link, StandIn
from . import private
from .attribution import path_of
from .inventory import Inventory, plain_shape
from .stack import RunningCall
from .tape import Tape
from .tape_ops import Input, Op, Source
from .walk import Walk

_MOST_APART = 4  # calls of one module from one place, or inputs of one name. More are a loop's, and become one
# Ops that hand values on as they are.
_LAYOUT = frozenset(
    {"view", "_unsafe_view", "reshape", "expand", "t", "transpose", "permute", "squeeze", "unsqueeze", "alias"}
    | {"select", "slice", "split", "split_with_sizes", "unbind", "as_strided", "detach", "clone", "_to_copy", "copy_"}
)

End = int | RunningCall | Input  # a node, a call without a node in the graph, or a tensor of the batch
Origins = dict[End, bool]  # for each, whether other ops lie between


class _Flow(NamedTuple):
    source: End
    target: End
    indirect: bool


class _FlowFinder:
    """Follows values back from where they were used to the nearest node, call or input that made them."""

    def __init__(self, graph: Graph, walk: Walk, tape: Tape) -> None:
        self._tape, self._walk = tape, walk
        self._node_of = {op.index: node for node, op in walk.taped.items()}
        self._functions = {op.call.function: node for node, op in walk.taped.items() if op.call and op.call.function}
        self._fns = {node: fn for fn, node in walk.index.items() if graph.nodes[node].kind == "op"}
        self._origins: dict[int, Origins] = {}  # by op
        self._inputs: dict[str, list[Input]] = {}
        self.shapes: dict[RunningCall, Op] = {}  # the op whose result was taken from each call
        self.outermost: dict[RunningCall | None, RunningCall] = {}  # for each call without a node, the largest such
        self.alike: dict[RunningCall, list[RunningCall]] = {}  # those that each stand-in stands for
        self._find_absent_calls()

    def _find_absent_calls(self) -> None:
        absent = []
        for call in self._tape.calls:
            if call.parent in self.outermost:
                self.outermost[call] = self.outermost[call.parent]
            elif self._is_absent(call):
                self.outermost[call] = call
                absent.append(call)
        keys = {call: (id(call.module()), self._walk.calls.get(call.parent)) for call in absent}
        counts, firsts = Counter(keys.values()), dict[object, RunningCall]()
        stand_in = {}
        for call, key in keys.items():
            stand_in[call] = firsts.setdefault(key, call) if counts[key] > _MOST_APART else call
            self.alike.setdefault(stand_in[call], []).append(call)
        self.outermost = {call: stand_in[largest] for call, largest in self.outermost.items()}

    def _is_absent(self, call: RunningCall) -> bool:
        """Is it a module's call that computes something, and has no node in the graph?"""
        if not call.kind or call in self._walk.calls or call.function in self._functions:
            return False
        return not all(op.name in _LAYOUT for op in self._ops_of(call))

    def _ops_of(self, call: RunningCall) -> list[Op]:
        return self._tape.between(call.first, call.last + 1)

    def _end_of(self, source: Source) -> End | None:
        if isinstance(source, Input):
            alike = self._inputs.setdefault(source.name, [])
            if source not in alike and len(alike) < _MOST_APART:
                alike.append(source)
            return source if source in alike else alike[-1]
        if not isinstance(source, Op):
            return None
        if source.call in self.outermost:
            self.shapes.setdefault(self.outermost[source.call], source)
            return self.outermost[source.call]
        if source.call and source.call.function in self._functions:
            return self._functions[source.call.function]
        return self._node_of.get(source.index)

    def _origins_of(self, source: Source) -> Origins:
        if (end := self._end_of(source)) is not None:
            return {end: False}
        return self._origins.get(source.index, {}) if isinstance(source, Op) else {}

    def origins(self, source: Source) -> Origins:
        pending, unknown = [source], dict[int, Op]()
        while pending:
            op = pending.pop()
            is_new = isinstance(op, Op) and op.index not in self._origins and op.index not in unknown
            if is_new and isinstance(op, Op) and op.is_known and self._end_of(op) is None:
                unknown[op.index] = op
                pending += op.takes
        for index, op in sorted(unknown.items()):
            found = self._origins[index] = {}
            for taken in op.takes:
                for end, indirect in self._origins_of(taken).items():
                    found[end] = found.get(end, True) and (indirect or op.name not in _LAYOUT)
        return self._origins_of(source)

    def _taken_by(self, call: RunningCall, *, live_too: bool) -> Iterator[Source]:
        for op in self._ops_of(call):
            for position, source in enumerate(op.takes):
                is_inner = isinstance(source, Op) and source.index >= call.first
                if not is_inner and (live_too or not op.live >> position & 1):
                    yield source

    def into_graph(self) -> Iterator[_Flow]:
        for node, op in self._walk.taped.items():
            if op.call and op.call.function:
                yield from self._flows(self._taken_by(op.call.function, live_too=False), node)
            elif op.live.bit_count() < len(op.takes):
                yield from self._flows((one for at, one in enumerate(op.takes) if not op.live >> at & 1), node)
        for node, fn in self._fns.items():
            if private.is_custom(fn):  # its own kernels show nothing, but what it saves is known again
                saved = private.peek_saved(fn, private.CUSTOM_SAVED)
                plain = (one for one in saved if private.storage_of(one) and not one.requires_grad)
                yield from self._flows(map(self._tape.source_of, plain), node)

    def into_call(self, stand_in: RunningCall) -> Iterator[_Flow]:
        for call in self.alike[stand_in]:
            yield from self._flows(self._taken_by(call, live_too=True), stand_in)

    def _flows(self, sources: Iterator[Source], target: End) -> Iterator[_Flow]:
        for source in sources:
            yield from (_Flow(end, target, indirect) for end, indirect in self.origins(source).items() if end != target)


class _Builder:
    def __init__(self, graph: Graph, walk: Walk, tape: Tape, inventory: Inventory) -> None:
        self._graph, self._walk, self._tape, self._inventory = graph, walk, tape, inventory
        self._tracker = _FlowFinder(graph, walk, tape)
        self._trainable = paths.with_ancestors(p.name for p in graph.model.parameters if p.trainable)
        self._nodes_by_op = sorted((op.index, node) for node, op in walk.taped.items())

    def build(self) -> Gradless:
        flows = list(self._tracker.into_graph())
        ends: list[End] = [*(flow.source for flow in flows), *self._idle_calls()]
        outside: dict[RunningCall | Input, None] = {}
        for end in ends:  # the list grows meanwhile
            if not isinstance(end, int) and end not in outside:
                outside[end] = None
                feeding = list(self._tracker.into_call(end)) if isinstance(end, RunningCall) else []
                flows += feeding
                ends += [flow.source for flow in feeding]
        ordered = sorted(outside, key=lambda end: (-1, end.name) if isinstance(end, Input) else (end.first, ""))
        numbers: dict[End, int] = {end: at for at, end in enumerate(ordered, len(self._graph.nodes))}
        stopped = {end: self._is_stopped(end) for end in {flow.source for flow in flows}}
        links: dict[tuple[int, int], Link] = {}
        for source, target, indirect in sorted(flows, key=lambda flow: flow.indirect):
            first, second = (end if isinstance(end, int) else numbers[end] for end in (source, target))
            links.setdefault((first, second), Link(first, second, stopped[source], indirect))
        return Gradless(tuple(map(self._stand_in, ordered)), tuple(links[pair] for pair in sorted(links)))

    def _idle_calls(self) -> Iterator[RunningCall]:
        """Those of layers that made no node. They are shown though nothing takes their output, as a box is anyway."""
        owning = paths.with_ancestors(parameter.name for parameter in self._graph.model.parameters)
        active = paths.with_ancestors(call.path for call in self._graph.calls)
        for call in self._tracker.alike:
            path = path_of(call, self._inventory)
            if path in owning and path not in active and not self._has_graph(call):
                yield call

    def _has_graph(self, call: RunningCall) -> bool:
        return any(op.depth for op in self._tape.between(call.first, call.last + 1))

    def _is_stopped(self, source: End) -> bool:
        """Would a gradient have gone on from here, but for a detach or no_grad?"""
        if not isinstance(source, RunningCall):
            return isinstance(source, int)
        if source.had_gradients or source.function:
            return self._has_graph(source)
        path = path_of(source, self._inventory)
        return path in self._trainable or (path == "" and bool(self._trainable))

    def _stand_in(self, end: RunningCall | Input) -> StandIn:
        if isinstance(end, Input):
            return StandIn(end.name, shape=end.shape)
        op = self._tracker.shapes.get(end) or self._tape.between(end.last, end.last + 1)[0]
        around = next((self._walk.calls[call] for call in end.lineage() if call in self._walk.calls), 0)
        at = bisect_left(self._nodes_by_op, (end.first, 0))
        before = self._nodes_by_op[at][1] if at < len(self._nodes_by_op) else len(self._graph.nodes) - 1
        shape = None if op.shape is None else plain_shape(op.shape)
        no_grad = not (end.had_gradients or end.function)
        return StandIn(path_of(end, self._inventory) or "", end.kind, shape, around, before, no_grad)


def find_gradless(graph: Graph, walk: Walk, tape: Tape, inventory: Inventory) -> Gradless:
    """Before the backward pass, while ops have their saved tensors."""
    return _Builder(graph, walk, tape, inventory).build()
