"""One small rule for each fault: a capture and its evidence in, findings out (docs/findings.md)."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec.structs import replace

from ..values import paths
from ..values.errors import GraphError
from ..values.graph import Capture, Finding
from .evidence import Evidence
from .gradients import non_finite, zero_gradient
from .leaks import graph_leak
from .losses import broadcast_loss, double_activation
from .ownership import optimizers, unregistered
from .unreached import no_gradient

CODES = (
    "no-gradient",
    "not-optimized",
    "unregistered-parameter",
    "stale-optimizer",
    "zero-gradient",
    "non-finite-gradient",
    "broadcast-loss",
    "double-activation",
    "graph-leak",
)
_RULES = (
    no_gradient,
    optimizers,
    unregistered,
    zero_gradient,
    non_finite,
    broadcast_loss,
    double_activation,
    graph_leak,
)


class Ignore:
    """Codes, and glob patterns for modules. A module's pattern covers all that is inside it."""

    def __init__(self, entries: str | Iterable[str] = ()) -> None:
        if not isinstance(entries, Iterable):
            raise GraphError(f"ignore must be a list of codes and module patterns, not {entries!r}")
        self._entries: set[str] = set()
        self._globs: dict[str, list[str]] = {}  # by the module that is spelt out before the first wildcard
        for entry in [entries] if isinstance(entries, str) else entries:
            if not isinstance(entry, str) or not entry:
                raise GraphError(f"ignore takes codes and module patterns, not {entry!r}")
            meant_as_code = entry.replace("_", "-") in CODES or ("-" in entry and not set(entry) & set(".*?["))
            if meant_as_code and entry not in CODES:
                raise GraphError(f"ignore has the unknown code {entry!r}; the codes are {', '.join(CODES)}")
            self._entries.add(entry)
            if wildcard := re.search(r"[*?[]", entry):
                self._globs.setdefault(paths.parent(entry[: wildcard.start()]), []).append(entry)

    def covers(self, path: str) -> bool:
        if not self._entries:
            return False
        steps = list(paths.lineage(path))
        spellings = steps + [step + "." for step in steps]
        globs = [glob for step in ("", *steps) for glob in self._globs.get(step, ())]
        return not self._entries.isdisjoint(spellings) or any(fnmatchcase(s, glob) for s in spellings for glob in globs)

    def drops(self, finding: Finding) -> bool:
        return finding.code in self._entries or (bool(finding.subjects) and all(map(self.covers, finding.subjects)))


class Verdict(NamedTuple):
    findings: tuple[Finding, ...]
    doubtful: bool  # would more batches help?


def judge(capture: Capture, evidence: Evidence, ignore: Ignore, *, final: bool) -> Verdict:
    """A suspicion stays a note until no more batches will be looked at, and enough have been."""
    # To the rules an ignored parameter is a frozen one, so that it drops out of a finding that has others.
    heeded = tuple(
        replace(p, trainable=False, gradient=None) if ignore.covers(p.name) else p for p in capture.model.parameters
    )
    capture = replace(capture, model=replace(capture.model, parameters=heeded))
    findings: dict[tuple[str, str], Finding] = {}
    places: dict[tuple[str, str], list[tuple[str, int]]] = {}
    doubtful = False
    for finding, batches in (suspicion for rule in _RULES for suspicion in rule(capture, evidence)):
        if ignore.drops(finding):
            continue
        if finding.severity == "warning" and batches and not (final and evidence.batches >= batches):
            doubtful = True
            finding = replace(finding, severity="note", message=f"Not confirmed by enough batches: {finding.message}")
        # The same fault in another loss, or in another turn of a loop, is one finding with more places.
        findings[finding.code, finding.message] = finding
        places.setdefault((finding.code, finding.message), []).extend(finding.places)
    merged = (replace(finding, places=tuple(places[key])) for key, finding in findings.items())
    return Verdict(tuple(sorted(merged, key=lambda finding: finding.severity == "note")), doubtful)
