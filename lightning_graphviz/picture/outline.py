"""The graph as a tree of module calls and ops, in which equal subtrees have equal keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from ..values import paths
from ..values.graph import Graph, Parameter
from ..values.inferred_modules import weights
from ..values.nodes import Node, Term
from ..values.ops import is_extent, op_name
from ..values.term_ops import SUM, is_split, term_of_ops
from .constants import factor_of
from .gradients import Gradients
from .marks import Mark, Marks, PartMarks
from .reshapes import Reshapes

_MANY_INPUTS = 8  # from this many on, an op gathers a list, and which outputs it takes is left out of its key

ItemKind = Literal["op", "tensor", "module", "idle", "term", "sum"]
GROUPS = ("module", "term", "sum")  # the kinds of item that hold others


@dataclass(slots=True, eq=False)
class Item:
    """An op with its weights, a tensor at the rim, a module call, or an `idle` module that has no node.

    A loss's arithmetic is taken out of the calls that made it: each `term` holds its own, and the `sum` the rest.
    """

    kind: ItemKind
    key: int  # equal for items that may fold together
    shaped: int  # the same, counting activation shapes
    nodes: Sequence[int] = ()  # an op comes last, after its reshapes and weights
    uses: Sequence[int | None] = ()  # each input from outside the item, weights apart
    path: str = ""
    call: int = 0
    children: Sequence[Item] = ()
    start: int = 0  # the rank of its first op
    mark: Mark | None = None  # of an idle item, or a term without ops
    constants: int = -1  # equal for items whose factors and dropout rates are
    term: Term | None = None


def _signature(node: Node) -> Hashable:
    """What two nodes must share to fold together, whatever their inputs."""
    name = node.name if node.kind in ("op", "input") else node.kind
    settings = tuple((attr, value) for attr, value in node.attrs if not is_extent(op_name(name), attr))
    return name, settings, node.dtypes, len(node.hides)


def _active_paths(graph: Graph, named: set[str]) -> set[str]:
    """The modules that made a node or are `named`, and all above them."""
    live = {graph.calls[call].path for call in {node.call for node in graph.nodes}}
    return {"", *(step for path in live | named for step in paths.lineage(path))}


def _parameter_names(graph: Graph) -> set[str]:
    return {name for node in graph.nodes if node.kind == "parameter" for name in (node.name, *node.aliases)}


def _idle_paths(graph: Graph, marks: Marks) -> dict[str, Mark | None]:
    """The largest modules that have parameters and no node, each with its mark."""
    hidden = {path for node in graph.nodes for path in node.hides}
    reached = _parameter_names(graph)
    active = _active_paths(graph, hidden | reached)
    trained = {"", *map(paths.parent, reached)}
    found: dict[str, Mark | None] = {}
    for parameter in graph.model.parameters:
        steps = list(paths.lineage(parameter.name))
        if not steps or parameter.name in reached or not hidden.isdisjoint(steps):
            continue
        top = next((step for step in reversed(steps) if step not in active), steps[0])
        # A lone parameter gets a box only where it is missed: trainable, and beside others that are trained.
        if top != parameter.name or (parameter.trainable and paths.parent(top) in trained):
            found[top] = found.get(top) or marks.of_path(parameter.name)
    return found


class Outline:
    """`apart` keeps blocks with different parameters from folding, for a picture of their differences."""

    def __init__(self, graph: Graph, marks: Marks, *, apart: bool = False) -> None:
        self.graph, self.marks, self._apart = graph, marks, apart
        self.leaf_of = weights(graph)
        self.reshapes = Reshapes(graph, self.leaf_of, marks)
        self.gradients = Gradients(graph)
        self.kinds = dict(graph.model.modules)
        self.parameters = {parameter.name: parameter for parameter in graph.model.parameters}
        self.owned: dict[str, list[Parameter]] = {}
        for parameter in graph.model.parameters:
            for step in {s for name in (parameter.name, *parameter.aliases) for s in paths.lineage(name)}:
                self.owned.setdefault(step, []).append(parameter)
        self.rank: dict[int, int] = {}  # an op's place in the order of running, weights apart
        self._keys: dict[Hashable, int] = {}
        self._owned_keys: dict[str, int] = {}
        self._times_called = Counter(call.path for call in graph.calls if not call.is_only_region)
        members, arithmetic = self._ops()
        idle = self._idle()
        for index in reversed(range(len(graph.calls))):  # a call comes after its parent
            if members[index] or not index:
                members[index].sort(key=lambda item: item.start)
                children = idle.get(index, []) + members[index]
                self.root = self._module(index, children if index else self._with_terms(children, arithmetic))
                if index:
                    members[graph.calls[index].parent].append(self.root)

    def _key(self, *parts: Hashable) -> int:
        return self._keys.setdefault(parts, len(self._keys))

    def _ops(self) -> tuple[list[list[Item]], dict[int, list[Item]]]:
        """Each call's own ops, and each term's. A weight goes with its first consumer."""
        nodes = self.graph.nodes
        members: list[list[Item]] = [[] for _ in self.graph.calls]
        arithmetic: dict[int, list[Item]] = {}
        term_of = term_of_ops(self.graph, self.leaf_of)
        consumed = {source for node in nodes for source in node.inputs}
        placed: set[int] = set()
        for index, node in enumerate(nodes):
            if index not in self.reshapes.origin and (index not in self.leaf_of or index not in consumed):
                group = arithmetic.setdefault(term_of[index], []) if index in term_of else members[node.call]
                group.append(self._op(index, node, placed))
        return members, arithmetic

    def _op(self, index: int, node: Node, placed: set[int]) -> Item:
        """An op with those of its weights that are not yet `placed`, which it adds there."""
        nodes, marked = self.graph.nodes, self.marks.nodes
        held, uses, takes = [index], [], []
        for source in node.inputs:
            if source is None or source not in self.leaf_of:
                uses.append(source if source is None else self.reshapes.origin.get(source, source))
                continue
            leaf = self.leaf_of[source]
            takes.append((len(uses), nodes[leaf].shape, marked.get(leaf), leaf if self._apart else 0))
            while source is not None and source not in placed:
                placed.add(source)
                held.append(source)
                source = next(iter(nodes[source].inputs), None)
        transposes = tuple(map(_signature, self.reshapes.transposes_with(index)))
        key = self._key(_signature(node), len(uses), tuple(takes), marked.get(index), transposes)
        shaped = self._key(key, node.shapes, node.slots if len(node.slots) < _MANY_INPUTS else ())
        self.rank[index] = start = len(self.rank)
        kind: Literal["op", "tensor"] = "op" if node.kind == "op" else "tensor"
        constants = self._key("factor", factor_of(node))
        held += self.reshapes.riding_with.get(index, ())
        return Item(kind, key, shaped, held[::-1], uses, call=node.call, start=start, constants=constants)

    def _with_terms(self, children: list[Item], arithmetic: dict[int, list[Item]]) -> list[Item]:
        """The step's items, then the terms, their sum and the loss. So a loop is not broken by its terms."""
        if not is_split(self.graph):
            return children
        terms = [self._arithmetic(at, arithmetic.get(at, [])) for at in range(len(self.graph.terms))]
        total = [self._arithmetic(SUM, arithmetic[SUM])] if SUM in arithmetic else []
        ends = [i for i in children if i.kind == "tensor" and self.graph.nodes[i.nodes[-1]].kind != "input"]
        return [item for item in children if item not in ends] + terms + total + ends

    def _arithmetic(self, at: int, ops: list[Item]) -> Item:
        """The term with that index, or the sum."""
        nodes = [node for op in ops for node in op.nodes]
        inside = set(nodes)
        uses = [use for op in ops for use in op.uses if use not in inside]
        key, start = self._key("term", at), ops[0].start if ops else 0
        if at == SUM:
            return Item("sum", key, key, nodes, uses, children=ops, start=start)
        term = self.graph.terms[at]
        mark = self.marks.terms.get(term.name)
        return Item("term", key, key, nodes, uses, children=ops, start=start, mark=mark, term=term)

    def _idle(self) -> dict[int, list[Item]]:
        """The idle modules, each under the nearest call that can hold it."""
        calls = ((index, call) for index, call in enumerate(self.graph.calls) if not call.is_only_region)
        once = {call.path: index for index, call in calls if self._times_called[call.path] == 1}
        idle: dict[int, list[Item]] = {}
        for path, mark in _idle_paths(self.graph, self.marks).items():
            call = next((once[step] for step in paths.lineage(path) if step in once), 0)
            key = self._key("idle", self.kinds.get(path), self._owned_key(path), mark)
            idle.setdefault(call, []).append(Item("idle", key, key, path=path, call=call, mark=mark))
        return idle

    def _owned_key(self, path: str) -> int:
        if path not in self._owned_keys:
            discarded = self.gradients.discarded
            owned = tuple((p.shape, p.trainable, p.name in discarded) for p in self.owned.get(path, ()))
            self._owned_keys[path] = self._key(owned, path if self._apart and owned else "")
        return self._owned_keys[path]

    def _wiring(self, uses: list[int | None], inside: set[int], start: int) -> tuple[int, ...]:
        """Where each input comes from, counted from a module's first op; -1 for outside the module."""
        return tuple(self.rank[use] - start if use is not None and use in inside else -1 for use in uses)

    def _module(self, index: int, children: list[Item]) -> Item:
        call = self.graph.calls[index]
        nodes = [node for child in children for node in child.nodes]
        start = min((child.start for child in children if child.nodes), default=0)
        inside = set(nodes)
        every = [use for child in children for use in child.uses]
        own = self._key(call.kind, call.region, self._wiring(every, inside, start), self._owned_key(call.path))
        shaped = self._key(own, *(child.shaped for child in children))
        # Two modules differ if their shapes do. One module, called in a loop, may see a growing input.
        key = shaped if self._times_called[call.path] == 1 else self._key(own, *(child.key for child in children))
        uses = [use for use in every if use not in inside]
        constants = self._key("rate", call.rate, *(child.constants for child in children))
        path = "" if call.is_only_region else call.path
        return Item("module", key, shaped, nodes, uses, path, index, children, start, constants=constants)

    def marks_in(self, items: Iterable[Item]) -> PartMarks:
        if not self.marks.nodes and not self.marks.paths:
            return PartMarks([], uniform=False)
        found: list[Mark | None] = []
        stack = list(items)
        while stack:
            item = stack.pop()
            stack += item.children
            if not item.children:
                found += [self.marks.nodes[n] for n in item.nodes if n in self.marks.nodes] or [item.mark]
        distinct = list(dict.fromkeys(found))
        return PartMarks([mark for mark in distinct if mark], uniform=len(distinct) == 1)
