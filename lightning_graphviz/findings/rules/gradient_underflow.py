"""`gradient-underflow`: a gradient is too small for float16, and there is no scaler."""

from collections.abc import Iterator

from ...values import paths
from ...values.base import numel
from ...values.graph import Parameter, has_nan
from ...values.measurements import SMALLEST_HALF
from ...values.nodes import Node
from ...values.ops import CAST, MATMULS, op_name
from ...values.text import listing
from ..axes import inputs_of
from ..case import Case
from ..lookup import Loss, Op
from ..rule import Rule, Suspicion

# Ops that mask nothing, so a gradient that is too small for float16 explains their zeros.
_UNMASKED = MATMULS | {CAST, "Add", "Sub", "Rsub", "Mean", "Convolution", "MseLoss", "SmoothL1Loss", "HuberLoss"}


def _gain(node: Node) -> float:
    """About how much an op multiplies a gradient by; 0 if it may be a mask."""
    name, constant = op_name(node.name), abs(node.constant) if isinstance(node.constant, float) else 0.0
    if name == "Mul":
        return constant
    if name == "Div" and constant and node.inputs[0] is not None:
        return 1 / constant
    return float(name in _UNMASKED)


def _lost_inputs(op: Op, sent: list[float | None]) -> list[int]:
    """The positions of the inputs that got zeros, from a gradient that was not zero but too small."""
    graph, due = op.loss.graph, sum(op.loss.received[op.at]) * _gain(op.node)
    if not due or (op.name in MATMULS | {"Convolution"} and any(sent)):
        return []  # a layer's zero to one side comes from the values of the other
    underflowed = {argument for argument, *_, shape in inputs_of(graph, op.at) if due < numel(shape) * SMALLEST_HALF}
    return [at for at in graph.half_inputs(op.at) if sent[at : at + 1] == [0] and at in underflowed]


def _origins(loss: Loss) -> dict[int, int]:
    """For each node that got most of its gradient through an underflow, the op at which that began."""
    edges = set(loss.measured.faint_edges)
    for at, sent in loss.flow.items():
        if 0 in sent:
            edges.update((at, position) for position in _lost_inputs(loss.op(at), sent))
    if not edges:
        return {}
    origins: dict[int, int] = {}
    excess = [0.0] * len(loss.nodes)  # for each node: the sound gradient that it got, less the underflowed
    for at, sent in reversed(loss.flow.items()):
        inherited = origins.get(at) if excess[at] <= 0 else None
        for position, (source, size) in enumerate(zip(loss.nodes[at].inputs, sent)):
            if source is None or size is None:
                continue
            if inherited is None and (at, position) not in edges:
                excess[source] += size
            else:
                excess[source] -= size
                origins.setdefault(source, at if inherited is None else inherited)
    return {at: origin for at, origin in origins.items() if excess[at] <= 0}


def underflows(case: Case) -> dict[str, Op]:
    """By parameter, the op at which its gradient underflowed. Under a scaler nothing is said."""
    if case.observed.loop.scale is not None or case.observed.loop.hidden:
        return {}
    found: dict[str, Op] = {}
    sound: set[str] = set()  # in some loss
    for loss in case.losses:
        leaves = ((loss.nodes[at], origin) for at, origin in _origins(loss).items())
        spoilt = {leaf.name: loss.op(origin) for leaf, origin in leaves if leaf.kind == "parameter"}
        sound.update(one.parameter for one in loss.measured.gradients if one.norm and one.parameter not in spoilt)
        found |= spoilt
    return {name: op for name, op in found.items() if name not in sound}


def _may_be_noise(op: Op, parameters: list[Parameter]) -> bool:
    """The true gradient of a bias before a batch norm, or of attention's keys, is zero: it gets only rounding noise."""
    return "float16" in op.node.dtypes and all(len(parameter.shape or ()) < 2 for parameter in parameters)


def _find(case: Case) -> Iterator[Suspicion]:
    origins = underflows(case)
    if not origins or case.observed.trouble.after_nan or has_nan(case.capture.graphs, scaled=False):
        return
    behind: dict[Op, list[Parameter]] = {}
    for parameter in case.model.parameters:
        if parameter.trainable and parameter.name in origins:
            behind.setdefault(origins[parameter.name], []).append(parameter)
    ops = sorted(op for op in behind if not _may_be_noise(op, behind[op]))
    parameters = [parameter for op in ops for parameter in behind[op]]
    if subjects := case.holding(parameter.name for parameter in parameters):
        places = listing((str(op._replace(name="a cast") if op.name == CAST else op) for op in ops), 3)
        part = "much" if any(parameter.gradient for parameter in parameters) else "all"
        message = (
            f"{paths.summary(subjects)} loses {part} of its gradient at {places}: the values are too small for "
            "float16, which rounds them to multiples of 6e-8, and there is no gradient scaler. Scale the loss with a "
            "GradScaler (in Lightning, precision='16-mixed'), or use bfloat16 or float32 there."
        )
        yield Suspicion(subjects, message, ops)


RULE = Rule("gradient-underflow", _find)
