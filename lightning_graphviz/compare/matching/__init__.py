"""Finds what stands for what: losses, modules, parameters and nodes. It says nothing of what that means."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product

from ...values.graph import Capture, Graph
from ..kernels import with_common_kernels
from ..pair import Pair, Side
from .names import Names, pair_names
from .nodes import match_nodes
from .regions import with_open_regions
from .renames import find_renames

# One pair for each loss; a side that lacks it has an empty graph. The flag says that the same code ran other kernels.
_Matching = tuple[Names, list[Pair], bool]


def match(old: Capture, new: Capture) -> _Matching:
    """Ties are broken as seen from one fixed side, so that swapping the sides gives the mirror image."""
    if not _comes_first(new, old):
        return _match(old, new)
    names, pairs, kernels_differ = _match(new, old)
    return names.swapped(), [pair.swapped() for pair in pairs], kernels_differ


def _order(capture: Capture) -> Iterator[Sequence[object]]:
    """Ever more of a capture, as far as it is needed to put two in an order."""
    yield [parameter.name for parameter in capture.model.parameters]
    yield [node.name for graph in capture.graphs for node in graph.nodes]
    yield [f"{path} {kind}" for path, kind in capture.model.modules]
    yield [node.inputs for graph in capture.graphs for node in graph.nodes]
    yield [node.slots for graph in capture.graphs for node in graph.nodes]


def _comes_first(one: Capture, other: Capture) -> bool:
    for ours, theirs in zip(_order(one), _order(other)):
        if ours != theirs:
            return repr(ours) < repr(theirs)
    return False


def _match(old: Capture, new: Capture) -> _Matching:
    names = pair_names(old, new)
    sides, kernels_differ = [], False
    for was, now in _pair_losses(old, new):
        was, now = with_open_regions(was, now, names), with_open_regions(now, was, names.swapped())
        left, right = with_common_kernels(was, now) if was.nodes and now.nodes else (was, now)
        kernels_differ |= left is not was or right is not now
        exact = left.exact and right.exact
        sides.append((Side(left, exact), Side(right, exact)))
    names = names.with_renames(find_renames(names, sides))
    return names, [match_nodes(left, right, names) for left, right in sides], kernels_differ


def _parameters(graph: Graph) -> set[object]:
    return {node.name or node.shape for node in graph.nodes if node.kind == "parameter"}


def _signs_of_a_rename(old: Graph, new: Graph) -> int:
    """Are their ops the same, and are their parameters' shapes? An edit beside the rename leaves one of the two."""
    old_ops, new_ops = (Counter(node.name for node in graph.nodes if node.kind == "op") for graph in (old, new))
    was, now = (Counter(node.shape for node in graph.nodes if node.kind == "parameter") for graph in (old, new))
    return (old_ops == new_ops) + (was == now)


def _pair_losses(old: Capture, new: Capture) -> list[tuple[Graph, Graph]]:
    """By what they train, as a loss's name changes when another joins it."""
    if len(old.graphs) == len(new.graphs) == 1:
        return [(old.graphs[0], new.graphs[0])]
    old_leaves, new_leaves = list(map(_parameters, old.graphs)), list(map(_parameters, new.graphs))
    likeness = {}
    for (i, was), (j, now) in product(enumerate(old.graphs), enumerate(new.graphs)):
        common = len(old_leaves[i] & new_leaves[j]) / max(1, len(old_leaves[i] | new_leaves[j]))
        likeness[i, j] = was.fingerprint == now.fingerprint, common, was.name == now.name, _signs_of_a_rename(was, now)
    twins: dict[int, Graph] = {}
    unpaired = dict(enumerate(new.graphs))
    for i, j in sorted(likeness, key=likeness.__getitem__, reverse=True):
        if i not in twins and j in unpaired and any(likeness[i, j]):
            twins[i] = unpaired.pop(j)
    empty = Graph((), "")
    pairs = [(graph, twins.get(i, empty)) for i, graph in enumerate(old.graphs)]
    return pairs + [(empty, graph) for graph in unpaired.values()]
