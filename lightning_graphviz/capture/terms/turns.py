"""Takes the turns of a loop that add up the same thing for one term."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence

from ...values import paths
from ...values.graph import Graph
from ..lines import Stretch
from .naming import nearest_module, telling_op
from .split import Part

_FEWEST_TURNS = 3  # two alike with different weights, or with no line known, may well be two terms
MOST_TERMS = 64  # past this they are grouped by their op alone; each costs a table's row and hooks


def _kinds(graph: Graph, parts: Sequence[Part], stretch_of: Callable[[int], Stretch]) -> list[Hashable]:
    """Equal for what one place in the code makes each time that it runs."""
    kinds: list[Hashable] = []
    in_line_run: Counter[Hashable] = Counter()
    for part in parts:
        stretch, op = stretch_of(part.node), telling_op(graph, part.node)
        in_line_run[stretch.line_run, op] += 1 if stretch.line else 0  # `f(a) + f(b)` on one line are two
        kinds.append(
            (
                stretch.line,
                in_line_run[stretch.line_run, op],
                op,
                paths.pattern(nearest_module(graph, part.node)),
                part.reduction,
            )
        )
    return kinds


def _grouped(parts: Sequence[Part], kinds: Sequence[Hashable]) -> list[list[Part]]:
    groups: dict[Hashable, list[Part]] = {}
    for part, kind in zip(parts, kinds):
        groups.setdefault(kind, []).append(part)
    return list(groups.values())


def group_turns(
    graph: Graph, parts: Sequence[Part], names: Mapping[int, str], stretch_of: Callable[[int], Stretch]
) -> list[list[Part]]:
    """In the order of the sum. A variable of a loop names only its last turn, so several names mean several terms."""
    groups = []
    for group in _grouped(parts, _kinds(graph, parts, stretch_of)):
        is_short_loop = stretch_of(group[0].node).line is not None and len({part.weight for part in group}) == 1
        named = {names[part.node] for part in group if part.node in names}
        if len(named) <= 1 and (len(group) >= _FEWEST_TURNS or is_short_loop):
            groups.append(group)
        else:
            groups += _grouped(group, [part.node for part in group])
    if len(groups) > MOST_TERMS:
        groups = _grouped(parts, [telling_op(graph, part.node) for part in parts])
    order = {part: position for position, part in enumerate(parts)}
    return sorted(groups, key=lambda group: order[group[0]])
