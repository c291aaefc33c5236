"""The nodes that only one side has, and the edit that each has been given to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from ...values import paths
from ..edits import Edit, ModelPart, SideNode
from ..matching.names import Names
from ..pair import Pair, SideName

_MOST_ORIGINS = 8  # the latest are kept, so that a long new chain costs no more than a short one


class Unmatched:
    """One side's nodes without a partner. `names` and `partner` lead from this side to the `other`."""

    other: Unmatched

    def __init__(self, number: int, pair: Pair, name: SideName, names: Names) -> None:
        self._number, self.pair, self.name, self.names = number, pair, name, names
        self.is_new = name == "new"
        self.side = pair.new if self.is_new else pair.old
        self.partner = pair.back if self.is_new else pair.pairs
        self.nodes = pair.added if self.is_new else pair.removed  # leaves first, then in running order
        self.owner: dict[int, Edit] = {}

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
            edit.beside += self.side.titles(taken)
        return edit

    def mark(self, edit: Edit, nodes: Iterable[int]) -> Edit:
        """Say where an edit shows. For matched nodes there is no more to do."""
        edit.spots += [SideNode(self._number, self.name, node) for node in nodes]
        return edit

    def parts_of(self, edit: Edit) -> list[ModelPart]:
        return [part for part in edit.parts if part.side == self.name]

    def _leaves(self, edit: Edit) -> list[int]:
        names = [name for part in self.parts_of(edit) for name in part.parameters]
        return [self.side.leaf_named[name] for name in names if name in self.side.leaf_named]

    def mark_parameters(self, edits: Sequence[Edit]) -> None:
        for edit in edits:
            self.mark(edit, (leaf for leaf in self._leaves(edit) if leaf in self.partner))

    def give_parts(self, edits: Sequence[Edit]) -> None:
        """To each edit, the leaves of its parameters and the ops of its modules."""
        by_module: dict[str, Edit] = {}
        for edit in edits:
            self.give(edit, self._leaves(edit))
            for part in self.parts_of(edit):
                by_module.update(dict.fromkeys(part.modules, edit))
        if by_module:
            self._give_modules(by_module)

    def _give_modules(self, by_module: Mapping[str, Edit]) -> None:
        side = self.side
        module_of: dict[int, str] = {}
        for op in self.free():
            modules = [step for step in paths.lineage(side.path(op)) if step in by_module]
            if side.nodes[op].kind != "op" or not modules:
                continue
            module_of[op] = module = modules[0]
            self.give(by_module[module], [op])
            if side.recorded:
                continue
            # Where modules are inferred, a module also has the ops on a straight way between two of its own.
            for source in side.inputs(op):
                way = []
                while self.is_free(source) and len(side.inputs(source)) == 1:
                    way.append(source)
                    (source,) = side.inputs(source)
                if module_of.get(source) == module:
                    self.give(by_module[module], way)

    def new_name(self, path: str) -> str:
        """A path as the new model has it, if it does."""
        return path if self.is_new else self.names.paths.get(path, path)

    def subject(self, nodes: Iterable[int]) -> str:
        return self.new_name(paths.common({self.side.path(node) for node in nodes})) or self.pair.title

    def in_new_terms(self, matched: int) -> int:
        return matched if self.is_new else self.partner[matched]

    def origins(self, node: int) -> frozenset[int]:
        """The nearest matched nodes that it is computed from, or itself if it is matched. They are new nodes."""
        return frozenset([self.in_new_terms(node)]) if node in self.partner else self._origins[node]

    @cached_property
    def _origins(self) -> dict[int, frozenset[int]]:
        origins: dict[int, frozenset[int]] = {}
        for node in self.nodes:
            found: set[int] = set()
            for source in self.side.inputs(node):
                found.update([self.in_new_terms(source)] if source in self.partner else origins[source])
            origins[node] = frozenset(sorted(found)[-_MOST_ORIGINS:])
        return origins

    @cached_property
    def first_taker(self) -> dict[int, int | None]:
        """For each unmatched node, the earliest matched op that it leads to, as a new node."""
        takers: dict[int, int | None] = {}
        for node in reversed(self.nodes):
            found = (self.in_new_terms(c) if c in self.partner else takers[c] for c in self.side.consumers[node])
            takers[node] = min((taker for taker in found if taker is not None), default=None)
        return takers

    @cached_property
    def hunk_of(self) -> dict[int, int]:
        """For each unmatched node, an index into the pair's hunks."""
        hunk_of: dict[int, int] = {}
        for at, hunk in enumerate(self.pair.hunks):
            hunk_of.update(dict.fromkeys(hunk.added if self.is_new else hunk.removed, at))
        return hunk_of


def unmatched_of(number: int, pair: Pair, names: Names) -> tuple[Unmatched, Unmatched]:
    old, new = Unmatched(number, pair, "old", names), Unmatched(number, pair, "new", names.swapped())
    old.other, new.other = new, old
    return old, new
