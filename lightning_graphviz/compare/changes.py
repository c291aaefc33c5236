"""An edit is one thing that happened at one place. A change is the same edit at all its places."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..values import paths
from ..values.text import listing
from .grouping import grouped
from .pair import SideName

ChangeKind = Literal[
    "added", "removed", "replaced", "rewired", "attribute", "shape", "frozen", "unfrozen", "optimizer", "renamed",
    "unreached", "reached", "skipped", "tied", "untied", "hidden", "depth", "loop", "precision", "loss",
]  # fmt: skip

# These speak of whole modules, which the subject lists. Any other may happen many times under one path.
_OF_MODULES = ("loss", "frozen", "unfrozen", "optimizer", "hidden")
_MOST_NAMED = 8


class SideNode(NamedTuple):
    """A node of one side of one pair of graphs."""

    pair: int
    side: SideName
    node: int


@dataclass(eq=False)
class Edit:
    """A node that came or went is among the spots of exactly one edit."""

    subject: str
    kind: ChangeKind
    phrase: str  # what follows the subject. A box that changed in place has it as its label
    plural: str = ""  # the phrase for several subjects, if it begins with their verb
    label: str = ""  # for nodes that are only out of one graph's sight, and so were not added or removed
    only_shows_or_hides: bool = False  # the same ops run on both sides
    new_path: str = ""  # of a subject that was renamed
    parameters: dict[SideName, list[str]] = field(default_factory=dict)
    modules: dict[SideName, list[str]] = field(default_factory=dict)  # whose ops come and go with it
    spots: list[SideNode] = field(default_factory=list)
    beside: list[str] = field(default_factory=list)  # ops outside the subject that came or went with it


class Change(NamedTuple):
    kind: ChangeKind
    subject: str
    message: str
    edits: tuple[Edit, ...] = ()

    def __repr__(self) -> str:
        return f"<Change {self.kind}: {self.message}>"


def gather(edits: Iterable[Edit]) -> list[Change]:
    """Renames come last, as they often follow from another change."""
    groups = grouped(((edit.kind, edit.phrase), edit) for edit in edits)
    return sorted(map(_change, groups.values()), key=lambda change: change.kind == "renamed")


def _change(alike: list[Edit]) -> Change:
    first, several = alike[0], len(alike) > 1
    subject = subject_text(edit.subject for edit in alike)
    text = f"{subject}: {first.phrase}"
    if first.plural:
        text = f"{subject} {first.plural if several else first.phrase}"
    if beside := ops_text(title for edit in alike for title in edit.beside):
        text += f", with {beside}"
    if several and not first.plural and first.kind not in _OF_MODULES:
        text += f" ({len(alike):,} places)"
    return Change(first.kind, subject, text, tuple(alike))


def subject_text(modules: Iterable[str]) -> str:
    return paths.summary(modules, _MOST_NAMED)


def ops_text(titles: Iterable[str]) -> str:
    """`Mul ×3, Add`."""
    counts = Counter(titles)
    return listing((title if count == 1 else f"{title} ×{count:,}" for title, count in counts.items()), _MOST_NAMED)


def now(is_so: bool) -> str:
    return "now" if is_so else "no longer"


def gradient_label(gained: bool) -> str:
    return f"{now(gained)} gets a gradient"
