"""`gradient-underflow`: a gradient is too small for float16, and there is no scaler."""

from collections.abc import Iterator

from ...values import paths
from ...values.base import numel
from ...values.graph import Capture, Graph, Parameter, has_nan
from ...values.measurements import SMALLEST_HALF, Observed
from ...values.nodes import Node
from ...values.ops import CAST, MATMULS, op_name
from ...values.text import listing
from ..axes import inputs_of
from ..lookup import Flow, flow_of, name_at, received
from ..rule import Confirmation, Needs, Rule, Spot, Suspicion
from ..wording import Modules, op_text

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


def _lost_inputs(graph: Graph, index: int, sent: list[float | None], arrived: float) -> list[int]:
    """The positions of the inputs that got zeros, from a gradient that was not zero but too small."""
    node = graph.nodes[index]
    if not (due := arrived * _gain(node)) or (op_name(node.name) in MATMULS | {"Convolution"} and any(sent)):
        return []  # a layer's zero to one side comes from the values of the other
    sizes = {argument: numel(shape) for argument, _, _, shape in inputs_of(graph, index)}
    return [
        at for at in graph.half_inputs(index) if sent[at : at + 1] == [0] and due < sizes.get(at, 0) * SMALLEST_HALF
    ]


def _underflowing_edges(graph: Graph, flow: Flow) -> set[tuple[int, int]]:
    edges = set(graph.measured.faint_edges if graph.measured else ())
    arrived = received(graph, flow)
    for index, sent in flow.items():
        if 0 in sent:
            edges.update((index, at) for at in _lost_inputs(graph, index, sent, sum(arrived[index])))
    return edges


def _origins(graph: Graph) -> dict[int, int]:
    """For each node that got most of its gradient through an underflow, the op at which that began."""
    flow = flow_of(graph)
    edges = _underflowing_edges(graph, flow)
    if not edges:
        return {}
    origins: dict[int, int] = {}
    excess = [0.0] * len(graph.nodes)  # for each node: the sound gradient that it got, less the underflowed
    for index in sorted(flow, reverse=True):
        inherited = origins.get(index) if excess[index] <= 0 else None
        for position, (source, size) in enumerate(zip(graph.nodes[index].inputs, flow[index])):
            if source is None or size is None:
                continue
            if inherited is None and (index, position) not in edges:
                excess[source] += size
            else:
                excess[source] -= size
                origins.setdefault(source, index if inherited is None else inherited)
    return {index: origin for index, origin in origins.items() if excess[index] <= 0}


def underflows(capture: Capture, observed: Observed) -> dict[str, Spot]:
    """By parameter, the op at which its gradient underflowed. Under a scaler nothing is said."""
    if observed.loop.scale is not None or observed.loop.hidden:
        return {}
    found: dict[str, Spot] = {}
    sound: set[str] = set()  # in some loss
    for graph in capture.graphs:
        leaves = ((graph.nodes[index], origin) for index, origin in _origins(graph).items())
        spoilt = {leaf.name: Spot(graph.name, origin) for leaf, origin in leaves if leaf.kind == "parameter"}
        gradients = graph.measured.gradients if graph.measured else ()
        sound.update(one.parameter for one in gradients if one.norm and one.parameter not in spoilt)
        found |= spoilt
    return {name: spot for name, spot in found.items() if name not in sound}


_ADVICE = "Scale the loss with a GradScaler (in Lightning, precision='16-mixed'), or use bfloat16 or float32 there."


def _may_be_noise(graph: Graph, op: int, parameters: list[Parameter]) -> bool:
    """The true gradient of a bias before a batch norm, or of attention's keys, is zero: it gets only rounding noise."""
    return "float16" in graph.nodes[op].dtypes and all(len(parameter.shape or ()) < 2 for parameter in parameters)


def _place(graph: Graph, op: int) -> str:
    return op_text(graph, op).replace(CAST, "a cast", 1) if name_at(graph, op) == CAST else op_text(graph, op)


def _find(capture: Capture, observed: Observed) -> Iterator[Suspicion]:
    origins = underflows(capture, observed)
    if not origins or observed.trouble.after_nan or has_nan(capture.graphs, scaled=False):
        return
    graphs = {graph.name: graph for graph in capture.graphs}
    behind: dict[Spot, list[Parameter]] = {}
    for parameter in capture.model.parameters:
        if parameter.trainable and parameter.name in origins:
            behind.setdefault(origins[parameter.name], []).append(parameter)
    spots = sorted(spot for spot in behind if not _may_be_noise(graphs[spot.graph], spot.node, behind[spot]))
    parameters = [parameter for spot in spots for parameter in behind[spot]]
    if subjects := Modules(capture.model).holding(parameter.name for parameter in parameters):
        places = listing((_place(graphs[spot.graph], spot.node) for spot in spots), 3)
        loss = "much" if any(parameter.gradient for parameter in parameters) else "all"
        message = (
            f"{paths.summary(subjects)} loses {loss} of its gradient at {places}: the values are too small for "
            f"float16, which rounds them to multiples of 6e-8, and there is no gradient scaler. {_ADVICE}"
        )
        yield Suspicion(subjects, message, spots)


RULE = Rule("gradient-underflow", _find, Needs.TRAINING, Confirmation.PROOF)
