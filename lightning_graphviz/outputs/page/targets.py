"""Finds the box that a target means, and the turn of each repeat on the way to it.

A target is `path:` and a module or parameter, `term:` and a name, `loss:`, `node:` and an index into the loss's graph,
or `op:` and an index into the picture's. `path:A|B` and `node:A|B` mean the part that stands for both.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from ...picture.outline import Item, Outline
from ...picture.parts import Part, PartTree
from ...values import paths
from ...values.graph import Graph
from ...values.ops import op_name

_AND = "|"
_MOST_INDEX_DIGITS = 9  # an index comes from a request, and `int` is slow on a huge one

_MOST_MATCHES = 40  # past this, a longer query is quicker than scrolling


class Trail(NamedTuple):
    parts: list[Part]  # from the root down to the one that shows the target; empty if none does
    turns: dict[Part, int]  # for each of those repeats that has the target in only one turn


class _Located(NamedTuple):
    """Where a target is. The way leads to the first thing of it."""

    things: Sequence[int | Item]  # nodes; or items, for what may have no node
    module: str = ""  # the way ends at this module's box, although that could be opened


def index_of(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) <= _MOST_INDEX_DIGITS else None


def target_of(kind: str, names: Sequence[object]) -> str:
    """For a row of things, its two ends are enough."""
    return f"{kind}:" + _AND.join(dict.fromkeys([str(names[0]), str(names[-1])]))


def _all_items(items: Iterable[Item]) -> Iterator[Item]:
    stack = list(items)[::-1]
    while stack:
        yield (item := stack.pop())
        stack += reversed(item.children)


def _has(items: Iterable[Item], things: set[int | Item]) -> bool:
    """Is any of the things, which are all of one type, in the items?"""
    if isinstance(next(iter(things)), Item):
        return not things.isdisjoint(_all_items(items))
    return any(not things.isdisjoint(item.nodes) for item in items)


def _holds(part: Part, thing: int | Item) -> bool:
    return any(_has(copy, {thing}) for copy in part.copies)


def _only_turns(parts: list[Part], place: _Located) -> dict[Part, int]:
    things, chosen = set(place.things), {}
    for repeat in (part for part in parts if part.period):
        turns = {at % repeat.times for at, items in enumerate(repeat.turns) if _has(items, things)}
        if len(turns) == 1:
            chosen[repeat] = turns.pop()
    return chosen


def _ends_the_way(part: Part, place: _Located) -> bool:
    if part.term and part.items[0] in place.things:
        return True
    return bool(place.module) and part.is_module and any(paths.within(t[0].path, place.module) for t in part.turns)


class Targets:
    def __init__(self, tree: PartTree, moved: Sequence[int]) -> None:
        self._root, self._outline, self._moved = tree.root, tree.outline, moved
        self._graph = tree.outline.graph

    def trail(self, target: str) -> Trail:
        kind, _, name = target.partition(":")
        place = self._place(kind, name)
        if not place.things:
            return Trail([], {})
        parts = [self._root]
        while below := next((child for child in parts[-1].children if _holds(child, place.things[0])), None):
            parts.append(below)
            if _ends_the_way(below, place) or (below.is_atom and kind != "op"):
                break
        if kind == "node":
            shared = [part for part in parts if _holds(part, place.things[-1])]
            parts = shared if len(shared) > 1 else parts
        # The turns of a repeat in a diff all changed alike, so a change speaks of them all.
        return Trail(parts, {} if kind == "node" and self._outline.marks.quiet else _only_turns(parts, place))

    def _place(self, kind: str, name: str) -> _Located:
        if kind == "path":
            names = [name] if name in self._known else name.split(_AND, 1)
            first, *others = map(self._of_path, names)
            if not first.things:
                return first
            wanted = type(first.things[0])  # nodes and items do not mix
            alike = [thing for other in others for thing in other.things if type(thing) is wanted]
            return first._replace(things=[*first.things, *alike])
        if kind == "term" and any(term.name == name for term in self._graph.terms):
            items = [item for item in self._outline.root.children if item.term and item.term.name == name]
            return _Located(items) if items else self._of_loss()  # a loss of one plain term has no box for it
        if kind in ("node", "op"):
            indices = self._moved if kind == "node" else range(len(self._graph.nodes))
            asked = map(index_of, name.split(_AND, 1))
            return _Located([indices[at] for at in asked if at is not None and at < len(indices)])
        return self._of_loss() if kind == "loss" else _Located([])

    def _of_loss(self) -> _Located:
        nodes = self._graph.nodes
        return _Located([next((at for at, node in enumerate(nodes) if node.kind == "output"), len(nodes) - 1)])

    def _of_path(self, path: str) -> _Located:
        """What has no box of its own, as a frozen parameter, is in that of the nearest module above it."""
        if path not in self._known:
            return _Located([])
        for step, find in product(paths.lineage(path), (self._ops_in, self._takers, self._without_ops)):
            if things := find(step):
                return _Located(things, step)
        return self._of_loss()

    def _ops_in(self, module: str) -> Sequence[int | Item]:
        """Its weights and reshapes are left out, as they may be in the box of another module."""
        calls = {at for at, call in enumerate(self._graph.calls) if paths.within(call.path, module)}
        weights, riders = self._outline.leaf_of, self._outline.reshapes.origin
        nodes = [at for at, node in enumerate(self._graph.nodes) if node.call in calls and at not in weights]
        return [at for at in nodes if at not in riders] or nodes

    def _takers(self, path: str) -> Sequence[int | Item]:
        """The ops that take a parameter, or those of a module that is never called. A tied name means its owner's."""
        graph, leaf_of = self._graph, self._outline.leaf_of
        leaves = {at for name, at in self._leaves.items() if paths.within(name, path)}
        takers = [
            at
            for at, node in enumerate(graph.nodes if leaves else ())
            if at not in leaf_of and any(leaf_of.get(source) in leaves for source in node.inputs if source is not None)
        ]
        own = [at for at in takers if paths.within(graph.call_of(graph.nodes[at]).path, paths.parent(path))]
        return own or takers or sorted(leaves)

    def _without_ops(self, module: str) -> Sequence[int | Item]:
        """The op that hides it, or else its idle box."""
        nodes = enumerate(self._graph.nodes)
        hiding = [at for at, node in nodes if any(paths.within(hidden, module) for hidden in node.hides)]
        return hiding or [item for item in self._idle if paths.within(item.path, module)]

    @cached_property
    def _idle(self) -> list[Item]:
        return [item for item in _all_items([self._outline.root]) if item.kind == "idle"]

    @cached_property
    def _leaves(self) -> dict[str, int]:
        """Each parameter's node, under all its names."""
        named = ((at, node) for at, node in enumerate(self._graph.nodes) if node.kind == "parameter")
        return {name: at for at, node in named for name in (node.name, *node.aliases)}

    @cached_property
    def _known(self) -> set[str]:
        called = (call.path for call in self._graph.calls)
        hidden = (path for node in self._graph.nodes for path in node.hides)
        return paths.with_ancestors([*self._outline.kinds, *self._outline.owned, *self._leaves, *called, *hidden])


class _Findable(NamedTuple):
    name: str
    kind: str
    target: str


def _modules(outline: Outline) -> Iterator[_Findable]:
    """Those that were called, and those that have parameters."""
    called = {call.path: call.kind for call in outline.graph.calls[1:] if call.path}
    owners = {path: kind for path, kind in outline.kinds.items() if path in outline.owned}
    for path, kind in (called | owners).items():
        yield _Findable(path, kind or "module", f"path:{path}")


def _parameters(graph: Graph) -> Iterator[_Findable]:
    """A tied one under each of its names."""
    owned = (name for parameter in graph.model.parameters for name in (parameter.name, *parameter.aliases))
    leaves = (name for node in graph.nodes if node.kind == "parameter" for name in (node.name, *node.aliases))
    for name in filter(None, dict.fromkeys([*owned, *leaves])):
        yield _Findable(name, "parameter", f"path:{name}")


def _ops(graph: Graph) -> Iterator[_Findable]:
    """The first of each op in each module."""
    firsts: dict[tuple[str, str], int] = {}
    for index, node in enumerate(graph.nodes):
        if node.kind == "op":
            firsts.setdefault((node.name, graph.call_of(node).path), index)
    for (name, path), index in firsts.items():
        yield _Findable(op_name(name), f"{name} in {path}" if path else name, f"op:{index}")


def _remoteness(name: str, query: str) -> tuple[bool, bool, bool]:
    """The very name comes first; then names that end in it, in whole steps and at all."""
    return name != query, not name.endswith(f".{query}"), not name.endswith(query)


class PictureSearch:
    """Finds targets among the terms, modules, parameters and ops of one picture."""

    def __init__(self, outline: Outline) -> None:
        graph = outline.graph
        terms = (_Findable(term.name, "term", f"term:{term.name}") for term in graph.terms)
        everything = [*_modules(outline), *_parameters(graph), *terms, *_ops(graph)]
        self._texts = [(f"{one.name} {one.kind}".lower(), one) for one in everything]

    def matches(self, query: str) -> dict[str, Any]:
        query = query.lower().strip()
        words = query.split()
        found = [one for text, one in self._texts if all(word in text for word in words)]
        found.sort(key=lambda one: _remoteness(one.name.lower(), query))
        return {"matches": [one._asdict() for one in found[:_MOST_MATCHES]], "total": len(found)}
