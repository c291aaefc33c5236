"""Both sides of a diff as one graph, with marks, for the picture."""

from msgspec.structs import replace

from ..picture.marks import Mark, Marks
from ..values.graph import Call, Graph, Model, Node
from . import Diff
from .changes import Spot
from .pair import Pair


def _in_drawing_order(pair: Pair) -> list[Spot]:
    """Leaves first, then the new nodes as they ran. A removed node follows the last matched one before it."""
    order: dict[Spot, tuple[bool, int, int]] = {
        Spot(pair.number, "new", b): (label != "leaf", b, -1) for b, label in pair.new.labels.items()
    }
    removed, after = set(pair.removed), -1
    for a, label in pair.old.labels.items():
        if a in removed:
            order[Spot(pair.number, "old", a)] = (label != "leaf", after, a)
        elif label != "leaf":
            after = pair.pairs.get(a, after)
    return sorted(order, key=order.__getitem__)


class Union:
    """The new graphs' cores, with what was removed put back where it was."""

    def __init__(self, diff: Diff) -> None:
        self.marks = Marks(quiet=True)
        self.index: dict[Spot, int] = {}
        self._nodes: list[Node] = []
        self._calls = [Call()]
        touched = {spot.pair for change in diff.changes for edit in change.edits for spot in edit.spots}
        for pair in diff.pairs:
            if pair.number in touched or not touched:
                self._add(pair)
        self._explain(diff)
        models = [pair.new.graph.model for pair in diff.pairs if pair.new.nodes]
        reached = {node.name for node in self._nodes}
        parameters = tuple(p for p in models[0].parameters if p.name in reached) if models else ()
        self.graph = Graph(tuple(self._nodes), calls=tuple(self._calls), model=Model(parameters=parameters))

    def _explain(self, diff: Diff) -> None:
        """Mark what changed in place; and where ops came or went with a module's gradient, say that."""
        causes: dict[int, str] = {}
        for edit in (edit for change in diff.changes for edit in change.edits):
            text = edit.text.lstrip(": ").replace("→", "to")  # the font has no arrow
            for index in map(self.index.__getitem__, edit.spots):
                mark = self.marks.nodes.setdefault(index, Mark("changed", text))
                if mark.kind != "changed" and edit.kind in ("frozen", "unfrozen", "unreached", "reached"):
                    causes[index] = text
        for pair in diff.pairs if causes else ():
            for region in pair.regions():
                nodes = [self.index[spot] for spot in pair.spots(region.removed, region.added) if spot in self.index]
                for cause in [causes[node] for node in nodes if node in causes][:1]:
                    self.marks.nodes.update((node, self.marks.nodes[node]._replace(text=cause)) for node in nodes)

    def _add(self, pair: Pair) -> None:
        old, new = pair.old, pair.new
        spots = _in_drawing_order(pair)
        self.index.update((spot, len(self._nodes) + offset) for offset, spot in enumerate(spots))
        self.index.update(
            (Spot(pair.number, "old", a), self.index[Spot(pair.number, "new", b)]) for a, b in pair.pairs.items()
        )
        calls = self._merge_calls(pair)
        added = set(pair.added)
        for spot in spots:
            side, here = old if spot.side == "old" else new, self.index[spot]
            node = side.shown[spot.node]
            inputs = [wire and self.index[spot._replace(node=wire.node)] for wire in side.core.wires[spot.node]]
            if spot.side == "old" or spot.node in added:
                word = "removed" if spot.side == "old" else "added"
                self.marks.nodes[here] = Mark("removed" if spot.side == "old" else "added", word)
                self.marks.edges.update(((source, here), word) for source in inputs if source is not None)
            elif rewired := pair.rewired.get(pair.back.get(spot.node, -1)):
                lost = [self.index[Spot(pair.number, "old", a)] for a in rewired.lost]
                self.marks.edges.update(((source, here), "removed") for source in lost)
                self.marks.edges.update(((self.index[spot._replace(node=b)], here), "added") for b in rewired.gained)
                inputs += lost
            earlier = tuple(None if source is None or source >= here else source for source in inputs)
            name = pair.title if node.kind == "output" and not node.name else node.name
            self._nodes.append(
                replace(node, name=name, inputs=earlier, slots=(), saved=(), call=calls[spot.side][node.call])
            )

    def _merge_calls(self, pair: Pair) -> dict[str, dict[int, int]]:
        """An old call is the new one that made its ops' partners; any other is added."""
        old, new = pair.old.graph, pair.new.graph
        merged: dict[str, dict[int, int]] = {"old": {0: 0}, "new": {0: 0}}
        twins: dict[int, int] = {}
        for a, b in pair.pairs.items():
            was, now = old.nodes[a].call, new.nodes[b].call
            while was and now and was not in twins and old.calls[was].kind in (new.calls[now].kind, ""):
                twins[was] = now
                was, now = old.calls[was].parent, new.calls[now].parent
        for side, graph in (("new", new), ("old", old)):
            for index, call in enumerate(graph.calls[1:], 1):
                if side == "old" and index in twins:
                    merged[side][index] = merged["new"][twins[index]]
                else:
                    merged[side][index] = len(self._calls)
                    self._calls.append(replace(call, parent=merged[side][call.parent]))
        return merged
