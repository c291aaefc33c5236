"""The values in the middle: what is read from torch once, and all else is a function of.

They are frozen and hold nothing of torch. Their fields are the record's format (docs/format.md).
The methods that draw, save or fingerprint import their workers late, as those import this file.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal

from . import paths
from .base import Count, Shape, Size, Value
from .errors import GraphError
from .gradless import Gradless
from .measurements import Measured, Observed
from .stored_settings import Settings

Scalar = bool | int | float | str | None
Attrs = tuple[tuple[str, Scalar | tuple[Scalar, ...]], ...]
Kind = Literal["op", "parameter", "leaf", "output", "base", "input"]

LEAF_KINDS = ("parameter", "leaf")


class Node(Value, frozen=True, gc=False):
    """An op, or a tensor at the graph's rim.

    A `parameter` or other `leaf` requires a gradient, and stands for its AccumulateGrad too.
    An `output` has its grad_fn as its first input and, if it is a view, its `base` as the second.
    An `input` is an argument of a region; or, in a picture, a tensor of the batch, a module that left no op,
    or what feeds the one module shown.
    """

    kind: Kind
    name: str = ""
    inputs: tuple[Count | None, ...] = ()  # earlier nodes, in argument order; None carries no gradient
    slots: tuple[Count, ...] = ()  # which output of each input; empty when all are the first
    shapes: tuple[Shape | None, ...] = ()  # one for each output
    dtypes: tuple[str, ...] = ()
    attrs: Attrs = ()
    call: Count = 0  # into Graph.calls
    saved: tuple[Count, ...] = ()  # into Graph.storages
    aliases: tuple[str, ...] = ()  # the other names of a tied parameter
    hides: tuple[str, ...] = ()  # modules that ran inside this op, out of autograd's sight
    source: str = ""  # file:line
    constant: float | Literal["nan", "inf", "-inf"] | None = None  # a product's or quotient's side without a gradient

    @property
    def shape(self) -> Shape | None:
        return self.shapes[0] if self.shapes else None

    def shape_at(self, slot: int) -> Shape | None:
        """Of one of its outputs, if that is known."""
        return self.shapes[slot] if slot < len(self.shapes) else None

    def slot_of(self, argument: int) -> int:
        """Which output of its input an argument takes."""
        return self.slots[argument] if self.slots else 0


class Call(Value, frozen=True, gc=False):
    """One call of a module. Call 0 is the step itself."""

    path: str = ""
    kind: str = ""
    parent: Count = 0
    rate: float | None = None  # of a dropout module
    region: str = ""  # "compiled" or "checkpointed", once regions are spliced in

    @property
    def is_only_region(self) -> bool:
        """It is no module's call, but a region within the module of its path."""
        return bool(self.region) and not self.kind


class Region(Value, frozen=True):
    """The ops that one node hides, as they were recovered. `values/regions.py` puts them in its place."""

    node: Count  # into Graph.nodes
    nodes: tuple[Node, ...]  # they begin with an `input` for each of that node's inputs
    calls: tuple[Call, ...] = (Call(),)  # call 0 is whatever ran the region
    outputs: tuple[tuple[Count, Count, Count], ...] = ()  # that node's output, and the inner node and output that it is
    maybe_shifted: tuple[Count, ...] = ()  # ops to whose result something without a gradient may be added unseen


class Term(Value, frozen=True):
    """One of the things that a loss sums: the loss has `weight * value` of it."""

    name: str  # unique in its loss
    weight: float | None = 1.0  # None: unknown, or not the same in all turns of a loop
    value: float | Literal["non-finite"] | None = None  # None: unknown
    nodes: tuple[Count, ...] = ()  # its last op, in each turn of a loop; none if it has no graph
    trains: tuple[str, ...] = ()  # the fewest paths that cover the parameters that it reaches
    share: float | None = None  # its part, from 0 to 1, of the gradient's size where it meets other terms
    met_at: str = ""  # where that is, such as "the output of encoder"
    source: str = ""  # file:line
    cut: str | None = None  # if it was computed from the model and trains nothing: by what, such as "detach", or ""
    inner_nodes: tuple[Count | None, ...] = ()  # for each of `nodes`, the op in its region; or empty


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


class Graph(Value, frozen=True, dict=True):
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
        from .fingerprint import graph_fingerprint

        return graph_fingerprint(self)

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

    def save(self, path: str | os.PathLike[str], **view: Any) -> None:
        """Write .json, .dot, .svg, .png or .pdf. Pictures take the options of docs/pictures.md."""
        Capture((self,), self.model).save(path, **view)

    def _repr_svg_(self) -> str:
        from ..picture import draw

        return draw(self, ["svg"])["svg"].decode()


class Capture(Value, frozen=True, dict=True):
    """One training batch: a graph for each backward pass, the model, and what is wrong."""

    graphs: tuple[Graph, ...]
    model: Model = Model()
    findings: tuple[Finding, ...] = ()
    limits: tuple[str, ...] = ()  # what this capture could not see
    step: Count = 0
    rank: Count = 0
    observed: Observed | None = None  # None if it is not from training, or from the first release
    run: str = ""  # the identity of its run; empty if it is of none, or was stored without

    def __repr__(self) -> str:
        return f"<Capture of step {self.step}: {list(self.graphs)}, {len(self.warnings)} warnings>"

    @cached_property
    def fingerprint(self) -> str:
        """Covers the graphs, and also what is frozen and what is in which optimizer."""
        from .fingerprint import capture_fingerprint

        return capture_fingerprint(self)

    @cached_property
    def first_lines(self) -> dict[str, str]:
        """For each module and parameter, the line at which it first made an op or was called, where that is known."""
        calls = self.observed.module_calls if self.observed else None
        lines = {call.path: call.source for call in reversed(calls or ())}
        for graph in reversed(self.graphs):
            for node in reversed(graph.nodes):
                if node.source:
                    taken = (graph.nodes[source] for source in node.inputs if source is not None)
                    lines.update((leaf.name, node.source) for leaf in taken if leaf.kind == "parameter")
                    lines[graph.call_of(node).path] = node.source
        return {step: line for path, line in lines.items() if line for step in paths.lineage(path)}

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
        if self.observed and any(foreign.optimizer >= optimizers for foreign in self.observed.foreign):
            raise GraphError("an observation refers to an optimizer that is not there")

    def save(self, path: str | os.PathLike[str], *, loss: str | None = None, **view: Any) -> None:
        """As `Graph.save`, with findings marked. `loss` names the graph to draw, if there are several."""
        from ..outputs.save import save

        save(self, os.fspath(path), loss, view)

    def _repr_svg_(self) -> str | None:
        from ..picture import draw

        if len(self.graphs) > 1:
            return None
        return draw(self.graphs[0], ["svg"], findings=self.findings)["svg"].decode()

    def _repr_html_(self) -> str:
        from ..outputs.notebook import capture_html

        return capture_html(self)


def has_nan(graphs: Iterable[Graph], *, scaled: bool) -> bool:
    """Was a loss not finite; or, without a gradient scaler, a gradient?"""
    return any(
        measured.bad_loss or (not scaled and any(gradient.norm == "non-finite" for gradient in measured.gradients))
        for measured in (graph.measured for graph in graphs)
        if measured
    )
