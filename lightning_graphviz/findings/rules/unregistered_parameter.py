"""`unregistered-parameter`: the loss trains a parameter that the model does not own."""

from collections.abc import Iterator

from ...values import paths
from ...values.inferred_modules import weights
from ...values.text import listing, plural, shape_text
from ..case import Case, modules_of
from ..lookup import Loss, Op
from ..rule import Needs, Rule, Suspicion

_ADVICE = "Make layers in __init__, and keep them in nn.ModuleList or nn.ModuleDict."
_SECOND_NETWORK = "They seem a second network's, as another optimizer holds them. Give `watch` a dict of both models."


def _first_takers(loss: Loss) -> Iterator[tuple[Op, Op]]:
    """Each leaf that is trained and that the model does not own, with the first op to take it."""
    unseen = {at for at, node in enumerate(loss.nodes) if node.kind == "parameter" and not node.name}
    unseen.update(at for at in loss.measured.optimized_leaves if not loss.nodes[at].name)
    if not unseen:
        return
    leaf_of = weights(loss.graph)
    for at, node in enumerate(loss.nodes):
        for leaf in (leaf_of[source] for source in node.inputs if source in leaf_of and at not in leaf_of):
            if leaf in unseen:
                unseen.remove(leaf)
                yield loss.op(leaf), loss.op(at)


def _find(case: Case) -> Iterator[Suspicion]:
    """One for each module that uses any."""
    if case.observed.loop.hidden:
        return
    groups: dict[tuple[str, bool], dict[Op, Op]] = {}
    for loss in case.losses:
        for leaf, taker in _first_takers(loss):
            groups.setdefault((paths.pattern(taker.path), leaf.node.kind == "leaf"), {})[leaf] = taker
    own_optimizers = {index for parameter in case.model.parameters for index in parameter.optimizers}
    has_other_optimizer = 0 < len(own_optimizers) < len(case.model.optimizers or ())
    for (_, is_plain_tensor), takers in groups.items():
        if has_other_optimizer and is_plain_tensor:  # one with an optimizer of its own, as a temperature has, is meant
            continue
        is_someones = has_other_optimizer and all(leaf.at in leaf.loss.measured.optimized_leaves for leaf in takers)
        ops = list(dict.fromkeys(takers.values()))
        message = (
            f"The loss trains {plural(len(takers), 'tensor' if is_plain_tensor else 'parameter')} of shape "
            f"{listing(shape_text(leaf.shape) for leaf in takers)}, used by {listing(map(str, ops))}, that the model "
            f"does not own and a checkpoint will not hold. {_SECOND_NETWORK if is_someones else _ADVICE}"
        )
        yield Suspicion(modules_of(ops), message, ops, note=is_plain_tensor or is_someones)


RULE = Rule("unregistered-parameter", _find, Needs.MODEL)
