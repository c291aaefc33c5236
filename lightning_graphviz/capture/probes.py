"""Hooks that measure one backward pass: the gradient on each edge, and the one that each parameter gets."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

from ..values.base import Size, as_size
from ..values.graph import Graph
from ..values.measurements import SMALLEST_HALF, Gradient
from .interruptions import optional
from .norms import gradient_of, l2_norms, norm_of, read_all
from .private import GradFn, outside_compiler

MOST_NODES = 50_000  # past this the hooks take seconds, and their tensors tens of megabytes
_FAINT = 2 * SMALLEST_HALF  # at this size rounding changes a gradient by a fifth, and below it by more


class Probe:
    """It measures from its making to `close`."""

    hooks: list[RemovableHandle]

    def close(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()


class FlowProbe(Probe):
    """The L1 norm on each edge, as squares would take a tiny gradient for zero and a huge one for infinite."""

    def __init__(self, graph: Graph, ops: Mapping[int, GradFn], *, may_underflow: bool) -> None:
        """`ops` are by their index in the graph."""
        self._nodes = len(graph.nodes)
        self._l1: dict[int, list[Tensor | None]] = {}
        self._l2: dict[tuple[int, int], Tensor | None] = {}  # of float16 edges
        self.hooks = [
            fn.register_hook(partial(self._see, index, graph.half_inputs(index) if may_underflow else ()))
            for index, fn in ops.items()
        ]

    @outside_compiler
    def _see(self, index: int, halves: Sequence[int], sent: Sequence[Tensor | None], _received: object) -> None:
        self._l1[index] = [norm_of(gradient, 1) for gradient in sent]
        for position in halves:
            self._l2[index, position] = norm_of(sent[position], 2)

    def flow(self, scale: float) -> tuple[tuple[Size | None, ...], ...]:
        """For each node, what it sent to each input. Four digits keep the record small."""
        numbers = read_all([norm for norms in self._l1.values() for norm in norms])
        sizes = (None if number is None else as_size(float(f"{number / scale:.4g}")) for number in numbers)
        sent = {index: tuple([next(sizes) for _ in norms]) for index, norms in self._l1.items()}
        return tuple(sent.get(index, ()) for index in range(self._nodes))

    def faint_edges(self) -> tuple[tuple[int, int], ...]:
        """Where a float16 gradient has sunk to its last digit. A norm alone does not show it: rounding goes both ways.

        L2² / L1 is the mean size of the values, each weighted by its size, so zeros and negligible ones don't count.
        """
        l1s, l2s = read_all([self._l1[op][position] for op, position in self._l2]), read_all(list(self._l2.values()))
        return tuple(sorted(edge for edge, l1, l2 in zip(self._l2, l1s, l2s) if l1 and l2 and l2 * l2 / l1 <= _FAINT))


class GradientProbe(Probe):
    """This pass's own gradient of each parameter: `.grad` where that was empty, and else what its accumulator gets."""

    def __init__(self, parameters: Mapping[str, Tensor], accumulators: Mapping[str, GradFn], *, sharded: bool) -> None:
        """`accumulators` are those in the graph. If `sharded`, they are of whole copies whose gradients do not stay."""
        self._occupied = {name for name, parameter in parameters.items() if gradient_of(parameter) is not None}
        self._arrivals: dict[str, list[tuple[Tensor | None, Tensor | None]]] = {}
        self._hooked = {name: fn for name, fn in accumulators.items() if sharded or name in self._occupied}
        for name in self._occupied - accumulators.keys():  # a checkpointed block may reach it out of sight
            with optional("a gradient"):
                self._hooked[name] = get_gradient_edge(parameters[name]).node
        self.hooks = [fn.register_prehook(partial(self._see, name)) for name, fn in self._hooked.items()]

    @outside_compiler
    def _see(self, name: str, gradients: Sequence[Tensor | None]) -> None:
        if gradients[0] is not None:
            self._arrivals.setdefault(name, []).append((norm_of(gradients[0], 2), norm_of(gradients[0], 1)))

    def close(self) -> None:
        self._hooked = {}
        super().close()

    def gradients(self, parameters: Mapping[str, Tensor], scale: float) -> tuple[Gradient, ...]:
        # The norms of several parts do not tell that of their sum.
        arrived = {name: parts[0] for name, parts in self._arrivals.items() if len(parts) == 1}
        unhooked = (name for name in parameters if name not in arrived and name not in self._occupied)
        tensors = {name: found for name in unhooked if (found := gradient_of(parameters[name])) is not None}
        l2s = {name: l2 for name, (l2, _) in arrived.items()} | l2_norms(tensors)
        sizes = dict(zip(l2s, read_all(list(l2s.values()))))
        # Squares underflow and overflow, so only the L1 norm can confirm a zero or an infinity.
        extreme = [name for name, size in sizes.items() if size is not None and not 0 < size < math.inf]
        l1s = [arrived[name][1] if name in arrived else norm_of(tensors[name], 1) for name in extreme]
        sizes.update(zip(extreme, read_all(l1s)))
        gradients = []
        for name in parameters:
            share = _local_share(tensors[name]) if name in tensors else 1.0
            if (size := sizes.get(name)) is not None and share:
                gradients.append(Gradient(name, as_size(size / math.sqrt(share) / scale)))
        return tuple(gradients)


def _local_share(tensor: Tensor) -> float:
    """Of the elements that this process holds. A shard stands for the whole tensor."""
    return tensor.to_local().numel() / max(1, tensor.numel()) if hasattr(tensor, "to_local") else 1.0
