"""Makes a Graph of a finished walk, with all that the tape and the compiler's own records add to it."""

from msgspec.structs import replace
from torch import Tensor

from ..values.graph import Graph
from .gradless import find_gradless
from .interruptions import optional
from .inventory import Inventory
from .regions.compiled import with_compiled_regions
from .tape import Tape
from .terms.finder import FoundTerms, TermFinder
from .walk import Walk


def read_graph(
    walk: Walk, inventory: Inventory, tape: Tape | None, loss: Tensor | None, scale: float = 1.0
) -> tuple[Graph, FoundTerms]:
    """It has terms if the `loss` is one real number. `scale` is the trainer's multiplier."""
    graph, found = with_compiled_regions(walk.graph(), walk.index, inventory), FoundTerms()
    if loss is not None and type(loss.detach()) is Tensor and loss.numel() == 1 and not loss.is_complex():
        with optional("the terms of the loss"):
            finder = TermFinder(graph, walk, tape)
            found = finder.find(loss, scale)
            graph = replace(graph, terms=found.terms, varying=finder.constants_from_data() if tape else None)
    if tape:
        with optional("the edges without a gradient"):
            graph = replace(graph, gradless=find_gradless(graph, walk, tape, inventory))
    return graph, found
