"""What the page says beside a picture: of a loss, of a diff, and of each box and frame."""

from functools import cached_property
from typing import Any

from msgspec.structs import replace

from ...compare import Diff
from ...compare.changes import Change, Edit
from ...compare.result import SettingChange
from ...compare.union import MergedGraph
from ...findings import judge_saved
from ...picture import wording
from ...picture.dot import DISTANCES, DISTANCES_TITLE
from ...picture.labels import Detail, joined
from ...picture.outline import Gradients
from ...picture.parts import Part, Turns, narrowed
from ...picture.view import Box, View
from ...values import paths
from ...values.flat_settings import setting_texts
from ...values.graph import Capture, Finding, Graph, Model, Parameter
from ...values.nodes import Node, Term
from ...values.regions import Spliced, splice, with_modules_around_regions
from ..diff_report import in_order_of_time
from ..report import dated, dated_json
from ..tables import NOT_UPDATED, discarded_parameters, parameters_with_gradient, reached_parameters, trained_by
from .targets import target_of

_MOST_MODULES = 8  # named for one optimizer
_NOT_JUDGED = "Not judged"

_MOST_ITEMS = 500  # of a list that is expanded
_MOST_TURN_NAMES = 200  # more are no use in a menu


def _is_from_training(capture: Capture) -> bool:
    """The first release stored no observations, but it did store the optimizers."""
    return capture.observed is not None


def judged(capture: Capture) -> Capture:
    """As far as it can be. The limits of a file that is not from training say what was not."""
    capture = judge_saved(capture)
    if _is_from_training(capture) or any(limit.startswith(_NOT_JUDGED) for limit in capture.limits):
        return capture
    return replace(capture, limits=(*capture.limits, f"{_NOT_JUDGED}, as this file is not from training."))


class _LossPlaces:
    """One graph, as far as a finding's place in it goes."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    @cached_property
    def reached(self) -> set[str]:
        return paths.with_ancestors(reached_parameters(self.graph))

    @cached_property
    def trained(self) -> set[str]:
        return paths.with_ancestors(reached_parameters(self.graph) - discarded_parameters(self.graph))

    @cached_property
    def called(self) -> set[str]:
        return paths.with_ancestors(call.path for call in self.graph.calls)

    @cached_property
    def _spliced(self) -> Spliced:
        return splice(with_modules_around_regions(self.graph))

    def target(self, finding: Finding) -> str:
        """Its first place in this loss, with the regions opened as in the picture; or nothing."""
        name = self.graph.name
        if all(loss != name for loss, _ in finding.places):
            return ""
        if finding.code == "dead-term" and any(term.name in finding.subjects[:1] for term in self.graph.terms):
            return f"term:{finding.subjects[0]}"
        places = (self._spliced.finding(finding) if self.graph.regions else finding).places
        return next((f"node:{node}" for loss, node in places if loss == name), "loss:")


class _FindingPlaces:
    """Of the losses that are equally right for a finding, the one on show is taken."""

    def __init__(self, capture: Capture, shown: Graph) -> None:
        self._losses = [_LossPlaces(graph) for graph in sorted(capture.graphs, key=lambda graph: graph is not shown)]
        parameters = (name for one in capture.model.parameters for name in (one.name, *one.aliases))
        self._known = paths.with_ancestors([*parameters, *(path for path, _ in capture.model.modules)])

    def of(self, finding: Finding) -> dict[str, str]:
        for loss in self._losses:
            if target := loss.target(finding):
                return {"loss": loss.graph.name, "target": target}
        # A subject may be an attribute, such as a list that keeps losses: its place is its module.
        steps = (step for subject in finding.subjects for step in paths.lineage(subject))
        path = next((step for step in steps if step in self._known), "")
        best = max(self._losses, key=lambda loss: (path in loss.trained, path in loss.reached, path in loss.called))
        return {"loss": best.graph.name, "target": f"path:{path}" if path else "loss:"}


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


def _updater(parameter: Parameter, model: Model) -> str:
    if model.optimizers is None:
        return ""
    holders = " and ".join(model.optimizers[index] for index in parameter.optimizers)
    return f" through {holders}" if holders else " (reached, in no optimizer)"


def _trains_text(graph: Graph, model: Model) -> str:
    reached, discarded = parameters_with_gradient(graph, model), discarded_parameters(graph)
    if not model.parameters:
        return "unknown, as the file does not have the model"
    groups: dict[str, list[str]] = {}
    for parameter in model.parameters:
        if parameter.name in reached:
            how = f" ({NOT_UPDATED})" if parameter.name in discarded else _updater(parameter, model)
            groups.setdefault(how, []).append(parameter.name)
    index = paths.Index(parameter.name for parameter in model.parameters)
    texts = (paths.summary(index.cover(names), _MOST_MODULES) + how for how, names in groups.items())
    return "; ".join(texts) or "nothing of the model"


def loss_panel(capture: Capture, graph: Graph) -> dict[str, Any]:
    places, gradients = _FindingPlaces(capture, graph), Gradients(graph)
    return {
        "findings": [dated_json(dated(finding, capture)) | places.of(finding) for finding in capture.findings],
        "judged": _is_from_training(capture),
        "limits": capture.limits,
        "terms": [_term_json(term, gradients) for term in graph.terms],
        "trains": [{"loss": one.name, "text": _trains_text(one, capture.model)} for one in capture.graphs],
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
        if nearest := next((step for step in paths.lineage(edit.new_path or edit.subject) if step in drawn), ""):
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
    lines += [(kind, text, "") for kind, text in in_order_of_time(diff, diff.remark_lines())]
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


def _lights(term: Term, boxes: list[Box], trained: set[str]) -> list[str]:
    """The boxes that a term trains. `trained` has the parameters that the whole loss trains."""
    own = set(trained_by([term], trained))
    lit = []
    for box in boxes:
        used = (parameter.name for parameter in box.labels.parameters + box.labels.borrowed)
        if not box.labels.untrained and not own.isdisjoint(used):  # the same module may also run under no_grad
            lit.append(box.part.id)
    return lit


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


def parts_json(view: View, turns: Turns) -> dict[str, dict[str, Any]]:
    shown = view.boxes + view.frames
    parts = {box.part.id: _part_json(box, turns) for box in shown}
    if terms := {box.part.id: box.part.term for box in shown if box.part.term}:
        graph = shown[0].part.tree.outline.graph
        trained = reached_parameters(graph) - discarded_parameters(graph)
        for name, term in terms.items():
            parts[name]["lights"] = _lights(term, view.boxes, trained)
    return parts
