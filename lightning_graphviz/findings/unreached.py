"""`no-gradient`: trainable parameters that no loss reaches."""

from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from .. import paths
from ..graph import Capture, Graph, Parameter
from ..ops import COMPILED, op_name
from ..text import listing
from .evidence import FEW_BATCHES, Evidence, Suspicion, suspect
from .wording import modules_of

CODE = "no-gradient"
_DDP = " DDP fails on this: fix it, or use strategy='ddp_find_unused_parameters_true'."


def _is_stack(graph: Graph, container: str) -> bool:
    """Does one member of the container feed another, each running once?"""
    member = [
        paths.relative(c.path, container).split(".")[0] if paths.within(c.path, container) else "" for c in graph.calls
    ]
    if max(Counter(c.path for c in graph.calls if paths.parent(c.path) == container).values(), default=0) > 1:
        return False
    last: list[str] = []
    for node in graph.nodes:
        before = {last[source] for source in node.inputs if source is not None} - {""}
        own = member[node.call] if node.kind == "op" else ""
        if own and before - {own}:
            return True
        last.append(own or max(before, default=""))
    return False


def container_of(capture: Capture, module: str) -> str | None:
    """The list or dict that has the module as a member, if any: members may be chosen by the data."""
    container, _, name = module.rpartition(".")
    kind = dict(capture.model.modules).get(container, "")
    return container if container and (kind.endswith("Dict") or (name.isdigit() and kind != "Sequential")) else None


def _excuse(parameter: Parameter, capture: Capture, evidence: Evidence, active: set[int]) -> str:
    """Why it may be meant that this parameter is not trained."""
    if parameter.name in evidence.copies:
        return "It is a copy of a trained module, such as a teacher or a target network."
    if capture.model.optimizers and not parameter.optimizers:
        return "It is in no optimizer either; requires_grad_(False) would say so."
    if parameter.optimizers and active.isdisjoint(parameter.optimizers):
        return "Its optimizer has not stepped yet."
    return ""


def _cut_off(modules: list[str], evidence: Evidence) -> Iterator[tuple[list[str], str]]:
    """A cut ends each run of these modules that no trained one interrupts. Like cuts in a stack are one."""
    live = set(map(paths.parent, evidence.reached))
    suspects = set(modules)
    owners = [(next((s for s in paths.lineage(path) if s in suspects), ""), path, off) for path, off in evidence.runs]
    cuts: dict[tuple[str, bool], tuple[list[str], list[str]]] = {}
    for is_live, group in groupby(owners, lambda run: run[1] in live):
        if not is_live and (runs := [run for run in group if run[0] in suspects]):
            names, ends = cuts.setdefault((paths.pattern(runs[-1][0]), all(off for _, _, off in runs)), ([], []))
            names += dict.fromkeys(owner for owner, _, _ in runs)
            ends.append(runs[-1][0])
            suspects.difference_update(names)
    for (_, no_grad), (names, ends) in cuts.items():
        where = f"its output was cut off after {paths.summary(ends)}"
        lines = listing(text for path, text in evidence.cuts if not path or any(paths.within(path, n) for n in names))
        cause = f"by {lines}" if lines else "(a detach, .data, a trip through NumPy or a dropped result)"
        if no_grad:
            yield names, f"ran under no_grad, so {where}. Run it with gradients on"
        else:
            yield names, f"ran, but {where} {cause}. Remove the cut"


def _groups(modules: list[str], capture: Capture, evidence: Evidence) -> Iterator[tuple[list[str], str, int, bool]]:
    """Modules that share a cause; the cause; the batches it takes to believe; is it only a note?"""
    rest = dict.fromkeys(modules)
    for names, how in _cut_off(modules, evidence):
        rest = {name: None for name in rest if name not in names}
        yield names, how, 1, False
    kinds = dict(capture.model.modules)
    compiled = {g.call_of(n).path for g in capture.graphs for n in g.nodes if op_name(n.name) == COMPILED}
    causes: dict[tuple[str, int, bool], list[str]] = {}
    stacks: dict[str, bool] = {}
    for module in rest:
        how, batches, note = "never ran. Call it in the step", 1, False
        if any(paths.within(module, region) for region in compiled):
            how = "either never ran or was cut off inside compiled code. Look for a missing call or a detach"
        elif module not in kinds:
            how = "is a parameter that no op of the loss takes. Use it in the step, without detach or .data"
        if container := container_of(capture, module):
            if container not in stacks:
                stacks[container] = any(_is_stack(graph, container) for graph in capture.graphs)
            batches, note = FEW_BATCHES, not stacks[container]
            how = "was not chosen in this batch. Check that it is in others" if note else how
        causes.setdefault((how, batches, note), []).append(module)
    for cause, names in causes.items():
        yield names, *cause


def no_gradient(capture: Capture, evidence: Evidence) -> Iterator[Suspicion]:
    if not evidence.visible or not (evidence.whole or evidence.ddp_fails):
        return
    model = capture.model
    active = evidence.stepped | {i for p in model.parameters if p.name in evidence.reached for i in p.optimizers}
    excused: dict[str, list[str]] = {}
    for parameter in model.parameters:
        if parameter.trainable and parameter.name not in evidence.reached and 0 not in (parameter.shape or ()):
            excuse = "" if evidence.ddp_fails else _excuse(parameter, capture, evidence, active)
            excused.setdefault(excuse, []).append(parameter.name)
    for excuse, names in excused.items():
        modules = modules_of(model, names)
        if excuse:
            yield suspect(CODE, modules, f"{paths.summary(modules)} gets no gradient. {excuse}", note=True)
            continue
        for group, how, batches, note in _groups(modules, capture, evidence):
            message = f"{paths.summary(group)} gets no gradient: it {how}, or freeze it with requires_grad_(False)."
            if evidence.ddp_fails:
                yield suspect(CODE, group, message + _DDP)
            else:
                yield suspect(CODE, group, message, batches=batches, note=note)
