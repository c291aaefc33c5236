"""Takes the turns of a loop that add up the same thing for one term."""

from collections.abc import Callable, Hashable, Sequence

from ...values import paths
from ...values.graph import Graph
from .naming import nearest_module, telling_op
from .split import Part

_FEWEST_TURNS = 3  # two alike with different weights, or with no site known, may well be two terms
MOST_TERMS = 64  # past this they are grouped by their op alone; each costs a table's row and hooks


def _grouped(parts: Sequence[Part], key: Callable[[Part], Hashable]) -> list[list[Part]]:
    groups: dict[Hashable, list[Part]] = {}
    for part in parts:
        groups.setdefault(key(part), []).append(part)
    return list(groups.values())


def group_turns(graph: Graph, parts: Sequence[Part], site_of: Callable[[int], Hashable]) -> list[list[Part]]:
    """In the order of the sum. A turn is what one place in the code makes each time that it runs."""

    def kind(part: Part) -> Hashable:
        return site_of(part.node), telling_op(graph, part.node), paths.pattern(nearest_module(graph, part.node))

    groups = []
    for group in _grouped(parts, kind):
        is_short_loop = site_of(group[0].node) is not None and len({part.weight for part in group}) == 1
        if len(group) >= _FEWEST_TURNS or is_short_loop:
            groups.append(group)
        else:
            groups += _grouped(group, lambda part: part.node)
    if len(groups) > MOST_TERMS:
        groups = _grouped(parts, lambda part: telling_op(graph, part.node))
    order = {part: position for position, part in enumerate(parts)}
    return sorted(groups, key=lambda group: order[group[0]])


def weight_of(group: Sequence[Part]) -> float | None:
    """None if it differs between the turns."""
    if len({part.node for part in group}) == 1:
        return sum(part.weight for part in group)
    weights = {part.weight for part in group}
    return weights.pop() if len(weights) == 1 else None
