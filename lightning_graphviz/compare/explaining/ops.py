"""The ops that no other edit explains: turns of a loop, further calls, skip connections, and single ops."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterator, Set
from operator import attrgetter
from typing import NamedTuple

from ...values import paths
from ...values.fingerprint import LEAF
from ...values.repeats import Stretch, find_repeats
from ...values.term_ops import SUM
from ..changes import ChangeKind, Edit, ops_text
from ..grouping import connected, grouped
from ..pair import Side
from .unmatched import Unmatched

_LEAST_TURNS = 3  # in which a period shows


def loop_edits(here: Unmatched) -> Iterator[Edit]:
    """Free ops that are whole turns of a loop, but for as many as stand for the other side's in that place.

    Three turns may as well be written out, and are left to `call_edits`.
    """
    side, ops = here.side, list[int]()
    for own, others in zip(here.hunks, here.other.hunks):
        nodes, opposite = list(filter(here.is_free, own)), sum(map(here.other.is_free, others))
        if len(nodes) - opposite < 2 or any(side.labels[node] == LEAF for node in nodes):
            continue
        ops = ops or [index for index, label in side.labels.items() if label != LEAF]
        loop = _loop_around(side, ops, nodes)
        if loop is None:
            continue
        body = {_token(side, op) for op in ops[loop.start : loop.start + loop.period]}
        extra = [node for node in nodes if _token(side, node) in body][opposite:]
        if len(extra) < max(loop.period - 1, 1) or len(body - {_token(side, node) for node in extra}) > 1:
            continue
        more = max(round(len(extra) / loop.period), 1)
        turns = _times_called(here, extra, more) or _all_turns(side, ops, loop)
        if turns > max(more, _LEAST_TURNS) and _is_chained(here, extra, body):
            phrase = f"the loop runs {here.arrow(turns, turns - more)} times"
            yield here.give(Edit(here.subject(extra), "loop", phrase), extra)


def _token(side: Side, op: int) -> str:
    """Layers that look alike are no turns of a loop unless they have the same parameters."""
    return " ".join([side.labels[op], *(side.nodes[leaf].name for leaf in side.weights(op))])


def _loop_around(side: Side, ops: list[int], nodes: list[int]) -> Stretch | None:
    """Only as much of it as is needed to see its period."""
    middle, reach = bisect_left(ops, nodes[len(nodes) // 2]), (_LEAST_TURNS + 1) * (len(nodes) + 1)
    start = max(middle - reach, 0)
    for loop in find_repeats([_token(side, op) for op in ops[start : middle + reach]]):
        if loop.turns >= _LEAST_TURNS and loop.start <= middle - start < loop.stop:
            return Stretch(start + loop.start, start + loop.stop, loop.period)
    return None


def _all_turns(side: Side, ops: list[int], loop: Stretch) -> int:
    start, stop, period = loop
    while start > 0 and _token(side, ops[start - 1]) == _token(side, ops[start - 1 + period]):
        start -= 1
    while stop < len(ops) and _token(side, ops[stop]) == _token(side, ops[stop - period]):
        stop += 1
    return round((stop - start) / period)


def _times_called(here: Unmatched, extra: list[int], more: int) -> int:
    """A module's calls are surer than the count of equal turns, of which the first may look different."""
    module = Counter(map(here.side.path, extra)).most_common(1)[0][0]
    own, other = here.side.times_called[module], here.other.side.times_called[here.names.paths.get(module, module)]
    return own if own - other == more else 0


def _is_chained(here: Unmatched, extra: list[int], body: set[str]) -> bool:
    """Do layers take what another turn made? Or else a network is called side by side, on other inputs."""
    side, layers = here.side, list(filter(here.side.weights, extra))
    turns = {op for own in extra for op in side.neighbours(own) if op in here.partner and _token(side, op) in body}
    if any(side.weights(taker) for own in extra for taker in turns.intersection(side.consumers[own])):
        return True
    earlier = set(map(here.shared_node, turns))
    return not layers or any(not earlier.isdisjoint(here.origins(op)) for op in layers)


def _ops_by_call(side: Side) -> dict[int, list[int]]:
    """The ops of each module call, with those of the calls in it."""
    ops: dict[int, list[int]] = {}
    for index, label in side.labels.items():
        call = 0 if label == LEAF else side.call(index)
        while call:
            ops.setdefault(call, []).append(index)
            call = side.calls[call].parent
    return ops


def _further_calls(here: Unmatched) -> dict[str, dict[str, list[int]]]:
    """By both counts, the modules that the other side calls less often, with the ops of their further calls."""
    side, other = here.side, here.other.side
    ops = _ops_by_call(side)
    their_counts = Counter(other.calls[call].path for call in _ops_by_call(other))
    found: dict[str, dict[str, list[int]]] = {}
    for module, calls in grouped((side.calls[call].path, call) for call in ops).items():
        fewer = their_counts[here.names.paths.get(module, module)]
        further = [call for call in calls if here.partner.keys().isdisjoint(ops[call])]
        if fewer and further and fewer + len(further) == len(calls):
            free = [op for call in further for op in ops[call] if here.is_free(op)]
            found.setdefault(here.arrow(len(calls), fewer), {})[module] = free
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
    for counts, modules in _further_calls(here).items():
        ops = {op for own in modules.values() for op in own}
        if any(map(here.side.weights, ops)):
            phrase, label = f"calls that reach the loss {counts}", f"this call is {'new' if here.is_new else 'gone'}"
            edit = Edit(_network(here, modules.keys()), "loop", phrase, label=label)
            yield here.give(edit, sorted(_between(here, ops)))


def _network(here: Unmatched, modules: Set[str]) -> str:
    """The outermost of the modules. The model's own calls are not recorded, so its layers stand for it."""
    layers = here.side.active.intersection(here.names.own.members(""), here.names.own.held)
    if layers and layers <= modules:
        return "model"
    outermost = (module for module in modules if modules.isdisjoint(paths.lineage(paths.parent(module))))
    return paths.summary(map(here.new_name, outermost))


def _place(here: Unmatched, nodes: list[int]) -> Hashable:
    """The matched nodes that these lie between."""
    return max((origin for node in nodes for origin in here.origins(node)), default=None), here.first_taker[nodes[-1]]


def _skips(here: Unmatched) -> Iterator[int]:
    """The free ops that add a tensor to something computed from that tensor."""
    side = here.side
    adds = {}
    for op in here.free():
        if side.labels[op] == "Add" and len(set(side.inputs(op))) == 2:
            start, end = sorted(side.inputs(op))
            # If all between the two came or went as well, the Add is part of a formula, as of GELU.
            if here.origins(start) != here.origins(end) and side.labels[start] != LEAF:
                adds[op] = start, end
    if not adds:
        return
    # A search from each would take quadratic time, so one pass carries a bit for each tensor.
    bits = {start: 1 << at for at, (start, _) in enumerate(adds.values())}
    for node in side.labels:
        for source in side.inputs(node):
            if source in bits:
                bits[node] = bits.get(node, 0) | bits[source]
    yield from (op for op, (start, end) in adds.items() if bits.get(end, 0) & bits[start] == bits[start])


def _skip_edits(here: Unmatched, rejoined: Set[Hashable]) -> Iterator[Edit]:
    phrase = "skip connection added (Add added)" if here.is_new else "skip connection lost (Add removed)"
    for op in _skips(here):
        module = here.side.path(op)
        is_of_another_class = module in here.names.own.kinds and here.names.is_another_module(module)
        if _place(here, [op]) not in rejoined and not (module and is_of_another_class):
            yield here.give(Edit(here.subject([op]), here.verb, phrase), [op])


class _Piece(NamedTuple):
    """Free nodes of one module call that touch each other."""

    nodes: list[int]
    place: Hashable
    module: str
    titles: str
    term: str  # that it lies in, or whose weight it is


def _pieces(here: Unmatched) -> Iterator[_Piece]:
    side, free = here.side, here.free()
    edges = ((node, source) for node in free for source in side.inputs(node) if here.is_free(source))
    for nodes in map(sorted, connected(free, (edge for edge in edges if side.call(edge[0]) == side.call(edge[1])))):
        last = nodes[-1]
        while side.term_of.get(last) == SUM and len(side.inputs(last)) == 1:
            (last,) = side.inputs(last)
        at = side.term_of.get(last, SUM)
        term = "" if at == SUM else side.terms[at].name
        yield _Piece(nodes, _place(here, nodes), here.subject(nodes), ops_text(side.titles(nodes)), term)


def _replacements(removed: list[_Piece], added: list[_Piece]) -> dict[int, int]:
    """Pieces in the same place stand for each other if they are of one module, or else if they are equally many."""
    found: dict[int, int] = {}
    for key in (attrgetter("place", "module"), attrgetter("place")):
        taken = set(found.values())
        ours = grouped((key(piece), at) for at, piece in enumerate(removed) if at not in found)
        theirs = grouped((key(piece), at) for at, piece in enumerate(added) if at not in taken)
        for shared, group in ours.items():
            if len(group) == len(theirs.get(shared, ())):
                found.update(zip(group, theirs[shared]))
    return found


def _unseen_counterpart(here: Unmatched, piece: _Piece) -> str:
    """The class of a module that the other side has in the piece's place, and whose ops it does not show."""
    names, other, path = here.names, here.other.side, here.side.path(piece.nodes[0])
    twin = names.paths.get(path, "")
    kind = names.other.kinds.get(twin, "")
    is_unseen = other.recorded and twin not in other.active and twin not in names.other.held
    return kind if is_unseen and kind not in (names.own.kinds.get(path), "Identity") else ""


def _ops_edit(module: str, before: str, after: str, term: str) -> Edit:
    where = f" in the term {term}" if term else ""
    if before and after:
        return Edit(module, "replaced", f"{before} → {after}{where}")
    kind: ChangeKind = "added" if after else "removed"
    return Edit(module, kind, f"{before or after} {kind}{where}")


def op_edits(old: Unmatched, new: Unmatched) -> Iterator[Edit]:
    joins = [{_place(here, [op]) for op in here.free() if len(here.side.inputs(op)) > 1} for here in (old, new)]
    rejoined = joins[0] & joins[1]  # no skip came or went where both sides join the same two, each in its way
    yield from _skip_edits(old, rejoined)
    yield from _skip_edits(new, rejoined)
    removed, added = list(_pieces(old)), list(_pieces(new))
    replacements = _replacements(removed, added)
    for at, was in enumerate(removed):
        if at in replacements:
            piece = added[replacements[at]]
            edit = _ops_edit(piece.module, was.titles, piece.titles, was.term if was.term == piece.term else "")
            yield new.give(old.give(edit, was.nodes), piece.nodes)
        else:
            yield old.give(_ops_edit(was.module, was.titles, _unseen_counterpart(old, was), was.term), was.nodes)
    for piece in added:
        if new.is_free(piece.nodes[0]):
            edit = _ops_edit(piece.module, _unseen_counterpart(new, piece), piece.titles, piece.term)
            yield new.give(edit, piece.nodes)
