"""The ops of reentrant checkpoints, read when the backward pass has made them again and is about to run them."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace
from torch import Tensor

from ...values.graph import Graph
from ...values.nodes import Node, Region
from ...values.opaque import Opaque, opaque
from .. import passes, private
from ..edges import unwrap
from ..interruptions import optional
from ..inventory import Inventory
from ..mode import this_thread
from ..private import GradFn, outside_compiler
from ..tape import Tape
from ..walk import Walk


def _region(
    index: int, inner: Graph, arguments: Sequence[int | None], outputs: Mapping[int, tuple[int, int]]
) -> Region:
    """`arguments` are the leaves of the inner graph that stand for the checkpoint's inputs."""
    places = {leaf: position for position, leaf in enumerate(arguments) if leaf is not None}
    nodes = [Node("input")] * len(arguments)
    for at, node in enumerate(inner.nodes):
        if at not in places:
            places[at] = len(nodes)
            inputs = tuple(None if source is None else places[source] for source in node.inputs)
            nodes.append(replace(node, inputs=inputs, saved=()))
    ends = tuple((slot, places[at], inner_slot) for slot, (at, inner_slot) in outputs.items())
    return Region(index, tuple(nodes), inner.calls, ends)


class CheckpointReader(passes.PassListener):
    """Listens to one backward pass, until `close`. A block's second run is a forward pass, and is taped as one."""

    hears_all_threads = True  # on an accelerator, the backward pass has a thread of its own

    def __init__(self, inventory: Inventory, max_nodes: int | None, graph: Graph, ops: Mapping[int, GradFn]) -> None:
        self.regions: list[Region] = []
        self._graph, self._inventory, self._max_nodes = graph, inventory, max_nodes
        self._waiting = {fn: at for at, fn in ops.items() if opaque(graph.nodes[at]) is Opaque.CHECKPOINTED}
        self._outer = set(ops.values()) if self._waiting else set()
        self._tape: Tape | None = None
        self._was_paused = False
        self._hooks = [fn.register_prehook(self._rerun_begins) for fn in self._waiting]
        self._hooks += [fn.register_hook(self._rerun_ends) for fn in self._waiting]
        if self._waiting:
            passes.listen(self)

    @outside_compiler
    def _rerun_begins(self, *_gradients: object) -> None:
        self._was_paused, this_thread.mode.is_paused = this_thread.mode.is_paused, False
        self._tape = Tape()

    @outside_compiler
    def _rerun_ends(self, *_gradients: object) -> None:
        if self._tape:
            self._tape.close()
            self._tape = None
            this_thread.mode.pause()
            this_thread.mode.is_paused = self._was_paused

    def pass_begins(self, call: passes.EngineCall) -> None:
        caller = call.frame.f_back
        rerun = private.checkpoint_rerun(caller) if caller and call.is_nested else None
        if rerun and rerun.fn in self._waiting:
            with optional("the ops of a checkpoint"), private.subclasses_off():  # as for a block past `max_nodes`
                self._read(self._waiting.pop(rerun.fn), rerun)

    def _read(self, index: int, rerun: private.Rerun) -> None:
        tensors = {slot: one for slot, one in enumerate(rerun.outputs) if isinstance(one, Tensor) and one.requires_grad}
        inputs = [one for one in rerun.inputs if isinstance(one, Tensor)]
        edges = {slot: unwrap((one.grad_fn, one.output_nr)) for slot, one in tensors.items() if one.grad_fn}
        walk = Walk(self._inventory, self._tape)
        walk.add_ops([fn for fn, _ in edges.values()], self._max_nodes)
        # A block that takes a tensor from outside, not as an argument, leads back into the outer graph.
        if not edges or not self._outer.isdisjoint(walk.index) or len(inputs) != len(self._graph.nodes[index].inputs):
            return
        inner = walk.graph()
        leaves = {id(fn.variable): at for fn, at in walk.index.items() if inner.nodes[at].kind != "op"}
        outputs = {slot: (walk.index[fn], inner_slot) for slot, (fn, inner_slot) in edges.items()}
        region = _region(index, inner, [leaves.get(id(one)) for one in inputs], outputs)
        positions = {id(one): position for position, one in enumerate(inputs)}
        handed_on = ((slot, positions[id(one)], 0) for slot, one in tensors.items() if slot not in edges)
        self.regions.append(replace(region, outputs=(*region.outputs, *handed_on)))

    def close(self) -> None:
        self._waiting, self._outer = {}, set()
        self._rerun_ends()
        while self._hooks:
            self._hooks.pop().remove()
        passes.stop_listening(self)
