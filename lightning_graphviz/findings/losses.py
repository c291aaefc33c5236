"""Faults in the loss's own arithmetic, which the graph alone shows."""

from collections.abc import Iterator
from typing import NamedTuple

from ..values.base import Shape
from ..values.graph import Capture, Graph
from ..values.ops import CAST, LAYOUT, op_name
from ..values.text import shape_text
from .evidence import Evidence, Place, Suspicion, suspect
from .wording import module_of, op_text

_ELEMENTWISE_LOSSES = frozenset({"MseLoss", "SmoothL1Loss", "HuberLoss", "L1Loss"})
_DOUBLES = {"LogSoftmax": "Softmax", "BinaryCrossEntropyWithLogits": "Sigmoid"}


def _name(graph: Graph, index: int) -> str:
    return op_name(graph.nodes[index].name)


class _Sources:
    """Looks back through ops of some names. It remembers, as many ops may hang on one long chain."""

    def __init__(self, graph: Graph, through: frozenset[str]) -> None:
        self._graph, self._through = graph, through
        self._known: dict[int, int | None] = {}

    def of(self, index: int | None) -> int | None:
        graph, passed = self._graph, []
        while index is not None and graph.nodes[index].kind == "op" and _name(graph, index) in self._through:
            passed.append(index)
            index = self._known.get(index, graph.nodes[index].inputs[0])
        self._known.update(dict.fromkeys(passed, index))
        return index


class _Broadcast(NamedTuple):
    vector: Shape  # a column or a row
    square: Shape


def _ops_named(graph: Graph, names: set[str] | frozenset[str]) -> list[int]:
    spellings = {name for name in {node.name for node in graph.nodes} if op_name(name) in names}
    return (
        [i for i, node in enumerate(graph.nodes) if node.name in spellings and node.kind == "op"] if spellings else []
    )


def _is_averaged(graph: Graph, index: int, consumers: list[list[int]]) -> bool:
    """Is it squared or made absolute, and then reduced whole? Pairwise losses do more in between."""
    names: list[str] = []
    while graph.nodes[index].shape:
        takers = consumers[index]
        if len(takers) not in (1, 2) or takers[0] != takers[-1] or len(names) > 2:
            return False
        index = takers[0]
        if (name := _name(graph, index)) != CAST:
            names.append("Pow" if len(takers) == 2 and name == "Mul" else name)
    reduces = len(names) == 2 and names[0] in ("Pow", "Abs") and names[1] in ("Mean", "Sum")
    return reduces and graph.nodes[index].shape == ()


def _as_broadcast(vector: Shape | None, square: Shape | None) -> _Broadcast | None:
    if vector is None or square is None or len(square) != 2 or square[0] != square[1] or square[0] == 1:
        return None
    return _Broadcast(vector, square) if vector in (square[:1], (square[0], 1)) else None


def _broadcast(graph: Graph, index: int, unexpanded: _Sources, unsliced: _Sources) -> _Broadcast | None:
    """The column or row that the op takes, and the square that it became."""
    node, name = graph.nodes[index], _name(graph, index)
    found, origins = None, []
    for source in node.inputs:
        if source is None or (before := unexpanded.of(source)) is None:
            continue
        square = node.shape if name in ("Sub", "Rsub") else graph.nodes[source].shape
        broadcast = _as_broadcast(graph.nodes[before].shape, square)
        on_purpose = _name(graph, before) == "Unsqueeze" and name not in _ELEMENTWISE_LOSSES
        if not broadcast or on_purpose:
            return None
        found = found or broadcast
        origins.append(unsliced.of(before))
    return found if len(set(origins)) == len(origins) else None  # a tensor against itself is pairwise


def _broadcast_losses(graph: Graph) -> Iterator[tuple[int, _Broadcast]]:
    unexpanded = _Sources(graph, frozenset({"Expand", CAST}))
    unsliced = _Sources(graph, LAYOUT | {"Select", "Slice"})
    consumers: list[list[int]] = []
    for index in _ops_named(graph, _ELEMENTWISE_LOSSES | {"Sub", "Rsub"}):
        if broadcast := _broadcast(graph, index, unexpanded, unsliced):
            consumers = consumers or graph.consumers()
            if _name(graph, index) in _ELEMENTWISE_LOSSES or _is_averaged(graph, index, consumers):
                yield index, broadcast


def broadcast_loss(capture: Capture, _evidence: Evidence) -> Iterator[Suspicion]:
    for graph in capture.graphs:
        for index, (vector, square) in _broadcast_losses(graph):
            other = square[:1] if len(vector) == 2 else (square[0], 1)
            message = (
                f"{op_text(graph, index)} broadcasts {shape_text(vector)} against {shape_text(other)} to "
                f"{shape_text(square)}, so every prediction meets every target. "
                "Give both one shape, with squeeze(-1)."
            )
            yield suspect("broadcast-loss", module_of(graph, index), message, places=[Place(graph.name, index)])


def double_activation(capture: Capture, _evidence: Evidence) -> Iterator[Suspicion]:
    for graph in capture.graphs:
        sources = _Sources(graph, LAYOUT | {"Slice"})
        for index in _ops_named(graph, set(_DOUBLES)):
            name = _name(graph, index)
            first = sources.of(next(iter(graph.nodes[index].inputs), None))
            if first is not None and graph.nodes[first].kind == "op" and _name(graph, first) == _DOUBLES[name]:
                role = ", the first half of a cross-entropy" if name == "LogSoftmax" else ""
                message = (
                    f"{op_text(graph, first)} feeds {op_text(graph, index)}{role}, which applies it again and flattens "
                    f"the gradient. Give the loss the logits, without the {_DOUBLES[name].lower()}."
                )
                places = [Place(graph.name, first), Place(graph.name, index)]
                yield suspect("double-activation", module_of(graph, first), message, places=places)
