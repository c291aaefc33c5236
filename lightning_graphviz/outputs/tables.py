"""A capture's tables: what trains what, each loss's terms, and its saved memory. Names in them stay text."""

import html
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from ..values import paths
from ..values.base import numel
from ..values.graph import Capture, Graph, Model, Parameter
from ..values.nodes import Term
from ..values.text import bytes_text, clip, markdown, params_text, plural, printable

TRAINING_HEADER = ("modules", "size", "reached by", "updated by")
NOT_UPDATED = "reached, not updated by this loss"
_MOST_ROWS = 40  # about a screenful
_MOST_MODULES = 8  # named in one row, so that the table stays narrow

_TERMS_HEADER = ("term", "weight", "value", "share", "share measured at", "trains", "line")
_MOST_TERMS = 40  # about a screenful
_MOST_MODULES_OF_A_TERM = 4  # named in one cell, so that the tables stay narrow
_LONGEST_NAME = 40  # a dict key may be a whole sentence
_MOST_MATRIX_ROWS = 12  # it is to be taken in at a glance
_MOST_MATRIX_COLUMNS = 6  # with the modules, they fit 100 characters

_MOST_HOLDERS = 5


class Table(NamedTuple):
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def html_text(text: str) -> str:
    return html.escape(printable(text))


def _markdown_row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(map(markdown, cells))} |"


def table_markdown(table: Table) -> str:
    heading = [f"## {markdown(table.title)}", ""]
    header = [_markdown_row(table.header), "|" + "---|" * len(table.header)]
    return "\n".join([*heading, *header, *map(_markdown_row, table.rows)])


def _html_row(cells: Sequence[str], tag: str) -> str:
    # Jupyter would align them to the right.
    return "<tr>" + "".join(f'<{tag} style="text-align: left">{html_text(cell)}</{tag}>' for cell in cells) + "</tr>"


def table_html(table: Table) -> str:
    head = _html_row(table.header, "th")
    body = "".join(_html_row(row, "td") for row in table.rows)
    return f"<p><b>{html_text(table.title)}</b></p><table><thead>{head}</thead><tbody>{body}</tbody></table>"


# What trains what


class TrainingRow(NamedTuple):
    """Modules that the same losses reach and the same optimizers update."""

    modules: str
    size: str
    losses: str
    optimizers: str


def discarded_parameters(graph: Graph) -> set[str]:
    return set(graph.measured.discarded if graph.measured else ())


def reached_parameters(graph: Graph) -> set[str]:
    """The parameters in the graph, and the trainable ones of modules that ran inside an opaque op."""
    reached = {node.name for node in graph.nodes if node.kind == "parameter"}
    if hidden := {path for node in graph.nodes for path in node.hides}:
        trainable = (parameter.name for parameter in graph.model.parameters if parameter.trainable)
        reached.update(name for name in trainable if not hidden.isdisjoint(paths.lineage(name)))
    return reached


def parameters_with_gradient(graph: Graph, model: Model) -> set[str]:
    """Compiled code is linked also to parameters that it sends no gradient."""
    measured = {parameter.name for parameter in model.parameters if parameter.gradient is not None}
    return reached_parameters(graph) & measured if measured else reached_parameters(graph)


def _updated_by(parameter: Parameter, model: Model, *, is_reached: bool, is_used: bool) -> str:
    if model.optimizers is None:
        return "unknown" if is_reached or parameter.trainable else "none"
    holders = ", ".join(model.optimizers[index] for index in parameter.optimizers)
    if holders and not is_used:  # an optimizer passes over a parameter that has no gradient
        return f"none (held by {holders})"
    return holders or "none"


def _training_groups(capture: Capture) -> dict[tuple[str, str], list[Parameter]]:
    """The parameters, by the losses that reach them and the optimizers that update them."""
    losses: defaultdict[str, list[str]] = defaultdict(list)
    used = set()
    for graph in capture.graphs:
        reached, discarded = parameters_with_gradient(graph, capture.model), discarded_parameters(graph)
        used |= reached - discarded
        for name in reached:
            losses[name].append(f"{graph.name} ({NOT_UPDATED})" if name in discarded else graph.name)
    groups = defaultdict(list)
    for parameter in capture.model.parameters:
        name = parameter.name
        reached_by = ", ".join(losses[name]) or ("none" if parameter.trainable else "frozen")
        updated_by = _updated_by(parameter, capture.model, is_reached=bool(losses[name]), is_used=name in used)
        groups[reached_by, updated_by].append(parameter)
    return groups


def training_table(capture: Capture) -> list[TrainingRow]:
    groups = _training_groups(capture)
    index = paths.Index(p.name for p in capture.model.parameters)
    rows = []
    for (losses, optimizers), members in islice(groups.items(), _MOST_ROWS):
        modules = paths.summary(index.cover([p.name for p in members]), _MOST_MODULES)
        size = params_text(sum(numel(p.shape) for p in members))
        rows.append(TrainingRow(modules, size, losses, optimizers))
    if len(groups) > _MOST_ROWS:
        rows.append(TrainingRow(f"{len(groups) - _MOST_ROWS} more rows", "", "", ""))
    return rows


# A loss's terms, and which of them trains which module


def trained_by(terms: Iterable[Term], parameters: Iterable[str]) -> list[str]:
    covered = {path for term in terms for path in term.trains}
    if "" in covered:  # the model itself
        return list(parameters)
    return [name for name in parameters if not covered.isdisjoint(paths.lineage(name))]


class _TermReach:
    """Turns the paths that terms reach back into parameters, to tell apart those that the loss never updates."""

    def __init__(self, graph: Graph) -> None:
        names = [parameter.name for parameter in graph.model.parameters]
        reached = reached_parameters(graph)
        self.parameters = [name for name in names if name in reached]
        self.discarded = discarded_parameters(graph)
        self._index = paths.Index(names)

    def of(self, terms: Sequence[Term]) -> list[str]:
        return trained_by(terms, self.parameters)

    def text(self, parameters: Sequence[str]) -> str:
        return paths.summary(self._index.cover(parameters), _MOST_MODULES_OF_A_TERM)


def _number_text(number: float | str | None) -> str:
    if number is None:
        return "unknown"
    return number if isinstance(number, str) else f"{number:.4g}"


def share_text(share: float | None) -> str:
    """Only all and nothing are rounded to 100% and 0%."""
    if share is None:
        return ""
    if 0 < share < 0.01:
        return "under 1%"
    return "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def _trains_text(term: Term, reach: _TermReach) -> str:
    if term.cut is not None:
        return f"nothing (cut by {term.cut})" if term.cut else "nothing (cut from the graph)"
    if not term.trains:
        return "nothing of the model" if term.nodes else "nothing"
    reached = reach.of([term]) if reach.discarded else []
    if discarded := [name for name in reached if name in reach.discarded]:
        updated = [name for name in reached if name not in reach.discarded]
        return f"{reach.text(updated) or 'nothing'}; {reach.text(discarded)} ({NOT_UPDATED})"
    return paths.summary(term.trains, _MOST_MODULES_OF_A_TERM) or "the whole model"


def _term_row(term: Term, reach: _TermReach) -> list[str]:
    return [
        clip(term.name, _LONGEST_NAME),
        _number_text(term.weight),
        _number_text(term.value),
        share_text(term.share),
        term.met_at,
        _trains_text(term, reach),
        term.source,
    ]


def _last_row(text: str, header: Sequence[str]) -> list[str]:
    return [text, *[""] * (len(header) - 1)]


def _terms_table(graph: Graph, reach: _TermReach) -> Table:
    rows = [_term_row(term, reach) for term in graph.terms[:_MOST_TERMS]]
    if len(graph.terms) > _MOST_TERMS:
        rows.append(_last_row(plural(len(graph.terms) - _MOST_TERMS, "more term"), _TERMS_HEADER))
    return Table(f"Terms of {graph.name}", _TERMS_HEADER, rows)


def _columns(terms: Sequence[Term]) -> list[tuple[str, Sequence[Term]]]:
    """Each with its heading. The terms that do not fit share the last."""
    alone = len(terms) if len(terms) <= _MOST_MATRIX_COLUMNS else _MOST_MATRIX_COLUMNS - 1
    columns: list[tuple[str, Sequence[Term]]] = [(clip(term.name, _LONGEST_NAME), [term]) for term in terms[:alone]]
    if rest := terms[alone:]:
        columns.append((f"any of {len(rest):,} more", rest))
    return columns


def _matrix(graph: Graph, reach: _TermReach) -> Table:
    """Modules that the same terms train share a row."""
    columns = _columns(graph.terms)
    reached_by_column = [set(reach.of(terms)) for _, terms in columns]
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in reach.parameters:
        mark = "reached only" if name in reach.discarded else "yes"
        cells = tuple(mark if name in reached else "" for reached in reached_by_column)
        if any(cells):
            groups.setdefault(cells, []).append(name)
    header = ["modules", *(heading for heading, _ in columns)]
    rows = [[reach.text(names), *cells] for cells, names in islice(groups.items(), _MOST_MATRIX_ROWS)]
    if len(groups) > _MOST_MATRIX_ROWS:
        rows.append(_last_row(plural(len(groups) - _MOST_MATRIX_ROWS, "more row"), header))
    return Table(f"Which term of {graph.name} trains which module", header, rows)


def _is_plain(term: Term) -> bool:
    return term.weight in (1, None) and term.cut is None


def term_tables(graph: Graph) -> list[Table]:
    """None for a loss that is one plain term, as they would only repeat what trains what."""
    is_sum = len(graph.terms) > 1
    if not is_sum and all(map(_is_plain, graph.terms)):
        return []
    reach = _TermReach(graph)
    tables = [_terms_table(graph, reach)]
    if is_sum and len((matrix := _matrix(graph, reach)).rows) > 1:  # one row would repeat the column `trains`
        tables.append(matrix)
    return tables


# Memory saved for backward


class MemoryHolder(NamedTuple):
    """A module, or the modules of one class at the same place in each block of a stack."""

    modules: tuple[str, ...]
    kind: str
    size: int  # in bytes, of all together


def _bytes_by_module(graph: Graph) -> Counter[tuple[str, str]]:
    """By path and class. A storage counts for the first op that saved it."""
    first_savers = {storage: node for node in reversed(graph.nodes) for storage in node.saved}
    sizes: Counter[tuple[str, str]] = Counter()
    for storage, node in sorted(first_savers.items()):
        call = graph.call_of(node)
        sizes[call.path, call.kind] += graph.storages[storage]
    return sizes


def largest_holders(graph: Graph) -> list[MemoryHolder]:
    alike: defaultdict[tuple[str, str], dict[str, int]] = defaultdict(dict)
    for (path, kind), size in _bytes_by_module(graph).items():
        if size:
            alike[paths.pattern(path), kind][path] = size
    holders = [MemoryHolder(tuple(sizes), kind, sum(sizes.values())) for (_, kind), sizes in alike.items()]
    return sorted(holders, key=lambda holder: -holder.size)[:_MOST_HOLDERS]


def memory_json(graph: Graph) -> dict[str, object] | None:
    if not graph.storages:  # as in a DOT file, which tells nothing of memory
        return None
    holders = [{"modules": list(one.modules), "class": one.kind, "bytes": one.size} for one in largest_holders(graph)]
    return {"bytes": sum(graph.storages), "largest": holders}


def memory_tables(graph: Graph) -> list[Table]:
    """One table, or none if nothing was seen to be saved."""
    total, holders = sum(graph.storages), largest_holders(graph)
    if not holders:
        return []
    sizes = [(paths.summary(one.modules) or "(top level)", one.kind, one.size) for one in holders]
    if rest := total - sum(one.size for one in holders):
        sizes.append(("(all others)", "", rest))
    rows = [(name, kind, bytes_text(size), f"{size / total:.0%}") for name, kind, size in sizes]
    title = f"Saved for backward by {graph.name}: {bytes_text(total)}"
    return [Table(title, ("held by", "class", "in all", "share"), rows)]
