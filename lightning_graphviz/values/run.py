"""A run: what one model's training left behind, through any resumes."""

from collections.abc import Iterable

from msgspec.structs import replace

from .base import Value
from .graph import Capture, Finding
from .history import History, Span


class Run(Value, frozen=True):
    identity: str  # empty if it was stored without one
    captures: tuple[Capture, ...]  # in the order in which they were taken
    history: History = History()

    @property
    def warnings(self) -> tuple[Finding, ...]:
        """Each from the first capture that has it."""
        warnings: list[Finding] = []
        for capture in self.captures:
            known = {(finding.code, finding.subjects) for finding in warnings}
            warnings += [finding for finding in capture.warnings if (finding.code, finding.subjects) not in known]
        return tuple(warnings)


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
