"""Gradients that arrive as zeros, or as NaN or infinity, and the op that made them so."""

import math
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from ..values import paths
from ..values.base import numel
from ..values.graph import Capture, Graph
from ..values.ops import CAST, MATMULS, op_name
from ..values.text import listing
from .evidence import FEW_BATCHES, Evidence, Flow, Place, Suspicion, suspect
from .wording import Modules, module_of, op_text

_STEPS = frozenset({"Round", "Sign", "Sgn", "Floor", "Ceil", "Trunc"})
_CHOICES = frozenset({"Where", "Maximum", "Minimum", "Cat", "Stack"})
_LAYERS = MATMULS | {"Convolution", "BatchNorm", "LayerNorm"}


class _Persistence(IntEnum):
    """How lasting a zero is, least first."""

    WAITING = 0  # on another input that is zero but learning, as LoRA's B is
    DATA = 1  # in this batch
    DEAD_LAYER = 2
    ALWAYS = 3


_ADVICE = {
    _Persistence.WAITING: "That is usual behind a weight that starts at zero, and ends when that weight has moved.",
    _Persistence.DATA: "Look for a factor or mask of zero, a clamp or a saturated activation.",
    _Persistence.DEAD_LAYER: "Every unit there is off: check the bias and the scale of its input, or use LeakyReLU.",
    _Persistence.ALWAYS: "That op is flat: use a straight-through estimator, x + (f(x) - x).detach().",
}


class _Cause(NamedTuple):
    """The op at which a gradient became zero. The least lasting cause sorts first."""

    persistence: _Persistence
    place: Place


def _received(graph: Graph, flow: Flow) -> list[list[float]]:
    """The gradient sizes that each node got from its consumers."""
    received: list[list[float]] = [[] for _ in graph.nodes]
    for index, node in enumerate(graph.nodes):
        for source, size in zip(node.inputs, [1.0] if node.kind == "output" else flow.get(index, ())):
            if source is not None and size is not None:
                received[source].append(size)
    return received


def _persistence(graph: Graph, index: int, sent: list[float | None]) -> _Persistence:
    node = graph.nodes[index]
    name = op_name(node.name)
    if name in _STEPS:
        return _Persistence.ALWAYS
    if name not in _CHOICES and any(size for source, size in zip(node.inputs, sent) if source is not None):
        return _Persistence.WAITING
    after_layer = any(s is not None and op_name(graph.nodes[s].name) in _LAYERS for s in node.inputs)
    wide = numel(node.shape) >= 16 and numel((node.shape or ())[1:]) > 1
    return _Persistence.DEAD_LAYER if name == "Relu" and after_layer and wide else _Persistence.DATA


def _causes(graph: Graph, flow: Flow) -> dict[int, _Cause]:
    """For each node that got only zeros, the op where they began. Of several, the least lasting."""
    only_zeros = [not any(sizes) for sizes in _received(graph, flow)]
    causes: dict[int, _Cause] = {}
    for index in sorted(flow, reverse=True):
        edges = zip(graph.nodes[index].inputs, flow[index])
        if sources := [source for source, size in edges if source is not None and size == 0 and only_zeros[source]]:
            cause = causes.get(index) or _Cause(_persistence(graph, index, flow[index]), Place(graph.name, index))
            for source in sources:
                causes[source] = min(cause, causes.get(source, cause))
    return causes


def _causes_by_parameter(capture: Capture, evidence: Evidence, names: set[str]) -> dict[str, _Cause]:
    causes: dict[str, _Cause] = {}
    for graph in capture.graphs:
        for index, cause in _causes(graph, evidence.flows.get(graph.name, {})).items():
            if (node := graph.nodes[index]).kind == "parameter" and node.name in names:
                causes[node.name] = min(cause, causes.get(node.name, cause))
    return causes


def _zero_suspicion(causes: dict[str, _Cause], graphs: dict[str, Graph], modules: Modules) -> Suspicion:
    """For parameters whose gradients die in the same way."""
    subjects = modules.holding(causes)
    persistence = min(causes.values()).persistence
    places = sorted({cause.place for cause in causes.values()})
    ops = listing((op_text(graphs[place.graph], place.node) for place in places), 3)
    message = f"{paths.summary(subjects)} gets only zeros as its gradient, which dies at {ops}. {_ADVICE[persistence]}"
    routed = persistence == _Persistence.DATA and all(map(modules.container_of, subjects))
    batches = {_Persistence.ALWAYS: 0, _Persistence.DEAD_LAYER: 1}.get(persistence, FEW_BATCHES if routed else 3)
    note = routed or persistence == _Persistence.WAITING
    return suspect("zero-gradient", subjects, message, batches=batches, note=note, places=places)


def zero_gradient(capture: Capture, evidence: Evidence) -> Iterator[Suspicion]:
    zeros = {p.name for p in capture.model.parameters if p.gradient == 0 and p.name not in evidence.nonzero}
    if not zeros or not evidence.visible or not evidence.whole:
        return
    graphs = {graph.name: graph for graph in capture.graphs}
    groups: dict[tuple[_Persistence, str, str], dict[str, _Cause]] = {}
    for name, cause in _causes_by_parameter(capture, evidence, zeros).items():
        graph = graphs[cause.place.graph]
        op = graph.nodes[cause.place.node]
        groups.setdefault((cause.persistence, op.name, paths.pattern(graph.call_of(op).path)), {})[name] = cause
    modules = Modules(capture.model)
    for causes in groups.values():
        yield _zero_suspicion(causes, graphs, modules)


def _first_non_finite(graph: Graph, flow: Flow) -> int | None:
    """The first op of the backward pass to turn finite into non-finite, on a path to a spoilt leaf."""
    received = _received(graph, flow)
    spoils: set[int] = set()
    maker = None
    for index, node in enumerate(graph.nodes):
        clean = all(map(math.isfinite, received[index]))
        if node.kind == "parameter" and not clean:
            spoils.add(index)
        elif any(s in spoils and not math.isfinite(size or 0) for s, size in zip(node.inputs, flow.get(index, ()))):
            spoils.add(index)
            maker = index if clean else maker
    return maker


def _may_be_half(graph: Graph, op: int) -> bool:
    """A scale of 2**16 overflows half precision, not single. A cast or an opaque op may hold either."""
    node = graph.nodes[op]
    if any("float16" in graph.nodes[at].dtypes for at in (op, *node.inputs) if at is not None):
        return True
    return not node.dtypes or op_name(node.name) == CAST or "Function" in node.name or bool(node.hides)


def non_finite(capture: Capture, evidence: Evidence) -> Iterator[Suspicion]:
    spoilt = [p.name for p in capture.model.parameters if p.gradient == "non-finite"]
    if not spoilt:
        return
    modules = Modules(capture.model).holding(spoilt)
    makers = ((graph, _first_non_finite(graph, evidence.flows.get(graph.name, {}))) for graph in capture.graphs)
    graph, op = next(((graph, op) for graph, op in makers if op is not None), (None, 0))
    message = f"The gradient of {paths.summary(modules)} has NaN or infinity"
    overflow = evidence.scaled
    if graph:
        message += f", first made by {op_text(graph, op)}"
        modules = list(dict.fromkeys(module_of(graph, op) + modules))
        overflow &= _may_be_half(graph, op)
    if overflow:
        message += ". That is usual in a gradient scaler's first steps, which it skips."
    else:
        message += ". Check the batch for NaN, and keep sqrt, log, pow, acos and divisions away from their poles."
    places = [Place(graph.name, op)] if graph else []
    yield suspect("non-finite-gradient", modules, message, note=overflow, places=places)
