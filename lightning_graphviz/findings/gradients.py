"""Gradients that arrive as zeros, or as NaN or infinity, and the op that made them so."""

import math
from collections.abc import Iterator
from enum import IntEnum

from .. import paths
from ..graph import Capture, Graph, numel
from ..ops import CAST, MATMULS, op_name
from ..text import listing
from .evidence import FEW_BATCHES, Evidence, Flow, Suspicion, suspect
from .unreached import container_of
from .wording import module_of, modules_of, op_text

_STEPS = frozenset({"Round", "Sign", "Sgn", "Floor", "Ceil", "Trunc"})
_CHOICES = frozenset({"Where", "Maximum", "Minimum", "Cat", "Stack"})
_LAYERS = MATMULS | {"Convolution", "BatchNorm", "LayerNorm"}


class _Death(IntEnum):
    """How lasting a zero is, least first."""

    WAITING = 0  # on another input that is zero but learning, as LoRA's B is
    DATA = 1  # in this batch
    DEAD_LAYER = 2
    ALWAYS = 3


def _received(graph: Graph, flow: Flow) -> list[list[float]]:
    """The gradient sizes that each node got from its consumers."""
    received: list[list[float]] = [[] for _ in graph.nodes]
    for index, node in enumerate(graph.nodes):
        for source, size in zip(node.inputs, [1.0] if node.kind == "output" else flow.get(index, ())):
            if source is not None and size is not None:
                received[source].append(size)
    return received


def _death(graph: Graph, index: int, sent: list[float | None]) -> _Death:
    node = graph.nodes[index]
    name = op_name(node.name)
    if name in _STEPS:
        return _Death.ALWAYS
    if name not in _CHOICES and any(size for source, size in zip(node.inputs, sent) if source is not None):
        return _Death.WAITING
    after_layer = any(s is not None and op_name(graph.nodes[s].name) in _LAYERS for s in node.inputs)
    wide = numel(node.shape) >= 16 and numel((node.shape or ())[1:]) > 1
    return _Death.DEAD_LAYER if name == "Relu" and after_layer and wide else _Death.DATA


def _killers(graph: Graph, flow: Flow) -> dict[int, tuple[_Death, int]]:
    """For each node that got only zeros, the op where they began. Of several, the least lasting."""
    received = _received(graph, flow)
    killers: dict[int, tuple[_Death, int]] = {}
    for index in sorted(flow, reverse=True):
        for source, size in zip(graph.nodes[index].inputs, flow[index]):
            if source is not None and size == 0 and not any(received[source]):
                killer = killers.get(index) or (_death(graph, index, flow[index]), index)
                killers[source] = min(killer, killers.get(source, killer))
    return killers


def zero_gradient(capture: Capture, evidence: Evidence) -> Iterator[Suspicion]:
    zeros = {p.name for p in capture.model.parameters if p.gradient == 0 and p.name not in evidence.nonzero}
    if not zeros or not evidence.visible or not evidence.whole:
        return
    blame: dict[str, tuple[_Death, str, int]] = {}
    for graph in capture.graphs:
        for index, (death, op) in _killers(graph, evidence.flows.get(graph.name, {})).items():
            if (node := graph.nodes[index]).kind == "parameter" and node.name in zeros:
                blame[node.name] = min((death, graph.name, op), blame.get(node.name, (death, graph.name, op)))
    groups: dict[tuple[_Death, str, str], list[str]] = {}
    for name, (death, graph_name, op) in blame.items():
        graph = capture.graph(graph_name)
        key = death, graph.nodes[op].name, paths.pattern(graph.call_of(graph.nodes[op]).path)
        groups.setdefault(key, []).append(name)
    for (death, _, _), names in groups.items():
        modules = modules_of(capture.model, names)
        places = tuple(sorted({blame[name][1:] for name in names}))
        ops = listing((op_text(capture.graph(name), op) for name, op in places), 3)
        chosen = death == _Death.DATA and all(container_of(capture, module) for module in modules)
        advice = {
            _Death.WAITING: "That is usual behind a weight that starts at zero, and ends when that weight has moved.",
            _Death.DATA: "Look for a factor or mask of zero, a clamp or a saturated activation.",
            _Death.DEAD_LAYER: "Every unit there is off: check the bias and the scale of its input, or use LeakyReLU.",
            _Death.ALWAYS: "That op is flat: use a straight-through estimator, x + (f(x) - x).detach().",
        }[death]
        message = f"{paths.summary(modules)} gets only zeros as its gradient, which dies at {ops}. {advice}"
        batches = {_Death.ALWAYS: 0, _Death.DEAD_LAYER: 1}.get(death, 3 if not chosen else FEW_BATCHES)
        yield suspect(
            "zero-gradient", modules, message, batches=batches, note=chosen or death == _Death.WAITING, places=places
        )


def _maker(graph: Graph, flow: Flow) -> int | None:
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


def non_finite(capture: Capture, evidence: Evidence) -> Iterator[Suspicion]:
    spoilt = [p.name for p in capture.model.parameters if p.gradient == "non-finite"]
    if not spoilt:
        return
    modules = modules_of(capture.model, spoilt)
    makers = ((graph, _maker(graph, evidence.flows.get(graph.name, {}))) for graph in capture.graphs)
    graph, op = next(((graph, op) for graph, op in makers if op is not None), (None, 0))
    message = f"The gradient of {paths.summary(modules)} has NaN or infinity"
    overflow = evidence.scaled
    if graph:
        node = graph.nodes[op]
        message += f", first made by {op_text(graph, op)}"
        modules = list(dict.fromkeys(module_of(graph, op) + modules))
        # A scale of 2**16 overflows half precision, not single. A cast or an opaque op may hold either.
        halves = ["float16" in graph.nodes[at].dtypes for at in (op, *node.inputs) if at is not None]
        overflow &= (
            any(halves) or not node.dtypes or op_name(node.name) == CAST or "Function" in node.name or bool(node.hides)
        )
    if overflow:
        message += ". That is usual in a gradient scaler's first steps, which it skips."
    else:
        message += ". Check the batch for NaN, and keep sqrt, log, pow, acos and divisions away from their poles."
    yield suspect("non-finite-gradient", modules, message, note=overflow, places=((graph.name, op),) if graph else ())
