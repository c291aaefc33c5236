"""A side during matching, with its names in terms that both sides share."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import filterfalse

from ...values import paths
from ...values.fingerprint import LEAF, Edge, Hashes, hashes
from ...values.term_ops import SUM
from ..side import Side
from .names import Names


class View:
    """Shared terms are the new side's. `partner` fills up as nodes are paired."""

    def __init__(self, side: Side, other: Side, names: Names, *, is_new: bool, numbers: dict[Hashable, int]) -> None:
        self.side, self._other, self._names, self._is_new = side, other, names, is_new
        self._numbers = numbers  # shared with the other view
        self.partner: dict[int, int] = {}
        self._free: Iterable[int] = side.labels
        self._surroundings: dict[int, Hashable] = {}
        self._absent: dict[str, bool] = {}  # by module
        self._knows_calls = side.recorded and other.recorded

    def _shared(self, mapping: Mapping[str, str], name: str) -> str | None:
        return name if self._is_new and name in mapping else mapping.get(name)

    def label(self, index: int) -> Hashable:
        """Only nodes with equal labels can be paired."""
        label = self.side.labels[index]
        if label != LEAF:
            return label
        return LEAF, self._shared(self._names.parameters, self.side.nodes[index].name)

    def is_nameless(self, leaf: int) -> bool:
        """Does no name pair it with a parameter of the other model?"""
        return self.side.nodes[leaf].name not in self._names.parameters

    def detail(self, index: int) -> int:
        """A number for the label and the settings. As a key, 2 is 2.0: a spelling is no change."""
        settings = self.side.core.structural_attrs(index) if self.side.core.exact else ()
        return self._numbers.setdefault((self.label(index), settings), len(self._numbers))

    def home(self, index: int) -> Hashable:
        """The module and the term that an op is in, as far as both sides know theirs."""
        side, other = self.side, self._other
        module = self._shared(self._names.paths, side.path(index)) if self._knows_calls else ""
        term = side.term_of.get(index, SUM) if len(other.terms) > 1 else SUM
        return module, None if term == SUM else side.terms[term].name

    def weights(self, index: int) -> frozenset[str]:
        """All names of the parameters that an op takes, and that both models have."""
        leaves = [self.side.nodes[leaf] for leaf in self.side.weights(index)]
        shared = (self._shared(self._names.paths, name) for leaf in leaves for name in (leaf.name, *leaf.aliases))
        return frozenset(filter(None, shared))

    def surroundings(self, index: int) -> Hashable:
        if index not in self._surroundings:
            side, node = self.side, self.side.nodes[index]
            inputs = frozenset((self.label(source), at) for source, _, at in side.core.edges(index))
            consumers = frozenset(map(self.label, side.consumers[index]))
            shape = node.shape if node.kind == "parameter" else None
            self._surroundings[index] = self.detail(index), shape, inputs, consumers
        return self._surroundings[index]

    def free(self) -> list[int]:
        self._free = list(filterfalse(self.partner.__contains__, self._free))
        return self._free

    def hashes_of_free(self) -> Hashes:
        """Each node that is paired already counts as itself, whatever lies behind it."""
        among_free: dict[int, list[Edge]] = {}
        from_paired: dict[int, list[Edge]] = {}
        for index in self.free():
            edges = self.side.core.edges(index)
            among_free[index] = [edge for edge in edges if edge[0] not in self.partner]
            from_paired[index] = sorted((self._shared_node(s), slot, at) for s, slot, at in edges if s in self.partner)
        return hashes(among_free, lambda index: (self.detail(index), from_paired[index]))

    def _shared_node(self, index: int) -> int:
        return index if self._is_new else self.partner[index]

    def is_in_absent_module(self, index: int) -> bool:
        """Is it an op of a module with parameters that the other side lacks, or did not run?"""
        if not any(map(self._is_absent, paths.lineage(self.side.path(index)))):
            return False
        return not any(leaf in self.partner for leaf in self.side.weights(index))

    def _is_absent(self, module: str) -> bool:
        if self._has_twin_that_ran(module):
            return False
        if module not in self._absent:
            held = self._names.own.held[module]
            self._absent[module] = bool(held) and not any(map(self._is_kept, held))
        return self._absent[module]

    def _has_twin_that_ran(self, module: str) -> bool:
        return self._knows_calls and self._names.paths.get(module) in self._other.active

    def _is_kept(self, parameter: str) -> bool:
        """Has the other side this parameter, in a module that ran for all we know?"""
        twin = self._names.paths.get(parameter)
        return twin is not None and (not self._knows_calls or paths.parent(twin) in self._other.active)
