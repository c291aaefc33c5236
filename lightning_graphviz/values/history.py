"""A run's history: the size of each module's gradient over the steps."""

from collections.abc import Iterable

from msgspec.structs import replace

from .base import Count, Size, Value
from .errors import GraphError


class Span(Value, frozen=True):
    """Some steps in a row."""

    first: Count
    last: Count
    sizes: tuple[Size | None, ...]  # for each module, the largest L2 norm in these steps; None if it got no gradient


class Return(Value, frozen=True):
    """The graph went back to a structure that is already written."""

    step: Count
    capture: Count  # the step of that capture


class History(Value, frozen=True):
    modules: tuple[str, ...] = ()
    spans: tuple[Span, ...] = ()
    returns: tuple[Return, ...] = ()

    def lint(self) -> None:
        if any(len(span.sizes) != len(self.modules) for span in self.spans):
            raise GraphError("the history's sizes are not those of its modules")


def joined_history(of_fits: Iterable[History]) -> History:
    """One history from those of a run's fits, oldest first. Each fit replaces all from its first step on."""
    whole = History()
    for later in of_fits:
        if later.spans:
            whole = _before(whole, later.spans[0].first)
        modules = tuple(dict.fromkeys(whole.modules + later.modules))
        spans = _spans_over(whole, modules) + _spans_over(later, modules)
        whole = History(modules, spans, whole.returns + later.returns)
    return whole


def _before(history: History, step: int) -> History:
    spans = tuple(replace(span, last=min(span.last, step - 1)) for span in history.spans if span.first < step)
    returns = tuple(back for back in history.returns if back.step < step)
    return History(history.modules, spans, returns)


def _spans_over(history: History, modules: tuple[str, ...]) -> tuple[Span, ...]:
    """Its spans, with a size for each of these modules."""
    if modules == history.modules:
        return history.spans
    spans = []
    for span in history.spans:
        sizes = dict(zip(history.modules, span.sizes))
        spans.append(replace(span, sizes=tuple(map(sizes.get, modules))))
    return tuple(spans)
