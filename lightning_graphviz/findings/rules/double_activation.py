"""`double-activation`: a softmax or sigmoid feeds a loss that applies it again."""

from collections.abc import Iterator

from ...values.graph import Capture
from ...values.measurements import Observed
from ...values.ops import LAYOUT
from ..lookup import Lookback, name_at, ops_named, prediction_op
from ..rule import Confirmation, Needs, Rule, Spot, Suspicion
from ..wording import module_of, op_text

_DOUBLES = {"LogSoftmax": "Softmax", "BinaryCrossEntropyWithLogits": "Sigmoid"}


def _find(capture: Capture, _observed: Observed) -> Iterator[Suspicion]:
    for graph in capture.graphs:
        sources = Lookback(graph, LAYOUT | {"Slice"})
        for index in ops_named(graph, set(_DOUBLES)):
            name = name_at(graph, index)
            first = prediction_op(graph, index, sources)
            if first is not None and name_at(graph, first) == _DOUBLES[name]:
                role = ", the first half of a cross-entropy" if name == "LogSoftmax" else ""
                message = (
                    f"{op_text(graph, first)} feeds {op_text(graph, index)}{role}, which applies it again and flattens "
                    f"the gradient. Give the loss the logits, without the {_DOUBLES[name].lower()}."
                )
                spots = [Spot(graph.name, first), Spot(graph.name, index)]
                yield Suspicion(module_of(graph, first), message, spots)


RULE = Rule("double-activation", _find, Needs.GRAPH, Confirmation.PROOF, sees_inside=True, needs_direct_edge=True)
