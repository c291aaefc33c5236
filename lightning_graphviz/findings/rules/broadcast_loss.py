"""`broadcast-loss`: an elementwise loss or a product sets every prediction against every target."""

import math
from collections.abc import Iterator

from ...values.base import Shape
from ...values.ops import CAST, DISTANCE_LOSSES, LAYOUT, RESHAPES
from ...values.text import shape_text
from ..case import Case
from ..lookup import Loss, Op
from ..rule import Needs, Rule, Suspicion, blame

_PRODUCTS = frozenset({"Mul", "Div"})
# What a loss does to each sample's product before the mean, as in PPO, a hinge or a hand-written cross-entropy.
_BEFORE_THE_MEAN = RESHAPES | {CAST, "Neg", "Rsub", "Relu", "Clamp", "ClampMin", "ClampMax"}
_JOINS = frozenset({"Add", "Sub", "Minimum", "Maximum"})
_ELEMENTWISE = frozenset({CAST, "Expand", "Neg", "Exp", "Log", "Abs", "Pow", "Sqrt", "Sigmoid", "Tanh"})
_PIECES = LAYOUT | {"Select", "Slice"}
_ITEM_BYTES = {"float64": 8, "float32": 4}


def _side_of_square(op: Op) -> int | None:
    shape = op.shape or ()
    return shape[0] if len(shape) == 2 and shape[0] == shape[1] != 1 else None


def _is_vector(op: Op, side: int | None) -> bool:
    return side is not None and op.shape in ((side,), (side, 1))


def _are_distinct(sides: list[Op], through: frozenset[str]) -> bool:
    """A tensor against itself is pairwise."""
    return len({side.behind(through) for side in sides}) == len(sides)


def _data_is_no_matrix(product: Op) -> bool:
    """Of its side without a gradient, only the storage is known. A matrix may be a mask, or a corner of a larger."""
    saved, is_left = product.node.saved, product.node.inputs[0] is None
    if len(saved) < (2 if is_left and product.name == "Div" else 1):
        return False
    size = product.loss.graph.storages[saved[-1 if is_left else 0]]  # ops save their right side before their left
    cells = (_side_of_square(product) or 1) ** 2
    could_be_mask = size % cells == 0 or math.isqrt(size) ** 2 == size
    return size < cells or (size < cells * _ITEM_BYTES.get(product.node.dtype_at(0), 2) and not could_be_mask)


def _is_shaped_on_purpose(factor: Op) -> bool:
    """A parameter is no batch; and `torch.outer` makes its column by a view."""
    maker = factor.behind(_ELEMENTWISE)
    if maker is None or maker.node.kind == "parameter":
        return True
    before = next((source.shape for source in maker.sources), None)
    return maker.name == "Unsqueeze" or (maker.name in RESHAPES and maker.shape == (*(before or ()), 1))


def _is_accidental(product: Op) -> bool:
    """Is it of an (N) and an (N, 1) that nobody shaped for an outer product?"""
    side = _side_of_square(product)
    if side is None or len(product.node.inputs) != 2 or not (factors := product.sources):
        return False
    if not all(_is_vector(factor, side) and not _is_shaped_on_purpose(factor) for factor in factors):
        return False
    return _data_is_no_matrix(product) if len(factors) == 1 else _are_distinct(factors, _ELEMENTWISE | _PIECES)


def _passes_square_on(op: Op, squares: set[Op]) -> bool:
    """Does it carry such squares on, without bringing in a true matrix?"""
    others = [source for source in op.inputs if source not in squares]
    if len(others) == len(op.node.inputs) or any(other and _side_of_square(other) for other in others):
        return False
    if op.name in _PRODUCTS and None in others and op.node.constant is None:
        return _data_is_no_matrix(op)
    return op.name in _BEFORE_THE_MEAN or op.name in _JOINS or op.name in _PRODUCTS


def _reduces_whole(op: Op) -> bool:
    return op.name in ("Mean", "Sum") and op.shape == ()


def _broadcast_products(loss: Loss) -> list[list[Op]]:
    """Those that are used for nothing but a mean or sum, grouped by that, as PPO's two are one mistake."""
    products = list(filter(_is_accidental, loss.ops(_PRODUCTS)))
    squares = set(products)
    for op in map(loss.op, range(products[0].at, len(loss.nodes)) if products else ()):
        if _passes_square_on(op, squares):
            squares.add(op)
    ends: dict[Op, Op | None] = {}
    for square in sorted(squares, reverse=True):
        found = [taker if _reduces_whole(taker) else ends.get(taker) for taker in square.takers]
        ends[square] = found[0] if found and all(found) else None
    groups: dict[Op | None, list[Op]] = {}
    for product in filter(ends.get, products):
        groups.setdefault(ends[product], []).append(product)
    return list(groups.values())


def _is_averaged(op: Op) -> bool:
    """Is it squared or made absolute, and then reduced whole? Pairwise losses do more in between."""
    names: list[str] = []
    while op.shape:
        takers = op.takers
        if len(takers) not in (1, 2) or takers[0] != takers[-1] or len(names) > 2:
            return False
        op = takers[0]
        if op.name != CAST:
            names.append("Pow" if len(takers) == 2 and op.name == "Mul" else op.name)
    return len(names) == 2 and names[0] in ("Pow", "Abs") and _reduces_whole(op)


def _broadcast_side(difference: Op) -> Shape | None:
    """The shape of the column or row that it takes, and makes a square of."""
    is_loss, vectors = difference.name in DISTANCE_LOSSES, []
    for source in difference.sources:
        if vector := source.behind(frozenset({"Expand", CAST})):
            is_on_purpose = vector.name == "Unsqueeze" and not is_loss
            if is_on_purpose or not _is_vector(vector, _side_of_square(source if is_loss else difference)):
                return None
            vectors.append(vector)
    is_fault = vectors and _are_distinct(vectors, _PIECES) and (is_loss or _is_averaged(difference))
    return vectors[0].shape if is_fault else None


def _suspicion(ops: list[Op], vector: Shape, harm: str) -> Suspicion:
    side = vector[0]
    other = (side,) if len(vector) == 2 else (side, 1)
    shapes = f"{shape_text(vector)} against {shape_text(other)} to {shape_text((side, side))}"
    return blame(ops, f"{ops[0]} broadcasts {shapes}, {harm}. Give both one shape, with squeeze(-1).")


def _find(case: Case) -> Iterator[Suspicion]:
    for loss in case.losses:
        for products in _broadcast_products(loss):
            harm = "so each sample is weighted by all the samples' factors instead of its own"
            yield _suspicion(products, (_side_of_square(products[0]),), f"which is then reduced whole, {harm}")
        for difference in loss.ops(DISTANCE_LOSSES | {"Sub", "Rsub"}):
            if vector := _broadcast_side(difference):
                yield _suspicion([difference], vector, "so every prediction meets every target")


RULE = Rule("broadcast-loss", _find, Needs.SHAPES, sees_inside=True)
