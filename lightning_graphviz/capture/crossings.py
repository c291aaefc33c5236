"""Measures each tensor that crosses the border of a module call, as the tape sees an op take it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..values.base import Shape
from ..values.numbers import Labels
from . import private
from .interruptions import optional
from .inventory import shape_of
from .stack import RunningCall
from .summaries import Measurement, labels_of, measure, readable
from .tape_ops import Input, Op, Source, Weight

HALVES = (torch.float16, torch.bfloat16)
# A loop over thousands of turns must not take several times as long.
_MOST, _MOST_FOR_A_MODULE = 4_000, 512
_LONG_IDLE, _MOST_WHILE_IDLE = 256, 32  # ops that deepen no graph, as in a rollout; and then the most for a module


@dataclass(eq=False, slots=True)
class Crossing:
    source: Source
    shape: Shape | None
    measurement: Measurement | None
    has_graph: bool
    labels: Labels | None = None
    is_guessable: bool = False
    slot: int = 0  # which output of its node it is
    takers: list[Op] = field(default_factory=list)
    # If it is an Input:
    argument_of: RunningCall | None = None  # None: it is of the batch that the loop shows
    is_first_argument: bool = False


class Draw(NamedTuple):
    """Of random numbers."""

    after: int  # so many crossings
    kind: str


def module_call(call: RunningCall | None) -> RunningCall | None:
    """The innermost around an op, as a Function's is none."""
    while call and not call.kind:
        call = call.parent
    return call


def is_given(source: Source) -> bool:
    """Does it owe nothing to a module, or to what is known to be the batch?"""
    return source is None or (isinstance(source, Op) and not source.is_known)


class Crossings:
    def __init__(self, model_begins: Callable[[], None]) -> None:
        """`model_begins` is called before the first op of any module can have changed a buffer."""
        self.found: dict[tuple[object, int], Crossing] = {}  # by the tensor's source and id
        self.draws: dict[int, Draw] = {}  # by an op's index on the tape
        self.has_half = self.has_left_out = False
        self.idle_ops = 0  # as the tape counts them
        self._counts: Counter[int] = Counter()  # by the id of the module that took them
        self._model_begins: Callable[[], None] | None = model_begins

    def meet(self, tensor: Tensor, source: Input, call: RunningCall | None, *, is_first: bool = False) -> None:
        """An entry of the batch, or an argument of an outermost call."""
        if (source, id(tensor)) not in self.found and (crossing := self._measure(tensor, source, call)):
            crossing.argument_of, crossing.is_first_argument = call, is_first

    def op_begins(self, tensors: Sequence[Tensor], sources: Sequence[Source], call: RunningCall | None) -> None:
        """For one that will write into what it takes."""
        self._cross(tensors, sources, call, is_known=not all(map(is_given, sources)))

    def op_drew(self, op: Op, result: object) -> None:
        """One seed gives other numbers on another device, in another kernel or in another layout."""
        is_strided = isinstance(result, Tensor) and private.is_ordinary(result) and not result.is_contiguous()
        device = result.device.type if isinstance(result, Tensor) else ""
        self.draws[op.index] = Draw(len(self.found), f"{op.name} {device}{' strided' * is_strided}")

    def op_ran(self, op: Op, tensors: Sequence[Tensor]) -> None:
        for crossing in self._cross(tensors, op.takes, op.call, is_known=op.is_known):
            crossing.takers.append(op)

    def _cross(
        self, tensors: Sequence[Tensor], sources: Sequence[Source], call: RunningCall | None, *, is_known: bool
    ) -> list[Crossing]:
        taker, crossings = module_call(call), []
        if taker and self._model_begins:
            begins, self._model_begins = self._model_begins, None
            with optional("the buffers at the start"):
                begins()
        for tensor, source in zip(tensors, sources):
            self.has_half |= tensor.dtype in HALVES
            crossing = self.found.get((source, id(tensor))) if source is not None else None
            if crossing is None and _crosses(tensor, source, call, taker, is_known=is_known):
                crossing = self._measure(tensor, source, taker)
            if crossing:
                crossing.slot = tensor.output_nr
                crossings.append(crossing)
        return crossings

    def _measure(self, tensor: Tensor, source: Source, taker: RunningCall | None) -> Crossing | None:
        module = id(taker and taker.module())
        most = _MOST_WHILE_IDLE if self.idle_ops > _LONG_IDLE else _MOST_FOR_A_MODULE
        if len(self.found) >= _MOST or self._counts[module] >= most:
            self.has_left_out = True
            return None
        if not private.is_ordinary(tensor) or (values := readable(tensor)) is None:
            return None
        self._counts[module] += 1
        is_of_step = not tensor.requires_grad and not (isinstance(source, Op) and module_call(source.call))
        if not is_of_step and not values.is_floating_point():
            return None  # rounding may flip an index that a module chose
        crossing = Crossing(source, shape_of(tensor), measure(values), tensor.requires_grad)
        if is_of_step:
            with optional("a look at labels"):
                crossing.is_guessable = True
                crossing.labels, crossing.is_guessable = labels_of(values)
        self.found[source, len(self.found) if source is None else id(tensor)] = crossing
        return crossing


def _crosses(
    tensor: Tensor, source: Source, call: RunningCall | None, taker: RunningCall | None, *, is_known: bool
) -> bool:
    if isinstance(source, (Weight, Input)):
        return False
    if call and call.function and not tensor.requires_grad and is_given(source):
        return False  # the scratch memory of a compiled kernel
    if source is None:  # in a module that is a buffer, unless compiled code made it
        return not tensor.is_leaf or (taker is None and is_known)
    if source.name.startswith(("empty", "new_empty")):
        return False
    return module_call(source.call) is not taker or (is_known and not source.is_known)
