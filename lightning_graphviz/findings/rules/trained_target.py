"""`trained-target`: a copy of a trained network only gives the loss its target, and an optimizer moves it."""

import re
from collections.abc import Iterator, Sequence, Set
from functools import reduce
from operator import or_
from typing import NamedTuple

from ...values import paths
from ...values.graph import Graph, Model
from ...values.ops import DISTANCE_LOSSES, LAYOUT
from ..case import Case
from ..lookup import Loss, Op, divergence_at
from ..rule import Rule, Suspicion

UNPAIRED = 1  # stands for all the parameters that have no counterpart in a copy


class Twins:
    """Modules that have a copy. A set of them is the bits of a number, as each node of a graph needs one."""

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

_TARGET_NAME = re.compile(r"(?<![a-z])(target|targ|teacher|ema|momentum)s?(?![a-z])", re.IGNORECASE)
_LEARNER_NAME = re.compile(r"(?<![a-z])(student|online)s?(?![a-z])", re.IGNORECASE)
_SOURCE_NAME = re.compile(r"(?<![a-z])(source|src)(?![a-z])", re.IGNORECASE)  # then "target" is a language or a domain


class _Comparison(NamedTuple):
    op: Op
    first: Op
    second: Op
    result: Op  # after a difference, its square or its absolute value
    has_order: bool = True  # the target comes second, at least by convention
    is_lopsided: bool = True  # the loss treats its target differently


def _maker(op: Op) -> str:
    maker = op.behind(LAYOUT)
    return maker.name if maker else ""


def _is_normalized(op: Op) -> bool:
    quotient = op.behind(LAYOUT)
    divisor = quotient.inputs[-1] if quotient and quotient.name == "Div" else None
    norm = divisor and divisor.behind(LAYOUT | {"Clamp", "ClampMin", "Add"})
    return norm is not None and norm.name in _NORMS


def _is_bootstrapped(side: Op) -> bool:
    """`reward + discount * value`."""
    total = side.behind(LAYOUT)
    addends = total.inputs if total and total.name == "Add" else []
    return {_maker(addend) if addend else "" for addend in addends} == {"", "Mul"}


def _comparison(op: Op) -> _Comparison | None:
    first, second = (*op.inputs, None, None)[:2]
    if not first or not second:
        return None
    if (divergence := divergence_at(op)) and divergence.target:
        return _Comparison(op, divergence.prediction, divergence.target, op)
    if op.name == "Sub":
        distances = (one for one in op.takers if one.name in _DISTANCES or (one.name, one.inputs) == ("Mul", [op, op]))
        distance = next(distances, None)
        return distance and _Comparison(op, first, second, distance, has_order=False, is_lopsided=False)
    if op.name != "Mul":
        return _Comparison(op, first, second, op, is_lopsided=op.name not in DISTANCE_LOSSES)
    if _is_normalized(first) and _is_normalized(second):  # a cosine
        return _Comparison(op, first, second, op, has_order=False, is_lopsided=False)
    for logs, target in ((first, second), (second, first)):  # a soft cross-entropy, or a KL divergence by hand
        prediction = logs.inputs[-1] if logs.name == "Sub" else logs
        if prediction and _maker(prediction) in _LOGS and _maker(target) == "Softmax":
            return _Comparison(op, prediction, target, op)
    return None


class _TwinsInLoss:
    """One graph's comparisons that have a module on one side and its copy on the other."""

    def __init__(self, loss: Loss, twins: Twins, trained: Set[str]) -> None:
        self._twins, self._fed_by = twins, twins.feeding(loss.graph, trained)
        every = map(_comparison, loss.ops(DISTANCE_LOSSES | _CROSS_ENTROPIES | {"Sub", "Mul"}))
        comparisons = [found for found in every if found and self._opposes_twins(found)]
        self._elsewhere = twins.feeding(loss.graph, trained, {found.op.at for found in comparisons})[-1]
        self.targets: dict[Op, int] = {}  # by comparison, the twins that feed only its target
        self.rightly_trained = self._elsewhere  # those that reach the loss in any other way than through a target
        for found in comparisons:
            for side, other in ((found.second, found.first), (found.first, found.second)):
                if self._is_target(found, side, other):
                    self.targets[found.op] = self._only(side, other)
            self.rightly_trained |= self._fed_by[found.op.at] & ~self.targets.get(found.op, 0)

    def _only(self, side: Op, other: Op) -> int:
        return self._fed_by[side.at] & ~self._fed_by[other.at] & ~UNPAIRED

    def _opposes_twins(self, found: _Comparison) -> bool:
        return bool(self._twins.copies_of(self._only(found.first, found.second)) & self._fed_by[found.second.at])

    def _is_target(self, found: _Comparison, side: Op, other: Op) -> bool:
        """Two towers look alike from both sides, so something has to set this one apart."""
        if _is_bootstrapped(side) != _is_bootstrapped(other):
            return _is_bootstrapped(side)
        own, opposite = (" ".join(self._twins.modules(self._only(*pair))) for pair in ((side, other), (other, side)))
        if found.result.at not in side.loss.only_summed or _is_named_target(opposite, own):
            return False
        if _is_named_target(own, opposite):
            return True
        if _LEARNER_NAME.search(own) or (found.has_order and side != found.second):
            return False
        has_predictor = self._fed_by[other.at] & ~self._fed_by[side.at] & UNPAIRED
        # With a head of its own there, it is one of two encoders whose features are being aligned.
        has_own_loss = self._only(other, side) & self._elsewhere and not self._elsewhere & UNPAIRED
        return bool(found.is_lopsided or has_predictor or has_own_loss)


def _is_named_target(own: str, opposite: str) -> bool:
    return bool(_TARGET_NAME.search(own)) and not (_TARGET_NAME.search(opposite) or _SOURCE_NAME.search(opposite))


def _find(case: Case) -> Iterator[Suspicion]:
    if not case.observed.parameters.twins or not case.model.optimizers:
        return
    twins = Twins(case.observed.parameters.twins, case.model)
    in_losses = [_TwinsInLoss(loss, twins, case.trained) for loss in case.losses]
    rightly_trained = reduce(or_, (one.rightly_trained for one in in_losses))
    for op, feeding in (target for one in in_losses for target in one.targets.items()):
        copies = list(twins.modules(feeding & ~rightly_trained))
        if originals := list(twins.modules(twins.copies_of(feeding & ~rightly_trained) & rightly_trained)):
            known = set(copies)
            subjects = [module for module in copies if known.isdisjoint(paths.lineage(paths.parent(module)))]
            message = (
                f"{paths.summary(subjects)} only gives the loss its target, as a copy of {paths.summary(originals)}, "
                "but an optimizer moves it too, so the target is pulled towards the prediction. Compute the target "
                "under torch.no_grad(), and keep the copy out of the optimizer."
            )
            yield Suspicion(subjects, message, [op])


RULE = Rule("trained-target", _find)
