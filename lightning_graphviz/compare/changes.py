"""A change, and how many like edits become one sentence."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from ..values import paths

ChangeKind = Literal[
    "added", "removed", "replaced", "rewired", "attribute", "shape", "frozen", "unfrozen",
    "optimizer", "renamed", "unreached", "reached", "depth", "loop", "precision", "loss",
]  # fmt: skip

MOVED = ": renamed, now under "


class Spot(NamedTuple):
    """A node of one side of one pair of graphs."""

    pair: int
    side: Literal["old", "new"]
    node: int


class Edit(NamedTuple):
    kind: ChangeKind
    subject: str
    text: str  # what follows the subject
    spots: tuple[Spot, ...] = ()


class Change(NamedTuple):
    kind: ChangeKind
    subject: str
    message: str
    edits: tuple[Edit, ...] = ()

    def __repr__(self) -> str:
        return f"<Change {self.kind}: {self.message}>"


def gather(edits: Iterable[Edit]) -> list[Change]:
    """The same edit at the same place in many blocks, or in many turns of a loop, is one change."""
    groups: dict[tuple[ChangeKind, str, str], list[Edit]] = {}
    for edit in edits:
        whole_module = edit.kind in ("frozen", "unfrozen", "optimizer", "unreached", "reached")
        whole_module |= edit.text.startswith(MOVED)
        groups.setdefault((edit.kind, "" if whole_module else paths.pattern(edit.subject), edit.text), []).append(edit)
    changes = []
    for (kind, pattern, text), group in groups.items():
        subject = paths.summary((edit.subject for edit in group), 6)
        places = f" ({len(group):,} places)" if len(group) > 1 and pattern else ""
        changes.append(Change(kind, subject, subject + text + places, tuple(group)))
    return changes
