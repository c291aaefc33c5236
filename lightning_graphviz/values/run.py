"""A run: what one model's training left behind, through any resumes."""

from .base import Value
from .graph import Capture, Finding
from .history import History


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
