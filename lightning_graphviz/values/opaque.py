"""Code that autograd can't see into: it shows one op where many ran."""

from enum import Enum

from .graph import Node
from .ops import op_name

_FUNCTION_LIMIT = "Reentrant checkpointing, or another custom Function, hides the ops of the modules it runs."


class Opaque(Enum):
    """Why an op hides others. `limit` is the sentence for `Capture.limits`."""

    COMPILED = "compiled", "torch.compile hides the ops of compiled code; run once without it to see them."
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
