"""`no-gradient`: trainable parameters that no loss reaches."""

from collections import Counter
from collections.abc import Iterable, Iterator, Set
from heapq import heappop, heappush
from itertools import groupby
from typing import NamedTuple

from ...values import paths
from ...values.graph import Parameter
from ...values.measurements import Observed
from ...values.text import listing
from ..case import Case
from ..lookup import Loss
from ..rule import Confirmation, Rule, Suspicion

_DDP_ADVICE = "find_unused_parameters=True (in Lightning, strategy='ddp_find_unused_parameters_true')"


class _Cause(NamedTuple):
    how: str  # goes on from "it"
    confirmed_by: Confirmation | None = None
    note: bool = False


_CHECKPOINTED = _Cause(
    "ran in a reentrant checkpoint of which no input requires a gradient, so torch left it out of the graph. Pass "
    "use_reentrant=False, or make an input require a gradient (in Transformers, model.enable_input_require_grads())"
)


def lost_to_checkpoint(parameters: Iterable[str], observed: Observed) -> list[str]:
    """Those whose nearest module that ran did so in a reentrant checkpoint of which no input requires a gradient."""
    calls = observed.forward.calls or ()
    ran, inside = {call.path for call in calls}, {call.path for call in calls if call.in_gradless_checkpoint}
    if not inside:
        return []
    return [name for name in parameters if next((s for s in paths.lineage(name) if s in ran), None) in inside]


class _CutOff(NamedTuple):
    """Modules that ran and whose output went no further."""

    no_grad: bool
    modules: list[str]
    ends: list[str]  # the last module before each place that is cut


def _cut_offs(unreached: list[str], reached: set[str], observed: Observed) -> list[_CutOff]:
    """Unreached modules that run with no trained one between them share a cut. So do the blocks of a stack."""
    trained, pending = set(map(paths.parent, reached)), set(unreached)
    cuts: dict[tuple[str, bool], _CutOff] = {}
    for is_trained, calls in groupby(observed.forward.calls or (), lambda call: call.path in trained):
        lost = [(step, call.no_grad) for call in calls for step in paths.lineage(call.path) if step in pending]
        if lost and not is_trained:
            modules, no_grad = [module for module, _ in lost], all(no_grad for _, no_grad in lost)
            cut = cuts.setdefault((paths.pattern(modules[-1]), no_grad), _CutOff(no_grad, [], []))
            cut.modules.extend(dict.fromkeys(modules))
            cut.ends.append(modules[-1])
            pending.difference_update(modules)
    return list(cuts.values())


def _causes_of_cuts(cuts: list[_CutOff], observed: Observed) -> Iterator[tuple[_Cause, list[str]]]:
    lines_by_module: dict[str, list[tuple[int, str]]] = {}  # that a line comes after, or is inside
    for order, line in enumerate(observed.forward.cuts):
        for step in paths.lineage(line.after) if line.after else [""]:
            lines_by_module.setdefault(step, []).append((order, f"{line.how} at {line.source}"))
    for no_grad, modules, ends in cuts:
        where = f"its output was cut off after {paths.summary(ends)}"
        if no_grad:
            yield _Cause(f"ran under no_grad, so {where}. Run it with gradients on"), modules
            continue
        lines = sorted(line for module in ("", *modules) for line in lines_by_module.get(module, ()))
        text = listing(line for _, line in lines)
        by = f"by {text}" if text else "(a detach, .data, a trip through NumPy or a dropped result)"
        yield _Cause(f"ran, but {where} {by}. Remove the cut"), modules


def _feeds_another(member_of: dict[int, str], consumers: list[list[int]]) -> bool:
    """Follows the members' outputs only as far as the container's last op, as there may be many containers."""
    last = max(member_of)
    fed_by: dict[int, set[str]] = {index: set() for index in member_of}
    waiting = sorted(member_of)
    while waiting:
        index = heappop(waiting)
        member = member_of.get(index) or max(fed_by[index], default="")
        if index in member_of and fed_by[index] - {member}:
            return True
        for consumer in consumers[index]:
            if consumer > last:
                break
            if consumer not in fed_by:
                heappush(waiting, consumer)
            fed_by.setdefault(consumer, set()).add(member)
    return False


def _stacks(loss: Loss, containers: Set[str]) -> set[str]:
    """The containers in which one member feeds another, each running once."""
    calls = Counter(call.path for call in loss.graph.calls)
    once = containers - {paths.parent(path) for path, count in calls.items() if count > 1}
    if not once:
        return set()
    around = {path: once & set(paths.lineage(path)) for path in calls}
    member_of: dict[str, dict[int, str]] = {}  # by container and op
    for at, node in enumerate(loss.nodes):
        path = loss.graph.call_of(node).path
        for container in around[path] if node.kind == "op" else ():
            member_of.setdefault(container, {})[at] = paths.relative(path, container).partition(".")[0]
    return {container for container in member_of if _feeds_another(member_of[container], loss.consumers)}


def _causes_of_not_running(modules: list[str], case: Case) -> dict[_Cause, list[str]]:
    containers = set(filter(None, map(case.container_of, modules)))
    stacks = {container for loss in case.losses for container in _stacks(loss, containers)}
    compiled = {op.path for loss in case.losses for op in loss.ops({"CompiledFunction"})}
    groups: dict[_Cause, list[str]] = {}
    for path in modules:
        if "" in compiled or not compiled.isdisjoint(paths.lineage(path)):
            how = "either never ran or was cut off inside compiled code. Look for a missing call or a detach"
        elif path not in case.kinds:
            how = "is a parameter that no op of the loss takes. Use it in the step, without detach or .data"
        elif case.observed.forward.calls is None:
            how = "either never ran or was cut off. Look for a missing call or a detach"
        else:
            how = "never ran. Call it in the step"
        container = case.container_of(path)
        cause = _Cause(how, Confirmation.FIVE_BATCHES if container else None)
        if container and container not in stacks:
            cause = _Cause("was not chosen in this batch. Check that it is in others", note=True)
        groups.setdefault(cause, []).append(path)
    return groups


def _causes(parameters: list[str], reached: set[str], case: Case) -> Iterator[tuple[_Cause, list[str]]]:
    """The modules of these parameters, grouped by why they are not reached."""
    if checkpointed := lost_to_checkpoint(parameters, case.observed):
        yield _CHECKPOINTED, case.holding(checkpointed)
    modules = case.holding(set(parameters).difference(checkpointed))
    cuts = _cut_offs(modules, reached, case.observed)
    yield from _causes_of_cuts(cuts, case.observed)
    ran = {module for cut in cuts for module in cut.modules}
    yield from _causes_of_not_running([module for module in modules if module not in ran], case).items()


def _by_excuse(unreached: list[Parameter], reached: set[str], case: Case) -> dict[str, list[str]]:
    """Why it may be meant that each is not trained. Those that have no excuse are under the empty one."""
    observed = case.observed
    active = {*observed.loop.stepped, *(i for p in case.model.parameters if p.name in reached for i in p.optimizers)}
    copies, switched_off = set(observed.parameters.copies), set(observed.parameters.switched_off)
    groups: dict[str, list[str]] = {}
    for parameter in unreached:
        if observed.loop.ddp:
            excuse = ""
        elif parameter.name in copies:
            excuse = "It is a copy of a trained module, such as a teacher or a target network."
        elif case.model.optimizers and not parameter.optimizers:
            excuse = "It is in no optimizer either; requires_grad_(False) would say so."
        elif parameter.optimizers and active.isdisjoint(parameter.optimizers):
            excuse = "Its optimizer does not step in these batches."
        else:
            excuse = "It is switched off during a backward pass." if parameter.name in switched_off else ""
        groups.setdefault(excuse, []).append(parameter.name)
    return groups


def _unexcused(modules: list[str], cause: _Cause, case: Case) -> Suspicion:
    when, how = "", cause.how
    if (since := case.silent_since(modules)) is not None:
        when, how = f" from step {since} on", how.replace("never ran", "no longer runs")
    message = f"{paths.summary(modules)} gets no gradient{when}: it {how}, or freeze it with requires_grad_(False)."
    if case.observed.loop.ddp:
        message += f" DDP fails on this: fix it, or use {_DDP_ADVICE}."
        return Suspicion(modules, message, confirmed_by=Confirmation.PROOF)
    return Suspicion(modules, message, note=cause.note, confirmed_by=cause.confirmed_by, step=since)


def _unreached(case: Case) -> Iterator[Suspicion]:
    columns = case.observed.parameters
    trainable = {p.name: p for p in case.model.parameters if p.trainable and 0 not in (p.shape or ())}
    reached = trainable.keys() - columns.unreached
    toggled = trainable.keys() & (columns.switched_off if case.observed.loop.ddp == "failed" else ())
    if subjects := case.holding(toggled):
        message = (
            f"{paths.summary(subjects)} gets no gradient in a backward pass for which it is switched off, by "
            f"toggle_optimizer or requires_grad_(False). DDP expects one in every pass: use {_DDP_ADVICE}."
        )
        yield Suspicion(subjects, message, confirmed_by=Confirmation.PROOF)
    unreached = [parameter for name, parameter in trainable.items() if name not in reached and name not in toggled]
    for excuse, names in _by_excuse(unreached, reached, case).items():
        if excuse:
            subjects = case.holding(names)
            yield Suspicion(subjects, f"{paths.summary(subjects)} gets no gradient. {excuse}", note=True)
        else:
            yield from (_unexcused(modules, cause, case) for cause, modules in _causes(names, reached, case))


def _find(case: Case) -> Iterator[Suspicion]:
    observed = case.observed
    if not any(graph.ops or graph.leaves for graph in case.capture.graphs):  # the loss had no graph
        lost = lost_to_checkpoint(observed.parameters.unreached, observed)
        if subjects := case.holding(case.trainable.intersection(lost)):
            yield _unexcused(subjects, _CHECKPOINTED._replace(confirmed_by=Confirmation.PROOF), case)
    elif not observed.loop.hidden and (observed.loop.ddp or not observed.trouble.cut_short):
        yield from _unreached(case)


RULE = Rule("no-gradient", _find, confirmed_by=Confirmation.NO_DISPROOF)
