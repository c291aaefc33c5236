"""Tells a skip connection from any other sum."""

from collections import Counter
from functools import cached_property

from ...values.fingerprint import LEAF
from ..side import Side

_NEAR = 64  # nodes, among which a search is quicker than building the tree
_ROOT = -1


class SkipFinder:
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
