"""What was seen around a capture, beyond its graphs, and what a rule makes of it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..values.base import Shape
from ..values.graph import Finding

Flow = dict[int, list[float | None]]  # for each op, the size of the gradient that it sent to each input

LOSS = "the loss"  # as a holder of old graphs
FEW_BATCHES = 5  # something that depends on the data must be seen in this many before it is believed


@dataclass
class Evidence:
    """Parameters and modules go by name. Nothing here is stored: the findings are."""

    batches: int = 1
    whole: bool = True  # did the captured batch run to its end?
    visible: bool = True  # can gradients and optimizers be seen truly?
    scaled: bool = False  # is there a gradient scaler?
    ddp_fails: bool = False  # does DDP fail on a parameter that gets no gradient?
    reran_old_graph: bool = False  # did a backward pass fail on an earlier batch's graph?
    runs: list[tuple[str, bool]] = field(default_factory=list)  # module calls in order; under no_grad?
    cuts: list[tuple[str, str]] = field(default_factory=list)  # the module before a cut; how and where
    flows: dict[str, Flow] = field(default_factory=dict)  # by graph
    reached: set[str] = field(default_factory=set)  # by a loss, in any batch
    nonzero: set[str] = field(default_factory=set)  # got such a gradient, in any batch
    copies: set[str] = field(default_factory=set)  # have the values of a parameter that is reached
    updated: set[str] = field(default_factory=set)  # changed, though in no optimizer
    stepped: set[int] = field(default_factory=set)  # optimizers
    strays: dict[int, list[Shape | None]] = field(default_factory=dict)  # held by an optimizer alone
    optimized_leaves: set[tuple[str, int]] = field(default_factory=set)  # graph and node; not the model's
    growth: dict[str, list[int]] = field(default_factory=dict)  # old ops that a holder keeps, by batch


class Place(NamedTuple):
    graph: str
    node: int


class Suspicion(NamedTuple):
    """A finding, and how many batches must bear it out. At 0 it is certain; otherwise it waits."""

    finding: Finding
    batches: int


def suspect(
    code: str,
    subjects: list[str],
    message: str,
    *,
    batches: int = 0,
    note: bool = False,
    places: Iterable[Place] = (),
) -> Suspicion:
    severity: Literal["note", "warning"] = "note" if note else "warning"
    pairs = tuple((place.graph, place.node) for place in places)
    return Suspicion(Finding(code, severity, tuple(subjects), message, pairs), batches)
