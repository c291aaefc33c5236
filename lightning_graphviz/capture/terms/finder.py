"""Finds a loss's terms, with their names, weights and values, before its backward pass."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace
from torch import Tensor

from ...values.base import Size, as_size
from ...values.graph import Graph
from ...values.nodes import Term
from ...values.ops import op_name
from ...values.regions import Spliced, splice
from ..expressions import is_loop_variable, name_of, names_given, operand
from ..norms import read_all
from ..private import is_freed, saved_tensors
from ..stack import FrameRole
from ..tape import Tape
from ..tape_ops import Op, Source
from ..walk import Walk
from .dead import Outside, corrects_a_live_term, dead_addends, how_it_was_cut
from .naming import group_turns, is_telling, names_for, weight_of
from .split import Factor, Known, LossPart, Split, Splitter, factors_of_sum, terms_by_node, trained_by


class FoundTerms(NamedTuple):
    terms: tuple[Term, ...] = ()
    groups: Sequence[list[LossPart]] = ()  # of the terms that have a graph, which come first
    masks: Sequence[int] = ()  # for each node, the terms that reach it: one bit for each


def _stored(number: float | None) -> Size | None:
    return None if number is None else as_size(number)


def _numbers(values: Sequence[Tensor | float | None]) -> list[float | None]:
    """All tensors among them are read at once."""
    tensors = [one.detach().reshape(()) if isinstance(one, Tensor) and not one.is_complex() else None for one in values]
    return [one if isinstance(one, (int, float)) else read for one, read in zip(values, read_all(tensors))]


def _is_whole(number: float) -> bool:
    return abs(number - round(number)) < 1e-3


class TermFinder:
    def __init__(self, graph: Graph, walk: Walk, tape: Tape | None) -> None:
        self._graph, self._tape, self._taped = graph, tape, walk.taped
        self._fns = {at: fn for fn, at in walk.index.items()}
        self._outside = Outside(tape) if tape else None
        self._factors: dict[int, Factor | None] = {}
        self._names: dict[object, str] = {}  # by the sites that a part was made and used at

    def find(self, loss: Tensor, scale: float) -> FoundTerms:
        """`scale` is the trainer's multiplier."""
        (total,) = _numbers([loss])
        known = Known(
            self.factor_of, lambda part: bool(self._name(part)), self._is_in_functional, self._elements, self._site
        )
        split = Splitter(self._graph, known).split()
        groups = group_turns(self._graph, split.terms, self._site)
        masks = terms_by_node(self._graph, groups)
        trains = trained_by(self._graph, masks, len(groups))
        amounts = [self._amount(group) for group in groups]
        if total is not None and amounts.count(None) == 1 and not split.with_constants:
            amounts[amounts.index(None)] = total / scale - sum(filter(None, amounts))
        terms = [self._live_term(group, amount, paths) for group, amount, paths in zip(groups, amounts, trains)]
        terms += self._dead_terms(split)
        last_nodes = [term.nodes[-1] if term.nodes else None for term in terms]
        names = names_for(self._graph, last_nodes, [term.name for term in terms])
        return FoundTerms(tuple(replace(term, name=name) for term, name in zip(terms, names)), groups, masks)

    def constants_from_data(self) -> tuple[int, ...]:
        """The products and quotients whose one number was computed from a tensor."""
        nodes = self._graph.nodes
        return tuple(at for at, node in enumerate(nodes) if node.constant is not None and self._has_data_factor(at))

    # What the tape tells of a node

    def _site(self, node: int) -> object:
        return self._taped[node].site if node in self._taped else None

    def _is_in_functional(self, node: int) -> bool:
        return node in self._taped and self._taped[node].through is FrameRole.FUNCTIONAL

    def _elements(self, node: int) -> int | None:
        shape = self._taped[node].shape if node in self._taped else None
        return None if shape is None else math.prod(shape)

    def _name(self, part: LossPart) -> str:
        """What it is called where it is made or returned to; or else where it is used."""
        made, used = self._taped.get(part.node), self._taped.get(part.parent.node) if part.parent else None
        if made and used and made.site is used.site:
            return ""  # each op of one call has that call's expression, and only the last one's result is named
        key = made and made.site, used and (used.site, used.name), part.position
        if key not in self._names:
            names = names_given(made)[::-1] if made else []
            if used and used.through is not FrameRole.FUNCTIONAL:
                expressions = operand(used, 0 if used.number is not None else part.position)
                names += [name_of(one) for one in expressions if len(expressions) == 1 and not is_loop_variable(one)]
            self._names[key] = next(filter(is_telling, names), "")
        return self._names[key]

    def _source_of_factor(self, op: Op) -> Source:
        if op.number is not None:
            return self._outside.behind_number(op) if self._outside else None
        return next((source for at, source in enumerate(op.takes) if not op.live >> at & 1), None)

    def _has_data_factor(self, node: int) -> bool:
        op = self._taped.get(node)
        return bool(op and self._outside and self._outside.is_data(self._source_of_factor(op)))

    def factor_of(self, index: int) -> Factor | None:
        if index not in self._factors:
            self._factors[index] = self._read_factor(index)
        return self._factors[index]

    def _read_factor(self, index: int) -> Factor | None:
        node, op = self._graph.nodes[index], self._taped.get(index)
        name, live = op_name(node.name), [source is not None for source in node.inputs]
        if name not in ("Mul", "Div") or sum(live) != 1 or (name == "Div" and not live[0]):
            return None
        saved = saved_tensors(self._fns[index]).get("other" if live[0] else "self")
        source = self._source_of_factor(op) if op else None
        candidates = [op.number if op else None, saved, getattr(source, "value", None), dict(node.attrs).get("other")]
        constant = next((one for one in candidates if one is not None), None)
        if not isinstance(constant, (Tensor, int, float)) or (isinstance(constant, Tensor) and constant.numel() != 1):
            return None
        (size,) = _numbers([constant])
        if size is None or not math.isfinite(size) or (name == "Div" and not size):
            return None
        if name == "Div" and saved is not None and not saved.is_floating_point() and op and op.number is None:
            return Factor(1 / size, is_count=True)  # a whole number in a tensor was counted, if before the tape began
        is_count = False
        if size and self._outside and self._has_data_factor(index):  # one that the model computes is a weight
            is_whole = _is_whole(size) or _is_whole(1 / size)
            is_of_data = self._outside.cut_behind(source) is None
            is_count = (is_of_data or is_whole) if name == "Div" else (is_of_data and is_whole)
        return Factor(1 / size if name == "Div" else float(size), is_count)

    # Values

    def _value_of(self, node: int) -> Tensor | None:
        if self._graph.nodes[node].kind != "op":
            leaf: Tensor = self._fns[node].variable
            return leaf if leaf.numel() == 1 and type(leaf.detach()) is Tensor and not is_freed(leaf) else None
        while node not in self._taped and op_name(self._graph.nodes[node].name) == "Alias":  # of a tensor subclass
            node = self._graph.nodes[node].inputs[0] or 0
        op = self._taped.get(node)
        return op.value if op and not (op.call and op.call.function) else None

    def _reading_for(self, part: LossPart) -> tuple[Tensor | None, float]:
        """A number on the tape, and by what it is multiplied to give what the loss has of the part."""
        if part.reduction is None:
            return self._value_of(part.node), part.scale
        below = part
        while below.parent and below.parent is not part.reduction:
            if len(below.parent.parts) > 1:
                reduction, addition = self._taped.get(part.reduction.node), self._taped.get(below.parent.node)
                amounts = (reduction and reduction.amounts) or {}
                return amounts.get((addition.index if addition else -1, below.position)), part.reduction.scale
            if op_name(self._graph.nodes[below.parent.node].name) in ("Add", "Sub", "Rsub"):
                return None, 1.0  # something without a graph is added to it
            below = below.parent
        return self._value_of(part.reduction.node), part.reduction.scale

    def _amount(self, group: list[LossPart]) -> float | None:
        """What the loss has of a term."""
        readings = [self._reading_for(part) for part in group]
        amount = 0.0
        for number, (_, factor) in zip(_numbers([value for value, _ in readings]), readings):
            if number is None:
                return None
            amount += number * factor
        return amount

    def _live_term(self, group: list[LossPart], amount: float | None, trains: tuple[str, ...]) -> Term:
        nodes, weight = tuple(dict.fromkeys(part.node for part in group)), weight_of(group)
        if weight == 0:
            numbers = _numbers([self._value_of(node) for node in nodes])
            value = None if None in numbers else sum(filter(None, numbers))
        else:
            value = None if amount is None else amount / (weight or 1)
        name = next(filter(None, map(self._name, reversed(group))), "")
        term = Term(name, weight, _stored(value), nodes, trains, source=self._graph.nodes[nodes[-1]].source)
        return term if trains or 0 in (weight, value) else self._with_cut(term)

    # Terms that train nothing

    def _with_cut(self, term: Term) -> Term:
        """A term that reaches no parameter may have got its graph from a fresh leaf."""
        pending, seen = list(term.nodes), set(term.nodes)
        for index in pending:
            node = self._graph.nodes[index]
            origin = self._tape.source_of(self._fns[index].variable) if self._tape and node.kind == "leaf" else None
            if cut := self._outside and self._outside.cut_behind(origin):
                return replace(term, cut=how_it_was_cut(cut), source=str(cut.site or ""))
            fresh = {source for source in node.inputs if source is not None} - seen
            seen |= fresh
            pending += fresh
        return term

    def _dead_terms(self, split: Split) -> list[Term]:
        found = list(self._dead_addends(split))
        if any(term is None for term in found):  # then the other cut values are there to replace the corrected one
            return []
        return list({term.name: term for term in found if term and term.value != 0}.values())

    def _dead_addends(self, split: Split) -> Iterator[Term | None]:
        """None for one that corrects a live term."""
        live = {self._taped[node].index for node in split.nodes if node in self._taped}
        for part in split.with_constants:
            op, is_stack = self._taped.get(part.node), op_name(self._graph.nodes[part.node].name) == "Stack"
            if op is None or self._outside is None or not part.weight or (part.reduction and not is_stack):
                continue
            for addend in dead_addends(op, self._outside):
                outer = part.parts[0].weight / part.weight if is_stack else None
                factor = outer or factors_of_sum(self._graph.nodes[part.node])[addend.position]
                value, source = _stored(_numbers([addend.value])[0]), str(addend.cut.site or "")
                term = Term(addend.name, part.weight * factor * addend.factor, value, source=source, cut=addend.how)
                yield None if corrects_a_live_term(addend, live) else term


def _parts_of(graph: Graph, root: int) -> list[list[LossPart]]:
    def factor_of(index: int) -> Factor | None:
        node = graph.nodes[index]
        if not isinstance(node.constant, float):
            return None
        if op_name(node.name) == "Mul":
            return Factor(node.constant)
        return Factor(1 / node.constant) if node.constant and node.inputs[0] is not None else None

    return group_turns(graph, Splitter(graph, Known(factor_of)).split(root).terms, lambda _: None)


def _terms_in(spliced: Spliced, whole: Term, root: int) -> list[Term]:
    """With the nodes of the spliced graph. There are none unless it is a sum."""
    graph = spliced.graph
    groups = _parts_of(graph, root)
    if len(groups) < 2:
        return []
    terms = []
    for group, trains in zip(groups, trained_by(graph, terms_by_node(graph, groups), len(groups))):
        nodes = tuple(dict.fromkeys(part.node for part in group))
        inner = weight_of(group)
        weight = None if inner is None or whole.weight is None else inner * whole.weight
        terms.append(Term("", weight, None, nodes, trains, source=graph.nodes[nodes[-1]].source))
    return terms


def _outputs_taken(graph: Graph, index: int) -> set[int]:
    return {node.slot_of(at) for node in graph.nodes for at, source in enumerate(node.inputs) if source == index}


def with_inner_terms(graph: Graph) -> Graph:
    """A term that stands for several results of one region stays whole."""
    in_regions = {(region.node,) for region in graph.regions} & {term.nodes for term in graph.terms}
    lone_outputs = {nodes for nodes in in_regions if len(_outputs_taken(graph, nodes[0])) == 1}
    if not lone_outputs:
        return graph
    spliced, terms = splice(graph), list[Term]()
    for stored, term in zip(graph.terms, spliced.graph.terms):
        inner = _terms_in(spliced, term, term.nodes[0]) if stored.nodes in lone_outputs and term.nodes else []
        terms += inner or [term]
    if len(terms) == len(graph.terms):
        return graph
    names = names_for(
        spliced.graph, [term.nodes[-1] if term.nodes else None for term in terms], [t.name for t in terms]
    )
    return replace(graph, terms=tuple(spliced.stored_term(replace(t, name=name)) for t, name in zip(terms, names)))
