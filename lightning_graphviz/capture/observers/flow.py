"""The size of the gradient on each edge, during one backward pass."""

from collections.abc import Mapping, Sequence
from functools import partial

from torch import Tensor

from ...values.base import Size, as_size
from ..norms import norm_of, read_all
from ..private import GradFn, outside_compiler

MOST_NODES = 50_000  # past this the hooks take seconds, and their tensors tens of megabytes


class FlowObserver:
    def __init__(self, ops: Mapping[int, GradFn]) -> None:
        """`ops` are by their index in the graph."""
        self._norms: dict[int, list[Tensor | None]] = {}
        self._hooks = [fn.register_hook(partial(self._see, index)) for index, fn in ops.items()]

    @outside_compiler
    def _see(self, index: int, sent: Sequence[Tensor | None], _received: object) -> None:
        # L1, as squares would take a tiny gradient for zero and a huge one for infinite.
        self._norms[index] = [norm_of(gradient, 1) for gradient in sent]

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def read(self, nodes: int, scale: float) -> tuple[tuple[Size | None, ...], ...]:
        """For each node, what it sent to each input. Four digits keep the record small."""
        numbers = read_all([norm for norms in self._norms.values() for norm in norms])
        sizes = (None if number is None else as_size(float(f"{number / scale:.4g}")) for number in numbers)
        sent = {index: tuple([next(sizes) for _ in norms]) for index, norms in self._norms.items()}
        return tuple(sent.get(index, ()) for index in range(nodes))
