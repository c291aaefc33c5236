"""A run's history for the page: its numbers, and marks for its captures, changes of graph and findings."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from ...findings import judge_saved
from ...picture.dot import MARKS, RAMP
from ...values.errors import GraphError
from ...values.graph import Capture
from ...values.history import History, Return, next_sparse
from .catalog import Listed
from .source import Stored

_FINDINGS_KEPT = 1_000  # of so many captures; a live run's history is asked for again at each refresh


class _TimelineMark(NamedTuple):
    step: int
    kind: str
    text: str
    capture: str  # the id of the one to go to
    code: str = ""
    severity: str = ""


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
        self._findings = lru_cache(_FINDINGS_KEPT)(lambda stored: judge_saved(read(stored)).findings)

    def json(self, captures: Sequence[Listed], history: History) -> dict[str, Any]:
        """`captures` are those of the fits that the history covers."""
        marks = [
            _TimelineMark(one.step, "capture", f"Captured at step {one.step}", stored.id) for stored, one in captures
        ]
        marks += [*_graph_marks(captures, history.returns), *self._finding_marks(captures)]
        return {
            "shades": RAMP,
            "not_finite": MARKS["warning"].line,
            "modules": history.modules,
            "spans": [msgspec.structs.asdict(span) for span in history.spans],
            "due": [next_sparse(span.last) for span in history.spans],  # the step of the next sample after each
            "series": [msgspec.structs.asdict(series) for series in history.series],
            "marks": [mark._asdict() for mark in sorted(marks, key=lambda mark: mark.step)],
        }

    def _finding_marks(self, captures: Sequence[Listed]) -> Iterator[_TimelineMark]:
        """Each warning in the first capture that has it; and the notes that have a step, as a passed spike's."""
        told: set[tuple[str, tuple[str, ...]]] = set()
        fits: set[int] = set()
        for stored, header in captures:
            if stored.fit in fits and not header.warnings:  # what is of a whole fit is in its first capture
                continue
            fits.add(stored.fit)
            try:
                findings = self._findings(stored)
            except GraphError:  # the capture keeps its own mark, which leads to the cause
                continue
            for one in findings:
                if (one.code, one.subjects) not in told and (one.severity == "warning" or one.step is not None):
                    step = header.step if one.step is None else one.step
                    yield _TimelineMark(step, "finding", one.message, stored.id, one.code, one.severity)
            told.update((one.code, one.subjects) for one in findings if one.severity == "warning")
