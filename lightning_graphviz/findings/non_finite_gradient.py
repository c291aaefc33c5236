"""`non-finite-gradient`: a gradient has NaN or infinity, and the op that made it."""

import math
from collections.abc import Iterator

from ..values import paths
from ..values.graph import Capture, Graph
from ..values.measurements import Observed
from ..values.opaque import opaque
from ..values.ops import CAST, op_name
from .flow import Flow, flow_of, received
from .rule import Confirmation, Needs, Rule, Spot, Suspicion
from .wording import Modules, module_of, op_text


def _first_non_finite(graph: Graph, flow: Flow) -> int | None:
    """The first op of the backward pass to turn finite into non-finite, on a path to a spoilt leaf."""
    arrived = received(graph, flow)
    spoils: set[int] = set()
    maker = None
    for index, node in enumerate(graph.nodes):
        clean = all(map(math.isfinite, arrived[index]))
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
    return not node.dtypes or op_name(node.name) == CAST or opaque(node) is not None


def _find(capture: Capture, observed: Observed) -> Iterator[Suspicion]:
    spoilt = [p.name for p in capture.model.parameters if p.gradient == "non-finite"]
    if not spoilt:
        return
    modules = Modules(capture.model).holding(spoilt)
    makers = ((graph, _first_non_finite(graph, flow_of(graph))) for graph in capture.graphs)
    graph, op = next(((graph, op) for graph, op in makers if op is not None), (None, 0))
    message = f"The gradient of {paths.summary(modules)} has NaN or infinity"
    overflow = observed.scaled
    if graph:
        message += f", first made by {op_text(graph, op)}"
        modules = list(dict.fromkeys(module_of(graph, op) + modules))
        overflow &= _may_be_half(graph, op)
    if overflow:
        message += ". That is usual in a gradient scaler's first steps, which it skips."
    else:
        message += ". Check the batch for NaN, and keep sqrt, log, pow, acos and divisions away from their poles."
    spots = [Spot(graph.name, op)] if graph else []
    yield Suspicion(modules, message, spots, note=overflow)


RULE = Rule("non-finite-gradient", _find, Needs.TRAINING, Confirmation.PROOF)
