"""Tells terms apart: each gets its author's name, or its module's or op's, and the turns of a loop are one term."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from ...values import paths
from ...values.graph import Graph
from ...values.ops import LAYOUT, op_name
from ...values.text import clip, printable
from .split import LossPart

# Names that say only that a value is some loss, or is on its way somewhere.
_EMPTY_WORDS = frozenset(
    {"loss", "losses", "total", "total_loss", "loss_value", "term", "val"}
    | {"out", "output", "outputs", "result", "res", "ret", "tmp"}
)
_UNTELLING = LAYOUT | {"Mean", "Sum", "Neg", "Mul", "Div", "Add"}
_MOST_LETTERS = 60  # a dead term may be named by its whole expression


def is_telling(name: str) -> bool:
    return len(name.strip("_")) > 1 and not name.startswith(("[", ".")) and name.strip("_").lower() not in _EMPTY_WORDS


def _first_input(graph: Graph, index: int) -> int | None:
    return next((source for source in graph.nodes[index].inputs if source is not None), None)


def _telling_op(graph: Graph, index: int) -> str:
    """The last that is more than a mean or a factor. If there is none before a module's output, the very last."""
    last, at = graph.nodes[index], index
    if last.kind != "op":
        return last.name or "a leaf"
    while op_name(graph.nodes[at].name) in _UNTELLING:
        below = _first_input(graph, at)
        if below is None or graph.nodes[below].call != last.call or graph.nodes[below].kind != "op":
            return op_name(last.name)
        at = below
    name, below = op_name(graph.nodes[at].name), _first_input(graph, at)
    is_after_log_softmax = below is not None and op_name(graph.nodes[below].name) == "LogSoftmax"
    return "CrossEntropy" if name.startswith("NllLoss") and is_after_log_softmax else name or last.name


def _nearest_module(graph: Graph, index: int) -> str:
    """The one, called where the term was made, whose output it is mainly of; or the parameter."""
    own, at = graph.nodes[index].call, index
    while graph.nodes[at].call == own and (below := _first_input(graph, at)) is not None:
        at = below
    call = graph.nodes[at].call
    while call and call != own and graph.calls[call].parent not in (own, 0):
        call = graph.calls[call].parent
    return graph.nodes[at].name if call == own and graph.nodes[at].kind == "parameter" else graph.calls[call].path


def module_ending_at(graph: Graph, index: int) -> str:
    """The outermost whose last op it is, short of those that go on to sum the loss. Empty if there is none."""
    later = (graph.nodes[at] for at in range(index + 1, len(graph.nodes)))
    call = next((node.call for node in later if node.kind == "op"), 0)
    still_running = {0}
    while call:
        still_running.add(call)
        call = graph.calls[call].parent
    call = graph.nodes[index].call
    if call in still_running:
        return ""
    while graph.calls[call].parent not in still_running:
        call = graph.calls[call].parent
    return graph.calls[call].path


def _module_of(graph: Graph, index: int | None) -> str:
    if index is None or graph.nodes[index].kind != "op":
        return ""
    return module_ending_at(graph, index) or graph.call_of(graph.nodes[index]).path


def names_for(graph: Graph, nodes: Sequence[int | None], given: Sequence[str]) -> list[str]:
    """One for each term, all different. A term without a node has a given name."""
    modules = [_module_of(graph, node) for node in nodes]
    if len(nodes) == 1 and any(call.path.startswith(f"{modules[0]}.") for call in graph.calls):
        modules = [""]  # it is the model that computes its own loss
    module_counts = Counter(modules)
    names = []
    for name, module, node in zip(given, modules, nodes):
        own_module = module if module_counts[module] == 1 else ""
        names.append(name or own_module or _telling_op(graph, node or 0))
    counts, unique = Counter(names), list[str]()
    for name, node in zip(names, nodes):
        if counts[name] > 1 and node is not None and (module := _nearest_module(graph, node)):
            name = f"{name} of {module}"
        stem = name = printable(clip(name, _MOST_LETTERS))
        copy = 1
        while name in unique:
            copy += 1
            name = f"{stem} ({copy})"
        unique.append(name)
    return unique


_FEWEST_TURNS = 3  # two alike with different weights, or with no site known, may well be two terms
_MOST_TERMS = 64  # past this they are grouped by their op alone; each costs a table's row and hooks


def _grouped(parts: Sequence[LossPart], key: Callable[[LossPart], Hashable]) -> list[list[LossPart]]:
    groups: dict[Hashable, list[LossPart]] = {}
    for part in parts:
        groups.setdefault(key(part), []).append(part)
    return list(groups.values())


def group_turns(graph: Graph, parts: Sequence[LossPart], site_of: Callable[[int], Hashable]) -> list[list[LossPart]]:
    """In the order of the sum. A turn is what one place in the code makes each time that it runs."""

    def kind(part: LossPart) -> Hashable:
        return site_of(part.node), _telling_op(graph, part.node), paths.pattern(_nearest_module(graph, part.node))

    groups = []
    for group in _grouped(parts, kind):
        is_short_loop = site_of(group[0].node) is not None and len({part.weight for part in group}) == 1
        if len(group) >= _FEWEST_TURNS or is_short_loop:
            groups.append(group)
        else:
            groups += _grouped(group, lambda part: part.node)
    if len(groups) > _MOST_TERMS:
        groups = _grouped(parts, lambda part: _telling_op(graph, part.node))
    order = {part: position for position, part in enumerate(parts)}
    return sorted(groups, key=lambda group: order[group[0]])


def weight_of(group: Sequence[LossPart]) -> float | None:
    """None if it differs between the turns."""
    if len({part.node for part in group}) == 1:
        return sum(part.weight for part in group)
    weights = {part.weight for part in group}
    return weights.pop() if len(weights) == 1 else None
