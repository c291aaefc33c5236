"""The nodes that only one side has, and the edit that each has been given to."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property

from ...values import paths
from ..changes import ChangeKind, Edit, SideNode
from ..matching.names import Names
from ..pair import Pair, SideName

_MOST_ORIGINS = 8  # the latest are kept, so that a long new chain costs no more than a short one


class Unmatched:
    """One side's nodes without a partner. `names` and `partner` lead from this side to the `other`."""

    other: Unmatched

    def __init__(self, number: int, pair: Pair, name: SideName, names: Names) -> None:
        self._number, self.pair, self.name, self.names = number, pair, name, names
        self.is_new = name == "new"
        self.verb: ChangeKind = "added" if self.is_new else "removed"
        self.side = pair.new if self.is_new else pair.old
        self.partner = pair.back if self.is_new else pair.pairs
        self.nodes = pair.added if self.is_new else pair.removed  # leaves first, then in running order
        self.owner: dict[int, Edit] = {}
        self.totals: set[int] = set()  # running totals that have other parts, as other modules or turns ran

    def is_free(self, node: int) -> bool:
        return node not in self.partner and node not in self.owner

    def free(self) -> list[int]:
        return [node for node in self.nodes if node not in self.owner]

    def give(self, edit: Edit, nodes: Iterable[int], *, listed: bool = False) -> Edit:
        """Those of the nodes that are free. `listed` says that the edit's own words would not tell of them."""
        taken = [node for node in dict.fromkeys(nodes) if self.is_free(node)]
        self.owner.update(dict.fromkeys(taken, edit))
        self.mark(edit, taken)
        if listed:
            edit.beside += self.side.titles(node for node in taken if self.side.labels[node] != "T")
        return edit

    def mark(self, edit: Edit, nodes: Iterable[int]) -> Edit:
        """Say where an edit shows. For matched nodes there is no more to do."""
        edit.spots += [SideNode(self._number, self.name, node) for node in nodes]
        return edit

    def leaves_of(self, edit: Edit) -> list[int]:
        named = self.side.leaf_named
        return [named[name] for name in edit.parameters.get(self.name, ()) if name in named]

    def give_parts(self, edits: Sequence[Edit]) -> None:
        """To each edit, the leaves of its parameters and the ops of its modules."""
        by_module: dict[str, Edit] = {}
        for edit in edits:
            self.give(edit, self.leaves_of(edit))
            by_module.update(dict.fromkeys(edit.modules.get(self.name, ()), edit))
        for op in self.free() if by_module else ():
            module = paths.nearest(self.side.path(op), by_module)
            if module and self.side.nodes[op].kind == "op":
                self.give(by_module[module], [op])

    def arrow(self, own: int, other: int) -> str:
        """Two counts, from the old side's to the new one's."""
        return f"{other:,} → {own:,}" if self.is_new else f"{own:,} → {other:,}"

    def new_name(self, path: str) -> str:
        """A path as the new model has it, if it does."""
        return path if self.is_new else self.names.paths.get(path, path)

    def subject(self, nodes: Iterable[int]) -> str:
        return self.new_name(paths.common({self.side.path(node) for node in nodes})) or self.pair.title

    def shared_node(self, matched: int) -> int:
        """Its number on the pair's leading side."""
        return matched if self.name == self.pair.leading else self.partner[matched]

    def origins(self, node: int) -> frozenset[int]:
        """The nearest matched nodes that it is computed from, or itself if it is matched; by their shared numbers."""
        return frozenset([self.shared_node(node)]) if node in self.partner else self._origins[node]

    @cached_property
    def _origins(self) -> dict[int, frozenset[int]]:
        origins: dict[int, frozenset[int]] = {}
        for node in self.nodes:
            found: set[int] = set()
            for source in self.side.inputs(node):
                found.update([self.shared_node(source)] if source in self.partner else origins[source])
            origins[node] = frozenset(sorted(found)[-_MOST_ORIGINS:])
        return origins

    @cached_property
    def first_taker(self) -> dict[int, int | None]:
        return self.side.first_takers(self.nodes, self.shared_node)

    @cached_property
    def hunks(self) -> list[list[int]]:
        """This side's nodes in each of the pair's hunks."""
        return [hunk.added if self.is_new else hunk.removed for hunk in self.pair.hunks]

    @cached_property
    def hunk_of(self) -> dict[int, int]:
        return {node: at for at, nodes in enumerate(self.hunks) for node in nodes}


def unmatched_of(number: int, pair: Pair, names: Names) -> tuple[Unmatched, Unmatched]:
    old, new = Unmatched(number, pair, "old", names), Unmatched(number, pair, "new", names.swapped())
    old.other, new.other = new, old
    return old, new
