"""`zero-gradient`: a gradient arrives as zeros, and the op that made it so."""

from collections import Counter
from collections.abc import Iterator
from enum import Enum, IntEnum
from typing import NamedTuple

from ...values import paths
from ...values.base import numel
from ...values.graph import Capture, Graph, has_nan
from ...values.measurements import Observed
from ...values.nodes import Node
from ...values.ops import CLASS_LOSSES, LAYOUT, MATMULS, op_name
from ...values.text import listing
from ..lookup import Flow, Lookback, flow_of, name_at, received
from ..rule import Confirmation, Needs, Rule, Spot, Suspicion
from ..wording import Modules, op_text, silent_since
from .gradient_underflow import underflows


class ZeroReason(Enum):
    """The value is the advice."""

    ZERO_WEIGHT = (
        "The weight that multiplies it there is all zeros. That is usual at the start, and ends as that moves."
    )
    ZERO_ACTIVATION = "What multiplies it there is computed by the model, and is all zeros in this batch."
    ZERO_INPUT = (
        "The input that it multiplies is all zeros in this batch. If that is always so, it never learns: look for an "
        "initial state that is never updated, or for a feature or an entry of the batch that is empty."
    )
    ONE_CLASS = (
        "That softmax is over an axis of size 1, so its result is constant. Check its dim, or give one logit a sigmoid."
    )
    ONE_FEATURE = "That layer norm is over one feature, so its result is its bias. Remove it."


def _is_over_one(softmax: Node) -> bool:
    dim, shape = dict(softmax.attrs).get("dim"), softmax.shape or ()
    return isinstance(dim, int) and -len(shape) <= dim < len(shape) and shape[dim] == 1


class ZeroReasons:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        zeros = graph.measured.zero_operands if graph.measured else ()
        counts = Counter(op for op, _ in zeros)
        self._zero_sides = {op: side for op, side in zeros if counts[op] == 1}  # of two, neither is the cause
        self._sources = Lookback(graph, LAYOUT | {"Tanh"})  # these give zeros only for zeros

    def of(self, op: int) -> ZeroReason | None:
        node = self._graph.nodes[op]
        name = name_at(self._graph, op)
        if name in ("Softmax", "LogSoftmax") and _is_over_one(node):
            return ZeroReason.ONE_CLASS
        if name == "LayerNorm" and dict(node.attrs).get("normalized_shape") == (1,):
            return ZeroReason.ONE_FEATURE
        side = self._zero_sides.get(op)
        if side is None or side >= len(node.inputs):
            return None
        source = self._sources.of(node.inputs[side])
        if source is None or self._graph.nodes[source].kind == "leaf":
            return None if name == "Mul" else ZeroReason.ZERO_INPUT  # a product's may as well be a mask
        return ZeroReason.ZERO_WEIGHT if self._graph.nodes[source].kind == "parameter" else ZeroReason.ZERO_ACTIVATION


_FLAT = frozenset({"Round", "Sign", "Sgn", "Floor", "Ceil", "Trunc"})
_CHOICES = frozenset({"Where", "Maximum", "Minimum", "Cat", "Stack"})
_SUMMING = LAYOUT | CLASS_LOSSES | {"Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Sum", "Mean", "Stack", "Cat"}
_LAYERS = MATMULS | {"Convolution", "BatchNorm", "LayerNorm"}


class _Persistence(IntEnum):
    """How lasting a zero is, least first."""

    SCHEDULED = -1  # by a weight of zero on a term of the loss
    WAITING = 0  # at an op that passes a gradient to another input, as to LoRA's B
    DATA = 1  # in this batch
    DEAD_LAYER = 2
    ALWAYS = 3


_ADVICE = {
    _Persistence.SCHEDULED: "Its term of the loss has a weight of zero, as in a warm-up.",
    _Persistence.WAITING: "Other inputs of that op do get one. Look for a weight or an input of it that is all zeros.",
    _Persistence.DATA: "Look for a factor or mask of zero, a clamp or a saturated activation.",
    _Persistence.DEAD_LAYER: "Every unit there is off: check the bias and the scale of its input, or use LeakyReLU.",
    _Persistence.ALWAYS: "That op is flat: use a straight-through estimator, x + (f(x) - x).detach().",
}


_CONFIRMATIONS = {_Persistence.ALWAYS: Confirmation.PROOF, _Persistence.DEAD_LAYER: Confirmation.NO_DISPROOF}
_WIDE = 16  # a ReLU with this many values is not all off by chance


class _ZeroCause(NamedTuple):
    """The op at which a gradient became zero. The least lasting cause sorts first."""

    persistence: _Persistence
    spot: Spot


def _reach_loss_by_sums(graph: Graph) -> set[int]:
    """The nodes from which only sums, means and products lead on to the loss."""
    nodes = graph.nodes
    summed = {source for source in nodes[-1].inputs if source is not None}
    for index in reversed(range(len(nodes))):
        if index in summed and op_name(nodes[index].name) in _SUMMING:
            summed.update(source for source in nodes[index].inputs if source is not None)
    return summed


def _weights_of_terms(graph: Graph) -> set[int]:
    """Among those, the ones that take one number without a gradient."""
    zeros = set(graph.measured.zero_factors if graph.measured else ())
    return {
        i
        for i in _reach_loss_by_sums(graph)
        if i in zeros or (graph.nodes[i].shape == () and None in graph.nodes[i].inputs)
    }


def _persistence(graph: Graph, index: int, sent: list[float | None], weights_of_terms: set[int]) -> _Persistence:
    node = graph.nodes[index]
    name = op_name(node.name)
    if name in _FLAT:
        return _Persistence.ALWAYS
    if name == "Mul" and index in weights_of_terms:
        return _Persistence.SCHEDULED
    if name not in _CHOICES and any(size for source, size in zip(node.inputs, sent) if source is not None):
        return _Persistence.WAITING
    after_layer = any(s is not None and op_name(graph.nodes[s].name) in _LAYERS for s in node.inputs)
    wide = numel(node.shape) >= _WIDE and numel((node.shape or ())[1:]) > 1
    return _Persistence.DEAD_LAYER if name == "Relu" and after_layer and wide else _Persistence.DATA


def _causes(graph: Graph, flow: Flow) -> dict[int, _ZeroCause]:
    """For each node that got only zeros, the op where they began. Of several, the least lasting."""
    only_zeros = [not any(sizes) for sizes in received(graph, flow)]
    weights = _weights_of_terms(graph)
    causes: dict[int, _ZeroCause] = {}
    for index in sorted(flow, reverse=True):
        edges = zip(graph.nodes[index].inputs, flow[index])
        if sources := [source for source, size in edges if source is not None and size == 0 and only_zeros[source]]:
            cause = causes.get(index) or _ZeroCause(
                _persistence(graph, index, flow[index], weights), Spot(graph.name, index)
            )
            for source in sources:
                causes[source] = min(cause, causes.get(source, cause))
    return causes


def _causes_by_parameter(capture: Capture, names: set[str]) -> dict[str, _ZeroCause]:
    causes: dict[str, _ZeroCause] = {}
    for graph in capture.graphs:
        for index, cause in _causes(graph, flow_of(graph)).items():
            if (node := graph.nodes[index]).kind == "parameter" and node.name in names:
                causes[node.name] = min(cause, causes.get(node.name, cause))
    return causes


def _zero_suspicion(
    causes: dict[str, _ZeroCause],
    reason: ZeroReason | None,
    graphs: dict[str, Graph],
    modules: Modules,
    observed: Observed,
) -> Suspicion:
    """For parameters whose gradients die in the same way."""
    subjects = modules.holding(causes)
    persistence = min(causes.values()).persistence
    spots = sorted({cause.spot for cause in causes.values()})
    ops = listing((op_text(graphs[spot.graph], spot.node) for spot in spots), 3)
    since = silent_since(subjects, observed)
    when = "" if since is None else f" from step {since} on"
    advice = reason.value if reason and persistence != _Persistence.SCHEDULED else _ADVICE[persistence]
    message = f"{paths.summary(subjects)} gets only zeros as its gradient{when}, which dies at {ops}. {advice}"
    routed = persistence == _Persistence.DATA and all(map(modules.container_of, subjects))
    # A hinge or a cross-entropy that has come to rest, after it had trained, has done its work.
    is_solved = since is not None and all(spot.node in _reach_loss_by_sums(graphs[spot.graph]) for spot in spots[:1])
    is_note = routed or is_solved or persistence <= _Persistence.WAITING
    return Suspicion(subjects, message, spots, is_note, _CONFIRMATIONS.get(persistence), since)


def _find(capture: Capture, observed: Observed) -> Iterator[Suspicion]:
    zeros = {p.name for p in capture.model.parameters if p.gradient == 0}.intersection(observed.parameters.only_zeros)
    trouble = observed.trouble
    is_symptom = trouble.after_nan or trouble.after_spike or has_nan(capture.graphs, scaled=False)
    if not zeros or trouble.cut_short or is_symptom:
        return
    zeros.difference_update(underflows(capture, observed))
    graphs = {graph.name: graph for graph in capture.graphs}
    reasons = {graph.name: ZeroReasons(graph) for graph in capture.graphs}
    groups: dict[tuple[ZeroReason | None, _Persistence, str, str], dict[str, _ZeroCause]] = {}
    for name, cause in _causes_by_parameter(capture, zeros).items():
        graph = graphs[cause.spot.graph]
        op = graph.nodes[cause.spot.node]
        reason = reasons[graph.name].of(cause.spot.node)
        groups.setdefault((reason, cause.persistence, op.name, paths.pattern(graph.call_of(op).path)), {})[name] = cause
    modules = Modules(capture.model)
    for (reason, *_), causes in groups.items():
        yield _zero_suspicion(causes, reason, graphs, modules, observed)


RULE = Rule("zero-gradient", _find, Needs.TRAINING, Confirmation.THREE_BATCHES)
