"""Devices run the same code with different kernels. This brings two graphs to common terms (docs/devices.md)."""

from ...values.graph import Graph
from . import attention, recurrent, single_ops
from .draft import Draft


def with_common_kernels(old: Graph, new: Graph) -> tuple[Graph, Graph]:
    """A graph that needs no rewriting comes back as the same object. One that does loses its regions and gradients."""
    left, right = Draft(old), Draft(new)
    if left.names == right.names:
        return old, new
    for draft, other in ((left, right), (right, left)):
        single_ops.rename_attributes(draft, other)
        single_ops.unfuse_dropout(draft, other)
    if old.exact and new.exact:  # the rest needs the order of arguments, which a DOT file lacks
        single_ops.unfuse_rms_norm(left, right)
        single_ops.unfuse_rms_norm(right, left)
        attention.fuse(left, right)
        recurrent.fuse(left, right)
    return left.finish(), right.finish()
