"""A folding as labelled boxes, the frames around them, and the edges between them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..values.text import plural
from .fold import Folding
from .labels import Labels
from .outline import Outline
from .parts import Part

Role = Literal["trained", "op", "untrained", "discarded", "hidden", "term", "output", "input"]


@dataclass(eq=False)
class Box:
    part: Part
    labels: Labels

    @property
    def role(self) -> Role:
        outline = self.part.tree.outline
        if all(item.kind == "tensor" for item in self.part.body):
            return "input" if outline.graph.nodes[self.part.nodes[-1]].kind == "input" else "output"
        if self.labels.discarded:
            return "discarded"
        if self.labels.untrained:
            return "untrained"
        if self.part.is_terms:
            return "term"
        if self.labels.hiding:
            return "hidden"
        return "trained" if self.labels.parameters else "op"


class Arrow(NamedTuple):
    """All the edges of one kind from one box to another."""

    source: str
    target: str
    kind: (
        str  # flow, carried (to a later turn), shared (a weight), view, value (of a term without ops), added or removed
    )


@dataclass
class View:
    title: str
    subtitle: str
    boxes: list[Box]
    frames: list[Box]  # the open parts, each before those inside it
    edges: list[Arrow]


def _turns_of_open_loops(folding: Folding) -> list[dict[int, int]]:
    """For each open loop, the turn that each of its nodes is in."""
    return [
        {node: turn for turn, items in enumerate(part.turns) for item in items for node in item.nodes}
        for part in folding.opened
        if part.period
    ]


def _edge_kind(outline: Outline, loops: list[dict[int, int]], source: int, target: int, position: int) -> str:
    if (source, target) in outline.marks.edges:
        return outline.marks.edges[source, target]
    if source in outline.leaf_of:
        return "shared"
    if any(source in turn and target in turn and turn[source] != turn[target] for turn in loops):
        return "carried"
    is_base = position > 0 and outline.graph.nodes[target].kind == "output"
    return "view" if is_base and not outline.marks.quiet else "flow"


def _arrows(folding: Folding, boxes: list[Box]) -> list[Arrow]:
    outline = folding.tree.outline
    box_of = {node: box.part.id for box in boxes for node in box.part.nodes}
    loops = _turns_of_open_loops(folding)
    arrows: dict[Arrow, None] = {}
    for target, node in enumerate(outline.graph.nodes):
        for position, source in enumerate(node.inputs):
            if source is not None and box_of[source] != box_of[target]:
                kind = _edge_kind(outline, loops, source, target, position)
                arrows[Arrow(box_of[source], box_of[target], kind)] = None
    for (source, target), kind in outline.marks.edges.items():  # a lost edge may run against today's order
        if box_of[source] != box_of[target]:
            arrows[Arrow(box_of[source], box_of[target], kind)] = None
    return [arrow for arrow in arrows if arrow.kind != "shared" or arrow._replace(kind="flow") not in arrows]


def _value_arrows(boxes: list[Box]) -> list[Arrow]:
    """A term without ops has no edge, and yet is part of the sum."""
    total = next((box for box in boxes if box.part.kind == "sum"), boxes[-1])
    return [Arrow(box.part.id, total.part.id, "value") for box in boxes if box.part.is_terms and not box.part.nodes]


def make_view(folding: Folding, title: str, subtitle: str = "") -> View:
    graph = folding.tree.outline.graph
    parameters = {parameter.name: parameter for parameter in graph.model.parameters}
    boxes: list[Box] = []
    frames: list[Box] = []
    stack = [folding.tree.root]
    while stack:
        part = stack.pop()
        if part in folding.opened:
            stack += reversed(part.children)
        if part is not folding.tree.root or not folding.opened:
            (frames if part in folding.opened else boxes).append(Box(part, Labels(part, parameters)))
    subtitle = subtitle or f"{plural(graph.ops, 'op')} and {plural(graph.leaves, 'leaf', 'leaves')}"
    return View(title, subtitle, boxes, frames, _arrows(folding, boxes) + _value_arrows(boxes))
