"""Walks grad_fn into a Graph, without recursion and without side effects."""

from collections.abc import Sequence
from itertools import count

from msgspec import Struct
from msgspec.structs import replace
from torch import Tensor, nn

from ..values.graph import Graph
from ..values.nodes import Call, Kind, Node
from . import private
from .attribution import Attribution, Provenance
from .edges import Edges, discover
from .grad_fn_reader import OutputReader, SavedStorages, classes_of, read_constant
from .inventory import Inventory
from .private import Edge, GradFn
from .tape import Tape
from .tape_ops import Op


class PlacedNode(Struct):
    """Where an op or a leaf stands in the graph."""

    fn: GradFn
    origin: Provenance
    inputs: tuple[int | None, ...] = ()
    slots: tuple[int, ...] = ()


def _place(edges: Edges, index: dict[GradFn, int], first: int, attribution: Attribution | None) -> list[PlacedNode]:
    """Ops in the order they ran, each leaf before the first op that takes it. `index` gains them, from `first` on."""
    numbers = private.op_numbers(edges)
    pending = sorted(edges, key=numbers.__getitem__, reverse=True) if numbers else list(edges)[::-1]
    places: list[PlacedNode] = []
    positions, origin = count(first), Provenance()
    while pending:
        fn = pending.pop()
        if fn in index:
            continue
        if attribution and numbers:
            origin = attribution.locate(numbers[fn], fn)
        inputs: list[int | None] = []
        slots: tuple[int, ...] = ()
        for source, slot in edges[fn]:
            at = index.get(source)
            if at is None and source is not None:
                if source in edges:  # a view's op is remade after its consumer's, which has to wait for it
                    pending += [fn, *_op_inputs(fn, edges)[::-1]]
                    break
                at = index[source] = next(positions)
                places.append(PlacedNode(source, origin))
            if slot and not slots:
                slots = _slots(edges[fn])
            inputs.append(at)
        else:
            index[fn] = next(positions)
            places.append(PlacedNode(fn, origin, tuple(inputs), slots))
    return places


def _op_inputs(fn: GradFn, edges: Edges) -> list[GradFn]:
    return [source for source, _ in edges[fn] if source in edges]


def _slots(incoming: Sequence[Edge]) -> tuple[int, ...]:
    return tuple([slot for _, slot in incoming])


class Walk:
    """Builds one Graph. `index` maps live nodes to their places in it, so drop the walk when done."""

    def __init__(self, inventory: Inventory, tape: Tape | None = None) -> None:
        self.index: dict[GradFn, int] = {}
        self.taped: dict[int, Op] = {}  # by node
        self._nodes: list[Node] = []
        self._inventory, self._tape = inventory, tape
        self._parameters = inventory.with_stand_ins()
        self._outputs = OutputReader()
        self._storages = SavedStorages(self._parameters)
        self._attribution = Attribution(tape, inventory)
        self.calls = self._attribution.index_of  # the tape's calls that have a node, with their places in Graph.calls
        self._doubtful: list[int] = []  # custom Functions with several outputs

    def add_ops(self, roots: Sequence[GradFn], limit: int | None = None) -> None:
        """Add the ops and leaves that the roots reach."""
        with private.subclasses_off():
            edges = discover(roots, limit)
            places = _place(edges, self.index, len(self._nodes), self._attribution if self._tape else None)
            # Where an op has remade a view that it takes, its own node is the later one.
            taped = {id(op): (at, op) for at, one in enumerate(places, len(self._nodes)) if (op := one.origin.op)}
            self.taped.update(taped.values())
            self._add_nodes(places)

    def _add_nodes(self, places: list[PlacedNode]) -> None:
        """Each field is read for all nodes in one pass, which is a tenth faster than going node by node."""
        fns = [place.fn for place in places]
        classes = classes_of(fns)
        op_outputs = iter(self._outputs.of_ops([fn for fn, op_class in zip(fns, classes) if not op_class.is_leaf]))
        all_attrs = [op_class.attrs(fn) if op_class.attr_names else () for fn, op_class in zip(fns, classes)]
        all_saved = self._storages.of_nodes(fns, classes)
        for place, op_class, attrs, saved in zip(places, classes, all_attrs, all_saved):
            origin = place.origin
            if op_class.is_leaf:
                self._nodes.append(self._read_leaf(place.fn, origin.call))
                continue
            outputs = next(op_outputs)
            if op_class.is_custom and len(outputs.shapes) > 1:
                self._doubtful.append(len(self._nodes))
            node = Node(
                kind="op",
                name=op_class.name,
                inputs=place.inputs,
                slots=place.slots,
                shapes=outputs.shapes,
                dtypes=outputs.dtypes,
                attrs=attrs,
                call=origin.call,
                saved=saved,
                hides=origin.hides,
                source=origin.source,
                constant=read_constant(place.fn, place.inputs) if op_class.may_have_constant else None,
            )
            self._nodes.append(node)

    def _read_leaf(self, fn: GradFn, call: int) -> Node:
        tensor = fn.variable
        known = self._parameters.get(id(tensor))
        names = known.names if known else [""]
        kind: Kind = "parameter" if known or isinstance(tensor, nn.Parameter) else "leaf"
        outputs = self._outputs.of_tensor(tensor)
        return Node(kind, names[0], shapes=outputs.shapes, dtypes=outputs.dtypes, call=call, aliases=tuple(names[1:]))

    def add_output(self, name: str, tensor: Tensor, edge: Edge, kind: Kind = "output", base: int | None = None) -> int:
        fn, slot = edge
        source = self.index.get(fn)
        with private.subclasses_off():
            if fn is not None and source is None:
                source = self.index[fn] = len(self._nodes)
                self._storages.meet_leaf(fn)
                self._nodes.append(self._read_leaf(fn, 0))
            outputs = self._outputs.of_tensor(tensor)
        inputs = (source,) if base is None else (source, base)
        slots = (slot, 0)[: len(inputs)] if slot else ()
        self._nodes.append(Node(kind, name, inputs, slots, outputs.shapes, outputs.dtypes))
        return len(self._nodes) - 1

    def graph(self) -> Graph:
        self._forget_false_shapes()
        calls, storages = self._calls(), tuple(self._storages.sizes)
        return Graph(tuple(self._nodes), calls=calls, storages=storages, model=self._inventory.describe())

    def _calls(self) -> tuple[Call, ...]:
        """On the CPU a dropout is a product with a mask, so its rate is known only to its module."""
        rates = self._inventory.dropout_rates() if self._tape else {}
        calls = self._attribution.calls
        return tuple(replace(call, rate=rates[call.path]) if call.path in rates else call for call in calls)

    def _forget_false_shapes(self) -> None:
        """torch shows a float32 `()` for a custom Function's non-differentiable outputs."""
        if not self._doubtful:
            return
        used = {edge for node in self._nodes for edge in zip(node.inputs, node.slots or [0] * len(node.inputs))}
        for at in self._doubtful:
            node = self._nodes[at]
            known = [shape != () or (at, slot) in used for slot, shape in enumerate(node.shapes)]
            self._nodes[at] = replace(
                node,
                shapes=tuple(shape if sure else None for shape, sure in zip(node.shapes, known)),
                dtypes=tuple(dtype if sure else "" for dtype, sure in zip(node.dtypes, known)),
            )
