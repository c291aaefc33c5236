"""`broadcast-loss`: an elementwise loss or a product sets every prediction against every target."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from ...values.base import Shape
from ...values.graph import Capture, Graph
from ...values.measurements import Observed
from ...values.nodes import Node
from ...values.ops import CAST, DISTANCE_LOSSES, LAYOUT, RESHAPES
from ...values.text import shape_text
from ..lookup import Lookback, name_at, ops_named
from ..rule import Confirmation, Needs, Rule, Spot, Suspicion
from ..wording import module_of, op_text

_PRODUCTS = frozenset({"Mul", "Div"})
# What a loss does to each sample's product before the mean, as in PPO, a hinge or a hand-written cross-entropy.
_BEFORE_THE_MEAN = RESHAPES | {CAST, "Neg", "Rsub", "Relu", "Clamp", "ClampMin", "ClampMax"}
_JOINS = frozenset({"Add", "Sub", "Minimum", "Maximum"})
_ELEMENTWISE = frozenset({CAST, "Expand", "Neg", "Exp", "Log", "Abs", "Pow", "Sqrt", "Sigmoid", "Tanh"})
_ITEM_BYTES = {"float64": 8, "float32": 4}


def _side_of_square(node: Node) -> int | None:
    shape = node.shape or ()
    return shape[0] if len(shape) == 2 and shape[0] == shape[1] != 1 else None


def _data_bytes(graph: Graph, index: int) -> int | None:
    """The storage behind a product's side without a gradient. Ops save their right side before their left."""
    node = graph.nodes[index]
    is_left = node.inputs[0] is None
    if len(node.saved) < (2 if is_left and name_at(graph, index) == "Div" else 1):
        return None
    return graph.storages[node.saved[-1 if is_left else 0]]


def _data_is_no_matrix(graph: Graph, index: int, side: int) -> bool:
    """Its shape is not recorded. A matrix may be a mask of single bytes, or a corner of a larger one."""
    size, cells = _data_bytes(graph, index), side * side
    if size is None:
        return False
    could_be_mask = size % cells == 0 or math.isqrt(size) ** 2 == size
    item = _ITEM_BYTES.get(next(iter(graph.nodes[index].dtypes), ""), 2)
    return size < cells or (size < cells * item and not could_be_mask)


class _Products:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._made_by = Lookback(graph, _ELEMENTWISE)
        self._cut_from = Lookback(graph, _ELEMENTWISE | LAYOUT | {"Select", "Slice"})

    def is_accidental(self, index: int) -> bool:
        """Is it of an (N) and an (N, 1) that nobody shaped for an outer product?"""
        nodes = self._graph.nodes
        side, inputs = _side_of_square(nodes[index]), nodes[index].inputs
        if side is None or len(inputs) != 2:
            return False
        sources = [source for source in inputs if source is not None]
        if any(nodes[at].shape not in ((side,), (side, 1)) or self._is_on_purpose(at) for at in sources):
            return False
        if len(sources) == 1:
            return _data_is_no_matrix(self._graph, index, side)
        return len(set(map(self._cut_from.of, sources))) == 2  # a tensor against itself is pairwise

    def _is_on_purpose(self, index: int) -> bool:
        """A parameter is no batch; and `torch.outer` makes its column by a view."""
        graph, maker = self._graph, self._made_by.of(index)
        if maker is None or graph.nodes[maker].kind == "parameter":
            return True
        node, name = graph.nodes[maker], name_at(graph, maker)
        before = next((graph.nodes[source].shape for source in node.inputs if source is not None), None)
        return name == "Unsqueeze" or (name in RESHAPES and node.shape == (*(before or ()), 1))


def _passes_square_on(graph: Graph, index: int, squares: set[int]) -> bool:
    """Does the op carry such squares on, without bringing in a true matrix?"""
    node, name = graph.nodes[index], name_at(graph, index)
    others = [source for source in node.inputs if source not in squares]
    if len(others) == len(node.inputs) or any(at is not None and _side_of_square(graph.nodes[at]) for at in others):
        return False
    if name in _PRODUCTS and None in others and node.constant is None:
        return _data_is_no_matrix(graph, index, _side_of_square(node) or 1)
    return name in _BEFORE_THE_MEAN or name in _JOINS or name in _PRODUCTS


def _reductions(graph: Graph, products: list[int]) -> dict[int, int]:
    """For each square that is used for nothing else, the mean or sum that it ends in."""
    squares = set(products)
    for index in range(products[0], len(graph.nodes)):
        if _passes_square_on(graph, index, squares):
            squares.add(index)
    consumers, ends = graph.consumers(), dict[int, int]()
    for index in sorted(squares, reverse=True):
        found = [taker if _reduces_whole(graph, taker) else ends.get(taker) for taker in consumers[index]]
        if found and None not in found and found[0] is not None:
            ends[index] = found[0]
    return ends


def _reduces_whole(graph: Graph, index: int) -> bool:
    return name_at(graph, index) in ("Mean", "Sum") and graph.nodes[index].shape == ()


def broadcast_products(graph: Graph) -> list[list[int]]:
    """Grouped by the mean or sum that they end in, as PPO's two are one mistake."""
    products = list(filter(_Products(graph).is_accidental, ops_named(graph, _PRODUCTS)))
    ends = _reductions(graph, products) if products else {}
    groups: dict[int, list[int]] = {}
    for index in filter(ends.__contains__, products):
        groups.setdefault(ends[index], []).append(index)
    return list(groups.values())


class _Broadcast(NamedTuple):
    vector: Shape  # a column or a row
    square: Shape


def _is_averaged(graph: Graph, index: int, consumers: list[list[int]]) -> bool:
    """Is it squared or made absolute, and then reduced whole? Pairwise losses do more in between."""
    names: list[str] = []
    while graph.nodes[index].shape:
        takers = consumers[index]
        if len(takers) not in (1, 2) or takers[0] != takers[-1] or len(names) > 2:
            return False
        index = takers[0]
        if (name := name_at(graph, index)) != CAST:
            names.append("Pow" if len(takers) == 2 and name == "Mul" else name)
    reduces = len(names) == 2 and names[0] in ("Pow", "Abs") and names[1] in ("Mean", "Sum")
    return reduces and graph.nodes[index].shape == ()


def _as_broadcast(vector: Shape | None, square: Shape | None) -> _Broadcast | None:
    if vector is None or square is None or len(square) != 2 or square[0] != square[1] or square[0] == 1:
        return None
    return _Broadcast(vector, square) if vector in (square[:1], (square[0], 1)) else None


def _broadcast(graph: Graph, index: int, unexpanded: Lookback, unsliced: Lookback) -> _Broadcast | None:
    """The column or row that the op takes, and the square that it became."""
    node, name = graph.nodes[index], name_at(graph, index)
    found, origins = None, []
    for source in node.inputs:
        if source is None or (before := unexpanded.of(source)) is None:
            continue
        square = node.shape if name in ("Sub", "Rsub") else graph.nodes[source].shape
        broadcast = _as_broadcast(graph.nodes[before].shape, square)
        on_purpose = name_at(graph, before) == "Unsqueeze" and name not in DISTANCE_LOSSES
        if not broadcast or on_purpose:
            return None
        found = found or broadcast
        origins.append(unsliced.of(before))
    return found if len(set(origins)) == len(origins) else None  # a tensor against itself is pairwise


def _broadcast_losses(graph: Graph) -> Iterator[tuple[int, _Broadcast]]:
    unexpanded = Lookback(graph, frozenset({"Expand", CAST}))
    unsliced = Lookback(graph, LAYOUT | {"Select", "Slice"})
    consumers: list[list[int]] = []
    for index in ops_named(graph, DISTANCE_LOSSES | {"Sub", "Rsub"}):
        if broadcast := _broadcast(graph, index, unexpanded, unsliced):
            consumers = consumers or graph.consumers()
            if name_at(graph, index) in DISTANCE_LOSSES or _is_averaged(graph, index, consumers):
                yield index, broadcast


def _of_products(graph: Graph, products: list[int]) -> Suspicion:
    first = products[0]
    square = graph.nodes[first].shape or ()
    message = (
        f"{op_text(graph, first)} broadcasts {shape_text(square[:1])} against {shape_text((square[0], 1))} to "
        f"{shape_text(square)}, which is then reduced whole, so each sample is weighted by all the samples' factors "
        "instead of its own. Give both one shape, with squeeze(-1)."
    )
    return Suspicion(module_of(graph, first), message, [Spot(graph.name, index) for index in products])


def _find(capture: Capture, _observed: Observed) -> Iterator[Suspicion]:
    for graph in capture.graphs:
        yield from (_of_products(graph, products) for products in broadcast_products(graph))
        for index, (vector, square) in _broadcast_losses(graph):
            other = square[:1] if len(vector) == 2 else (square[0], 1)
            message = (
                f"{op_text(graph, index)} broadcasts {shape_text(vector)} against {shape_text(other)} to "
                f"{shape_text(square)}, so every prediction meets every target. "
                "Give both one shape, with squeeze(-1)."
            )
            yield Suspicion(module_of(graph, index), message, [Spot(graph.name, index)])


RULE = Rule("broadcast-loss", _find, Needs.SHAPES, Confirmation.PROOF, sees_inside=True)
