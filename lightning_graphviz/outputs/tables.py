"""A capture's tables: what trains what, each loss's terms, and its saved memory. Names in them stay text."""

import html
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from ..picture.gradients import NOT_UPDATED, Gradients
from ..values import paths
from ..values.base import numel
from ..values.graph import Capture, Graph, Model, Parameter
from ..values.nodes import Term
from ..values.run import Run
from ..values.text import bytes_text, clip, markdown, params_text, plural, printable

TRAINING_HEADER = ("modules", "size", "reached by", "updated by")
_UNREACHED = ("none", "frozen")
_MOST_ROWS = 40  # about a screenful
_MOST_MODULES = 8  # named in one row, so that the table stays narrow

_TERMS_HEADER = ("term", "weight", "value", "share", "share measured at", "trains", "line")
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


def _rest(count: int, most: int, noun: str, width: int) -> list[list[str]]:
    """The last row of a table that was cut short, or none."""
    return [[plural(count - most, f"more {noun}"), *[""] * (width - 1)]] if count > most else []


# What trains what


class TrainingRow(NamedTuple):
    """Modules that the same losses reach and the same optimizers update."""

    modules: str
    size: str
    losses: str
    optimizers: str


def _updated_by(parameter: Parameter, model: Model, *, is_reached: bool, is_used: bool) -> str:
    if model.optimizers is None:
        return "unknown" if is_reached or parameter.trainable else "none"
    holders = ", ".join(model.optimizers[index] for index in parameter.optimizers)
    if holders and not is_used:  # an optimizer passes over a parameter that has no gradient
        return f"none (held by {holders})"
    return holders or "none"


def _cells(capture: Capture) -> dict[str, tuple[str, str]]:
    """For each parameter, what reaches it and what updates it."""
    losses: defaultdict[str, list[str]] = defaultdict(list)
    used = set()
    for graph in capture.graphs:
        gradients = Gradients(graph)
        arrived = gradients.arrived()
        used |= arrived - gradients.discarded
        for name in arrived:
            losses[name].append(f"{graph.name} ({NOT_UPDATED})" if name in gradients.discarded else graph.name)
    cells = {}
    for parameter in capture.model.parameters:
        name = parameter.name
        reached_by = ", ".join(losses[name]) or ("none" if parameter.trainable else "frozen")
        updated_by = _updated_by(parameter, capture.model, is_reached=bool(losses[name]), is_used=name in used)
        cells[name] = reached_by, updated_by
    return cells


def _cells_over_time(capture: Capture, run: Run) -> dict[str, tuple[str, str]]:
    """With the training that begins or ends later in the run."""
    cells, history = _cells(capture), run.history.since(capture.step)
    later = {one.step: _cells(one) for one in run.captures if one.step > capture.step and not one.is_partial}
    last_seen = min(max(later, default=0), history.spans[-1].last if history.spans else 0)
    for parameter in capture.model.parameters:
        name, (losses, optimizers) = parameter.name, cells[parameter.name]
        spans = history.with_gradient(paths.nearest(name, history.modules))
        starts = [(step, *own[name]) for step, own in later.items() if name in own and own[name][0] not in _UNREACHED]
        # A module of the history may also hold parameters that were trained from the start.
        began = spans[0].last if spans and spans[0] != history.spans[0] else None
        if losses not in _UNREACHED:
            if spans and spans[-1].last < last_seen:
                cells[name] = f"{losses}, until step {spans[-1].last}", optimizers
        elif starts:
            step, losses, optimizers = starts[0]
            cells[name] = f"{losses}, from step {min(step, began or step)}", optimizers
        elif began and parameter.trainable:
            cells[name] = (
                "a loss of other batches",
                _updated_by(parameter, capture.model, is_reached=True, is_used=True),
            )
    return cells


def training_table(capture: Capture, run: Run | None = None) -> list[TrainingRow]:
    of_parameter = _cells_over_time(capture, run) if run else _cells(capture)
    groups = defaultdict(list)
    for parameter in capture.model.parameters:
        groups[of_parameter[parameter.name]].append(parameter)
    index, rows = paths.Index(p.name for p in capture.model.parameters), []
    for cells, members in islice(groups.items(), _MOST_ROWS):
        modules = paths.summary(index.cover([p.name for p in members]), _MOST_MODULES)
        rows.append(TrainingRow(modules, params_text(sum(numel(p.shape) for p in members)), *cells))
    return rows + [TrainingRow(*row) for row in _rest(len(groups), _MOST_ROWS, "row", len(TRAINING_HEADER))]


# A loss's terms, and which of them trains which module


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


def _trains_text(term: Term, gradients: Gradients) -> str:
    if term.cut is not None:
        return f"nothing (cut by {term.cut})" if term.cut else "nothing (cut from the graph)"
    if not term.trains:
        return "nothing of the model" if term.nodes else "nothing"
    trained, discarded = (paths.summary(some, _MOST_MODULES_OF_A_TERM) for some in gradients.reach_of(term))
    return f"{trained or 'nothing'}; {discarded} ({NOT_UPDATED})" if discarded else trained


def _matrix(graph: Graph, gradients: Gradients) -> Table:
    """Modules that the same terms train share a row. The terms that do not fit share the last column."""
    terms = graph.terms
    alone = len(terms) if len(terms) <= _MOST_MATRIX_COLUMNS else _MOST_MATRIX_COLUMNS - 1
    header = ["modules", *(clip(term.name, _LONGEST_NAME) for term in terms[:alone])]
    columns = [set(gradients.reached_by([term])) for term in terms[:alone]]
    if rest := terms[alone:]:
        header.append(f"any of {len(rest):,} more")
        columns.append(set(gradients.reached_by(rest)))
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in gradients.reached_by(terms):
        mark = "reached only" if name in gradients.discarded else "yes"
        groups.setdefault(tuple(mark if name in reached else "" for reached in columns), []).append(name)
    shown = islice(groups.items(), _MOST_MATRIX_ROWS)
    rows = [[paths.summary(gradients.index.cover(names), _MOST_MODULES_OF_A_TERM), *cells] for cells, names in shown]
    rows += _rest(len(groups), _MOST_MATRIX_ROWS, "row", len(header))
    return Table(f"Which term of {graph.name} trains which module", header, rows)


def term_tables(graph: Graph) -> list[Table]:
    """None for a loss that is one plain term, as they would only repeat what trains what."""
    if len(graph.terms) < 2 and all(term.weight in (1, None) and term.cut is None for term in graph.terms):
        return []
    gradients, rows = Gradients(graph), []
    for term in graph.terms[:_MOST_ROWS]:
        figures = _number_text(term.weight), _number_text(term.value), share_text(term.share)
        rows.append([clip(term.name, _LONGEST_NAME), *figures, term.met_at, _trains_text(term, gradients), term.source])
    rows += _rest(len(graph.terms), _MOST_ROWS, "term", len(_TERMS_HEADER))
    tables = [Table(f"Terms of {graph.name}", _TERMS_HEADER, rows)]
    if len(graph.terms) > 1 and len((matrix := _matrix(graph, gradients)).rows) > 1:  # one row would repeat `trains`
        tables.append(matrix)
    return tables


# Memory saved for backward


class MemoryHolder(NamedTuple):
    """A module, or the modules of one class at the same place in each block of a stack."""

    modules: tuple[str, ...]
    kind: str
    size: int  # in bytes, of all together


def largest_holders(graph: Graph) -> list[MemoryHolder]:
    """A storage counts for the first op that saved it."""
    first_savers = {storage: graph.call_of(node) for node in reversed(graph.nodes) for storage in node.saved}
    alike: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for storage, call in sorted(first_savers.items()):
        if size := graph.storages[storage]:
            alike[paths.pattern(call.path), call.kind][call.path] += size
    holders = [MemoryHolder(tuple(sizes), kind, sizes.total()) for (_, kind), sizes in alike.items()]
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
