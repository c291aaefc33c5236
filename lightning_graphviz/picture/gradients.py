"""What one loss's gradient reaches, and how large it is there. Pictures, tables and the page all ask here."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from ..values import paths
from ..values.base import Size, numel
from ..values.graph import Graph, Parameter
from ..values.measurements import Measured
from ..values.nodes import Term

NOT_UPDATED = "reached, not updated by this loss"

_MOST_ELEMENTS = 10**30  # a shape comes from a file, and a larger count may not fit a float


def _number(size: Size) -> float:
    return math.inf if isinstance(size, str) else size


class TermReach(NamedTuple):
    """The fewest paths that cover the parameters that a term reaches."""

    trained: Sequence[str]
    discarded: Sequence[str]  # their gradient is cleared before any optimizer uses it


class Gradients:
    def __init__(self, graph: Graph) -> None:
        measured = graph.measured or Measured()
        self._nodes, self._parameters, self._flow = graph.nodes, graph.model.parameters, measured.flow
        self._norms = {gradient.parameter: gradient.norm for gradient in measured.gradients}
        self.reached = {node.name for node in graph.nodes if node.kind == "parameter"} | self._norms.keys()
        if not graph.measured:  # the first release kept one figure for all losses
            own = (parameter for parameter in self._parameters if parameter.name in self.reached)
            self._norms = {parameter.name: parameter.gradient for parameter in own if parameter.gradient is not None}
        if hidden := {path for node in graph.nodes if node.kind == "op" for path in node.hides}:
            trainable = (parameter.name for parameter in self._parameters if parameter.trainable)
            self.reached.update(name for name in trainable if not hidden.isdisjoint(paths.lineage(name)))
        self.discarded = frozenset(measured.discarded)
        self.trained = self.reached - self.discarded

    def arrived(self) -> set[str]:
        """Of those that it reaches. Compiled code is linked also to parameters that it sends no gradient."""
        measured = {parameter.name for parameter in self._parameters if parameter.gradient is not None}
        return self.reached & measured if measured else self.reached

    @cached_property
    def index(self) -> paths.Index:
        return paths.Index(parameter.name for parameter in self._parameters)

    def reached_by(self, terms: Iterable[Term]) -> list[str]:
        covered = {path for term in terms for path in term.trains}
        names = (parameter.name for parameter in self._parameters if parameter.name in self.reached)
        return [name for name in names if not covered.isdisjoint(["", *paths.lineage(name)])]

    def reach_of(self, term: Term) -> TermReach:
        names = self.reached_by([term]) if self.discarded else []
        if discarded := [name for name in names if name in self.discarded]:
            trained = [name for name in names if name in self.trained]
            return TermReach(self.index.cover(trained), self.index.cover(discarded))
        return TermReach([path or "the whole model" for path in term.trains], [])

    def of_parameters(self, parameters: Iterable[Parameter]) -> float | None:
        """The root mean square over all their elements."""
        measured = [parameter for parameter in parameters if parameter.name in self._norms]
        if not measured:
            return None
        norm = math.hypot(*(_number(self._norms[parameter.name]) for parameter in measured))
        elements = sum(numel(parameter.shape) for parameter in measured)
        return norm / math.sqrt(min(max(1, elements), _MOST_ELEMENTS))

    def passed_back(self, members: Sequence[int]) -> float | None:
        """The mean absolute value of the gradients that some nodes send to their inputs from elsewhere.

        What arrives at a node would not do: it is a sum over edges, of which only each edge's norm is known.
        """
        if not self._flow:
            return None
        inside, total, elements = set(members), 0.0, 0
        for index in members:
            node = self._nodes[index]
            for position, (source, norm) in enumerate(zip(node.inputs, self._flow[index])):
                if source is None or source in inside or norm is None:
                    continue
                if count := numel(self._nodes[source].shape_at(node.slot_of(position))):
                    total += _number(norm)
                    elements += count
        return total / min(elements, _MOST_ELEMENTS) if elements else None
