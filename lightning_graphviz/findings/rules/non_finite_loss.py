"""`non-finite-loss`: a loss is NaN or infinite, and where that began."""

from collections.abc import Iterator
from typing import NamedTuple

from ...values import paths
from ...values.base import Shape
from ...values.graph import Capture, Graph
from ...values.measurements import BadLoss, Observed
from ...values.nodes import Node
from ...values.ops import CAST, CLASS_LOSSES, MATMULS, MEAN_REDUCTION, op_name
from ...values.poles import is_users_code, value_has_pole
from ...values.text import listing, shape_text
from ..rule import Confirmation, Needs, Rule, Spot, Suspicion
from ..wording import OVERFLOW_ADVICE, Modules, are_few, lead_up, module_of, one_of

_GROWING = MATMULS | {CAST, "Convolution", "Mul", "Div", "Pow", "Sum", "Prod", "Cumsum", "Cumprod", "MseLoss"}
_GROWING |= {"Attention", "LayerNorm", "BatchNorm", "GroupNorm", "LinalgVectorNorm", "Norm", "Var", "Std", "Dot", "Mv"}
_JOINING = frozenset({"Add", "Sub", "Rsub", "Cat", "Stack", "Where", "Copy", "CopySlices", "IndexPut", "IndexAdd"})
_MEANS = frozenset({"Mean", "Var", "Std", "VarMean", "StdMean"})
_MASKING = frozenset({"MaskedFill", "Where", "Add"})
# A product of two such numbers, summed over a few hundred terms, is past the dtype's largest.
_LARGE = {"float16": 16.0, "float64": 1e150}
_LARGE_OTHERWISE = 1e17

_POLE_ADVICE = "Keep its input in range: clamp it, or add a small number."
_LABEL_ADVICE = "Check how the labels are masked or cut off, or skip such batches."


class _NanSource(NamedTuple):
    text: str  # goes on from "is NaN or infinite"
    advice: str
    ops: list[int]
    modules: list[str] | None = None  # if not those of the ops


def _upstream(graph: Graph, start: int, passes: list[bool]) -> list[int]:
    """A node, and those that reach it through nodes that pass, in running order."""
    found = {start}
    for index in range(start, -1, -1):
        if index in found:
            found.update(source for source in graph.nodes[index].inputs if source is not None and passes[source])
    return sorted(found)


def _first_stretch(graph: Graph, bad: BadLoss) -> list[int]:
    """The ops between the last values known to be finite and the first known not to be, on a way to the loss."""
    maybe_bad = [not isinstance(peak, (int, float)) for peak in bad.peaks]
    on_the_way = _upstream(graph, len(graph.nodes) - 1, maybe_bad)
    makers = set(bad.makers)
    first = next((index for index in on_the_way if bad.peaks[index] or index in makers), on_the_way[-1])
    return [index for index in _upstream(graph, first, maybe_bad) if graph.nodes[index].kind == "op"]


def _takes_large(graph: Graph, bad: BadLoss, stretch: list[int]) -> bool:
    nodes = [graph.nodes[index] for index in stretch]
    limit = min(
        (_LARGE.get(dtype, _LARGE_OTHERWISE) for node in nodes for dtype in node.dtypes), default=_LARGE_OTHERWISE
    )
    peaks = (bad.peaks[source] for node in nodes for source in node.inputs if source is not None)
    return any(isinstance(peak, (int, float)) and peak >= limit for peak in peaks)


def _takes_unseen_data(node: Node) -> bool:
    return is_users_code(node) or (None in node.inputs and op_name(node.name) in _JOINING)


def _masked_softmaxes(graph: Graph, bad: BadLoss, stretch: list[int]) -> list[int]:
    """A softmax makes a NaN of a row that is all minus infinity."""
    masks = any(op_name(graph.nodes[index].name) in _MASKING and _is_mask(graph.nodes[index]) for index in stretch)
    spoilt = (index for index in stretch if bad.peaks[index] == "non-finite")
    return [index for index in spoilt if masks and op_name(graph.nodes[index].name).endswith("Softmax")]


def _is_mask(node: Node) -> bool:
    return op_name(node.name) == "MaskedFill" or None in node.inputs


def _by_ops(graph: Graph, ops: list[int], advice: str, *, sure: bool = True) -> _NanSource:
    if not are_few(graph, ops):
        return _NanSource(f", made by one of {len(ops):,} ops whose values were not saved", advice, [])
    return _NanSource(f", {'first' if sure else 'most likely'} made by {one_of(graph, ops)}", advice, ops)


def _empty_input(graph: Graph, node: Node) -> Shape | None:
    """The shape of what a mean took, if that has no elements."""
    is_mean = op_name(node.name) in _MEANS or MEAN_REDUCTION in node.attrs
    if not is_mean or 0 in (node.shape or ()):
        return None
    for argument, source in enumerate(node.inputs):
        shape = None if source is None else graph.nodes[source].shape_at(node.slot_of(argument))
        if shape and 0 in shape:
            return shape
    return None


def _from_no_targets(graph: Graph, bad: BadLoss, stretch: list[int]) -> _NanSource | None:
    """A mean over nothing is 0 / 0, whatever the model gave."""
    for index in stretch:
        node = graph.nodes[index]
        name = op_name(node.name)
        if shape := _empty_input(graph, node):
            why = f"Its input is empty, of shape {shape_text(shape)}, so it is a mean over nothing."
            advice = "The batch has no samples, or a mask selected none: skip the batch, or this term."
        elif name in CLASS_LOSSES and index in bad.makers:
            ignored = dict(node.attrs).get("ignore_index")
            why = f"Every target is the ignore_index, {ignored}, so it is a mean over nothing."
            advice = _LABEL_ADVICE
        elif name in CLASS_LOSSES and bad.peaks[index] == "non-finite" and index not in bad.ruled_out:
            why = "Every target has a class weight of zero or is ignored, so it is a mean over nothing."
            advice = "Give those classes a weight, or skip such batches."
        elif name == "Div" and node.shape == () and node.constant == 0 and node.inputs[0] is not None:
            why = "It divides by zero. If that is a count of targets, each is masked or is the ignore_index."
            advice = _LABEL_ADVICE
        else:
            continue
        return _by_ops(graph, [index], f"{why} {advice}")
    return None


def _from_data(graph: Graph, bad: BadLoss, stretch: list[int]) -> _NanSource | None:
    takers = [index for index in stretch if index in bad.bad_data]
    is_proved = not set(bad.makers).isdisjoint(stretch)
    if bad.batch and (takers or (not is_proved and any(_takes_unseen_data(graph.nodes[index]) for index in stretch))):
        return _NanSource(
            f": the batch held it, in {listing(bad.batch)}", "Clean the data, or skip such batches.", [], []
        )
    if takers:
        path = graph.call_of(graph.nodes[takers[0]]).path
        return _NanSource(
            f": a tensor without a gradient held it as it entered {path or 'the loss'}",
            "It is from the batch, from a buffer or from a frozen module, or is computed from these: check them.",
            takers[:1],
        )
    return None


def _from_ops(graph: Graph, bad: BadLoss, stretch: list[int]) -> _NanSource:
    is_large = _takes_large(graph, bad, stretch)
    if proved := [index for index in stretch if index in bad.makers]:
        return _by_ops(graph, proved[:1], OVERFLOW_ADVICE if _takes_large(graph, bad, proved[:1]) else _POLE_ADVICE)
    open_ops = [index for index in stretch if index not in bad.ruled_out]
    poles = [index for index in open_ops if value_has_pole(graph.nodes[index])]
    if is_large and (
        growing := [index for index in open_ops if index in poles or op_name(graph.nodes[index].name) in _GROWING]
    ):
        return _by_ops(graph, growing, OVERFLOW_ADVICE)
    if softmaxes := _masked_softmaxes(graph, bad, stretch):
        return _by_ops(
            graph, sorted({*poles, *softmaxes}), "A row that is masked entirely has no softmax: leave one entry."
        )
    if poles and any(_takes_unseen_data(graph.nodes[index]) for index in stretch if index not in poles):
        return _by_ops(
            graph, poles, f"Or a tensor without a gradient, added in on the way, held it. {_POLE_ADVICE}", sure=False
        )
    if poles:
        return _by_ops(graph, poles, _POLE_ADVICE)
    return _NanSource(
        ", though no op with a pole is on its way",
        "Look for a mean of nothing, a target that is masked, or a tensor without a gradient that is added in.",
        [],
    )


def _origin(graph: Graph, bad: BadLoss, modules: Modules) -> _NanSource:
    if bad.weights:
        holders = modules.holding(bad.weights)
        return _NanSource(
            f": the weights of {paths.summary(holders)} already were",
            "Look before this step, or at the checkpoint that was loaded.",
            [],
            holders,
        )
    if not bad.peaks:
        return _NanSource("", "It was read after its backward pass, too late to tell which op made it.", [])
    stretch = _first_stretch(graph, bad)
    return _from_no_targets(graph, bad, stretch) or _from_data(graph, bad, stretch) or _from_ops(graph, bad, stretch)


def _find(capture: Capture, observed: Observed) -> Iterator[Suspicion]:
    """Only the batch's first: a later loss may have it from that one."""
    if observed.trouble.after_nan:
        return
    for graph in capture.graphs:
        if bad := graph.measured and graph.measured.bad_loss:
            origin = _origin(graph, bad, Modules(capture.model))
            loss = "the loss" if graph.name == "loss" else f"the loss {graph.name}"
            message = (
                f"At step {capture.step} {loss} is NaN or infinite{origin.text}.{lead_up(observed)} {origin.advice}"
            )
            of_ops = list(dict.fromkeys(path for op in origin.ops for path in module_of(graph, op)))
            output = [] if origin.modules else [len(graph.nodes) - 1]  # marked where nothing else is
            spots = [Spot(graph.name, op) for op in origin.ops or output]
            yield Suspicion(origin.modules or of_ops, message, spots)
            return


RULE = Rule("non-finite-loss", _find, Needs.TRAINING, Confirmation.PROOF, explains_nan=True)
