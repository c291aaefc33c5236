"""The changed weights of a loss's terms, and the changed constants of other ops.

A constant is a setting unless it is data, follows a size that changed, or follows a setting of its module.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from ..values import paths
from ..values.base import Shape
from ..values.fingerprint import hashes
from ..values.flat_settings import LocalChange, Weights, differing, weight_subject
from ..values.nodes import Node, Term
from ..values.ops import Role, op_name, role_of, word_for
from ..values.settings import Entries
from ..values.term_ops import SUM
from .grouping import grouped
from .pair import Pair, Side

SizeChange = tuple[int, int]  # before and after


def _resizes(was: Shape, now: Shape) -> set[SizeChange]:
    return {(a, b) for a, b in zip(was, now) if a and b and a != b}


def _counts(shape: Shape) -> Shape:
    """The numbers of samples, of tokens and so on up to that of elements, counted from either end."""
    sizes = [size or 0 for size in shape]
    return (*accumulate(sizes, mul), *accumulate(reversed(sizes), mul))


class Sizes:
    """How a pair's activations changed in size, to tell a number that followed them from one that was chosen."""

    def __init__(self, pair: Pair) -> None:
        self._pair = pair

    @cached_property
    def _shapes(self) -> set[tuple[Shape, Shape, bool]]:
        """Of the matched nodes that changed: before and after, and whether it is a parameter's."""
        old, new = self._pair.old, self._pair.new
        partners = list(self._pair.pairs.items())
        # After a Linear, only the reshapes that the core leaves out still show the batch's size.
        for a, b in self._pair.pairs.items():
            for i, j in zip(old.nodes[a].inputs, new.nodes[b].inputs):
                if i is not None and j is not None and i not in old.labels and j not in new.labels:
                    partners.append((i, j))
        shapes = set()
        for a, b in partners:
            was, now = old.nodes[a], new.nodes[b]
            if was.shapes != now.shapes and was.shape and now.shape and len(was.shape) == len(now.shape):
                shapes.add((was.shape, now.shape, now.kind == "parameter"))
        return shapes

    @cached_property
    def of_data(self) -> set[SizeChange]:
        """Those of the batch's size or a sequence's length: any that no parameter's shape explains."""
        of_parameters = {size for was, now, is_parameter in self._shapes if is_parameter for size in _resizes(was, now)}
        return {size for was, now, _ in self._shapes for size in _resizes(was, now)} - of_parameters

    @cached_property
    def _all(self) -> set[SizeChange]:
        return {size for was, now, _ in self._shapes for size in _resizes((*was, *_counts(was)), (*now, *_counts(now)))}

    def account_for(self, before: object, after: object) -> bool:
        """Is the number a size, as in `/ batch_size` and `/ sqrt(width)`, or does it go with one of the data?"""
        if not isinstance(before, (int, float)) or not isinstance(after, (int, float)) or not before or not after:
            return False
        for power in (1, -1, 2, -2, -4):  # attention may scale both queries and keys, each by a fourth root
            a, b = _power(before, power), _power(after, power)
            if any(_close(a, was - less) and _close(b, now - less) for was, now in self._all for less in (0, 1)):
                return True
            if abs(power) == 1 and any(_close(a * now, b * was) for was, now in self.of_data):
                return True
        return False


def _power(number: float, power: int) -> float:
    """Without the OverflowError of `**`."""
    size = abs(number) if power > 0 else 1 / abs(number)
    return math.prod([size] * abs(power))


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)


class OpChange(NamedTuple):
    new: int  # the op
    name: str
    before: object
    after: object
    follows_size: bool  # as `/ batch_size` does, in a run with another batch size


def _op_changes(pair: Pair, sizes: Sizes) -> Iterator[OpChange]:
    """The numbers of matched ops that differ, that the structure does not cover, and that stay from batch to batch."""
    old_varying, new_varying = set(pair.old.graph.varying or ()), set(pair.new.graph.varying or ())
    for a, b in pair.unlike:
        if a in old_varying or b in new_varying:
            continue
        for name, before, after in differing(_numbers(pair.old.nodes[a]), _numbers(pair.new.nodes[b])):
            role = role_of(pair.new.labels[b], name)
            if role is Role.SETTING:
                yield OpChange(b, name, before, after, follows_size=sizes.account_for(before, after))
            elif role is Role.SIZE:
                yield OpChange(b, name, before, after, follows_size=not _takes_the_same_size(pair, a, b))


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


def constant_changes(
    pairs: Sequence[Pair], of_modules: Sequence[LocalChange]
) -> tuple[list[LocalChange], list[LocalChange]]:
    """Those that a side measured to be settings, and those that may be data for all we know."""
    by_module = grouped((change.path, change) for change in of_modules)
    settings: list[LocalChange] = []
    unmeasured: list[LocalChange] = []
    for pair in pairs:
        for change, ops in _Constants(pair, by_module, f" in {pair.title}" if len(pairs) > 1 else "").changes():
            old_ops = [pair.back[op] for op in ops]
            if _is_measured(pair.old, old_ops) or _is_measured(pair.new, ops):
                settings.append(change)
            else:
                unmeasured.append(change)
    return settings, unmeasured


def _is_measured(side: Side, ops: Sequence[int]) -> bool:
    return side.graph.varying is not None and side.region_of.keys().isdisjoint(ops)


class _Constants:
    def __init__(self, pair: Pair, by_module: dict[str, list[LocalChange]], loss: str) -> None:
        self._pair, self._by_module, self._loss = pair, by_module, loss
        self._sizes = Sizes(pair)
        self._old_weights, self._new_weights = Weights(pair.old.graph), Weights(pair.new.graph)

    def changes(self) -> Iterator[tuple[LocalChange, list[int]]]:
        """Each with the new ops that have the number."""
        steady = list(_op_changes(self._pair, self._sizes))
        in_weights: set[int] = set()
        for was, now in self._reweighted():
            above = self._new_weights.ops_above(now)
            factors = [change for change in steady if change.new in above]
            if self._is_chosen(was, now, factors):
                in_weights.update(change.new for change in factors)
                if not factors or not all(map(self._follows_its_module, factors)):
                    weight = LocalChange("", "", weight_subject(now.name) + self._loss, was.weight, now.weight)
                    yield weight, [change.new for change in factors]
        chosen = []
        for change in steady:
            is_weight = change.new in in_weights or self._weighs_another_term(change.new)
            if not (is_weight or change.follows_size or self._follows_its_module(change)):
                chosen.append(change)
        yield from self._of_ops(chosen)

    def _weighs_another_term(self, op: int) -> bool:
        """Where one term gave way to another, their weights may be matched and are not the same setting."""
        new = self._pair.new
        return new.term_of.get(op) == SUM and not any(source in self._pair.back for source in new.inputs(op))

    def _reweighted(self) -> Iterator[tuple[Term, Term]]:
        """A term's partner has its last op, or else its name. Where ops are alike, the name leaves less doubt."""
        old, pairs = self._pair.old.graph.terms, self._pair.pairs
        by_name = {term.name: term for term in old}
        by_node = {pairs[node]: term for term in old for node in term.nodes if node in pairs}
        for now in self._pair.new.graph.terms:
            named = by_name.get(now.name)
            was = next((by_node[node] for node in now.nodes if node in by_node), named)
            if was and _differ(was, now) and (named is None or _differ(named, now)):
                yield was, now

    def _is_chosen(self, was: Term, now: Term, factors: Sequence[OpChange]) -> bool:
        """With no changed factor, one was added or removed; or a mean is of more terms, or of more turns."""
        if not all(
            side.nodes[term.nodes[0]].shapes
            for side, term in ((self._pair.old, was), (self._pair.new, now))
            if term.nodes
        ):
            return False  # older torch shows no constants, so a weight may as well be data
        if self._old_weights.is_data(was) or self._new_weights.is_data(now):
            return False
        if factors:
            return not any(change.follows_size for change in factors)
        old, new = self._pair.old.graph, self._pair.new.graph
        if old.varying is None and not self._new_weights.ops_above(now).isdisjoint(new.varying or ()):
            return False  # a side that did not measure has a count of tokens in its weight
        if new.varying is None and not self._old_weights.ops_above(was).isdisjoint(old.varying or ()):
            return False
        before, after = was.weight or 0.0, now.weight or 0.0
        is_alike = len(was.nodes) == len(now.nodes) and abs(before) != abs(after)  # a sign is an op of its own
        return is_alike and not self._sizes.account_for(before, after)

    def _follows_its_module(self, change: OpChange) -> bool:
        """It has a setting's values; or its module has no parts, as a dropout or a smoothed cross entropy."""
        path = self._pair.new.path(change.new)
        settings = (setting for module in (*paths.lineage(path), "") for setting in self._by_module.get(module, ()))
        if any(setting.values == (change.before, change.after) for setting in settings):
            return True
        return bool(path) and path in self._by_module and path not in self._containers

    @cached_property
    def _containers(self) -> set[str]:
        return {paths.parent(call.path) for call in self._pair.new.graph.calls if call.path}

    def _of_ops(self, changes: Sequence[OpChange]) -> Iterator[tuple[LocalChange, list[int]]]:
        new = self._pair.new
        by_values = grouped(((one.name, one.before, one.after), one.new) for one in changes)
        for one in changes:
            # Ops that can change places may be matched crosswise, and then each seems to have the other's number.
            mirrors = by_values.get((one.name, one.after, one.before), ())
            if not any(self._contexts[one.new] == self._contexts[mirror] for mirror in mirrors):
                place, word = new.path(one.new) or self._pair.title, word_for(new.labels[one.new], one.name)
                yield LocalChange(place, new.title(one.new), word, one.before, one.after), [one.new]

    @cached_property
    def _contexts(self) -> dict[int, bytes]:
        """Equal for ops that neither their inputs nor their uses tell apart."""
        side = self._pair.new
        edges = {index: side.core.edges(index) for index in side.labels}
        return hashes(edges, lambda index: side.labels[index] if edges[index] else side.nodes[index].name).context


def _differ(was: Term, now: Term) -> bool:
    return was.weight is not None and now.weight is not None and not math.isclose(was.weight, now.weight, rel_tol=1e-7)
