"""What can differ between two captures, as values. `changes.py` has the words for them.

Swapping the two captures swaps an edit's `before` and `after`, or flips its flag.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..values.base import Shape, Value
from ..values.opaque import Opaque
from .pair import SideName

Titles = tuple[str, ...]  # of ops, in running order


class LossPresence(Value, frozen=True):
    came: bool
    in_one_run: bool = False  # whose losses may take turns


class Presence(Value, frozen=True):
    """A module or a parameter came or went."""

    came: bool
    kind: str | None
    of_model: bool  # False if only the graphs are known


class ModuleClass(Value, frozen=True):
    before: str | None
    after: str | None


class Depth(Value, frozen=True):
    before: int
    after: int
    kind: str | None


class Rename(Value, frozen=True):
    to: str


class Move(Value, frozen=True):
    """It keeps its own name, in another module."""

    to: str


class Renumbering(Value, frozen=True):
    count: int
    before: str  # of the first
    after: str


class Resize(Value, frozen=True):
    before: Shape | None  # of the subject
    after: Shape | None
    others: tuple[str, ...] = ()  # parameters with a size that changed in the same way; unnamed ones are empty
    other_sizes: tuple[tuple[int | None, int | None], ...] = ()  # that changed in those, and not in the subject


class Freezing(Value, frozen=True):
    frozen: bool


class OptimizerChange(Value, frozen=True):
    before: tuple[str, ...]
    after: tuple[str, ...]


class Tie(Value, frozen=True):
    tied: bool
    to: str


class Reach(Value, frozen=True):
    gained: bool
    loss: str
    ran: bool | None = None  # on the side where it does not reach the loss


class AbsentFromBatch(Value, frozen=True):
    """It has no part in one side's captured batch, and is trained in that side's other batches."""

    side: SideName
    ran: bool | None


class Hiding(Value, frozen=True):
    hidden: bool
    why: Opaque


class LossTerm(Value, frozen=True):
    came: bool
    name: str
    ops: Titles


class TermGradient(Value, frozen=True):
    """Both sides have the term, and only one has a gradient through it."""

    gained: bool
    name: str


class InputGradient(Value, frozen=True):
    """A tensor that is no parameter requires a gradient on one side only."""

    gained: bool


class CallCount(Value, frozen=True):
    """How many calls of a module reach the loss."""

    before: int
    after: int


class LoopLength(Value, frozen=True):
    before: int
    after: int


class SkipConnection(Value, frozen=True):
    came: bool


class Ops(Value, frozen=True):
    """Added, removed, or one for the other."""

    before: Titles
    after: Titles
    term: str = ""


class Detach(Value, frozen=True):
    detached: bool
    taker: str
    sources: Titles


class Inputs(Value, frozen=True):
    """Ops take other nodes; or, if `before` and `after` are empty, the same in another order or by other outputs."""

    takers: Titles
    before: Titles = ()
    after: Titles = ()


class Reordering(Value, frozen=True):
    """Ops changed places."""

    before: Titles
    after: Titles


class Attribute(NamedTuple):
    name: str
    before: object
    after: object


class Attributes(Value, frozen=True):
    op: str
    changed: tuple[Attribute, ...]


class Precision(Value, frozen=True):
    before: tuple[str, ...]  # dtypes
    after: tuple[str, ...]
    more_casts: int


What = (
    LossPresence | Presence | ModuleClass | Depth | Rename | Move | Renumbering | Resize | Freezing
    | OptimizerChange | Tie | Reach | AbsentFromBatch | Hiding | LossTerm | TermGradient | InputGradient | CallCount
    | LoopLength | SkipConnection | Ops | Detach | Inputs | Reordering | Attributes | Precision
)  # fmt: skip


class SideNode(NamedTuple):
    """A node of one side of one pair of graphs."""

    pair: int
    side: SideName
    node: int


class ModelPart(NamedTuple):
    """Of one side's model."""

    side: SideName
    parameters: list[str]
    modules: tuple[str, ...] = ()  # whose ops come and go with it


@dataclass(eq=False)
class Edit:
    """One thing that happened, at one place. A node that came or went is among the spots of exactly one edit."""

    subject: str
    what: What
    parts: tuple[ModelPart, ...] = ()
    spots: list[SideNode] = field(default_factory=list)
    beside: list[str] = field(default_factory=list)  # ops outside the subject that came or went with it
