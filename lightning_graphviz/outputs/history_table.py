"""A run's history at a glance: a few modules by a few stretches of steps."""

import math
from collections.abc import Sequence

from ..values import paths
from ..values.history import History, Span

_MOST_ROWS = 12
_MOST_COLUMNS = 6  # with the names, they fit 100 characters


def _groups(modules: Sequence[str]) -> dict[str, list[int]]:
    """The modules' positions, taken together at the greatest depth that fits."""
    groups: dict[str, list[int]] = {}
    for depth in range(max(module.count(".") for module in modules) + 1, 0, -1):
        groups = {}
        for position, module in enumerate(modules):
            groups.setdefault(".".join(module.split(".")[:depth]), []).append(position)
        if len(groups) <= _MOST_ROWS:
            break
    return groups


def _largest(spans: Sequence[Span], positions: list[int]) -> str:
    sizes = [size for span in spans for position in positions if (size := span.sizes[position]) is not None]
    numbers = [size for size in sizes if not isinstance(size, str)]
    if len(numbers) < len(sizes):
        return "NaN/inf"
    return f"{max(numbers):.2g}" if numbers else "none"


def history_table(history: History) -> list[list[str]]:
    """With a header. Empty if there is no history."""
    if not history.modules or len(history.spans) < 2:
        return []
    width = math.ceil(len(history.spans) / _MOST_COLUMNS)
    columns = [history.spans[start : start + width] for start in range(0, len(history.spans), width)]
    steps = ((spans[0].first, spans[-1].last) for spans in columns)
    header = ["largest gradient, in steps", *(str(a) if a == b else f"{a}–{b}" for a, b in steps)]
    groups = list(_groups(history.modules).items())
    if len(groups) > _MOST_ROWS:
        rest = groups[_MOST_ROWS - 1 :]
        groups[_MOST_ROWS - 1 :] = [
            (paths.summary((name for name, _ in rest), 2), [p for _, some in rest for p in some])
        ]
    return [header, *([name, *(_largest(spans, positions) for spans in columns)] for name, positions in groups)]
