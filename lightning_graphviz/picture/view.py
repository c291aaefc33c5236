"""A folding as labelled boxes, the frames around them, and the edges between them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from ..values.text import plural
from .fold import Folding
from .labels import Labels
from .parts import Part

Role = Literal["trained", "op", "untrained", "hidden", "output", "input"]


@dataclass(eq=False)
class Box:
    part: Part
    labels: Labels

    @property
    def role(self) -> Role:
        outline = self.part.tree.outline
        if all(item.kind == "tensor" for item in self.part.body):
            return "input" if outline.graph.nodes[self.part.nodes[-1]].kind == "input" else "output"
        if self.labels.untrained:
            return "untrained"
        if self.labels.hiding:
            return "hidden"
        return "trained" if self.labels.parameters else "op"


class Edge(NamedTuple):
    source: str
    target: str
    kind: str  # flow, carried (to a later turn), shared (a weight), view, added or removed


@dataclass
class View:
    title: str
    subtitle: str
    boxes: list[Box]
    frames: list[Box]  # the open parts, each before those inside it
    edges: list[Edge]


def _edges(folding: Folding, boxes: list[Box]) -> list[Edge]:
    outline = folding.tree.outline
    box_of = {node: box.part.id for box in boxes for node in box.part.nodes}
    turns = [
        {node: turn for turn, items in enumerate(part.turns) for item in items for node in item.nodes}
        for part in folding.opened
        if part.period
    ]
    edges: dict[Edge, None] = {}
    for target, node in enumerate(outline.graph.nodes):
        for position, source in enumerate(node.inputs):
            if source is None or box_of[source] == box_of[target]:
                continue
            if (source, target) in outline.marks.edges:
                kind = outline.marks.edges[source, target]
            elif source in outline.leaf_of:
                kind = "shared"
            elif any(source in turn and target in turn and turn[source] != turn[target] for turn in turns):
                kind = "carried"
            else:
                kind = "view" if position and node.kind == "output" and not outline.marks.quiet else "flow"
            edges[Edge(box_of[source], box_of[target], kind)] = None
    for (source, target), kind in outline.marks.edges.items():  # a lost edge may run against today's order
        if box_of[source] != box_of[target]:
            edges[Edge(box_of[source], box_of[target], kind)] = None
    return [edge for edge in edges if edge.kind != "shared" or edge._replace(kind="flow") not in edges]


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
    return View(title, subtitle, boxes, frames, _edges(folding, boxes))
