"""`squashed-logits`: an activation bounds the logits that a loss takes."""

from collections.abc import Iterator

from ...values.ops import CLASS_LOSSES, LAYOUT
from ..case import Case
from ..lookup import Loss, Op
from ..rule import Needs, Rule, Suspicion, blame

_CROSS_ENTROPY, _BINARY = "a cross-entropy", "a binary cross-entropy"
_NEVER_NO = "no logit is below 0, so no probability can fall below a half"
_NEVER_SURE = "the logits differ by at most {}, so the model can never be sure of a class"
_HARMS = {
    ("Relu", _BINARY): _NEVER_NO,
    ("Softmax", _BINARY): _NEVER_NO,
    ("Tanh", _BINARY): "every probability stays between 0.27 and 0.73",
    ("Sigmoid", _CROSS_ENTROPY): _NEVER_SURE.format(1),
    ("Tanh", _CROSS_ENTROPY): _NEVER_SURE.format(2),
    ("Relu", _CROSS_ENTROPY): "a class whose logit is below 0 gets no gradient",
}
_SOMETIMES_MEANT = {("Relu", _CROSS_ENTROPY), ("Tanh", _CROSS_ENTROPY)}  # published models train like this


def _takers_of_logits(loss: Loss) -> Iterator[tuple[Op, str]]:
    for op in loss.ops(CLASS_LOSSES | {"BinaryCrossEntropyWithLogits"}):
        if op.name not in CLASS_LOSSES:
            yield op, _BINARY
        elif (first := op.prediction(LAYOUT)) and first.name == "LogSoftmax":
            yield first, _CROSS_ENTROPY


def _find(case: Case) -> Iterator[Suspicion]:
    for loss in case.losses:
        for op, kind in _takers_of_logits(loss):
            if (activation := op.prediction(LAYOUT)) and (pair := (activation.name, kind)) in _HARMS:
                message = (
                    f"{activation} feeds {kind} that takes logits: {_HARMS[pair]}. "
                    "Give the loss the last layer's output, without the activation."
                )
                yield blame([activation, op], message, note=pair in _SOMETIMES_MEANT)


RULE = Rule("squashed-logits", _find, Needs.GRAPH, sees_inside=True, needs_direct_edge=True)
