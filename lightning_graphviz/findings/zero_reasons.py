"""Why an op sent zeros, where that was measured or follows from its shapes."""

from collections import Counter
from enum import Enum

from ..values.graph import Graph
from ..values.nodes import Node
from ..values.ops import LAYOUT
from .lookup import Lookback, name_at


class Reason(Enum):
    """The value is the advice."""

    ZERO_WEIGHT = (
        "The weight that multiplies it there is all zeros. That is usual at the start, and ends as that moves."
    )
    ZERO_ACTIVATION = "What multiplies it there is computed by the model, and is all zeros in this batch."
    ZERO_INPUT = (
        "The input that it multiplies is all zeros in this batch. If that is always so, it never learns: look for an "
        "initial state that is never updated, or for a feature or an entry of the batch that is empty."
    )
    ONE_CLASS = (
        "That softmax is over an axis of size 1, so its result is constant. Check its dim, or give one logit a sigmoid."
    )
    ONE_FEATURE = "That layer norm is over one feature, so its result is its bias. Remove it."


def _is_over_one(softmax: Node) -> bool:
    dim, shape = dict(softmax.attrs).get("dim"), softmax.shape or ()
    return isinstance(dim, int) and -len(shape) <= dim < len(shape) and shape[dim] == 1


class ZeroReasons:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        zeros = graph.measured.zero_operands if graph.measured else ()
        counts = Counter(op for op, _ in zeros)
        self._zero_sides = {op: side for op, side in zeros if counts[op] == 1}  # of two, neither is the cause
        self._sources = Lookback(graph, LAYOUT | {"Tanh"})  # these give zeros only for zeros

    def of(self, op: int) -> Reason | None:
        node = self._graph.nodes[op]
        name = name_at(self._graph, op)
        if name in ("Softmax", "LogSoftmax") and _is_over_one(node):
            return Reason.ONE_CLASS
        if name == "LayerNorm" and dict(node.attrs).get("normalized_shape") == (1,):
            return Reason.ONE_FEATURE
        side = self._zero_sides.get(op)
        if side is None or side >= len(node.inputs):
            return None
        source = self._sources.of(node.inputs[side])
        if source is None or self._graph.nodes[source].kind == "leaf":
            return None if name == "Mul" else Reason.ZERO_INPUT  # a product's may as well be a mask
        return Reason.ZERO_WEIGHT if self._graph.nodes[source].kind == "parameter" else Reason.ZERO_ACTIVATION
