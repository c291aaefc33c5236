"""Finds the live ops behind a loss and their edges, without recursion."""

import sys
from collections.abc import Iterable, Mapping, Sequence

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..values.errors import GraphError
from ..values.near_loss import is_far_enough
from . import private
from .grad_fn_reader import LEAF_CLASS
from .private import Edge, GradFn

Edges = Mapping[GradFn, Sequence[Edge]]  # each op's inputs; leaves have no entry

# Identity ops that DDP, FSDP2 and module hooks put into the user's graph.
_WRAPPERS = frozenset({"_DDPSinkBackward", "RegisterPostBackwardFunctionBackward", "BackwardHookFunctionBackward"})
# torch crashes on a chain of some 40,000 ops (see `keep_freeing_flat`). The margin is for threads with small stacks.
_SAFE_DEPTH = 2_000


def is_leaf(fn: GradFn) -> bool:
    return type(fn).__name__ == LEAF_CLASS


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
    edges = _search(roots, sys.maxsize if limit is None else limit)
    keep_freeing_flat(edges)
    if limit is not None and len(edges) > limit:
        raise GraphError(f"the graph has more than max_nodes={limit:,} ops; raise the limit to capture it")
    return edges


def _search(roots: Iterable[GradFn], limit: int) -> dict[GradFn, Sequence[Edge]]:
    """Depth first, up to the first op over the limit."""
    edges: dict[GradFn, Sequence[Edge]] = {}
    ordinary: set[type] = set()  # the classes met that are no wrappers, as a class's name is slow to read
    stack = list(roots)
    while stack and len(edges) <= limit:
        fn = stack.pop()
        if fn is None or fn in edges:
            continue
        incoming = fn.next_functions
        if not incoming and is_leaf(fn):
            continue
        edges[fn] = incoming
        for source, _ in incoming:
            if type(source) not in ordinary:
                if type(source).__name__ in _WRAPPERS:
                    edges[fn] = tuple(map(unwrap, incoming))
                    stack += [source for source, _ in edges[fn]]
                    break
                ordinary.add(type(source))
            stack.append(source)
    return edges


def nearest(root: GradFn, old_below: int) -> list[GradFn]:
    """The live nodes that `values.near_loss` gives of a Graph.

    If they reach ops numbered below `old_below`, walk after walk may go on to cover a long chain.
    """
    edges: dict[GradFn, Sequence[Edge]] = {}
    queue, seen, leaves = [root], {root, None}, 0
    for fn in queue:
        edges[fn] = incoming = fn.next_functions
        leaves += not incoming
        if is_far_enough(len(edges), leaves):
            break
        for edge in incoming:
            source = unwrap(edge)[0] if type(edge[0]).__name__ in _WRAPPERS else edge[0]
            if source not in seen:
                seen.add(source)
                queue.append(source)
    if min(private.op_numbers(edges).values(), default=0) < old_below:
        keep_freeing_flat(edges, safe_depth=0)
    return list(edges)


def keep_freeing_flat(edges: Edges, safe_depth: int = _SAFE_DEPTH) -> None:
    """Keep torch from overflowing the stack when it frees a deep graph that we have looked at.

    Recent torch frees a node that Python has seen by recursion, and crashes on a chain of some 40,000.
    Python frees nested containers without recursion, so each op gets to hold its inputs through one.
    Nothing lives longer for it: the op holds them anyway.
    """
    if len(edges) > safe_depth:
        for fn, incoming in edges.items():
            fn.metadata["lightning_graphviz"] = incoming


def edge_of(tensor: Tensor) -> Edge:
    with private.subclasses_off():
        if tensor.grad_fn is None and tensor.requires_grad:
            return get_gradient_edge(tensor).node, 0
        return unwrap((tensor.grad_fn, tensor.output_nr))


def require_gradient(tensors: list[Tensor]) -> None:
    with private.subclasses_off():
        differentiable = any(tensor.requires_grad for tensor in tensors)
    if not differentiable:
        raise GraphError(
            "there is no graph to trace, as no output requires a gradient. The usual causes: it was computed "
            "under torch.no_grad() or inference_mode(), it went through detach(), .data, item(), argmax() or "
            "NumPy, or every parameter is frozen."
        )
