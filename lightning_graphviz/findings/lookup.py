"""What rules look up in a graph: its ops and what feeds them, the gradient on its edges, and the forms of losses."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

from ..values.base import Shape
from ..values.graph import Graph
from ..values.measurements import Measured
from ..values.nodes import Node
from ..values.ops import LAYOUT, op_name

_LINEAR = LAYOUT | {"Add", "Sub", "Rsub", "Neg", "Sum", "Mean", "Stack", "Cat", "Select", "Slice", "Index"}
_MASKINGS = frozenset({"MaskedFill", "MaskedSelect"})


class Op(NamedTuple):
    """A node of a loss's graph, from which its neighbours can be reached. It may also be a leaf or the output."""

    graph_name: str
    at: int
    name: str
    loss: Loss

    @property
    def node(self) -> Node:
        return self.loss.nodes[self.at]

    @property
    def shape(self) -> Shape | None:
        return self.node.shape

    @property
    def path(self) -> str:
        return self.loss.graph.call_of(self.node).path

    @property
    def inputs(self) -> list[Op | None]:
        return [None if at is None else self.loss.op(at) for at in self.node.inputs]

    @property
    def sources(self) -> list[Op]:
        """The inputs that have a gradient."""
        return [source for source in self.inputs if source]

    @property
    def takers(self) -> list[Op]:
        return [self.loss.op(at) for at in self.loss.consumers[self.at]]

    def behind(self, through: frozenset[str]) -> Op | None:
        """What made its values, looking back through ops of these names. None if that has no gradient."""
        nodes, known, passed = self.loss.nodes, self.loss.looked_back.setdefault(through, {}), []
        at: int | None = self.at
        while at is not None and nodes[at].kind == "op" and op_name(nodes[at].name) in through:
            passed.append(at)
            at = known.get(at, next(iter(nodes[at].inputs), None))
        known.update(dict.fromkeys(passed, at))
        return None if at is None else self.loss.op(at)

    def prediction(self, through: frozenset[str]) -> Op | None:
        """The op that makes its first argument. A DOT file can't tell that from a target that has a gradient."""
        inputs = self.inputs
        first = inputs[0] if inputs and (self.loss.graph.exact or len(inputs) == 1) else None
        maker = first and first.behind(through)
        return maker if maker and maker.node.kind == "op" else None

    def __str__(self) -> str:
        """`Sqrt in encoder.norm`."""
        return self.name + (f" in {self.path}" if self.path else "")


class Loss:
    """One graph. What is looked up in it is worked out once for all rules, and only if one asks."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes, self.measured = graph, graph.nodes, graph.measured or Measured()
        self.looked_back: dict[frozenset[str], dict[int, int | None]] = {}  # many ops may hang on one long chain

    def op(self, at: int) -> Op:
        return Op(self.graph.name, at, op_name(self.nodes[at].name), self)

    @property
    def output(self) -> Op:
        return self.op(len(self.nodes) - 1)

    @cached_property
    def _spellings(self) -> set[str]:
        return {node.name for node in self.nodes}

    def ops(self, names: Collection[str]) -> list[Op]:
        spellings = {spelling for spelling in self._spellings if op_name(spelling) in names}
        if not spellings:
            return []
        return [self.op(at) for at, node in enumerate(self.nodes) if node.name in spellings and node.kind == "op"]

    @cached_property
    def consumers(self) -> list[list[int]]:
        return self.graph.consumers()

    @cached_property
    def flow(self) -> dict[int, list[float | None]]:
        """For each op that ran, the size of the gradient that it sent to each input."""
        ran = ((at, sent) for at, sent in enumerate(self.measured.flow) if sent)
        return {at: [math.nan if isinstance(size, str) else size for size in sent] for at, sent in ran}

    @cached_property
    def received(self) -> list[list[float]]:
        """The gradient sizes that each node got from its consumers."""
        sizes: list[list[float]] = [[] for _ in self.nodes]
        for at, node in enumerate(self.nodes):
            for source, size in zip(node.inputs, [1.0] if node.kind == "output" else self.flow.get(at, ())):
                if source is not None and size is not None:
                    sizes[source].append(size)
        return sizes

    @cached_property
    def only_summed(self) -> set[int]:
        """The nodes whose values are only weighted and added up on their way to the loss."""
        bent: set[int | None] = set()
        for at, node in reversed(list(enumerate(self.nodes))):
            if at in bent or not _is_linear(node):
                bent.update(node.inputs)
        return set(range(len(self.nodes))) - bent


def _is_linear(node: Node) -> bool:
    name = op_name(node.name)
    if name in ("Mul", "Div"):
        return node.inputs[1:] in ((), (None,)) or (name == "Mul" and node.inputs[0] is None)
    return node.kind == "output" or name in _LINEAR or name in _MASKINGS


class Divergence(NamedTuple):
    """The elementwise part of a KL divergence."""

    prediction: Op
    target: Op | None  # None if it has no gradient
    product: Op  # it multiplies by the target


def _takes_two_tensors(op: Op) -> bool:
    return len(op.node.inputs) == 2 and op.node.constant is None


def divergence_at(outer: Op) -> Divergence | None:
    """`xlogy(t, t) - t * p`; or with `log_target`, `exp(t) * (t - p)`. Without a gradient, `t` leaves no ops."""
    of_target, inner = outer.inputs if _takes_two_tensors(outer) else (None, None)
    if not inner or {outer.name, inner.name} != {"Sub", "Mul"} or not _takes_two_tensors(inner):
        return None
    target, prediction = inner.inputs
    first, product = ("Xlogy", inner) if outer.name == "Sub" else ("Exp", outer)
    fits = (of_target.name == first and of_target.inputs[:1] == [target]) if of_target else target is None
    return Divergence(prediction, target, product) if fits and prediction and prediction.shape == outer.shape else None
