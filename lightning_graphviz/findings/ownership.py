"""Parameters that the model, the optimizers and the graph do not agree on."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..values import paths
from ..values.base import Shape
from ..values.graph import LEAF_KINDS, Capture, Graph, Parameter
from ..values.inferred_modules import weights
from ..values.text import listing, plural, shape_text
from .evidence import Evidence, Place, Suspicion, suspect
from .wording import Modules, module_of, op_text


class _Unoptimized:
    """Parameters that get a gradient and are in no optimizer."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self._by_shape: dict[Shape | None, list[str]] = {}
        self._shapes_by_rank: dict[int, set[Shape | None]] = {}
        for p in parameters:
            if p.trainable and p.gradient is not None and not p.optimizers:
                self._by_shape.setdefault(p.shape, []).append(p.name)
                self._shapes_by_rank.setdefault(len(p.shape or ()), set()).add(p.shape)

    def take_replacements(self, old_shapes: list[Shape | None]) -> list[str]:
        """A replaced layer mostly keeps its shapes, or at least their ranks."""
        shapes = set(old_shapes)
        if any(len(self._by_shape.get(shape, ())) != count for shape, count in Counter(old_shapes).items()):
            shapes = {like for shape in shapes for like in self._shapes_by_rank.pop(len(shape or ()), ())}
        return [name for shape in shapes for name in self._by_shape.pop(shape, ())]

    def rest(self) -> set[str]:
        return {name for names in self._by_shape.values() for name in names}


def optimizers(capture: Capture, evidence: Evidence) -> Iterator[Suspicion]:
    """`stale-optimizer` and `not-optimized`. The first is a cause of the second, so it takes its parameters."""
    model = capture.model
    if not evidence.visible or not model.optimizers:
        return
    modules, unoptimized = Modules(model), _Unoptimized(model.parameters)
    for index, shapes in evidence.strays.items():
        subjects = modules.holding(unoptimized.take_replacements(shapes))
        message = f"{model.optimizers[index]} holds {plural(len(shapes), 'parameter')} that the model does not have"
        if subjects:
            message += (
                f", while {paths.summary(subjects)} is in no optimizer: it was replaced after the optimizer was made"
            )
        message += ". Make the optimizer after the last change to the model."
        yield suspect("stale-optimizer", subjects, message, note=not subjects)
    if subjects := modules.holding(unoptimized.rest() - evidence.updated - evidence.copies):
        message = (
            f"{paths.summary(subjects)} gets a gradient but is in no optimizer, so it never changes. "
            "Give its parameters to an optimizer, or freeze it with requires_grad_(False)."
        )
        yield suspect("not-optimized", subjects, message, batches=1)


class _Use(NamedTuple):
    """The first op to take a leaf that the model does not own."""

    graph: Graph
    op: int
    shape: Shape | None
    plain_tensor: bool  # not an nn.Parameter


def _unowned_leaves(graph: Graph, evidence: Evidence) -> set[int]:
    return {
        index
        for index, node in enumerate(graph.nodes)
        if node.kind in LEAF_KINDS and not node.name
        if node.kind == "parameter" or (graph.name, index) in evidence.optimized_leaves
    }


def _first_uses(graph: Graph, leaves: set[int]) -> Iterator[_Use]:
    if not leaves:
        return
    leaf_of, unseen = weights(graph), set(leaves)
    for index, node in enumerate(graph.nodes):
        for leaf in (leaf_of[source] for source in node.inputs if source in leaf_of and index not in leaf_of):
            if leaf in unseen:
                unseen.remove(leaf)
                yield _Use(graph, index, graph.nodes[leaf].shape, graph.nodes[leaf].kind == "leaf")


def _unregistered_suspicion(uses: list[_Use]) -> Suspicion:
    plain_tensors = uses[0].plain_tensor
    subjects = list(dict.fromkeys(path for use in uses for path in module_of(use.graph, use.op)))
    message = (
        f"The loss trains {plural(len(uses), 'tensor' if plain_tensors else 'parameter')} of shape "
        f"{listing(shape_text(use.shape) for use in uses)}, "
        f"used by {listing(op_text(use.graph, use.op) for use in uses)}, "
        "that the model does not own and a checkpoint will not hold. "
        "Make layers in __init__, and keep them in nn.ModuleList or nn.ModuleDict."
    )
    places = dict.fromkeys(Place(use.graph.name, use.op) for use in uses)
    return suspect("unregistered-parameter", subjects, message, note=plain_tensors, places=places)


def unregistered(capture: Capture, evidence: Evidence) -> Iterator[Suspicion]:
    """`unregistered-parameter`: one for each module that uses any."""
    if not evidence.visible:
        return
    groups: dict[tuple[str, bool], list[_Use]] = {}
    for graph in capture.graphs:
        for use in _first_uses(graph, _unowned_leaves(graph, evidence)):
            pattern = paths.pattern(graph.call_of(graph.nodes[use.op]).path)
            groups.setdefault((pattern, use.plain_tensor), []).append(use)
    yield from map(_unregistered_suspicion, groups.values())
