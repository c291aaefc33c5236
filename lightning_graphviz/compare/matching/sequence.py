"""Pairs, quickly, the long stretches in which two graphs ran the same ops on the same inputs.

What lies near a difference is left free, for the slower matching by neighbours.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...values.fingerprint import Core
from ..pair import Side

_MARGIN = 32  # nodes on each side of a difference, among which the order of running may mislead
_PIECE = 64  # nodes that are checked together, and kept or dropped together
_GRAM = 8  # equal nodes in a row, which show that a difference is over
_UNALIGNED = -1


class _Window(NamedTuple):
    """Old nodes, and as many new ones that have the same labels."""

    old: list[int]
    new: list[int]
    margin: int  # at each end


def _rising(pairs: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The longest chain in which the second numbers rise, as the first do."""
    ends: list[int] = []  # the least second number that ends a chain of each length
    lengths = []
    for _, second in pairs:
        length = bisect_left(ends, second)
        ends[length : length + 1] = [second]
        lengths.append(length)
    longest, wanted = [], len(ends) - 1
    for pair, length in zip(reversed(pairs), reversed(lengths)):
        if length == wanted:
            longest.append(pair)
            wanted -= 1
    return longest[::-1]


def _next_agreement(old: Sequence[Hashable], new: Sequence[Hashable], i: int, j: int) -> tuple[int, int]:
    """The nearest positions from `i` and `j` on at which the two agree again; or their ends."""
    seen_old: dict[Hashable, int] = {}
    seen_new: dict[Hashable, int] = {}
    for step in range(max(len(old) - i, len(new) - j) - _GRAM + 1):
        ours, theirs = tuple(old[i + step : i + step + _GRAM]), tuple(new[j + step : j + step + _GRAM])
        seen_old.setdefault(ours, i + step)
        seen_new.setdefault(theirs, j + step)
        if ours in seen_new:
            return i + step, seen_new[ours]
        if theirs in seen_old:
            return seen_old[theirs], j + step
    return len(old), len(new)


def _equal_runs(old: Sequence[Hashable], new: Sequence[Hashable]) -> Iterator[tuple[int, int, int]]:
    """Where each long one starts in the two sequences, and its length."""
    i = j = 0
    while i < len(old) and j < len(new):
        length, most = 0, min(len(old) - i, len(new) - j)
        while length < most and old[i + length] == new[j + length]:
            length += 1
        if length > 2 * _MARGIN:
            yield i, j, length
        i, j = _next_agreement(old, new, i + length, j + length)


def _stretches(old: Side, new: Side, leaves: Mapping[int, int]) -> Iterator[_Window]:
    """Paired leaves are anchors, between which the runs are sought."""
    old_order, new_order = sorted(old.labels), sorted(new.labels)
    old_tokens, new_tokens = [old.labels[a] for a in old_order], [new.labels[b] for b in new_order]
    anchors = _rising([(bisect_left(old_order, a), bisect_left(new_order, b)) for a, b in sorted(leaves.items())])
    i = j = 0
    for old_stop, new_stop in (*anchors, (len(old_order), len(new_order))):
        ours, theirs = old_tokens[i:old_stop], new_tokens[j:new_stop]
        if ours != theirs:
            for a, b, length in _equal_runs(ours, theirs):
                yield _Window(old_order[i + a : i + a + length], new_order[j + b : j + b + length], _MARGIN)
        elif ours:
            yield _Window(old_order[i:old_stop], new_order[j:new_stop], 0)
        i, j = old_stop + 1, new_stop + 1


def _alignment(old: Side, new: Side, stretches: list[_Window], leaves: Mapping[int, int]) -> dict[int, int]:
    """The likely partners of old nodes. Leaves go by their names, and by their places only if they have none."""
    aligned: dict[int, int] = {}
    for stretch in stretches:
        aligned.update(zip(stretch.old, stretch.new))
    taken = set(leaves.values())
    for leaf in old.core.leaves:
        twin = aligned.get(leaf)
        if twin is not None and (twin in taken or (old.nodes[leaf].name and new.nodes[twin].name)):
            del aligned[leaf]
    return aligned | dict(leaves)


def _is_twin(old: Core, new: Core, a: int, b: int, aligned: Mapping[int, int]) -> bool:
    """Does `b` take the partners of the inputs of `a`, and have its settings?"""
    expected = [None if source is None else aligned.get(source, _UNALIGNED) for source in old.sources[a]]
    if aligned.get(a) != b or tuple(expected) != new.sources[b] or old.slots.get(a) != new.slots.get(b):
        return False
    return old.nodes[a].attrs == new.nodes[b].attrs or old.structural_attrs(a) == new.structural_attrs(b)


def pair_in_sequence(old: Side, new: Side, leaves: Mapping[int, int]) -> dict[int, int]:
    """`leaves` are paired already, and are part of the result."""
    if all(leaf == twin for leaf, twin in leaves.items()) and old.nodes == new.nodes:
        return dict(zip(old.labels, old.labels))  # as in two runs of the same code
    stretches = list(_stretches(old, new, leaves))
    aligned = _alignment(old, new, stretches, leaves)
    pairs = dict(leaves)
    for ours, theirs, margin in stretches:
        inner = list(zip(ours, theirs))[margin : len(ours) - margin]
        for start in range(0, len(inner), _PIECE):
            piece = inner[start : start + _PIECE]
            if all(_is_twin(old.core, new.core, a, b, aligned) for a, b in piece):
                pairs.update(piece)
    # Where a checked op takes a leaf, its partner takes that leaf's twin.
    for leaf in old.core.leaves:
        if leaf not in pairs and leaf in aligned and any(op in pairs for op in old.consumers[leaf]):
            pairs[leaf] = aligned[leaf]
    return pairs
