"""The changed weights of a loss's terms, and the changed constants of other ops."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from ...values import paths
from ...values.fingerprint import hashes
from ...values.flat_settings import Weights, weight_subject
from ...values.nodes import Term
from ...values.ops import word_for
from ...values.term_ops import SUM
from ..grouping import grouped
from ..pair import Pair
from .change import Found
from .op_numbers import OpChange, op_changes
from .sizes import Sizes


class ConstantChanges(NamedTuple):
    """Those that nothing shows to be data."""

    settings: list[Found]  # a side measured that they stay the same from batch to batch
    unmeasured: list[Found]


def constant_changes(pairs: Sequence[Pair], of_modules: Sequence[Found]) -> ConstantChanges:
    """A constant that follows from a changed setting of its module is left to that."""
    by_module = grouped((change.path, change) for change in of_modules)
    found = ConstantChanges([], [])
    for pair in pairs:
        changes = _Constants(pair, by_module, f" in {pair.title}" if len(pairs) > 1 else "").changes()
        if pair.old.graph.varying is None and pair.new.graph.varying is None:
            found.unmeasured.extend(changes)
        else:
            found.settings.extend(changes)
    return found


class _Constants:
    def __init__(self, pair: Pair, by_module: dict[str, list[Found]], loss: str) -> None:
        self._pair, self._by_module, self._loss = pair, by_module, loss
        self._sizes = Sizes(pair)
        self._old_weights, self._new_weights = Weights(pair.old.graph), Weights(pair.new.graph)

    def changes(self) -> Iterator[Found]:
        steady = [change for change in op_changes(self._pair, self._sizes) if not change.varies]
        in_weights: set[int] = set()
        for was, now in self._reweighted():
            above = self._new_weights.ops_above(now)
            factors = [change for change in steady if change.new in above]
            if self._is_chosen(was, now, factors):
                in_weights.update(change.new for change in factors)
                if not factors or not all(map(self._follows_its_module, factors)):
                    yield Found("", "", weight_subject(now.name) + self._loss, was.weight, now.weight)
        chosen = [change for change in steady if not change.follows_size and change.new not in in_weights]
        chosen = [change for change in chosen if not self._weighs_another_term(change.new)]
        yield from self._of_ops([change for change in chosen if not self._follows_its_module(change)])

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

    def _of_ops(self, changes: Sequence[OpChange]) -> Iterator[Found]:
        new = self._pair.new
        by_values = grouped(((one.name, one.before, one.after), one.new) for one in changes)
        for one in changes:
            # Ops that can change places may be matched crosswise, and then each seems to have the other's number.
            mirrors = by_values.get((one.name, one.after, one.before), ())
            if not any(self._contexts[one.new] == self._contexts[mirror] for mirror in mirrors):
                place, word = new.path(one.new) or self._pair.title, word_for(new.labels[one.new], one.name)
                yield Found(place, new.title(one.new), word, one.before, one.after)

    @cached_property
    def _contexts(self) -> dict[int, bytes]:
        """Equal for ops that neither their inputs nor their uses tell apart."""
        side = self._pair.new
        edges = {index: side.core.edges(index) for index in side.labels}
        return hashes(edges, lambda index: side.labels[index] if edges[index] else side.nodes[index].name).context


def _differ(was: Term, now: Term) -> bool:
    return was.weight is not None and now.weight is not None and not math.isclose(was.weight, now.weight, rel_tol=1e-7)
