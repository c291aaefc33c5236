"""The graph as a tree of module calls and ops, in which equal subtrees have equal keys."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ..values import paths
from ..values.graph import Graph, Parameter
from ..values.inferred_modules import weights
from ..values.nodes import Node, Scalar, Term
from ..values.ops import RESHAPES, is_extent, op_name
from ..values.term_ops import SUM, is_split, term_of_ops
from .gradients import Gradients
from .marks import Mark, Marks, PartMarks

_RIDERS = RESHAPES | {"T", "Squeeze", "Unsqueeze"}
_TRANSPOSES = frozenset({"Transpose", "Permute"})
_FEW_OPS = 40  # among more, transposes ride too

_MANY_INPUTS = 8  # from this many on, an op gathers a list, and which outputs it takes is left out of its key

ItemKind = Literal["op", "tensor", "module", "idle", "term", "sum"]
GROUPS = ("module", "term", "sum")  # the kinds of item that hold others


class Reshapes:
    """Reshapes get no box of their own: each rides with a neighbouring op, its host.

    `origin` has, for each that rides, the node whose values it passes on. `riding_with` is by host.
    """

    def __init__(self, graph: Graph, weights: Mapping[int, int], marks: Marks) -> None:
        self._graph = graph
        self.origin = self._origins(weights, marks)
        self.riding_with: dict[int, list[int]] = {}
        takers = self._takers() if self.origin else {}
        for rider, origin in self.origin.items():
            self.riding_with.setdefault(takers.get(rider, origin), []).append(rider)

    def transposes_with(self, host: int) -> list[Node]:
        """Those of its own module. Unlike a view, they tell two blocks apart."""
        nodes = self._graph.nodes
        riders = (nodes[rider] for rider in self.riding_with.get(host, ()))
        return [rider for rider in riders if rider.call == nodes[host].call and op_name(rider.name) in _TRANSPOSES]

    def _origins(self, weights: Mapping[int, int], marks: Marks) -> dict[int, int]:
        nodes = self._graph.nodes
        names = _RIDERS | _TRANSPOSES if self._graph.ops > _FEW_OPS else _RIDERS
        reshapes = {i for i, node in enumerate(nodes) if node.kind == "op" and op_name(node.name) in names}
        working = self._calls_with_other_ops(reshapes)  # a module that only reshapes, as Flatten does, keeps its box
        origins: dict[int, int] = {}
        for index in sorted(reshapes - weights.keys()):
            node = nodes[index]
            source = node.inputs[0] if len(node.inputs) == 1 else None
            if source is None or node.call not in working:
                continue
            if marks.nodes.get(index) in (None, marks.nodes.get(source)):  # a mark of its own needs a box
                origins[index] = origins.get(source, source)
        return origins

    def _calls_with_other_ops(self, reshapes: set[int]) -> set[int]:
        graph = self._graph
        calls = {0} | {node.call for i, node in enumerate(graph.nodes) if node.kind == "op" and i not in reshapes}
        for index in reversed(range(len(graph.calls))):  # a call comes after its parent
            if index in calls:
                calls.add(graph.calls[index].parent)
        return calls

    def _takers(self) -> dict[int, int]:
        """For those that prepare the input of one op of their own module, that op."""
        nodes, consumers = self._graph.nodes, self._graph.consumers()
        takers: dict[int, int] = {}
        for rider in reversed(self.origin):
            if len(consumers[rider]) == 1:
                (consumer,) = consumers[rider]
                taker = takers.get(consumer) if consumer in self.origin else consumer
                if taker is not None and nodes[taker].kind == "op" and nodes[taker].call == nodes[rider].call:
                    takers[rider] = taker
        return takers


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


def _idle_paths(graph: Graph) -> list[str]:
    """The largest modules that have parameters and no node."""
    hidden = {path for node in graph.nodes for path in node.hides}
    reached = {name for node in graph.nodes if node.kind == "parameter" for name in (node.name, *node.aliases)}
    called = (graph.calls[call].path for call in {node.call for node in graph.nodes})
    active, trained = paths.with_ancestors([*called, *hidden, *reached]), {"", *map(paths.parent, reached)}
    found = []
    for parameter in graph.model.parameters:
        steps = list(paths.lineage(parameter.name))
        if not steps or parameter.name in reached or not hidden.isdisjoint(steps):
            continue
        top = next((step for step in reversed(steps) if step not in active), steps[0])
        # A lone parameter gets a box only where it is missed: trainable, and beside others that are trained.
        if top != parameter.name or (parameter.trainable and paths.parent(top) in trained):
            found.append(top)
    return list(dict.fromkeys(found))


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
            for step in paths.with_ancestors((parameter.name, *parameter.aliases)):
                self.owned.setdefault(step, []).append(parameter)
        self.rank: dict[int, int] = {}  # an op's place in the order of running, weights apart
        self._keys: dict[Hashable, int] = {}
        self._owned_keys: dict[str, int] = {}
        self._leaves_taken: dict[Item, list[int]] = {}
        self._times_called = Counter(call.path for call in graph.calls if not call.is_only_region)
        members, arithmetic = self._ops()
        idle = self._idle()
        for index in reversed(range(len(graph.calls))):  # a call comes after its parent
            children = idle.get(index, []) + sorted(members[index], key=lambda item: item.start)
            if index == 0:
                self.root = self._module(0, self._with_terms(children, arithmetic))
            elif members[index]:
                members[graph.calls[index].parent].append(self._module(index, children))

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
            if index in self.reshapes.origin or (index in self.leaf_of and index in consumed):
                continue
            item = self._op(index, node, placed)
            if index in term_of:
                arithmetic.setdefault(term_of[index], []).append(item)
            else:
                members[node.call].append(item)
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
        marks = self.marks.of_modules(self.graph.model)
        for path in _idle_paths(self.graph):
            call = next((once[step] for step in paths.lineage(path) if step in once), 0)
            mark = marks.get(path)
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

    def leaves_taken_by(self, item: Item) -> list[int]:
        """Kept, as each label of a box and of the frames around it asks again."""
        if item not in self._leaves_taken:
            nodes, leaf_of = self.graph.nodes, self.leaf_of
            sources = (source for node in item.nodes for source in nodes[node].inputs if source in leaf_of)
            self._leaves_taken[item] = list(dict.fromkeys(leaf_of[source] for source in sources))
        return self._leaves_taken[item]

    def marks_in(self, items: Iterable[Item]) -> PartMarks:
        if not self.marks.nodes and not self.marks.paths:
            return PartMarks([], uniform=False)
        found: list[Mark | None] = []
        has_plain_ops = False  # with neither a mark nor a weight
        stack = list(items)
        while stack:
            item = stack.pop()
            if item.children:
                stack += item.children
            elif own := [self.marks.nodes[node] for node in item.nodes if node in self.marks.nodes]:
                found += own
            elif item.kind == "op" and self.leaf_of.keys().isdisjoint(item.nodes):
                has_plain_ops = True
            else:
                found.append(item.mark)
        marks = [mark for mark in dict.fromkeys(found) if mark]
        is_alone = len(marks) == 1 and None not in found
        return PartMarks(marks, uniform=is_alone and (marks[0].of_parameters or not has_plain_ops))

    def is_recurrent(self, item: Item) -> bool:
        """Is it torch's RNN, LSTM or GRU? Its weights tell, as users give their own classes those names too."""
        weight = f"{item.path}.weight_hh_l0"
        is_named = weight in self.owned or weight in self.gradients.reached
        return item.kind == "module" and is_named and not any(child.kind == "module" for child in item.children)


def factor_of(node: Node) -> Scalar | tuple[Scalar, ...]:
    """What an op multiplies or divides by, if that is a plain number. Some of torch's ops keep it as an attribute."""
    if node.constant is None and node.attrs and op_name(node.name) in ("Mul", "Div"):
        return dict(node.attrs).get("other")
    return node.constant
