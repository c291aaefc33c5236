"""`batch-mixing`: samples leak into each other's predictions.

The samples' axis is followed back from the loss, until it meets an op that works along it.
"""

import math
from collections.abc import Iterator
from enum import IntEnum
from itertools import islice
from typing import NamedTuple

from ...values.graph import Graph
from ...values.measurements import Observed
from ...values.ops import CAST, CLASS_LOSSES, op_name
from ...values.text import shape_text
from .. import axes
from ..axes import Axis, Position, Sizes, axis_of, dims_of, inputs_of, sizes_at, sizes_of, whole_dim
from ..case import Case
from ..lookup import Loss, Op
from ..rule import Needs, Rule, Suspicion, blame

_REDUCTIONS = axes.ELEMENTWISE_LOSSES | CLASS_LOSSES | {"Mean", "Sum"}
_BETWEEN_TERMS = axes.VIEWS | {"Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Sqrt", "Clone", CAST}


class BatchSize(NamedTuple):
    samples: int
    is_of_data: bool  # the batch shows it. Otherwise it is the number of predictions, which may be tokens
    is_of_loader: bool = False  # the samples were drawn one by one, so they are no sequence and no bag


def batch_size(graph: Graph, observed: Observed) -> BatchSize | None:
    shapes = [entry.shape for entry in observed.forward.batch if entry.shape]
    loaded = observed.loop.batch_size
    # A short batch may have that many time steps.
    if loaded and any(loaded in shape[:2] and (shape[0] or 0) >= loaded for shape in shapes):
        return BatchSize(loaded, is_of_data=True, is_of_loader=True)
    firsts, seconds = {shape[0] for shape in shapes}, [shape[1] for shape in shapes if len(shape) > 1]
    if len(shapes) > 1 and len(firsts) == 1 and len(set(seconds)) == len(seconds):  # or it may be time-first
        return BatchSize(shapes[0][0] or 0, is_of_data=True)
    rows = next((sizes_of(node) for node in reversed(graph.nodes) if op_name(node.name) in ("Addmm", "Mm")), None)
    return BatchSize(rows[0], is_of_data=False) if rows else None


def predictions(graph: Graph, batch: BatchSize) -> Iterator[tuple[Position, str]]:
    """What the terms of the loss reduce to one number each, and by which op. The axis may hold tokens too."""
    pending, seen = [len(graph.nodes) - 1], set()
    while pending:
        index = pending.pop()
        op = op_name(graph.nodes[index].name)
        if graph.nodes[index].kind != "output" and op not in _REDUCTIONS and op not in _BETWEEN_TERMS:
            continue
        for _, source, slot, sizes in inputs_of(graph, index):
            if sizes in ((), (1,)):
                pending += [source] if source not in seen else []
                seen.add(source)
            elif op in _REDUCTIONS and (dim := _sample_dim(sizes, batch, op)) is not None:
                yield Position(source, slot, axis_of(sizes, dim)), op


def _sample_dim(sizes: Sizes, batch: BatchSize, op: str) -> int | None:
    samples = batch.samples
    if not batch.is_of_data:
        return 0 if sizes[0] == samples and len(sizes) <= 2 else None
    if len(sizes) > 1 and sizes[1] == samples and op not in CLASS_LOSSES:
        is_time_first = len(sizes) > 2 and sizes[0] % samples != 0
        return 1 if is_time_first else None
    return 0 if sizes[0] % samples == 0 else None


_MOST_SUSPECTS = 8  # distinct ones, each of which costs two trails
_DATA_ARGUMENT = {"Addmm": 1, "Mm": 0, "Convolution": 0, "LayerNorm": 0, "BatchNorm": 0}


class ScrambledViews:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._verdicts: dict[tuple[Sizes, Axis], bool] = {}

    def true_batch_before(self, view: Position) -> Position | None:
        """The batch's dimension in a reshape's input, if what the loss takes for its samples is something else."""
        for samples in axes.step_back(self._graph, view):
            sizes, count = sizes_at(self._graph, samples), samples.axis.size
            if sizes.count(count) != 1 or whole_dim(sizes, samples.axis) is not None:
                continue
            key, dimension = (sizes, samples.axis), samples._replace(axis=axis_of(sizes, sizes.index(count)))
            if key not in self._verdicts and len(self._verdicts) < _MOST_SUSPECTS:
                self._verdicts[key] = self._is_the_batch(dimension, samples) and not self._were_whole(samples)
            if self._verdicts.get(key):
                return dimension
        return None

    def _were_whole(self, samples: Position) -> bool:
        """Were they a dimension of their own earlier? Then one reshape undoes another."""
        graph = self._graph
        return any(whole_dim(sizes_at(graph, at), at.axis) is not None for at in axes.trail(graph, samples))

    def _is_the_batch(self, dimension: Position, samples: Position) -> bool:
        """A dimension of the batch's size may be one of features, or of patches beside a flattened batch."""
        graph = self._graph
        could_be_flattened = len(dims_of(sizes_at(graph, samples), samples.axis)) == 1
        for earlier in axes.trail(graph, dimension):
            sizes, time = sizes_at(graph, earlier), axes.sequence_dim(graph, earlier)
            if time is not None and whole_dim(sizes, earlier.axis) == 1 - time:
                return True
            if self._is_in_data(earlier):
                is_outermost = earlier.axis.size * earlier.axis.stride == math.prod(sizes)
                return is_outermost or not could_be_flattened
        return False

    def _is_in_data(self, position: Position) -> bool:
        """Is it an axis of what a first layer was given?"""
        node, sizes = self._graph.nodes[position.node], sizes_at(self._graph, position)
        op, dims = op_name(self._graph.nodes[position.node].name), dims_of(sizes, position.axis)
        if op == "Embedding":
            return len(sizes) - 1 not in dims
        argument = _DATA_ARGUMENT.get(op, len(node.inputs))
        return node.inputs[argument : argument + 1] == (None,) and dims == range(1)


_PER_SAMPLE_ERRORS = axes.ELEMENTWISE_LOSSES | CLASS_LOSSES | {"Pow", "Abs", "Gather"}


class _Use(IntEnum):
    """What shows that rows go on as samples, and are not one list that a loss ranks or sums."""

    NONE = 0
    ERROR = 1  # each is held against its own target
    LAYER = 2  # a layer takes them


class _Downstream(NamedTuple):
    """What the trail has passed."""

    use: _Use
    view: int | None = None  # the nearest reshape whose result had the samples as a dimension


class _Search:
    def __init__(self, loss: Loss, batch: BatchSize) -> None:
        self._loss, self._graph, self._batch = loss, loss.graph, batch
        self._views = ScrambledViews(loss.graph)

    def suspicions(self) -> Iterator[Suspicion]:
        reached = {
            position: _Downstream(_Use.ERROR if op in _PER_SAMPLE_ERRORS else _Use.NONE)
            for position, op in predictions(self._graph, self._batch)
        }
        pending = list(reached)
        for position in islice(pending, axes.MOST_POSITIONS):  # the list grows meanwhile
            passed = self._passing(position, reached[position])
            if suspicion := self._at(position, reached[position].use, passed.view):
                yield suspicion
                if not suspicion.note:
                    continue
            for earlier in map(self._narrowed, axes.step_back(self._graph, position)):
                if earlier not in reached or reached[earlier].use < passed.use:
                    reached[earlier] = passed
                    pending.append(earlier)

    def _passing(self, position: Position, before: _Downstream) -> _Downstream:
        op = op_name(self._graph.nodes[position.node].name)
        if op in axes.VIEWS and whole_dim(sizes_at(self._graph, position), position.axis) is not None:
            return before._replace(view=position.node)
        if op in ("Addmm", "Convolution"):
            return before._replace(use=_Use.LAYER)
        return before._replace(use=max(before.use, _Use.ERROR)) if op in _PER_SAMPLE_ERRORS else before

    def _narrowed(self, position: Position) -> Position:
        """Where flattened tokens come apart, the samples are the one dimension of their size."""
        samples = self._batch.samples
        if position.axis.size == samples:
            return position
        sizes = sizes_at(self._graph, position)
        dims = dims_of(sizes, position.axis)
        fitting = [dim for dim in dims if sizes[dim] == samples]
        if len(fitting) == 1 and math.prod(sizes[dim] for dim in dims) == position.axis.size:
            return position._replace(axis=axis_of(sizes, fitting[0]))
        return position

    def _at(self, position: Position, use: _Use, view: int | None) -> Suspicion | None:
        if position.axis.size != self._batch.samples:
            return None
        op = op_name(self._graph.nodes[position.node].name)
        if op in axes.SOFTMAXES:
            return self._softmax(self._loss.op(position.node), position, use)
        scrambling = self._scrambling(position, self._loss.op(view)) if op in axes.VIEWS and view is not None else None
        return scrambling or self._sequence_layer(position)

    def _softmax(self, op: Op, position: Position, use: _Use) -> Suspicion | None:
        sizes, samples = sizes_at(self._graph, position), self._batch.samples
        dim = whole_dim(sizes, position.axis)
        if dim is None or [dim] != axes.named_dims(op.node.attrs, len(sizes)):
            return None
        may_be_classes = dim > 0 and (dim == len(sizes) - 1 or math.prod(sizes[:dim]) % samples == 0)
        is_one_list = math.prod(sizes) == samples
        if may_be_classes or sizes.count(samples) > 1 or use < (_Use.LAYER if is_one_list else _Use.ERROR):
            return None
        message = (
            f"{op} normalizes over the batch, dim {dim} of {shape_text(sizes)}, and its rows go on as samples, so each "
            "prediction depends on the others. Take it over the classes or the positions, usually dim=-1."
        )
        return blame([op], message)

    def _sequence_layer(self, position: Position) -> Suspicion | None:
        dim, sizes = axes.sequence_dim(self._graph, position), sizes_at(self._graph, position)
        if dim is None or whole_dim(sizes, position.axis) != dim:
            return None
        samples, sequences = sizes[dim], sizes[1 - dim]
        if sequences == samples or (sequences == 1 and not self._batch.is_of_loader):  # one sequence may be a bag
            return None
        op = self._loss.op(position.node)
        layer = f"{self._graph.call_of(op.node).kind} in {op.path}" if op.path else op.name
        message = (
            f"{layer} takes the batch's {samples:,} samples for the steps of a sequence, so each prediction depends "
            "on other samples. Make its batch_first fit its input: True for (batch, time, features)."
        )
        return blame([op], message, note=sequences == 1)

    def _scrambling(self, position: Position, view: Op) -> Suspicion | None:
        if (batch := self._views.true_batch_before(position)) is None:
            return None
        sizes = sizes_at(self._graph, batch)
        message = (
            f"{view} turns {shape_text(sizes)}, whose dim {whole_dim(sizes, batch.axis)} is the batch, into "
            f"{shape_text(view.shape)}, so each sample gets the values of others. Move the dimensions with permute or "
            "transpose first."
        )
        return blame([view], message)


def _find(case: Case) -> Iterator[Suspicion]:
    for loss in case.losses:
        if (batch := batch_size(loss.graph, case.observed)) and batch.samples > 1:
            yield from _Search(loss, batch).suspicions()


RULE = Rule("batch-mixing", _find, Needs.SHAPES, sees_inside=True)
