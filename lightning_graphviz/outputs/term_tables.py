"""A loss as its author wrote it: a table of its terms, and a matrix of which term trains which module."""

from collections.abc import Sequence
from itertools import islice

from ..values import paths
from ..values.graph import Graph
from ..values.nodes import Term
from ..values.text import clip, plural
from .tables import Table
from .training_table import NOT_UPDATED, discarded_parameters, reached_parameters

_HEADER = ("term", "weight", "value", "share", "share measured at", "trains", "line")
_MOST_TERMS = 40  # about a screenful
_MOST_MODULES = 4  # named in one cell, so that the tables stay narrow
_LONGEST_NAME = 40  # a dict key may be a whole sentence
_MOST_MATRIX_ROWS = 12  # it is to be taken in at a glance
_MOST_MATRIX_COLUMNS = 6  # with the modules, they fit 100 characters


class _Reach:
    """Turns the paths that terms reach back into parameters, to tell apart those that the loss never updates."""

    def __init__(self, graph: Graph) -> None:
        names = [parameter.name for parameter in graph.model.parameters]
        reached = reached_parameters(graph)
        self.parameters = [name for name in names if name in reached]
        self.discarded = discarded_parameters(graph)
        self._index = paths.Index(names)

    def of(self, terms: Sequence[Term]) -> list[str]:
        covered = {path for term in terms for path in term.trains}
        if "" in covered:  # the model itself
            return self.parameters
        return [name for name in self.parameters if not covered.isdisjoint(paths.lineage(name))]

    def text(self, parameters: Sequence[str]) -> str:
        return paths.summary(self._index.cover(parameters), _MOST_MODULES)


def _number_text(number: float | str | None) -> str:
    if number is None:
        return "unknown"
    return number if isinstance(number, str) else f"{number:.4g}"


def _share_text(share: float | None) -> str:
    """Only all and nothing are rounded to 100% and 0%."""
    if share is None:
        return ""
    if 0 < share < 0.01:
        return "under 1%"
    return "over 99%" if 0.99 < share < 1 else f"{share:.0%}"


def _trains_text(term: Term, reach: _Reach) -> str:
    if term.cut is not None:
        return f"nothing (cut by {term.cut})" if term.cut else "nothing (cut from the graph)"
    if not term.trains:
        return "nothing of the model" if term.nodes else "nothing"
    reached = reach.of([term]) if reach.discarded else []
    if discarded := [name for name in reached if name in reach.discarded]:
        updated = [name for name in reached if name not in reach.discarded]
        return f"{reach.text(updated) or 'nothing'}; {reach.text(discarded)} ({NOT_UPDATED})"
    return paths.summary(term.trains, _MOST_MODULES) or "the whole model"


def _term_row(term: Term, reach: _Reach) -> list[str]:
    return [
        clip(term.name, _LONGEST_NAME),
        _number_text(term.weight),
        _number_text(term.value),
        _share_text(term.share),
        term.met_at,
        _trains_text(term, reach),
        term.source,
    ]


def _last_row(text: str, header: Sequence[str]) -> list[str]:
    return [text, *[""] * (len(header) - 1)]


def _terms_table(graph: Graph, reach: _Reach) -> Table:
    rows = [_term_row(term, reach) for term in graph.terms[:_MOST_TERMS]]
    if len(graph.terms) > _MOST_TERMS:
        rows.append(_last_row(plural(len(graph.terms) - _MOST_TERMS, "more term"), _HEADER))
    return Table(f"Terms of {graph.name}", _HEADER, rows)


def _columns(terms: Sequence[Term]) -> list[tuple[str, Sequence[Term]]]:
    """Each with its heading. The terms that do not fit share the last."""
    alone = len(terms) if len(terms) <= _MOST_MATRIX_COLUMNS else _MOST_MATRIX_COLUMNS - 1
    columns: list[tuple[str, Sequence[Term]]] = [(clip(term.name, _LONGEST_NAME), [term]) for term in terms[:alone]]
    if rest := terms[alone:]:
        columns.append((f"any of {len(rest):,} more", rest))
    return columns


def _matrix(graph: Graph, reach: _Reach) -> Table:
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
    reach = _Reach(graph)
    tables = [_terms_table(graph, reach)]
    if is_sum and (matrix := _matrix(graph, reach)).rows:
        tables.append(matrix)
    return tables
