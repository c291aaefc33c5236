"""Records one training batch: its graphs, its gradients and its optimizers."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from ..findings.copies import find_copies
from ..findings.evidence import Evidence, Flow
from ..values.graph import LEAF_KINDS, Capture, Graph, Model
from ..values.ops import COMPILED, op_name
from ..values.text import plural
from . import private
from .attribution import CallTree
from .holders import Canary
from .inventory import Inventory, shape_of
from .naming import loss_names
from .private import Edge
from .probes import FlowProbe, are_alike, gradient_norms, sample
from .timeline import Timeline
from .walk import Walk

MOST_GRAPHS = 16
MOST_PROBED_NODES = 50_000


@dataclass(frozen=True)
class Setup:
    """How the model is trained, and how closely to look."""

    model: nn.Module
    optimizers: Sequence[Optimizer] | None = None
    automatic: bool = True  # one backward pass for each batch, all of them announced
    unseen: str = ""  # why gradients and optimizers can't be seen truly
    max_nodes: int | None = None
    source_lines: bool = False


@dataclass
class _Pass:
    graph: Graph
    strangers: dict[int, Tensor]  # leaves that the model does not own, by node
    probe: FlowProbe | None
    flow: Flow = field(default_factory=dict)


def _gradient(norm: float | None) -> float | Literal["non-finite"] | None:
    return norm if norm is None or math.isfinite(norm) else "non-finite"


def _optimizer_names(optimizers: Sequence[Optimizer]) -> tuple[str, ...]:
    names = [type(optimizer).__name__ for optimizer in optimizers]
    return tuple(names if len(names) == 1 else (f"{name} ({index})" for index, name in enumerate(names)))


class Step:
    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.inventory = Inventory(setup.model)
        self._trainable = {name for name, tensor in self.inventory.named().items() if tensor.requires_grad}
        self._timeline = Timeline(source_lines=setup.source_lines)
        self._passes: list[_Pass] = []
        self._reached: set[str] = set()
        self._norms: dict[str, float] = {}
        self._limits: dict[str, None] = {}
        self._skipped = 0
        self._scale = 1.0
        self.canary: Callable[[], Canary | None] = lambda: None  # alive while any of this batch's graphs is
        self.samples: dict[str, list[float]] = {}  # of parameters that get a gradient and are in no optimizer

    def close(self) -> None:
        self._timeline.stop()
        for one in self._passes:
            if one.probe:
                one.probe.remove()

    def before_backward(self, loss: Tensor, edge: Edge, scale: float) -> None:
        """`edge` is the user's own loss."""
        setup, self._scale = self._setup, scale
        if self._passes and setup.automatic:
            return  # the optimizer runs its closure again
        if len(self._passes) == MOST_GRAPHS:
            self._skipped += 1
            return
        self.inventory = Inventory(setup.model)
        walk = Walk(self.inventory, self._timeline)
        walk.add_ops([edge[0]], setup.max_nodes)
        walk.add_output("", loss, edge)
        graph = walk.graph()
        reruns = any(isinstance(optimizer, LBFGS) for optimizer in setup.optimizers or ())
        if reruns and any(one.graph.fingerprint == graph.fingerprint for one in self._passes):
            return
        nodes, probe = graph.nodes, None
        if private.backward_is_compiled():
            self._limits["Under compiled autograd, the op that makes a gradient zero or NaN is not sought."] = None
        elif len(nodes) <= MOST_PROBED_NODES:
            probe = FlowProbe((fn, index) for fn, index in walk.index.items() if nodes[index].kind == "op")
        else:
            self._limits[
                f"Past {MOST_PROBED_NODES:,} nodes, the op that makes a gradient zero or NaN is not sought."
            ] = None
        strangers = {
            i: fn.variable for fn, i in walk.index.items() if nodes[i].kind in LEAF_KINDS and not nodes[i].name
        }
        canary = self.canary() or Canary()
        canary.put_in(fn for fn, index in walk.index.items() if nodes[index].kind in LEAF_KINDS)
        self.canary = weakref.ref(canary)
        self._passes.append(_Pass(graph, strangers, probe))
        self._trainable.update(node.name for node in nodes if node.kind == "parameter")
        # Compiled code is linked to all its parameters, also to those that it sends no gradient.
        takers = (node for node in nodes if node.name != f"{COMPILED}Backward")
        sources = {source for node in takers for source in node.inputs if source is not None}
        self._reached.update(nodes[source].name for source in sources if nodes[source].kind == "parameter")

    def after_backward(self) -> None:
        if self._norms and self._setup.automatic:
            return
        for one in self._passes:
            if one.probe:
                one.probe.remove()
                one.flow, one.probe = one.probe.read(), None
        if self._setup.unseen:
            return
        if self._timeline.unsharded:  # FSDP2 has put its shards back
            self.inventory = Inventory(self._setup.model)
        parameters, held = self.inventory.named(), self._held()
        for name, norm in gradient_norms(parameters).items():
            if not norm / self._scale <= self._norms.get(name, -1) and not math.isnan(self._norms.get(name, 0)):
                self._norms[name] = norm / self._scale
            if held and id(parameters[name]) not in held and name not in self.samples:
                self.samples[name] = sample(parameters[name])

    def _held(self) -> dict[int, tuple[Tensor, list[int]]]:
        """Each tensor that optimizers hold, and which do."""
        held: dict[int, tuple[Tensor, list[int]]] = {}
        for index, optimizer in enumerate(self._setup.optimizers or ()):
            for tensor in (tensor for group in optimizer.param_groups for tensor in group["params"]):
                held.setdefault(id(tensor), (tensor, []))[1].append(index)
        return held

    def finish(self) -> tuple[Capture, Evidence] | None:
        """None if there was no backward pass."""
        self.close()
        if not self._passes:
            return None
        setup = self._setup
        names = loss_names([one.graph for one in self._passes])
        model = self._model()
        graphs = tuple(replace(one.graph, name=name, model=model) for one, name in zip(self._passes, names))
        limits = list(self._limits)
        if self._skipped:
            limits.append(
                f"The batch had {plural(self._skipped, 'more backward pass', 'more backward passes')}, not captured."
            )
        if setup.unseen:
            limits.append(f"{setup.unseen}, so findings about gradients, optimizers and ownership are off.")
        if any(op_name(name) == COMPILED for graph in graphs for name in {node.name for node in graph.nodes}):
            limits.append("torch.compile hides the ops of compiled code; run once without it to see them.")
        if any(node.hides for graph in graphs for node in graph.nodes):
            limits.append("Reentrant checkpointing, or another custom Function, hides the ops of the modules it runs.")
        return Capture(graphs, model, limits=tuple(limits)), self._evidence(names)

    def _model(self) -> Model:
        setup, held = self._setup, {} if self._setup.unseen else self._held()
        model, tensors = self._passes[-1].graph.model, self.inventory.named()
        parameters = tuple(
            replace(
                p,
                trainable=p.trainable or p.name in self._trainable,  # it may be toggled off for one loss
                optimizers=tuple(held.get(id(tensors.get(p.name)), (None, ()))[1]),
                gradient=_gradient(self._norms.get(p.name)),
            )
            for p in model.parameters
        )
        known = setup.optimizers is not None and not setup.unseen
        return replace(
            model, parameters=parameters, optimizers=_optimizer_names(setup.optimizers or ()) if known else None
        )

    def _evidence(self, names: list[str]) -> Evidence:
        timeline, held = self._timeline, self._held()
        tree = CallTree(timeline.marks() or (), self.inventory)
        evidence = Evidence(visible=not self._setup.unseen, runs=[(run.path, run.no_grad) for run in tree.calls[1:]])
        evidence.flows = {name: one.flow for name, one in zip(names, self._passes)}
        evidence.nonzero = {name for name, norm in self._norms.items() if norm}
        evidence.reached = self._reached | set(self._norms)
        for number, how, line in timeline.lines.cuts if timeline.lines else ():
            evidence.cuts.append((tree.calls[tree.maker_of(number)[0]].path, f"{how} at {line}"))
        strangers = {(name, i): id(t) for name, one in zip(names, self._passes) for i, t in one.strangers.items()}
        evidence.optimized_leaves = {place for place, key in strangers.items() if key in held}
        for key in held.keys() - self.inventory.parameters.keys() - set(strangers.values()):
            for index in held[key][1]:
                evidence.strays.setdefault(index, []).append(shape_of(held[key][0]))
        evidence.copies = self._copies(evidence.reached - set(self.samples))
        return evidence

    def _copies(self, trained: set[str]) -> set[str]:
        """Untrained parameters that mirror trained ones under another module, as a teacher's do."""
        tensors = self.inventory.named()
        shapes = {name: shape_of(t) for name, t in tensors.items() if name in self._trainable or name in trained}
        return find_copies(shapes, trained, lambda name: sample(tensors[name]), are_alike)
