"""Guesses each op's module from parameter names, for graphs that were not recorded.

An op that takes a parameter belongs to that parameter's module. One that takes none belongs to the
lowest module around the two nearest ops that do.
"""

from functools import lru_cache

from msgspec.structs import replace

from . import paths
from .graph import Graph
from .nodes import LEAF_KINDS, Call
from .ops import LAYOUT, op_name


def weights(graph: Graph) -> dict[int, int]:
    """Each leaf, and each op that only transposes, reshapes or casts one, with that leaf."""
    leaf_of: dict[int, int] = {}
    for index, node in enumerate(graph.nodes):
        if node.kind in LEAF_KINDS:
            leaf_of[index] = index
        elif len(node.inputs) == 1 and node.inputs[0] in leaf_of and op_name(node.name) in LAYOUT:
            leaf_of[index] = leaf_of[node.inputs[0]]
    return leaf_of


def _anchors(graph: Graph, leaf_of: dict[int, int]) -> dict[int, list[str]]:
    """The names of the parameters that each op takes. A tied one goes by its next alias at each use."""
    uses: dict[int, int] = {}
    anchors: dict[int, list[str]] = {}
    for index, node in enumerate(graph.nodes):
        if leaf_of.keys().isdisjoint(node.inputs) or node.kind != "op" or index in leaf_of:
            continue
        for leaf in (leaf_of[source] for source in node.inputs if source in leaf_of):
            if (taken := graph.nodes[leaf]).name:
                uses[leaf] = uses.get(leaf, -1) + 1
                turn = uses[leaf] % (1 + len(taken.aliases))
                anchors.setdefault(index, []).append(taken.aliases[turn - 1] if turn else taken.name)
    return anchors


@lru_cache(maxsize=256)  # each turn of a loop asks again
def _owner(parameters: tuple[str, ...]) -> str:
    return paths.common(map(paths.parent, parameters))


class _CallStack:
    """Makes up module calls, as ops that take parameters go by."""

    def __init__(self, graph: Graph, anchors: dict[int, list[str]]) -> None:
        self.calls = [graph.calls[0]]
        self._kinds = dict(graph.model.modules)
        names = {name for taken in anchors.values() for name in taken}
        named = {step for name in names for step in paths.lineage(name)}
        # A list of blocks has no ops of its own, so what lies between its blocks goes to its owner.
        self._lists = {paths.parent(path) for path in named if path.rpartition(".")[2].isdigit()}
        self._open = [0]
        self._used: set[str] = set()  # the parameters of the call opened last

    @property
    def current(self) -> int:
        return self._open[-1]

    def leave_for(self, owner: str, parameters: list[str]) -> None:
        """End the calls that `owner` is not within. A module that takes a parameter again was called again."""
        again = self.calls[self.current].path == owner and not self._used.isdisjoint(parameters)
        while len(self._open) > 1 and (again or not paths.within(owner, self.calls[self.current].path)):
            self._open.pop()
            again = False

    def enter(self, owner: str, parameters: list[str]) -> None:
        """Begin a call for each module from the current one down to `owner`."""
        for path in reversed(list(paths.lineage(owner))):
            if len(path) > len(self.calls[self.current].path) and (path == owner or path not in self._lists):
                self.calls.append(Call(path, self._kinds.get(path, ""), self.current))
                self._open.append(len(self.calls) - 1)
                self._used = set()
        self._used.update(parameters)


def with_modules(graph: Graph) -> Graph:
    """The graph itself if it has module calls; otherwise a copy with those that its names imply."""
    if len(graph.calls) > 1 or not any(node.name for node in graph.nodes if node.kind in LEAF_KINDS):
        return graph
    leaf_of = weights(graph)
    anchors = _anchors(graph, leaf_of)
    stack = _CallStack(graph, anchors)
    call_of = [0] * len(graph.nodes)
    previous = -1
    for index, parameters in anchors.items():
        owner = _owner(tuple(parameters))
        stack.leave_for(owner, parameters)
        call_of[previous + 1 : index] = [stack.current] * (index - previous - 1)
        stack.enter(owner, parameters)
        call_of[index], previous = stack.current, index
    for index in reversed(range(len(graph.nodes))):  # a weight goes with its first consumer
        for source in graph.nodes[index].inputs:
            if source in leaf_of:
                call_of[source] = call_of[index]
    if len(stack.calls) == 1:
        return graph
    nodes = tuple(replace(node, call=call) for node, call in zip(graph.nodes, call_of))
    return replace(graph, nodes=nodes, calls=tuple(stack.calls))
