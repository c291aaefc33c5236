"""What a graph is made of. The fields are the record's format (docs/reference/formats.md)."""

from typing import Literal

from .base import Count, Shape, Value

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

    def dtype_at(self, slot: int) -> str:
        return self.dtypes[slot] if slot < len(self.dtypes) else ""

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


class StandIn(Value, frozen=True, gc=False):
    """A tensor of the batch or, if it has a `kind`, a module call that has no op in the graph."""

    name: str  # the batch's entry, or the module's path; empty for the model itself and for a module outside it
    kind: str = ""  # the module's class
    shape: Shape | None = None  # of the tensor, or of the module's output
    call: Count = 0  # into Graph.calls: the call that it ran in
    before: Count = 0  # the first node that came after it
    no_grad: bool = False  # the call ran with gradients off


class Link(Value, frozen=True, gc=False, array_like=True):
    """A value that went from one place to another without a gradient. Stand-ins are numbered on from the last node."""

    source: Count
    target: Count
    stopped: bool = False  # a detach or no_grad keeps the gradient from a source that could take it
    indirect: bool = False  # ops without a gradient lie between


class Gradless(Value, frozen=True):
    stand_ins: tuple[StandIn, ...] = ()  # in the order they ran
    links: tuple[Link, ...] = ()

    def fits(self, nodes: int, calls: int) -> bool:
        """Could it be of a graph with so many nodes and calls?"""
        ends = nodes + len(self.stand_ins)
        return all(one.before < nodes and one.call < calls for one in self.stand_ins) and all(
            max(link.source, link.target) < ends for link in self.links
        )
