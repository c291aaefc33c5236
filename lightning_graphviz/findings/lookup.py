"""What rules look up in a graph: ops and what feeds them, the gradient on its edges, and the forms of losses."""

import math
from typing import NamedTuple

from ..values.graph import Graph
from ..values.ops import LAYOUT, op_name


def name_at(graph: Graph, index: int) -> str:
    return op_name(graph.nodes[index].name)


class Lookback:
    """Looks back through ops of some names. It remembers, as many ops may hang on one long chain."""

    def __init__(self, graph: Graph, through: frozenset[str]) -> None:
        self._graph, self._through = graph, through
        self._known: dict[int, int | None] = {}

    def of(self, index: int | None) -> int | None:
        graph, passed = self._graph, []
        while index is not None and graph.nodes[index].kind == "op" and name_at(graph, index) in self._through:
            passed.append(index)
            index = self._known.get(index, next(iter(graph.nodes[index].inputs), None))
        self._known.update(dict.fromkeys(passed, index))
        return index


def ops_named(graph: Graph, names: set[str] | frozenset[str]) -> list[int]:
    spellings = {name for name in {node.name for node in graph.nodes} if op_name(name) in names}
    return (
        [i for i, node in enumerate(graph.nodes) if node.name in spellings and node.kind == "op"] if spellings else []
    )


def prediction_op(graph: Graph, index: int, sources: Lookback) -> int | None:
    """The op that makes a loss's first argument. A DOT file can't tell that from a target that has a gradient."""
    inputs = graph.nodes[index].inputs
    first = sources.of(inputs[0]) if inputs and (graph.exact or len(inputs) == 1) else None
    return first if first is not None and graph.nodes[first].kind == "op" else None


Flow = dict[int, list[float | None]]  # for each op that ran, the size of the gradient that it sent to each input


def flow_of(graph: Graph) -> Flow:
    measured = graph.measured.flow if graph.measured else ()
    return {
        index: [math.nan if isinstance(size, str) else size for size in sent]
        for index, sent in enumerate(measured)
        if sent
    }


def received(graph: Graph, flow: Flow) -> list[list[float]]:
    """The gradient sizes that each node got from its consumers."""
    sizes: list[list[float]] = [[] for _ in graph.nodes]
    for index, node in enumerate(graph.nodes):
        for source, size in zip(node.inputs, [1.0] if node.kind == "output" else flow.get(index, ())):
            if source is not None and size is not None:
                sizes[source].append(size)
    return sizes


_LINEAR = LAYOUT | {"Add", "Sub", "Rsub", "Neg", "Sum", "Mean", "Stack", "Cat", "Select", "Slice", "Index"}
_MASKINGS = frozenset({"MaskedFill", "MaskedSelect"})


def _is_linear(graph: Graph, index: int) -> bool:
    node, name = graph.nodes[index], name_at(graph, index)
    if name in ("Mul", "Div"):
        return node.inputs[1:] in ((), (None,)) or (name == "Mul" and node.inputs[0] is None)
    return node.kind == "output" or name in _LINEAR or name in _MASKINGS


def only_summed_into_loss(graph: Graph) -> set[int]:
    """The nodes whose values are only weighted and added up on their way to the loss."""
    bent: set[int | None] = set()
    for index in reversed(range(len(graph.nodes))):
        if index in bent or not _is_linear(graph, index):
            bent.update(graph.nodes[index].inputs)
    return set(range(len(graph.nodes))) - bent


class Divergence(NamedTuple):
    """The elementwise part of a KL divergence."""

    prediction: int
    target: int | None  # None if it has no gradient
    product: int  # the op that multiplies by the target


def _operands(graph: Graph, index: int | None, name: str) -> tuple[int | None, int | None] | None:
    """Those of an op of that name, if it takes two tensors."""
    if index is None or name_at(graph, index) != name:
        return None
    node = graph.nodes[index]
    return (node.inputs[0], node.inputs[1]) if len(node.inputs) == 2 and node.constant is None else None


def divergence_at(graph: Graph, index: int) -> Divergence | None:
    """`xlogy(t, t) - t * p`; or with `log_target`, `exp(t) * (t - p)`. Without a gradient, `t` leaves no ops."""
    if (outer := _operands(graph, index, "Sub")) and (inner := _operands(graph, outer[1], "Mul")):
        of_target, product = ("Xlogy",), outer[1]
    elif (outer := _operands(graph, index, "Mul")) and (inner := _operands(graph, outer[1], "Sub")):
        of_target, product = ("Exp",), index
    else:
        return None
    target, prediction = inner
    if prediction is None or product is None or graph.nodes[prediction].shape != graph.nodes[index].shape:
        return None
    if outer[0] is None:
        fits = target is None
    else:
        fits = name_at(graph, outer[0]) in of_target and graph.nodes[outer[0]].inputs[:1] == (target,)
    return Divergence(prediction, target, product) if fits else None
