"""Finds the box that a target means, and the turn of each repeat on the way to it.

A target is `path:` and a module or parameter, `term:` and a name, `loss:`, `node:` and an index into the loss's graph,
or `op:` and an index into the picture's. `path:A|B` and `node:A|B` mean the part that stands for both.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ...picture.drawing import Picture
from ...picture.outline import Item, Outline
from ...picture.parts import Part
from ...values import paths
from ...values.ops import op_name

_AND = "|"
_MOST_INDEX_DIGITS = 9  # an index comes from a request, and `int` is slow on a huge one

_MOST_MATCHES = 40  # past this, a longer query is quicker than scrolling


class Trail(NamedTuple):
    parts: list[Part]  # from the root down to the one that shows the target; empty if none does
    turns: dict[Part, int]  # for each of those repeats that has the target in only one turn


def index_of(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) <= _MOST_INDEX_DIGITS else None


def target_of(kind: str, names: Sequence[object]) -> str:
    """For a row of things, its two ends are enough."""
    return f"{kind}:" + _AND.join(dict.fromkeys([str(names[0]), str(names[-1])]))


class Targets:
    """A target is first turned into items of the outline. The way leads to the first of them."""

    def __init__(self, picture: Picture, root: Part) -> None:
        self._picture, self._root, self._outline, self._graph = picture, root, picture.outline, picture.outline.graph
        self._parents: dict[Item, Item] = {}
        self._item_of: dict[int, Item] = {}  # by node, the innermost
        pending = [self._outline.root]
        for item in pending:  # the list grows meanwhile
            pending += item.children
            self._parents.update(dict.fromkeys(item.children, item))
            self._item_of.update(dict.fromkeys(() if item.children else item.nodes, item))
        parameters = ((at, node) for at, node in enumerate(self._graph.nodes) if node.kind == "parameter")
        self._leaves = {name: at for at, node in parameters for name in (node.name, *node.aliases)}
        called, hidden = (call.path for call in self._graph.calls), (p for n in self._graph.nodes for p in n.hides)
        named = [*self._outline.kinds, *self._outline.owned, *self._leaves, *called, *hidden]
        self._known = paths.with_ancestors(named)

    def _with_ancestors(self, items: Iterable[Item]) -> set[Item]:
        found: set[Item] = set()
        for item in items:
            while item not in found:
                found.add(item)
                item = self._parents.get(item, item)
        return found

    def trail(self, target: str) -> Trail:
        kind, _, name = target.partition(":")
        items, module = self._of_paths(name) if kind == "path" else (self._of_others(kind, name), "")
        if not items:
            return Trail([], {})
        first, last, every = map(self._with_ancestors, (items[:1], items[-1:], items))
        parts = [self._root]
        while below := next((child for child in parts[-1].children if not first.isdisjoint(child.all_items)), None):
            parts.append(below)
            is_the_module = module and below.is_module and any(paths.within(t[0].path, module) for t in below.turns)
            if is_the_module or (below.is_atom and kind != "op"):
                break
        if kind == "node" and len(shared := [part for part in parts if not last.isdisjoint(part.all_items)]) > 1:
            parts = shared
        # The turns of a repeat in a diff all changed alike, so a change speaks of them all.
        repeats = [] if kind == "node" and self._outline.marks.quiet else [part for part in parts if part.period]
        chosen = {}
        for repeat in repeats:
            turns = {at % repeat.times for at, turn in enumerate(repeat.turns) if not every.isdisjoint(turn)}
            if len(turns) == 1:
                chosen[repeat] = turns.pop()
        return Trail(parts, chosen)

    def _of_others(self, kind: str, name: str) -> list[Item]:
        graph, moved = self._graph, self._picture.moved
        asked = [at for at in map(index_of, name.split(_AND, 1)) if at is not None]
        if kind in ("node", "op"):
            nodes = [moved.get(at) for at in asked] if kind == "node" else asked
            return [self._item_of[at] for at in nodes if at in self._item_of]
        if kind == "term" and any(term.name == name for term in graph.terms):
            items = [item for item in self._outline.root.children if item.term and item.term.name == name]
            return items or self._of_loss()  # a loss of one plain term has no box for it
        return self._of_loss() if kind == "loss" else []

    def _of_loss(self) -> list[Item]:
        nodes = self._graph.nodes
        return [self._item_of[next((at for at, node in enumerate(nodes) if node.kind == "output"), len(nodes) - 1)]]

    def _of_paths(self, text: str) -> tuple[list[Item], str]:
        """With the module at whose box the way ends, although that could be opened."""
        (items, module), *others = map(self._of_path, [text] if text in self._known else text.split(_AND, 1))
        if items:
            items += [item for more, _ in others for item in more]
        return items, module

    def _of_path(self, path: str) -> tuple[list[Item], str]:
        """What has no box of its own, as a frozen parameter, is in that of the nearest module above it."""
        if path not in self._known:
            return [], ""
        for step in paths.lineage(path):
            hiding = (at for at, node in enumerate(self._graph.nodes) if any(paths.within(p, step) for p in node.hides))
            if nodes := self._ops_in(step) or self._takers(step) or list(hiding):
                return [self._item_of[at] for at in nodes], step
            if idle := [item for item in self._parents if item.kind == "idle" and paths.within(item.path, step)]:
                return idle, step
        return self._of_loss(), ""

    def _ops_in(self, module: str) -> list[int]:
        """Its weights and reshapes are left out, as they may be in the box of another module."""
        calls = {at for at, call in enumerate(self._graph.calls) if paths.within(call.path, module)}
        weights, riders = self._outline.leaf_of, self._outline.reshapes.origin
        nodes = [at for at, node in enumerate(self._graph.nodes) if node.call in calls and at not in weights]
        return [at for at in nodes if at not in riders] or nodes

    def _takers(self, path: str) -> list[int]:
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


class _Findable(NamedTuple):
    name: str
    kind: str
    target: str


def _findables(outline: Outline) -> Iterator[_Findable]:
    """Modules that were called or have parameters; parameters under all their names; terms; and each module's ops."""
    graph = outline.graph
    called = {call.path: call.kind for call in graph.calls[1:] if call.path}
    owners = {path: kind for path, kind in outline.kinds.items() if path in outline.owned}
    yield from (_Findable(path, kind or "module", f"path:{path}") for path, kind in (called | owners).items())
    leaves = (node for node in graph.nodes if node.kind == "parameter")
    names = [name for parameter in graph.model.parameters for name in (parameter.name, *parameter.aliases)]
    names += [name for leaf in leaves for name in (leaf.name, *leaf.aliases)]
    yield from (_Findable(name, "parameter", f"path:{name}") for name in dict.fromkeys(names) if name)
    yield from (_Findable(term.name, "term", f"term:{term.name}") for term in graph.terms)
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
        self._texts = [(f"{one.name} {one.kind}".lower(), one) for one in _findables(outline)]

    def matches(self, query: str) -> dict[str, Any]:
        query = query.lower().strip()
        words = query.split()
        found = [one for text, one in self._texts if all(word in text for word in words)]
        found.sort(key=lambda one: _remoteness(one.name.lower(), query))
        return {"matches": [one._asdict() for one in found[:_MOST_MATCHES]], "total": len(found)}
