"""`no-gradient`: trainable parameters that no loss reaches."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from ..values import paths
from ..values.graph import Capture, Parameter
from ..values.ops import COMPILED, op_name
from ..values.text import listing
from .evidence import FEW_BATCHES, Evidence, Suspicion, suspect
from .stacks import stacks
from .wording import Modules

CODE = "no-gradient"
_DDP = " DDP fails on this: fix it, or use strategy='ddp_find_unused_parameters_true'."


class _Cause(NamedTuple):
    how: str  # goes on from "it"
    batches: int = 1  # how many it takes to believe it
    note: bool = False


class _Run(NamedTuple):
    """A module call."""

    path: str
    unreached: str  # the unreached module that it is in, if any
    no_grad: bool


@dataclass
class _Cut:
    """Modules that ran and whose output went no further."""

    no_grad: bool
    modules: list[str] = field(default_factory=list)
    ends: list[str] = field(default_factory=list)  # the last module before each place that is cut


def _excuse(parameter: Parameter, capture: Capture, evidence: Evidence, active: set[int]) -> str:
    """Why it may be meant that this parameter is not trained."""
    if parameter.name in evidence.copies:
        return "It is a copy of a trained module, such as a teacher or a target network."
    if capture.model.optimizers and not parameter.optimizers:
        return "It is in no optimizer either; requires_grad_(False) would say so."
    if parameter.optimizers and active.isdisjoint(parameter.optimizers):
        return "Its optimizer has not stepped yet."
    return ""


def _cuts(unreached: list[str], evidence: Evidence) -> list[_Cut]:
    """Unreached modules that run with no trained one between them share a cut. So do the blocks of a stack."""
    trained = set(map(paths.parent, evidence.reached))
    pending = set(unreached)
    calls = [
        _Run(path, next((step for step in paths.lineage(path) if step in pending), ""), no_grad)
        for path, no_grad in evidence.runs
    ]
    cuts: dict[tuple[str, bool], _Cut] = {}
    for is_trained, group in groupby(calls, lambda run: run.path in trained):
        if not is_trained and (runs := [run for run in group if run.unreached in pending]):
            end, no_grad = runs[-1].unreached, all(run.no_grad for run in runs)
            modules = dict.fromkeys(run.unreached for run in runs)
            cut = cuts.setdefault((paths.pattern(end), no_grad), _Cut(no_grad))
            cut.modules += modules
            cut.ends.append(end)
            pending.difference_update(modules)
    return list(cuts.values())


def _cutting_lines(evidence: Evidence) -> dict[str, dict[str, int]]:
    """For each module, the source lines that cut the graph after it or inside it, and their order."""
    lines: dict[str, dict[str, int]] = {}
    for order, (path, line) in enumerate(evidence.cuts):
        for step in paths.lineage(path) if path else [""]:
            lines.setdefault(step, {}).setdefault(line, order)
    return lines


def _cause_of_cut(cut: _Cut, lines: dict[str, dict[str, int]]) -> _Cause:
    where = f"its output was cut off after {paths.summary(cut.ends)}"
    if cut.no_grad:
        return _Cause(f"ran under no_grad, so {where}. Run it with gradients on")
    found = sorted((order, line) for module in ("", *cut.modules) for line, order in lines.get(module, {}).items())
    text = listing(line for _, line in found)
    by = f"by {text}" if text else "(a detach, .data, a trip through NumPy or a dropped result)"
    return _Cause(f"ran, but {where} {by}. Remove the cut")


def _why_not_run(path: str, modules: Modules, compiled: set[str], stacked: set[str]) -> _Cause:
    container = modules.container_of(path)
    if container and container not in stacked:
        return _Cause("was not chosen in this batch. Check that it is in others", FEW_BATCHES, note=True)
    if "" in compiled or not compiled.isdisjoint(paths.lineage(path)):
        how = "either never ran or was cut off inside compiled code. Look for a missing call or a detach"
    elif path in modules.kinds:
        how = "never ran. Call it in the step"
    else:
        how = "is a parameter that no op of the loss takes. Use it in the step, without detach or .data"
    return _Cause(how, FEW_BATCHES if container else 1)


def _not_run(unreached: list[str], capture: Capture, modules: Modules) -> dict[_Cause, list[str]]:
    compiled = {g.call_of(n).path for g in capture.graphs for n in g.nodes if op_name(n.name) == COMPILED}
    containers = set(filter(None, map(modules.container_of, unreached)))
    stacked = {container for graph in capture.graphs for container in stacks(graph, containers)}
    groups: dict[_Cause, list[str]] = {}
    for path in unreached:
        groups.setdefault(_why_not_run(path, modules, compiled, stacked), []).append(path)
    return groups


def _unexcused(unreached: list[str], capture: Capture, evidence: Evidence, modules: Modules) -> Iterator[Suspicion]:
    """One suspicion for the modules that share a cause."""
    cuts, lines = _cuts(unreached, evidence), _cutting_lines(evidence)
    ran = {module for cut in cuts for module in cut.modules}
    groups = [(_cause_of_cut(cut, lines), cut.modules) for cut in cuts]
    groups += _not_run([path for path in unreached if path not in ran], capture, modules).items()
    for cause, group in groups:
        message = f"{paths.summary(group)} gets no gradient: it {cause.how}, or freeze it with requires_grad_(False)."
        if evidence.ddp_fails:
            yield suspect(CODE, group, message + _DDP)
        else:
            yield suspect(CODE, group, message, batches=cause.batches, note=cause.note)


def _by_excuse(capture: Capture, evidence: Evidence) -> dict[str, list[str]]:
    """The unreached parameters. Those that have no excuse are under the empty one."""
    parameters = capture.model.parameters
    active = evidence.stepped | {i for p in parameters if p.name in evidence.reached for i in p.optimizers}
    groups: dict[str, list[str]] = {}
    for parameter in parameters:
        if parameter.trainable and parameter.name not in evidence.reached and 0 not in (parameter.shape or ()):
            excuse = "" if evidence.ddp_fails else _excuse(parameter, capture, evidence, active)
            groups.setdefault(excuse, []).append(parameter.name)
    return groups


def no_gradient(capture: Capture, evidence: Evidence) -> Iterator[Suspicion]:
    if not evidence.visible or not (evidence.whole or evidence.ddp_fails):
        return
    modules = Modules(capture.model)
    for excuse, names in _by_excuse(capture, evidence).items():
        unreached = modules.holding(names)
        if excuse:
            yield suspect(CODE, unreached, f"{paths.summary(unreached)} gets no gradient. {excuse}", note=True)
        else:
            yield from _unexcused(unreached, capture, evidence, modules)
