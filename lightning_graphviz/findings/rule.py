"""What a rule is: a function of the record, with its code, what it needs and what confirms it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum

from ..values.graph import Capture
from .case import Case, modules_of
from .lookup import Op


class Needs(Enum):
    """What a record must have for a rule to judge it. The value says so to the user."""

    GRAPH = "a graph"
    SHAPES = "the shapes of ops"
    TERMS = "the terms of the loss"
    MODEL = "the model"
    TRAINING = "what is measured in training"

    def is_met_by(self, capture: Capture) -> bool:
        if self is Needs.SHAPES:
            return any(node.shapes for graph in capture.graphs for node in graph.nodes if node.kind == "op")
        if self is Needs.TERMS:
            return any(graph.terms for graph in capture.graphs)
        if self is Needs.MODEL:
            return bool(capture.model.modules)
        return self is Needs.GRAPH or capture.observed is not None


class Confirmation(IntEnum):
    """A suspicion that is not proved waits until no more batches will be looked at. These must then have been."""

    PROOF = 0
    NO_DISPROOF = 1
    THREE_BATCHES = 3  # a zero or a growth can be chance twice
    FIVE_BATCHES = 5  # where the data chooses, as among experts


@dataclass(frozen=True)
class Suspicion:
    subjects: Sequence[str]
    message: str
    ops: Sequence[Op] = ()
    note: bool = False
    confirmed_by: Confirmation | None = None  # if not as its rule says
    step: int | None = None  # if it began at another than its capture's
    source: str = ""  # if it is not that of its first op
    details: tuple[str, ...] = ()


def blame(ops: Sequence[Op], message: str, *, note: bool = False) -> Suspicion:
    """A fault that lies in the first of these ops."""
    return Suspicion(modules_of(ops[:1]), message, ops, note)


@dataclass(frozen=True)
class Rule:
    code: str
    find: Callable[[Case], Iterable[Suspicion]]
    needs: Needs = Needs.TRAINING
    confirmed_by: Confirmation = Confirmation.PROOF
    sees_inside: bool = False  # it needs no measurement at an op, and so gets the recovered ops of compiled code
    needs_direct_edge: bool = False  # its first op must feed the next as it is, which compiled code may not show
    explains_nan: bool = False  # only these judge a capture that was taken because of a NaN or an error
