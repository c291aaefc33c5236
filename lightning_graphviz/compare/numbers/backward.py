"""The stage of the backward pass: the first gradient that differs, and the op that sent it."""

import math
from collections import Counter
from collections.abc import Sequence

from ...values import paths
from ...values.base import Size
from ...values.graph import Graph
from ...values.numbers import Activation
from ...values.opaque import opaque
from ...values.ops import LAYOUT, op_name
from .comparison import Difference
from .differences import difference_text, distance, size_of, with_line
from .ports import PassPair, TensorPair


def backward(passes: PassPair) -> Difference | None:
    """A gradient that is tiny beside an earlier one may be noise, as that of a mean behind a normalization is."""
    runs, is_exact = passes.runs, passes.runs.is_exact
    largest, has_agreed = 0.0, False
    for twins in passes.with_gradients:
        a, b = twins.old.gradient, twins.new.gradient
        if a is None or b is None or (runs.is_coarse and "non-finite" in (a.rms, b.rms)):
            continue  # a gradient scaler overflows at first
        floor = largest * runs.tolerances.floor / 10 / math.sqrt(b.size or 1)
        largest = max(largest, size_of(b) * math.sqrt(b.size))
        if (apart := distance(a, b, floor, by_size=runs.is_coarse)) is None:
            continue
        is_sure = not any(map(passes.may_have_flipped, twins.new.takers))
        if is_sure and runs.stands_out(apart, runs.gradient_tolerance(b.size, is_exact=is_exact)):
            text = difference_text(a, b, by_size=runs.is_coarse)
            subject = "The gradient that it gets agrees, and the one" if has_agreed else "The gradient"
            found = _lost_sender(passes, twins, text) or _worded(
                passes, twins.new, f"{subject} that it sends on {text}."
            )
            return found._replace(may_be_harmless=True)
        runs.note(apart)
        has_agreed = True
    if has_agreed:
        runs.agree("the backward pass")
    return None


def _senders(graph: Graph, tensor: Activation, compared: Sequence[Activation]) -> Counter[str]:
    names = (op_name(graph.nodes[at].name) for at in _ops_after(graph, tensor, compared))
    return Counter(name for name in names if name not in LAYOUT)


def _lost_sender(passes: PassPair, twins: TensorPair, text: str) -> Difference | None:
    """Where an op no longer sends the tensor a gradient, as behind a new `detach`, those that still do are innocent."""
    pairs = passes.with_gradients
    was = _senders(passes.old_graph, twins.old, [one.old for one in pairs])
    now = _senders(passes.graph, twins.new, [one.new for one in pairs])
    if (node := passes.node_of(twins.new)) is None or not now < was:
        return None
    module = passes.new.calls[twins.new.maker].path
    place = with_line(
        f"the output of {module or op_name(passes.graph.nodes[node].name)}", passes.graph.nodes[node].source
    )
    details = f"Its gradient {text}. Only in the first run does it come through {next(iter(was - now))}."
    return Difference("backward", (module,) if module else (), f"in the backward pass, at {place}", details)


def _worded(passes: PassPair, tensor: Activation, details: str) -> Difference:
    """The cause is in the code that takes the tensor."""
    graph = passes.graph
    ops = _ops_after(graph, tensor, [twins.new for twins in passes.with_gradients])
    if (culprit := _culprit(passes, ops)) is not None:
        node = graph.nodes[culprit]
        op, module = op_name(node.name), graph.call_of(node).path
        place = with_line(f"{op} in {module}" if module else op, node.source)
        subjects = (module, op) if module else (op,)
        return Difference("backward", subjects, f"in the backward pass, at {place}", details, (graph.name, culprit))
    takers = [graph.call_of(graph.nodes[at]).path for at in ops] or [passes.new.calls[at].path for at in tensor.takers]
    measured = {call.path for call in passes.new.calls}
    modules = dict.fromkeys(paths.nearest(path, measured) for path in takers)
    names = " or ".join(module or "the code around the modules" for module in modules)
    place = with_line(names, graph.nodes[ops[0]].source if ops else "")
    return Difference("backward", tuple(filter(None, modules)), f"in the backward pass, at {place}", details)


def _ops_after(graph: Graph, tensor: Activation, compared: Sequence[Activation]) -> list[int]:
    """From it, up to the next tensors whose gradients were compared."""
    if tensor.node is None or tensor.node >= len(graph.nodes):
        return []
    ends, consumers, found = {one.node for one in compared}, graph.consumers(), dict[int, None]()
    pending = list(consumers[tensor.node])
    for at in pending:  # the list grows meanwhile
        if at not in found and graph.nodes[at].kind == "op":
            found[at] = None
            pending += [] if at in ends else consumers[at]
    return list(found)


def _culprit(passes: PassPair, ops: Sequence[int]) -> int | None:
    """The first of them to send another size; or else the only one whose backward is not torch's."""
    graph, tolerance = passes.graph, passes.runs.tolerances.backward / 10
    for pair in passes.runs.pairs:
        was, now = pair.old.graph.measured, graph.measured
        if pair.new.graph.name == graph.name and len(pair.new.nodes) == len(graph.nodes) and was and now:
            for at in sorted(pair.back.keys() & ops, reverse=True) if was.flow and now.flow else ():
                if _flows_differ(was.flow[pair.back[at]], now.flow[at], tolerance):
                    return at
    custom = [at for at in ops if not graph.nodes[at].name[-1:].isdigit() and not opaque(graph.nodes[at])]
    suspects = custom or ops
    return suspects[0] if len(suspects) == 1 else None


def _flows_differ(was: Sequence[Size | None], now: Sequence[Size | None], tolerance: float) -> bool:
    sizes = [(a, b) for a, b in zip(was, now) if isinstance(a, float) and isinstance(b, float)]
    floor = max(map(max, sizes), default=0) / 1000
    return len(was) == len(now) and any(abs(a - b) > tolerance * max(a, b, floor) for a, b in sizes)
