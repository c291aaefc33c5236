"""A run's history for the page: its numbers, and marks for its captures, changes of graph and warnings."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from ...findings import judge_saved
from ...picture.dot import MARKS, RAMP
from ...values.errors import GraphError
from ...values.graph import Capture, Finding
from ...values.history import History, Return
from .catalog import Listed
from .source import Stored

_WARNINGS_KEPT = 1_000  # of so many captures; a live run's history is asked for again at each refresh


class _TimelineMark(NamedTuple):
    step: int
    kind: str
    text: str
    capture: str  # the id of the one to go to
    code: str = ""
    loss: str = ""  # this and the target are left to the finding's card in that capture
    target: str = ""


def _capture_marks(captures: Sequence[Listed]) -> Iterator[_TimelineMark]:
    for stored, header in captures:
        yield _TimelineMark(header.step, "capture", f"Captured at step {header.step}", stored.id)


def _graph_marks(captures: Sequence[Listed], returns: Sequence[Return]) -> Iterator[_TimelineMark]:
    whole = [one for one in captures if one.header.whole]
    first_at = {one.header.step: one for one in reversed(whole)}
    shown = [(one.header.step, one) for one in whole]
    shown += [(back.step, first_at[back.capture]) for back in returns if back.capture in first_at]
    first_seen: dict[str, int] = {}
    current = None
    for step, (stored, header) in sorted(shown, key=lambda pair: pair[0]):
        if current not in (None, header.fingerprint):
            earlier = first_seen.get(header.fingerprint)
            text = "The graph changes" if earlier is None else f"The graph returns to that of step {earlier}"
            yield _TimelineMark(step, "graph", text, stored.id)
        current = header.fingerprint
        first_seen.setdefault(current, step)


class Timelines:
    def __init__(self, read: Callable[[Stored], Capture]) -> None:
        self._warnings = lru_cache(_WARNINGS_KEPT)(lambda stored: judge_saved(read(stored)).warnings)

    def json(self, captures: Sequence[Listed], history: History) -> dict[str, Any]:
        """`captures` are those of the fits that the history covers."""
        marks = [*_capture_marks(captures), *_graph_marks(captures, history.returns), *self._finding_marks(captures)]
        return {
            "shades": RAMP,
            "not_finite": MARKS["warning"].line,
            "modules": history.modules,
            "spans": [msgspec.structs.asdict(span) for span in history.spans],
            "series": [msgspec.structs.asdict(series) for series in history.series],
            "marks": [mark._asdict() for mark in sorted(marks, key=lambda mark: mark.step)],
        }

    def _finding_marks(self, captures: Sequence[Listed]) -> Iterator[_TimelineMark]:
        """Each warning once, in the first capture that has it."""
        told: set[tuple[str, tuple[str, ...]]] = set()
        for one in captures:
            news = [finding for finding in self._warnings_of(one) if (finding.code, finding.subjects) not in told]
            told.update((finding.code, finding.subjects) for finding in news)
            for finding in news:
                step = one.header.step if finding.step is None else finding.step
                yield _TimelineMark(step, "finding", finding.message, one.stored.id, finding.code)

    def _warnings_of(self, listed: Listed) -> Sequence[Finding]:
        try:
            return self._warnings(listed.stored) if listed.header.warnings else ()
        except GraphError:  # the capture keeps its own mark, which leads to the cause
            return ()
