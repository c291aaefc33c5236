"""The stage of the forward pass: the first tensor that differs as it leaves a module, or enters one."""

import math

from ...values import paths
from ...values.text import listing
from .batch import data_name, is_too_small
from .comparison import BY_CHANCE, Difference
from .differences import LAST_BITS, activation_text, distance, ratio, size_of, with_line
from .ports import PassPair, TensorPair

_OF_A_LOSS = 1000  # a first loss varies 25 times with the seed, and one that crosses zero by any factor
_MOST_NAMED = 4
_ENOUGH_VALUES = 256  # to compare their size under other seeds


def forward(passes: PassPair) -> Difference | None:
    runs = passes.runs
    first = None if runs.by_chance else _first_beyond_rounding(passes)
    if first and _has_other_draws(passes) and first.position >= passes.new.before_draws:
        runs.by_chance = runs.other_seeds = True
    if runs.by_chance:
        first = _first_beyond_chance(passes)
    if first is None:
        return None
    done = paths.merged(_done_before(passes, first))
    for modules in done if len(done) <= _MOST_NAMED else ["all modules before it"]:
        runs.agree(modules)
    is_rearranged = first.new.node is None or ratio(first.old.summary, first.new.summary) < 1 + runs.tolerances.forward
    return _worded(passes, first)._replace(may_be_harmless=is_rearranged)


def _has_other_draws(passes: PassPair) -> bool:
    """With one seed too, if as many draws were made in other ways, or all by other kernels."""
    was, now = dict(passes.old.draws), dict(passes.new.draws)
    if passes.runs.other_seeds or not (was and now):
        return passes.runs.other_seeds and bool(was or now)
    return was != now and (sum(was.values()) == sum(now.values()) or was.keys().isdisjoint(now))


def has_same_loss(passes: PassPair) -> bool:
    return not any(_differs(passes, twins) for twins in passes.twins if twins.new.role == "loss")


def _differs(passes: PassPair, twins: TensorPair) -> bool:
    apart, tolerance = twins.apart or 0, passes.runs.tolerances.forward
    size = max(size_of(twins.old.summary), size_of(twins.new.summary))
    if apart <= tolerance or twins.port.size > 1 or not apart * size < tolerance:
        return apart > tolerance
    # One small number may be all that is left of a sum that cancels, so its gradient has to differ too.
    gradients = (distance(one.old.gradient, one.new.gradient) for one in passes.with_gradients)
    return next((found for found in gradients if found is not None), 1) > tolerance


def _first_beyond_rounding(passes: PassPair) -> TensorPair | None:
    runs, outputs = passes.runs, [twins for twins in passes.twins if twins.port.way == "out"]
    unchanged = {one.port.call for one in outputs} - {one.port.call for one in outputs if _differs(passes, one)}
    has_signature = False
    for twins in passes.twins:
        if twins.apart is None:
            continue
        if _differs(passes, twins):
            if twins.port.way == "in" and twins.new.node is None and twins.port.call in unchanged:
                continue  # as a mask of -1e4 and one of -1e9
            index = passes.index_of[twins.port.call]
            call = passes.new.calls[index]
            if runs.stands_out(twins.apart, 0) and not passes.may_have_flipped(
                call.parent if twins.port.way == "in" else index
            ):
                return twins
        if twins.port.size > 1:
            runs.note(min(twins.apart, 2))
            has_signature |= bool(twins.new.summary.signature)
    if not has_signature:
        runs.note(LAST_BITS)
    if passes.twins:
        runs.agree("the forward pass" if has_signature else "the loss")
    return None


def _first_beyond_chance(passes: PassPair) -> TensorPair | None:
    """In a narrow model sizes vary more, which the earlier ones show."""
    usual = 1.0
    for twins in passes.twins:
        found = ratio(twins.old.summary, twins.new.summary)
        if twins.port.size >= _ENOUGH_VALUES and twins.new.role == "made" and found > BY_CHANCE * usual:
            return twins
        if twins.new.role == "loss" and found > _OF_A_LOSS and _smaller(twins) > 1 / _OF_A_LOSS:
            return twins
        if twins.new.role != "made" and (found == math.inf or bool(twins.old.labels) != bool(twins.new.labels)):
            return None  # a loop may blank an input at random
        if twins.port.size > 1 and found < math.inf:
            usual = max(usual, found)
    return None


def _smaller(twins: TensorPair) -> float:
    return min(size_of(twins.old.summary), size_of(twins.new.summary))


def _done_before(passes: PassPair, first: TensorPair) -> list[str]:
    """The outermost modules whose outputs agree, and that have no later call."""
    done, later = dict[str, None](), set()
    for twins in passes.twins:
        if twins.port.way == "out" and twins.port.module:
            if twins.position > first.position or _differs(passes, twins):
                later.add(twins.port.module)
            elif twins.apart is not None:
                done[twins.port.module] = None
    agreeing = done.keys() - later
    return [path for path in done if path in agreeing and agreeing.isdisjoint(paths.lineage(paths.parent(path)))]


def _worded(passes: PassPair, twins: TensorPair) -> Difference:
    port, tensor = twins.port, twins.new
    module, text = port.module or "the model", activation_text(twins.old, tensor, by_size=passes.runs.by_chance)
    node = passes.node_of(tensor)
    line = tensor.source if node is None else passes.graph.nodes[node].source
    op = None if node is None else (passes.graph.name, node)

    def at(subject: str, place: str, details: str) -> Difference:
        return Difference("forward", (subject,), f"in the forward pass, {with_line(place, line)}", details)

    maker = passes.new.calls[tensor.maker].path
    if tensor.role == "loss":
        found = at(
            maker or "loss", f"at the loss in {maker}" if maker else "at the loss", f"It {text}.{_doubts(passes)}"
        )
        return found._replace(is_of_loss=not maker)
    if port.way == "out":
        details = f"Its input agrees, and its output {text}." if _input_agrees(passes, twins) else f"Its output {text}."
        has_weights = any(paths.within(weight.name, port.module) for weight in passes.runs.new.weights)
        if has_weights and not passes.is_first:  # SAM edits them between its passes, and a WGAN clips them
            details += " The cause is the module, or an edit of its weights since the first pass."
        return at(port.module, f"at {module}", details + (_doubts(passes) if port.size == 1 else ""))
    if tensor.role == "data":
        return Difference("batch", (tensor.name,), "in the batch", f"What {module} is given {text}.")
    if not port.call[0] and not tensor.takers:
        return at("loss", "at the loss", f"Its {tensor.name} {text}.")._replace(is_of_loss=True)
    if tensor.role == "given":
        details = f"What it is given{' as ' + tensor.name if tensor.name.isidentifier() else ''} {text}."
        return at(port.module, f"at {module}", ("Its input agrees. " if _input_agrees(passes, twins) else "") + details)
    details = f"What {module} is given {text}."
    if maker and passes.new_calls[tensor.maker] not in passes.old_calls:
        return at(maker, f"at {maker}", details)
    if parent := passes.new.calls[passes.new.calls[passes.index_of[port.call]].parent].path:
        return at(parent, f"in {parent} before {module}", details)
    return at(port.module, f"in the code before {module}", details)._replace(op=op, is_before=True)


def _input_agrees(passes: PassPair, first: TensorPair) -> bool:
    inputs = [twins for twins in passes.twins if (twins.port.call, twins.port.way) == (first.port.call, "in")]
    compared = [twins for twins in inputs if twins.apart is not None and twins.new.role != "given"]
    return bool(compared) and not passes.runs.by_chance and not any(_differs(passes, twins) for twins in compared)


def _doubts(passes: PassPair) -> str:
    """What else may be the cause of a loss that differs."""
    data = [one for one in passes.new.activations if one.role == "data" and is_too_small(one)]
    doubts = f" Too little is kept of {listing(map(data_name, data))} to rule it out." if data else ""
    if not (passes.old.is_whole and passes.new.is_whole):
        doubts += " Not all modules before it were measured."
    return doubts
