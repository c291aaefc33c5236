"""`zero-gradient`: a gradient arrives as zeros, and the op that made it so."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from enum import IntEnum
from typing import NamedTuple

from ...values import paths
from ...values.base import numel
from ...values.graph import has_nan
from ...values.ops import CLASS_LOSSES, LAYOUT, MATMULS, op_name
from ...values.text import listing
from ..case import Case
from ..lookup import Loss, Op
from ..rule import Confirmation, Rule, Suspicion
from .gradient_underflow import underflows

_FLAT = frozenset({"Round", "Sign", "Sgn", "Floor", "Ceil", "Trunc"})
_CHOICES = frozenset({"Where", "Maximum", "Minimum", "Cat", "Stack"})
_SUMMING = LAYOUT | CLASS_LOSSES | {"Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Sum", "Mean", "Stack", "Cat"}
_LAYERS = MATMULS | {"Convolution", "BatchNorm", "LayerNorm"}
_WIDE = 16  # a ReLU with this many values is not all off by chance


class _Persistence(IntEnum):
    """How lasting a zero is, least first."""

    SCHEDULED = -1  # by a weight of zero on a term of the loss
    WAITING = 0  # at an op that passes a gradient to another input, as to LoRA's B
    DATA = 1  # in this batch
    DEAD_LAYER = 2
    ALWAYS = 3


_CONFIRMATIONS = {_Persistence.ALWAYS: Confirmation.PROOF, _Persistence.DEAD_LAYER: Confirmation.NO_DISPROOF}
_ADVICE = {
    _Persistence.SCHEDULED: "Its term of the loss has a weight of zero, as in a warm-up.",
    _Persistence.WAITING: "Other inputs of that op do get one. Look for a weight or an input of it that is all zeros.",
    _Persistence.DATA: "Look for a factor or mask of zero, a clamp or a saturated activation.",
    _Persistence.DEAD_LAYER: "Every unit there is off: check the bias and the scale of its input, or use LeakyReLU.",
    _Persistence.ALWAYS: "That op is flat: use a straight-through estimator, x + (f(x) - x).detach().",
}
_ZERO_WEIGHT = "The weight that multiplies it there is all zeros. That is usual at the start, and ends as that moves."
_ZERO_ACTIVATION = "What multiplies it there is computed by the model, and is all zeros in this batch."
_ZERO_INPUT = (
    "The input that it multiplies is all zeros in this batch. If that is always so, it never learns: look for an "
    "initial state that is never updated, or for a feature or an entry of the batch that is empty."
)
_ONE_CLASS = (
    "That softmax is over an axis of size 1, so its result is constant. Check its dim, or give one logit a sigmoid."
)
_ONE_FEATURE = "That layer norm is over one feature, so its result is its bias. Remove it."


class _Cause(NamedTuple):
    """The op at which a gradient became zero. The least lasting cause sorts first."""

    persistence: _Persistence
    op: Op
    is_near_loss: bool  # only sums, means and products lead on from it
    advice: str


def _reason(op: Op, zero_sides: list[int]) -> str:
    """Where the record shows just why."""
    attrs, shape = dict(op.node.attrs), op.shape or ()
    dim = attrs.get("dim")
    is_over_one = isinstance(dim, int) and -len(shape) <= dim < len(shape) and shape[dim] == 1
    if op.name in ("Softmax", "LogSoftmax") and is_over_one:
        return _ONE_CLASS
    if op.name == "LayerNorm" and attrs.get("normalized_shape") == (1,):
        return _ONE_FEATURE
    if len(zero_sides) != 1 or zero_sides[0] >= len(op.inputs):  # of two, neither is the cause
        return ""
    side = op.inputs[zero_sides[0]]
    maker = side and side.behind(LAYOUT | {"Tanh"})  # these give zeros only for zeros
    if not maker or maker.node.kind == "leaf":
        return "" if op.name == "Mul" else _ZERO_INPUT  # a product's may as well be a mask
    return _ZERO_WEIGHT if maker.node.kind == "parameter" else _ZERO_ACTIVATION


def _persistence(op: Op, *, is_near_loss: bool) -> _Persistence:
    inputs, loss = op.node.inputs, op.loss
    if op.name in _FLAT:
        return _Persistence.ALWAYS
    is_weighting = op.name == "Mul" and (op.at in loss.measured.zero_factors or (op.shape == () and None in inputs))
    if is_weighting and is_near_loss:
        return _Persistence.SCHEDULED
    if op.name not in _CHOICES and any(size for source, size in zip(inputs, loss.flow[op.at]) if source is not None):
        return _Persistence.WAITING
    is_after_layer = any(source.name in _LAYERS for source in op.sources)
    is_wide = numel(op.shape) >= _WIDE and numel((op.shape or ())[1:]) > 1
    return _Persistence.DEAD_LAYER if op.name == "Relu" and is_after_layer and is_wide else _Persistence.DATA


def _causes(loss: Loss) -> dict[int, _Cause]:
    """For each node that got only zeros, where they began. Of several, the least lasting."""
    near_loss, zero_sides = set(loss.nodes[-1].inputs), defaultdict(list)
    for at, side in loss.measured.zero_operands:
        zero_sides[at].append(side)
    causes: dict[int, _Cause] = {}
    for at, node in reversed(list(enumerate(loss.nodes))):
        if at in near_loss and op_name(node.name) in _SUMMING:
            near_loss.update(node.inputs)
        for source, size in zip(node.inputs, loss.flow.get(at, ())):
            if source is not None and size == 0 and not any(loss.received[source]):
                cause = causes.get(at) or _cause_at(loss.op(at), zero_sides[at], is_near_loss=at in near_loss)
                causes[source] = min(cause, causes.get(source, cause))
    return causes


def _cause_at(op: Op, zero_sides: list[int], *, is_near_loss: bool) -> _Cause:
    persistence = _persistence(op, is_near_loss=is_near_loss)
    reason = "" if persistence == _Persistence.SCHEDULED else _reason(op, zero_sides)
    return _Cause(persistence, op, is_near_loss, reason or _ADVICE[persistence])


def _suspicion(causes: dict[str, _Cause], case: Case) -> Suspicion:
    """For parameters whose gradients die in the same way."""
    subjects, first, ops = case.holding(causes), min(causes.values()), sorted({one.op for one in causes.values()})
    since, places = case.silent_since(subjects), listing(map(str, ops), 3)
    when = "" if since is None else f" from step {since} on"
    message = f"{paths.summary(subjects)} gets only zeros as its gradient{when}, which dies at {places}. {first.advice}"
    is_routed = first.persistence == _Persistence.DATA and all(map(case.container_of, subjects))
    # A hinge or a cross-entropy that has come to rest, after it had trained, has done its work.
    is_solved = since is not None and first.is_near_loss
    is_note = is_routed or is_solved or first.persistence <= _Persistence.WAITING
    return Suspicion(subjects, message, ops, is_note, _CONFIRMATIONS.get(first.persistence), since)


def _find(case: Case) -> Iterator[Suspicion]:
    trouble, only_zeros = case.observed.trouble, case.observed.parameters.only_zeros
    zeros = {parameter.name for parameter in case.model.parameters if parameter.gradient == 0}.intersection(only_zeros)
    is_symptom = trouble.after_nan or trouble.after_spike or has_nan(case.capture.graphs, scaled=False)
    if not zeros or trouble.cut_short or is_symptom:
        return
    zeros.difference_update(underflows(case))
    causes: dict[str, _Cause] = {}
    for loss in case.losses:
        for at, cause in _causes(loss).items():
            if (leaf := loss.nodes[at]).kind == "parameter" and leaf.name in zeros:
                causes[leaf.name] = min(cause, causes.get(leaf.name, cause))
    groups: dict[Hashable, dict[str, _Cause]] = {}
    for name, cause in causes.items():
        way = cause.advice, cause.persistence, cause.op.node.name, paths.pattern(cause.op.path)
        groups.setdefault(way, {})[name] = cause
    yield from (_suspicion(group, case) for group in groups.values())


RULE = Rule("zero-gradient", _find, confirmed_by=Confirmation.THREE_BATCHES)
