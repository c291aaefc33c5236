"""Pairs the tensors of two passes, by where they enter or leave a module call."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from statistics import median
from typing import Literal, NamedTuple

from ...values.graph import Capture, Graph
from ...values.numbers import Activation, Pass
from ..grouping import grouped
from .comparison import Comparison
from .differences import activation_distance, size_of

_MOST_ALIKE = 8  # tensors of one size at one port, as each is compared with each

CallName = tuple[str | None, int]  # the path in the new run, and which of that module's calls
_STEP: CallName = None, -1


class Port(NamedTuple):
    """Where tensors of one size enter a call, or leave it."""

    call: CallName
    way: Literal["in", "out"]
    size: int

    @property
    def module(self) -> str:
        return self.call[0] or ""


class TensorPair(NamedTuple):
    """A tensor at a port, in both runs."""

    port: Port
    old: Activation
    new: Activation
    position: int  # in the new pass
    apart: float | None  # None if they can't be compared


def _call_names(one: Pass, rename: Callable[[str], str | None]) -> list[CallName]:
    names, seen = [_STEP], Counter[str]()
    for call in one.calls[1:]:
        names.append((rename(call.path), seen[call.path]))
        seen[call.path] += 1
    return names


def _ports(one: Pass, names: list[CallName]) -> Iterator[tuple[Port, int]]:
    """Those of each tensor, with its position."""
    for position, tensor in enumerate(one.activations):
        size, around_maker = tensor.summary.size, one.lineage(tensor.maker)
        left, entered = dict[int, None](), dict[int, None]()
        for around_taker in map(one.lineage, tensor.takers):
            left.update((call, None) for call in around_maker if call not in around_taker)
            entered.update((call, None) for call in around_taker if call not in around_maker)
        ports = [Port(names[call], "out", size) for call in left] + [Port(names[call], "in", size) for call in entered]
        yield from ((port, position) for port in ports if port.call[0] is not None)
        if tensor.role == "loss":
            yield Port(_STEP, "out", size), position
        elif tensor.role == "given" and not tensor.takers and size > 1:
            yield Port(_STEP, "in", size), position


def _route(one: Pass, names: list[CallName], tensor: Activation) -> tuple[CallName, set[CallName]]:
    """Its maker, and the outermost calls that it enters."""
    around_maker, entered = one.lineage(tensor.maker), set()
    for taker in tensor.takers:
        entered.add(next((call for call in reversed(one.lineage(taker)) if call not in around_maker), taker))
    return names[tensor.maker], {names[call] for call in entered}


def _graph_of(one: Pass, step: int, capture: Capture) -> Graph:
    has_graph = capture.step == step and one.graph < len(capture.graphs)
    return capture.graphs[one.graph] if has_graph else Graph(())


class PassPair:
    """One pass of each run."""

    def __init__(self, runs: Comparison, old: Pass, new: Pass) -> None:
        self.runs, self.old, self.new = runs, old, new
        self.is_first = new is runs.new.passes[0]
        self.old_calls, self.new_calls = _call_names(old, runs.renamed), _call_names(new, str)
        self.index_of = {name: index for index, name in enumerate(self.new_calls)}
        self.twins = sorted(self._find_twins(), key=self._order)
        self.old_graph = _graph_of(old, runs.old.step, runs.captures[0])
        self.graph = _graph_of(new, runs.new.step, runs.captures[1])

    def _order(self, twins: TensorPair) -> tuple[int, bool, int]:
        """A tensor leaves its innermost call first, and enters its outermost first."""
        call, enters = self.index_of[twins.port.call], twins.port.way == "in"
        return twins.position, enters, call if enters else -call

    def _find_twins(self) -> Iterator[TensorPair]:
        """Kernels take tensors in different orders, so each is paired with the nearest; under other seeds by size."""
        tensors, old_ports = self.new.activations, grouped(_ports(self.old, self.old_calls))
        usual = median([size_of(one.summary) for one in tensors if one.gradient] or [0])
        for port, positions in grouped(_ports(self.new, self.new_calls)).items():
            olds = sorted(
                (self.old.activations[at] for at in old_ports.get(port, ())), key=lambda one: size_of(one.summary)
            )
            if len(olds) != len(positions) or len(olds) > _MOST_ALIKE:
                continue
            for at in sorted(positions, key=lambda at: size_of(tensors[at].summary)):
                floor = usual * self.runs.tolerances.output_floor if port.size > 1 else 0
                distances = [activation_distance(old, tensors[at], floor) for old in olds]
                nearest = 0 if self.runs.other_seeds else distances.index(min(distances, key=lambda apart: apart or 0))
                yield TensorPair(port, olds.pop(nearest), tensors[at], at, distances[nearest])

    @cached_property
    def with_gradients(self) -> list[TensorPair]:
        """From the loss backwards. A gradient is a sum over all takers, so a copy for one of them has another."""
        found = []
        for twins in self.twins:
            was, now = _route(self.old, self.old_calls, twins.old), _route(self.new, self.new_calls, twins.new)
            if twins.old.gradient and twins.new.gradient and (twins.port.way == "out" or was == now):
                found.append(twins)
        return sorted(found, key=lambda twins: -(twins.new.node or 0))

    def may_have_flipped(self, call: int) -> bool:
        """In half precision, rounding often changes the choice of a code or an expert."""
        return self.runs.is_coarse and not self.runs.is_exact and self.new.calls[call].chooses

    def node_of(self, tensor: Activation) -> int | None:
        """In `graph`, for a tensor of the new pass."""
        return tensor.node if tensor.node is not None and tensor.node < len(self.graph.nodes) else None

    def distances(self) -> dict[str, float]:
        """How far apart the outputs of each module are."""
        distances: dict[str, float] = {}
        for port, _, _, _, apart in self.twins:
            if port.way == "out" and port.module and apart is not None:
                distances[port.module] = max(apart, distances.get(port.module, 0))
        return distances
