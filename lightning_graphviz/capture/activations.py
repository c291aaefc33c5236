"""Of all that crossed a module's border, takes what led to one loss, and measures its gradients."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace
from torch import Tensor

from ..values.numbers import Activation, MeasuredCall, Pass, Role, Summary
from .attribution import path_of
from .crossings import Crossing, Draw, is_given
from .events import Loss
from .inventory import Inventory
from .private import GradFn, outside_compiler
from .probes import Probe
from .stack import RunningCall
from .summaries import Measurement, Sums, measure, read
from .tape import Tape
from .tape_ops import Input, Op, ancestors
from .walk import Walk

_MOST_CALLS = 256  # in a larger model, only modules down to the depth that fits are told apart
_MOST_ACTIVATIONS = 512
_CHOICES = frozenset({"argmax", "argmin", "max", "min", "topk", "sort", "round", "sign"})
_COMPARISONS = frozenset({"gt", "ge", "lt", "le"})


def _leading_to(ends: Iterable[Op], tape: Tape) -> list[Op]:
    """In the order they ran. A validation or a trial before the first step is not among them."""
    wanted, found = {op.index for op in ends}, []
    for op in reversed(tape.ops):
        if op.index in wanted:
            wanted.update(source.index for source in op.takes if isinstance(source, Op))
            found.append(op)
    return found[::-1]


class _Calls:
    """The calls that are told apart. Any other is a part of the one around it."""

    def __init__(self, used: set[RunningCall], tape: Tape, inventory: Inventory) -> None:
        paths = {call: path_of(call, inventory) for call in tape.calls if call in used}
        by_depth = Counter(path.count(".") for path in paths.values() if path)
        deepest = max(by_depth, default=0)
        while deepest and sum(count for depth, count in by_depth.items() if depth <= deepest) > _MOST_CALLS:
            deepest -= 1
        self.calls = [MeasuredCall("")]
        self._index: dict[RunningCall, int] = {}
        for call, path in paths.items():
            parent = self._index[call] = self.index(call.parent)
            is_wrapped = parent > 0 and path == self.calls[parent].path
            if path is not None and path.count(".") <= deepest and not is_wrapped:
                self._index[call] = len(self.calls)
                self.calls.append(MeasuredCall(path, parent))

    def note_choice(self, call: RunningCall | None) -> None:
        index = self.index(call)
        for at in (index, self.calls[index].parent or index):
            self.calls[at] = replace(self.calls[at], chooses=True)

    def index(self, call: RunningCall | None) -> int:
        while call and call not in self._index:
            call = call.parent
        return self._index[call] if call else 0


class _Choice:
    """Which crossings a pass keeps, and what each is to it."""

    def __init__(self, walk: Walk, tape: Tape, draws: Mapping[int, Draw], inventory: Inventory) -> None:
        ops = _leading_to(walk.taped.values(), tape)
        self._ops, self._all_draws = {op.index for op in ops}, draws
        innermost = {*walk.calls, *(op.call for op in ops)}
        self._used = {around for call in innermost if call for around in call.lineage()}
        # Compiled kernels draw from seeds that no op is seen to take.
        self.draws = [draws[op.index] for op in tape.ops if op.index in draws and self._is_used(op)]
        self._first_call = next((call for call in tape.calls if call in self._used), None)
        self.calls = _Calls(self._used, tape, inventory)
        for op in ops:
            if op.name in _CHOICES or (op.live and op.name in _COMPARISONS):
                self.calls.note_choice(op.call)
        self._knows_batch = tape.knows_batch
        self._nodes = {(op.call and op.call.function) or op: node for node, op in walk.taped.items()}

    def _is_used(self, op: Op) -> bool:
        return op.index in self._ops or bool(op.call and op.call.function in self._used)

    def activation(self, crossing: Crossing) -> Activation | None:
        """Without its figures."""
        source = crossing.source
        ops = [op for op in crossing.takers if self._is_used(op)]
        takers = [op.call for op in ops] + ([crossing.argument_of] if crossing.argument_of in self._used else [])
        maker = self.calls.index(source.call) if isinstance(source, Op) else 0
        others = tuple(dict.fromkeys(index for index in map(self.calls.index, takers) if index != maker))
        role = self._role(crossing, in_step=not others)
        is_of_batch = isinstance(source, Input) and crossing.argument_of is None
        if not is_of_batch and not (others or (takers and role != "made")):
            return None
        node = self._node_of(source, ops) if isinstance(source, Op) else None
        site = source.site if role == "made" and isinstance(source, Op) else ops[0].site if ops else None
        activation = Activation(Summary(0), maker, others, node=node, role=role, labels=crossing.labels)
        if role == "data":
            activation = replace(activation, shape=crossing.shape)
        if role != "made":
            activation = replace(
                activation, name=source.name if isinstance(source, Input) else _name_in(ops[0], source)
            )
        return activation if node is not None or is_of_batch else replace(activation, source=str(site or ""))

    def _node_of(self, maker: Op, takers: Sequence[Op]) -> int | None:
        """A Function's node stands for what it returns, and not for all that is made in it."""
        function = maker.call and maker.call.function
        if function and all(op.call and op.call.function is function for op in takers):
            return None
        return self._nodes.get(function or maker)

    def _role(self, crossing: Crossing, *, in_step: bool) -> Role:
        """Where the loop shows no batch, data is what the model is called with, and what the loss takes beside it."""
        source = crossing.source
        if isinstance(source, Input):
            is_data = crossing.is_first_argument or crossing.argument_of in (None, self._first_call)
            return "data" if is_data else "given"
        if crossing.has_graph or not is_given(source):
            return "made"
        began = self._first_call.first if self._first_call else 0
        is_noise = any(op.index in self._all_draws and op.index > began for op in ancestors(source))
        return "given" if self._knows_batch or is_noise or not in_step or crossing.shape == () else "data"


def _name_in(taker: Op, source: object) -> str:
    is_loss = "loss" in taker.name or "entropy" in taker.name
    return "target" if is_loss and taker.takes[1:2] == (source,) else f"operand of {taker.name}"


class PassProbe(Probe):
    """From before a backward pass to its end."""

    def __init__(self, loss: Loss, walk: Walk, tape: Tape | None, inventory: Inventory) -> None:
        self.hooks = []
        self._loss, self._scale = measure(loss.tensor), loss.scale
        self._kept: list[tuple[Activation, Crossing]] = []
        self._gradients: dict[int, Measurement | None] = {}  # by position in `_kept`
        self._last = Activation(Summary(0), node=walk.index.get(loss.edge[0]), role="loss")
        self._pass = Pass(0, (MeasuredCall(""),), (), is_whole=False)
        if tape is None or (crossings := tape.crossings) is None:
            return
        choice = _Choice(walk, tape, crossings.draws, inventory)
        before_draws = 0
        for position, crossing in enumerate(crossings.found.values()):
            if activation := choice.activation(crossing):
                self._kept.append((activation, crossing))
                before_draws += bool(choice.draws) and position < choice.draws[0].after
        is_whole = not crossings.has_left_out and len(self._kept) <= _MOST_ACTIVATIONS
        del self._kept[_MOST_ACTIVATIONS:]
        last_op = None if self._last.node is None else walk.taped.get(self._last.node)
        self._last = replace(self._last, maker=choice.calls.index(last_op.call) if last_op else 0)
        calls = choice.calls.calls
        used = max((call for one, _ in self._kept for call in (one.maker, *one.takers)), default=0)
        draws = tuple(sorted(Counter(draw.kind for draw in choice.draws).items()))
        self._pass = Pass(0, tuple(calls[: max(used, self._last.maker) + 1]), (), 0, draws, before_draws, is_whole)

    def hook(self, ops: Mapping[int, GradFn]) -> None:
        """`ops` are by their index in the graph."""
        for position, (activation, crossing) in enumerate(self._kept):
            if activation.node is not None and activation.node in ops:
                self.hooks.append(ops[activation.node].register_prehook(partial(self._see, position, crossing.slot)))

    @outside_compiler
    def _see(self, position: int, slot: int, gradients: Sequence[Tensor | None]) -> None:
        if slot < len(gradients):
            self._gradients[position] = measure(gradients[slot])

    def result(self) -> Pass:
        values = read([crossing.measurement for _, crossing in self._kept])
        gradients = read([self._gradients.get(at) for at in range(len(self._kept))])
        activations = []
        for (activation, crossing), value, gradient in zip(self._kept, values, gradients):
            if value:
                summary = Summary(value.size) if crossing.is_guessable else _summary(value, activation, crossing)
                of_gradient = gradient.summary(self._scale, is_private=crossing.shape != ()) if gradient else None
                activations.append(replace(activation, summary=summary, gradient=of_gradient))
        if loss := read([self._loss])[0]:
            activations.append(replace(self._last, summary=loss.summary(self._scale, is_private=loss.size > 1)))
        return replace(self._pass, activations=tuple(activations))


def _summary(value: Sums, activation: Activation, crossing: Crossing) -> Summary:
    """A single number that the model made is a mean or a sum over the batch, and no sample's own."""
    return value.summary(is_private=crossing.shape != () or activation.role != "made")
