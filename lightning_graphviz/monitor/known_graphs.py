"""The graphs captured so far, which fill in what a capture that began in mid-batch could not see."""

import math
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from ..capture.ledger import PassRow
from ..values.base import as_size
from ..values.graph import Capture, Graph
from ..values.loss_names import loss_names
from ..values.measurements import BadLoss, Gradient, Measured, Observed
from ..values.near_loss import Signature, near_loss, signature_of, which_loss
from ..values.nodes import Node
from ..values.opaque import opaque

_MOST = 16  # graphs that vary at random must not fill the memory


class _KnownGraph(NamedTuple):
    graph: Graph
    step: int


def _count_alike(ours: Sequence[Node], theirs: Sequence[Node]) -> int:
    pairs = zip(ours, theirs)
    return sum(1 for _ in takewhile(lambda pair: (pair[0].kind, pair[0].name) == (pair[1].kind, pair[1].name), pairs))


def _common_call(graph: Graph, first: int, second: int) -> int:
    while first != second:  # a call comes after its parent
        first, second = min(first, second), graph.calls[max(first, second)].parent
    return first


def _with_modules_of(graph: Graph, known: Graph) -> Graph:
    """The ops that the two begin and end with get their modules. Those between get the call around that stretch."""
    head = _count_alike(graph.nodes, known.nodes)
    tail = _count_alike(graph.nodes[head:][::-1], known.nodes[head:][::-1])
    if 2 * (head + tail) < len(graph.nodes):  # with less than half in common, it is another graph
        return graph
    before, after = known.nodes[:head], known.nodes[len(known.nodes) - tail :]
    around = _common_call(known, before[-1].call, after[0].call) if before and after else 0
    twins = [*before, *[Node("op", call=around)] * (len(graph.nodes) - head - tail), *after]
    nodes = (
        replace(node, call=twin.call, hides=twin.hides, source=twin.source) for node, twin in zip(graph.nodes, twins)
    )
    return replace(graph, nodes=tuple(nodes), calls=known.calls)


def _unmeasured(graph: Graph) -> Graph:
    """Without the figures of the step in which it was captured."""
    terms = (replace(term, value=None, share=None, met_at="") for term in graph.terms)
    return replace(graph, measured=None, terms=tuple(terms))


def _borrowed(name: str, step: int) -> str:
    return f"The graph of {name} is that of step {step}, as its backward pass was over when this capture began."


class KnownGraphs:
    def __init__(self) -> None:
        self._by_signature: dict[Signature, _KnownGraph] = {}
        self._by_loss: dict[Signature, _KnownGraph] = {}

    def add(self, capture: Capture) -> None:
        for graph in capture.graphs:
            signature, known = signature_of(graph), _KnownGraph(_unmeasured(graph), capture.step)
            for table, key in ((self._by_signature, signature), (self._by_loss, which_loss(signature))):
                if key in table or len(table) < _MOST:
                    table[key] = known

    def _like(self, signature: Signature) -> _KnownGraph | None:
        return self._by_signature.get(signature) or self._by_loss.get(which_loss(signature))

    def _with_modules(self, graph: Graph) -> Graph:
        if len(graph.calls) > 1:
            return graph
        candidates = [self._like(signature_of(graph)), *self._by_signature.values()]
        guesses = (_with_modules_of(graph, known.graph) for known in candidates if known)
        return next((guess for guess in guesses if guess is not graph), graph)

    def complete(self, capture: Capture, missed: Sequence[Signature]) -> Capture:
        """With its ops' modules, and with a graph for each of the batch's earlier passes."""
        earlier = [known for known in map(self._like, missed) if known]
        graphs = [*(known.graph for known in earlier), *map(self._with_modules, capture.graphs)]
        trained = {node.name for known in earlier for node in known.graph.nodes if node.kind == "parameter"}
        parameters = tuple(replace(p, trainable=p.trainable or p.name in trained) for p in capture.model.parameters)
        model, names = replace(capture.model, parameters=parameters), loss_names(graphs)
        limits = [_borrowed(name, known.step) for name, known in zip(names, earlier)]
        if len(earlier) < len(missed):
            limits.append("This capture began in mid-batch, and lacks an earlier loss.")
        renamed = tuple(replace(graph, name=name, model=model) for graph, name in zip(graphs, names))
        return replace(capture, graphs=renamed, model=model, limits=(*capture.limits, *limits))

    def capture_of(self, missed: PassRow, norms: Mapping[str, float], *, alone: bool) -> Capture | None:
        """For a pass whose NaN was read when its graph was gone: its gradients, on the likest graph that we have."""
        known = self._like(missed.signature) or next(iter(self._by_signature.values()), None)
        if known is None:
            return None
        graph, sizes = known.graph, {name: as_size(norm) for name, norm in norms.items()}
        in_graph = {node.name for node in graph.nodes if node.kind == "parameter"}
        hides_some = any(map(opaque, graph.nodes))
        is_alike = missed.signature in self._by_signature and (hides_some or missed.written <= in_graph)
        near = near_loss(graph) if is_alike else []
        measured = Measured(
            gradients=tuple(Gradient(name, size) for name, size in sizes.items()),
            bad_loss=None if missed.loss_is_finite else BadLoss(),
            non_finite_slopes=tuple(
                near[position] for position, finite in missed.slopes.items() if is_alike and not finite
            ),
            finite_slopes=tuple(near[position] for position, finite in missed.slopes.items() if is_alike and finite),
            other_graph=not is_alike,
            only_overflow=not any(map(math.isnan, norms.values())),
        )
        parameters = tuple(replace(p, gradient=sizes.get(p.name)) for p in graph.model.parameters)
        model = replace(graph.model, parameters=parameters)
        limits = [_borrowed(graph.name, known.step)]
        if not alone:
            limits.append("The batch's other losses are left out.")
        graphs = (replace(graph, model=model, measured=measured),)
        return Capture(graphs, model, limits=tuple(limits), step=missed.step, observed=Observed())
