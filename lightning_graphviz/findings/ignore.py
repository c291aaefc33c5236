"""The `ignore` option."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from ..values import paths
from ..values.errors import GraphError
from ..values.graph import Finding
from .rules import CODES


def checked_entries(option: str | Iterable[str]) -> tuple[str, ...]:
    if not isinstance(option, Iterable):
        raise GraphError(f"ignore must be a list of codes and module patterns, not {option!r}")
    entries = (option,) if isinstance(option, str) else tuple(option)
    for entry in entries:
        if not isinstance(entry, str) or not entry:
            raise GraphError(f"ignore takes codes and module patterns, not {entry!r}")
        meant_as_code = entry.replace("_", "-") in CODES or ("-" in entry and not set(entry) & set(".*?["))
        if meant_as_code and entry not in CODES:
            raise GraphError(f"ignore has the unknown code {entry!r}; the codes are {', '.join(CODES)}")
    return entries


class Ignore:
    """Codes, and glob patterns for modules. A module's pattern covers all that is inside it."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._entries = set(entries)
        self._globs: dict[str, list[str]] = {}  # by the module that is spelt out before the first wildcard
        for entry in self._entries:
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
