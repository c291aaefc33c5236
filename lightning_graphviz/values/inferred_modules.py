"""Guesses each op's module from parameter names, for graphs that were not recorded.

An op that takes a parameter belongs to that parameter's module. One that takes none belongs to the
lowest module around the two nearest ops that do.
"""

from msgspec.structs import replace

from . import paths
from .graph import LEAF_KINDS, Call, Graph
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
        if node.kind != "op" or index in leaf_of:
            continue
        for leaf in (leaf_of[source] for source in node.inputs if source in leaf_of):
            if (taken := graph.nodes[leaf]).name:
                uses[leaf] = uses.get(leaf, -1) + 1
                turn = uses[leaf] % (1 + len(taken.aliases))
                anchors.setdefault(index, []).append(taken.aliases[turn - 1] if turn else taken.name)
    return anchors


def with_modules(graph: Graph) -> Graph:
    """The graph itself if it has module calls; otherwise a copy with those that its names imply."""
    if len(graph.calls) > 1:
        return graph
    leaf_of = weights(graph)
    anchors = _anchors(graph, leaf_of)
    if not anchors:
        return graph
    kinds = dict(graph.model.modules)
    named = {step for names in anchors.values() for name in names for step in paths.lineage(name)}
    # A list of blocks has no ops of its own, so what lies between its blocks goes to its owner.
    lists = {paths.parent(path) for path in named if path.rpartition(".")[2].isdigit()}
    calls = [graph.calls[0]]
    stack = [0]
    call_of = [0] * len(graph.nodes)
    used: set[str] = set()  # the parameters of the innermost open call
    previous = -1
    for index, names in anchors.items():
        owner = paths.common(map(paths.parent, names))
        again = calls[stack[-1]].path == owner and not used.isdisjoint(names)
        while len(stack) > 1 and (again or not paths.within(owner, calls[stack[-1]].path)):
            stack.pop()
            again = False
        call_of[previous + 1 : index] = [stack[-1]] * (index - previous - 1)
        for path in reversed(list(paths.lineage(owner))):
            if len(path) > len(calls[stack[-1]].path) and (path == owner or path not in lists):
                calls.append(Call(path, kinds.get(path, ""), stack[-1]))
                stack.append(len(calls) - 1)
                used = set()
        used.update(names)
        call_of[index], previous = stack[-1], index
    for index in reversed(range(len(graph.nodes))):  # a weight goes with its first consumer
        for source in graph.nodes[index].inputs:
            if source in leaf_of:
                call_of[source] = call_of[index]
    nodes = tuple(replace(node, call=call) for node, call in zip(graph.nodes, call_of))
    return replace(graph, nodes=nodes, calls=tuple(calls))
