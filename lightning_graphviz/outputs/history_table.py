"""A run's history at a glance: a few rows by a few stretches of steps."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

from ..values import paths
from ..values.history import History, Number, Series
from ..values.text import number_text
from .tables import Table, share_text
from .terminal import table_width

_MOST_ROWS = 8  # of each kind
_MOST_COLUMNS, _FEWEST_COLUMNS = 6, 3


def history_table(history: History, width: float = math.inf) -> Table | None:
    """With longer stretches, if that makes it fit the width."""
    if len(history.spans) < 2:
        return None
    for count in range(_MOST_COLUMNS, _FEWEST_COLUMNS - 1, -1):
        table = _table(history, _columns(history, count))
        if table_width([table.header, *table.rows]) <= width:
            break
    return table


def _table(history: History, columns: list[slice]) -> Table:
    rows = []
    for loss in history.of_kind("loss"):
        rows += _loss_rows(loss, columns)
    for series in [*history.of_kind("rate")[:_MOST_ROWS], *history.of_kind("weight"), *history.of_kind("share")]:
        if series.kind != "weight" or len(set(series.values) - {None}) > 1:  # a fixed one is in the table of terms
            form = _share if series.kind == "share" else _short
            rows.append([f"{series.kind} of {series.name}", *(_last(series.values[one], form) for one in columns)])
    gradients = dict(zip(history.modules, zip(*(span.sizes for span in history.spans))))
    updates = {series.name: series.values for series in history.of_kind("update")}
    updates = {module: updates[module] for module in gradients if module in updates} | updates  # in the same order
    for title, by_module, absent in (("gradient", gradients, "none"), ("update", updates, "")):
        for name, members in _groups(list(by_module)):
            cells = ([value for module in members for value in by_module[module][one]] for one in columns)
            subject = f"module {name}" if name.isdigit() else name
            rows.append([f"{title} of {subject}", *(_largest(values, _short) or absent for values in cells)])
    steps = ((history.spans[one.start].first, history.spans[one.stop - 1].last) for one in columns)
    header = ["steps", *(str(a) if a == b else f"{a}–{b}" for a, b in steps)]
    return Table("How the run went", header, rows)


def _columns(history: History, most: int) -> list[slice]:
    """Of the spans, each with about as many steps."""
    first = history.spans[0].first
    width = math.ceil((history.spans[-1].last + 1 - first) / most)
    starts = {(span.first - first) // width: at for at, span in reversed(list(enumerate(history.spans)))}
    bounds = [*sorted(starts.values()), len(history.spans)]
    return [slice(start, stop) for start, stop in pairwise(bounds)]


def _loss_rows(loss: Series, columns: list[slice]) -> list[list[str]]:
    name = "loss" if loss.name == "loss" else f"loss {loss.name}"
    means = [_mean(loss.means[one], loss.counts[one]) for one in columns]
    peaks = [_largest(loss.values[one], number_text) for one in columns]
    if peaks == means:  # as where each column is one step
        return [[name, *means]]
    return [[f"mean {name}", *means], [f"peak {name}", *peaks]]


def _mean(means: Sequence[Number], counts: Sequence[int]) -> str:
    if "non-finite" in means:
        return "NaN/inf"
    total = sum(mean * count for mean, count in zip(means, counts) if isinstance(mean, float))
    return number_text(total / sum(counts)) if sum(counts) else ""


def _short(number: float) -> str:
    return number_text(number, 2)


def _share(share: float) -> str:
    return share_text(min(share, 0.999))  # it is stored to three digits, so 1 need not be all


def _largest(values: Iterable[Number], form: Callable[[float], str]) -> str:
    found = [value for value in values if value is not None]
    numbers = [value for value in found if not isinstance(value, str)]
    if len(numbers) < len(found):
        return "NaN/inf"
    return form(max(numbers, key=abs)) if numbers else ""


def _last(values: Sequence[Number], form: Callable[[float], str]) -> str:
    return _largest([value for value in values if value is not None][-1:], form)


def _groups(modules: Sequence[str]) -> list[tuple[str, list[str]]]:
    """The modules, taken together at the greatest depth that fits. Those that still don't share the last row."""
    groups: dict[str, list[str]] = {}
    for depth in range(max((module.count(".") for module in modules), default=0) + 1, 0, -1):
        groups = {}
        for module in modules:
            groups.setdefault(".".join(module.split(".")[:depth]), []).append(module)
        if len(groups) <= _MOST_ROWS:
            return list(groups.items())
    rows = list(groups.items())
    rest = dict(rows[_MOST_ROWS - 1 :])
    return [*rows[: _MOST_ROWS - 1], (paths.summary(rest, 2), [module for some in rest.values() for module in some])]
