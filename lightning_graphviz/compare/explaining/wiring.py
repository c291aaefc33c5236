"""Matched ops that differ: in their inputs, where no op that came or went explains that, or in their attributes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...values.opaque import Opaque, opaque
from ...values.term_ops import SUM
from ..edits import Attribute, Attributes, Detach, Edit, Inputs, LossTerm, Precision, Reordering, TermGradient, Tie
from ..grouping import grouped, sharing
from ..pair import Pair, Rewiring
from .unmatched import Unmatched


class _Switch(NamedTuple):
    taker: int  # a new node
    lost: list[int]  # old nodes
    gained: list[int]  # new nodes


def _is_explained_alone(here: Unmatched, source: int) -> bool:
    """It hangs on nothing that both sides have, or it is told of already."""
    return source not in here.partner and (source in here.owner or not here.origins(source))


def _is_the_same_way(old: Unmatched, new: Unmatched, lost: int, gained: int) -> bool:
    """Does the input still come from where it did, by way of ops that came or went?"""
    if lost in old.partner and gained in new.partner:
        return False
    owners = (old.owner.get(lost), new.owner.get(gained))
    if any(edit and isinstance(edit.what, Tie) for edit in owners):
        return True
    ours, theirs = old.origins(lost), new.origins(gained)
    return not ours.isdisjoint(theirs) or not (ours or theirs)


def _unexplained(old: Unmatched, new: Unmatched, taker: int, rewiring: Rewiring) -> _Switch:
    waiting = grouped((at, source) for source, _, at in rewiring.gained)
    lost = []
    for source, _, at in rewiring.lost:
        # Unordered arguments are two; in a DOT file they may be many, and are then tried in their order.
        twin = next((other for other in waiting.get(at, ())[:2] if _is_the_same_way(old, new, source, other)), None)
        if twin is None:
            lost.append(source)
        else:
            waiting[at].remove(twin)
    gained = [source for sources in waiting.values() for source in sources]
    return _Switch(old.partner[taker], lost, gained)


def wiring_edits(old: Unmatched, new: Unmatched) -> Iterator[Edit]:
    owners = {*old.owner.values(), *new.owner.values()}
    has_other_terms = any(isinstance(edit.what, (LossTerm, TermGradient)) for edit in owners)
    switched = []
    for taker, rewiring in old.pair.rewired.items():
        twin = old.partner[taker]
        if has_other_terms and SUM in (old.side.term_of.get(taker), new.side.term_of.get(twin)):
            continue
        rest = _unexplained(old, new, taker, rewiring)
        is_reordered = {old.partner.get(source) for source in rest.lost} == set(rest.gained)
        if is_reordered and opaque(old.side.nodes[taker]) is Opaque.COMPILED:
            continue  # the compiler chooses the order of its inputs and outputs
        if rest.lost and rest.gained:
            if not (_all_explained(old, rest.lost) and _all_explained(new, rest.gained)):
                switched.append(rest)
            continue
        here, op, sources = (old, taker, rest.lost) if rest.lost else (new, twin, rest.gained)
        sources = [source for source in sources if not _is_explained_alone(here, source)]
        if len(old.side.core.sources[taker]) == len(new.side.core.sources[twin]) and sources:
            yield _detach(here, op, sources)
        elif matched := [source for source in sources if source in here.partner]:
            switched.append(_Switch(twin, matched, []) if rest.lost else _Switch(twin, [], matched))
    yield from _switches(old, new, switched)


def _all_explained(here: Unmatched, sources: list[int]) -> bool:
    return all(_is_explained_alone(here, source) for source in sources)


def _detach(here: Unmatched, taker: int, sources: list[int]) -> Edit:
    """The ops that led only there are cut off with it."""
    side = here.side
    what = Detach(not here.is_new, side.title(taker), tuple(map(side.title, sources)))
    edit = here.mark(Edit(here.subject([taker]), what), [taker])
    pending = list(sources)
    while pending:
        node = pending.pop()
        if here.is_free(node) and all(c == taker or here.owner.get(c) is edit for c in side.consumers[node]):
            here.give(edit, [node])
            pending += side.inputs(node)
    return edit


def _switches(old: Unmatched, new: Unmatched, switched: list[_Switch]) -> Iterator[Edit]:
    """Ops that pass their inputs round are one edit."""
    sources = []
    for taker, lost, gained in switched:
        sources += [(taker, old.partner[source]) for source in lost if source in old.partner]
        sources += [(taker, source) for source in gained if source in new.partner]
    by_taker = {one.taker: one for one in switched}
    for takers in sharing(by_taker, sources):
        yield _switch(old, new, [by_taker[taker] for taker in takers])


def _switch(old: Unmatched, new: Unmatched, group: list[_Switch]) -> Edit:
    takers = sorted(one.taker for one in group)
    lost = sorted({source for one in group for source in one.lost})
    gained = sorted({source for one in group for source in one.gained})
    are_the_same = {old.partner.get(source) for source in lost} == set(gained)
    if are_the_same and len(moved := [op for op in takers if op in gained]) > 1:
        before = tuple(map(old.side.title, sorted(new.partner[op] for op in moved)))
        return new.mark(Edit(new.subject(moved), Reordering(before, tuple(map(new.side.title, moved)))), moved)
    subject, titles = new.subject(takers), tuple(map(new.side.title, takers))
    if len(takers) > 1:
        titles = _placed(new, takers)
    if are_the_same:
        return new.mark(Edit(subject, Inputs(titles)), takers)
    return new.mark(Edit(subject, Inputs(titles, _placed(old, lost), _placed(new, gained))), takers)


def _placed(here: Unmatched, sources: list[int]) -> tuple[str, ...]:
    """`Linear (fc1)`, or a parameter's name. One op of a kind is not enough to tell two inputs apart."""
    side, titles = here.side, []
    for source in sources:
        node, module = side.nodes[source], side.path(source)
        if not node.inputs:
            titles.append(node.name or side.title(source))
        else:
            titles.append(f"{side.title(source)} ({module})" if module else side.title(source))
    return tuple(titles)


_FOLLOW_WIDTH = ("normalized_shape", "hidden_size")
_UNSET = "unset"


def attribute_edits(new: Unmatched, *, resized: bool) -> Iterator[Edit]:
    """`resized` says that parameters changed shape, which is then the cause of some attributes."""
    pair, exact = new.pair, new.side.core.exact
    suspects = pair.unchecked if exact else [a for a, _ in pair.unlike]
    for a in suspects:
        b = pair.pairs[a]
        was, now = dict(pair.old.core.structural_attrs(a)), dict(pair.new.core.structural_attrs(b))
        changed = []
        has_all = exact and Opaque.COMPILED not in (pair.old.hidden_by(a), pair.new.hidden_by(b))
        for name in was | now:
            before, after = was.get(name, _UNSET), now.get(name, _UNSET)
            is_known = has_all or (name in was and name in now)  # a DOT file or a compiler may leave any out
            if before != after and is_known and not (resized and name in _FOLLOW_WIDTH):
                changed.append(Attribute(name, before, after))
        if changed:
            yield new.mark(Edit(new.subject([b]), Attributes(pair.new.title(b), tuple(changed))), [b])


def precision_edits(pairs: Sequence[Pair], more_casts: int) -> Iterator[Edit]:
    """One for all casts."""
    exact = [pair for pair in pairs if pair.is_on_both_sides and pair.old.core.exact]
    before = tuple(sorted({dtype for pair in exact for dtype in pair.old.core.dtypes}))
    after = tuple(sorted({dtype for pair in exact for dtype in pair.new.core.dtypes}))
    if before != after and before and after:
        yield Edit("precision", Precision(before, after, more_casts))
    elif exact and more_casts:
        yield Edit("precision", Precision(after, after, more_casts))
