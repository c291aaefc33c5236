"""`non-finite-gradient`: a gradient has NaN or infinity, and the op that made it."""

import math
from collections.abc import Iterator
from functools import reduce
from operator import or_

from ...values import paths
from ...values.graph import Capture, Graph
from ...values.measurements import HUGE_SCALE, Measured, Observed
from ...values.opaque import opaque
from ...values.ops import CAST, op_name
from ...values.poles import slope_has_pole
from ..lookup import Flow, flow_of, received
from ..rule import Confirmation, Needs, Rule, Spot, Suspicion
from ..wording import OVERFLOW_ADVICE, Modules, are_few, lead_up, module_of, one_of

# A scaler halves its scale at each skip. It is stuck if it has skipped many and the scale is too small to overflow
# any sound gradient, or if it has skipped more than any first scale calls for.
MANY_SKIPS, MOST_SKIPS = 8, 64
_SMALL_SCALE = 1 / 8  # a sound run may settle a little below 1; at the run's end there is no time to wait for this
_SAMPLED_PARAMETERS = 64  # enough to tell how far a NaN has spread, in one machine word for each node

_POLE_ADVICE = "Keep sqrt, log, pow, acos and divisions away from their poles, also in a branch that is masked."


def _first_non_finite(graph: Graph, flow: Flow) -> int | None:
    """The first op of the backward pass to turn finite into non-finite, on a path to a spoilt leaf."""
    arrived = received(graph, flow)
    spoils: set[int] = set()
    maker = None
    for index, node in enumerate(graph.nodes):
        clean = all(map(math.isfinite, arrived[index]))
        if node.kind == "parameter" and not clean:
            spoils.add(index)
        elif any(s in spoils and not math.isfinite(size or 0) for s, size in zip(node.inputs, flow.get(index, ()))):
            spoils.add(index)
            maker = index if clean else maker
    return maker


def _may_be_half(graph: Graph, op: int) -> bool:
    """A scale of 2**16 overflows half precision, not single. A cast or an opaque op may hold either."""
    node = graph.nodes[op]
    if any("float16" in graph.nodes[at].dtypes for at in (op, *node.inputs) if at is not None):
        return True
    return not node.dtypes or op_name(node.name) == CAST or opaque(node) is not None


def _suspects_by_spread(graph: Graph, measured: Measured) -> list[int]:
    """For a pass that was not probed: the ops with a pole that all the spoilt parameters feed, and no sound one."""
    is_spoilt = {gradient.parameter: gradient.norm == "non-finite" for gradient in measured.gradients}
    leaves = [index for index, node in enumerate(graph.nodes) if node.kind == "parameter" and is_spoilt.get(node.name)]
    stride = max(1, math.ceil(len(leaves) / _SAMPLED_PARAMETERS))
    bits = {leaf: 1 << bit for bit, leaf in enumerate(leaves[::stride])}
    all_spoilt, ruled_out = sum(bits.values()), set(measured.finite_slopes)
    spoilt: list[int] = []  # for each node, those that feed it
    sound: list[bool] = []  # does any other?
    suspects = []
    for index, node in enumerate(graph.nodes):
        sources = [source for source in node.inputs if source is not None]
        spoilt.append(reduce(or_, (spoilt[source] for source in sources), bits.get(index, 0)))
        sound.append(
            any(sound[source] for source in sources) or (node.kind == "parameter" and is_spoilt.get(node.name) is False)
        )
        spread = reduce(or_, (spoilt[source] for source in sources if not sound[source]), 0)
        if bits and spread == all_spoilt and index not in ruled_out and slope_has_pole(node):
            suspects.append(index)
    return [index for index in suspects if index in measured.non_finite_slopes] or suspects


def _makers(graph: Graph, observed: Observed) -> list[int]:
    if graph.measured is None or graph.measured.other_graph:
        return []
    if graph.measured.flow:
        first = _first_non_finite(graph, flow_of(graph))
        return [] if first is None else [first]
    if observed.loop.scale is not None or (graph.measured.only_overflow and observed.episodes_of("grew")):
        return []  # an overflow needs no pole
    suspects = _suspects_by_spread(graph, graph.measured)
    return suspects if are_few(graph, suspects) else []


def _blame(graph: Graph, ops: list[int]) -> str:
    if not ops or graph.measured is None:
        return ""
    if graph.measured.flow or set(ops) <= set(graph.measured.non_finite_slopes):
        return f", first made by {one_of(graph, ops)}"
    return f", made by {one_of(graph, ops)} unless a hook, an overflow or an op that is new in this step made it"


def _is_stuck(observed: Observed) -> bool:
    is_small = observed.loop.scale is not None and observed.loop.scale <= (1 if observed.final else _SMALL_SCALE)
    return observed.loop.skipped_steps >= (MANY_SKIPS if is_small else MOST_SKIPS)


def _advice(graph: Graph, ops: list[int], observed: Observed) -> str:
    is_probed = graph.measured is not None and bool(graph.measured.flow)
    if observed.loop.distributed and not (ops and is_probed):
        return "It may have come from another rank, which would then warn too."
    if ops and any(slope_has_pole(graph.nodes[op]) for op in ops):
        return _POLE_ADVICE
    if observed.episodes_of("grew"):
        return OVERFLOW_ADVICE
    if ops:
        return f"{OVERFLOW_ADVICE} Or else it took a NaN, as from a label, that only the loss masks."
    return (
        "No op could be singled out. Look for a NaN in the batch that only the loss masks, for a hook that changes "
        "gradients, or for numbers that grow too large."
    )


def _first_makers(capture: Capture, observed: Observed) -> tuple[Graph, list[int]]:
    for graph in capture.graphs:
        if ops := _makers(graph, observed):
            return graph, ops
    return capture.graphs[0], []


def _find(capture: Capture, observed: Observed) -> Iterator[Suspicion]:
    spoilt = [parameter.name for parameter in capture.model.parameters if parameter.gradient == "non-finite"]
    has_bad_loss = any(graph.measured and graph.measured.bad_loss for graph in capture.graphs)
    if not spoilt or has_bad_loss or observed.trouble.after_nan:
        return
    graph, ops = _first_makers(capture, observed)
    modules = Modules(capture.model).holding(spoilt)
    is_vague = graph.measured is not None and graph.measured.only_overflow and not ops
    what = "is infinite, or too large for its norm to be a number" if is_vague else "has NaN or infinity"
    text = f"the gradient of {paths.summary(modules)} {what}{_blame(graph, ops)}"
    subjects = list(dict.fromkeys([*(path for op in ops for path in module_of(graph, op)), *modules]))
    spots, advice, loop = [Spot(graph.name, op) for op in ops], _advice(graph, ops, observed), observed.loop
    if _is_stuck(observed):
        message = f"No step is taken: the gradient scaler has skipped {loop.skipped_steps} in a row, as {text}."
        yield Suspicion(subjects, f"{message} {advice}", spots)
    elif loop.scale is not None and (loop.scale >= HUGE_SCALE or all(_may_be_half(graph, op) for op in ops)):
        message = f"At step {capture.step} {text}. That is usual under a gradient scaler, which skips the step."
        yield Suspicion(subjects, message, spots, note=True)
    else:
        yield Suspicion(subjects, f"At step {capture.step} {text}.{lead_up(observed)} {advice}", spots)


RULE = Rule("non-finite-gradient", _find, Needs.TRAINING, Confirmation.PROOF, explains_nan=True)
