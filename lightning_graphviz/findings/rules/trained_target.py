"""`trained-target`: a copy of a trained network only gives the loss its target, and an optimizer moves it."""

import re
from collections.abc import Iterator, Sequence, Set
from enum import Enum
from functools import reduce
from operator import or_
from typing import NamedTuple

from ...values import paths
from ...values.graph import Capture, Graph, Model
from ...values.measurements import Observed
from ...values.ops import DISTANCE_LOSSES, LAYOUT
from ..lookup import Lookback, divergence_at, name_at, only_summed_into_loss, ops_named
from ..parameters import trained_parameters
from ..rule import Confirmation, Needs, Rule, Spot, Suspicion

UNPAIRED = 1  # stands for all the parameters that have no counterpart in a copy


class Twins:
    def __init__(self, pairs: Sequence[tuple[str, str]], model: Model) -> None:
        self._modules = list(dict.fromkeys(module for pair in pairs for module in pair))
        self._bits = {module: 2 << position for position, module in enumerate(self._modules)}
        families: dict[str, list[str]] = {}
        for first, second in pairs:
            families.setdefault(first, [first]).append(second)
        self._alike: dict[str, int] = dict.fromkeys(self._modules, 0)
        for family in families.values():
            bits = reduce(or_, map(self._bits.__getitem__, family))
            for module in family:
                self._alike[module] |= bits & ~self._bits[module]
        self._names = {name for parameter in model.parameters for name in (parameter.name, *parameter.aliases)}

    def modules(self, bits: int) -> Iterator[str]:
        bits &= ~UNPAIRED
        while bits:
            lowest = bits & -bits
            yield self._modules[lowest.bit_length() - 2]
            bits ^= lowest

    def copies_of(self, bits: int) -> int:
        return reduce(or_, (self._alike[module] for module in self.modules(bits)), 0)

    def of_parameter(self, name: str) -> int:
        for module in filter(self._bits.__contains__, paths.lineage(name)):
            counterparts = (other + name.removeprefix(module) for other in self.modules(self._alike[module]))
            if not self._names.isdisjoint(counterparts):
                return self._bits[module]
        return UNPAIRED

    def feeding(self, graph: Graph, trained: Set[str], stops: Set[int] = frozenset()) -> list[int]:
        """For each node, those whose trained parameters it is computed from, other than through the stops."""
        bits: list[int] = []
        for index, node in enumerate(graph.nodes):
            if node.kind == "parameter":
                bits.append(self.of_parameter(node.name) if node.name in trained else 0)
            else:
                inputs = () if index in stops else node.inputs
                bits.append(reduce(or_, (bits[source] for source in inputs if source is not None), 0))
        return bits


_CROSS_ENTROPIES = frozenset({"BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"})
_LOGS = frozenset({"LogSoftmax", "Log"})
_NORMS = frozenset({"LinalgVectorNorm", "Norm"})
_DISTANCES = _NORMS | {"Pow", "Abs"}


class Order(Enum):
    NONE = "the two sides are alike"
    BY_CONVENTION = "the target is the second argument, but the loss is the same either way"
    BY_LOSS = "the loss treats its target differently"


class Comparison(NamedTuple):
    op: int
    result: int  # after a difference, its square or its absolute value
    first: int
    second: int
    order: Order


class _ComparisonFinder:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._consumers = graph, graph.consumers()
        self._unshaped = Lookback(graph, LAYOUT)
        self._unclamped = Lookback(graph, LAYOUT | {"Clamp", "ClampMin", "Add"})

    def at(self, index: int) -> Comparison | None:
        graph, name = self._graph, name_at(self._graph, index)
        first, second = (*graph.nodes[index].inputs, None, None)[:2]
        if first is None or second is None:
            return None
        if (divergence := divergence_at(graph, index)) and divergence.target is not None:
            return Comparison(index, index, divergence.prediction, divergence.target, Order.BY_LOSS)
        if name == "Sub":
            distance = next((taker for taker in self._consumers[index] if self._is_distance(taker, index)), None)
            return None if distance is None else Comparison(index, distance, first, second, Order.NONE)
        if name == "Mul":
            return self._product(index, first, second)
        return Comparison(
            index, index, first, second, Order.BY_CONVENTION if name in DISTANCE_LOSSES else Order.BY_LOSS
        )

    def _is_distance(self, taker: int, difference: int) -> bool:
        is_square = name_at(self._graph, taker) == "Mul" and set(self._graph.nodes[taker].inputs) == {difference}
        return is_square or name_at(self._graph, taker) in _DISTANCES

    def _product(self, index: int, first: int, second: int) -> Comparison | None:
        """A cosine, a cross-entropy with a soft target, or a KL divergence written by hand."""
        if self._is_normalized(first) and self._is_normalized(second):
            return Comparison(index, index, first, second, Order.NONE)
        for logs, target in ((first, second), (second, first)):
            prediction = self._graph.nodes[logs].inputs[-1] if name_at(self._graph, logs) == "Sub" else logs
            if prediction is not None and self._maker(prediction) in _LOGS and self._maker(target) == "Softmax":
                return Comparison(index, index, prediction, target, Order.BY_LOSS)
        return None

    def _maker(self, index: int) -> str:
        maker = self._unshaped.of(index)
        return "" if maker is None else name_at(self._graph, maker)

    def _is_normalized(self, index: int) -> bool:
        quotient = self._unshaped.of(index)
        if quotient is None or name_at(self._graph, quotient) != "Div":
            return False
        divisor = self._unclamped.of(self._graph.nodes[quotient].inputs[-1])
        return divisor is not None and name_at(self._graph, divisor) in _NORMS


def comparisons(graph: Graph) -> Iterator[Comparison]:
    return filter(
        None, map(_ComparisonFinder(graph).at, ops_named(graph, DISTANCE_LOSSES | _CROSS_ENTROPIES | {"Sub", "Mul"}))
    )


_TARGET_NAME = re.compile(r"(?<![a-z])(target|targ|teacher|ema|momentum)s?(?![a-z])", re.IGNORECASE)
_LEARNER_NAME = re.compile(r"(?<![a-z])(student|online)s?(?![a-z])", re.IGNORECASE)
_SOURCE_NAME = re.compile(r"(?<![a-z])(source|src)(?![a-z])", re.IGNORECASE)  # then "target" is a language or a domain


class _Target(NamedTuple):
    """One side of a comparison that is known to be its target."""

    spot: Spot
    copies: int  # the twins that feed only this side


class _TwinsInLoss:
    """One graph's comparisons that have a module on one side and its copy on the other."""

    def __init__(self, graph: Graph, twins: Twins, trained: Set[str]) -> None:
        self._graph, self._twins = graph, twins
        self._fed_by = twins.feeding(graph, trained)
        self._comparisons = [found for found in comparisons(graph) if self._opposes_twins(found)]
        self._summed = only_summed_into_loss(graph)
        self._unshaped = Lookback(graph, LAYOUT)
        self.elsewhere = twins.feeding(graph, trained, {found.op for found in self._comparisons})[-1]

    def _only(self, side: int, other: int) -> int:
        return self._fed_by[side] & ~self._fed_by[other] & ~UNPAIRED

    def _opposes_twins(self, found: Comparison) -> bool:
        return bool(self._twins.copies_of(self._only(found.first, found.second)) & self._fed_by[found.second])

    def _is_bootstrapped(self, side: int) -> bool:
        """`reward + discount * value`."""
        graph, total = self._graph, self._unshaped.of(side)
        if total is None or name_at(graph, total) != "Add":
            return False
        terms = (self._unshaped.of(source) for source in graph.nodes[total].inputs)
        names = {None if term is None else name_at(graph, term) for term in terms}
        return names == {None, "Mul"}

    def _names(self, side: int, other: int) -> str:
        return " ".join(self._twins.modules(self._only(side, other)))

    def _is_named_target(self, side: int, other: int) -> bool:
        own, opposite = self._names(side, other), self._names(other, side)
        return bool(_TARGET_NAME.search(own)) and not (_TARGET_NAME.search(opposite) or _SOURCE_NAME.search(opposite))

    def _is_target(self, found: Comparison, side: int, other: int) -> bool:
        """Two towers look alike from both sides, so something has to set this one apart."""
        if self._is_bootstrapped(side) != self._is_bootstrapped(other):
            return self._is_bootstrapped(side)
        if found.result not in self._summed or self._is_named_target(other, side):
            return False
        if self._is_named_target(side, other):
            return True
        if _LEARNER_NAME.search(self._names(side, other)):
            return False
        if found.order is not Order.NONE and side != found.second:
            return False
        has_predictor = self._fed_by[other] & ~self._fed_by[side] & UNPAIRED
        # With a head of its own there, it is one of two encoders whose features are being aligned.
        has_own_loss = self._only(other, side) & self.elsewhere and not self.elsewhere & UNPAIRED
        return found.order is Order.BY_LOSS or bool(has_predictor or has_own_loss)

    def targets(self) -> Iterator[_Target]:
        for found in self._comparisons:
            for side, other in ((found.second, found.first), (found.first, found.second)):
                if self._is_target(found, side, other):
                    yield _Target(Spot(self._graph.name, found.op), self._only(side, other))

    def rightly_trained(self, targets: list[_Target]) -> int:
        """The twins that reach the loss in any other way than through a target."""
        bits, by_op = self.elsewhere, {target.spot.node: target.copies for target in targets}
        for found in self._comparisons:
            bits |= self._fed_by[found.op] & ~by_op.get(found.op, 0)
        return bits


def _outermost(modules: list[str]) -> list[str]:
    known = set(modules)
    return [module for module in modules if known.isdisjoint(paths.lineage(paths.parent(module)))]


def _message(copies: list[str], originals: list[str]) -> str:
    return (
        f"{paths.summary(copies)} only gives the loss its target, as a copy of {paths.summary(originals)}, but an "
        "optimizer moves it too, so the target is pulled towards the prediction. Compute the target under "
        "torch.no_grad(), and keep the copy out of the optimizer."
    )


def _find(capture: Capture, observed: Observed) -> Iterator[Suspicion]:
    if not observed.parameters.twins or not capture.model.optimizers:
        return
    twins, trained = Twins(observed.parameters.twins, capture.model), trained_parameters(capture)
    targets: list[_Target] = []
    rightly_trained = 0
    for graph in capture.graphs:
        loss = _TwinsInLoss(graph, twins, trained)
        targets += (own := list(loss.targets()))
        rightly_trained |= loss.rightly_trained(own)
    for target in targets:
        if copies := target.copies & ~rightly_trained:
            subjects = _outermost(list(twins.modules(copies)))
            originals = list(twins.modules(twins.copies_of(copies) & rightly_trained))
            if originals:
                yield Suspicion(subjects, _message(subjects, originals), [target.spot])


RULE = Rule("trained-target", _find, Needs.TRAINING, Confirmation.PROOF)
