"""The stages of one pass: the batch, the forward pass and the backward pass."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

from ...values import paths
from ...values.graph import Graph
from ...values.nodes import Node
from ...values.numbers import Activation, Pass
from ...values.opaque import opaque
from ...values.ops import op_name
from ...values.text import listing, shape_text
from ..grouping import grouped
from .comparison import Comparison, Difference
from .differences import difference_text, distance, labels_differ, labels_text, ratio, size_of

_BY_CHANCE, _ENOUGH_VALUES = 4, 256  # under other seeds, the size of so many values varies by less than this factor
_MOST_ALIKE = 8  # tensors of one size at one port, as each is compared with each
_TRUSTED_BITS = 8

CallName = tuple[str | None, int]  # the new path, and which of its calls


class Port(NamedTuple):
    """Where tensors of one size enter a call, or leave it."""

    call: CallName
    way: Literal["in", "out"]
    size: int


class Twins(NamedTuple):
    """A tensor at a port, in both runs."""

    port: Port
    old: Activation
    new: Activation
    position: int  # in the new pass
    apart: float | None


class _Side:
    def __init__(self, one: Pass, rename: Callable[[str], str | None]) -> None:
        self.one, seen = one, Counter[str]()
        self.names: list[CallName] = [(None, -1)]
        for call in one.calls[1:]:
            self.names.append((rename(call.path), seen[call.path]))
            seen[call.path] += 1
        self.ports = grouped((port, at) for at, tensor in enumerate(one.activations) for port in self._ports(tensor))

    def _ports(self, tensor: Activation) -> list[Port]:
        """From its maker outwards, and then inwards to its takers."""
        around_maker, left, entered = self.one.lineage(tensor.maker), dict[int, None](), dict[int, None]()
        for taker in tensor.takers or [0] * (tensor.role == "loss"):
            around_taker = self.one.lineage(taker)
            left.update((call, None) for call in around_maker if call not in around_taker)
            entered.update((call, None) for call in reversed(around_taker) if call not in around_maker)
        size = tensor.summary.size
        ports = [Port(self.names[call], "out", size) for call in left]
        ports += [Port(self.names[call], "in", size) for call in entered]
        if tensor.role == "loss":
            return [Port(self.names[0], "out", size)]
        return [port for port in ports if port.call[0] is not None]

    def path(self, call: int) -> str:
        return self.one.calls[call].path


def _apart(a: Activation, b: Activation, floor: float = 0.0) -> float | None:
    if labels_differ(a.labels, b.labels):
        return math.inf
    apart = distance(a.summary, b.summary, floor)
    return 0.0 if apart is None and a.labels and b.labels else apart


def _text(a: Activation, b: Activation, *, by_size: bool = False) -> str:
    if a.labels and b.labels and labels_differ(a.labels, b.labels) and ratio(a.summary, b.summary) < 2:
        return labels_text(a.labels, b.labels)
    return difference_text(a.summary, b.summary, by_size=by_size)


def _is_too_small(data: Activation) -> bool:
    return not data.summary.signature and not (data.labels and data.labels.bits >= _TRUSTED_BITS)


def _with_line(text: str, line: str) -> str:
    return f"{text} ({line})" if line else text


class Passes:
    """One pass of each run."""

    def __init__(self, runs: Comparison, old: Pass, new: Pass) -> None:
        self._runs, self._old, self._new = runs, _Side(old, runs.renamed), _Side(new, lambda path: path)
        self._twins = sorted(self._find_twins(), key=lambda twins: twins.position)
        graphs = runs.captures[1].graphs
        has_graph = runs.captures[1].step == runs.new.step and new.graph < len(graphs)
        self._graph = graphs[new.graph] if has_graph else Graph(())
        for twins in self._twins:
            if twins.port.way == "out" and (path := twins.port.call[0]) and twins.apart is not None:
                runs.distances[path] = max(twins.apart, runs.distances.get(path, 0))

    def _find_twins(self) -> Iterator[Twins]:
        """Kernels take tensors in different orders, so each is paired with the nearest at its port."""
        tensors = self._new.one.activations
        largest = list(accumulate((size_of(one.summary) if one.gradient else 0 for one in tensors), max))
        for port, positions in self._new.ports.items():
            olds = [self._old.one.activations[at] for at in self._old.ports.get(port, ())]
            for at in positions if len(olds) == len(positions) <= _MOST_ALIKE else ():
                floor = largest[at] * self._runs.tolerances.output_floor if port.size > 1 else 0
                distances = [_apart(old, tensors[at], floor) for old in olds]
                nearest = distances.index(min(distances, key=lambda apart: apart or 0))
                yield Twins(port, olds.pop(nearest), tensors[at], at, distances[nearest])

    def _node(self, tensor: Activation) -> Node | None:
        has_node = tensor.node is not None and tensor.node < len(self._graph.nodes)
        return self._graph.nodes[tensor.node] if has_node and tensor.node is not None else None

    def _line(self, tensor: Activation) -> str:
        node = self._node(tensor)
        return node.source if node else tensor.source

    # The batch

    def batch(self) -> Difference | None:
        runs, olds = self._runs, grouped((one.name, one) for one in self._old.one.activations if one.role == "data")
        news = grouped((one.name, one) for one in self._new.one.activations if one.role == "data")
        twins = [
            pair
            for name, alike in news.items()
            if len(olds.get(name, ())) == len(alike)
            for pair in zip(olds[name], alike)
        ]
        tolerance = 1e-2 if runs.is_coarse else runs.tolerances.forward
        other = [(a, b) for a, b in twins if a.summary.size != b.summary.size or (_apart(a, b) or 0) > tolerance]
        runs.by_chance |= bool(other) and runs.other_seeds
        if runs.by_chance or runs.other_samples:
            other = [(a, b) for a, b in other if self._is_beyond_chance(a, b)]
        if not other:
            if twins and not runs.other_samples and not any(_is_too_small(b) for _, b in twins):
                runs.agree("the batch")
            return None
        texts = []
        for a, b in other[:3]:
            resized = f"has the shape {shape_text(b.shape)}, not {shape_text(a.shape)}"
            is_resized = a.summary.size != b.summary.size and ratio(a.summary, b.summary) < _BY_CHANCE
            texts.append(f"{self._data_name(b)} {resized if is_resized else _text(a, b, by_size=runs.by_chance)}")
        details = "; ".join(texts) + "."
        details = details.replace("the ", "The ", 1) if details.startswith("the ") else details
        return Difference("batch", tuple(dict.fromkeys(b.name for _, b in other)), "in the batch", details)

    @staticmethod
    def _data_name(data: Activation) -> str:
        if data.name.startswith("batch"):
            return data.name
        return (
            _with_line(f"the {data.name}", data.source)
            if not data.takers or data.name == "input"
            else f"the input {data.name}"
        )

    def _is_beyond_chance(self, a: Activation, b: Activation) -> bool:
        fewest = min(a.summary.size, b.summary.size)
        rows = [(one.shape or (1,))[0] or 1 for one in (a, b)]
        if a.labels and b.labels:
            least, most = sorted((a.labels.ignored, b.labels.ignored))
            if most - least > 0.5 and fewest >= 16 and (least == 0 or most == 1 or min(rows) >= 8):
                return True
            few, many = sorted((a.labels.distinct, b.labels.distinct))
            return a.summary.size == b.summary.size and min(rows) >= 32 and many >= 5 * few
        sizes = [dict(run.conditions).get("batch size") for run in (self._runs.old, self._runs.new)]
        if rows == sizes and rows[0] != rows[1] and not self._runs.other_samples:
            return True
        return ratio(a.summary, b.summary) > max(_BY_CHANCE, math.exp(12 / math.sqrt(fewest)))

    # The forward pass

    def forward(self) -> Difference | None:
        runs = self._runs
        runs.by_chance |= runs.other_seeds and (self._old.one.is_random or self._new.one.is_random)
        if runs.by_chance:
            return self._forward_beyond_chance()
        differing = [twins for twins in self._twins if self._differs(twins)]
        changed = {twins.port.call for twins in differing if twins.port.way == "out"}
        harmless = {twins.port.call for twins in self._twins if twins.port.way == "out"} - changed
        candidates, has_signature = set(differing), False
        for twins in self._twins:
            apart = twins.apart
            if (
                twins in candidates
                and twins.port.way == "in"
                and twins.new.node is None
                and twins.port.call in harmless
            ):
                continue  # as a mask of -1e4 and one of -1e9
            if twins in candidates and runs.stands_out(apart or 0, 0):
                return self._in_forward(twins)
            if apart is not None and twins.new.summary.size > 1:
                runs.note(apart)
                has_signature |= bool(twins.new.summary.signature)
        if not has_signature:
            runs.note(1e-7)
        if self._twins:
            runs.agree("the forward pass" if has_signature else "the loss")
        return None

    def _forward_beyond_chance(self) -> Difference | None:
        """In a narrow model sizes vary more, which the earlier ones show."""
        ratios = {twins.position: ratio(twins.old.summary, twins.new.summary) for twins in self._twins}
        for twins in self._twins:
            if (
                twins.new.summary.size >= _ENOUGH_VALUES
                and twins.new.role == "made"
                and ratios[twins.position] > _BY_CHANCE
            ):
                earlier = (one for position, one in ratios.items() if position < twins.position and one < math.inf)
                if ratios[twins.position] > _BY_CHANCE * max(earlier, default=1):
                    return self._in_forward(twins)
        return None

    def has_same_loss(self) -> bool:
        return not any(self._differs(twins) for twins in self._twins if twins.new.role == "loss")

    def _differs(self, twins: Twins) -> bool:
        a, b, runs = twins.old, twins.new, self._runs
        apart, tolerance = twins.apart or 0, runs.tolerances.forward
        if (
            b.summary.size == 1
            and apart > tolerance
            and apart * max(size_of(a.summary), size_of(b.summary)) < tolerance
        ):
            return self._last_gradient_differs()  # a small number may be all that is left of a sum that cancels
        return apart > tolerance

    def _last_gradient_differs(self) -> bool:
        found = (distance(twins.old.gradient, twins.new.gradient) for twins in reversed(self._twins))
        return next((apart for apart in found if apart is not None), 1) > self._runs.tolerances.forward

    def _in_forward(self, twins: Twins) -> Difference:
        port, a, b = twins.port, twins.old, twins.new
        runs, module = self._runs, port.call[0] or ""
        text, line = _text(a, b, by_size=runs.by_chance), self._line(b)
        subject, maker = module, self._new.names[b.maker]
        if b.role == "data":
            return Difference("batch", (b.name,), "in the batch", f"What {module or 'the model'} is given {text}.")
        if b.role == "loss":
            subject = self._new.path(b.maker)
            place, details = f"at the loss{' in ' + subject if subject else ''}", f"It {text}.{self._doubts()}"
        elif port.way == "out":
            place = f"at {module or 'the model'}"
            details = (
                f"Its input agrees, and its output {text}" if self._input_agrees(port.call) else f"Its output {text}"
            )
            details += "." + (self._doubts() if b.summary.size == 1 else "")
        elif b.role == "given":
            place = f"at {module or 'the model'}"
            details = f"What it is given{' as ' + b.name if b.name.isidentifier() else ''} {text}."
        else:
            is_new = b.maker > 0 and maker not in self._old.names
            subject = maker[0] or "" if is_new else self._around(port.call)
            place = f"at {subject}" if is_new else f"in {subject or 'the code'} before {module or 'the model'}"
            details = f"What {module or 'the model'} is given {text}."
        for modules in filter(None, re.split(", | and ", paths.summary(self._done_before(twins)))):
            runs.agree(modules)
        op = (self._graph.name, b.node) if self._node(b) and b.node is not None and not subject else None
        subjects = (subject,) if subject else ("loss",) if b.role == "loss" else (module,)
        return Difference("forward", subjects, f"in the forward pass, {_with_line(place, line)}", details, op)

    def _around(self, call: CallName) -> str:
        return self._new.path(self._new.one.calls[self._new.names.index(call)].parent)

    def _input_agrees(self, call: CallName) -> bool:
        inputs = [twins for twins in self._twins if twins.port[:2] == (call, "in")]
        return not self._runs.by_chance and any(twins.apart is not None for twins in inputs)

    def _doubts(self) -> str:
        """What else may be the cause of a loss that differs."""
        data = [one for one in self._new.one.activations if one.role == "data" and _is_too_small(one)]
        doubts = f" Too little is kept of {listing(map(self._data_name, data))} to rule it out." if data else ""
        if not (self._old.one.is_whole and self._new.one.is_whole):
            doubts += " Not all modules before it were measured."
        return doubts

    def _done_before(self, first: Twins) -> list[str]:
        """The outermost modules whose outputs agree, and that have no later call."""
        outputs = [twins for twins in self._twins if twins.port.way == "out" and twins.port.call[0]]
        later = {twins.port.call[0] for twins in outputs if twins.position >= first.position}
        if first.port.way == "in":
            later = {twins.port.call[0] for twins in outputs if twins.position > first.position or self._differs(twins)}
        done = {twins.port.call[0] or "": None for twins in outputs if twins.apart is not None}
        done = {path: None for path in done if path not in later}
        return [path for path in done if done.keys().isdisjoint(paths.lineage(paths.parent(path)))]

    # The backward pass

    def backward(self) -> Difference | None:
        """A gradient that is tiny beside an earlier one may be noise, as that of a mean behind a normalization is."""
        runs, is_exact = self._runs, self._runs.is_exact
        largest, has_any = 0.0, False
        for twins in sorted(self._twins, key=lambda twins: -(twins.new.node or 0)):
            a, b = twins.old.gradient, twins.new.gradient
            if a is None or b is None or (runs.is_coarse and "non-finite" in (a.rms, b.rms)):
                continue  # a gradient scaler overflows at first
            floor = largest * runs.tolerances.floor / 10 / math.sqrt(b.size)
            largest = max(largest, size_of(b) * math.sqrt(b.size))
            if (apart := distance(a, b, floor, by_size=runs.is_coarse)) is None:
                continue
            if runs.stands_out(apart, runs.gradient_tolerance(b.size, is_exact=is_exact)):
                return self._in_backward(twins.new, difference_text(a, b, by_size=runs.is_coarse), has_any=has_any)
            runs.note(apart)
            has_any = True
        if has_any:
            runs.agree("the backward pass")
        return None

    def _in_backward(self, tensor: Activation, text: str, *, has_any: bool) -> Difference:
        """The cause is in the code that takes the tensor, and the sizes on the graph's edges may tell the op."""
        graph, measured = self._graph, {call.path for call in self._new.one.calls}

        def owner(node: Node) -> str:
            return next((path for path in paths.lineage(graph.call_of(node).path) if path in measured), "")

        after = self._ops_after(tensor)
        modules = list(dict.fromkeys(owner(graph.nodes[at]) for at in after)) or [
            self._new.path(t) for t in tensor.takers
        ]
        details = f"The gradient that it {'gets agrees, and the one that it ' if has_any else ''}sends on {text}."
        if (culprit := self._culprit(after)) is None:
            names = " or ".join(module or "the code around the modules" for module in modules[:3])
            line = graph.nodes[after[0]].source if after else ""
            return Difference(
                "backward", tuple(filter(None, modules)), f"in the backward pass, at {_with_line(names, line)}", details
            )
        node = graph.nodes[culprit]
        op, module = op_name(node.name), graph.call_of(node).path
        place = _with_line(f"{op} in {module}" if module else op, node.source)
        subjects = (module, op) if module else (op,)
        return Difference("backward", subjects, f"in the backward pass, at {place}", details, (graph.name, culprit))

    def _ops_after(self, tensor: Activation) -> list[int]:
        """From it, up to the next tensors whose gradients were compared."""
        if self._node(tensor) is None or tensor.node is None:
            return []
        compared = {twins.new.node for twins in self._twins if twins.new.gradient and twins.old.gradient}
        consumers, found = self._graph.consumers(), dict[int, None]()
        pending = list(consumers[tensor.node])
        for at in pending:
            if at not in found and self._graph.nodes[at].kind == "op":
                found[at] = None
                pending += [] if at in compared else consumers[at]
        return list(found)

    def _culprit(self, ops: Sequence[int]) -> int | None:
        """The first of them to send another size; or else the only one whose backward is not torch's."""
        pair = next((pair for pair in self._runs.pairs if pair.new.graph.name == self._graph.name), None)
        was, now = pair.old.graph.measured if pair else None, self._graph.measured
        if pair and was and now and was.flow and now.flow and len(pair.new.nodes) == len(self._graph.nodes):
            for at in sorted(ops, reverse=True):
                if at in pair.back and _flows_differ(
                    was.flow[pair.back[at]], now.flow[at], self._runs.tolerances.backward / 10
                ):
                    return at
        custom = [
            at for at in ops if not self._graph.nodes[at].name[-1:].isdigit() and not opaque(self._graph.nodes[at])
        ]
        return custom[0] if len(custom) == 1 else ops[0] if len(ops) == 1 else None


def _flows_differ(was: Sequence[object], now: Sequence[object], tolerance: float) -> bool:
    sizes = [(a, b) for a, b in zip(was, now) if isinstance(a, float) and isinstance(b, float)]
    largest = max((max(pair) for pair in sizes), default=0)
    return len(was) == len(now) and any(abs(a - b) > tolerance * max(a, b, largest / 1000) for a, b in sizes)
