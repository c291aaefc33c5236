"""Reads a backward graph in reverse, as the forward ops that it is the backward of.

Steps with one number are one op. A sum of gradients is a tensor that was used twice, and a gradient that is used
twice is an addition, which has no steps of its own but leaves a gap in the numbers. The compiler computes equal
steps once, so a gradient that is used twice where there is no gap belongs to two equal ops.
"""

import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...values.nodes import Attrs
from ...values.ops import ACTIVATIONS
from .backward_graph import BackwardGraph, BackwardStep, Doubt, TensorSpec, Trace, has_lost_transpose, in_argument_order
from .op_names import attrs_of, constant_of, name_of

_BEFORE_ALL = -1  # the number of the region's arguments, and of sums of nothing else
_NONLINEAR = ACTIVATIONS | {"Pow", "Abs", "Exp", "Log", "Sqrt", "Sin", "Cos", "Clamp"}
_GATHERING = ("Split", "Unbind")  # ops with a list of outputs


@dataclass(eq=False)
class ForwardOp:
    name: str  # empty for an argument of the region
    number: int
    results: list[TensorSpec]
    trace: Trace | None = None  # None if it left no step
    inputs: list["OpOutput | None"] = field(default_factory=list)
    attrs: Attrs = ()
    constant: float | None = None


class OpOutput(NamedTuple):
    op: ForwardOp
    slot: int = 0


class ForwardOps(NamedTuple):
    arguments: list[ForwardOp]
    ops: list[ForwardOp]  # in the order they ran
    outputs: dict[int, OpOutput]  # by output of the region


def _arriving(name: str, steps: list[BackwardStep]) -> list[BackwardStep | TensorSpec]:
    """The gradient of each of an op's outputs, or only its shape where it gets none."""
    number = steps[0].number
    if name in _GATHERING and (listed := next((s.arguments["tensors"] for s in steps if s.target == "cat"), None)):
        return [one.takes[0] if isinstance(one, BackwardStep) and one.number == number else one for one in listed]
    if name in _GATHERING and (listed := steps[0].arguments.get("tensors")):
        return list(listed)
    taken = list(dict.fromkeys(one for step in steps for one in step.takes if one.number != number))
    return [step for step in taken if not _is_made_from(step, taken)]


def _is_made_from(step: BackwardStep, others: list[BackwardStep]) -> bool:
    """Then it is a step that two ops share, such as the transpose of a gradient that both get."""
    number = step.number
    while number is not None and step.number == number:
        step = step.takes[0]
        if step in others:
            return True
    return False


class _BackwardReader:
    def __init__(self, graph: BackwardGraph) -> None:
        self._graph = graph
        self._arguments = [ForwardOp("", _BEFORE_ALL, []) for _ in graph.leaving]
        self._steps: dict[int, list[BackwardStep]] = {}
        self._bounds: dict[BackwardStep, float] = {}  # the tensor that a gradient is for was made before this number
        for step in graph.steps:
            if step.number is None:
                self._bounds[step] = min((self._bounds[one] for one in step.takes), default=math.inf)
            else:
                self._bounds[step] = step.number
                self._steps.setdefault(step.number, []).append(step)
        self._ops: dict[int, ForwardOp] = {}  # by number
        self._early_sums: list[ForwardOp] = []
        self._arriving: dict[int, list[BackwardStep | TensorSpec]] = {}
        self._meant_for: dict[BackwardStep, list[OpOutput]] = {step: [] for step in graph.steps}  # the tensors, so far
        self._spare_biases: dict[BackwardStep, list[OpOutput]] = {}  # by the gradient that their layers all get

    def read(self) -> ForwardOps:
        graph = self._graph
        for number, steps in self._steps.items():
            self._add_op(number, steps)
        for argument, step in zip(self._arguments, graph.leaving):
            if step:
                self._meant_for[step].append(OpOutput(argument))
        for step in reversed(graph.steps):
            if step.number is None:
                self._pass_on(step)
            elif step is self._steps[step.number][0]:
                self._connect(self._ops[step.number])
        outputs = {slot: self._tensor_of(step) for slot, step in graph.arriving.items() if self._meant_for[step]}
        self._give_spare_biases()
        return ForwardOps(self._arguments, self._early_sums + [op for _, op in sorted(self._ops.items())], outputs)

    def _add_op(self, number: int, steps: list[BackwardStep]) -> None:
        trace = self._graph.traces[number]
        name = name_of(steps, trace.function, self._graph.helpers.get(number, set()))
        self._arriving[number] = arriving = _arriving(name, steps)
        results = [one.result if isinstance(one, BackwardStep) else one for one in arriving]
        if len(results) > 1 and name not in _GATHERING and "Rnn" not in name:
            raise Doubt("an op gets gradients from several places")
        attrs = attrs_of(name, steps, results[0])
        self._ops[number] = ForwardOp(name, number, results, trace, attrs=attrs, constant=constant_of(name, steps))

    def _pass_on(self, total: BackwardStep) -> None:
        """Each gradient in a sum is for the tensor that the sum is for."""
        if total.takes and self._meant_for[total]:
            tensor = self._tensor_of(total)
            for step in total.takes:
                self._meant_for[step].append(tensor)

    def _connect(self, op: ForwardOp) -> None:
        gradients = [step for step in self._steps[op.number] if self._meant_for[step]]
        arriving = {slot: one for slot, one in enumerate(self._arriving[op.number]) if isinstance(one, BackwardStep)}
        ordered = in_argument_order(op.name, gradients, set(arriving.values()), len(op.results[0].shape or ()))
        twins = []
        if len(gradients) == 1 and self._is_square(op, self._meant_for[gradients[0]]):
            op.inputs = list(self._meant_for[gradients[0]])
        else:
            if len(gradients) == len(op.results) == 1:
                twins = self._split_off_twins(op, gradients[0], ordered)
            if op.name == "Addmm" and ordered[0]:
                self._split_off_biases(ordered[0], arriving[0])
            op.inputs = [self._tensor_of(step) if step else None for step in ordered]
            for position, step in reversed(list(enumerate(ordered))):
                if step and has_lost_transpose(step, set(arriving.values())):
                    self._put_transpose_back(op, position, step.result)
        for slot, step in arriving.items():
            self._meant_for[step] += [OpOutput(one, slot) for one in (op, *twins)]

    def _put_transpose_back(self, product: ForwardOp, position: int, before: TensorSpec) -> None:
        source, number = product.inputs[position], product.number - 1
        while number in self._ops:
            number -= 1
        if source is None or number <= source.op.number:
            raise Doubt("a transpose has no place")
        result = before._replace(shape=before.shape and before.shape[::-1])
        self._ops[number] = ForwardOp("T", number, [result], product.trace, [source])
        product.inputs[position] = OpOutput(self._ops[number])

    def _is_square(self, op: ForwardOp, tensors: list[OpOutput]) -> bool:
        return op.name == "Mul" and op.constant is None and len(tensors) == 2 and tensors[0] == tensors[1]

    def _gap_after(self, number: int) -> int:
        number += 1
        while number in self._ops:
            number += 1
        return number

    def _split_off_twins(
        self, op: ForwardOp, gradient: BackwardStep, ordered: list[BackwardStep | None]
    ) -> list[ForwardOp]:
        """Equal ops on other tensors, as in `a.mean() + b.mean()`."""
        tensors = self._absorbed(self._meant_for[gradient])
        *others, latest = self._meant_for[gradient] = tensors
        if not others or latest.op.number == _BEFORE_ALL or self._gap_after(latest.op.number) < op.number:
            return []
        if op.name in _NONLINEAR:  # its backward reads its own input, so no other op has the same
            raise Doubt("an addition has no place")
        self._meant_for[gradient], twins = [latest], []
        for tensor in others:
            number = self._gap_after(tensor.op.number)
            if number > op.number:
                raise Doubt("an op that the compiler has merged has no place")
            inputs = [tensor if step else None for step in ordered]
            self._ops[number] = replace(op, number=number, inputs=inputs, trace=None)
            twins.append(self._ops[number])
        return twins

    def _split_off_biases(self, gradient: BackwardStep, arriving: BackwardStep) -> None:
        """Layers whose outputs are added have one gradient for all their biases. It is kept with the last layer."""
        tensors = self._meant_for[gradient]
        if len(tensors) > 1 and all(not tensor.op.name for tensor in tensors):
            *self._spare_biases[arriving], last = tensors
            self._meant_for[gradient] = [last]

    def _give_spare_biases(self) -> None:
        layers: dict[BackwardStep | TensorSpec, list[ForwardOp]] = {}
        for number, arriving in sorted(self._arriving.items()):
            if (op := self._ops[number]).name == "Mm" or (op.name == "Addmm" and op.inputs[0] is None):
                layers.setdefault(arriving[0], []).append(op)
        for gradient, biases in self._spare_biases.items():
            if len(biases) != len(layers.get(gradient, ())):
                raise Doubt("a bias has no layer")
            for op, bias in zip(layers[gradient], biases):
                op.name, op.inputs = "Addmm", [bias, *op.inputs[-2:]]

    def _absorbed(self, tensors: list[OpOutput]) -> list[OpOutput]:
        """In order. A difference, or a sum that broadcasts, has steps for one side and takes in the tensor before."""
        left: list[OpOutput] = []
        for tensor in sorted(tensors, key=lambda tensor: tensor.op.number):
            op = tensor.op
            if left and op.name == "Expand" and op.number + 1 in self._steps:
                # No addition can follow it, so it is one: inside torch's functions, the steps are all that we have.
                op.name, op.inputs = "Add", [None, *op.inputs]
            if left and op.name in ("Add", "Sub") and None in op.inputs and left[-1].op is not op:
                taken = left.pop()
                while left and self._has_room_only_before(op, taken):
                    taken = self._sum(left.pop(), taken, op.results[0])
                op.inputs[op.inputs.index(None)] = taken
            left.append(tensor)
        return left

    def _has_room_only_before(self, op: ForwardOp, taken: OpOutput) -> bool:
        """As for the addition in `a + b - c`."""
        return op.number + 1 in self._steps and self._gap_after(taken.op.number) < op.number

    def _sum(self, one: OpOutput, other: OpOutput, result: TensorSpec) -> OpOutput:
        op = ForwardOp("Add", max(one.op.number, other.op.number), [result], inputs=[one, other], attrs=(("alpha", 1),))
        if op.number == _BEFORE_ALL:
            self._early_sums.append(op)
        else:
            op.number = self._gap_after(op.number)
            self._ops[op.number] = op
        return OpOutput(op)

    def _tensor_of(self, gradient: BackwardStep) -> OpOutput:
        """The one that a gradient is for. If it goes to several, that is their sum."""
        total, *others = self._absorbed(self._meant_for[gradient])
        for tensor in others:
            total = self._sum(total, tensor, gradient.result)
        if total.op.number >= self._bounds[gradient]:
            raise Doubt("an addition has no place")
        return total


def forward_ops(graph: BackwardGraph) -> ForwardOps:
    return _BackwardReader(graph).read()
