"""The ops of compiled code, from the backward graph that the compiler keeps. Nothing is run or compiled."""

import linecache
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, takewhile
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from ...values import paths
from ...values.graph import Graph
from ...values.nodes import Call, Node, Region
from ...values.opaque import Opaque, opaque
from .. import private
from ..interruptions import optional
from ..inventory import Inventory
from ..private import GradFn
from ..user_code import Owner, owner_of_file, source_text
from .backward_graph import Doubt, Frame, Trace, TracedModule, read_backward_graph
from .cache import RegionCache
from .forward_ops import ForwardOp, ForwardOps, forward_ops

# By the class of the node. Inductor erases what we read when it caches the graph, in the first backward pass.
_KNOWN: WeakKeyDictionary[type, ForwardOps | None] = WeakKeyDictionary()


def _forward_ops(fn: GradFn) -> ForwardOps | None:
    if type(fn) not in _KNOWN:
        _KNOWN[type(fn)] = None  # what fails once is not tried again
        if private.compiled_backward_nodes(fn):
            _KNOWN[type(fn)] = forward_ops(read_backward_graph(fn))
    return _KNOWN[type(fn)]


def _source(trace: Trace | None) -> str:
    """The innermost line of the user's own code, or else of a library."""
    frames = trace.frames[::-1] if trace else ()
    for owner in (Owner.USER, Owner.LIBRARY):
        for frame in frames:
            if owner_of_file(frame.file) is owner:
                return source_text(frame.file, frame.line)
    return ""


def _argument_places(forward: ForwardOps, fn: GradFn) -> dict[ForwardOp, int]:
    """The input of the node that each argument with a gradient is. Only tensors have one."""
    needs = fn.needs_input_grad
    live = [position for position, (source, _) in enumerate(fn.next_functions) if source is not None]
    if len(needs) != len(forward.arguments) or sum(needs) != len(live):
        raise Doubt("the gradients do not line up with the arguments")
    return dict(zip((argument for argument, needed in zip(forward.arguments, needs) if needed), live))


def _parameter_names(graph: Graph, node: Node, places: Mapping[ForwardOp, int]) -> dict[ForwardOp, tuple[str, ...]]:
    sources = {op: graph.nodes[source] for op, place in places.items() if (source := node.inputs[place]) is not None}
    return {op: (source.name, *source.aliases) for op, source in sources.items() if source.kind == "parameter"}


def _check_outputs(forward: ForwardOps, node: Node) -> None:
    for slot, (op, at) in forward.outputs.items():
        found, true = op.results[at].shape if op.name else None, node.shapes[slot]
        if found is not None and true is not None and None not in found and found != true:
            raise Doubt("the gradients do not line up with the outputs")


def _node(op: ForwardOp, places: Mapping[ForwardOp, int], call: int) -> Node:
    slots = tuple(source.slot if source else 0 for source in op.inputs)
    return Node(
        kind="op",
        name=f"{op.name}Backward0",
        inputs=tuple(places[source.op] if source else None for source in op.inputs),
        slots=slots if any(slots) else (),
        shapes=tuple(result.shape for result in op.results),
        dtypes=tuple(result.dtype for result in op.results),
        attrs=op.attrs,
        call=call,
        source=_source(op.trace),
        constant=op.constant,
    )


def _region(graph: Graph, index: int, fn: GradFn, inventory: Inventory) -> Region | None:
    cache = RegionCache(graph, index, fn, inventory)
    if (forward := _forward_ops(fn)) is None or not forward.ops:
        return cache.recall()
    region = _region_of(forward, graph, index, fn, inventory)
    cache.keep(region, {frame.file for op in forward.ops if op.trace for frame in op.trace.frames})
    return region


def _region_of(forward: ForwardOps, graph: Graph, index: int, fn: GradFn, inventory: Inventory) -> Region:
    node, places = graph.nodes[index], _argument_places(forward, fn)
    _check_outputs(forward, node)
    parameters = _parameter_names(graph, node, places)
    modules = _ModuleFinder(_stacks_of(forward.ops), parameters, graph.call_of(node).path, inventory.kinds)
    nodes = [Node("input")] * len(node.inputs)
    for op in forward.ops:
        nodes.append(_node(op, places, modules.call_of(op)))
        places[op] = len(nodes) - 1
    rates = inventory.dropout_rates()
    return Region(
        node=index,
        nodes=tuple(nodes),
        calls=tuple(replace(call, rate=rates.get(call.path)) for call in modules.calls),
        outputs=tuple((slot, places[op], at) for slot, (op, at) in sorted(forward.outputs.items())),
        maybe_shifted=tuple(places[op] for op in _maybe_shifted(forward.ops)),
    )


def with_compiled_regions(graph: Graph, index: Mapping[GradFn, int], inventory: Inventory) -> Graph:
    """`index` has the graph's live nodes."""
    regions = []
    for fn in filter(private.is_custom, index):
        if opaque(graph.nodes[index[fn]]) is Opaque.COMPILED:
            with optional("the ops of compiled code"):  # a doubt, or a torch that keeps these things otherwise
                regions.append(_region(graph, index[fn], fn, inventory))
    return replace(graph, regions=tuple(filter(None, regions))) if any(regions) else graph


_ADDS = re.compile(r"\+|[\w)\]] ?-|\b(add|sub)_?\(")
_ENDS = re.compile(r"\b(return|lambda)\b.*[^(,\s]\s*$")


def _adds_before_return(frame: Frame) -> bool:
    for text in linecache.getlines(frame.file)[frame.line - 1 :]:
        code = text.partition("#")[0]
        if _ADDS.search(code):
            return True
        if _ENDS.search(code):
            break
    return False


def _maybe_shifted(ops: list[ForwardOp]) -> list[ForwardOp]:
    """The ops to whose result something without a gradient may be added, which leaves no step in the backward.

    It leaves a gap in the numbers. After the last op no gap shows, so there the source has to tell.
    """
    before_gaps = [op for op, following in pairwise(ops) if following.number > op.number + 1]
    frames = ops[-1].trace.frames if ops[-1].trace else ()
    adds = any(_adds_before_return(frame) for frame in frames if owner_of_file(frame.file) is not Owner.FRAMEWORK)
    return before_gaps + ops[-1:] if adds else before_gaps


Stack = tuple[TracedModule, ...]

_MOST_HOPS = 5  # from a variable to a module, through lists, bound methods and plain objects


def _by_variable(modules: Iterable[TracedModule], hops: int) -> dict[str, dict[TracedModule, str]]:
    """With two hops, `L['self'].blocks[0]` is the path `blocks.0` from the variable `L.self`."""
    groups: dict[str, dict[TracedModule, str]] = {}
    for module in modules:
        words = private.words_of_expression(module.expression)
        groups.setdefault(".".join(words[:hops]), {})[module] = ".".join(words[hops:])
    return groups


def _below(root: str, path: str) -> str:
    return ".".join(filter(None, (root, path)))


def _common(one: Stack, other: Stack) -> Stack:
    return tuple(module for module, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other)))


def _stacks_of(ops: Sequence[ForwardOp]) -> dict[ForwardOp, Stack]:
    """An op of an unknown call goes into the innermost one that has both its inputs, or both its neighbours."""
    following: dict[ForwardOp, Stack] = {}
    after: Stack = ()
    for op in reversed(ops):
        following[op] = after = op.trace.modules if op.trace and op.trace.function else after
    stacks: dict[ForwardOp, Stack] = {}
    before: Stack = ()
    for op in ops:
        if op.trace and op.trace.function:
            stacks[op] = op.trace.modules
        else:
            sources = [stacks.get(source.op, ()) for source in op.inputs if source]
            around_inputs = _common(*sources) if len(sources) == 2 else ()
            stacks[op] = max(_common(before, following[op]), around_inputs, key=len)
        before = stacks[op]
    return stacks


class _ModuleFinder:
    """Makes a region's calls. One compiled graph may serve many modules of the same class.

    `host` is the module that ran it, and `parameters` names those of its arguments.
    """

    def __init__(
        self,
        stacks: Mapping[ForwardOp, Stack],
        parameters: Mapping[ForwardOp, Sequence[str]],
        host: str,
        kinds: Mapping[str, str],
    ) -> None:
        self.calls = [Call()]
        self._stacks, self._parameters, self._kinds = stacks, parameters, kinds
        self._index_of: dict[tuple[int, str], int] = {}
        self._paths: dict[TracedModule, str] = {}
        traced = {module for stack in stacks.values() for module in stack}
        for hops in range(1, _MOST_HOPS + 1):
            for modules in _by_variable(traced - self._paths.keys(), hops).values():
                running = (*paths.lineage(host), "") if hops <= 2 else ()  # further down, a fit may be chance
                roots = dict.fromkeys([*self._roots(modules), *running])
                for root in roots:
                    if found := self._found_below(root, modules):
                        self._paths.update(found)
                        break

    def _roots(self, modules: Mapping[TracedModule, str]) -> Iterator[str]:
        """What a variable may have held: by the parameters that its modules take."""
        for op, stack in self._stacks.items():
            if stack and stack[-1] in modules:
                path = modules[stack[-1]]
                names = (name for source in op.inputs if source for name in self._parameters.get(source.op, ()))
                owners = (f".{paths.parent(name)}" for name in names)
                ending = f".{path}" if path else ""
                yield from (owner.removesuffix(ending)[1:] for owner in owners if owner.endswith(ending))

    def _found_below(self, root: str, modules: Mapping[TracedModule, str]) -> dict[TracedModule, str]:
        """Their paths, if most are there and none is of another class. A shared module is known by one path only."""
        found = {module: full for module, path in modules.items() if (full := _below(root, path)) in self._kinds}
        fits = all(module.kind.endswith(self._kinds[path]) for module, path in found.items())  # FSDP adds a prefix
        return found if fits and 2 * len(found) > len(modules) else {}

    def call_of(self, op: ForwardOp) -> int:
        """A module that was not found is left out, and its ops go to the call around it."""
        call = 0
        for module in self._stacks[op]:
            if (path := self._paths.get(module)) and path != self.calls[call].path:
                if (key := (call, module.call)) not in self._index_of:
                    self._index_of[key] = len(self.calls)
                    self.calls.append(Call(path, self._kinds[path], call))
                call = self._index_of[key]
        return call
