"""What the tape is made of: ops, each linked to the ops, inputs and weights that its tensors came from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec import Struct
from torch import Tensor

from ..values.base import Shape
from .stack import FrameRole, RunningCall, Site

ITEM, FROM_PYTHON, GRAD = "_local_scalar_dense", "lift_fresh", "autograd.grad"  # names of ops
_MOST_ANCESTORS = 10_000
Amounts = dict[tuple[int, int], Tensor]  # by an addition's index on the tape, and the addend's position in it


@dataclass(eq=False, slots=True)
class Input:
    """A tensor of the batch."""

    name: str
    shape: Shape | None


@dataclass(eq=False, slots=True)
class Weight:
    key: int  # into Tape.parameters


class Op(Struct, gc=False, eq=False):
    name: str  # as the dispatcher has it, such as `addmm`
    index: int  # on the tape
    next_node: int  # the number that the next node would get. This op's own, if it has one, is just below
    call: RunningCall | None
    site: Site | None
    through: FrameRole
    takes: tuple[Op | Input | Weight | None, ...]  # for each tensor whose values it uses; None if that is unknown
    live: int  # a bit for each of those that requires a gradient
    with_gradients: bool  # they were on
    depth: int  # of the graph behind it
    is_known: bool  # it owes something to the batch or to a module
    shape: Sequence[int] | None = None  # of its first result
    is_float: bool = False
    number: float | None = None  # the Python number that it computes with, or that it hands to Python
    value: Tensor | None = None  # a copy of its result, if that is one number
    amounts: Amounts | None = None  # what that number has of each addend that was reduced into it


Source = Op | Input | Weight | None


@dataclass(frozen=True)
class FailedOp:
    op: Op
    shapes: tuple[Shape | None, ...]  # of its inputs
    error: str  # its class
    message: str


def ancestors(source: Source) -> Iterator[Op]:
    """It, and the ops that it is computed from, the nearest first. They end where a tensor has a graph."""
    pending = [source] if isinstance(source, Op) else []
    seen = set(map(id, pending))
    for op in pending:
        yield op
        for position, taken in enumerate(op.takes):
            if (
                isinstance(taken, Op)
                and not op.live >> position & 1
                and id(taken) not in seen
                and len(seen) < _MOST_ANCESTORS
            ):
                seen.add(id(taken))
                pending.append(taken)
