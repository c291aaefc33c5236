"""`missing-log`: a loss that takes log-probabilities is given probabilities."""

import math
from collections.abc import Iterator
from functools import cached_property

from ...values.graph import Capture, Graph
from ...values.measurements import Observed
from ...values.ops import LAYOUT
from ..lookup import Flow, divergence_at, flow_of, name_at, only_summed_into_loss, ops_named, received
from ..rule import Confirmation, Needs, Rule, Spot, Suspicion
from ..wording import module_of, op_text

_CURES = {"Softmax": "log_softmax", "Sigmoid": "logsigmoid"}
_TAKE_LOGS = frozenset({"NllLoss", "NllLoss2D", "CtcLoss"})
# What is picked from probabilities, kept from zero or pooled over an ensemble has still had no log taken.
_PICKS = LAYOUT | {"Slice", "Select", "Index", "IndexSelect", "Cat", "Stack"}
_KEEP_PROBABILITIES = _PICKS | {"Clamp", "ClampMin", "ClampMax", "Add", "Mean", "Sum"}
_UNREDUCED = ("reduction", 0)


def _keeps_probabilities(graph: Graph, index: int) -> bool:
    node, name = graph.nodes[index], name_at(graph, index)
    if name == "Mul" or (name == "Div" and node.inputs[0] is not None):
        factor = dict(node.attrs).get("other", node.constant)
        return isinstance(factor, (int, float)) and factor > 0
    return name in _KEEP_PROBABILITIES


def _probabilities(graph: Graph) -> dict[int, int]:
    """The nodes that hold probabilities, each with the softmax or sigmoid that made them."""
    makers = {index: index for index in ops_named(graph, set(_CURES))}
    for index in range(min(makers, default=len(graph.nodes)), len(graph.nodes)):
        inputs = graph.nodes[index].inputs
        if makers.keys().isdisjoint(inputs) or not _keeps_probabilities(graph, index):
            continue
        sources = [source for source in inputs if source is not None]
        if all(source in makers for source in sources):
            makers[index] = makers[sources[0]]
    return makers


class _Losses:
    """The ops of one graph that take the probabilities as if they were logs."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._makers = graph, _probabilities(graph)

    @cached_property
    def _summed(self) -> set[int]:
        return only_summed_into_loss(self._graph)

    @cached_property
    def _consumers(self) -> list[list[int]]:
        return self._graph.consumers()

    @cached_property
    def _flow(self) -> Flow:
        return flow_of(self._graph)

    @cached_property
    def _received(self) -> list[list[float]]:
        return received(self._graph, self._flow)

    def whole_ops(self) -> Iterator[tuple[int, int]]:
        """Each loss with the maker of its probabilities. An unreduced NLL may only pick them, as in a focal loss."""
        for index in ops_named(self._graph, _TAKE_LOGS):
            node = self._graph.nodes[index]
            source = next(iter(node.inputs), None)
            if source in self._makers and (_UNREDUCED not in node.attrs or index in self._summed):
                yield index, self._makers[source]

    def divergences(self) -> Iterator[tuple[int, int]]:
        graph = self._graph
        for index in ops_named(graph, {"Sub", "Mul"}) if self._makers and graph.exact else ():
            found = divergence_at(graph, index)
            if not found or found.prediction not in self._makers or index not in self._summed:
                continue
            if found.target is not None or self._is_batch_mean(index) or self._target_sums_to_one(found.product):
                yield index, self._makers[found.prediction]

    def _is_batch_mean(self, index: int) -> bool:
        graph = self._graph
        total = self._consumers[index][0]
        if name_at(graph, total) != "Sum" or graph.nodes[total].shape != ():
            return False
        mean = self._consumers[total][0]
        return name_at(graph, mean) == "Div" and (graph.nodes[mean].constant,) == (graph.nodes[index].shape or ())[:1]

    def _target_sums_to_one(self, index: int) -> bool:
        """A regret has a KL's ops, with rewards as the target. The product scales the gradient by the target's mean."""
        product = self._graph.nodes[index]
        before, after = sum(self._received[index]), self._flow.get(index, [None])[-1]
        return any(size and after and math.isclose(before / after, size, rel_tol=0.01) for size in product.shape or ())


def _suspicion(graph: Graph, maker: int, loss: int, loss_text: str) -> Suspicion:
    name = name_at(graph, maker)
    message = (
        f"{op_text(graph, maker)} gives probabilities to {loss_text}, which takes log-probabilities, so it is not the "
        f"loss that was meant. Use {_CURES[name]} in place of the {name.lower()}, or take the log before the loss."
    )
    return Suspicion(module_of(graph, maker), message, [Spot(graph.name, maker), Spot(graph.name, loss)])


def _find(capture: Capture, _observed: Observed) -> Iterator[Suspicion]:
    for graph in capture.graphs:
        losses = _Losses(graph)
        yield from (_suspicion(graph, maker, loss, op_text(graph, loss)) for loss, maker in losses.whole_ops())
        yield from (_suspicion(graph, maker, loss, "a KL divergence") for loss, maker in losses.divergences())


RULE = Rule("missing-log", _find, Needs.GRAPH, Confirmation.PROOF, sees_inside=True)
