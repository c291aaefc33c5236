"""The ops of compiled code, from the backward graph that the compiler keeps. Nothing is run or compiled."""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from ...values.graph import Graph
from ...values.nodes import Node, Region
from ...values.opaque import Opaque, opaque
from .. import private
from ..interruptions import optional
from ..inventory import Inventory
from ..private import GradFn
from ..user_code import Owner, owner_of_file, source_text
from .added_constants import maybe_shifted
from .backward_graph import Doubt, Trace, read_backward_graph
from .cache import RegionCache
from .forward_ops import ForwardOps, Op, forward_ops
from .modules import ModuleFinder, stacks_of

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
    lines = (frame for owner in (Owner.USER, Owner.LIBRARY) for frame in frames if owner_of_file(frame.file) is owner)
    return next((source_text(frame.file, frame.line) for frame in lines), "")


def _argument_places(forward: ForwardOps, fn: GradFn) -> dict[Op, int]:
    """The input of the node that each argument with a gradient is. Only tensors have one."""
    needs = fn.needs_input_grad
    live = [position for position, (source, _) in enumerate(fn.next_functions) if source is not None]
    if len(needs) != len(forward.arguments) or sum(needs) != len(live):
        raise Doubt("the gradients do not line up with the arguments")
    return dict(zip((argument for argument, needed in zip(forward.arguments, needs) if needed), live))


def _parameter_names(graph: Graph, node: Node, places: Mapping[Op, int]) -> dict[Op, tuple[str, ...]]:
    sources = {op: graph.nodes[source] for op, place in places.items() if (source := node.inputs[place]) is not None}
    return {op: (source.name, *source.aliases) for op, source in sources.items() if source.kind == "parameter"}


def _check_outputs(forward: ForwardOps, node: Node) -> None:
    for slot, (op, at) in forward.outputs.items():
        found, true = op.results[at].shape if op.name else None, node.shapes[slot]
        if found is not None and true is not None and None not in found and found != true:
            raise Doubt("the gradients do not line up with the outputs")


def _node(op: Op, places: Mapping[Op, int], call: int) -> Node:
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
    modules = ModuleFinder(stacks_of(forward.ops), parameters, graph.call_of(node).path, inventory.kinds)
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
        maybe_shifted=tuple(places[op] for op in maybe_shifted(forward.ops)),
    )


def with_compiled_regions(graph: Graph, index: Mapping[GradFn, int], inventory: Inventory) -> Graph:
    """`index` has the graph's live nodes."""
    regions = []
    for fn in filter(private.is_custom, index):
        if opaque(graph.nodes[index[fn]]) is Opaque.COMPILED:
            with optional("the ops of compiled code"):  # a doubt, or a torch that keeps these things otherwise
                regions.append(_region(graph, index[fn], fn, inventory))
    return replace(graph, regions=tuple(filter(None, regions))) if any(regions) else graph
