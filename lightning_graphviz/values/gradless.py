"""The way into a graph that autograd does not show: from the batch, through modules that left no op in it."""

from .base import Count, Shape, Value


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
