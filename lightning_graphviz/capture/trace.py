"""`trace` and `record`: the graph of a tensor, without any training loop."""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace
from torch import Tensor, nn

from ..values.errors import GraphError
from ..values.graph import Graph
from . import private
from .containers import find_tensors
from .edges import edge_of, require_gradient
from .gradless import find_gradless
from .interruptions import optional
from .inventory import Inventory
from .mode import own_work, this_thread
from .regions.compiled import with_compiled_regions
from .settings.modules import read_model
from .tape import Tape
from .terms.finder import FoundTerms, TermFinder, with_inner_terms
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


def require_tensors(outputs: object) -> list[tuple[str, Tensor]]:
    if named := find_tensors(outputs):
        return named
    raise GraphError(
        f"there is no tensor in the {type(outputs).__name__} given. Pass the loss, or tensors in tuples, lists or "
        "dicts. The usual causes: item() or numpy() made it a plain number, or the step returned nothing."
    )


def require_module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise GraphError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    return model


def _trace(outputs: object, model: nn.Module | None, tape: Tape | None) -> Graph:
    named = require_tensors(outputs)
    tensors = [tensor for _, tensor in named]
    require_gradient(tensors)
    bases = [private.view_base(tensor) for tensor in tensors]
    every = {id(tensor): tensor for tensor in (*tensors, *bases) if tensor is not None}
    edges = {key: edge_of(tensor) for key, tensor in every.items()}
    inventory = Inventory(model)
    walk = Walk(inventory, tape)
    walk.add_ops([fn for fn, _ in edges.values()])
    names = {id(tensor): name for name, tensor in named}
    added: dict[int, int] = {}
    for tensor, base in zip(tensors, bases):
        if base is not None and id(base) not in added:
            key = id(base)
            added[key] = walk.add_output(names.get(key, ""), base, edges[key], "output" if key in names else "base")
        if (key := id(tensor)) not in added:
            added[key] = walk.add_output(names[key], tensor, edges[key], base=added.get(id(base)))
    graph, _ = read_graph(walk, inventory, tape, tensors[0] if tape and len(tensors) == 1 else None)
    if model is not None:
        graph = replace(graph, model=replace(graph.model, settings=read_model(inventory)))
    return with_inner_terms(graph)


def trace(outputs: object, model: nn.Module | None = None) -> Graph:
    """The autograd graph of a tensor, or of tensors in tuples, lists and dicts.

    `model` gives parameters their names. To know each op's module too, use `record`.
    """
    return _trace(outputs, None if model is None else require_module(model), None)


class Recording:
    """What `record` has taped."""

    def __init__(self, model: nn.Module, tape: Tape) -> None:
        self._model = model
        self._tape = tape

    def trace(self, outputs: object) -> Graph:
        """As `trace`, with the module call and the line that made each op, and the terms of a loss."""
        return own_work(_trace, outputs, self._model, self._tape if self._tape.is_whole else None)


@contextmanager
def record(model: nn.Module, *, source_lines: bool = False) -> Iterator[Recording]:
    """Note which module and which line make each op while the block runs. `source_lines` has no effect."""
    require_module(model)
    this_thread.mode.begin_afresh()
    tape = Tape()
    try:
        tape.spare(lambda: model)
        yield Recording(model, tape)
    finally:
        tape.stop()
        this_thread.mode.leave()
