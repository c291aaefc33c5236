"""A run's history: the size of each module's gradient over the steps."""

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
