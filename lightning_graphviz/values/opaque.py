"""Code that autograd can't see into: it shows one op where many ran."""

from collections.abc import Iterator
from enum import Enum

from .graph import Graph
from .nodes import Node
from .ops import op_name

_COMPILED_LIMIT = (
    "torch.compile hides the ops of some compiled code; run once without it to see them. Inductor's cache does not "
    "keep them, so TORCHINDUCTOR_AUTOGRAD_CACHE=0 may be enough."
)
_FUNCTION_LIMIT = "Reentrant checkpointing, or another custom Function, hides the ops of the modules it runs."


class Opaque(Enum):
    """Why an op hides others. `limit` is the sentence for `Capture.limits`."""

    COMPILED = "compiled", _COMPILED_LIMIT
    CHECKPOINTED = "checkpointed", _FUNCTION_LIMIT
    FUSED = "fused", "TorchScript hides the ops that it fuses; run once without it to see them."
    CUSTOM = "", _FUNCTION_LIMIT  # any other autograd Function that runs modules

    def __init__(self, adjective: str, limit: str) -> None:
        self.adjective = adjective
        self.limit = limit

    def label(self, *, whole_box: bool = True) -> str:
        """The line on a box that holds such an op, alone or among ops that can be seen."""
        hidden = "its ops are hidden" if whole_box else "some ops are hidden"
        return f"{self.adjective}: {hidden}" if self.adjective else hidden


_RECOVERED_LIMITS = {
    Opaque.COMPILED: (
        "The ops of compiled code are read from its backward graph, which lacks copies and added constants, and may "
        "merge equal ops. No gradient, memory or value is measured at them."
    ),
    Opaque.CHECKPOINTED: (
        "The ops of a reentrant checkpoint are read as it runs again. No gradient, memory or value is measured at them."
    ),
}
_BY_OP_NAME = {
    "CompiledFunction": Opaque.COMPILED,
    "CheckpointFunction": Opaque.CHECKPOINTED,
    "DifferentiableGraph": Opaque.FUSED,
}


def opaque(node: Node) -> Opaque | None:
    """Why the node hides the ops that ran inside it, or None if it hides nothing."""
    if node.kind != "op":
        return None
    return _BY_OP_NAME.get(op_name(node.name), Opaque.CUSTOM if node.hides else None)


def opaque_ops(graph: Graph) -> list[tuple[int, Opaque]]:
    """Each with its index. Most graphs have none, which their few distinct names show quickly."""
    names = {name for name in {node.name for node in graph.nodes} if op_name(name) in _BY_OP_NAME}
    suspects = (index for index, node in enumerate(graph.nodes) if node.hides or node.name in names)
    return [(index, why) for index in suspects if (why := opaque(graph.nodes[index]))]


def limits_of(graph: Graph) -> Iterator[str]:
    """What can't be seen of a graph's opaque ops, be they recovered or not."""
    recovered = {region.node for region in graph.regions}
    for index, kind in opaque_ops(graph):
        yield _RECOVERED_LIMITS[kind] if index in recovered else kind.limit
    yield from (kind.limit for region in graph.regions for kind in map(opaque, region.nodes) if kind)
