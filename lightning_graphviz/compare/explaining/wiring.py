"""Matched ops that differ: in their inputs, where no op that came or went explains that, or in their attributes."""

from collections.abc import Iterator
from typing import NamedTuple

from ...values.flat_settings import setting_texts
from ...values.opaque import Opaque, opaque
from ...values.term_ops import SUM
from ..changes import Edit, gradient_label, now, ops_text
from ..grouping import grouped, sharing
from ..pair import Rewiring, Side
from .unmatched import Unmatched

_ACCUMULATING = ("Add", "CopySlices", "IndexAdd", "IndexPut", "ScatterAdd")


def running_totals(side: Side) -> set[int]:
    """The ops of chains like `total = 0; total += part`, whose results are each taken only once."""
    totals: set[int] = set()
    for op, sources in side.core.sources.items():
        is_link = side.labels[op] in _ACCUMULATING and len(side.consumers[op]) == 1
        if is_link and (None in sources or not totals.isdisjoint(sources)):
            totals.add(op)
    return totals


class _Switch(NamedTuple):
    taker: int  # a new node
    lost: list[int]  # old nodes
    gained: list[int]  # new nodes


def _untold(here: Unmatched, sources: list[int]) -> list[int]:
    """Without totals, and nodes that came or went and are told of already or hang on nothing that both sides have."""
    rest = (source for source in sources if source not in here.totals and source not in here.owner)
    return [source for source in rest if here.origins(source)]


def _is_the_same_way(old: Unmatched, new: Unmatched, lost: int, gained: int) -> bool:
    """Does the input still come from where it did, by way of ops that came or went?"""
    if lost in old.totals and gained in new.totals:
        return True
    if lost in old.partner and gained in new.partner:
        return False
    owners = (old.owner.get(lost), new.owner.get(gained))
    if any(edit and edit.kind in ("tied", "untied") for edit in owners):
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


def wiring_edits(old: Unmatched, new: Unmatched, *, has_other_terms: bool) -> Iterator[Edit]:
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
            is_a_total = taker in old.totals and twin in new.totals
            if not is_a_total and (_untold(old, rest.lost) or _untold(new, rest.gained)):
                switched.append(rest)
            continue
        # Only one side has an input here. If the other has the argument too, that carries no gradient.
        here, op, sources = (old, taker, rest.lost) if rest.lost else (new, twin, rest.gained)
        sources = _untold(here, sources)
        if len(old.side.core.sources[taker]) == len(new.side.core.sources[twin]) and sources:
            yield _detach(here, op, sources)
        elif matched := [source for source in sources if source in here.partner]:
            switched.append(_Switch(twin, matched, []) if rest.lost else _Switch(twin, [], matched))
    yield from _switches(old, new, switched)


def _detach(here: Unmatched, taker: int, sources: list[int]) -> Edit:
    """The ops that led only there are cut off with it."""
    side, taken = here.side, ops_text(map(here.side.title, sources))
    phrase = f"the input of {side.title(taker)} from {taken} is {now(not here.is_new)} detached (or is data)"
    edit = here.mark(Edit(here.subject([taker]), "rewired", phrase, label=gradient_label(here.is_new)), [taker])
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
        before = ", ".join(map(old.side.title, sorted(new.partner[op] for op in moved)))
        takers, phrase = moved, f"the order {before} → {', '.join(map(new.side.title, moved))}"
    elif len(takers) == 1:
        phrase = f"{new.side.title(takers[0])} takes {_inputs_text(old, lost, gained)}"
    elif are_the_same or _placed(old, lost) == _placed(new, gained):
        phrase = f"{_placed(new, takers)} are wired to each other in another way"
    else:
        phrase = f"{_placed(new, takers)} take {_inputs_text(old, lost, gained)}"
    return new.mark(Edit(new.subject(takers), "rewired", phrase), takers)


def _inputs_text(old: Unmatched, lost: list[int], gained: list[int]) -> str:
    if {old.partner.get(source) for source in lost} == set(gained):
        return "the same inputs in another order"
    before, after = _placed(old, lost), _placed(old.other, gained)
    if before and after:
        return f"{after} in place of {before}"
    return f"{before} no longer" if before else f"{after} as well"


def _placed(here: Unmatched, sources: list[int]) -> str:
    """`Linear (fc1)`, or a parameter's name. One op of a kind is not enough to tell two inputs apart."""
    side, titles = here.side, []
    for source in sources:
        node, module = side.nodes[source], side.path(source)
        if not node.inputs:
            titles.append(node.name or side.title(source))
        else:
            titles.append(f"{side.title(source)} ({module})" if module else side.title(source))
    return ops_text(titles)


_FOLLOW_WIDTH = ("normalized_shape", "hidden_size")
_UNSET = "unset"
# Torch keeps a word such as "mean" as a number. A `mode` is listed under its op.
_WORDS: dict[str, dict[object, str]] = {
    "reduction": {0: "none", 1: "mean", 2: "sum"},
    "interpolation_mode": {0: "bilinear", 1: "nearest", 2: "bicubic"},
    "padding_mode": {0: "zeros", 1: "border", 2: "reflection"},
    "padding_idx": {-1: "none"},
    "EmbeddingBag": {0: "sum", 1: "mean", 2: "max"},
    "Rnn": {0: "RNN with ReLU", 1: "RNN with tanh", 2: "LSTM", 3: "GRU"},
}


def attribute_edits(new: Unmatched, *, resized: bool) -> Iterator[Edit]:
    """`resized` says that parameters changed shape, which is then the cause of some attributes."""
    pair = new.pair
    for a, b in pair.unlike:
        old_attrs, new_attrs = dict(pair.old.core.structural_attrs(a)), dict(pair.new.core.structural_attrs(b))
        if old_attrs == new_attrs:
            continue
        op, changed = pair.new.title(b), []
        has_all = pair.new.core.exact and Opaque.COMPILED not in (pair.old.hidden_by(a), pair.new.hidden_by(b))
        for name in old_attrs | new_attrs:
            before, after = old_attrs.get(name, _UNSET), new_attrs.get(name, _UNSET)
            is_known = has_all or _UNSET not in (before, after)  # a DOT file or a compiler may leave any out
            if before != after and is_known and not (resized and name in _FOLLOW_WIDTH):
                words = _WORDS.get(op if name == "mode" else name, {})
                changed.append(f"{name} {' → '.join(setting_texts([words.get(one, one) for one in (before, after)]))}")
        if changed:
            yield new.mark(Edit(new.subject([b]), "attribute", f"{op} {', '.join(changed)}"), [b])
