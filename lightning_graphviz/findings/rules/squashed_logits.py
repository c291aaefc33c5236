"""`squashed-logits`: an activation bounds the logits that a loss takes."""

from collections.abc import Iterator

from ...values.graph import Capture, Graph
from ...values.measurements import Observed
from ...values.ops import LAYOUT
from ..lookup import Lookback, name_at, ops_named, prediction_op
from ..rule import Confirmation, Needs, Rule, Spot, Suspicion
from ..wording import module_of, op_text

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


def _losses(graph: Graph, sources: Lookback) -> Iterator[tuple[int, str]]:
    """The ops of losses that take logits."""
    for index in ops_named(graph, {"NllLoss", "NllLoss2D", "BinaryCrossEntropyWithLogits"}):
        if not name_at(graph, index).startswith("Nll"):
            yield index, _BINARY
        elif (first := prediction_op(graph, index, sources)) is not None and name_at(graph, first) == "LogSoftmax":
            yield first, _CROSS_ENTROPY


def _find(capture: Capture, _observed: Observed) -> Iterator[Suspicion]:
    for graph in capture.graphs:
        sources = Lookback(graph, LAYOUT)
        for index, loss in _losses(graph, sources):
            activation = prediction_op(graph, index, sources)
            if activation is not None and (pair := (name_at(graph, activation), loss)) in _HARMS:
                message = (
                    f"{op_text(graph, activation)} feeds {loss} that takes logits: {_HARMS[pair]}. "
                    "Give the loss the last layer's output, without the activation."
                )
                spots = [Spot(graph.name, activation), Spot(graph.name, index)]
                yield Suspicion(module_of(graph, activation), message, spots, note=pair in _SOMETIMES_MEANT)


RULE = Rule("squashed-logits", _find, Needs.GRAPH, Confirmation.PROOF, sees_inside=True, needs_direct_edge=True)
