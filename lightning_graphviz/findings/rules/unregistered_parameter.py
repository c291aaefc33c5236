"""`unregistered-parameter`: the loss trains a parameter that the model does not own."""

from collections.abc import Iterator
from typing import NamedTuple

from ...values import paths
from ...values.base import Shape
from ...values.graph import Capture, Graph, Model
from ...values.inferred_modules import weights
from ...values.measurements import Observed
from ...values.nodes import LEAF_KINDS
from ...values.text import listing, plural, shape_text
from ..rule import Confirmation, Needs, Rule, Spot, Suspicion
from ..wording import module_of, op_text


class _UnownedLeaf(NamedTuple):
    """The first op to take a leaf that the model does not own."""

    graph: Graph
    op: int
    shape: Shape | None
    plain_tensor: bool  # not an nn.Parameter
    optimized: bool


def _unowned_leaves(graph: Graph) -> set[int]:
    optimized = set(graph.measured.optimized_leaves if graph.measured else ())
    return {
        index
        for index, node in enumerate(graph.nodes)
        if node.kind in LEAF_KINDS and not node.name
        if node.kind == "parameter" or index in optimized
    }


def _first_uses(graph: Graph, leaves: set[int]) -> Iterator[_UnownedLeaf]:
    if not leaves:
        return
    leaf_of, unseen = weights(graph), set(leaves)
    optimized = set(graph.measured.optimized_leaves if graph.measured else ())
    for index, node in enumerate(graph.nodes):
        for leaf in (leaf_of[source] for source in node.inputs if source in leaf_of and index not in leaf_of):
            if leaf in unseen:
                unseen.remove(leaf)
                yield _UnownedLeaf(
                    graph, index, graph.nodes[leaf].shape, graph.nodes[leaf].kind == "leaf", leaf in optimized
                )


def _unregistered_suspicion(uses: list[_UnownedLeaf], *, has_second_network: bool) -> Suspicion:
    plain_tensors = uses[0].plain_tensor
    subjects = list(dict.fromkeys(path for use in uses for path in module_of(use.graph, use.op)))
    message = (
        f"The loss trains {plural(len(uses), 'tensor' if plain_tensors else 'parameter')} of shape "
        f"{listing(shape_text(use.shape) for use in uses)}, "
        f"used by {listing(op_text(use.graph, use.op) for use in uses)}, "
        "that the model does not own and a checkpoint will not hold. "
    )
    is_someones = has_second_network and not plain_tensors and all(use.optimized for use in uses)
    if is_someones:
        message += "They seem a second network's, as another optimizer holds them. Give `watch` a dict of both models."
    else:
        message += "Make layers in __init__, and keep them in nn.ModuleList or nn.ModuleDict."
    spots = list(dict.fromkeys(Spot(use.graph.name, use.op) for use in uses))
    return Suspicion(subjects, message, spots, note=plain_tensors or is_someones)


def _has_second_network(model: Model) -> bool:
    """Is there an optimizer that holds nothing of the model, beside one that does?"""
    own = {index for parameter in model.parameters for index in parameter.optimizers}
    return 0 < len(own) < len(model.optimizers or ())


def _find(capture: Capture, observed: Observed) -> Iterator[Suspicion]:
    """One for each module that uses any."""
    if observed.loop.hidden:
        return
    groups: dict[tuple[str, bool], list[_UnownedLeaf]] = {}
    for graph in capture.graphs:
        for use in _first_uses(graph, _unowned_leaves(graph)):
            pattern = paths.pattern(graph.call_of(graph.nodes[use.op]).path)
            groups.setdefault((pattern, use.plain_tensor), []).append(use)
    second = _has_second_network(capture.model)
    for uses in groups.values():
        if not (second and uses[0].plain_tensor):  # one with an optimizer of its own, as a temperature has, is meant
            yield _unregistered_suspicion(uses, has_second_network=second)


RULE = Rule("unregistered-parameter", _find, Needs.MODEL, Confirmation.PROOF)
