"""Keeps each module's gradient size over the run, in bounded memory."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial

from ..values import paths
from ..values.base import Size, as_size
from ..values.history import History, Span
from ..values.measurements import Episode

# Together they keep the file under 400 kB.
MOST_MODULES = 200  # in a larger model, modules are taken together at the depth that fits
MOST_SPANS = 200  # past this, neighbours are merged in pairs
_FEWEST_SPANS = 8  # where even the top level has more modules, all are kept, with fewer spans

_RECENT_STEPS = 20
_FEWEST_STEPS = 3  # two early ones to go by, and the last
_TELLING_GROWTH = 100  # healthy gradients vary by ten times from batch to batch
_NO_GRADIENT = -1.0


@dataclass
class _Span:
    first: int
    last: int
    squares: list[float]  # for each module, the largest squared norm; infinite if it was not finite

    def square(self, row: int) -> float:
        """Rows may have been added since."""
        return self.squares[row] if row < len(self.squares) else _NO_GRADIENT

    def take_in(self, last: int, squares: list[float]) -> None:
        self.last = last
        self.squares = [*map(max, self.squares, squares), *squares[len(self.squares) :]]


def _module_at(parameter: str, depth: int) -> str:
    return ".".join((paths.parent(parameter) or parameter).split(".")[:depth])


def _deepest_that_fits(parameters: list[str]) -> int:
    depths = range(max((name.count(".") for name in parameters), default=1), 0, -1)
    return next((depth for depth in depths if len({_module_at(name, depth) for name in parameters}) <= MOST_MODULES), 1)


def _size(square: float) -> Size | None:
    return None if square < 0 else as_size(float(f"{math.sqrt(square):.4g}"))


def _history_of(modules: list[str], spans: list[_Span]) -> History:
    rows = [row for row in range(len(modules)) if any(span.square(row) >= 0 for span in spans)]
    sized = (Span(span.first, span.last, tuple(_size(span.square(row)) for row in rows)) for span in spans)
    return History(tuple(modules[row] for row in rows), tuple(sized))


class HistoryKeeper:
    def __init__(self) -> None:
        self._depth = 0
        self._modules: dict[str, int] = {}
        self._row_of: dict[str, int] = {}
        self._names: Sequence[str] = ()  # of the last pass, with their rows
        self._rows: list[int] = []
        self._spans: list[_Span] = []
        self._width = 1  # of a span, in steps
        self._recent: deque[_Span] = deque(maxlen=_RECENT_STEPS + 1)

    def _add_parameter(self, name: str) -> None:
        module = _module_at(name, self._depth)
        self._row_of[name] = self._modules.setdefault(module, len(self._modules))

    def add(self, step: int, names: Sequence[str], norms: Sequence[float], parameters: Iterable[str]) -> None:
        if not self._depth:
            self._depth = _deepest_that_fits(list(parameters))
            for name in parameters:
                self._add_parameter(name)
        if names != self._names:
            for name in names:
                self._add_parameter(name)
            self._names, self._rows = names, [self._row_of[name] for name in names]
        if math.isnan(sum(norms)):
            norms = [math.inf if math.isnan(norm) else norm for norm in norms]
        squares = [_NO_GRADIENT] * len(self._modules)
        for row, norm in zip(self._rows, norms):
            squares[row] = norm * norm if squares[row] < 0 else norm * norm + squares[row]
        for spans, width in ((self._recent, 1), (self._spans, self._width)):
            if spans and step - spans[-1].first < width:
                spans[-1].take_in(step, squares)
            else:
                spans.append(_Span(step, step, squares))
        room = MOST_SPANS * MOST_MODULES // max(MOST_MODULES, len(self._modules))
        if len(self._spans) > max(room, _FEWEST_SPANS):
            for earlier, later in zip(self._spans[::2], self._spans[1::2]):
                earlier.take_in(later.last, later.squares)
            self._spans, self._width = self._spans[::2], 2 * self._width

    def snapshot(self) -> Callable[[], History] | None:
        """The history as it is now, for another thread to make."""
        if not self._spans:
            return None
        return partial(_history_of, list(self._modules), [copy(span) for span in self._spans])

    def growth(self) -> Episode | None:
        """Of the top-level module whose gradient has grown most in the last steps, if any has grown much."""
        root = paths.common(map(paths.parent, self._modules))
        tops: dict[str, list[int]] = {}
        for module, row in self._modules.items():
            tops.setdefault(paths.join(root, paths.relative(module, root).partition(".")[0]), []).append(row)
        growths = filter(None, (self._growth_of(module, rows) for module, rows in tops.items()))
        return max(growths, key=lambda growth: growth.after / growth.before, default=None)

    def _growth_of(self, module: str, rows: list[int]) -> Episode | None:
        totals = ((span.first, sum(max(0, span.square(row)) for row in rows)) for span in self._recent)
        sizes = {step: math.sqrt(total) for step, total in totals if 0 < total < math.inf}
        if len(sizes) < _FEWEST_STEPS:
            return None
        (first, *_, last), values = sizes, list(sizes.values())
        # Against the largest of the first quarter, so that one small gradient at the start is no growth.
        if values[-1] < _TELLING_GROWTH * max(values[: max(2, len(values) // 4)]):
            return None
        return Episode("grew", (module,), first, last, before=values[0], after=values[-1])
