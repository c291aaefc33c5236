"""Splits a loss into what it sums: through sums, stacks, constant factors, and plain, masked or weighted means."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...values import paths
from ...values.base import numel
from ...values.graph import Graph
from ...values.nodes import Node
from ...values.ops import CAST, RESHAPES, op_name

_PASSING = RESHAPES - {"Expand"} | {CAST, "Squeeze", "Unsqueeze"}
_SUMS = frozenset({"Add", "Sub", "Rsub"})
# With one input that has a gradient, these weigh, pick or add up its elements.
_WEIGHING = frozenset({"Mul", "Div", "Index", "MaskedSelect", "MaskedFill", "Where", "Slice", "Sum", "Mean"})
_LONGEST_SMOOTHING = 10  # ops of torch's, from the log-probabilities to their weighted mean


class Factor(NamedTuple):
    size: float
    is_count: bool = False  # of tokens or the like. It is part of a term's value, and not of its weight


@dataclass(eq=False)
class LossPart:
    """A node that the loss is linear in."""

    node: int
    weight: float = 1.0
    scale: float = 1.0  # the weight, with the counts
    parent: LossPart | None = None  # that it is a part of
    position: int = 0  # among the inputs of that
    reduction: LossPart | None = None  # that makes one number of its many
    factor: float = 1.0  # by which its parent multiplies its weight
    is_weighed: bool = False  # that factor is a number in a product, which may change from step to step
    parts: list[LossPart] = field(default_factory=list)


class Split(NamedTuple):
    terms: list[LossPart]
    with_constants: list[LossPart]  # the additions that were split and have an addend without a graph
    nodes: set[int]  # of the terms, and of all that weighs and sums them


class Known(NamedTuple):
    """What the graph alone does not tell of a node."""

    factor: Callable[[int], Factor | None]  # of a product or a quotient with one number that has no gradient
    is_named: Callable[[LossPart], bool] = lambda _: False
    is_in_functional: Callable[[int], bool] = lambda _: False
    elements: Callable[[int], int | None] = lambda _: None  # for where torch shows no shapes
    site: Callable[[int], object] = lambda _: None  # the same for the turns of a loop


def factors_of_sum(node: Node) -> list[float]:
    """By which it multiplies each input."""
    alpha = dict(node.attrs).get("alpha", 1)
    scale = float(alpha) if isinstance(alpha, (int, float)) else 1.0
    return {"Add": [1.0, scale], "Sub": [1.0, -scale], "Rsub": [-scale, 1.0]}[op_name(node.name)]


class Splitter:
    def __init__(self, graph: Graph, known: Known) -> None:
        self._graph, self._known = graph, known
        self._uses = [len(consumers) for consumers in graph.consumers()]

    def split(self, root: int | None = None) -> Split:
        """The loss, or the part of it at `root`."""
        loss = self._graph.nodes[-1].inputs[0] if root is None else root
        if loss is None:
            return Split([], [], set())
        every = [LossPart(loss)]
        for part in every:
            part.parts = self._parts_of(part) if self._may_open(part.node) else []
            every += part.parts
        self._keep_unsplit(every)
        split, pending = Split([], [], set()), [every[0]]
        while pending:
            part = pending.pop()
            pending += reversed(part.parts)
            split.nodes.add(part.node)
            if not part.parts:
                split.terms.append(part)
            elif self._has_graphless_addend(part):
                split.with_constants.append(part)
        return split

    def _name(self, index: int) -> str:
        node = self._graph.nodes[index]
        return op_name(node.name) if node.kind == "op" else ""

    def _elements(self, index: int) -> int:
        shape = self._graph.nodes[index].shape
        return self._known.elements(index) or 1 if shape is None else numel(shape)

    def _may_open(self, index: int) -> bool:
        if self._uses[index] != 1 or self._known.is_in_functional(index):
            return False
        return not self._is_smoothed_cross_entropy(index)

    def _is_smoothed_cross_entropy(self, index: int) -> bool:
        """For where there is no tape: torch adds a share of the likelihood to a share of the mean log-probability."""
        sources = [source for source in self._graph.nodes[index].inputs if source is not None]
        if self._name(index) != "Add" or len(sources) != 2:
            return False
        likelihood, smoothing = (self._chain_from(source) for source in sources)
        names = [self._name(node) for node in likelihood]
        return (
            names == ["Mul", "NllLoss", "LogSoftmax"]
            and smoothing[-1] == likelihood[-1]
            and self._name(smoothing[0]) == "Mul"
        )

    def _chain_from(self, index: int) -> list[int]:
        """Back through first inputs, up to a LogSoftmax."""
        chain = [index]
        while len(chain) < _LONGEST_SMOOTHING and self._name(chain[-1]) not in ("LogSoftmax", ""):
            if (below := self._graph.nodes[chain[-1]].inputs[0]) is None:
                break
            chain.append(below)
        return chain

    def _has_graphless_addend(self, part: LossPart) -> bool:
        name = self._name(part.node)
        if name in _SUMS:
            return len(part.parts) == 1
        return name == "Stack" and None in self._graph.nodes[part.node].inputs

    def _is_weighing(self, part: LossPart) -> bool:
        """Does it weigh or pick the elements of its input, by something other than one number?"""
        return bool(part.reduction) and self._name(part.node) in _WEIGHING and self._known.factor(part.node) is None

    def _parts_of(self, part: LossPart) -> list[LossPart]:
        node, name = self._graph.nodes[part.node], self._name(part.node)
        live = [(position, source) for position, source in enumerate(node.inputs) if source is not None]
        factors, is_count, reduction = [1.0] * len(node.inputs), False, part.reduction
        if name in _SUMS:
            factors = factors_of_sum(node)
            if any(self._elements(source) != self._elements(part.node) for _, source in live):
                return []  # what is broadcast would count several times
        elif name == "Neg":
            factors = [-1.0]
        elif name in ("Mul", "Div") and (factor := self._known.factor(part.node)):
            factors, is_count = [factor.size] * 2, factor.is_count
        elif name in ("Mean", "Sum") and not reduction and live:
            reduction = part if self._elements(live[0][1]) > 1 else None
        elif name in ("Stack", "Cat") and reduction and self._elements(part.node) == len(node.inputs):
            if any(self._is_weighing(above) for above in _up_to(part.parent, reduction)):
                return []
            factors, reduction = (
                [1 / len(factors) if self._name(reduction.node) == "Mean" else 1.0] * len(factors),
                None,
            )
        elif self._is_weighing(part):
            if len(live) != 1 or (name == "Div" and live[0][0]):
                return []
        elif name not in _PASSING:
            return []
        parts = []
        for at, source in live:
            own = 1.0 if is_count else factors[at]
            is_weighed = name in ("Mul", "Div") and not is_count and self._known.factor(part.node) is not None
            scale = part.scale * factors[at]
            parts.append(LossPart(source, part.weight * own, scale, part, at, reduction, own, is_weighed))
        return parts

    def _keep_unsplit(self, every: list[LossPart]) -> None:
        """What its author named, and a reduction, stays one term, unless there is a named part or a stack inside."""
        named: set[LossPart] = set()
        has_named_part_or_stack: dict[LossPart, bool] = {}
        is_all_named: dict[LossPart, bool] = {}  # of its parts
        is_sum: dict[LossPart, bool] = {}
        has_several: dict[LossPart, bool] = {}
        for part in reversed(every):
            has_several[part] = (len(part.parts) > 1 and not self._is_running_total(part)) or any(
                has_several[one] for one in part.parts
            )
            if self._is_weighing(part) and not (
                has_several[part] and any(map(has_named_part_or_stack.get, part.parts))
            ):
                part.parts, has_several[part] = [], False  # a mask or a reward is part of the one term that it weighs
            # Of the tensors in a formula, one that is also used elsewhere is an ingredient rather than a term.
            if not (part.reduction and self._uses[part.node] > 1) and self._known.is_named(part):
                named.add(part)
            name = self._name(part.node) if part.parts else ""
            has_named_part_or_stack[part] = name in ("Stack", "Cat") or any(
                one in named or has_named_part_or_stack[one] for one in part.parts
            )
            is_all_named[part] = name in ("Stack", "Cat") or (
                bool(part.parts) and all(one in named or is_all_named[one] for one in part.parts)
            )
            is_sum[part] = name in _SUMS or len(part.parts) > 1 or any(is_sum[one] for one in part.parts)
        whole_loss = self._down_to_first_sum(every[0]) if is_sum[every[0]] else []
        for part in every:
            if any(one.reduction is part for one in part.parts):
                # `kl = per_sample.mean()` has nothing inside but its own other name, or a formula's `var`.
                is_of_terms = is_sum[part] and (is_all_named[part] or part in whole_loss)
                is_whole = not has_named_part_or_stack[part] or (part in named and not is_of_terms)
            else:
                is_whole = part in named and not has_named_part_or_stack[part] and part not in whole_loss
            if is_whole:
                part.parts = []

    def _is_running_total(self, part: LossPart) -> bool:
        """As `total = total + x` is in a loop. Its turns are one thing."""
        site = self._known.site(part.node)
        return site is not None and any(self._known.site(one.node) is site for one in part.parts)

    def _down_to_first_sum(self, top: LossPart) -> list[LossPart]:
        """These stand for the whole loss, whatever their names."""
        chain = [top]
        while len(chain[-1].parts) == 1 and self._name(chain[-1].node) not in _SUMS:
            chain += chain[-1].parts
        return chain


def _up_to(part: LossPart | None, top: LossPart) -> list[LossPart]:
    """A part and those that it is in, short of `top`."""
    parts = []
    while part and part is not top:
        parts.append(part)
        part = part.parent
    return parts


def terms_by_node(graph: Graph, groups: Sequence[Sequence[LossPart]]) -> list[int]:
    """The terms that reach each node, with one bit for each. It is 0 for the ops that only weigh and sum."""
    masks = [0] * len(graph.nodes)
    for bit, group in enumerate(groups):
        for part in group:
            masks[part.node] |= 1 << bit
    for index in reversed(range(len(masks))):
        for source in graph.nodes[index].inputs:
            if source is not None:
                masks[source] |= masks[index]
    return masks


def trained_by(graph: Graph, masks: Sequence[int], terms: int) -> list[tuple[str, ...]]:
    """For each term, the fewest paths that cover its parameters, and no other trainable one."""
    reached = {node.name: mask for node, mask in zip(graph.nodes, masks) if node.kind == "parameter" and node.name}
    hidden: dict[str, int] = {}
    for node, mask in zip(graph.nodes, masks):
        for module in node.hides:
            hidden[module] = hidden.get(module, 0) | mask
    by_name = {p.name: reached.get(p.name, 0) for p in graph.model.parameters if p.trainable or p.name in reached}
    for name in by_name if hidden else ():
        for step in paths.lineage(name):
            by_name[name] |= hidden.get(step, 0)
    covers = []
    for bit in (1 << term for term in range(terms)):
        chosen = (name for name, mask in by_name.items() if mask & bit)
        covers.append(tuple(paths.cover(chosen, (name for name, mask in by_name.items() if not mask & bit))))
    return covers
