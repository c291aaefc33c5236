"""The size of the values that came from the data, read before a backward pass."""

import math
from collections.abc import Iterator, Mapping
from itertools import islice

from torch import Tensor

from ..values import paths
from ..values.ops import DISTANCE_LOSSES, LAYOUT, op_name
from . import private
from .containers import batch_entries
from .edges import discover, is_leaf
from .events import Backward
from .norms import norm_of

_MOST_TENSORS = 12
_DATA_OF_LAYERS = {"Addmm": "mat1", "Mm": "self", "Convolution": "input", "LayerNorm": "input", "BatchNorm": "input"}


def data_of(batch: object, backward: Backward, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The first tensors of the batch; or, where the loop shows none, of what the graph has saved."""
    found = batch_entries(batch) if batch is not None else _saved_data(backward, parameters)
    return dict(islice(((name, tensor) for name, tensor in found if not tensor.is_nested), _MOST_TENSORS))


def data_sizes(data: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The root mean square of each tensor of floats."""
    norms = {name: norm_of(tensor, 2) for name, tensor in data.items() if tensor.is_floating_point() and tensor.numel()}
    return {name: norm / math.sqrt(data[name].numel()) for name, norm in norms.items() if norm is not None}


def _saved_data(backward: Backward, parameters: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """What the first layers were given, and a regression's target."""
    edges = discover(tensor.grad_fn for tensor in backward.tensors)
    names = {id(parameter): name for name, parameter in parameters.items()}
    for fn, incoming in edges.items():
        op = op_name(type(fn).__name__)
        if op not in _DATA_OF_LAYERS and op not in DISTANCE_LOSSES:
            continue
        if all(source is not None for source, _ in incoming) or private.is_custom(fn):
            continue
        tensor = private.saved_tensors(fn).get(_DATA_OF_LAYERS.get(op, "target"))
        if tensor is None or tensor.requires_grad:
            continue
        if op in DISTANCE_LOSSES:
            yield "the target", tensor
        elif weight := next(filter(None, (names.get(_leaf_behind(source)) for source, _ in incoming)), None):
            yield f"the input of {paths.parent(weight) or 'the model'}", tensor


def _leaf_behind(fn: private.GradFn) -> int:
    """The id of the tensor that is only transposed or cast on its way here; or else 0."""
    while fn is not None and op_name(type(fn).__name__) in LAYOUT:
        fn = fn.next_functions[0][0]
    return id(fn.variable) if is_leaf(fn) else 0
