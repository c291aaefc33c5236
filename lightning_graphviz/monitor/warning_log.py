"""Tells the user each warning once, and takes it back if later steps disprove it."""

from ..values import paths
from ..values.graph import Capture, Finding
from ..values.text import printable
from . import console


class WarningLog:
    def __init__(self, *, speaks: bool) -> None:
        self._speaks = speaks
        self._subjects: dict[str, set[str]] = {}  # by code; the empty path stands for a finding without any

    def __contains__(self, finding: Finding) -> bool:
        return all(self._covers(finding.code, subject) for subject in finding.subjects or [""])

    def _covers(self, code: str, subject: str) -> bool:
        return not self._subjects.get(code, set()).isdisjoint([subject, *paths.lineage(subject)])

    def tell(self, capture: Capture) -> list[str]:
        """Warn of what is new, and give the texts."""
        new = [finding for finding in capture.warnings if finding not in self]
        for finding in new:
            self._subjects.setdefault(finding.code, set()).update(finding.subjects or [""])
            if self._speaks or _only_this_rank_knows(finding, capture):
                console.warn(_text(finding) if self._speaks else f"On rank {capture.rank}: {_text(finding)}")
        return list(map(_text, new))

    def withdraw(self, old: Capture, new: Capture) -> None:
        for finding in old.warnings:
            left = {subject for kept in new.warnings if kept.code == finding.code for subject in kept.subjects or [""]}
            above = {step for subject in left for step in paths.lineage(subject)}
            gone = [s for s in finding.subjects or [""] if s not in above and left.isdisjoint([s, *paths.lineage(s)])]
            self._subjects.get(finding.code, set()).difference_update(gone)
            if gone and self._speaks:
                about = f" about {paths.summary(gone)}" if finding.subjects else ""
                console.say(printable(f"the warning [{finding.code}]{about} is withdrawn: later steps disprove it"))


def _text(finding: Finding) -> str:
    return printable(str(finding))


def _only_this_rank_knows(finding: Finding, capture: Capture) -> bool:
    """The rank that DDP fails on, or whose own batch or op has raised or made a NaN."""
    observed = capture.observed
    made_here = finding.code in ("non-finite-loss", "forward-error") or (
        finding.code == "non-finite-gradient" and bool(finding.places)
    )
    return observed is not None and (observed.ddp == "failed" or (observed.alarm and made_here))
