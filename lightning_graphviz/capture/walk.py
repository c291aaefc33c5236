"""Walks grad_fn into a Graph, without recursion and without side effects."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace
from torch import Tensor, nn

from ..values.errors import GraphError
from ..values.gc_pause import collector_paused
from ..values.graph import Graph, Kind, Node
from . import private
from .attribution import Attribution, Origin
from .inventory import Inventory, shape_of
from .private import Edge, GradFn
from .reader import Reader, dtype_name
from .timeline import Timeline

# Identity ops that DDP, FSDP2 and module hooks put into the user's graph.
_WRAPPERS = frozenset({"_DDPSinkBackward", "RegisterPostBackwardFunctionBackward", "BackwardHookFunctionBackward"})
_SAFE_DEPTH = 2_000


def is_leaf(fn: GradFn) -> bool:
    return type(fn).__name__ == "AccumulateGrad"


def unwrap(edge: Edge) -> Edge:
    """Follow an edge through the wrappers' identity ops."""
    fn, slot = edge
    while type(fn).__name__ in _WRAPPERS:
        # Their outputs are their last arguments, but only tensors have an entry in `next_functions`.
        needs = fn.needs_input_grad
        argument = slot + (type(fn).__name__ != "BackwardHookFunctionBackward")
        if not needs[argument]:
            return None, 0
        fn, slot = [edge for edge in fn.next_functions if edge[0] is not None][sum(needs[:argument])]
    return fn, slot


def discover(roots: Iterable[GradFn], limit: int | None = None) -> dict[GradFn, Sequence[Edge]]:
    """Each op that the roots reach, with its edges. Holding the ops keeps their identity."""
    edges: dict[GradFn, Sequence[Edge]] = {}
    stack = [fn for fn in roots if fn is not None]
    while stack:
        fn = stack.pop()
        if fn in edges:
            continue
        incoming = fn.next_functions
        if not incoming and is_leaf(fn):
            continue
        edges[fn] = incoming
        for source, _ in incoming:
            if type(source).__name__ in _WRAPPERS:
                edges[fn] = tuple(map(unwrap, incoming))
                stack += [source for source, _ in edges[fn] if source is not None]
                break
            if source is not None and source not in edges:
                stack.append(source)
        if limit is not None and len(edges) > limit:
            break
    keep_freeing_flat(edges)
    if limit is not None and len(edges) > limit:
        raise GraphError(f"the graph has more than max_nodes={limit:,} ops; raise the limit to capture it")
    return edges


def keep_freeing_flat(edges: Mapping[GradFn, Sequence[Edge]]) -> None:
    """Keep torch from overflowing the stack when it frees a deep graph that we have looked at.

    Recent torch frees a node that Python has seen by recursion, and crashes on a chain of some 40,000.
    Python frees nested containers without recursion, so each op gets to hold its inputs through one.
    Nothing lives longer for it: the op holds them anyway.
    """
    if len(edges) > _SAFE_DEPTH:
        for fn, incoming in edges.items():
            fn.metadata["lightning_graphviz"] = incoming


class Walk:
    """Builds one Graph. `index` maps live nodes to their places in it, so drop the walk when done."""

    def __init__(self, inventory: Inventory, timeline: Timeline | None = None) -> None:
        self.index: dict[GradFn, int] = {}
        self._nodes: list[Node] = []
        self._inventory = inventory
        self._names = inventory.with_unsharded(timeline.unsharded) if timeline else inventory.parameters
        self._reader = Reader(tensor for _, tensor in self._names.values())
        self._timeline = timeline
        self._attribution = Attribution(timeline, inventory)
        self._doubtful: list[int] = []  # custom Functions with several outputs

    @collector_paused()
    def add_ops(self, roots: Sequence[GradFn], limit: int | None = None) -> None:
        edges = discover(roots, limit)
        numbers = private.op_numbers(edges)
        # The order of running is not quite topological: a view's op is remade after its consumer's.
        pending = sorted(edges, key=numbers.__getitem__, reverse=True) if numbers else list(edges)[::-1]
        index, nodes, reader = self.index, self._nodes, self._reader
        locate = self._attribution.locate if self._timeline and numbers else None
        call, hides, source_line, span = Origin()
        while pending:
            fn = pending.pop()
            if fn in index:
                continue
            if locate and numbers[fn] not in span:
                call, hides, source_line, span = locate(numbers[fn], fn)
            inputs: list[int | None] = []
            slots: tuple[int, ...] = ()
            for source, slot in edges[fn]:
                at = index.get(source)
                if at is None and source is not None:
                    if source in edges:
                        pending += [fn, *(s for s, _ in reversed(edges[fn]) if s in edges and s not in index)]
                        break
                    at = self._add_leaf(source, call)
                if slot and not slots:
                    slots = tuple([slot for _, slot in edges[fn]])
                inputs.append(at)
            else:
                shapes, dtypes = reader.outputs(fn)
                attrs, saved = reader.details(fn)
                if len(shapes) > 1 and private.is_custom(fn):
                    self._doubtful.append(len(nodes))
                index[fn] = len(nodes)
                name = type(fn).__name__
                nodes.append(
                    Node("op", name, tuple(inputs), slots, shapes, dtypes, attrs, call, saved, (), hides, source_line)
                )

    def _add_leaf(self, fn: GradFn, call: int) -> int:
        tensor = fn.variable
        known = self._names.get(id(tensor))
        names = known[0] if known else [""]
        kind: Kind = "parameter" if known or isinstance(tensor, nn.Parameter) else "leaf"
        if kind == "parameter" and not known:
            self._reader.leave_out(tensor)
        shapes, dtypes = (shape_of(tensor),), (dtype_name(tensor.dtype),)
        self.index[fn] = len(self._nodes)
        self._nodes.append(Node(kind, names[0], (), (), shapes, dtypes, call=call, aliases=tuple(names[1:])))
        return self.index[fn]

    def add_output(self, name: str, tensor: Tensor, edge: Edge, kind: Kind = "output", base: int | None = None) -> int:
        fn, slot = edge
        source = self.index.get(fn)
        if fn is not None and source is None:
            source = self._add_leaf(fn, 0)
        inputs = (source,) if base is None else (source, base)
        slots = (slot, 0)[: len(inputs)] if slot else ()
        self._nodes.append(Node(kind, name, inputs, slots, (shape_of(tensor),), (dtype_name(tensor.dtype),)))
        return len(self._nodes) - 1

    def graph(self) -> Graph:
        self._forget_false_shapes()
        calls, storages = tuple(self._attribution.calls), tuple(self._reader.storages)
        return Graph(tuple(self._nodes), calls=calls, storages=storages, model=self._inventory.describe())

    def _forget_false_shapes(self) -> None:
        """torch shows a float32 `()` for a custom Function's non-differentiable outputs."""
        if not self._doubtful:
            return
        used = {edge for node in self._nodes for edge in zip(node.inputs, node.slots or [0] * len(node.inputs))}
        for at in self._doubtful:
            node = self._nodes[at]
            known = [shape != () or (at, slot) in used for slot, shape in enumerate(node.shapes)]
            self._nodes[at] = replace(
                node,
                shapes=tuple(shape if sure else None for shape, sure in zip(node.shapes, known)),
                dtypes=tuple(dtype if sure else "" for dtype, sure in zip(node.dtypes, known)),
            )
