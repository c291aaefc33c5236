"""Each term's part of the gradient where it meets other terms, from the backward pass that runs anyway."""

import math
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor

from ...values import paths
from ...values.base import numel
from ...values.graph import Graph
from ...values.inferred_modules import weights
from ...values.nodes import LEAF_KINDS, Term
from ...values.ops import op_name
from ...values.text import listing
from ..interruptions import forgive
from ..norms import norm_of, read_all
from ..private import GradFn, outside_compiler
from ..probes import Probe
from .finder import FoundTerms
from .naming import module_ending_at

_MOST_EDGES = 20_000  # each has a hook's work to do
_MOST_NAMED = 200  # tensors of one place; the text names only a few of them anyway
# What arrives on several edges is added up before it is measured, and those sums must not raise the peak of memory.
_MEMORY_SHARE, _FREE_BYTES = 0.01, 2**15


class _Arrival(NamedTuple):
    """All that one set of terms sends to one tensor that other terms reach too."""

    node: int
    slot: int
    terms: int


class _Meeting(NamedTuple):
    """Tensors at which the same sets of terms arrive are taken as one, such as a VAE's mean and variance."""

    term_sets: frozenset[int]
    is_weight: bool

    def has_apart(self, term: int) -> bool:
        """Does all of a term's gradient arrive alone, and none mixed with another's?"""
        return [terms for terms in self.term_sets if terms & term] == [term]


def _rank(place: _Meeting, tensors: Sequence[tuple[int, int]]) -> tuple[int, bool, int]:
    """Most terms first, then activations before weights, then the nearest to the loss."""
    return -sum(terms.bit_count() for terms in place.term_sets), place.is_weight, -max(node for node, _ in tensors)


def _arrivals(graph: Graph, found: FoundTerms) -> dict[int, dict[int, _Arrival]]:
    """By sending op, and by the position of its input. Only at tensors where some term arrives alone."""
    masks, nodes = found.masks, graph.nodes
    from_sums = {
        (part.parent.node, part.node): 1 << bit
        for bit, group in enumerate(found.groups)
        for part in group
        if part.parent
    }
    edges = {}
    for index, node in enumerate(nodes):
        for position, source in enumerate(node.inputs):
            terms = masks[index] or from_sums.get((index, source or 0), 0)
            if source is not None and terms and masks[source].bit_count() > 1:
                edges[index, position] = _Arrival(source, node.slot_of(position), terms)
    meetings = {(arrival.node, arrival.slot) for arrival in edges.values() if arrival.terms.bit_count() == 1}
    meetings -= _too_large(graph, Counter(one for one in edges.values() if (one.node, one.slot) in meetings))
    by_op: dict[int, dict[int, _Arrival]] = {}
    for (index, position), arrival in edges.items():
        if (arrival.node, arrival.slot) in meetings:
            by_op.setdefault(index, {})[position] = arrival
    return by_op


def _too_large(graph: Graph, edges: Counter[_Arrival]) -> set[tuple[int, int]]:
    """The tensors whose sums there is no room for, once the smaller ones have theirs."""
    costs: Counter[tuple[int, int]] = Counter()
    for arrival, count in edges.items():
        if count > 1:  # the sum, and a gradient that torch can no longer add to in place
            shapes = graph.nodes[arrival.node].shapes
            costs[arrival.node, arrival.slot] += 2 * 4 * numel(shapes[arrival.slot]) if shapes else sys.maxsize
    in_use = sum(graph.storages) + 2 * sum(numel(parameter.shape) for parameter in graph.model.parameters)
    room = max(_FREE_BYTES, _MEMORY_SHARE * in_use)
    too_large = set()
    for tensor in sorted(costs, key=costs.__getitem__):
        room -= costs[tensor]
        if room < 0:
            too_large.add(tensor)
    return too_large


def _place_text(graph: Graph, nodes: Sequence[int]) -> str:
    leaves = [graph.nodes[index].name for index in nodes if graph.nodes[index].kind in LEAF_KINDS]
    if leaves:
        return f"the parameters {paths.summary(filter(None, leaves), 2)}" if any(leaves) else "an input"
    modules = [module_ending_at(graph, index) for index in nodes]
    if len(set(modules)) > 1 and all(modules) and paths.common(modules) in modules:
        return f"the outputs of {paths.common(modules)}"
    return listing((_output_text(graph, index) for index in nodes), 3)


def _output_text(graph: Graph, index: int) -> str:
    if module := module_ending_at(graph, index):
        return f"the output of {module}"
    node = graph.nodes[index]
    return op_name(node.name) + (f" in {graph.call_of(node).path}" if node.call else "")


class ShareProbe(Probe):
    def __init__(self, graph: Graph, found: FoundTerms, ops: Mapping[int, GradFn]) -> None:
        by_op = _arrivals(graph, found) if len(found.groups) > 1 else {}
        if sum(map(len, by_op.values())) > _MOST_EDGES:
            by_op = {}
        self._graph = graph
        self._awaited = Counter(arrival for arrivals in by_op.values() for arrival in arrivals.values())
        self._sums: dict[_Arrival, Tensor] = {}  # held only until the last of its edges has come
        self._norms: dict[_Arrival, Tensor | None] = {}
        self.hooks = [
            ops[index].register_hook(partial(self._see, arrivals)) for index, arrivals in by_op.items() if index in ops
        ]

    @outside_compiler
    def _see(self, arrivals: Mapping[int, _Arrival], sent: Sequence[Tensor | None], _received: object) -> None:
        for position, arrival in arrivals.items():
            try:
                self._add(arrival, sent[position])
            except Exception as error:  # in a hook it would abort the user's backward pass
                forgive(error, "a share")
                self._norms[arrival] = None

    def _add(self, arrival: _Arrival, gradient: Tensor | None) -> None:
        total = self._sums.pop(arrival, None)
        if gradient is not None:
            total = gradient.detach() if total is None else total + gradient.detach()
        self._awaited[arrival] -= 1
        if total is not None and self._awaited[arrival]:
            self._sums[arrival] = total
        elif total is not None:
            self._norms.setdefault(arrival, norm_of(total, 2))

    def close(self) -> None:
        self._sums = {}
        super().close()

    def with_shares(self, terms: Sequence[Term]) -> tuple[Term, ...]:
        norms = dict(zip(self._norms, read_all(list(self._norms.values()))))
        by_tensor: dict[tuple[int, int], dict[int, float | None]] = {}
        for arrival in self._awaited:
            by_tensor.setdefault((arrival.node, arrival.slot), {})[arrival.terms] = norms.get(arrival, 0.0)
        places: dict[_Meeting, list[tuple[int, int]]] = {}
        of_weights = weights(self._graph) if by_tensor else {}
        for (node, slot), sizes in by_tensor.items():
            if len(sizes) > 1:
                places.setdefault(_Meeting(frozenset(sizes), node in of_weights), []).append((node, slot))
        ranked = sorted(places, key=lambda place: _rank(place, places[place]))
        shared = list(terms)
        for bit, term in enumerate(terms):
            tensors = next((places[place] for place in ranked if place.has_apart(1 << bit)), [])
            share = _share(1 << bit, [by_tensor[tensor] for tensor in tensors])
            if share is not None:
                nodes = [of_weights.get(node, node) for node, _ in tensors]
                shared[bit] = replace(term, share=share, met_at=_place_text(self._graph, nodes[:_MOST_NAMED]))
        return tuple(shared)


def _share(term: int, tensors: list[dict[int, float | None]]) -> float | None:
    if not tensors or any(None in sizes.values() for sizes in tensors):
        return None
    norms = {terms: math.hypot(*(sizes[terms] or 0 for sizes in tensors)) for terms in tensors[0]}
    total = sum(norms.values())
    return norms[term] / total if 0 < total < math.inf else None
