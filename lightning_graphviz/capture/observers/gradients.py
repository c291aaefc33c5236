"""The gradient that one backward pass gives each parameter, apart from what was in `.grad` before."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ...values.base import as_size
from ...values.measurements import Gradient
from ..norms import Norms, gradient_of, norms_of, read_norms
from ..private import GradFn, outside_compiler


class GradientObserver:
    """Reads `.grad` afterwards where that was empty, and hooks the other parameters' accumulators."""

    def __init__(self, parameters: Mapping[str, Tensor], accumulators: Mapping[str, GradFn], *, sharded: bool) -> None:
        """`accumulators` are those in the graph. If `sharded`, they are of whole copies whose gradients do not stay."""
        self._occupied = {name for name, parameter in parameters.items() if gradient_of(parameter) is not None}
        self._arrivals: dict[str, list[Norms]] = {}
        self._hooked = {name: fn for name, fn in accumulators.items() if sharded or name in self._occupied}
        for name in self._occupied - accumulators.keys():  # a checkpointed block may reach it out of sight
            with suppress(RuntimeError):
                self._hooked[name] = get_gradient_edge(parameters[name]).node
        self._hooks = [fn.register_prehook(partial(self._see, name)) for name, fn in self._hooked.items()]

    @outside_compiler
    def _see(self, name: str, gradients: Sequence[Tensor | None]) -> None:
        if gradients[0] is not None:
            self._arrivals.setdefault(name, []).append(norms_of(gradients[0]))

    def close(self) -> None:
        self._hooked = {}
        while self._hooks:
            self._hooks.pop().remove()

    def read(self, parameters: Mapping[str, Tensor], scale: float) -> tuple[Gradient, ...]:
        norms = {}
        for name, parameter in parameters.items():
            if len(self._arrivals.get(name, ())) == 1:  # the norms of several parts do not tell that of their sum
                norms[name] = self._arrivals[name][0]
            elif name not in self._occupied and (gradient := gradient_of(parameter)) is not None:
                norms[name] = norms_of(gradient)
        return tuple(Gradient(name, as_size(norm / scale)) for name, norm in read_norms(norms).items())
