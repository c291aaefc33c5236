"""`double-activation`: a softmax or sigmoid feeds a loss that applies it again."""

from collections.abc import Iterator

from ...values.ops import LAYOUT
from ..case import Case
from ..rule import Needs, Rule, Suspicion, blame

_DOUBLES = {"LogSoftmax": "Softmax", "BinaryCrossEntropyWithLogits": "Sigmoid"}


def _find(case: Case) -> Iterator[Suspicion]:
    for loss in case.losses:
        for op in loss.ops(_DOUBLES):
            if (first := op.prediction(LAYOUT | {"Slice"})) and first.name == _DOUBLES[op.name]:
                role = ", the first half of a cross-entropy" if op.name == "LogSoftmax" else ""
                message = (
                    f"{first} feeds {op}{role}, which applies it again and flattens the gradient. "
                    f"Give the loss the logits, without the {first.name.lower()}."
                )
                yield blame([first, op], message)


RULE = Rule("double-activation", _find, Needs.GRAPH, sees_inside=True, needs_direct_edge=True)
