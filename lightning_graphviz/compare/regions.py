"""Gathers what a match left over into connected regions, each of which is one edit, and words them."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from .. import paths
from ..repeats import Stretch, find_repeats
from ..text import listing
from .changes import ChangeKind, Edit, Spot
from .match import Match
from .side import Side


@dataclass
class Region:
    removed: list[int] = field(default_factory=list)  # old nodes
    added: list[int] = field(default_factory=list)  # new nodes
    rewired: list[int] = field(default_factory=list)  # old nodes whose partners take other inputs


class Pair:
    """Two graphs that stand for the same loss, matched."""

    def __init__(self, number: int, old: Side, new: Side, names: dict[str, str], title: str, named: bool) -> None:
        self.number, self.old, self.new, self.title = number, old, new, title
        self._names, self._named = names, named
        match = Match(old, new, names)
        self.pairs, self.back = match.pairs, match.back
        self.is_isomorphic = same = match.is_isomorphic
        self.removed = [] if same else [index for index in old.labels if index not in self.pairs]
        self.added = [] if same else [index for index in new.labels if index not in self.back]
        self.rewired: dict[int, tuple[list[int], list[int]]] = {}  # the old inputs lost, and the new ones gained
        for a, b in () if same else self.pairs.items():
            was = [(self.pairs.get(source, -1 - source), slot, at) for source, slot, at in old.edges[a]]
            if was != new.edges[b] and (before := Counter(was)) != (after := Counter(new.edges[b])):
                lost = [self.back.get(source, -1 - source) for source, _, _ in before - after]
                self.rewired[a] = lost, [source for source, _, _ in after - before]

    def old_path(self, index: int) -> str:
        """In the new model's names, where it has any."""
        path = self.old.path(index)
        return self._names.get(path, path)

    def spots(self, removed: list[int], added: list[int]) -> tuple[Spot, ...]:
        return (*(Spot(self.number, "old", a) for a in removed), *(Spot(self.number, "new", b) for b in added))

    def regions(self) -> list[Region]:
        """Old nodes count as themselves here, and new ones as their partners or else as negative numbers."""
        links: dict[int, list[int]] = {
            node: [] for node in (*self.removed, *(-1 - b for b in self.added), *self.rewired)
        }
        changed = list(links)

        def link(one: int, other: int) -> None:
            links.setdefault(one, []).append(other)
            links.setdefault(other, []).append(one)

        for side, nodes, key in (
            (self.old, self.removed, int),
            (self.new, self.added, lambda b: self.back.get(b, -1 - b)),
        ):
            gone = set(nodes)
            for index in nodes:
                for source, _ in side.inputs[index]:
                    if source in gone or (_is_lone_add(side, index) and key(source) in self.rewired):
                        link(key(index), key(source))
        for a, (lost, gained) in self.rewired.items():
            for source in (*lost, *(self.back.get(b, -1 - b) for b in gained)):
                link(a, source)
        regions = []
        for first in changed:
            region, stack = Region(), [first]
            while stack:
                if (node := stack.pop()) in links:
                    stack += links.pop(node)
                    if node < 0:
                        region.added.append(-1 - node)
                    elif node not in self.pairs:
                        region.removed.append(node)
                    elif node in self.rewired:
                        region.rewired.append(node)
            if region != Region():
                regions.append(Region(sorted(region.removed), sorted(region.added), sorted(region.rewired)))
        return regions

    def edits(self) -> Iterator[Edit]:
        for region in self.regions():
            # Where named parameters come or go, the sentence about them tells of their ops too.
            told = [any(s.labels[i] == "leaf" and s.nodes[i].name for i in nodes) for s, nodes in self._both(region)]
            if any(told) and self._named:
                rest = (
                    [] if done else [i for i in nodes if not _is_lone_add(s, i)]
                    for done, (s, nodes) in zip(told, self._both(region))
                )
                region = Region(*rest)
            if region != Region():
                yield self._edit(region)

    def _both(self, region: Region) -> tuple[tuple[Side, list[int]], ...]:
        return (self.old, region.removed), (self.new, region.added)

    def _edit(self, region: Region) -> Edit:
        places = [self.old_path(i) for i in region.removed] + [self.new.path(i) for i in region.added]
        subject = paths.common(places or [self.new.path(self.pairs[a]) for a in region.rewired])
        spots = self.spots(region.removed, region.added) or self.spots([], [self.pairs[a] for a in region.rewired])
        kind, text = self._loop(region) or self._words(region)
        return Edit(kind, subject or self.title, f": {text}", spots)

    def _words(self, region: Region) -> tuple[ChangeKind, str]:
        was, now = _titles(self.old, region.removed), _titles(self.new, region.added)
        if was and now:
            return "replaced", f"{was} → {now}"
        balance = sum(len(self.new.edges[self.pairs[a]]) - len(self.old.edges[a]) for a in region.rewired)
        takers = listing(self.old.title(a) for a in region.rewired)
        side, nodes = (self.old, region.removed) if was else (self.new, region.added)
        if (
            balance
            and all(len(self.old.core.wires[a]) == len(self.new.core.wires[self.pairs[a]]) for a in region.rewired)
            and (not nodes or (balance < 0) == bool(was))
        ):
            sources = (
                self.old.title(s) if balance < 0 else self.new.title(s)
                for a in region.rewired
                for s in self.rewired[a][balance > 0]
            )
            return (
                "rewired",
                f"the input of {takers} from {listing(sources)} is {'now' if balance < 0 else 'no longer'} detached",
            )
        if not nodes:
            return "rewired", f"{takers} takes other inputs, or the same in another order"
        kind: ChangeKind = "removed" if was else "added"
        if all(_is_skip(side, index) for index in nodes):
            return kind, f"skip connection {'lost' if was else 'added'} ({was or now} {kind})"
        last = nodes[-1]
        if side.labels[last] in ("Add", "Sub") and len(side.inputs[last]) == 2 and side.nodes[last].shape == ():
            return kind, f"loss term {'dropped' if was else 'added'} ({was or now})"
        return kind, f"{was or now} {kind}"

    @cached_property
    def _stretches(self) -> tuple[dict[int, Stretch], ...]:
        """For each side, the loop that each op lies in."""
        found = []
        for side in (self.old, self.new):
            ops = [index for index, label in side.labels.items() if label != "leaf"]
            repeats = find_repeats([side.labels[index] for index in ops])
            found.append({index: s for s in repeats if s.turns >= 3 for index in ops[s.start : s.stop]})
        return tuple(found)

    def _loop(self, region: Region) -> tuple[ChangeKind, str] | None:
        """Is the region whole turns of a loop that both sides have?"""
        if bool(region.removed) == bool(region.added) or len(region.removed + region.added) < 2:
            return None
        longer = bool(region.added)
        side, nodes = self._both(region)[longer]
        loops = Counter(self._stretches[longer].get(index) for index in nodes)
        loop, inside = loops.most_common(1)[0]
        if loop is None or loops[None] > loop.period or inside < loop.period - 1:
            return None
        more = round(inside / loop.period)
        turns = [round((loop.stop - loop.start) / loop.period) - more, round((loop.stop - loop.start) / loop.period)]
        path = Counter(side.path(index) for index in nodes if side.path(index)).most_common(1)
        if path and self.old.recorded and self.new.recorded:  # count the calls, as a first turn may look different
            calls = sorted(sum(call.path == path[0][0] for call in s.graph.calls) for s in (self.old, self.new))
            turns = calls if calls[1] - calls[0] == more else turns
        if turns[0] < 1:
            return None
        return "loop", f"the loop runs {turns[not longer]:,} → {turns[longer]:,} times"


def _is_lone_add(side: Side, index: int) -> bool:
    """An Add of a constant: what is left of a layer's bias when it is frozen."""
    return side.labels[index] == "Add" and len(side.inputs[index]) == 1


def _is_skip(side: Side, index: int) -> bool:
    """Does it add a tensor to something computed from that tensor?"""
    if side.labels[index] != "Add" or len(side.inputs[index]) != 2:
        return False
    start, end = sorted(source for source, _ in side.inputs[index])
    seen, stack = set[int](), [end]
    while stack and start not in seen:
        fresh = {source for source, _ in side.inputs[stack.pop()] if source >= start} - seen
        seen |= fresh
        stack += fresh
    return start in seen


def _titles(side: Side, nodes: list[int]) -> str:
    """`Gelu`, or `Dropout` for a whole module whose ops would say less, or `Mul ×3, Add`."""
    graph = side.graph
    ops = Counter(graph.nodes[index].call for index in nodes if side.nodes[index].kind == "op")
    titles: dict[object, str] = {}
    for index in nodes:
        call = graph.nodes[index].call
        whole = call and graph.calls[call].kind and side.recorded and ops[call] == side.ops_of_call[call]
        if (
            whole
            and side.labels[index] != "Add"
            and (ops[call] > 1 or side.labels[index] == "Mul")
            and call not in side.callers
        ):
            titles["call", call] = graph.calls[call].kind
        else:
            titles[index] = side.title(index)
    counts = Counter(titles.values())
    return listing((title if count == 1 else f"{title} ×{count:,}" for title, count in counts.items()), 6)
