"""Which parameters any loss has reached, and which of those it has given more than zeros."""

from collections.abc import Mapping

from msgspec.structs import replace
from torch import Tensor

from ...values.graph import Graph
from ...values.measurements import Observed
from ...values.opaque import Opaque, opaque
from ..events import Backward
from ..norms import gradient_of, norms_of, read_norms
from . import Observer


def _taken_parameters(graph: Graph) -> set[str]:
    """Compiled code is linked to all its parameters, also to those that it sends no gradient."""
    nodes = graph.nodes
    sources = {source for node in nodes if opaque(node) is not Opaque.COMPILED for source in node.inputs}
    return {nodes[source].name for source in sources if source is not None and nodes[source].kind == "parameter"}


class ReachObserver(Observer):
    """Goes by the captured graphs, and then by `.grad`. It looks only at those that have got nothing but zeros."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._silent = dict(parameters)
        self._reached: set[str] = set()
        self._were_empty: set[str] = set()

    def add_graph(self, graph: Graph) -> None:
        self._reached |= _taken_parameters(graph)
        for gradient in graph.measured.gradients if graph.measured else ():
            self._note(gradient.parameter, is_zero=gradient.norm == 0)

    def _note(self, name: str, *, is_zero: bool) -> None:
        self._reached.add(name)
        if not is_zero:
            self._silent.pop(name, None)

    def backward_begins(self, backward: Backward) -> None:
        self._were_empty = {name for name, parameter in self._silent.items() if gradient_of(parameter) is None}

    def backward_ends(self) -> None:
        gradients = {name: found for name, p in self._silent.items() if (found := gradient_of(p)) is not None}
        self._reached |= self._were_empty & gradients.keys()  # zeros that were there before may be leftovers
        for name, norm in read_norms({name: norms_of(gradient) for name, gradient in gradients.items()}).items():
            if norm:
                self._note(name, is_zero=False)

    def has_reached(self, name: str) -> bool:
        return name in self._reached

    def report(self, observed: Observed) -> Observed:
        unreached = tuple(name for name in observed.unreached if name not in self._reached)
        only_zeros = tuple(name for name in self._silent if name in self._reached)
        return replace(observed, unreached=unreached, only_zeros=only_zeros)
