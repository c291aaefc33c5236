"""Finds what keeps earlier batches' graphs alive."""

from collections.abc import Iterable

from torch import Tensor, nn

from ..values import paths
from ..values.text import printable
from . import private
from .inventory import Inventory, find_tensors
from .private import GradFn
from .walk import discover

_MOST_VALUES = 512  # of one attribute, which may be a whole data set
_TORCHS_OWN = frozenset(vars(nn.Module()))


class Canary:
    """Lives as long as any graph that it was put in. Every part of a graph holds some leaf's accumulator."""

    def put_in(self, accumulators: Iterable[GradFn]) -> None:
        for accumulator in accumulators:
            accumulator.metadata["lightning_graphviz"] = self


def count_old_ops(roots: Iterable[GradFn], first: int, limit: int | None) -> int:
    """How many ops, made before the one numbered `first`, the roots reach."""
    return sum(number < first for number in private.op_numbers(discover(roots, limit)).values())


def graph_holders(inventory: Inventory) -> dict[str, list[GradFn]]:
    """Each buffer or attribute that holds a tensor with a graph."""
    holders = {}
    for path, module in inventory.modules.values():
        attributes = [(name, value) for name, value in vars(module).items() if name not in _TORCHS_OWN]
        for name, value in (*attributes, *module.named_buffers(recurse=False)):
            if isinstance(value, (Tensor, list, tuple, dict)):
                roots = [t.grad_fn for _, t in find_tensors(value, _MOST_VALUES) if t.requires_grad and not t.is_leaf]
                if roots:
                    holders[paths.join(path, printable(name))] = roots
    return holders
