"""A folding as labelled boxes, the frames around them, and the edges between them."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

from ..values.text import plural
from .fold import Folding, plan_rows
from .labels import Labels
from .outline import Outline
from .parts import Part

Role = Literal["trained", "partly", "op", "untrained", "discarded", "hidden", "term", "output", "input"]
_TAGGABLE = ("flow", "gradless", "gradless-indirect")

_LEAST_TAGS = 3  # fewer long edges are skip connections, which are worth seeing

BoxPair = tuple[str, str]  # the ids of a source and a target


@dataclass(eq=False)
class Box:
    part: Part
    labels: Labels
    tag: str = ""  # under which the boxes that it feeds from afar name it
    takes: list[str] = field(default_factory=list)  # such tags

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
        if self.labels.trains_only:
            return "partly"
        return "trained" if self.labels.parameters else "op"


class Arrow(NamedTuple):
    """All the edges of one kind from one box to another."""

    source: str
    target: str
    # flow, tagged (a flow that is named and not drawn), carried (to a later turn), shared (a weight), view,
    # value (of a term without ops), added, removed, or one of the kinds of `Marks.links`
    kind: str


@dataclass
class View:
    folding: Folding
    title: str
    subtitle: str
    boxes: list[Box]
    frames: list[Box]  # the open parts, each before those inside it
    edges: list[Arrow]
    stacked: list[BoxPair]  # boxes without an edge, of which the second must stand below the first


def _edge_kind(outline: Outline, loops: list[dict[int, int]], source: int, target: int, position: int) -> str:
    if kind := outline.marks.edges.get((source, target)):
        return kind
    if outline.graph.nodes[target].kind == "input" and (kind := outline.marks.links.get((source, target))):
        return kind
    if source in outline.leaf_of:
        return "shared"
    for turn in loops:
        if source in turn and target in turn and turn[source] != turn[target]:
            return "carried"
    is_base = position > 0 and outline.graph.nodes[target].kind == "output"
    return "view" if is_base and not outline.marks.quiet else "flow"


def _bare_terms(boxes: list[Box]) -> dict[int, str]:
    """The box of each term that is a layer's output and no more, by that output's node."""
    bare = [(item.term, box) for box in boxes if box.part.is_terms for item in box.part.body if not item.nodes]
    return {node: box.part.id for term, box in bare if term for node in term.nodes}


def _arrows(folding: Folding, boxes: list[Box]) -> list[Arrow]:
    outline = folding.tree.outline
    box_of = {node: box.part.id for box in boxes for node in box.part.nodes}
    loops = [part.turn_of for part in folding.opened if part.period]
    bare_terms = _bare_terms(boxes)
    summing = {node for item in outline.root.children if item.kind == "sum" for node in item.nodes}
    ways: dict[tuple[str, str, str, str], None] = {}  # thousands of edges take each: from, by way of, to, and kind
    for target, node in enumerate(outline.graph.nodes):
        for position, source in enumerate(node.inputs):
            if source is not None and box_of[source] != box_of[target]:
                kind = _edge_kind(outline, loops, source, target, position)
                via = bare_terms[source] if source in bare_terms and target in summing else box_of[source]
                ways[box_of[source], via, box_of[target], kind] = None
    arrows: dict[Arrow, None] = {}
    for *stops, kind in ways:
        for start, end in pairwise(dict.fromkeys(stops)):
            arrows[Arrow(start, end, kind)] = None
    # Neither need be an op's input, and a lost edge may run against today's order.
    joined = {(arrow.source, arrow.target) for arrow in arrows}
    for (source, target), kind in (outline.marks.links | outline.marks.edges).items():
        ends = box_of[source], box_of[target]
        # Beside an edge with a gradient, as in a straight-through estimator, a stopped one would hide that.
        if ends[0] != ends[1] and (ends not in joined or (source, target) in outline.marks.edges):
            arrows[Arrow(box_of[source], box_of[target], kind)] = None
    return [arrow for arrow in arrows if arrow.kind != "shared" or arrow._replace(kind="flow") not in arrows]


def _value_arrows(boxes: list[Box], arrows: list[Arrow]) -> list[Arrow]:
    """A term without a graph has no edge, and yet is part of the sum."""
    total = next((box for box in boxes if box.part.kind == "sum"), boxes[-1])
    joined = {arrow.source for arrow in arrows}
    loose = [box.part.id for box in boxes if box.part.is_terms and box.part.id not in joined]
    return [Arrow(source, total.part.id, "value") for source in loose]


def _short_path(box: Box) -> str:
    """A layer's own name, such as `linear_2`, tells little away from its frame."""
    part = box.part
    if part.kind != "module" or len(part.copies) > 1:
        return ""
    return ".".join(part.items[0].path.split(".")[-2 if part.is_atom else -1 :])


def _far_links(order: list[str], links: Iterable[BoxPair]) -> set[BoxPair]:
    """Those to draw as tags: their target lies behind another of the same source's. `order` is that of the flow."""
    targets: dict[str, set[str]] = {box: set() for box in order}
    for source, target in links:
        targets[source].add(target)
    behind: dict[str, set[str]] = {}
    tagged: set[BoxPair] = set()
    for box in reversed(order):
        further = {later for target in targets[box] for later in behind.get(target, ())}
        behind[box] = further | targets[box]
        if len(far := further & targets[box]) >= _LEAST_TAGS:
            tagged.update((box, target) for target in far)
    return tagged


def _with_tags(boxes: list[Box], arrows: list[Arrow], stacked: list[BoxPair]) -> list[Arrow]:
    """A value that feeds boxes all down the picture is named on each, as its edges would cover the rest."""
    by_id = {box.part.id: box for box in boxes}
    links = [arrow[:2] for arrow in arrows if arrow.kind in _TAGGABLE]
    far = _far_links(list(by_id), links)
    # An input's edges to parts in lower rows would push the upper rows apart.
    far |= _far_links(list(by_id), links + stacked) & {arrow[:2] for arrow in arrows if arrow.kind != "flow"}
    titles = {box: _short_path(box) or box.labels.title.name or box.labels.title.kind for box in boxes}
    boxes_with_title = Counter(titles.values())
    tags, kept = 0, []
    for arrow in arrows:
        if arrow.kind not in _TAGGABLE or arrow[:2] not in far:
            kept.append(arrow)
            continue
        source = by_id[arrow.source]
        if not source.tag:
            tags += 1
            title = titles[source]
            source.tag = title if boxes_with_title[title] == 1 else f"{title} #{tags}"
        by_id[arrow.target].takes.append(source.tag)
        kept.append(arrow._replace(kind="tagged"))
    return kept


def _stacked(folding: Folding) -> list[BoxPair]:
    """The last box of each upper part, with the first of the lower. An idle part need only follow the first."""

    def box_at(end: int, part: Part) -> str:
        while part in folding.opened:
            part = part.children[end]
        return part.id

    stacked = plan_rows(folding.opened).stacked
    return [(box_at(-1 if lower.nodes else 0, upper), box_at(0, lower)) for upper, lower in stacked]


def make_view(folding: Folding, title: str, subtitle: str = "", labels: Callable[[Part], Labels] = Labels) -> View:
    """Through `labels` a caller can reuse those of earlier views, or have them speak of one turn."""
    graph = folding.tree.outline.graph
    boxes: list[Box] = []
    frames: list[Box] = []
    stack = [folding.tree.root]
    while stack:
        part = stack.pop()
        if part not in folding.opened:
            boxes.append(Box(part, labels(part)))
            continue
        stack += reversed(part.children)
        if part is not folding.tree.root:
            frames.append(Box(part, labels(part)))
    subtitle = subtitle or f"{plural(graph.ops, 'op')} and {plural(graph.leaves, 'leaf', 'leaves')}"
    stacked = _stacked(folding)
    arrows = _with_tags(boxes, _arrows(folding, boxes), stacked)
    return View(folding, title, subtitle, boxes, frames, arrows + _value_arrows(boxes, arrows), stacked)
