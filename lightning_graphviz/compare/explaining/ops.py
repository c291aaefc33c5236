"""The ops that no other edit explains: turns of a loop, further calls, skip connections, and single ops."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Set
from dataclasses import dataclass
from functools import cached_property

from ...values import paths
from ...values.fingerprint import LEAF
from ...values.ops import ACTIVATIONS
from ...values.repeats import Stretch, find_repeats
from ...values.term_ops import SUM
from ..edits import CallCount, Edit, LoopLength, LossTerm, Ops, SkipConnection
from ..grouping import connected, grouped
from ..pair import Side
from .unmatched import Unmatched

_LEAST_TURNS = 3


class _Loops:
    """The loops of one side."""

    def __init__(self, here: Unmatched) -> None:
        self._here, self._side = here, here.side

    @cached_property
    def _ops(self) -> list[int]:
        return [index for index, label in self._side.labels.items() if label != LEAF]

    @cached_property
    def _labels(self) -> list[str]:
        return list(map(self._label, self._ops))

    def _label(self, op: int) -> str:
        """Layers that look alike are no turns of a loop unless they have the same parameters."""
        side = self._side
        return " ".join([side.labels[op], *(side.nodes[leaf].name for leaf in side.weights(op))])

    def _loop_around(self, nodes: list[int]) -> Stretch | None:
        """Only as much of it as is needed to see its period."""
        middle, reach = bisect_left(self._ops, nodes[len(nodes) // 2]), (_LEAST_TURNS + 1) * (len(nodes) + 1)
        start = max(middle - reach, 0)
        for loop in find_repeats(self._labels[start : middle + reach]):
            if loop.turns >= _LEAST_TURNS and loop.start <= middle - start < loop.stop:
                return Stretch(start + loop.start, start + loop.stop, loop.period)
        return None

    def _whole(self, loop: Stretch) -> Stretch:
        labels, (start, stop, period) = self._labels, loop
        while start > 0 and labels[start - 1] == labels[start - 1 + period]:
            start -= 1
        while stop < len(labels) and labels[stop] == labels[stop - period]:
            stop += 1
        return Stretch(start, stop, period)

    @cached_property
    def _times_called(self) -> tuple[Counter[str], Counter[str]]:
        """On this side, and on the other."""
        own, other = (Counter(call.path for call in side.graph.calls) for side in (self._side, self._here.other.side))
        return own, other

    def extra_turns(self, nodes: list[int], opposite: int) -> Edit | None:
        """Are these free nodes whole turns of a loop, but for as many as stand for the `opposite` side's?"""
        labels = self._side.labels
        if len(nodes) - opposite < 2 or any(labels[node] == LEAF for node in nodes):
            return None
        loop = self._loop_around(nodes)
        if loop is None:
            return None
        body = set(self._labels[loop.start : loop.start + loop.period])
        turns = [node for node in nodes if self._label(node) in body][opposite:]
        if len(turns) < max(loop.period - 1, 1) or len(body.difference(map(self._label, turns))) > 1:
            return None
        more = max(round(len(turns) / loop.period), 1)
        longer = self._turns(loop, turns, more)
        if longer <= more:
            return None
        what = LoopLength(longer - more, longer) if self._here.is_new else LoopLength(longer, longer - more)
        return self._here.give(Edit(self._here.subject(turns), what), turns)

    def _turns(self, loop: Stretch, extra: list[int], more: int) -> int:
        """A module's calls are surer than the count of equal turns, of which the first may look different."""
        if self._side.recorded and self._here.other.side.recorded:
            module = Counter(map(self._side.path, extra)).most_common(1)[0][0]
            own, other = self._times_called
            if own[module] - other[self._here.names.paths.get(module, module)] == more:
                return own[module]
        whole = self._whole(loop)
        return round((whole.stop - whole.start) / whole.period)


def loop_edits(old: Unmatched, new: Unmatched) -> Iterator[Edit]:
    old_loops, new_loops = _Loops(old), _Loops(new)
    for hunk in old.pair.hunks:
        owners = [*map(old.owner.get, hunk.removed), *map(new.owner.get, hunk.added)]
        if any(edit and isinstance(edit.what, LossTerm) for edit in owners):
            continue  # the turns of a loop share their terms
        removed, added = list(filter(old.is_free, hunk.removed)), list(filter(new.is_free, hunk.added))
        if edit := old_loops.extra_turns(removed, len(added)) or new_loops.extra_turns(added, len(removed)):
            yield edit


def _ops_by_call(side: Side) -> dict[int, list[int]]:
    """The ops of each module call, with those of the calls in it."""
    ops: dict[int, list[int]] = {}
    for index, label in side.labels.items():
        call = 0 if label == LEAF else side.call(index)
        while call:
            ops.setdefault(call, []).append(index)
            call = side.calls.calls[call].parent
    return ops


def _further_calls(here: Unmatched) -> dict[CallCount, dict[str, list[int]]]:
    """Modules that the other side calls too, but less often, each with the ops of its calls that have no partner."""
    side, other = here.side, here.other.side
    ops = _ops_by_call(side)
    their_counts = Counter(other.calls.calls[call].path for call in _ops_by_call(other))
    found: dict[CallCount, dict[str, list[int]]] = {}
    for module, calls in grouped((side.calls.calls[call].path, call) for call in ops).items():
        fewer = their_counts[here.names.paths.get(module, module)]
        further = [call for call in calls if here.partner.keys().isdisjoint(ops[call])]
        if fewer and further and fewer + len(further) == len(calls):
            what = CallCount(fewer, len(calls)) if here.is_new else CallCount(len(calls), fewer)
            found.setdefault(what, {})[module] = [op for call in further for op in ops[call] if here.is_free(op)]
    return found


def _between(here: Unmatched, ops: set[int]) -> set[int]:
    """The ops, and the free ones on the way from one of them to another."""
    after, between = set(ops), set(ops)
    for node in here.free():
        if not after.isdisjoint(here.side.inputs(node)):
            after.add(node)
    for node in sorted(after, reverse=True):
        if not between.isdisjoint(here.side.consumers[node]):
            between.add(node)
    return between


def call_edits(here: Unmatched) -> Iterator[Edit]:
    """A network that is called once more has no more layers. A shared activation is better told as its op."""
    if not any(map(here.side.weights, here.free())):
        return
    for what, modules in _further_calls(here).items():
        ops = {op for own in modules.values() for op in own}
        if any(map(here.side.weights, ops)):
            yield here.give(Edit(_network(here, modules.keys()), what), sorted(_between(here, ops)))


def _network(here: Unmatched, modules: Set[str]) -> str:
    """The outermost of the modules. The model's own calls are not recorded, so its layers stand for it."""
    layers = here.side.active.intersection(here.names.own.members(""), here.names.own.held)
    if layers and layers <= modules:
        return "model"
    outermost = (module for module in modules if modules.isdisjoint(paths.lineage(paths.parent(module))))
    return paths.summary(map(here.new_name, outermost))


@dataclass(eq=False)
class _Piece:
    """Free nodes of one module call that touch each other."""

    here: Unmatched
    nodes: list[int]

    @property
    def place(self) -> Hashable:
        """The matched nodes that it lies between."""
        origins = [origin for node in self.nodes for origin in self.here.origins(node)]
        return max(origins, default=None), self.here.first_taker[self.nodes[-1]]

    @property
    def module(self) -> str:
        return self.here.subject(self.nodes)

    @property
    def sort(self) -> str:
        side = self.here.side
        if any(len(side.inputs(node)) > 1 for node in self.nodes):
            return "join"
        return "activation" if all(side.labels[node] in ACTIVATIONS for node in self.nodes) else "other"

    @property
    def titles(self) -> tuple[str, ...]:
        return self.here.side.titles(self.nodes)

    @property
    def term(self) -> str:
        """The name of the term that it lies in, or whose weight it is."""
        side, node = self.here.side, self.nodes[-1]
        while side.term_of.get(node) == SUM and len(side.inputs(node)) == 1:
            (node,) = side.inputs(node)
        at = side.term_of.get(node, SUM)
        return "" if at == SUM else side.terms[at].name


# Ever weaker signs that two pieces in the same place stand for each other.
_SIGNS: list[Callable[[_Piece], Hashable]] = [
    lambda piece: (piece.sort, piece.module),
    lambda piece: piece.sort,
    lambda piece: piece.module,
    lambda piece: None,
]


def _joins(here: Unmatched) -> list[int]:
    return [op for op in here.free() if len(here.side.inputs(op)) > 1]


def _skip_edits(here: Unmatched, joins: list[int], other_joins: list[int]) -> Iterator[Edit]:
    """Not where the other side joins the same two in another way."""
    other, skips = here.other, _SkipFinder(here.side)
    replaced = {_Piece(other, [op]).place for op in other_joins}
    for op in joins:
        if _Piece(here, [op]).place not in replaced and skips.is_skip(op):
            yield here.give(Edit(here.subject([op]), SkipConnection(came=here.is_new)), [op])


def _pieces(here: Unmatched) -> list[_Piece]:
    side, free = here.side, here.free()
    links = (
        (node, source)
        for node in free
        for source in side.inputs(node)
        if here.is_free(source) and side.call(source) == side.call(node)
    )
    return [_Piece(here, sorted(nodes)) for nodes in connected(free, links)]


def _replacements(removed: list[_Piece], added: list[_Piece]) -> dict[_Piece, _Piece]:
    found: dict[_Piece, _Piece] = {}
    for sign in _SIGNS:
        taken = set(found.values())
        ours = grouped(((piece.place, sign(piece)), piece) for piece in removed if piece not in found)
        theirs = grouped(((piece.place, sign(piece)), piece) for piece in added if piece not in taken)
        for key, pieces in ours.items():
            if len(pieces) == len(theirs.get(key, ())):
                found.update(zip(pieces, theirs[key]))
    return found


def _unseen_counterpart(piece: _Piece) -> tuple[str, ...]:
    """The class of a module that the other side has in the piece's place, and whose ops it does not show."""
    names, other = piece.here.names, piece.here.other.side
    path = piece.here.side.path(piece.nodes[0])
    twin = names.paths.get(path, "")
    kind = names.other.kinds.get(twin)
    is_unseen = other.recorded and twin not in other.active and twin not in names.other.held
    return (kind,) if is_unseen and kind and kind not in (names.own.kinds.get(path), "Identity") else ()


def _alone(piece: _Piece) -> Edit:
    own, other = piece.titles, _unseen_counterpart(piece)
    what = Ops(other, own, piece.term) if piece.here.is_new else Ops(own, other, piece.term)
    return piece.here.give(Edit(piece.module, what), piece.nodes)


def op_edits(old: Unmatched, new: Unmatched) -> Iterator[Edit]:
    old_joins, new_joins = _joins(old), _joins(new)
    yield from _skip_edits(old, old_joins, new_joins)
    yield from _skip_edits(new, new_joins, old_joins)
    removed, added = _pieces(old), _pieces(new)
    replacements = _replacements(removed, added)
    for was in removed:
        if now := replacements.get(was):
            edit = Edit(now.module, Ops(was.titles, now.titles, now.term if now.term == was.term else ""))
            yield new.give(old.give(edit, was.nodes), now.nodes)
        else:
            yield _alone(was)
    yield from (_alone(piece) for piece in added if new.is_free(piece.nodes[0]))


_NEAR = 64  # nodes, among which a search is quicker than building the tree
_ROOT = -1


class _SkipFinder:
    def __init__(self, side: Side) -> None:
        self._side = side

    def is_skip(self, op: int) -> bool:
        """Does it add a tensor to something computed from that tensor?"""
        inputs = self._side.inputs(op)
        return self._side.labels[op] == "Add" and len(inputs) == 2 and self._feeds(*sorted(inputs))

    def _feeds(self, start: int, end: int) -> bool:
        """The usual answers need no search, as a skip may span the whole graph."""
        side = self._side
        if start == end or side.labels[start] == LEAF or side.consumers[start][0] > end:
            return False
        if end - start > _NEAR and self._subtrees[end].start in self._subtrees[start]:
            return True
        seen, stack = set[int](), [end]
        while stack and start not in seen:
            fresh = {source for source in side.inputs(stack.pop()) if source >= start} - seen
            seen |= fresh
            stack += fresh
        return start in seen

    @cached_property
    def _subtrees(self) -> dict[int, range]:
        """In the tree that hangs each node under its deepest input, the preorder numbers of each subtree."""
        side = self._side
        parents: dict[int, int] = {}
        depths = {_ROOT: 0}
        for index in side.labels:
            ops = (source for source in side.inputs(index) if side.labels[source] != LEAF)
            parents[index] = max(ops, key=depths.__getitem__, default=_ROOT)
            depths[index] = depths[parents[index]] + 1
        sizes = Counter(parents.keys())
        for index in reversed(parents):
            sizes[parents[index]] += sizes[index]
        subtrees, next_number = {}, {_ROOT: 0}
        for index, above in parents.items():
            subtrees[index] = range(next_number[above], next_number[above] + sizes[index])
            next_number[above] += sizes[index]
            next_number[index] = subtrees[index].start + 1
        return subtrees
