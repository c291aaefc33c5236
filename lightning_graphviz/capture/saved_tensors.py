"""Looks at what the graph has saved, for a loss's NaN and for zeros. No hook runs, and none of the user's code."""

import math
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from ..values.base import as_size
from ..values.graph import Graph
from ..values.measurements import BadLoss
from ..values.nodes import Node
from ..values.ops import CLASS_LOSSES, LAYOUT, MEAN_REDUCTION, op_name
from . import private
from .containers import batch_entries
from .interruptions import let_through
from .inventory import Inventory
from .norms import local_values, norm_of, read_all
from .private import GradFn

_RESULTS = frozenset({"result", "result0", "output"})
# Masks hold minus infinity on purpose, and the rest are an op's own by-products.
_NO_DATA = frozenset(
    {"attn_mask", "attn_bias", "logsumexp", "log_sumexp", "total_weight", "result1", "result2", "result3"}
)

# Ops that save their input and not their result, which is then worked out again.
_WORKED_OUT = "Log Log2 Log10 Log1P Logit Acos Asin Acosh Atanh Cosh Sinh Erfinv Lgamma Digamma"
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {name: getattr(torch, name.lower()) for name in _WORKED_OUT.split()}


def _peak(tensor: Tensor) -> Tensor | None:
    return norm_of(tensor, math.inf) if tensor.is_floating_point() or tensor.is_complex() else None


def _peak_unless_masked(tensor: Tensor) -> Tensor | None:
    """None if all that is wrong with it is minus infinity, which masks and log-probabilities hold on purpose."""
    if is_finite(tensor) or tensor.is_complex():
        return _peak(tensor)
    values = local_values(tensor)
    return _peak(tensor) if (values.isnan() | values.isposinf()).any() else None


def peak_of(tensor: Tensor) -> float:
    """Zero where that can't be told."""
    return read_all([_peak(tensor)])[0] or 0.0


def is_finite(tensor: Tensor) -> bool:
    return math.isfinite(peak_of(tensor))


def _is_spoilt(tensor: Tensor) -> bool:
    return not private.is_freed(tensor) and not is_finite(tensor) and _peak_unless_masked(tensor) is not None


def _worked_out(fn: GradFn, saved: Mapping[str, Tensor]) -> Tensor | None:
    """The result of an op that does not save it, where that is cheap."""
    name, value = op_name(type(fn).__name__), saved.get("self")
    if value is None:
        return None
    if name == "Pow" and (exponent := private.plain_exponent(fn)) is not None:
        return value.detach() ** exponent
    if name == "Div" and "other" in saved:
        return value.detach() / saved["other"].detach()
    return _FUNCTIONS[name](value.detach()) if name in _FUNCTIONS else None


def _met_pole(name: str, saved: Mapping[str, Tensor], result: Tensor | None) -> bool | None:
    """Did the op itself turn a finite number into another kind? None where its saved tensors do not tell."""
    if result is not None and "self" in saved and (name in _FUNCTIONS or name in ("Pow", "Div")):
        finite_inputs = saved["self"].isfinite() & saved.get("other", saved.get("exponent", saved["self"])).isfinite()
        return bool((finite_inputs & ~result.isfinite()).any())
    if name == "Div" and "other" in saved:
        return bool((saved["other"] == 0).any())
    if result is None:
        return None
    if name in ("Exp", "Exp2", "Expm1", "Reciprocal"):
        return bool(result.isinf().any())
    return False if is_finite(result) else None


def _result_of(fn: GradFn, saved: Mapping[str, Tensor]) -> Tensor | None:
    result = next((saved[name] for name in _RESULTS if name in saved), None)
    return _worked_out(fn, saved) if result is None else result


def _is_zero_times_masked(product: GradFn, saved: Mapping[str, Tensor]) -> bool:
    """A product saves a side only for the other's gradient. One that it lacks, its maker may have saved."""
    sides = []
    for name, (maker, _) in zip(("self", "other"), product.next_functions):
        side = saved.get(name)
        if side is None and maker is not None:
            side = _result_of(maker, private.saved_tensors(maker))
        if side is not None:
            sides.append(side.detach())
    if len(sides) < 2:
        return False
    left, right = sides
    return bool(((left == 0) & right.isneginf() | (right == 0) & left.isneginf()).any())


class _Survey:
    def __init__(self, ops: Mapping[int, GradFn], parameters: set[int]) -> None:
        self._index_of = {fn: index for index, fn in ops.items()}
        self._parameters = parameters
        self.peaks: dict[int, list[Tensor | None]] = {}
        self.data_peaks: dict[int, list[Tensor | None]] = {}
        self.met_pole: dict[int, bool] = {}

    def look_at(self, index: int, fn: GradFn, node: Node) -> None:
        saved = private.saved_tensors(fn)
        is_custom = private.is_custom(fn)  # its saved tensors have no names
        for name, tensor in saved.items():
            if tensor.grad_fn is not None and tensor.grad_fn in self._index_of:
                self.peaks.setdefault(self._index_of[tensor.grad_fn], []).append(_peak_unless_masked(tensor))
            elif not (is_custom or name in _RESULTS or name in _NO_DATA or id(tensor) in self._parameters):
                self.data_peaks.setdefault(index, []).append(_peak(tensor))
        result = _result_of(fn, saved)
        if result is not None:
            self.peaks.setdefault(index, []).append(_peak_unless_masked(result))
        if op_name(node.name) in CLASS_LOSSES and "total_weight" in saved:
            self._look_at_class_loss(index, node, saved)
        elif op_name(node.name) == "Mul" and not is_custom and _is_zero_times_masked(fn, saved):
            self.met_pole[index] = True
        elif not is_custom and (met := _met_pole(op_name(node.name), saved, result)) is not None:
            self.met_pole[index] = met

    def _look_at_class_loss(self, index: int, node: Node, saved: Mapping[str, Tensor]) -> None:
        """Its mean divides by the weight of the targets that count. It met its pole if all are ignored."""
        if MEAN_REDUCTION not in node.attrs or saved["total_weight"] != 0:
            self.met_pole[index] = False
            return
        self.peaks.setdefault(index, []).append(torch.tensor(math.nan))
        ignored = dict(node.attrs).get("ignore_index")
        if "target" in saved and isinstance(ignored, int) and (saved["target"] == ignored).all():
            self.met_pole[index] = True


def _largest(peaks: Mapping[int, list[Tensor | None]]) -> dict[int, float]:
    """NaN counts as the largest."""
    numbers = iter(read_all([peak for group in peaks.values() for peak in group]))
    groups = {index: [number for _ in group if (number := next(numbers)) is not None] for index, group in peaks.items()}
    return {index: max(n if math.isfinite(n) else math.inf for n in group) for index, group in groups.items() if group}


def survey_bad_loss(
    graph: Graph, ops: Mapping[int, GradFn], leaves: Mapping[int, Tensor], inventory: Inventory, batch: object
) -> BadLoss:
    survey = _Survey(ops, set(inventory.parameters))
    for index, fn in ops.items():
        try:
            survey.look_at(index, fn, graph.nodes[index])
        except RuntimeError as error:  # a layout or dtype that has no such kernel; the op then stays unknown
            let_through(error)
            continue
    peaks = _largest(survey.peaks | {index: [_peak_unless_masked(leaf)] for index, leaf in leaves.items()})
    data = _largest(survey.data_peaks)
    return BadLoss(
        weights=tuple(name for name, parameter in inventory.named().items() if _is_spoilt(parameter)),
        batch=tuple(name for name, tensor in batch_entries(batch) if not is_finite(tensor)),
        peaks=tuple(as_size(float(f"{peaks[i]:.4g}")) if i in peaks else None for i in range(len(graph.nodes))),
        makers=tuple(index for index, met in survey.met_pole.items() if met),
        ruled_out=tuple(index for index, met in survey.met_pole.items() if not met),
        bad_data=tuple(index for index, peak in data.items() if not math.isfinite(peak)),
    )


# For each product, the position of each input that it saves.
_POSITIONS = {
    "Mul": {"self": 0, "other": 1},
    "Mm": {"self": 0, "mat2": 1},
    "Bmm": {"self": 0, "mat2": 1},
    "Addmm": {"mat1": 1, "mat2": 2},
    "Convolution": {"input": 0, "weight": 1},
}


def _products(graph: Graph) -> Iterator[tuple[int, Node]]:
    """Those that take a parameter, and gates. The rest, such as attention's, are large and hardly ever zero."""
    weights: set[int | None] = set()
    for index, node in enumerate(graph.nodes):
        name, takes_weight = op_name(node.name), not weights.isdisjoint(node.inputs)
        if node.kind == "parameter" or (name in LAYOUT and takes_weight):
            weights.add(index)
        elif name in _POSITIONS and (takes_weight or (name == "Mul" and None not in node.inputs)):
            yield index, node


def _readable(fn: GradFn) -> dict[str, Tensor]:
    """Not what a hook packed."""
    saved = {} if private.is_custom(fn) else private.saved_tensors(fn)
    if not saved or not private.saves_without_hooks(fn):
        return {}
    return {name: tensor for name, tensor in saved.items() if tensor.numel()}


def zero_operands(graph: Graph, ops: Mapping[int, GradFn]) -> tuple[tuple[int, int], ...]:
    """Pairs of an op and the position of its input. Call it before the pass, which frees saved tensors."""
    norms: dict[tuple[int, int], Tensor | None] = {}
    for index, node in _products(graph):
        positions = _POSITIONS[op_name(node.name)]
        for name, tensor in _readable(ops[index]).items() if index in ops else ():
            if name in positions:
                norms[index, positions[name]] = norm_of(tensor, 1)
    return tuple(operand for operand, norm in zip(norms, read_all(list(norms.values()))) if norm == 0)
