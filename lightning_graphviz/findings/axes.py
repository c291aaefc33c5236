"""Follows an axis of a tensor back through the ops that made it, by their shapes and attributes.

An op that is not known here ends the trail, unless the record shows it to be elementwise.
"""

import math
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ..values.graph import Graph
from ..values.nodes import Attrs, Node
from ..values.opaque import opaque
from ..values.ops import DISTANCE_LOSSES, op_name

MOST_POSITIONS = 20_000  # that one trail visits; a fault that repeats in a stack shows long before

Sizes = tuple[int, ...]  # a shape that is known and has no empty dimension
Kept = dict[int, int]  # the dimensions of a result that an op leaves alone, each with its place in an input


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


VIEWS = _names("View UnsafeView Reshape ReshapeAlias Squeeze Unsqueeze")
SOFTMAXES = _names("Softmax LogSoftmax SafeSoftmax")
ELEMENTWISE_LOSSES = DISTANCE_LOSSES | _names("BinaryCrossEntropy BinaryCrossEntropyWithLogits")
FUSED_RNNS = _names("Rnn RnnLayer")
_ALONG_DIMS = SOFTMAXES | _names(
    "Select Slice Split UnsafeSplit SplitWithSizes Unbind Cat Stack Gather Glu Flip Roll Cumsum Topk Sort "
    "Mean Sum Max Min Amax Amin Logsumexp LinalgVectorNorm Norm Var Std"
)
_LAYER_NORMS = _names("LayerNorm FusedRmsNorm")
_BATCH_FIRST = ("Convolution", "BatchNorm", "GroupNorm", "Pool", "Upsample", "Pad", "PixelShuffle", "Im2Col", "NllLoss")
# Lookups and matrix algebra name no dimension, and may keep a shape by chance.
_MOVES_VALUES = re.compile(
    r"Index|Embedding|Take|Put|Scatter|MaskedSelect|Unique|Sampler|Linalg|Cholesky|Solve|Ormqr|Geqrf|Unpack"
    r"|[Mm][mv]$|MmReduce|Matmul|Linear|Addr|[CP]dist|Dist|Attention"
)


class Axis(NamedTuple):
    """With a tensor's values in a row, the `i`th belongs to sample `i // stride % size`. No reshape changes that."""

    size: int
    stride: int


class Position(NamedTuple):
    """An axis in one output of a node."""

    node: int
    slot: int
    axis: Axis


def sizes_of(node: Node, slot: int = 0) -> Sizes | None:
    shape = node.shape_at(slot)
    return shape if shape is not None and all(shape) else None  # type: ignore[return-value]


def sizes_at(graph: Graph, position: Position) -> Sizes:
    return sizes_of(graph.nodes[position.node], position.slot) or ()


def axis_of(sizes: Sizes, dim: int) -> Axis:
    return Axis(sizes[dim], math.prod(sizes[dim + 1 :]))


def dims_of(sizes: Sizes, axis: Axis) -> range:
    """The fewest dimensions in a row that hold the axis."""
    dims = range(len(sizes))
    last = next((dim for dim in dims if axis.stride % math.prod(sizes[dim + 1 :]) == 0), -1)
    first = max((dim for dim in dims if math.prod(sizes[dim:]) % (axis.size * axis.stride) == 0), default=0)
    return range(first, last + 1)


def whole_dim(sizes: Sizes, axis: Axis) -> int | None:
    """The dimension that is the axis and nothing else."""
    return next((dim for dim in range(len(sizes)) if axis_of(sizes, dim) == axis), None)


def named_dims(attrs: Attrs, rank: int) -> list[int]:
    """Those that an op works along."""
    value = next((value for name, value in attrs if name in ("dim", "dims")), None)
    dims = value if isinstance(value, tuple) else (value,)
    return [dim % rank for dim in dims if isinstance(dim, int) and rank]


def _kept_beside_dims(attrs: Attrs, result: Sizes, source: Sizes) -> Kept:
    rank = max(len(result), len(source))
    if not (along := named_dims(attrs, rank)):
        return {}
    others = [dim for dim in range(rank) if dim not in along]
    in_result = others if len(result) == rank else range(len(others))
    in_source = others if len(source) == rank else range(len(others))
    return dict(zip(in_result, in_source))


def _kept_in_transpose(op: str, attrs: Attrs, rank: int) -> Kept:
    if op == "Permute":
        return dict(enumerate(named_dims(attrs, rank)))
    one, other = (dim % rank for name, dim in attrs if isinstance(dim, int)) if len(attrs) == 2 else (0, rank - 1)
    return {dim: dim for dim in range(rank)} | {one: other, other: one}


def _kept_in_product(factor: int, rank: int) -> Kept:
    """Rows are the first factor's, and columns the second's."""
    if factor < 0:  # the bias
        return {}
    return {dim: dim for dim in (*range(rank - 2), rank - 2 + factor)}


def _kept_in_layer(op: str, attrs: Attrs, rank: int) -> Kept:
    if op in _LAYER_NORMS:
        normalized = dict(attrs).get("normalized_shape")
        return {dim: dim for dim in range(rank - len(normalized))} if isinstance(normalized, tuple) else {}
    if op in FUSED_RNNS:
        batch = 1 - _time_dim(op, attrs)
        return {batch: batch} if rank == 3 else {0: batch}
    return {0: 0}


def _is_elementwise(op: str, attrs: Attrs, result: Sizes, source: Sizes) -> bool:
    """Its input broadcasts to its result, and it was given no dimension, and no list of sizes or shifts."""
    if _MOVES_VALUES.search(op) or any("dim" in name or isinstance(value, tuple) for name, value in attrs):
        return False
    return len(source) <= len(result) and all(size in (1, full) for size, full in zip(source[::-1], result[::-1]))


def _kept(op: str, attrs: Attrs, argument: int, result: Sizes, source: Sizes) -> Kept:
    rank = len(result)
    if op in _ALONG_DIMS:
        return _kept_beside_dims(attrs, result, source)
    if op in ("T", "Transpose", "Permute"):
        return _kept_in_transpose(op, attrs, rank)
    if op in ("Mm", "Bmm", "Addmm", "Baddbmm"):
        return _kept_in_product(argument - (op in ("Addmm", "Baddbmm")), rank)
    if op == "Attention":
        return {0: 0}
    if op == "CopySlices" and argument:  # what was written into a part of the first; the record does not say which
        return {}
    if op in _LAYER_NORMS or op in FUSED_RNNS or any(word in op for word in _BATCH_FIRST):
        return {} if argument else _kept_in_layer(op, attrs, rank)  # its weights come next
    if _is_elementwise(op, attrs, result, source):
        return dict(zip(reversed(range(rank)), reversed(range(len(source)))))
    return {}


def _time_dim(op: str, attrs: Attrs) -> int:
    """Of a fused RNN's output. The op for one layer is time-first, whatever it says."""
    return int(op == "Rnn" and dict(attrs).get("batch_first") is True)


def sequence_dim(graph: Graph, position: Position) -> int | None:
    """If this is the output of one of torch's attention or recurrent modules, the dimension that it runs along."""
    node = graph.nodes[position.node]
    op, kind = op_name(node.name), graph.call_of(node).kind
    if len(sizes_at(graph, position)) != 3:
        return None
    if op in FUSED_RNNS:
        return None if position.slot else _time_dim(op, node.attrs)
    if kind == "MultiheadAttention" and op in VIEWS:
        sources = (graph.nodes[source] for source in node.inputs if source is not None)
        return 0 if any(op_name(source.name) in ("Addmm", "Mm") for source in sources) else None
    return 0 if kind in ("RNN", "LSTM", "GRU") and op == "Stack" else None


def _row_strides(sizes: Sizes) -> Sizes:
    return tuple(axis_of(sizes, dim).stride for dim in range(len(sizes)))


def _carried_by_strides(attrs: Attrs, result: Sizes, source: Sizes, axis: Axis) -> Axis | None:
    """An in-place op on a view leaves this in the view's stead. The source's strides are unknown, so they must fit."""
    strides, dim = dict(attrs).get("stride"), whole_dim(result, axis)
    is_reshape = strides == _row_strides(result) and math.prod(result) == math.prod(source)
    if is_reshape and set(_row_strides(source)) <= set(_row_strides(result)):
        return axis
    if dim is None or not isinstance(strides, tuple) or len(strides) != len(result):
        return None
    in_source = (axis_of(source, place) for place in range(len(source)))
    return next((found for found in in_source if found == (axis.size, strides[dim])), None)


@lru_cache(maxsize=8192)
def _carried(op: str, attrs: Attrs, argument: int, result: Sizes, source: Sizes, axis: Axis) -> Axis | None:
    """Where an axis of a result lies in one of the op's inputs."""
    if op in VIEWS:
        return axis
    if op == "AsStrided":
        return _carried_by_strides(attrs, result, source, axis)
    kept, dims = _kept(op, attrs, argument, result, source), dims_of(result, axis)
    places = [kept[dim] for dim in dims if kept.get(dim, len(source)) < len(source)]
    if not places or places != list(range(places[0], places[0] + len(dims))):
        return None
    if any(result[dim] != source[place] for dim, place in zip(dims, places)):
        return None
    inner = axis.stride // axis_of(result, dims[-1]).stride
    return Axis(axis.size, inner * axis_of(source, places[-1]).stride)


def inputs_of(graph: Graph, index: int) -> Iterator[tuple[int, int, int, Sizes]]:
    """Each input that has a gradient and a shape: its argument's number, its node and slot, and that shape."""
    node = graph.nodes[index]
    for argument, source in enumerate(node.inputs):
        slot = node.slot_of(argument)
        if source is not None and (sizes := sizes_of(graph.nodes[source], slot)) is not None:
            yield argument, source, slot, sizes


def step_back(graph: Graph, position: Position) -> Iterator[Position]:
    """The same axis in each input of the op that has it."""
    node = graph.nodes[position.node]
    if not opaque(node) and (result := sizes_of(node, position.slot)):
        op = op_name(node.name)
        for argument, source, slot, sizes in inputs_of(graph, position.node):
            if axis := _carried(op, node.attrs, argument, result, sizes, position.axis):
                yield Position(source, slot, axis)


def trail(graph: Graph, start: Position) -> Iterator[Position]:
    """Every position that the axis has on its way back, depth first."""
    seen, pending = {start}, [start]
    while pending and len(seen) <= MOST_POSITIONS:
        yield (position := pending.pop())
        fresh = [earlier for earlier in step_back(graph, position) if earlier not in seen]
        seen.update(fresh)
        pending += fresh
