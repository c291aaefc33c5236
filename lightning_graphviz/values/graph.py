"""`Graph` and `Capture`: what is read from torch once, and all else is a function of."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from . import paths
from .base import Count, Shape, Size, Value
from .errors import GraphError
from .fingerprint import digest, graph_fingerprint
from .history import History
from .measurements import Measured, Observed
from .nodes import LEAF_KINDS, Call, Gradless, Node, Region, Term
from .numbers import Numbers
from .settings import Settings
from .showable import Showable


class Parameter(Value, frozen=True, gc=False):
    name: str
    shape: Shape | None = None
    trainable: bool = True
    aliases: tuple[str, ...] = ()
    optimizers: tuple[Count, ...] = ()  # into Model.optimizers
    gradient: Size | None = None  # the largest L2 norm that a loss gave it


class Model(Value, frozen=True):
    """All that the model owns, whether or not a loss reaches it."""

    modules: tuple[tuple[str, str], ...] = ()  # path and class; empty when the model is unknown
    parameters: tuple[Parameter, ...] = ()
    optimizers: tuple[str, ...] | None = None  # None: unknown
    settings: Settings | None = None  # None: none were stored


class Finding(Value, frozen=True):
    code: str
    severity: Literal["warning", "note"]
    subjects: tuple[str, ...]  # module or parameter paths
    message: str
    places: tuple[tuple[str, Count], ...] = ()  # graph name and node
    step: Count | None = None  # at which the fault began, if that is not its capture's
    source: str = ""  # file:line
    inner_places: tuple[Count | None, ...] = ()  # for each of `places`, the op in that node's region; or empty
    details: tuple[str, ...] = ()  # short lines for its box in a picture

    def __str__(self) -> str:
        return f"[{self.code}] {self.message}"


class Graph(Value, Showable, frozen=True, dict=True):
    """One backward pass. Nodes are in the order they ran, each after its inputs."""

    nodes: tuple[Node, ...]
    name: str = "loss"
    calls: tuple[Call, ...] = (Call(),)
    storages: tuple[Count, ...] = ()  # bytes of each storage saved for backward, parameters left out
    exact: bool = True  # False for a DOT file: no argument order, dtypes or certain attributes
    model: Model = Model()
    measured: Measured | None = None  # None if no backward pass was seen
    terms: tuple[Term, ...] = ()  # in the order of the sum; empty if the loss was not split
    regions: tuple[Region, ...] = ()  # no part of the fingerprint
    gradless: Gradless = Gradless()  # the way into it from the batch, where no gradient goes
    varying: tuple[Count, ...] | None = None  # ops whose constant is data, not a setting; None if that was not measured

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {self.ops} ops, {self.leaves} leaves>"

    @cached_property
    def ops(self) -> int:
        """How many grad_fn nodes there are, other than AccumulateGrad."""
        return sum(node.kind == "op" for node in self.nodes)

    @cached_property
    def leaves(self) -> int:
        """How many leaf tensors require a gradient."""
        return sum(node.kind in LEAF_KINDS for node in self.nodes)

    @cached_property
    def fingerprint(self) -> str:
        """Equal for the same structure, whatever the seed, process or batch size."""
        return graph_fingerprint(self.nodes, self.exact)

    def call_of(self, node: Node) -> Call:
        """The module call that made an op."""
        return self.calls[node.call]

    def is_within(self, call: int, ancestor: int) -> bool:
        """Is one module call the other, or inside it?"""
        while call > ancestor:  # a call comes after its parent
            call = self.calls[call].parent
        return call == ancestor

    def consumers(self) -> list[list[int]]:
        """For each node, the nodes that take it, once for each edge."""
        consumers: list[list[int]] = [[] for _ in self.nodes]
        for index, node in enumerate(self.nodes):
            for source in node.inputs:
                if source is not None:
                    consumers[source].append(index)
        return consumers

    def ids(self) -> list[str]:
        """A name for each node, from its module, its op and its position among those."""
        counts: dict[str, int] = {}
        ids = []
        for node in self.nodes:
            place = self.call_of(node).path if node.kind == "op" else node.kind
            stem = f"{place[-200:]}/{node.name[-200:]}"
            counts[stem] = position = counts.get(stem, -1) + 1
            ids.append(f"{stem}#{position}")
        return ids

    def lint(self) -> None:
        """Raise unless the invariants that all readers rely on hold."""
        if not self.nodes or not self.calls or self.calls[0].parent:
            raise GraphError(f"graph {self.name!r} has no nodes or no root call")
        if any(call.parent >= index for index, call in enumerate(self.calls) if index):
            raise GraphError(f"a call of graph {self.name!r} comes before its parent")
        if self.measured and not self.measured.fits(len(self.nodes)):
            raise GraphError(f"the measurements of graph {self.name!r} are not those of its nodes")
        if any(max(t.nodes, default=-1) >= len(self.nodes) or len(t.inner_nodes) > len(t.nodes) for t in self.terms):
            raise GraphError(f"a term of graph {self.name!r} refers to a node that is not there")
        if not self.gradless.fits(len(self.nodes), len(self.calls)):
            raise GraphError(f"a link of graph {self.name!r} refers to something that is not there")
        if any(index >= len(self.nodes) or self.nodes[index].kind != "op" for index in self.varying or ()):
            raise GraphError(f"a varying constant of graph {self.name!r} refers to an op that is not there")
        for index, node in enumerate(self.nodes):
            if not self._is_sound(node, index):
                raise GraphError(f"node {index} of graph {self.name!r} refers to something that is not there")
        for region in self.regions:
            self.lint_region(region)

    def lint_region(self, region: Region) -> None:
        Graph(region.nodes, self.name, region.calls, self.storages).lint()
        arguments = len(self.nodes[region.node].inputs) if region.node < len(self.nodes) else None
        if (
            arguments is None
            or arguments > len(region.nodes)
            or any(n >= len(region.nodes) for _, n, _ in region.outputs)
        ):
            raise GraphError(f"a region of graph {self.name!r} refers to a node that is not there")

    def _is_sound(self, node: Node, index: int) -> bool:
        sources = [source for source in node.inputs if source is not None]
        return (
            max(sources, default=-1) < index
            and not (sources and node.kind in LEAF_KINDS)
            and len(node.slots) in (0, len(node.inputs))
            and node.call < len(self.calls)
            and max(node.saved, default=-1) < len(self.storages)
        )

    def half_inputs(self, index: int) -> list[int]:
        """The positions of an op's inputs that get their gradient in float16."""
        node, positions = self.nodes[index], []
        for position, source in enumerate(node.inputs):
            if source is not None and self.nodes[source].dtype_at(node.slot_of(position)) == "float16":
                positions.append(position)
        return positions


class Capture(Value, Showable, frozen=True, dict=True):
    """One training batch: a graph for each backward pass, the model, and what is wrong."""

    graphs: tuple[Graph, ...]
    model: Model = Model()
    findings: tuple[Finding, ...] = ()
    limits: tuple[str, ...] = ()  # what this capture could not see
    step: Count = 0
    rank: Count = 0
    observed: Observed | None = None  # None if it is not from training
    run: str = ""  # the identity of its run; empty if it is of none, or was stored without
    history: History = History()  # of its run. A run folder keeps that in a file of its own
    numbers: Numbers | None = None  # of its run's first step. A run folder keeps them in its first capture
    run_warnings: tuple[Finding, ...] = ()  # those of its run's other captures, each with its step

    def __repr__(self) -> str:
        return f"<Capture of step {self.step}: {list(self.graphs)}, {len(self.warnings)} warnings>"

    @cached_property
    def fingerprint(self) -> str:
        """Covers the graphs, what is frozen and what is in which optimizer. If one graph says all, it is that one's."""
        reached = {node.name for graph in self.graphs for node in graph.nodes if node.kind == "parameter"}
        optimizers = self.model.optimizers or ()
        facts = sorted(
            ascii((p.name, p.shape, p.trainable, sorted(optimizers[index] for index in p.optimizers)))
            for p in self.model.parameters
            if p.name not in reached or p.optimizers
        )
        parts = sorted(graph.fingerprint for graph in self.graphs) + facts
        return parts[0] if len(parts) == 1 else digest(part.encode() for part in parts).hex()

    @cached_property
    def first_lines(self) -> dict[str, str]:
        """For each module and parameter, the line at which it first made an op or was called, where that is known."""
        calls = self.observed.forward.calls if self.observed else None
        lines = {call.path: call.source for call in reversed(calls or ())}
        for graph in reversed(self.graphs):
            for node in reversed(graph.nodes):
                if node.source:
                    taken = (graph.nodes[source] for source in node.inputs if source is not None)
                    lines.update((leaf.name, node.source) for leaf in taken if leaf.kind == "parameter")
                    lines[graph.call_of(node).path] = node.source
        return {step: line for path, line in lines.items() if line for step in paths.lineage(path)}

    @property
    def is_partial(self) -> bool:
        """May a NaN or an exception have cut its batch short?"""
        return self.observed is not None and (self.observed.trouble.alarm or self.observed.trouble.cut_short)

    @property
    def is_scaled(self) -> bool:
        """Was there a gradient scaler?"""
        return self.observed is not None and self.observed.loop.scale is not None

    @property
    def warnings(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.severity == "warning")

    def graph(self, name: str | None = None) -> Graph:
        """The graph of that name, or the only one."""
        matches = [graph for graph in self.graphs if name in (None, graph.name)]
        if len(matches) != 1:
            names = ", ".join(graph.name for graph in self.graphs)
            problem = "there are several losses" if name is None else f"there is no loss {name!r}"
            raise GraphError(f"{problem}; choose one of: {names}")
        return matches[0]

    def lint(self) -> None:
        """Raise unless the invariants that all readers rely on hold."""
        sizes = {graph.name: len(graph.nodes) for graph in self.graphs}
        if not sizes or len(sizes) != len(self.graphs):
            raise GraphError("a capture needs at least one graph, and a different name for each")
        for graph in self.graphs:
            graph.lint()
        self.history.lint()
        if self.numbers:
            self.numbers.lint()
        if any(node >= sizes.get(name, 0) for finding in self.findings for name, node in finding.places):
            raise GraphError("a finding refers to a node that is not there")
        if any(len(finding.inner_places) > len(finding.places) for finding in self.findings):
            raise GraphError("a finding has an inner place without a node")
        self._lint_optimizers()
        shared = self.model.settings.modules if self.model.settings else ()
        if any(index >= len(self.model.modules) for settings in shared for index in settings.modules):
            raise GraphError("a setting refers to a module that is not there")

    def _lint_optimizers(self) -> None:
        optimizers = len(self.model.optimizers or ())
        if any(index >= optimizers for parameter in self.model.parameters for index in parameter.optimizers):
            raise GraphError("a parameter refers to an optimizer that is not there")
        if self.observed and any(foreign.optimizer >= optimizers for foreign in self.observed.loop.foreign):
            raise GraphError("an observation refers to an optimizer that is not there")


def has_nan(graphs: Iterable[Graph], *, scaled: bool) -> bool:
    """Was a loss not finite; or, without a gradient scaler, a gradient?"""
    return any(
        measured.bad_loss or (not scaled and any(gradient.norm == "non-finite" for gradient in measured.gradients))
        for measured in (graph.measured for graph in graphs)
        if measured
    )
