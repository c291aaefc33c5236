"""The tape: what each op of a forward pass was, where it ran, and where its tensors came from.

It only watches. It holds no activation but single numbers, and the addends of a small sum (`addends.py`).
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from types import FrameType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..values.text import clip, printable
from . import passes, private
from .addends import Addends
from .containers import batch_entries, tensors_in
from .crossings import Crossings, is_given
from .interruptions import forgive, is_interruption
from .inventory import shape_of
from .mode import this_thread
from .stack import FrameRole, RunningCall, StackReader
from .tape_ops import GRAD, FailedOp, Input, Op, Source, Weight
from .user_code import stack_of

# Ops in a row that make no graph deeper, as those of a rollout don't. A long stretch must not be slowed for long.
PATIENCE, LONG_PATIENCE = 5_000, 250_000
_MOST_OPS = 1_000_000
_MOST_MEASURED = 32  # entries of the batch
_MOST_NUMBERS = 10_000  # on a GPU each takes 512 bytes
# These take only the form of their first argument.
_OVERWRITING = frozenset({"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "exponential_"})
_ARITHMETIC = frozenset({"add", "add_", "sub", "sub_", "rsub", "mul", "mul_", "div", "div_"})


def _tensors_among(values: Any) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif (type(value) is list or type(value) is tuple) and value and type(value[0]) is not int:
            tensors += [member for member in value if isinstance(member, Tensor)]
    return tensors


class Tape(passes.PassListener):
    """It records this thread's ops from its making to `stop`, or until its patience is at an end."""

    def __init__(self, patience: int = _MOST_OPS) -> None:
        self.crossings: Crossings | None = None  # if the numbers are measured too
        self.ops: list[Op] = []
        self.calls: list[RunningCall] = []
        self.first = 0  # the index of ops[0]
        self.parameters: dict[int, Tensor] = {}  # by id. They are held, so that their ids stay theirs
        self.keywords: dict[str, object] | None = None  # see `take_keywords_for_batch`
        self.failed: FailedOp | None = None  # if the latest op raised
        self.fetches = 0  # of a DataLoader
        self.batch_sampler: object = None  # of the latest
        self.scales: list[tuple[Op, Tensor]] = []  # each product of a gradient scaler, with the scale
        self.is_whole = not private.why_no_mode()
        self.idle_ops = self._end_at_pass = 0
        self.patience, self._deepest, self._numbers_kept = patience, 0, 0
        self._next_node = private.op_counter()
        self.first_node = self._next_node()
        self._stack, self._addends = StackReader(self._call_begins), Addends()
        self._sources: dict[int, tuple[Op | Input, weakref.ref[Tensor]]] = {}  # by a tensor's id
        self._weights: dict[int, Weight] = {}
        self._functions: dict[int, tuple[str, bool, bool, object]] = {}
        self._last_instruction = 0, 0
        self.knows_batch = self._wants_keywords = False
        self._mode = this_thread.mode
        if self.is_whole:
            passes.listen(self)
            self._mode.add(self)

    @property
    def end(self) -> int:
        """The index that the next op gets."""
        return self.first + len(self.ops)

    def between(self, first: int, end: int) -> list[Op]:
        return self.ops[max(0, first - self.first) : max(0, end - self.first)]

    def stop(self) -> None:
        self._addends.clear()
        self._mode.remove(self)
        passes.stop_listening(self)

    def spare(self, model: Callable[[], nn.Module]) -> None:
        """Give up if the model can't run beside it."""
        if self.is_whole and private.mode_would_break(model):
            self._give_up()

    def close(self) -> None:
        """Stop, and let go of all tensors without waiting for a garbage collection."""
        self.stop()
        self.ops, self.parameters, self.scales, self.keywords = [], {}, [], None
        self.crossings = self.batch_sampler = None
        self._sources.clear()

    def forget_before(self, index: int) -> None:
        """So that a tape may run on from batch to batch."""
        for op in self.between(0, index):
            op.takes, op.live, op.call, op.value, op.amounts = (), 0, None, None, None
            self.first_node = op.next_node
        self.ops, self.first = self.between(index, self.end), max(self.first, index)
        self.calls = [call for call in self.calls if call.last >= index]
        self.scales = [(op, scale) for op, scale in self.scales if op.index >= index]
        self._numbers_kept = sum(op.value is not None for op in self.ops)

    # Where tensors came from

    def name_batch(self, batch: object) -> None:
        """Until then, the arguments of the outermost module calls stand for the batch."""
        entries = [(Input(name, shape_of(tensor)), tensor) for name, tensor in batch_entries(batch)]
        for source, tensor in reversed(entries):  # of two names for a tensor, ops take it by the first
            self._label(tensor, source)
            self.knows_batch = True
        for source, tensor in entries[:_MOST_MEASURED]:
            if self.crossings and not isinstance(tensor, nn.Parameter):
                self.crossings.meet(tensor, source, None)

    def take_keywords_for_batch(self) -> None:
        """For a trainer that shows its batch only by calling the model with it."""
        self._wants_keywords = True

    def source_of(self, tensor: Tensor) -> Source:
        known = self._sources.get(id(tensor))
        if known and known[1]() is tensor:
            return known[0]
        if type(tensor) is Tensor:
            return None
        if isinstance(tensor, nn.Parameter):
            return self._weights.get(id(tensor)) or self._meet(tensor)
        base = private.view_base(tensor)  # a subclass wraps each result in an alias that no mode sees
        return None if base is None or base is tensor else self.source_of(base)

    def _label(self, tensor: Tensor, source: Op | Input) -> None:
        """A weak reference needs no callback, as a later tensor takes the place of a dead one with its id."""
        if type(tensor) is Tensor or not isinstance(tensor, nn.Parameter):
            self._sources[id(tensor)] = source, weakref.ref(tensor)

    def _meet(self, parameter: Tensor) -> Weight:
        self.parameters[id(parameter)] = parameter
        weight = self._weights[id(parameter)] = Weight(id(parameter))
        return weight

    def _call_begins(self, call: RunningCall, frame: FrameType) -> None:
        self.calls.append(call)
        if not call.kind:
            self._function_begins(call, frame)
        elif call.parent is None and not self.knows_batch:
            self._name_arguments(call, *private.called_module(frame))

    def _function_begins(self, call: RunningCall, frame: FrameType) -> None:
        """Inside a Function gradients are always off, so the op before it has to tell whether they were on."""
        block, has_live_input = private.checkpoint_block(frame) or (None, True)
        if has_live_input or call.function is not call:
            return
        before = next((op for op in reversed(self.ops[-100:]) if not (op.call and op.call.function)), None)
        call.is_starved = before is None or before.with_gradients
        owner = block.__self__ if isinstance(block, MethodType) else None
        if isinstance(owner, nn.Module) and block == owner.forward:  # it runs without being called
            self.calls.append(RunningCall(weakref.ref(owner), "", call, call.site, call.number, call, call.is_starved))
            self.calls[-1].first = self.calls[-1].last = self.end

    def _name_arguments(
        self, call: RunningCall, module: nn.Module, args: Sequence[object], kwargs: dict[str, object]
    ) -> None:
        if self._wants_keywords and kwargs:
            self.keywords = dict(kwargs)
            self.name_batch(self.keywords)
            return
        forward = next((vars(kind)["forward"] for kind in type(module).__mro__ if "forward" in vars(kind)), None)
        code = getattr(forward, "__code__", None)
        names = code.co_varnames[1 : code.co_argcount] if code else ()
        named = [(names[at] if at < len(names) else "input", value) for at, value in enumerate(args)]
        given = [
            (position, Input(clip(printable(name), 80), shape_of(tensor)), tensor)
            for position, (name, value) in enumerate([*named, *kwargs.items()])
            for tensor in tensors_in(value)
            if not tensor.requires_grad and is_given(self.source_of(tensor))
        ]
        for _, source, tensor in reversed(given):
            self._label(tensor, source)
        if self.crossings:
            for position, source, tensor in given:  # under each name, as `labels` may be `input_ids` in only one run
                self.crossings.meet(tensor, source, call, is_first=position == 0)

    # Each op

    def op_begins(self, frame: FrameType, function: Any, args: Any) -> None:
        """One that writes would spoil a tensor that is yet to be measured."""
        if self.crossings is None or not (self._functions.get(id(function)) or self._describe(function))[1]:
            return
        try:
            with private.subclasses_off():
                in_function = not torch.is_grad_enabled() and private.in_custom_forward()
                if place := self._stack.place(frame, self._next_node() - 1, in_function):
                    tensors = _tensors_among(args[1:] if self._functions[id(function)][2] else args)
                    self.crossings.op_begins(tensors, list(map(self.source_of, tensors)), place[0])
        except Exception as error:
            forgive(error, "a tensor's numbers")

    def op_ran(self, frame: FrameType, function: Any, args: Any, kwargs: Any, result: object) -> None:
        try:
            with private.subclasses_off():
                self._record(frame, function, args, kwargs, result)
        except Exception as error:
            forgive(error, "the tape")
            self._give_up()

    def op_failed(self, frame: FrameType, function: Any, args: Any, error: BaseException) -> None:
        if is_interruption(error):
            return
        index = self.end
        self.op_ran(frame, function, args, {}, None)
        if self.end > index:
            with private.subclasses_off():
                shapes = tuple(map(shape_of, _tensors_among(args)))
            self.failed = FailedOp(self.ops[-1], shapes, type(error).__name__, str(error))

    def pass_ends(self, call: passes.EngineCall, result: object) -> None:
        if call.accumulates:
            self.idle_ops = self._deepest = 0
            self._end_at_pass = self.end
        elif not call.is_nested:
            self.op_ran(call.frame, GRAD, call.tensors, {}, result)

    def _give_up(self) -> None:
        self.is_whole = False
        self.stop()
        del self.ops[max(0, self._end_at_pass - self.first) :]
        self.calls = [call for call in self.calls if call.first < self._end_at_pass]
        self._sources.clear()

    def _describe(self, function: Any) -> tuple[str, bool, bool, object]:
        """It is kept by id, as an op's hash is slow; and with the op, so that the id stays its own."""
        name, writes = private.op_name_of(function)
        takes_form = name in _OVERWRITING or name.endswith("_like") or name.startswith("new_")
        self._functions[id(function)] = name, writes, takes_form, function
        return self._functions[id(function)]

    def _record(self, frame: FrameType, function: Any, args: Any, kwargs: Any, result: object) -> None:
        name, writes, takes_form, _ = self._functions.get(id(function)) or self._describe(function)
        instruction, before = (id(frame), frame.f_lasti), self._last_instruction
        self._last_instruction = instruction
        if name == "detach" and instruction == before and self.ops and self.source_of(args[0]) is self.ops[-1]:
            if self.ops[-1].name == "detach" and isinstance(result, Tensor):  # older torch dispatches it twice
                self._label(result, self.ops[-1])
            return  # autograd saves the last op's result
        if name.startswith("_record_function"):
            if type(args[0]) is str and args[0].startswith("enumerate(DataLoader)"):
                self.fetches += 1
                self.batch_sampler = private.fetching_sampler(stack_of(frame))
            return
        next_node, with_gradients = self._next_node(), torch.is_grad_enabled()
        in_function = not with_gradients and private.in_custom_forward()
        if (place := self._stack.place(frame, next_node - 1, in_function)) is None:
            return
        call, site, through = place

        tensors = _tensors_among(args[1:] if takes_form else args)
        if kwargs:
            tensors += _tensors_among(value for key, value in kwargs.items() if key != "out")
        takes, live, depth, is_known = [], 0, 0, call is not None
        for position, tensor in enumerate(tensors):
            source = self.source_of(tensor)
            takes.append(source)
            live |= tensor.requires_grad << position
            if type(source) is Op:
                depth, is_known = max(depth, source.depth), is_known or source.is_known
            elif source is not None:
                is_known = True
        depth = depth + 1 if in_function or (live and with_gradients) else 0

        index = self.first + len(self.ops)
        op = Op(name, index, next_node, call, site, through, tuple(takes), live, with_gradients, depth, is_known)
        self.ops.append(op)
        self.failed = None
        while call:
            if call.first < 0:
                call.first = index
            call.last = index
            if with_gradients:
                call.had_gradients = True
            call = call.parent
        if name in _ARITHMETIC and len(args) > 1 and type(args[1]) in (int, float):
            op.number = args[1]
        if name == "mul" and live and through is FrameRole.SCALER:
            self.scales.append((op, args[1]))
        self.idle_ops += 1
        if depth > self._deepest:
            self._deepest, self.idle_ops = depth, 0
        if self.crossings:
            self.crossings.idle_ops = self.idle_ops
            self.crossings.op_ran(op, tensors)
            if private.draws_numbers(function, args, kwargs):
                self.crossings.op_drew(op, result)
        self._note_result(op, result, writes)
        if live and with_gradients and result is not None:
            op.amounts = self._addends.follow(op, function, args, kwargs, result)
        if self.idle_ops > self.patience or len(self.ops) > _MOST_OPS:
            self._give_up()

    def _note_result(self, op: Op, result: object, writes: bool) -> None:
        results = [result] if isinstance(result, Tensor) else _tensors_among([result])
        for tensor in results:
            self._label(tensor, op)
        if not results:
            op.number = result if isinstance(result, (int, float)) else None
            return
        first = results[0]
        op.is_float = first.dtype.is_floating_point or first.dtype.is_complex
        if first.is_nested:
            return
        op.shape = first.shape
        if type(first) is Tensor and first.numel() == 1 and self._numbers_kept < _MOST_NUMBERS:
            op.value = first.detach().clone()
            self._numbers_kept += 1
        if writes and (base := private.view_base(first)) is not None:
            takes = op, self.source_of(base)
            whole = Op("copy_", self.end, op.next_node, op.call, op.site, op.through, takes, 0, True, op.depth, True)
            whole.is_known = op.is_known or (takes[1] is not None and getattr(takes[1], "is_known", True))
            whole.shape, whole.is_float = base.shape, op.is_float
            self.ops.append(whole)
            self._label(base, whole)
