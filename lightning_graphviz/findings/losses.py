"""Faults in the loss's own arithmetic, which the graph alone shows."""

from collections.abc import Iterator

from ..graph import Capture, Graph, Shape
from ..ops import CAST, LAYOUT, op_name
from ..text import shape_text
from .evidence import Evidence, Suspicion, suspect
from .wording import module_of, op_text

_ELEMENTWISE_LOSSES = frozenset({"MseLoss", "SmoothL1Loss", "HuberLoss", "L1Loss"})
_DOUBLES = {"LogSoftmax": "Softmax", "BinaryCrossEntropyWithLogits": "Sigmoid"}


def _name(graph: Graph, index: int) -> str:
    return op_name(graph.nodes[index].name)


def _source(graph: Graph, index: int | None, through: frozenset[str] = LAYOUT) -> int | None:
    while index is not None and graph.nodes[index].kind == "op" and _name(graph, index) in through:
        index = graph.nodes[index].inputs[0]
    return index


def _ops_named(graph: Graph, names: set[str] | frozenset[str]) -> list[int]:
    spellings = {name for name in {node.name for node in graph.nodes} if op_name(name) in names}
    return (
        [i for i, node in enumerate(graph.nodes) if node.name in spellings and node.kind == "op"] if spellings else []
    )


def _is_averaged(graph: Graph, index: int, consumers: list[list[int]]) -> bool:
    """Is it squared or made absolute, and then reduced whole? Pairwise losses do more in between."""
    names = []
    while len(set(consumers[index])) == 1 and graph.nodes[index].shape:
        square = len(consumers[index]) == 2
        index = consumers[index][0]
        names.append("Pow" if square and _name(graph, index) == "Mul" else _name(graph, index))
    names = [name for name in names if name != CAST]
    return (
        graph.nodes[index].shape == ()
        and len(names) == 2
        and names[0] in ("Pow", "Abs")
        and names[1] in ("Mean", "Sum")
    )


def _broadcast(graph: Graph, index: int) -> tuple[Shape, Shape] | None:
    """The shape of a column or a row that the op takes, and the square that it became."""
    node = graph.nodes[index]
    found, origins = None, []
    for source in (source for source in node.inputs if source is not None):
        before = _source(graph, source, frozenset({"Expand", CAST}))
        if before is None:
            continue
        square = (node.shape if _name(graph, index) in ("Sub", "Rsub") else graph.nodes[source].shape) or ()
        shape = graph.nodes[before].shape
        meant = _name(graph, before) == "Unsqueeze" and _name(graph, index) not in _ELEMENTWISE_LOSSES
        if (
            len(square) != 2
            or square[0] != square[1]
            or square[0] == 1
            or shape not in (square[:1], (square[0], 1))
            or meant
        ):
            return None
        assert shape is not None
        found = found or (shape, square)
        origins.append(_source(graph, before, LAYOUT | {"Select", "Slice"}))
    return found if len(set(origins)) == len(origins) else None  # a tensor against itself is pairwise


def broadcast_loss(capture: Capture, _evidence: Evidence) -> Iterator[Suspicion]:
    for graph in capture.graphs:
        for index in _ops_named(graph, _ELEMENTWISE_LOSSES | {"Sub", "Rsub"}):
            shapes = _broadcast(graph, index)
            if shapes and (_name(graph, index) in _ELEMENTWISE_LOSSES or _is_averaged(graph, index, graph.consumers())):
                shape, square = shapes
                other = square[:1] if len(shape) == 2 else (square[0], 1)
                message = (
                    f"{op_text(graph, index)} broadcasts {shape_text(shape)} against {shape_text(other)} to "
                    f"{shape_text(square)}, so every prediction meets every target. "
                    "Give both one shape, with squeeze(-1)."
                )
                yield suspect("broadcast-loss", module_of(graph, index), message, places=((graph.name, index),))


def double_activation(capture: Capture, _evidence: Evidence) -> Iterator[Suspicion]:
    for graph in capture.graphs:
        for index in _ops_named(graph, set(_DOUBLES)):
            name = _name(graph, index)
            first = _source(graph, next(iter(graph.nodes[index].inputs), None), LAYOUT | {"Slice"})
            if first is not None and graph.nodes[first].kind == "op" and _name(graph, first) == _DOUBLES[name]:
                role = ", the first half of a cross-entropy" if name == "LogSoftmax" else ""
                message = (
                    f"{op_text(graph, first)} feeds {op_text(graph, index)}{role}, which applies it again and flattens "
                    f"the gradient. Give the loss the logits, without the {_DOUBLES[name].lower()}."
                )
                places = ((graph.name, first), (graph.name, index))
                yield suspect("double-activation", module_of(graph, first), message, places=places)
