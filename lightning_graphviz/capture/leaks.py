"""What keeps earlier batches' graphs alive, and more of them with each batch."""

import weakref
from collections.abc import Callable, Iterable

from msgspec.structs import replace
from torch import Tensor, nn

from ..values import paths
from ..values.measurements import THE_LOSS, Holder, Observed
from ..values.text import printable
from . import private
from .containers import find_tensors
from .edges import discover
from .events import Backward
from .interruptions import optional
from .inventory import Inventory
from .private import GradFn

_MOST_VALUES = 512  # of one attribute, which may be a whole data set
_TORCHS_OWN = frozenset(vars(nn.Module()))


class _Marker:
    """Lives as long as any graph that it was put in."""


def _tensors_with_graphs(inventory: Inventory) -> dict[str, list[GradFn]]:
    """The grad_fn of each such tensor in each buffer or attribute."""
    holders = {}
    for path, module in inventory.modules.values():
        attributes = [(name, value) for name, value in vars(module).items() if name not in _TORCHS_OWN]
        for name, value in (*attributes, *module.named_buffers(recurse=False)):
            if isinstance(value, (Tensor, list, tuple, dict)):
                with optional("an attribute's graph"):  # torch refuses that of some outdated views, as FSDP1 leaves
                    roots = [t.grad_fn for _, t in find_tensors(value, _MOST_VALUES) if t.grad_fn is not None]
                    if roots:
                        holders[paths.join(path, printable(name))] = roots
    return holders


class LeakCheck:
    """If the captured batch's graphs outlive it, counts the old ops that each holder reaches, while that grows."""

    def __init__(self, inventory: Inventory, max_nodes: int | None) -> None:
        self._inventory, self._max_nodes = inventory, max_nodes
        self._next_op = private.op_counter()
        self._marker: Callable[[], _Marker | None] = lambda: None
        self._batches = 0  # that have ended
        self._first_new_op = self._op_at_last_backward = self._next_op()
        self._old_ops_in_loss = 0
        self._growing: dict[str, list[int]] = {}

    def mark(self, accumulators: Iterable[GradFn]) -> None:
        """Every part of a graph holds some leaf's accumulator."""
        marker = self._marker() or _Marker()
        for accumulator in accumulators:
            accumulator.metadata["lightning_graphviz.marker"] = marker
        self._marker = weakref.ref(marker)

    def _is_suspect(self, holder: str) -> bool:
        """In the second batch all are, if a graph of the first is alive. Later, only those that have grown so far."""
        return self._marker() is not None if self._batches == 1 else holder in self._growing

    def _count_old_ops(self, roots: Iterable[GradFn]) -> int:
        numbers = private.op_numbers(discover(roots, self._max_nodes))
        if len(set(numbers.values())) < len(numbers):
            return 0  # each thread counts by itself, as those of DataParallel do, so the numbers tell no age
        return sum(number < self._first_new_op for number in numbers.values())

    def backward_begins(self, backward: Backward) -> None:
        self._op_at_last_backward = self._next_op()
        if self._is_suspect(THE_LOSS):
            count = self._count_old_ops(tensor.grad_fn for tensor in backward.tensors)
            self._old_ops_in_loss = max(self._old_ops_in_loss, count)

    def batch_ends(self) -> None:
        if self._growing or self._is_suspect(THE_LOSS):
            holders = _tensors_with_graphs(self._inventory)
            counts = {name: self._count_old_ops(roots) for name, roots in holders.items() if self._is_suspect(name)}
            counts[THE_LOSS] = self._old_ops_in_loss
            before = self._growing
            self._growing = {
                name: [*before.get(name, []), count]
                for name, count in counts.items()
                if count > before.get(name, [0])[-1]
            }
        self._batches += 1
        self._first_new_op, self._old_ops_in_loss = self._op_at_last_backward, 0

    def report(self, observed: Observed) -> Observed:
        return replace(observed, holders=tuple(Holder(name, tuple(counts)) for name, counts in self._growing.items()))
