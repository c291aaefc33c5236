"""Which axis of a loss's predictions counts the samples. In doubt, none does."""

from collections.abc import Iterator
from typing import NamedTuple

from ..values.graph import Graph
from ..values.measurements import Observed
from ..values.ops import CAST, CLASS_LOSSES
from .axes import ELEMENTWISE_LOSSES, VIEWS, Position, Sizes, axis_of, inputs_of, sizes_of
from .lookup import name_at

_REDUCTIONS = ELEMENTWISE_LOSSES | CLASS_LOSSES | {"Mean", "Sum"}
_BETWEEN_TERMS = VIEWS | {"Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Sqrt", "Clone", CAST}


class BatchSize(NamedTuple):
    samples: int
    is_of_data: bool  # the batch shows it. Otherwise it is the number of predictions, which may be tokens
    is_of_loader: bool = False  # the samples were drawn one by one, so they are no sequence and no bag


class Prediction(NamedTuple):
    position: Position  # its axis may hold a multiple of the samples, as when tokens are flattened
    loss_op: str


def batch_size(graph: Graph, observed: Observed) -> BatchSize | None:
    shapes = [entry.shape for entry in observed.batch if entry.shape]
    loaded = observed.loader_batch_size
    # A short batch may have that many time steps.
    if loaded and any(loaded in shape[:2] and (shape[0] or 0) >= loaded for shape in shapes):
        return BatchSize(loaded, is_of_data=True, is_of_loader=True)
    firsts, seconds = {shape[0] for shape in shapes}, [shape[1] for shape in shapes if len(shape) > 1]
    if len(shapes) > 1 and len(firsts) == 1 and len(set(seconds)) == len(seconds):  # or it may be time-first
        return BatchSize(shapes[0][0] or 0, is_of_data=True)
    layers = (index for index in reversed(range(len(graph.nodes))) if name_at(graph, index) in ("Addmm", "Mm"))
    rows = next((sizes_of(graph.nodes[index]) for index in layers), None)
    return BatchSize(rows[0], is_of_data=False) if rows else None


def predictions(graph: Graph, batch: BatchSize) -> Iterator[Prediction]:
    """What the terms of the loss reduce to one number each."""
    pending, seen = [len(graph.nodes) - 1], set()
    while pending:
        index = pending.pop()
        op = name_at(graph, index)
        if graph.nodes[index].kind != "output" and op not in _REDUCTIONS and op not in _BETWEEN_TERMS:
            continue
        for _, source, slot, sizes in inputs_of(graph, index):
            if sizes in ((), (1,)):
                pending += [source] if source not in seen else []
                seen.add(source)
            elif op in _REDUCTIONS and (dim := _sample_dim(sizes, batch, op)) is not None:
                yield Prediction(Position(source, slot, axis_of(sizes, dim)), op)


def _sample_dim(sizes: Sizes, batch: BatchSize, op: str) -> int | None:
    samples = batch.samples
    if not batch.is_of_data:
        return 0 if sizes[0] == samples and len(sizes) <= 2 else None
    if len(sizes) > 1 and sizes[1] == samples and op not in CLASS_LOSSES:
        is_time_first = len(sizes) > 2 and sizes[0] % samples != 0
        return 1 if is_time_first else None
    return 0 if sizes[0] % samples == 0 else None
