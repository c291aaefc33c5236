"""Finds the sides of products that are all zeros, which is why the other side gets no gradient."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from ..values.graph import Graph
from ..values.nodes import Node
from ..values.ops import LAYOUT, op_name
from . import private
from .norms import norm_of, read_all
from .private import GradFn

# For each product, the position of each input that it saves.
_POSITIONS = {
    "Mul": {"self": 0, "other": 1},
    "Mm": {"self": 0, "mat2": 1},
    "Bmm": {"self": 0, "mat2": 1},
    "Addmm": {"mat1": 1, "mat2": 2},
    "Convolution": {"input": 0, "weight": 1},
}


def _products(graph: Graph) -> Iterator[tuple[int, Node]]:
    """Those that take a parameter, and gates. The rest, such as attention's, are large and hardly ever zero."""
    weights: set[int | None] = set()
    for index, node in enumerate(graph.nodes):
        name, takes_weight = op_name(node.name), not weights.isdisjoint(node.inputs)
        if node.kind == "parameter" or (name in LAYOUT and takes_weight):
            weights.add(index)
        elif name in _POSITIONS and (takes_weight or (name == "Mul" and None not in node.inputs)):
            yield index, node


def _readable(fn: GradFn) -> dict[str, Tensor]:
    """Not what a hook packed."""
    saved = {} if private.is_custom(fn) else private.saved_tensors(fn)
    if not saved or not private.saves_without_hooks(fn):
        return {}
    return {name: tensor for name, tensor in saved.items() if tensor.numel()}


def zero_operands(graph: Graph, ops: Mapping[int, GradFn]) -> tuple[tuple[int, int], ...]:
    """Pairs of an op and the position of its input. Call it before the pass, which frees saved tensors."""
    norms: dict[tuple[int, int], Tensor | None] = {}
    for index, node in _products(graph):
        positions = _POSITIONS[op_name(node.name)]
        for name, tensor in _readable(ops[index]).items() if index in ops else ():
            if name in positions:
                norms[index, positions[name]] = norm_of(tensor, 1)
    return tuple(operand for operand, norm in zip(norms, read_all(list(norms.values()))) if norm == 0)
