"""A run's history: its losses, its rates, and each module's gradient and update over the steps."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Literal

from msgspec.structs import replace

from .base import Count, Size, Value
from .errors import GraphError

Number = float | Literal["non-finite"] | None  # None: there was none in these steps
SeriesKind = Literal["loss", "rate", "update", "weight", "share"]

_SPARSE_EVERY = 1024


def is_sparse(step: int) -> bool:
    """0, 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, and each multiple of 1,024. They are the same in every run."""
    return step % _SPARSE_EVERY == 0 or step // (step & -step) <= 3


def next_sparse(step: int) -> int:
    """The first after this one."""
    return next(later for later in range(step + 1, step + _SPARSE_EVERY + 1) if is_sparse(later))


class Span(Value, frozen=True):
    """Some steps in a row."""

    first: Count
    last: Count
    sizes: tuple[Size | None, ...]  # for each module, the largest L2 norm in these steps; None if it got no gradient


class Series(Value, frozen=True):
    """One number over the run. `update` is a module's ‖Δw‖ / ‖w‖, and `weight` and `share` are a term's."""

    kind: SeriesKind
    name: str
    values: tuple[Number, ...]  # for each span the largest in size, so that a spike survives
    means: tuple[Number, ...] = ()  # of a loss, with the count of backward passes that each is over
    counts: tuple[Count, ...] = ()


class Return(Value, frozen=True):
    """The graph went back to a structure that is already written."""

    step: Count
    capture: Count  # the step of that capture


class History(Value, frozen=True):
    modules: tuple[str, ...] = ()
    spans: tuple[Span, ...] = ()
    returns: tuple[Return, ...] = ()
    series: tuple[Series, ...] = ()

    def of_kind(self, kind: SeriesKind) -> list[Series]:
        return [series for series in self.series if series.kind == kind]

    def with_gradient(self, module: str) -> list[Span]:
        if module not in self.modules:
            return []
        at = self.modules.index(module)
        return [span for span in self.spans if span.sizes[at] is not None]

    @property
    def has_modules_that_come_and_go(self) -> bool:
        """As experts do. A step without any gradient is one that a scaler skipped."""
        rows = [[size is None for size in span.sizes] for span in self.spans if any(span.sizes)]
        return any(sum(a != b for a, b in pairwise(column)) > 1 for column in zip(*rows))

    def since(self, step: int) -> "History":
        return self._only(lambda first, _: first >= step)

    def before(self, step: int) -> "History":
        """A span that goes on past the step is left out, as its figures may be of the steps after."""
        return self._only(lambda _, last: last < step)

    def _only(self, is_kept: Callable[[int, int], bool]) -> "History":
        kept = [at for at, span in enumerate(self.spans) if is_kept(span.first, span.last)]
        part = slice(kept[0], kept[-1] + 1) if kept else slice(0)
        series = [replace(s, values=s.values[part], means=s.means[part], counts=s.counts[part]) for s in self.series]
        returns = tuple(back for back in self.returns if is_kept(back.step, back.step))
        return History(self.modules, self.spans[part], returns, tuple(series))

    def lint(self) -> None:
        if any(len(span.sizes) != len(self.modules) for span in self.spans):
            raise GraphError("the history's sizes are not those of its modules")
        for series in self.series:
            of_loss = len(self.spans) if series.kind == "loss" else 0
            if (len(series.values), len(series.means), len(series.counts)) != (len(self.spans), of_loss, of_loss):
                raise GraphError("the history's series are not those of its spans")


def joined_history(of_fits: Iterable[History]) -> History:
    """One history from those of a run's fits, oldest first. Each fit replaces all from its first step on."""
    whole = History()
    for later in of_fits:
        if later.spans:
            whole = whole.before(later.spans[0].first)
        modules = tuple(dict.fromkeys(whole.modules + later.modules))
        spans = _spans_over(whole, modules) + _spans_over(later, modules)
        whole = History(modules, spans, whole.returns + later.returns, _joined_series(whole, later))
    return whole


def _spans_over(history: History, modules: tuple[str, ...]) -> tuple[Span, ...]:
    """Its spans, with a size for each of these modules."""
    if modules == history.modules:
        return history.spans
    spans = []
    for span in history.spans:
        sizes = dict(zip(history.modules, span.sizes))
        spans.append(replace(span, sizes=tuple(map(sizes.get, modules))))
    return tuple(spans)


def _joined_series(earlier: History, later: History) -> tuple[Series, ...]:
    firsts, seconds = ({(one.kind, one.name): one for one in history.series} for history in (earlier, later))
    joined = []
    for kind, name in firsts | seconds:
        a = firsts.get((kind, name)) or _empty(kind, name, len(earlier.spans))
        b = seconds.get((kind, name)) or _empty(kind, name, len(later.spans))
        joined.append(Series(kind, name, a.values + b.values, a.means + b.means, a.counts + b.counts))
    return tuple(joined)


def _empty(kind: SeriesKind, name: str, spans: int) -> Series:
    nothing = (None,) * spans
    return Series(kind, name, nothing, nothing, (0,) * spans) if kind == "loss" else Series(kind, name, nothing)
