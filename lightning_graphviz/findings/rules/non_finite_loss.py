"""`non-finite-loss`: a loss is NaN or infinite, and where that began."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...values import paths
from ...values.base import Shape
from ...values.measurements import BadLoss
from ...values.ops import CAST, CLASS_LOSSES, MATMULS, MEAN_REDUCTION
from ...values.poles import is_users_code, value_has_pole
from ...values.text import listing, shape_text
from ..case import OVERFLOW_ADVICE, Case, are_few, modules_of, one_of, the_loss
from ..lookup import Loss, Op
from ..rule import Rule, Suspicion

_GROWING = MATMULS | {CAST, "Convolution", "Mul", "Div", "Pow", "Sum", "Prod", "Cumsum", "Cumprod", "MseLoss"}
_GROWING |= {"Attention", "LayerNorm", "BatchNorm", "GroupNorm", "LinalgVectorNorm", "Norm", "Var", "Std", "Dot", "Mv"}
_JOINING = frozenset({"Add", "Sub", "Rsub", "Cat", "Stack", "Where", "Copy", "CopySlices", "IndexPut", "IndexAdd"})
_MEANS = frozenset({"Mean", "Var", "Std", "VarMean", "StdMean"})
# A product of two such numbers, summed over a few hundred terms, is past the dtype's largest.
_LARGE = {"float16": 16.0, "float64": 1e150}
_LARGE_OTHERWISE = 1e17

_MASK_ADVICE = "It takes zero times minus infinity: mask with a large finite number, or pick the entries that count."
_POLE_ADVICE = "Keep its input in range: clamp it, or add a small number."


class _Origin(NamedTuple):
    text: str  # goes on from "is NaN or infinite"
    advice: str
    ops: Sequence[Op] = ()
    modules: Sequence[str] = ()  # if not those of the ops


def _upstream(loss: Loss, start: int, passes: list[bool]) -> list[int]:
    """A node, and those that reach it through nodes that pass, in running order."""
    found = {start}
    for at in range(start, -1, -1):
        if at in found:
            found.update(source for source in loss.nodes[at].inputs if source is not None and passes[source])
    return sorted(found)


def _first_stretch(loss: Loss, bad: BadLoss) -> list[Op]:
    """The ops between the last values known to be finite and the first known not to be, on a way to the loss."""
    maybe_bad = [not isinstance(peak, (int, float)) for peak in bad.peaks]
    on_the_way, makers = _upstream(loss, loss.output.at, maybe_bad), set(bad.makers)
    first = next((at for at in on_the_way if bad.peaks[at] or at in makers), on_the_way[-1])
    return [loss.op(at) for at in _upstream(loss, first, maybe_bad) if loss.nodes[at].kind == "op"]


def _takes_large(ops: list[Op], bad: BadLoss) -> bool:
    limits = (_LARGE.get(dtype, _LARGE_OTHERWISE) for op in ops for dtype in op.node.dtypes)
    limit, peaks = min(limits, default=_LARGE_OTHERWISE), (bad.peaks[source.at] for op in ops for source in op.sources)
    return any(isinstance(peak, (int, float)) and peak >= limit for peak in peaks)


def _takes_unseen_data(op: Op) -> bool:
    return is_users_code(op.node) or (None in op.node.inputs and op.name in _JOINING)


def _is_mask(op: Op) -> bool:
    return op.name == "MaskedFill" or (op.name in ("Where", "Add") and None in op.node.inputs)


def _by_ops(ops: list[Op], advice: str, *, sure: bool = True) -> _Origin:
    if not are_few(ops):
        return _Origin(f", made by one of {len(ops):,} ops whose values were not saved", advice)
    return _Origin(f", {'first' if sure else 'most likely'} made by {one_of(ops)}", advice, ops)


def _empty_input(op: Op) -> Shape | None:
    """The shape of what a mean took, if that has no elements."""
    is_mean = op.name in _MEANS or MEAN_REDUCTION in op.node.attrs
    if not is_mean or 0 in (op.shape or ()):
        return None
    shapes = (source.node.shape_at(op.node.slot_of(at)) for at, source in enumerate(op.inputs) if source)
    return next((shape for shape in shapes if shape and 0 in shape), None)


def _from_no_targets(stretch: list[Op], bad: BadLoss) -> _Origin | None:
    """A mean over nothing is 0 / 0, whatever the model gave."""
    for op in stretch:
        advice = "Check how the labels are masked or cut off, or skip such batches."
        if shape := _empty_input(op):
            why = f"Its input is empty, of shape {shape_text(shape)}, so it is a mean over nothing."
            advice = "The batch has no samples, or a mask selected none: skip the batch, or this term."
        elif op.name in CLASS_LOSSES and op.at in bad.makers:
            ignored = dict(op.node.attrs).get("ignore_index")
            why = f"Every target is the ignore_index, {ignored}, so it is a mean over nothing."
        elif op.name in CLASS_LOSSES and bad.peaks[op.at] == "non-finite" and op.at not in bad.ruled_out:
            why = "Every target has a class weight of zero or is ignored, so it is a mean over nothing."
            advice = "Give those classes a weight, or skip such batches."
        elif op.name == "Div" and op.shape == () and op.node.constant == 0 and op.inputs[0]:
            why = "It divides by zero. If that is a count of targets, each is masked or is the ignore_index."
        else:
            continue
        return _by_ops([op], f"{why} {advice}")
    return None


def _from_data(stretch: list[Op], bad: BadLoss) -> _Origin | None:
    taker = next((op for op in stretch if op.at in bad.bad_data), None)
    is_proved = any(op.at in bad.makers for op in stretch)
    if bad.batch and (taker or (not is_proved and any(map(_takes_unseen_data, stretch)))):
        return _Origin(f": the batch held it, in {listing(bad.batch)}", "Clean the data, or skip such batches.")
    if taker:
        advice = "It is from the batch, from a buffer or from a frozen module, or is computed from these: check them."
        place = taker.path or "the loss"
        return _Origin(f": a tensor without a gradient held it as it entered {place}", advice, [taker])
    return None


def _from_ops(stretch: list[Op], bad: BadLoss) -> _Origin:
    if proved := [op for op in stretch if op.at in bad.makers][:1]:
        if proved[0].name == "Mul":
            return _by_ops(proved, _MASK_ADVICE)
        return _by_ops(proved, OVERFLOW_ADVICE if _takes_large(proved, bad) else _POLE_ADVICE)
    open_ops = [op for op in stretch if op.at not in bad.ruled_out]
    poles = [op for op in open_ops if value_has_pole(op.node)]
    growing = [op for op in open_ops if value_has_pole(op.node) or op.name in _GROWING]
    if growing and _takes_large(stretch, bad):
        return _by_ops(growing, OVERFLOW_ADVICE)
    softmaxes = [op for op in stretch if op.name.endswith("Softmax") and bad.peaks[op.at] == "non-finite"]
    if softmaxes and any(map(_is_mask, stretch)):  # a softmax makes a NaN of a row that is all minus infinity
        return _by_ops(sorted({*poles, *softmaxes}), "A row that is masked entirely has no softmax: leave one entry.")
    if not poles:
        advice = "Look for it in a target or another tensor without a gradient, or for a mean of nothing."
        return _Origin(", and no op with a pole has made it", advice)
    if any(map(_takes_unseen_data, set(stretch).difference(poles))):
        advice = f"Or a tensor without a gradient, added in on the way, held it. {_POLE_ADVICE}"
        return _by_ops(poles, advice, sure=False)
    return _by_ops(poles, _POLE_ADVICE)


def _origin(loss: Loss, bad: BadLoss, case: Case) -> _Origin:
    if bad.weights:
        holders, advice = case.holding(bad.weights), "Look before this step, or at the checkpoint that was loaded."
        return _Origin(f": the weights of {paths.summary(holders)} already were", advice, modules=holders)
    if not bad.peaks:
        return _Origin("", "It was read after its backward pass, too late to tell which op made it.")
    stretch = _first_stretch(loss, bad)
    return _from_no_targets(stretch, bad) or _from_data(stretch, bad) or _from_ops(stretch, bad)


def _find(case: Case) -> Iterator[Suspicion]:
    """Only the batch's first: a later loss may have it from that one."""
    for loss in case.losses:
        if (bad := loss.measured.bad_loss) and not case.observed.trouble.after_nan:
            text, advice, ops, modules = _origin(loss, bad, case)
            fault = f"At step {case.capture.step} {the_loss(loss.graph.name)} is NaN or infinite{text}."
            marked = ops if ops or modules else [loss.output]
            yield Suspicion(modules or modules_of(ops), f"{fault}{case.lead_up()} {advice}", marked)
            return


RULE = Rule("non-finite-loss", _find, explains_nan=True)
