"""Records one loss: its graph before the backward pass, and what that pass sent through it."""

from collections.abc import Callable

from msgspec.structs import replace

from ..values.graph import Graph
from ..values.measurements import Measured
from ..values.near_loss import near_loss
from ..values.nodes import LEAF_KINDS
from ..values.numbers import Pass
from ..values.ops import op_name
from . import passes, private
from .activations import PassProbe
from .events import Loss, is_bad_loss
from .interruptions import optional
from .inventory import Inventory
from .private import GradFn
from .probes import MOST_NODES, FlowProbe, GradientProbe
from .regions.checkpointed import CheckpointReader
from .saved_tensors import peak_of, survey_bad_loss, zero_operands
from .tape import Tape
from .terms.finder import with_inner_terms
from .terms.later import KnownTerms
from .terms.shares import ShareProbe
from .trace import read_graph
from .walk import Walk


class LossRecorder(passes.PassListener):
    """It holds the live graph until `close`."""

    def __init__(
        self, loss: Loss, inventory: Inventory, tape: Tape | None, max_nodes: int | None, *, with_numbers: bool
    ) -> None:
        walk = Walk(inventory, tape)
        walk.add_ops([loss.edge[0]], max_nodes)
        walk.add_output("", loss.tensor, loss.edge)
        self.graph: Graph
        self.graph, self._terms = read_graph(walk, inventory, tape, loss.tensor, loss.scale)
        self.taped = {op.index for op in walk.taped.values()}
        self._zeros = {index for index, op in walk.taped.items() if op.number == 0}  # older torch hides the factor
        self.caveat = ""  # what could not be measured
        self.has_ended = False
        self.known_terms: KnownTerms | None = None  # if there are several, and later passes can be measured too
        nodes = self.graph.nodes
        self._ops: dict[int, GradFn] = {index: fn for fn, index in walk.index.items() if nodes[index].kind == "op"}
        self.accumulators = {index: fn for fn, index in walk.index.items() if nodes[index].kind in LEAF_KINDS}
        # Held, so that their ids stay theirs.
        self.unowned_leaves = {index: fn.variable for index, fn in self.accumulators.items() if not nodes[index].name}
        self._scale, self._sharded, self._max_nodes = loss.scale, bool(inventory.stand_ins), max_nodes
        self._before_pass = Measured()
        self._flow: FlowProbe | None = None
        self._shares: ShareProbe | None = None
        self._gradients: GradientProbe | None = None
        self._checkpoints: CheckpointReader | None = None
        self._activations: PassProbe | None = None
        self.numbers: Pass | None = None  # once the pass has ended
        if with_numbers:
            with optional("the numbers of a pass"):
                self._activations = PassProbe(loss, walk, tape, inventory)

    def look_at_values(self, loss: Loss, inventory: Inventory, batch: Callable[[], object]) -> None:
        """Before the pass, while the graph has its saved tensors."""
        graph, ops = self.graph, self._ops
        products = (index for index in near_loss(graph) if index in ops and op_name(graph.nodes[index].name) == "Mul")
        self._before_pass = Measured(
            zero_factors=tuple(at for at in products if at in self._zeros or graph.nodes[at].constant == 0),
            zero_operands=zero_operands(graph, ops) if len(graph.nodes) <= MOST_NODES else (),
        )
        if is_bad_loss(peak_of(loss.tensor), loss.scale, loss.tensor.dtype):
            leaves = {
                index: fn.variable for index, fn in self.accumulators.items() if not private.is_freed(fn.variable)
            }
            bad_loss = survey_bad_loss(graph, ops, leaves, inventory, batch())
            self._before_pass = replace(self._before_pass, bad_loss=bad_loss)
            self.graph = replace(graph, measured=Measured(bad_loss=bad_loss))

    def probe(self, inventory: Inventory, *, sees_gradients: bool) -> None:
        graph = self.graph
        if len(graph.nodes) > MOST_NODES:
            self.caveat = f"Past {MOST_NODES:,} nodes, the op that makes a gradient zero or NaN is not sought."
        else:
            may_underflow = self._scale <= 1 and any("float16" in node.dtypes for node in graph.nodes)
            self._flow = FlowProbe(graph, self._ops, may_underflow=may_underflow)
            self._shares = ShareProbe(graph, self._terms, self._ops)
        if self._activations:
            self._activations.hook(self._ops)
        if sees_gradients:
            named = {name: fn for index, fn in self.accumulators.items() if (name := graph.nodes[index].name)}
            self._gradients = GradientProbe(inventory.named(), named, sharded=self._sharded)
        self._checkpoints = CheckpointReader(inventory, self._max_nodes, graph, self._ops)
        passes.listen(self)  # compiled autograd may be turned on between the trainer's word and the pass itself
        self._keep_from_compiler()

    def pass_begins(self, call: passes.EngineCall) -> None:
        self._keep_from_compiler()

    def _keep_from_compiler(self) -> None:
        if private.backward_is_compiled():
            self._unhook()
            self._flow = self._shares = None
            self.caveat = "Under compiled autograd, the op that makes a gradient zero or NaN is not sought."

    def backward_ends(self, inventory: Inventory, *, joint: bool) -> None:
        self.close()
        measured = replace(
            self._before_pass,
            gradients=self._gradients.gradients(inventory.named(), self._scale) if self._gradients else (),
            flow=self._flow.flow(self._scale) if self._flow else (),
            faint_edges=self._flow.faint_edges() if self._flow else (),
            joint=joint,
        )
        if self._shares and not joint and len(self._terms.groups) > 1:
            self.known_terms = KnownTerms.of(self.graph, self._terms)
        terms = self._shares.with_shares(self.graph.terms) if self._shares and not joint else self.graph.terms
        regions = (*self.graph.regions, *(self._checkpoints.regions[::-1] if self._checkpoints else ()))
        self.graph = with_inner_terms(replace(self.graph, measured=measured, terms=terms, regions=regions))
        if self._activations:
            with optional("the numbers of a pass"):
                self.numbers = self._activations.result()
        self._flow = self._gradients = self._shares = self._checkpoints = self._activations = None
        self.has_ended = True

    def _unhook(self) -> None:
        passes.stop_listening(self)
        for probe in (self._flow, self._gradients, self._shares, self._checkpoints, self._activations):
            if probe:
                probe.close()

    def close(self) -> None:
        self._ops, self.accumulators = {}, {}
        self._unhook()
