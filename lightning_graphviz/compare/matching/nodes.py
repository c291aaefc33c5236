"""Pairs the nodes of two graphs: first those that are beyond doubt, then outwards from all pairs.

Each pair votes for pairs among its neighbours, and the best candidate is taken next. An edit therefore stops the
growth only where it is, and the cost is near linear.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set

from ...values import paths
from ...values.fingerprint import LEAF, OUTPUT, Edge, Hashes, hashes
from ...values.term_ops import SUM
from ..grouping import grouped
from ..pair import Pair, Side
from .names import Names
from .sequence import pair_in_sequence


class _MatchView:
    """A side during matching, with its names as the new side has them. `partner` fills up as nodes are paired."""

    def __init__(self, side: Side, other: Side, names: Names, *, is_new: bool, numbers: dict[Hashable, int]) -> None:
        self.side, self._other, self._names, self._is_new = side, other, names, is_new
        self._numbers = numbers  # shared with the other view
        self.partner: dict[int, int] = {}
        self._free: Iterable[int] = side.labels
        self._surroundings: dict[int, Hashable] = {}
        self._absent: dict[str, bool] = {}  # by module
        self._knows_calls = side.recorded and other.recorded
        self.term_ending_at = {node: term.name for term in side.graph.terms for node in term.nodes}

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
        self._free = [index for index in self._free if index not in self.partner]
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

    def first_takers(self) -> dict[int, int]:
        """For each free node that leads to paired ones, the earliest of those."""
        takers: dict[int, int] = {}
        for index in reversed(self.free()):
            found = (self._shared_node(c) if c in self.partner else takers.get(c) for c in self.side.consumers[index])
            if known := [taker for taker in found if taker is not None]:
                takers[index] = min(known)
        return takers

    def _shared_node(self, index: int) -> int:
        return index if self._is_new else self.partner[index]

    def is_in_absent_module(self, index: int) -> bool:
        """Is it an op of a module with parameters that the other side lacks, or did not run?"""
        if not any(map(self._is_absent, paths.lineage(self.side.path(index)))):
            return False
        return not any(leaf in self.partner for leaf in self.side.weights(index))

    def takes_from_absent_module(self, index: int) -> bool:
        return any(map(self.is_in_absent_module, self.side.inputs(index)))

    def _is_absent(self, module: str) -> bool:
        if self._knows_calls and self._names.paths.get(module) in self._other.active:
            return False
        if module not in self._absent:
            held = self._names.own.held.get(module, [])
            self._absent[module] = bool(held) and not any(map(self._is_kept, held))
        return self._absent[module]

    def _is_kept(self, parameter: str) -> bool:
        """Has the other side this parameter, in a module that ran for all we know?"""
        twin = self._names.paths.get(parameter)
        return twin is not None and (not self._knows_calls or paths.parent(twin) in self._other.active)


_MOST_CANDIDATES = 16  # for one group of like neighbours; a hub's are reached from elsewhere
_SURE = 1_000  # sure pairs all rank the same, and so go in running order: a longer loop then differs at its end
_MOST_VOTES = 50
_AT_HOME = 2 * _MOST_VOTES  # no number of votes takes an op out of its module while it has a candidate there
_LEAST_TURNS = 3

Key = Callable[[_MatchView, int], Hashable]


class _Votes:
    """With `seek_renames`, parameters of different names may be paired, and so may their modules' ops."""

    def __init__(self, old: _MatchView, new: _MatchView, reused: Set[int], *, seek_renames: bool) -> None:
        self._old, self._new, self._reused, self._seek_renames = old, new, reused, seek_renames
        self._votes: dict[tuple[int, int], float] = {}
        self._queue: list[tuple[float, int, int]] = []
        self._unspread: list[int] = []

    def pair_free_nodes(self) -> None:
        old, new = self._old, self._new
        if not old.free() or not new.free():
            return
        self._unspread = [index for index in self._rim() if index not in self._reused]
        hashes = {old: old.hashes_of_free(), new: new.hashes_of_free()}

        def by_ancestry(view: _MatchView, index: int) -> Hashable:
            return (hashes[view].ancestry[index], view.home(index)) if view.side.inputs(index) else None

        self._seed(lambda view, index: (hashes[view].context[index], view.home(index)))
        self._seed(by_ancestry)
        self._seed(_by_weights)
        self._seed(lambda view, index: view.side.labels[index] == OUTPUT or None)
        self._grow()
        if self._reused:
            self._pair_reusing_ops()
        # What is left is cut off by edits on all sides, as in a loop whose every turn was edited.
        self._seed(_by_weights, most=None)
        self._grow()
        self._seed(lambda view, index: (view.label(index), view.home(index)), least=_LEAST_TURNS, most=None)
        self._seed(_by_module, most=None)
        self._grow()
        self._unspread = self._rim()
        self._grow(hubs=True)

    def _pair_reusing_ops(self) -> None:
        """All calls of a module look alike from its parameters, so what follows them tells which came or went."""
        self._seed(_by_term)
        self._grow()
        takers = {view: view.first_takers() for view in (self._old, self._new)}

        def by_taker(view: _MatchView, index: int) -> Hashable:
            return (_by_weights(view, index), takers[view].get(index)) if view.weights(index) else None

        self._seed(by_taker)
        self._grow()
        self._unspread = sorted(self._reused)
        self._grow()

    def _rim(self) -> list[int]:
        """The paired nodes that have a free neighbour."""
        side, paired = self._old.side, self._old.partner
        near = (other for index in self._old.free() for other in (*side.inputs(index), *side.consumers[index]))
        return [index for index in dict.fromkeys(near) if index in paired]

    def _may_pair(self, a: int, b: int) -> bool:
        old, new = self._old, self._new
        if old.side.labels[a] == LEAF:
            was, now = old.side.nodes[a], new.side.nodes[b]
            return not (was.name and now.name) or (self._seek_renames and was.shape == now.shape)
        ours, theirs = old.weights(a), new.weights(b)
        if ours and theirs and ours.isdisjoint(theirs):
            return False
        return self._seek_renames or not (old.is_in_absent_module(a) or new.is_in_absent_module(b))

    def _pair(self, a: int, b: int) -> None:
        if a not in self._old.partner and b not in self._new.partner and self._may_pair(a, b):
            self._old.partner[a], self._new.partner[b] = b, a
            self._unspread.append(a)

    def _seed(self, key: Key, *, least: int = 1, most: int | None = 1) -> None:
        """Pair, in order, the free nodes of each key that both sides have equally often. None is no key."""
        if not self._old.free() or not self._new.free():
            return
        old, new = (grouped((key(view, index), index) for index in view.free()) for view in (self._old, self._new))
        for shared, group in old.items():
            count = len(group)
            if shared is not None and count == len(new.get(shared, ())) and least <= count <= (most or count):
                for a, b in zip(group, new[shared]):
                    self._pair(a, b)

    def _grow(self, *, hubs: bool = False) -> None:
        old, new = self._old.side, self._new.side
        while self._unspread or self._queue:
            if self._unspread:
                a = self._unspread.pop()
                b = self._old.partner[a]
                self._spread(_by_position(self._old, a), _by_position(self._new, b), hubs)
                self._spread(dict.fromkeys(old.consumers[a], 0), dict.fromkeys(new.consumers[b], 0), hubs)
            else:
                _, a, b = heapq.heappop(self._queue)
                self._pair(a, b)

    def _spread(self, old_at: dict[int, int], new_at: dict[int, int], hubs: bool) -> None:
        """Vote among the neighbours of a pair, each given with its position as an argument."""
        old, new = self._old, self._new
        groups = grouped((old.label(a), a) for a in old_at if a not in old.partner)
        others = grouped((new.label(b), b) for b in new_at if b not in new.partner) if groups else {}
        for label, ours in groups.items():
            theirs = others.get(label, [])
            for a, b in _candidates(ours, theirs, hubs):
                self._vote(a, b, (1 + (old_at[a] == new_at[b]) / 2) / max(len(ours), len(theirs)))

    def _is_contradicted(self, a: int, b: int) -> bool:
        """Has `a` a neighbour whose partner is no neighbour of `b`? In a stack, each block looks like the next."""
        old, new, partner = self._old.side, self._new.side, self._old.partner
        for ours, theirs in ((old.core.sources[a], new.core.sources[b]), (old.consumers[a], new.consumers[b])):
            is_hub = len(ours) + len(theirs) > _MOST_CANDIDATES
            if not is_hub and any(index in partner and partner[index] not in theirs for index in ours):
                return True
        return False

    def _vote(self, a: int, b: int, weight: float) -> None:
        old, new = self._old, self._new
        self._votes[a, b] = votes = self._votes.get((a, b), 0) + weight
        alike = old.surroundings(a) == new.surroundings(b) and not self._is_contradicted(a, b)
        at_home = old.home(a) == new.home(b)
        rank = min(votes, _MOST_VOTES) + alike + _AT_HOME * at_home
        if alike and at_home and weight >= 1:
            rank = _SURE
        # Of two like ops, the one that takes a new module's output came with it, as an adapter's Add does.
        if old.takes_from_absent_module(a) or new.takes_from_absent_module(b):
            rank -= 0.5
        heapq.heappush(self._queue, (-rank, a, b))


def _candidates(ours: Sequence[int], theirs: Sequence[int], hubs: bool) -> Iterable[tuple[int, int]]:
    if len(ours) * len(theirs) <= _MOST_CANDIDATES:
        return ((a, b) for a in ours for b in theirs)
    return zip(ours, theirs) if hubs else ()


def _by_position(view: _MatchView, index: int) -> dict[int, int]:
    return {source: at for source, _, at in view.side.core.edges(index)}


def _by_weights(view: _MatchView, index: int) -> Hashable:
    weights = view.weights(index)
    return (view.label(index), weights) if weights else None


def _by_module(view: _MatchView, index: int) -> Hashable:
    """The ops of a recorded module are that module's, whatever became of its neighbours."""
    return (view.label(index), view.home(index)) if view.side.recorded and view.side.path(index) else None


def _by_term(view: _MatchView, index: int) -> Hashable:
    name = view.term_ending_at.get(index)
    return (view.label(index), name) if name else None


def _reused(old: Side, new: Side, leaves: Mapping[int, int]) -> dict[int, int]:
    """The old leaves that the two sides use unequally often, each with the fewer uses."""
    if old.core.sources == new.core.sources:
        return {}
    uses = {a: (len(old.consumers[a]), len(new.consumers[b])) for a, b in leaves.items()}
    return {a: min(was, now) for a, (was, now) in uses.items() if was != now}


def match_nodes(old: Side, new: Side, names: Names, *, seek_renames: bool = False) -> Pair:
    leaves = {}
    for name, leaf in old.leaf_named.items():
        if (twin := names.parameters.get(name)) in new.leaf_named:
            leaves[leaf] = new.leaf_named[twin]
    numbers: dict[Hashable, int] = {}
    ours = _MatchView(old, new, names, is_new=False, numbers=numbers)
    theirs = _MatchView(new, old, names.swapped(), is_new=True, numbers=numbers)
    reused = _reused(old, new, leaves)
    # The order of running would pair the first calls, which is right only for the turns of a long loop.
    is_order_misleading = any(uses < _MOST_CANDIDATES for uses in reused.values())
    ours.partner.update(leaves if is_order_misleading else pair_in_sequence(old, new, leaves))
    theirs.partner.update(zip(ours.partner.values(), ours.partner))
    old_rest, new_rest = ours.free(), theirs.free()
    if not old_rest and not new_rest:
        return Pair(old, new, ours.partner, ())
    if _outline(ours, old_rest) == _outline(theirs, new_rest) and (pairs := _isomorphism(ours, theirs, seek_renames)):
        return Pair(old, new, pairs, ())  # symmetric parts may be paired crosswise, but nothing differs
    _Votes(ours, theirs, reused.keys(), seek_renames=seek_renames).pair_free_nodes()
    old_foreign, new_foreign = _ops_of_foreign_terms(ours, new), _ops_of_foreign_terms(theirs, old)
    for a in old_foreign:
        if ours.partner.get(a) in new_foreign:
            del ours.partner[a]
    near = {*old_rest, *old_foreign}
    near.update(*(old.consumers[a] for a in near))
    return Pair(old, new, ours.partner, sorted(a for a in near if a in ours.partner))


def _outline(view: _MatchView, nodes: Iterable[int]) -> Counter[Hashable]:
    """What the nodes are and what they take. Where this differs, the graphs do, and need not be hashed."""
    side = view.side
    return Counter(
        (view.detail(index), frozenset((side.labels[s], slot, at) for s, slot, at in side.core.edges(index)))
        for index in nodes
    )


def _by_context(view: _MatchView) -> dict[bytes, list[int]]:
    core = view.side.core
    context = hashes({index: core.edges(index) for index in core.labels}, view.detail).context
    return grouped((context[index], index) for index in core.labels)


def _isomorphism(ours: _MatchView, theirs: _MatchView, seek_renames: bool) -> dict[int, int]:
    """All nodes paired, if the graphs differ only in the order in which they ran; otherwise none."""
    old, new = _by_context(ours), _by_context(theirs)
    if any(len(nodes) != len(new.get(context, ())) for context, nodes in old.items()):
        return {}
    pairs = {a: b for context, nodes in old.items() for a, b in zip(nodes, new[context])}
    for a in ours.side.leaf_named.values():
        was, now = ours.side.nodes[a], theirs.side.nodes[pairs[a]]
        if now.name and ours.is_nameless(a) and not (seek_renames and was.shape == now.shape):
            return {}  # one parameter is gone, and another has come
    return pairs


def _ops_of_foreign_terms(view: _MatchView, other: Side) -> set[int]:
    """A term is another if its name and all its first ops are new, even if it ends in a mean as the old one did."""
    side, names = view.side, {term.name for term in other.terms}
    foreign: set[int] = set()
    for term, ops in grouped((term, index) for index, term in side.term_of.items() if term != SUM).items():
        first = [op for op in ops if any(side.term_of.get(source) != term for source in side.inputs(op))]
        if side.terms[term].name not in names and view.partner.keys().isdisjoint(first):
            foreign.update(ops)
    return foreign
