"""Finds the parameters whose gradient has mostly come through an underflow in float16."""

from ..values.base import numel
from ..values.graph import Capture, Graph
from ..values.measurements import SMALLEST_HALF, Observed
from ..values.nodes import Node
from ..values.ops import CAST, MATMULS, op_name
from .axes import inputs_of
from .flow import Flow, flow_of, received
from .rule import Spot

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
    if observed.scale is not None or observed.hidden:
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
