"""`missing-log`: a loss that takes log-probabilities is given probabilities."""

import math
from collections.abc import Iterator

from ...values.ops import LAYOUT
from ..case import Case
from ..lookup import Loss, Op, divergence_at
from ..rule import Needs, Rule, Suspicion, blame

_CURES = {"Softmax": "log_softmax", "Sigmoid": "logsigmoid"}
_TAKE_LOGS = frozenset({"NllLoss", "NllLoss2D", "CtcLoss"})
# What is picked from probabilities, kept from zero or pooled over an ensemble has still had no log taken.
_PICKS = LAYOUT | {"Slice", "Select", "Index", "IndexSelect", "Cat", "Stack"}
_KEEP_PROBABILITIES = _PICKS | {"Clamp", "ClampMin", "ClampMax", "Add", "Mean", "Sum"}
_UNREDUCED = ("reduction", 0)


def _keeps_probabilities(op: Op) -> bool:
    if op.name == "Mul" or (op.name == "Div" and op.inputs[0]):
        factor = dict(op.node.attrs).get("other", op.node.constant)
        return isinstance(factor, (int, float)) and factor > 0
    return op.name in _KEEP_PROBABILITIES


def _probabilities(loss: Loss) -> dict[int | None, Op]:
    """The nodes that hold probabilities, each with the softmax or sigmoid that made them."""
    starts = loss.ops(_CURES)
    makers: dict[int | None, Op] = {op.at: op for op in starts}
    for at in range(starts[0].at, len(loss.nodes)) if starts else ():
        if not makers.keys().isdisjoint(loss.nodes[at].inputs) and _keeps_probabilities(op := loss.op(at)):
            sources = [source.at for source in op.sources]
            if all(source in makers for source in sources):
                makers[at] = makers[sources[0]]
    return makers


def _is_batch_mean(op: Op) -> bool:
    total = op.takers[0]
    if total.name != "Sum" or total.shape != ():
        return False
    mean = total.takers[0]
    return mean.name == "Div" and (mean.node.constant,) == (op.shape or ())[:1]


def _target_sums_to_one(product: Op) -> bool:
    """A regret has a KL's ops, with rewards as the target. The product scales the gradient by the target's mean."""
    before, after = sum(product.loss.received[product.at]), product.loss.flow.get(product.at, [None])[-1]
    return any(size and after and math.isclose(before / after, size, rel_tol=0.01) for size in product.shape or ())


def _suspicion(maker: Op, taker: Op, taker_text: str) -> Suspicion:
    message = (
        f"{maker} gives probabilities to {taker_text}, which takes log-probabilities, so it is not the loss that was "
        f"meant. Use {_CURES[maker.name]} in place of the {maker.name.lower()}, or take the log before the loss."
    )
    return blame([maker, taker], message)


def _find(case: Case) -> Iterator[Suspicion]:
    for loss in case.losses:
        makers = _probabilities(loss)
        for op in loss.ops(_TAKE_LOGS):
            maker = makers.get(next(iter(op.node.inputs), None))
            # An unreduced NLL may only pick the probabilities, as in a focal loss.
            if maker and (_UNREDUCED not in op.node.attrs or op.at in loss.only_summed):
                yield _suspicion(maker, op, str(op))
        for op in loss.ops({"Sub", "Mul"}) if makers and loss.graph.exact else ():
            found = divergence_at(op)
            if not found or found.prediction.at not in makers or op.at not in loss.only_summed:
                continue
            if found.target or _is_batch_mean(op) or _target_sums_to_one(found.product):
                yield _suspicion(makers[found.prediction.at], op, "a KL divergence")


RULE = Rule("missing-log", _find, Needs.GRAPH, sees_inside=True)
