"""Both sides of a diff as one graph, with marks, for the picture."""

from collections.abc import Collection, Iterator

from msgspec.structs import replace

from ..picture.marks import ROUNDING, Mark, Marks
from ..values import paths
from ..values.fingerprint import LEAF, OUTPUT
from ..values.graph import Graph, Model
from ..values.nodes import Call, Node
from ..values.ops import op_name
from ..values.text import shape_text
from .changes import Edit, SideNode
from .numbers import Parting
from .pair import Pair, Side, SideName
from .result import Diff

_PARTS_HERE = "the runs part here"
_STAGES = {
    "weights": "in the first weights",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "gradient": "in the optimizer's gradient",
    "update": "in the update",
    "state": "in the state after the step",
}


def _in_drawing_order(number: int, pair: Pair) -> list[SideNode]:
    """Leaves first, then the new nodes as they ran. A removed node follows the last matched one before it."""
    order = {SideNode(number, "new", b): (label != LEAF, b, -1) for b, label in pair.new.labels.items()}
    after = -1
    for a, label in pair.old.labels.items():
        if a not in pair.pairs:
            order[SideNode(number, "old", a)] = (label != LEAF, after, a)
        elif label != LEAF:
            after = pair.pairs[a]
    return sorted(order, key=order.__getitem__)


def _shown(side: Side) -> dict[int, Node]:
    """Each node, with the shape that it has after the reshapes that its own module does next."""
    shown = {index: side.nodes[index] for index in side.labels}
    for index, source in side.core.stand_ins.items():
        if source is not None and side.labels[source] == "Matmul" and side.call(index) == side.call(source) != 0:
            shown[source] = replace(side.nodes[source], shapes=side.nodes[index].shapes)
    return shown


def _mark_of(edit: Edit, pair: Pair, spot: SideNode) -> Mark:
    side, partner = (pair.new, pair.back) if spot.side == "new" else (pair.old, pair.pairs)
    node, verb = side.nodes[spot.node], "added" if spot.side == "new" else "removed"
    own_name = node.name.rpartition(".")[2]
    if edit.kind == "shape":  # a parameter tells of its own shape, whatever else shares its edit
        was = pair.old.nodes[partner[spot.node]]
        return Mark("changed", f"{own_name or 'shape'} {shape_text(was.shape)} → {shape_text(node.shape)}")
    if spot.node in partner:
        return Mark("changed", edit.phrase)
    if edit.kind == verb and node.kind == "parameter" and node.name == edit.subject:  # as a bias, whose layer stays
        return Mark("changed", f"{own_name} {verb}")
    is_frozen_itself = edit.kind in ("frozen", "unfrozen") and paths.within(side.place(spot.node), edit.subject)
    return Mark("added" if spot.side == "new" else "removed", edit.phrase if is_frozen_itself else edit.label or verb)


def _named_op(parted: Parting, side: Side) -> list[int]:
    """Its index is of the stored graph, which `side` may number anew. So it must also fit the parting's subjects."""
    if parted.op is None:
        return []
    ops = [at for at in side.labels if side.nodes[at].kind == "op"]
    if parted.stage == "backward":
        *module, name = parted.subjects
        fitting = [at for at in ops if op_name(side.nodes[at].name) == name and side.path(at) == "".join(module)]
    else:  # it makes that module's input
        inside = {at for at in ops if paths.within(side.path(at), parted.subjects[0])}
        fitting = [at for at in ops if at not in inside and not inside.isdisjoint(side.consumers[at])]
    if parted.op[1] in fitting:
        return [parted.op[1]]
    return fitting if len(fitting) == 1 else []


def _own_ops(side: Side, modules: Collection[str], measured: Collection[str]) -> list[int]:
    """Without those of measured submodules, which would have been named themselves."""
    own = []
    for at in side.labels:
        owner = next((step for step in paths.lineage(side.path(at)) if step in modules or step in measured), None)
        if owner in modules and side.nodes[at].kind == "op":
            own.append(at)
    return own


def _parting_nodes(diff: Diff, parted: Parting, side: Side) -> list[int]:
    """None for the batch or a rate, which are not in the picture."""
    if parted.stage == "batch" or (parted.op and parted.op[0] != side.graph.name):
        return []
    if found := _named_op(parted, side):
        return found
    outputs = [at for at, label in side.labels.items() if label == OUTPUT]
    if parted.is_of_loss:
        is_this_loss = parted.stage != "later" or len(diff.pairs) == 1 or side.graph.name in parted.subjects
        return outputs if is_this_loss else []
    # A layer that was added shifts the random draws of all that follow, and their marks would bury its own.
    subjects = set(parted.subjects[:1] if diff.changes else parted.subjects)
    if parted.is_before:
        return _own_ops(side, subjects, ())[:1]
    if parted.stage in ("forward", "backward"):
        return _own_ops(side, subjects, diff.numbers.distances()) or _own_ops(side, subjects, ())
    leaves = [at for name, at in side.leaf_named.items() if not subjects.isdisjoint(paths.lineage(name))]
    owners = {name if name in side.active else paths.parent(name) for name in subjects}
    return leaves or _own_ops(side, owners, ())  # a buffer or a frozen weight has no node


def _parting_spots(diff: Diff) -> Iterator[SideNode]:
    for number, pair in enumerate(diff.pairs):
        if diff.parted and pair.is_on_both_sides:
            yield from (SideNode(number, "new", at) for at in _parting_nodes(diff, diff.parted, pair.new))


class MergedGraph:
    """The new graphs' cores, with what was removed put back where it was."""

    def __init__(self, diff: Diff) -> None:
        distances = diff.numbers.distances()
        self.marks = Marks(quiet=True, distances=distances if max(distances.values(), default=0) >= ROUNDING else {})
        self.index: dict[SideNode, int] = {}
        self._nodes: list[Node] = []
        self._calls = [Call()]
        edits = [edit for change in diff.changes for edit in change.edits]
        touched = {spot.pair for edit in edits for spot in edit.spots}
        parting = list(_parting_spots(diff))
        for number, pair in enumerate(diff.pairs):
            if number in touched or not touched or any(spot.pair == number for spot in parting):
                self._add(number, pair)
        for edit in edits:
            for spot in edit.spots:
                self.marks.nodes.setdefault(self.index[spot], _mark_of(edit, diff.pairs[spot.pair], spot))
        self.parting = sorted(self.index[spot] for spot in parting)  # the nodes at which the runs part
        if diff.parted:
            self._mark_parting(diff.parted)
        models = [pair.new.graph.model for pair in diff.pairs if pair.new.nodes]
        reached = {node.name for node in self._nodes}
        parameters = tuple(p for p in models[0].parameters if p.name in reached) if models else ()
        self.graph = Graph(tuple(self._nodes), calls=tuple(self._calls), model=Model(parameters=parameters))

    def _mark_parting(self, parted: Parting) -> None:
        """A change in that very place keeps its own mark."""
        marked = self.marks.nodes
        if changed := [at for at in self.parting if at in marked]:
            self.parting = changed
            marked.update((at, marked[at]._replace(details=(_PARTS_HERE,))) for at in changed)
            return
        ops = {at for at in self.parting if self._nodes[at].kind == "op"}
        modules = {self._calls[self._nodes[at].call].path for at in ops}
        text = f"the runs part in {paths.common(modules)}" if len(ops) > 1 and paths.common(modules) else _PARTS_HERE
        if parted.is_before:
            text = f"the runs part before {parted.subjects[0] or 'the model'}"
        mark = Mark("parted", text, (_STAGES.get(parted.stage, f"from step {parted.step:,}"),), of_parameters=not ops)
        marked.update(dict.fromkeys(self.parting, mark))

    def _add(self, number: int, pair: Pair) -> None:
        spots = _in_drawing_order(number, pair)
        self.index.update((spot, len(self._nodes) + offset) for offset, spot in enumerate(spots))
        self.index.update(
            (SideNode(number, "old", a), self.index[SideNode(number, "new", b)]) for a, b in pair.pairs.items()
        )
        calls = self._merge_calls(pair)
        sides: dict[SideName, Side] = {"old": pair.old, "new": pair.new}
        shown = {name: _shown(side) for name, side in sides.items()}
        for spot in spots:
            side, node, here = sides[spot.side], shown[spot.side][spot.node], self.index[spot]
            inputs = self._inputs(pair, side, spot)
            earlier = tuple(None if source is None or source >= here else source for source in inputs)
            name = pair.title if node.kind == "output" and not node.name else node.name
            call = calls[spot.side][side.call(spot.node)]
            self._nodes.append(replace(node, name=name, inputs=earlier, slots=(), saved=(), call=call))

    def _inputs(self, pair: Pair, side: Side, spot: SideNode) -> list[int | None]:
        """Those of both sides. It marks the edges that only one has."""
        here = self.index[spot]
        inputs = [None if s is None else self.index[spot._replace(node=s)] for s in side.core.sources[spot.node]]
        if spot.side == "old" or spot.node not in pair.back:
            word = "removed" if spot.side == "old" else "added"
            self.marks.edges.update(((source, here), word) for source in inputs if source is not None)
        elif rewiring := pair.rewired.get(pair.back[spot.node]):
            lost = [self.index[SideNode(spot.pair, "old", source)] for source, _, _ in rewiring.lost]
            gained = [self.index[spot._replace(node=source)] for source, _, _ in rewiring.gained]
            self.marks.edges.update(((source, here), "removed") for source in lost)
            self.marks.edges.update(((source, here), "added") for source in gained)
            inputs += lost
        return inputs

    def _merge_calls(self, pair: Pair) -> dict[SideName, dict[int, int]]:
        """An old call is the new one that made its ops' partners; any other is added."""
        old, new = pair.old.calls, pair.new.calls
        twins: dict[int, int] = {}
        for a, b in sorted(pair.pairs.items()):
            was, now = pair.old.call(a), pair.new.call(b)
            while was and now and was not in twins and old[was].kind in (new[now].kind, ""):
                twins[was] = now
                was, now = old[was].parent, new[now].parent
        merged: dict[SideName, dict[int, int]] = {"old": {0: 0}, "new": {0: 0}}
        for index, call in enumerate(new[1:], 1):
            merged["new"][index] = self._add_call(call, merged["new"])
        for index, call in enumerate(old[1:], 1):
            merged["old"][index] = (
                merged["new"][twins[index]] if index in twins else self._add_call(call, merged["old"])
            )
        return merged

    def _add_call(self, call: Call, merged: dict[int, int]) -> int:
        self._calls.append(replace(call, parent=merged[call.parent]))
        return len(self._calls) - 1
