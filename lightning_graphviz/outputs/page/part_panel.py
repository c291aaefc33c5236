"""What the page is told of each box and frame of a view."""

from typing import Any

from ...picture.labels import Detail, joined
from ...picture.parts import Part
from ...picture.turns import Turns, narrowed
from ...picture.view import Box, View
from ...values import paths
from ...values.nodes import Term
from ..training_table import discarded_parameters, reached_parameters
from .targets import target_of

_MOST_ITEMS = 500  # of a list that is expanded
_MOST_TURN_NAMES = 200  # more are no use in a menu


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
    names = [
        paths.summary(item.path for turn in in_outer_turns[at :: repeat.times] for item in turn if item.path)
        for at in range(repeat.times)
    ]
    return names if all(names) and len(set(names)) == len(names) else [f"turn {at + 1}" for at in range(repeat.times)]


def _target(part: Part) -> str:
    if part.term:
        return f"term:{part.term.name}"
    if len(part.body) == 1 and part.body[0].path:
        return target_of("path", [turn[0].path for turn in part.turns])
    return ""


def _lights(term: Term, boxes: list[Box], trained: set[str]) -> list[str]:
    """`trained` has the parameters that the whole loss trains."""
    covered = set(term.trains)

    def is_trained(name: str) -> bool:
        return name in trained and ("" in covered or not covered.isdisjoint(paths.lineage(name)))

    return [box.part.id for box in boxes if any(is_trained(parameter.name) for parameter in box.labels.parameters)]


def _part_json(box: Box, turns: Turns) -> dict[str, Any]:
    part = box.part
    return {
        "title": joined(*box.labels.title),
        "details": list(map(_detail_json, box.labels.details)),
        "opens": part.can_open,
        "atom": part.is_atom,
        "target": _target(narrowed(part, turns)),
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
