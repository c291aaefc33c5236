"""What the page says beside a picture: of a loss, of a diff, and of each box and frame."""

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from ...compare import Diff
from ...compare.changes import Change, Edit
from ...compare.result import SettingChange
from ...compare.union import MergedGraph
from ...findings import judge_saved
from ...picture import wording
from ...picture.dot import DISTANCES, DISTANCES_TITLE
from ...picture.gradients import NOT_UPDATED, Gradients
from ...picture.labels import Detail, joined
from ...picture.parts import Part, Turns, narrowed
from ...picture.view import Box, View
from ...values import paths
from ...values.flat_settings import setting_texts
from ...values.graph import Capture, Finding, Graph, Model
from ...values.nodes import Node, Term
from ...values.regions import splice, with_modules_around_regions
from ..report import dated, finding_json
from .targets import target_of

_MOST_MODULES = 8  # named for one optimizer
_NOT_JUDGED = "Not judged"

_MOST_ITEMS = 500  # of a list that is expanded
_MOST_TURN_NAMES = 200  # more are no use in a menu


def judged(capture: Capture) -> Capture:
    """As far as it can be. The limits of a file that is not from training say what was not."""
    capture = judge_saved(capture)
    if capture.observed or any(limit.startswith(_NOT_JUDGED) for limit in capture.limits):
        return capture
    return replace(capture, limits=(*capture.limits, f"{_NOT_JUDGED}, as this file is not from training."))


def _marked_target(finding: Finding, graph: Graph) -> str:
    """Its first place in this loss, with the regions opened as in the picture."""
    if finding.code == "dead-term" and any(term.name in finding.subjects[:1] for term in graph.terms):
        return f"term:{finding.subjects[0]}"
    if graph.regions:
        finding = splice(with_modules_around_regions(graph)).finding(finding)
    return next((f"node:{node}" for loss, node in finding.places if loss == graph.name), "loss:")


def _finding_places(capture: Capture, losses: list[tuple[Graph, Gradients]]) -> Iterator[dict[str, str]]:
    """For each finding, a loss and a target in it. Of the losses that are equally right, the first is taken."""
    parameters = (name for one in capture.model.parameters for name in (one.name, *one.aliases))
    known = paths.with_ancestors([*parameters, *(path for path, _ in capture.model.modules)])
    holds = {}  # by loss, the modules that it trains, reaches and calls
    for graph, gradients in losses:
        called = (call.path for call in graph.calls)
        holds[graph.name] = list(map(paths.with_ancestors, (gradients.trained, gradients.reached, called)))
    for finding in capture.findings:
        marked = {name for name, _ in finding.places}
        if loss := next((name for name in holds if name in marked), None):
            yield {"loss": loss, "target": _marked_target(finding, capture.graph(loss))}
            continue
        # A subject may be an attribute, such as a list that keeps losses: its place is its module.
        path = next((step for subject in finding.subjects for step in paths.lineage(subject) if step in known), "")
        loss = max(holds, key=lambda name: [path in modules for modules in holds[name]])
        yield {"loss": loss, "target": f"path:{path}" if path else "loss:"}


def _term_json(term: Term, gradients: Gradients) -> dict[str, object]:
    reach = gradients.reach_of(term)
    return {
        "name": term.name,
        "text": ", ".join(filter(None, [wording.term_summary(term), wording.share_and_place(term)])),
        "trains": reach.trained,
        "only_reaches": reach.discarded,
        "source": term.source,
        "target": f"term:{term.name}",
    }


def _trains_text(gradients: Gradients, model: Model) -> str:
    if not model.parameters:
        return "unknown, as the file does not have the model"
    arrived, groups = gradients.arrived(), dict[str, list[str]]()
    for parameter in (parameter for parameter in model.parameters if parameter.name in arrived):
        if parameter.name in gradients.discarded:
            how = f" ({NOT_UPDATED})"
        elif model.optimizers and parameter.optimizers:
            how = " through " + " and ".join(model.optimizers[index] for index in parameter.optimizers)
        else:
            how = "" if model.optimizers is None else " (reached, in no optimizer)"
        groups.setdefault(how, []).append(parameter.name)
    texts = (paths.summary(gradients.index.cover(names), _MOST_MODULES) + how for how, names in groups.items())
    return "; ".join(texts) or "nothing of the model"


def loss_panel(capture: Capture, shown: Graph) -> dict[str, Any]:
    gradients = {graph.name: Gradients(graph) for graph in capture.graphs}
    losses = [(graph, gradients[graph.name]) for graph in sorted(capture.graphs, key=lambda graph: graph is not shown)]
    findings = zip(capture.findings, _finding_places(capture, losses))
    return {
        "findings": [finding_json(dated(finding, capture), "step", "source") | place for finding, place in findings],
        "judged": capture.observed is not None,
        "limits": capture.limits,
        "terms": [_term_json(term, gradients[shown.name]) for term in shown.terms],
        "trains": [{"loss": name, "text": _trains_text(own, capture.model)} for name, own in gradients.items()],
    }


def _path_of(graph: Graph, node: Node) -> str:
    return node.name if node.kind == "parameter" else graph.call_of(node).path


def _nodes_of(edit: Edit, union: MergedGraph) -> list[int]:
    """Those that show it best: a whole loss's output, or else what is inside its subject. Ops go before leaves."""
    graph, nodes = union.graph, sorted(union.index[spot] for spot in edit.spots)
    if edit.kind == "loss":
        return nodes[-1:]
    nodes = [at for at in nodes if paths.within(_path_of(graph, graph.nodes[at]), edit.subject)] or nodes
    return [at for at in nodes if graph.nodes[at].kind == "op"] or nodes


def _change_target(change: Change, union: MergedGraph, drawn: set[str]) -> str:
    """Nodes are surer than a path, which a removed block shares with the one that took its number."""
    for edit in change.edits:
        if edit.spots:
            return target_of("node", _nodes_of(edit, union))
    subjects = []
    for edit in change.edits:
        if nearest := paths.nearest(edit.new_path or edit.subject, drawn):
            subjects.append(nearest)
    return target_of("path", subjects) if subjects else "loss:"


def _setting_json(setting: SettingChange) -> dict[str, str]:
    before, after = setting_texts([setting.before, setting.after])
    return {"subject": setting.subject, "before": before, "after": after}


def diff_panel(diff: Diff, union: MergedGraph) -> dict[str, Any]:
    drawn = paths.with_ancestors({_path_of(union.graph, node) for node in union.graph.nodes})
    lines: list[tuple[str, str, str]] = [
        (change.kind, change.message, _change_target(change, union, drawn)) for change in diff.changes
    ]
    lines += [(kind, text, "") for kind, text in (*diff.later_lines(), *diff.remark_lines())]
    shades = {"title": DISTANCES_TITLE, "paints": [paint._asdict() for paint in DISTANCES.values()]}
    parted = diff.parted and {
        "step": diff.parted.step,
        "details": diff.parted.details,
        "target": target_of("node", union.parting) if union.parting else "",
    }
    return {
        "headline": diff.headline,
        "parted": parted,
        "shades": shades if union.marks.distances else None,
        "changes": [{"kind": kind, "message": text, "target": target} for kind, text, target in lines],
        "settings": list(map(_setting_json, diff.settings)),
    }


def _detail_json(detail: Detail) -> list[object]:
    items = list(detail.items[:_MOST_ITEMS])
    if more := len(detail.items) - len(items):
        items.append(f"and {more:,} more")
    return [detail.name, detail.value, items] if items else [detail.name, detail.value]


def _turn_names(repeat: Part, turns: Turns) -> list[str] | int:
    """By their modules, where those tell them apart."""
    if repeat.times > _MOST_TURN_NAMES:
        return repeat.times
    in_outer_turns = narrowed(repeat, frozenset(choice for choice in turns if choice[0] is not repeat)).turns
    names = []
    for at in range(repeat.times):
        copies = in_outer_turns[at :: repeat.times]
        names.append(paths.summary(item.path for turn in copies for item in turn if item.path))
    if all(names) and len(set(names)) == len(names):
        return names
    return [f"turn {at + 1}" for at in range(repeat.times)]


def _part_target(part: Part) -> str:
    if part.term:
        return f"term:{part.term.name}"
    if len(part.body) == 1 and part.body[0].path:
        return target_of("path", [turn[0].path for turn in part.turns])
    return ""


def _part_json(box: Box, turns: Turns) -> dict[str, Any]:
    part = box.part
    return {
        "title": joined(*box.labels.title),
        "details": list(map(_detail_json, box.labels.details)),
        "opens": part.can_open,
        "atom": part.is_atom,
        "target": _part_target(narrowed(part, turns)),
        **({"turns": _turn_names(part, turns)} if part.period else {}),
    }


def _trains_any(box: Box, names: set[str]) -> bool:
    """The same module may also run under no_grad."""
    return not box.labels.untrained and any(one.name in names for one in box.labels.parameters + box.labels.borrowed)


def parts_json(view: View, turns: Turns) -> dict[str, dict[str, Any]]:
    parts, gradients = {}, view.folding.tree.outline.gradients
    for box in view.boxes + view.frames:
        parts[box.part.id] = _part_json(box, turns)
        if box.part.term:
            trained = gradients.trained.intersection(gradients.reached_by([box.part.term]))
            parts[box.part.id]["lights"] = [other.part.id for other in view.boxes if _trains_any(other, trained)]
    return parts
