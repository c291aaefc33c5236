"""`no-gradient`: trainable parameters that no loss reaches."""

from collections import Counter
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import groupby
from typing import NamedTuple

from ...values import paths
from ...values.graph import Capture, Graph, Parameter
from ...values.measurements import Observed
from ...values.opaque import Opaque, opaque
from ...values.text import listing
from ..rule import Confirmation, Needs, Rule, Suspicion
from ..wording import Modules, silent_since


class _UnreachedCall(NamedTuple):
    path: str
    unreached: str  # the unreached module that it is in, if any
    no_grad: bool


@dataclass
class CutOff:
    """Modules that ran and whose output went no further."""

    no_grad: bool
    modules: list[str] = field(default_factory=list)
    ends: list[str] = field(default_factory=list)  # the last module before each place that is cut


def cut_off(unreached: list[str], reached: set[str], observed: Observed) -> list[CutOff]:
    """Unreached modules that run with no trained one between them share a cut. So do the blocks of a stack."""
    trained, pending = set(map(paths.parent, reached)), set(unreached)
    calls = [
        _UnreachedCall(
            call.path, next((step for step in paths.lineage(call.path) if step in pending), ""), call.no_grad
        )
        for call in observed.forward.calls or ()
    ]
    cuts: dict[tuple[str, bool], CutOff] = {}
    for is_trained, group in groupby(calls, lambda call: call.path in trained):
        if not is_trained and (lost := [call for call in group if call.unreached in pending]):
            end, no_grad = lost[-1].unreached, all(call.no_grad for call in lost)
            modules = dict.fromkeys(call.unreached for call in lost)
            cut = cuts.setdefault((paths.pattern(end), no_grad), CutOff(no_grad))
            cut.modules += modules
            cut.ends.append(end)
            pending.difference_update(modules)
    return list(cuts.values())


def lost_to_checkpoint(parameters: Iterable[str], observed: Observed) -> list[str]:
    """Those whose nearest module that ran did so in a reentrant checkpoint of which no input requires a gradient."""
    calls = observed.forward.calls or ()
    ran, inside = {call.path for call in calls}, {call.path for call in calls if call.in_gradless_checkpoint}
    if not inside:
        return []
    return [name for name in parameters if next((s for s in paths.lineage(name) if s in ran), None) in inside]


class CuttingLines:
    """The source lines that cut the graph, indexed by the module that they come after or are inside."""

    def __init__(self, observed: Observed) -> None:
        self._by_module: dict[str, dict[str, int]] = {}
        for order, cut in enumerate(observed.forward.cuts):
            for step in paths.lineage(cut.after) if cut.after else [""]:
                self._by_module.setdefault(step, {}).setdefault(f"{cut.how} at {cut.source}", order)

    def of(self, cut: CutOff) -> list[str]:
        orders = {
            line: order for module in ("", *cut.modules) for line, order in self._by_module.get(module, {}).items()
        }
        return sorted(orders, key=orders.__getitem__)


def _member_ops(graph: Graph, containers: Set[str]) -> dict[str, dict[int, str]]:
    """For each container whose members run at most once, the ops inside it and the member that has each."""
    calls = Counter(call.path for call in graph.calls)
    looping = {paths.parent(path) for path, count in calls.items() if count > 1}
    memberships = {
        path: [
            (step, paths.relative(path, step).partition(".")[0])
            for step in paths.lineage(path)
            if step in containers and step not in looping
        ]
        for path in calls
    }
    ops: dict[str, dict[int, str]] = {}
    for index, node in enumerate(graph.nodes):
        for container, member in memberships[graph.call_of(node).path] if node.kind == "op" else ():
            ops.setdefault(container, {})[index] = member
    return ops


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


def stacks(graph: Graph, containers: Set[str]) -> set[str]:
    """The containers in which one member feeds another, each running once."""
    ops = _member_ops(graph, containers) if containers else {}
    consumers = graph.consumers() if ops else []
    return {container for container, member_of in ops.items() if _feeds_another(member_of, consumers)}


_DDP_ADVICE = "find_unused_parameters=True (in Lightning, strategy='ddp_find_unused_parameters_true')"


class _Cause(NamedTuple):
    how: str  # goes on from "it"
    confirmed_by: Confirmation | None = None
    note: bool = False


_CHECKPOINTED = _Cause(
    "ran in a reentrant checkpoint of which no input requires a gradient, so torch left it out of the graph. Pass "
    "use_reentrant=False, or make an input require a gradient (in Transformers, model.enable_input_require_grads())"
)


def _cause_of_cut(cut: CutOff, lines: CuttingLines) -> _Cause:
    where = f"its output was cut off after {paths.summary(cut.ends)}"
    if cut.no_grad:
        return _Cause(f"ran under no_grad, so {where}. Run it with gradients on")
    text = listing(lines.of(cut))
    by = f"by {text}" if text else "(a detach, .data, a trip through NumPy or a dropped result)"
    return _Cause(f"ran, but {where} {by}. Remove the cut")


class _Causes:
    """Groups unreached modules by why they are."""

    def __init__(self, capture: Capture, observed: Observed, modules: Modules) -> None:
        self._capture, self._observed, self._modules = capture, observed, modules
        self._compiled = {g.call_of(n).path for g in capture.graphs for n in g.nodes if opaque(n) is Opaque.COMPILED}

    def groups(self, parameters: list[str], reached: set[str]) -> list[tuple[_Cause, list[str]]]:
        checkpointed = set(lost_to_checkpoint(parameters, self._observed))
        groups = self._other_groups(self._modules.holding(set(parameters) - checkpointed), reached)
        return [(_CHECKPOINTED, self._modules.holding(checkpointed)), *groups] if checkpointed else groups

    def _other_groups(self, unreached: list[str], reached: set[str]) -> list[tuple[_Cause, list[str]]]:
        cuts, lines = cut_off(unreached, reached, self._observed), CuttingLines(self._observed)
        ran = {module for cut in cuts for module in cut.modules}
        not_run = [path for path in unreached if path not in ran]
        containers = set(filter(None, map(self._modules.container_of, not_run)))
        stacked = {container for graph in self._capture.graphs for container in stacks(graph, containers)}
        groups: dict[_Cause, list[str]] = {}
        for path in not_run:
            groups.setdefault(self._why_not_run(path, stacked), []).append(path)
        return [(_cause_of_cut(cut, lines), cut.modules) for cut in cuts] + list(groups.items())

    def _why_not_run(self, path: str, stacked: set[str]) -> _Cause:
        container = self._modules.container_of(path)
        if container and container not in stacked:
            return _Cause("was not chosen in this batch. Check that it is in others", note=True)
        if "" in self._compiled or not self._compiled.isdisjoint(paths.lineage(path)):
            how = "either never ran or was cut off inside compiled code. Look for a missing call or a detach"
        elif path not in self._modules.kinds:
            how = "is a parameter that no op of the loss takes. Use it in the step, without detach or .data"
        elif self._observed.forward.calls is None:
            how = "either never ran or was cut off. Look for a missing call or a detach"
        else:
            how = "never ran. Call it in the step"
        return _Cause(how, Confirmation.FIVE_BATCHES if container else None)


def _by_excuse(
    capture: Capture, observed: Observed, unreached: list[Parameter], reached: set[str]
) -> dict[str, list[str]]:
    """Why it may be meant that each is not trained. Those that have no excuse are under the empty one."""
    active = {*observed.loop.stepped, *(i for p in capture.model.parameters if p.name in reached for i in p.optimizers)}
    copies, switched_off = set(observed.parameters.copies), set(observed.parameters.switched_off)
    groups: dict[str, list[str]] = {}
    for parameter in unreached:
        if observed.loop.ddp:
            excuse = ""
        elif parameter.name in copies:
            excuse = "It is a copy of a trained module, such as a teacher or a target network."
        elif capture.model.optimizers and not parameter.optimizers:
            excuse = "It is in no optimizer either; requires_grad_(False) would say so."
        elif parameter.optimizers and active.isdisjoint(parameter.optimizers):
            excuse = "Its optimizer does not step in these batches."
        else:
            excuse = "It is switched off during a backward pass." if parameter.name in switched_off else ""
        groups.setdefault(excuse, []).append(parameter.name)
    return groups


def _switched_off_under_ddp(names: list[str], modules: Modules) -> Suspicion:
    subjects = modules.holding(names)
    message = (
        f"{paths.summary(subjects)} gets no gradient in a backward pass for which it is switched off, by "
        f"toggle_optimizer or requires_grad_(False). DDP expects one in every pass: use {_DDP_ADVICE}."
    )
    return Suspicion(subjects, message, confirmed_by=Confirmation.PROOF)


def _unexcused(group: list[str], cause: _Cause, observed: Observed) -> Suspicion:
    since = silent_since(group, observed)
    when, how = (
        ("", cause.how)
        if since is None
        else (f" from step {since} on", cause.how.replace("never ran", "no longer runs"))
    )
    message = f"{paths.summary(group)} gets no gradient{when}: it {how}, or freeze it with requires_grad_(False)."
    if observed.loop.ddp:
        return Suspicion(
            group, f"{message} DDP fails on this: fix it, or use {_DDP_ADVICE}.", confirmed_by=Confirmation.PROOF
        )
    return Suspicion(group, message, note=cause.note, confirmed_by=cause.confirmed_by, step=since)


def _find(capture: Capture, observed: Observed) -> Iterator[Suspicion]:
    modules = Modules(capture.model)
    if not any(graph.ops or graph.leaves for graph in capture.graphs):  # the loss had no graph
        if subjects := modules.holding(modules.trainable(lost_to_checkpoint(observed.parameters.unreached, observed))):
            yield _unexcused(subjects, _CHECKPOINTED._replace(confirmed_by=Confirmation.PROOF), observed)
    elif not observed.loop.hidden and (observed.loop.ddp or not observed.trouble.cut_short):
        yield from _unreached(capture, observed, modules)


def _unreached(capture: Capture, observed: Observed, modules: Modules) -> Iterator[Suspicion]:
    trainable = [p for p in capture.model.parameters if p.trainable and 0 not in (p.shape or ())]
    names = {parameter.name for parameter in trainable}
    reached = names.difference(observed.parameters.unreached)
    toggled = names.intersection(observed.parameters.switched_off if observed.loop.ddp == "failed" else ())
    if toggled:
        yield _switched_off_under_ddp(list(toggled), modules)
    unreached = [
        parameter for parameter in trainable if parameter.name not in reached and parameter.name not in toggled
    ]
    for excuse, excused in _by_excuse(capture, observed, unreached, reached).items():
        if excuse:
            subjects = modules.holding(excused)
            yield Suspicion(subjects, f"{paths.summary(subjects)} gets no gradient. {excuse}", note=True)
        else:
            for cause, group in _Causes(capture, observed, modules).groups(excused, reached):
                yield _unexcused(group, cause, observed)


RULE = Rule("no-gradient", _find, Needs.TRAINING, Confirmation.NO_DISPROOF)
