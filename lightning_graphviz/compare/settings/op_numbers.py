"""The numbers of matched ops that differ, and whether data or a change of size explains each."""

from typing import NamedTuple

from ...values.base import Shape
from ...values.nodes import Node
from ...values.ops import Role, op_name, role_of
from ...values.settings import Entries
from ..pair import Pair
from .change import differing
from .sizes import Sizes


class OpChange(NamedTuple):
    old: int
    new: int
    name: str
    before: object
    after: object
    varies: bool  # from batch to batch, on either side
    follows_size: bool  # as `/ batch_size` does, in a run with another batch size


def op_changes(pair: Pair, sizes: Sizes) -> list[OpChange]:
    """In running order: the numbers of matched ops that differ, and that the structure does not cover."""
    old, new, labels = pair.old.nodes, pair.new.nodes, pair.new.labels
    old_varying, new_varying = set(pair.old.graph.varying or ()), set(pair.new.graph.varying or ())
    changes = []
    for a, b in pair.unlike:
        for name, before, after in differing(_numbers(old[a]), _numbers(new[b])):
            role = role_of(labels[b], name)
            if role is Role.SETTING:
                follows_size = sizes.account_for(before, after)
            elif role is Role.SIZE:
                follows_size = not _takes_the_same_size(pair, a, b)
            else:
                continue
            changes.append(OpChange(a, b, name, before, after, a in old_varying or b in new_varying, follows_size))
    return changes


def _numbers(node: Node) -> Entries:
    """Torch keeps a product's constant as a tensor or as an attribute, and `topk`'s k only in its result."""
    if node.constant is not None:
        return (*node.attrs, ("other", node.constant))
    dim, shape = dict(node.attrs).get("dim"), node.shape or ()
    if op_name(node.name) == "Topk" and isinstance(dim, int) and -len(shape) <= dim < len(shape):
        return (*node.attrs, ("k", shape[dim]))
    return node.attrs


def _takes_the_same_size(pair: Pair, a: int, b: int) -> bool:
    """Is the op's input as large as before, or different in no more than the batch's size?"""
    was, now = _input_shape(pair.old.nodes, a), _input_shape(pair.new.nodes, b)
    if was is None or now is None:
        return False
    if was == now:
        return True
    is_batched = len(now) > 1 and was[1:] == now[1:] and dict(pair.new.nodes[b].attrs).get("dim") not in (0, -len(now))
    return is_batched and pair.new.labels[b] == "Topk"


def _input_shape(nodes: tuple[Node, ...], op: int) -> Shape | None:
    node = nodes[op]
    if not node.inputs or (source := node.inputs[0]) is None:
        return None
    return nodes[source].shape_at(node.slot_of(0))
