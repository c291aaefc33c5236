"""Pairs the nodes of two graphs: the ends that ran alike, then equal ancestries, then outwards from all pairs.

Each pair votes for pairs among its neighbours, and the best candidate is taken next. An edit therefore stops the
growth only where it is, and the cost is near linear.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache
from itertools import product, takewhile

from ...values import paths
from ...values.fingerprint import LEAF, OUTPUT, hashes
from ...values.term_ops import SUM
from ..grouping import grouped
from ..pair import Pair, Side
from .names import Names


class _View:
    """A side during matching, with its names as the new side has them. `partner` fills up as nodes are paired."""

    def __init__(self, side: Side, other: Side, names: Names, *, is_new: bool) -> None:
        self.side, self.other, self.names, self._is_new = side, other, names, is_new
        self.partner: dict[int, int] = {}
        self._free = list(side.labels)
        self._knows_calls = side.recorded and other.recorded
        self.surroundings = cache(self._surroundings)
        self._is_absent = cache(self._is_absent_module)
        self._modules = [self._module(call.path) if self._knows_calls else "" for call in side.graph.calls]
        self.term_ending_at = {node: term.name for term in side.graph.terms for node in term.nodes}
        terms = side.term_of if len(other.terms) > 1 else {}
        self._terms = {op: side.terms[at].name for op, at in terms.items() if at != SUM}

    def _shared(self, mapping: dict[str, str], name: str) -> str | None:
        return name if self._is_new and name in mapping else mapping.get(name)

    def _module(self, path: str) -> str:
        """Those that only this side has all go by the nearest one around them that both have."""
        around = paths.nearest(path, self.names.paths)
        return f"{self._shared(self.names.paths, around)}{'' if around == path else '.?'}"

    def free(self) -> list[int]:
        self._free = [index for index in self._free if index not in self.partner]
        return self._free

    def shared_node(self, paired: int) -> int:
        """Its number on the new side."""
        return paired if self._is_new else self.partner[paired]

    def label(self, index: int) -> Hashable:
        """Only nodes with equal labels can be paired."""
        label = self.side.labels[index]
        return (LEAF, self._shared(self.names.parameters, self.side.nodes[index].name)) if label == LEAF else label

    def look(self, index: int) -> Hashable:
        """The label, and a parameter's shape, which is all that tells it from others if it has no name."""
        node = self.side.nodes[index]
        return self.label(index), node.shape if node.kind == "parameter" else None

    def detail(self, index: int) -> Hashable:
        """The label and the settings. As a key, 2 is 2.0: a spelling is no change."""
        return self.label(index), self.side.core.structural_attrs(index) if self.side.core.exact else ()

    def home(self, index: int) -> tuple[str, str | None]:
        """The module and the term that an op is in, as far as both sides know theirs."""
        return self._modules[self.side.nodes[index].call], self._terms.get(index)

    def ancestries(self, numbers: dict[Hashable, int], *, by_shape: bool) -> dict[int, int]:
        """For each free node, a number for what it is, where it is and all that it takes. Both sides share `numbers`.

        An op that takes a parameter which nothing else takes goes by that alone, so an edit shows only up to there.
        A parameter whose name the other side lacks is like no other, unless it goes `by_shape`.
        """
        core, found = self.side.core, dict[int, int]()
        paired_leaves = self.partner.keys() & core.leaves
        anchors = {leaf for leaf in paired_leaves if core.uses[leaf] == self.other.core.uses[self.partner[leaf]] == 1}
        for index in self.free():
            label, node, sources = core.labels[index], core.nodes[index], self.side.inputs(index)
            if not anchors.isdisjoint(sources):
                sources = list(anchors.intersection(sources))
                if label == "T":
                    anchors.add(index)
            # A paired input goes by the complement of its index, which is negative and so is none of the `numbers`.
            taken = frozenset(found[s] if s in found else ~self.shared_node(s) for s in sources)
            key: Hashable = label, self.home(index), taken, core.slots.get(index)
            if label == LEAF:
                key = node.shape if by_shape or not (node.name and self.other.leaf_named) else object()
            found[index] = numbers.setdefault(key, len(numbers))
        return found

    def weights(self, index: int) -> frozenset[str]:
        """All names of the parameters that an op takes, and that both models have."""
        leaves = [self.side.nodes[leaf] for leaf in self.side.weights(index)]
        shared = (self._shared(self.names.paths, name) for leaf in leaves for name in (leaf.name, *leaf.aliases))
        return frozenset(filter(None, shared))

    def _surroundings(self, index: int) -> set[Hashable]:
        inputs = ((self.look(source), at) for source, _, at in self.side.core.edges(index))
        consumers = map(self.label, self.side.consumers[index])
        return {(self.detail(index), self.look(index)), *inputs, *consumers}

    def is_in_absent_module(self, index: int) -> bool:
        """Is it an op of a module with parameters that the other side lacks, or did not run?"""
        if not any(map(self._is_absent, paths.lineage(self.side.path(index)))):
            return False
        return not any(leaf in self.partner for leaf in self.side.weights(index))

    def takes_from_absent_module(self, index: int) -> bool:
        """Straight, or through one op such as a scaling."""
        sources = self.side.inputs(index)
        behind = [inputs[0] for inputs in map(self.side.inputs, sources) if len(inputs) == 1]
        return any(map(self.is_in_absent_module, sources + behind))

    def _is_absent_module(self, module: str) -> bool:
        if self._knows_calls and self.names.paths.get(module) in self.other.active:
            return False
        held = self.names.own.held.get(module, [])
        return bool(held) and not any(map(self._is_kept, held))

    def _is_kept(self, parameter: str) -> bool:
        """Has the other side this parameter, in a module that ran for all we know?"""
        twin = self.names.paths.get(parameter)
        return twin is not None and (not self._knows_calls or paths.parent(twin) in self.other.active)


_MOST_CANDIDATES = 16  # for one group of like neighbours; a hub's are reached from elsewhere
_SURE = 1_000  # sure pairs all rank the same, and so go in running order: a longer loop then differs at its end
_MOST_VOTES = 50
_AT_HOME = 2 * _MOST_VOTES  # no number of votes takes an op out of its module while it has a candidate there
_ALIKE = 0.1  # at most, for like neighbours. It only breaks ties, as between a weight and a bias without names
_LEAST_TURNS = 3
_MARGIN = 32  # ops beside a difference, among which the order of running may mislead


class _Matcher:
    """With `seek_renames`, parameters of different names may be paired, and so may their modules' ops."""

    def __init__(self, old: Side, new: Side, names: Names, *, seek_renames: bool) -> None:
        self._old, self._new = _View(old, new, names, is_new=False), _View(new, old, names.swapped(), is_new=True)
        self._seek_renames = seek_renames
        self._votes: dict[tuple[int, int], float] = {}
        self._queue: list[tuple[float, int, int]] = []
        self._unspread: list[int] = []
        for name, a in old.leaf_named.items():
            if (b := new.leaf_named.get(names.parameters.get(name, ""))) is not None:
                self._link(a, b)

    def pairs(self) -> dict[int, int]:
        old, new = self._old, self._new
        if old.side.nodes == new.side.nodes and all(a == b for a, b in old.partner.items()):
            return dict(zip(old.side.labels, old.side.labels))  # as in two runs of the same code
        self._pair_ends()
        self._pair_by_ancestry()
        self._pair_by_votes()
        old_foreign, new_foreign = _ops_of_foreign_terms(old), _ops_of_foreign_terms(new)
        return {a: b for a, b in old.partner.items() if a not in old_foreign or b not in new_foreign}

    def _pair_ends(self) -> None:
        """The start and the end that ran alike, which in a large graph with one edit is nearly all."""
        old, new = self._old.side, self._new.side
        uses = ((len(old.consumers[a]), len(new.consumers[b])) for a, b in self._old.partner.items())
        if any(was != now and min(was, now) < _MOST_CANDIDATES for was, now in uses):
            return  # it would pair a module's first calls, which is right only for the turns of a long loop
        lone = {leaf for leaf in old.core.leaves if leaf not in self._old.partner}
        for direction in (1, -1):
            ours = [a for a in self._old.free() if old.labels[a] != LEAF]
            theirs = [b for b in self._new.free() if new.labels[b] != LEAF]
            alike = list(takewhile(self._ran_alike, zip(ours[::direction], theirs[::direction])))
            for a, b in alike[:-_MARGIN]:
                self._link(a, b)
                for leaf, twin in zip(old.core.sources[a], new.core.sources[b]):
                    if leaf in lone and twin is not None and new.labels[twin] == LEAF:
                        self._link(leaf, twin)

    def _ran_alike(self, ops: tuple[int, int]) -> bool:
        """Is each input paired with the other op's, or a leaf of its shape, or an op that lies as far back?"""
        (a, b), old, new = ops, self._old.side.core, self._new.side.core
        if old.labels[a] != new.labels[b]:
            return False
        for source, twin in zip(old.sources[a], new.sources[b]):
            if source is None or twin is None:
                continue
            if source in self._old.partner:
                is_alike = self._old.partner[source] == twin
            elif old.labels[source] == new.labels[twin] == LEAF:
                is_alike = old.nodes[source].shape == new.nodes[twin].shape and self._may_pair(source, twin)
            else:
                is_alike = a - source == b - twin
            if not is_alike:
                return False
        return True

    def _pair_by_ancestry(self) -> None:
        """An op whose ancestry each side has once is paired, and so are its inputs as far as they have the same."""
        old, new, numbers = self._old, self._new, dict[Hashable, int]()
        ours, theirs = (view.ancestries(numbers, by_shape=self._seek_renames) for view in (old, new))
        old_counts, new_counts = Counter(ours.values()), Counter(theirs.values())
        with_ancestry = dict(zip(theirs.values(), theirs))
        candidates = {a: with_ancestry[key] for a, key in ours.items() if old_counts[key] == new_counts[key] == 1}
        for a in reversed(ours):
            b = candidates.get(a)
            if b is None or old.side.labels[a] == LEAF or not self._link(a, b):
                continue
            for source, twin in zip(old.side.core.sources[a], new.side.core.sources[b]):
                if source in ours and twin in theirs and ours[source] == theirs[twin]:
                    candidates.setdefault(source, twin)

    def _pair_by_votes(self) -> None:
        old, new = self._old, self._new
        # All calls of a module look alike from its parameters, so these vote only after what follows the calls.
        self._unspread = [a for a in self._rim() if old.side.labels[a] != LEAF]
        self._seed(_by_weights)
        self._seed(lambda view, index: view.side.labels[index] == OUTPUT or None)
        self._seed(_by_term)
        self._grow()
        takers = {view: view.side.first_takers(view.free(), view.shared_node) for view in (old, new)}
        self._seed(lambda view, index: _by_weights(view, index) and (_by_weights(view, index), takers[view][index]))
        self._grow()
        self._unspread = self._rim()
        self._grow()
        # What is left is cut off by edits on all sides, as in a loop whose every turn was edited.
        self._seed(lambda view, index: (view.look(index), view.home(index)), least=_LEAST_TURNS, most=None)
        self._seed(_by_module, most=None)
        self._grow()
        self._unspread = self._rim()
        self._grow(hubs=True)
        self._seed(_by_shape)

    def _rim(self) -> list[int]:
        """The paired nodes that have a free neighbour."""
        near = (other for index in self._old.free() for other in self._old.side.neighbours(index))
        return [index for index in dict.fromkeys(near) if index in self._old.partner]

    def _may_pair(self, a: int, b: int) -> bool:
        old, new = self._old, self._new
        if old.side.labels[a] == LEAF:
            was, now = old.side.nodes[a], new.side.nodes[b]
            return not (was.name and now.name) or (self._seek_renames and was.shape == now.shape)
        ours, theirs = old.weights(a), new.weights(b)
        if ours and theirs and ours.isdisjoint(theirs):
            return False
        # A DOT file does not name a frozen module, and yet has its ops, without their weights.
        may_be_frozen = not old.names.own.whole and not (old.side.weights(a) and new.side.weights(b))
        return self._seek_renames or may_be_frozen or not (old.is_in_absent_module(a) or new.is_in_absent_module(b))

    def _link(self, a: int, b: int) -> bool:
        """Pair the two, if both are free."""
        are_free = a not in self._old.partner and b not in self._new.partner
        if are_free:
            self._old.partner[a], self._new.partner[b] = b, a
        return are_free

    def _pair(self, a: int, b: int) -> None:
        if a not in self._old.partner and self._may_pair(a, b) and self._link(a, b):
            self._unspread.append(a)

    def _seed(self, key: Callable[[_View, int], Hashable], *, least: int = 1, most: int | None = 1) -> None:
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
        """Spread votes from each new pair, and take the best candidate, until there is none."""
        old, new = self._old.side, self._new.side
        while self._unspread or self._queue:
            if self._unspread:
                a = self._unspread.pop()
                b = self._old.partner[a]
                self._spread(_positions(old, a), _positions(new, b), hubs)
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
            is_hub = len(ours) * len(theirs) > _MOST_CANDIDATES
            if hubs or not is_hub:
                for a, b in zip(ours, theirs) if is_hub else product(ours, theirs):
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
        at_home = old.home(a) == new.home(b)
        rank = min(votes, _MOST_VOTES) + _AT_HOME * at_home
        if not self._is_contradicted(a, b):
            ours, theirs = old.surroundings(a), new.surroundings(b)
            rank += _ALIKE * len(ours & theirs) / len(ours | theirs)
            if at_home and weight >= 1 and ours == theirs:
                rank = _SURE
        # Of two like ops, the one that takes a new module's output came with it, as an adapter's Add does.
        if old.takes_from_absent_module(a) or new.takes_from_absent_module(b):
            rank -= 0.5
        heapq.heappush(self._queue, (-rank, a, b))

    def may_be_crosswise(self, pair: Pair) -> bool:
        """Does the pair show a difference, though both sides have the same ops?"""
        details = [(self._old.detail(a), self._new.detail(b)) for a, b in pair.unlike]
        ours = Counter([*map(self._old.detail, pair.removed), *(was for was, now in details if was != now)])
        theirs = Counter([*map(self._new.detail, pair.added), *(now for was, now in details if was != now)])
        return ours == theirs and bool(ours or pair.rewired)

    def isomorphism(self) -> dict[int, int]:
        """All nodes paired, if the graphs differ only in the order in which they ran; otherwise none."""
        numbers: dict[Hashable, int] = {}
        old, new = _by_context(self._old, numbers), _by_context(self._new, numbers)
        if any(len(nodes) != len(new.get(context, ())) for context, nodes in old.items()):
            return {}
        pairs = {a: b for context, nodes in old.items() for a, b in zip(nodes, new[context])}
        lone = (a for name, a in self._old.side.leaf_named.items() if name not in self._old.names.parameters)
        return pairs if all(self._may_pair(a, pairs[a]) for a in lone) else {}


def _positions(side: Side, index: int) -> dict[int, int]:
    return {source: at for source, _, at in side.core.edges(index)}


def _by_weights(view: _View, index: int) -> Hashable:
    weights = view.weights(index)
    return (view.label(index), weights) if weights else None


def _by_module(view: _View, index: int) -> Hashable:
    """The ops of a recorded module are that module's, whatever became of its neighbours."""
    return (view.label(index), view.home(index)) if view.home(index)[0] else None


def _by_shape(view: _View, index: int) -> Hashable:
    return view.look(index) if view.side.labels[index] == LEAF and not view.side.leaf_named else None


def _by_term(view: _View, index: int) -> Hashable:
    name = view.term_ending_at.get(index)
    return (view.label(index), name) if name else None


def _by_context(view: _View, numbers: dict[Hashable, int]) -> dict[bytes, list[int]]:
    core = view.side.core
    edges = {index: core.edges(index) for index in core.labels}
    context = hashes(edges, lambda index: numbers.setdefault(view.detail(index), len(numbers))).context
    return grouped((context[index], index) for index in core.labels)


def _ops_of_foreign_terms(view: _View) -> set[int]:
    """A term is another if its name and all its first ops are new, even if it ends in a mean as the old one did."""
    side, names = view.side, {term.name for term in view.other.terms}
    foreign: set[int] = set()
    for term, ops in grouped((term, index) for index, term in side.term_of.items() if term != SUM).items():
        first = [op for op in ops if any(side.term_of.get(source) != term for source in side.inputs(op))]
        if side.terms[term].name not in names and view.partner.keys().isdisjoint(first):
            foreign.update(ops)
    return foreign


def match_nodes(old: Side, new: Side, names: Names, *, seek_renames: bool = False) -> Pair:
    matcher = _Matcher(old, new, names, seek_renames=seek_renames)
    pair = Pair(old, new, matcher.pairs())
    if matcher.may_be_crosswise(pair):  # as symmetric parts can be
        return Pair(old, new, matcher.isomorphism() or pair.pairs)
    return pair
