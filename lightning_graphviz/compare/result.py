"""`Diff`: what a comparison found."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..values.flat_settings import setting_texts
from ..values.graph import Finding
from ..values.showable import Showable
from ..values.text import listing, plural
from .changes import Change
from .numbers import NumbersDiff, Parting
from .pair import Pair

_MOST_LATER = 2  # a diff of the run's two steps has them all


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


class LaterGraph(NamedTuple):
    """A graph that only one of two runs came to."""

    step: int
    side: str  # "first" or "second"
    changes: tuple[Change, ...]  # from the graph that this run had before


@dataclass(frozen=True, repr=False)
class Diff(Showable):
    """Falsy when the two are the same. `later`, `notes` and findings are mentioned, and do not count."""

    changes: tuple[Change, ...]
    ops_added: int
    ops_removed: int
    notes: tuple[str, ...]
    findings_new: tuple[Finding, ...]
    findings_gone: tuple[Finding, ...]
    pairs: tuple[Pair, ...] = field(compare=False)  # for the picture
    settings: tuple[SettingChange, ...] = ()
    settings_count: bool = False  # towards `same`
    numbers: NumbersDiff = field(default_factory=NumbersDiff)
    numbers_count: bool = False
    later: LaterGraph | None = None
    before: Origin = field(default=Origin(), compare=False)
    after: Origin = field(default=Origin(), compare=False)

    def __bool__(self) -> bool:
        return not self.same

    @property
    def same(self) -> bool:
        return (
            not self.changes
            and not (self.settings_count and self.settings)
            and not (self.numbers_count and self.parted)
        )

    @property
    def parted(self) -> Parting | None:
        """Where the numbers of two runs first differ. None if they agree, as far as they can be compared."""
        return self.numbers.parted

    @property
    def headline(self) -> str:
        numbers = self.parted.headline if self.parted else self.numbers.caveat
        return " ".join(filter(None, [self._of_structure(), numbers, self._of_findings()]))

    def _of_findings(self) -> str:
        sentences = []
        for findings, side in ((self.findings_new, "second"), (self.findings_gone, "first")):
            if findings and not self.changes:
                named = (one.code if one.step is None else f"{one.code} at step {one.step:,}" for one in findings)
                sentences.append(f"Only the {side} has {listing(named, 3)}.")
        return " ".join(sentences)

    def _of_structure(self) -> str:
        differ = plural(len(self.settings), "setting differs", "settings differ")
        if self.later:
            text = f"The graphs are the same at step {self.before.step:,}, but by step {self.later.step:,}"
            return f"{text} the {self.later.side} run has another{f'; {differ}' if self.settings else ''}."
        if not self.changes and self.settings:
            return f"The structure is the same; {'' if self.parted else 'only '}{differ}."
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
        if self.parted:
            yield "parted", self.parted.details
        yield from self.change_lines()
        yield from (("setting", f"setting: {setting.message}") for setting in self.settings)
        yield from self.remark_lines()

    def change_lines(self) -> list[tuple[str, str]]:
        return [(change.kind, change.message) for change in self.changes] + self.later_lines()

    def later_lines(self) -> list[tuple[str, str]]:
        if self.later is None:
            return []
        step, side, changes = self.later
        texts = [change.message for change in changes[:_MOST_LATER]]
        if rest := changes[_MOST_LATER:]:
            texts.append(plural(len(rest), "more change"))
        return [("later", f"at step {step:,} of the {side} run: {text}") for text in texts]

    def remark_lines(self) -> Iterator[tuple[str, str]]:
        """Findings that came or went, and notes."""
        before, after, new, gone = self.before, self.after, "new finding", "finding gone"
        if before.name == after.name and after.step is not None and (before.step or 0) > after.step:  # back in time
            new, gone = f"only at step {after.step}", f"only at step {before.step}"
        yield from (("finding", f"{new}: {finding}") for finding in self.findings_new)
        yield from (("finding", f"{gone}: {finding}") for finding in self.findings_gone)
        yield from (("numbers", f"numbers: {remark}") for remark in self.numbers.remarks)
        yield from (("note", f"not counted: {note}") for note in self.notes)

    def __repr__(self) -> str:
        return "\n  ".join([self.headline, *(text for _, text in self.lines())])
