"""The stage of the backward pass: the first gradient that differs, and the op that sent it."""

import math
from collections.abc import Sequence

from ...values import paths
from ...values.base import Size
from ...values.numbers import Activation
from ...values.opaque import opaque
from ...values.ops import op_name
from .comparison import Difference
from .differences import difference_text, distance, size_of, with_line
from .ports import PassPair


def backward(passes: PassPair) -> Difference | None:
    """A gradient that is tiny beside an earlier one may be noise, as that of a mean behind a normalization is."""
    runs, is_exact = passes.runs, passes.runs.is_exact
    largest, has_agreed = 0.0, False
    for twins in passes.with_gradients():
        a, b = twins.old.gradient, twins.new.gradient
        if a is None or b is None or (runs.is_coarse and "non-finite" in (a.rms, b.rms)):
            continue  # a gradient scaler overflows at first
        floor = largest * runs.tolerances.floor / 10 / math.sqrt(b.size or 1)
        largest = max(largest, size_of(b) * math.sqrt(b.size))
        if (apart := distance(a, b, floor, by_size=runs.is_coarse)) is None:
            continue
        is_sure = not any(map(passes.may_have_flipped, twins.new.takers))
        if is_sure and runs.stands_out(apart, runs.gradient_tolerance(b.size, is_exact=is_exact)):
            subject = "The gradient that it gets agrees, and the one" if has_agreed else "The gradient"
            details = f"{subject} that it sends on {difference_text(a, b, by_size=runs.is_coarse)}."
            return _worded(passes, twins.new, details)._replace(may_be_harmless=True)
        runs.note(apart)
        has_agreed = True
    if has_agreed:
        runs.agree("the backward pass")
    return None


def _worded(passes: PassPair, tensor: Activation, details: str) -> Difference:
    """The cause is in the code that takes the tensor."""
    graph, ops = passes.graph, _ops_after(passes, tensor)
    if (culprit := _culprit(passes, ops)) is not None:
        node = graph.nodes[culprit]
        op, module = op_name(node.name), graph.call_of(node).path
        place = with_line(f"{op} in {module}" if module else op, node.source)
        subjects = (module, op) if module else (op,)
        return Difference("backward", subjects, f"in the backward pass, at {place}", details, (graph.name, culprit))
    measured, modules = {call.path for call in passes.new.calls}, dict[str, None]()
    for path in [graph.call_of(graph.nodes[at]).path for at in ops] or [
        passes.new.calls[at].path for at in tensor.takers
    ]:
        modules[next((step for step in paths.lineage(path) if step in measured), "")] = None
    names = " or ".join(module or "the code around the modules" for module in modules)
    place = with_line(names, graph.nodes[ops[0]].source if ops else "")
    return Difference("backward", tuple(filter(None, modules)), f"in the backward pass, at {place}", details)


def _ops_after(passes: PassPair, tensor: Activation) -> list[int]:
    """From it, up to the next tensors whose gradients were compared."""
    if (node := passes.node_of(tensor)) is None:
        return []
    compared = {twins.new.node for twins in passes.with_gradients()}
    consumers, found = passes.graph.consumers(), dict[int, None]()
    pending = list(consumers[node])
    for at in pending:  # the list grows meanwhile
        if at not in found and passes.graph.nodes[at].kind == "op":
            found[at] = None
            pending += [] if at in compared else consumers[at]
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
