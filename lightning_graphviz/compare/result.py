"""`Diff`: what a comparison found."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..values.flat_settings import setting_texts
from ..values.graph import Finding
from ..values.showable import Showable
from ..values.text import plural
from .changes import Change
from .pair import Pair


class SettingChange(NamedTuple):
    subject: str
    before: object  # plain data; None also if that side does not have it
    after: object

    @property
    def message(self) -> str:
        before, after = setting_texts([self.before, self.after])
        return f"{self.subject}: {before} → {after}"


class Origin(NamedTuple):
    """Where one side of a comparison is from."""

    name: str = ""  # of its run or file, or what kind of value it is
    step: int | None = None  # None if it is not from training


@dataclass(frozen=True, repr=False)
class Diff(Showable):
    """Falsy when the two are the same. `notes` and findings are mentioned, and do not count."""

    changes: tuple[Change, ...]
    ops_added: int
    ops_removed: int
    notes: tuple[str, ...]
    findings_new: tuple[Finding, ...]
    findings_gone: tuple[Finding, ...]
    pairs: tuple[Pair, ...] = field(compare=False)  # for the picture
    settings: tuple[SettingChange, ...] = ()
    settings_count: bool = False  # towards `same`
    before: Origin = field(default=Origin(), compare=False)
    after: Origin = field(default=Origin(), compare=False)

    def __bool__(self) -> bool:
        return not self.same

    @property
    def same(self) -> bool:
        return not self.changes and not (self.settings_count and self.settings)

    @property
    def headline(self) -> str:
        if not self.changes and self.settings:
            differ = plural(len(self.settings), "setting differs", "settings differ")
            return f"The structure is the same; only {differ}."
        if not self.changes:
            return "The graphs are the same."
        text = plural(len(self.changes), "change")
        if self.ops_added and self.ops_removed:
            return f"{text}: {plural(self.ops_added, 'op')} added, {self.ops_removed:,} removed."
        if self.ops_added or self.ops_removed:
            verb = "added" if self.ops_added else "removed"
            return f"{text}: {plural(self.ops_added or self.ops_removed, 'op')} {verb}."
        return f"{text}."

    def lines(self) -> Iterator[tuple[str, str]]:
        """Each sentence after the headline, with its kind."""
        yield from self.change_lines()
        yield from (("setting", f"setting: {setting.message}") for setting in self.settings)
        yield from self.remark_lines()

    def change_lines(self) -> list[tuple[str, str]]:
        return [(change.kind, change.message) for change in self.changes]

    def remark_lines(self) -> Iterator[tuple[str, str]]:
        """Findings that came or went, and notes."""
        yield from (("finding", f"new finding: {finding}") for finding in self.findings_new)
        yield from (("finding", f"finding gone: {finding}") for finding in self.findings_gone)
        yield from (("note", f"not counted: {note}") for note in self.notes)

    def __repr__(self) -> str:
        return "\n  ".join([self.headline, *(text for _, text in self.lines())])
