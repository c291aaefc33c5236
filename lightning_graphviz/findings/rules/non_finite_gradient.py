"""`non-finite-gradient`: a gradient has NaN or infinity, and the op that made it."""

import math
from collections.abc import Iterator
from functools import reduce
from operator import or_

from ...values import paths
from ...values.measurements import HUGE_SCALE, Observed
from ...values.opaque import opaque
from ...values.ops import CAST
from ...values.poles import slope_has_pole
from ..case import OVERFLOW_ADVICE, Case, are_few, modules_of, one_of
from ..lookup import Loss, Op
from ..rule import Rule, Suspicion

# A scaler halves its scale at each skip. It is stuck if it has skipped many and the scale is too small to overflow
# any sound gradient, or if it has skipped more than any first scale calls for.
MANY_SKIPS, MOST_SKIPS = 8, 64
_SMALL_SCALE = 1 / 8  # a sound run may settle a little below 1; at the run's end there is no time to wait for this
_SAMPLED_PARAMETERS = 64  # enough to tell how far a NaN has spread, in one machine word for each node

_POLE_ADVICE = "Keep sqrt, log, pow, acos and divisions away from their poles, also in a branch that is masked."


def _first_non_finite(loss: Loss) -> list[Op]:
    """The first op of the backward pass to turn finite into non-finite, on a path to a spoilt leaf; or none."""
    spoils: set[int] = set()
    makers: list[Op] = []
    for at, node in enumerate(loss.nodes):
        is_clean = all(map(math.isfinite, loss.received[at]))
        if node.kind == "parameter" and not is_clean:
            spoils.add(at)
        elif any(s in spoils and not math.isfinite(size or 0) for s, size in zip(node.inputs, loss.flow.get(at, ()))):
            spoils.add(at)
            makers = [loss.op(at)] if is_clean else makers
    return makers


def _may_be_half(op: Op) -> bool:
    """A scale of 2**16 overflows half precision, not single. A cast or an opaque op may hold either."""
    if any("float16" in one.node.dtypes for one in (op, *op.sources)):
        return True
    return not op.node.dtypes or op.name == CAST or opaque(op.node) is not None


def _suspects_by_spread(loss: Loss) -> list[Op]:
    """For a pass that was not probed: the ops with a pole that all the spoilt parameters feed, and no sound one."""
    is_spoilt = {gradient.parameter: gradient.norm == "non-finite" for gradient in loss.measured.gradients}
    leaves = [at for at, node in enumerate(loss.nodes) if node.kind == "parameter" and is_spoilt.get(node.name)]
    stride = max(1, math.ceil(len(leaves) / _SAMPLED_PARAMETERS))
    bits = {leaf: 1 << bit for bit, leaf in enumerate(leaves[::stride])}
    all_spoilt, ruled_out = sum(bits.values()), set(loss.measured.finite_slopes)
    spoilt: list[int] = []  # for each node, those that feed it
    sound: set[int] = set()  # the nodes that any other feeds
    suspects = []
    for at, node in enumerate(loss.nodes):
        sources = {source for source in node.inputs if source is not None}
        spoilt.append(reduce(or_, (spoilt[source] for source in sources), bits.get(at, 0)))
        if sources & sound or (node.kind == "parameter" and is_spoilt.get(node.name) is False):
            sound.add(at)
        spread = reduce(or_, (spoilt[source] for source in sources - sound), 0)
        if bits and spread == all_spoilt and at not in ruled_out and slope_has_pole(node):
            suspects.append(loss.op(at))
    return [op for op in suspects if op.at in loss.measured.non_finite_slopes] or suspects


def _makers(loss: Loss, observed: Observed) -> list[Op]:
    if loss.measured.other_graph:
        return []
    if loss.measured.flow:
        return _first_non_finite(loss)
    if observed.loop.scale is not None or (loss.measured.only_overflow and observed.episodes_of("grew")):
        return []  # an overflow needs no pole
    suspects = _suspects_by_spread(loss)
    return suspects if are_few(suspects) else []


def _fault(ops: list[Op], case: Case) -> str:
    if not ops:
        is_vague = case.losses[0].measured.only_overflow
        return "is infinite, or too large for its norm to be a number" if is_vague else "has NaN or infinity"
    measured = ops[0].loss.measured
    if measured.flow or all(op.at in measured.non_finite_slopes for op in ops):
        return f"has NaN or infinity, first made by {one_of(ops)}"
    unless = "unless a hook, an overflow or an op that is new in this step made it"
    return f"has NaN or infinity, made by {one_of(ops)} {unless}"


def _is_stuck(observed: Observed) -> bool:
    is_small = observed.loop.scale is not None and observed.loop.scale <= (1 if observed.final else _SMALL_SCALE)
    return observed.loop.skipped_steps >= (MANY_SKIPS if is_small else MOST_SKIPS)


def _advice(ops: list[Op], observed: Observed) -> str:
    if observed.loop.distributed and not (ops and ops[0].loss.measured.flow):
        return "It may have come from another rank, which would then warn too."
    if any(slope_has_pole(op.node) for op in ops):
        return _POLE_ADVICE
    if observed.episodes_of("grew"):
        return OVERFLOW_ADVICE
    if ops:
        return f"{OVERFLOW_ADVICE} Or else it took a NaN, as from a label, that only the loss masks."
    return (
        "No op could be singled out. Look for a NaN in the batch that only the loss masks, for a hook that changes "
        "gradients, or for numbers that grow too large."
    )


def _find(case: Case) -> Iterator[Suspicion]:
    observed, loop, step = case.observed, case.observed.loop, case.capture.step
    modules = case.holding(parameter.name for parameter in case.model.parameters if parameter.gradient == "non-finite")
    if not modules or observed.trouble.after_nan or any(loss.measured.bad_loss for loss in case.losses):
        return
    ops = next((makers for loss in case.losses if (makers := _makers(loss, observed))), [])
    subjects = list(dict.fromkeys([*modules_of(ops), *modules]))
    text, advice = f"the gradient of {paths.summary(modules)} {_fault(ops, case)}", _advice(ops, observed)
    if _is_stuck(observed):
        message = f"No step is taken: the gradient scaler has skipped {loop.skipped_steps} in a row, as {text}."
        yield Suspicion(subjects, f"{message} {advice}", ops)
    elif loop.scale is not None and (loop.scale >= HUGE_SCALE or all(map(_may_be_half, ops))):
        message = f"At step {step} {text}. That is usual under a gradient scaler, which skips the step."
        yield Suspicion(subjects, message, ops, note=True)
    else:
        yield Suspicion(subjects, f"At step {step} {text}.{case.lead_up()} {advice}", ops)


RULE = Rule("non-finite-gradient", _find, explains_nan=True)
