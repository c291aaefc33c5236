"""Edits that bring many nodes with them, and the further ops that come and go for the sake of an edit."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator

from ...values import paths
from ...values.fingerprint import LEAF
from ...values.graph import Capture
from ...values.opaque import Opaque, opaque
from ...values.term_ops import SUM
from ..edits import (
    AbsentFromBatch,
    Depth,
    Edit,
    Freezing,
    Hiding,
    InputGradient,
    LossTerm,
    ModelPart,
    ModuleClass,
    Presence,
    Reach,
    TermGradient,
    Tie,
    What,
)
from ..grouping import grouped
from .model import by_module, ever_trainable
from .unmatched import Unmatched


def hiding_edits(here: Unmatched) -> Iterator[Edit]:
    """Code that is compiled or checkpointed on this side only: one op here stands for many on the other."""
    side, other = here.side, here.other
    boxes: dict[tuple[Opaque, tuple[str, ...]], list[int]] = {}
    for op in here.free():
        why = opaque(side.nodes[op])
        if why and why is not Opaque.CUSTOM:
            boxes.setdefault((why, side.nodes[op].hides or (side.path(op),)), []).append(op)
    inside = _free_by_module(other) if boxes else {}
    for (why, modules), ops in boxes.items():
        twins = [here.names.paths.get(module, module) for module in modules]
        if why is Opaque.COMPILED and side.graph.regions and not side.recorded:
            twins = [""]  # its module is only inferred from its parameters, and it may hold the loss too
        # An op in a module's own code, or the step's, may stand for only part of it: for its hunk.
        hunks = {here.hunk_of[op] for op in ops}
        candidates = [node for twin in twins for node in inside.get(twin, ())]
        hidden = [node for node in candidates if other.is_free(node) and other.hunk_of[node] in hunks]
        if not hidden:
            continue
        around_all = other.new_name(paths.common(filter(None, map(other.side.path, hidden))))
        subject = paths.summary(map(here.new_name, modules)) or around_all or "model"
        edit = here.give(Edit(subject, Hiding(hidden=here.is_new, why=why)), ops)
        # Compiled code is linked to all its parameters, also to those that it does not use.
        here.give(edit, (leaf for op in ops for leaf in side.weights(op)))
        yield other.give(edit, hidden)


def region_edits(here: Unmatched) -> Iterator[Edit]:
    """Ops that both sides show, and that only this side compiles or checkpoints. Each region's last one is marked."""
    side, other = here.side, here.other
    lone = (op for op in side.region_of if op in here.partner and here.partner[op] not in other.side.region_of)
    for call, ops in grouped((side.region_of[op], op) for op in lone).items():
        if why := side.hidden_by(ops[-1]):
            subject = here.new_name(side.graph.calls[call].path) or "model"
            edit = here.mark(Edit(subject, Hiding(hidden=here.is_new, why=why)), ops[-1:])
            if why is Opaque.COMPILED:  # its ops are not spelled as eager ones are
                _give_neighbours(here, edit, ops)
                _give_neighbours(other, edit, [here.partner[op] for op in ops])
            yield edit


def _give_neighbours(here: Unmatched, edit: Edit, ops: list[int]) -> None:
    """The hunks that touch these matched ops."""
    near = (node for op in ops for node in (*here.side.inputs(op), *here.side.consumers[op]))
    hunks = {here.hunk_of[node] for node in near if here.is_free(node)}
    here.give(edit, (node for node in here.free() if here.hunk_of[node] in hunks and here.side.inputs(node)))


def input_edits(here: Unmatched) -> Iterator[Edit]:
    """Inputs that require a gradient on this side only, as for a gradient penalty or to checkpoint a frozen model."""
    if here.names.own.whole:  # or else any leaf may be a weight
        for node in here.free():
            if here.side.nodes[node].kind == "leaf":
                yield here.give(Edit(here.subject(here.side.consumers[node]), InputGradient(here.is_new)), [node])


def _free_by_module(here: Unmatched) -> dict[str, list[int]]:
    inside: dict[str, list[int]] = {}
    for index in here.free():
        node = here.side.nodes[index]
        home = here.side.path(index) if node.inputs else node.name
        for module in (*paths.lineage(home), ""):
            inside.setdefault(module, []).append(index)
    return inside


def _unmatched_terms(here: Unmatched) -> dict[int, list[int]]:
    """The terms of which no op has a partner, by their index, each with its ops."""
    side = here.side
    if len(side.terms) < 2 or not here.nodes:
        return {}
    ops = grouped((term, op) for op, term in sorted(side.term_of.items()))
    found = {}
    for at, term in enumerate(side.terms):
        last = [node for node in (side.core.stand_ins.get(node, node) for node in term.nodes) if node is not None]
        if last and here.partner.keys().isdisjoint([*last, *ops.get(at, ())]):
            found[at] = ops.get(at, [])
    return found


def term_edits(here: Unmatched) -> Iterator[Edit]:
    """Terms that only this side's loss has."""
    side, other = here.side, here.other.side
    lone = _unmatched_terms(here)
    if not lone:
        return
    rewritten = {other.terms[at].name for at in _unmatched_terms(here.other)} - {""}
    without_gradient = {term.name for term in other.terms if not term.nodes}
    lone = {at: ops for at, ops in lone.items() if side.terms[at].name not in rewritten}
    if not lone:
        return
    for at, ops in _with_their_share_of_the_sum(here, lone).items():
        name, own = side.terms[at].name, [op for op in ops if here.is_free(op)]
        if name in without_gradient:
            yield here.give(Edit(here.pair.title, TermGradient(here.is_new, name)), own)
        else:
            yield here.give(Edit(here.pair.title, LossTerm(here.is_new, name, side.titles(own))), own)


def _with_their_share_of_the_sum(here: Unmatched, terms: dict[int, list[int]]) -> dict[int, list[int]]:
    """Each term with its weight, and with the op that adds it. That op may look like any other of the sum."""
    side = here.side
    term_of = {node: at for at in terms for node in (*terms[at], *side.terms[at].nodes)}
    shares = {at: list(ops) for at, ops in terms.items()}
    for op in here.free():
        if side.term_of.get(op) != SUM:
            continue
        inputs = side.inputs(op)
        at = next((term_of[source] for source in reversed(inputs) if source in term_of), None)
        if len(inputs) > 1:
            shares[next(iter(terms)) if at is None else at].append(op)
        elif at is not None:
            term_of[op] = at
            shares[at].append(op)
    return shares


class _Absence:
    """What a capture knows of parameters that one of its graphs lacks."""

    def __init__(self, capture: Capture) -> None:
        observed = capture.observed
        self._in_graphs = {node.name for graph in capture.graphs for node in graph.nodes if node.kind == "parameter"}
        self._with_gradient = {p.name for p in capture.model.parameters if p.gradient is not None}
        knows_reach = observed is not None and observed.batches > 1 and not observed.loop.hidden
        self._unreached = set(observed.parameters.unreached) if observed and knows_reach else None
        calls = observed.forward.calls if observed else None
        self._called = None if calls is None else {step for call in calls for step in paths.lineage(call.path)}
        self._modules = {path for path, _ in capture.model.modules}

    def is_hidden(self, name: str) -> bool:
        """It got a gradient, by a way that no graph shows."""
        return name in self._with_gradient and name not in self._in_graphs

    def is_trained_later(self, name: str) -> bool:
        return self._unreached is not None and name not in self._unreached and name not in self._in_graphs

    def ran(self, module: str) -> bool | None:
        return None if self._called is None or module not in self._modules else module in self._called


def reach_edits(here: Unmatched) -> list[Edit]:
    """Parameters that both models have and train, and that only this side's graph reaches."""
    names, other = here.names, here.other
    lone = [name for name, leaf in here.side.leaf_named.items() if here.is_free(leaf) and name in names.parameters]
    if not lone:
        return []
    absence, index = _Absence(names.other.capture), ever_trainable(names)
    reasons: dict[tuple[bool, bool], list[str]] = {}
    for name in lone:
        twin = names.parameters[name]
        reasons.setdefault((absence.is_hidden(twin), absence.is_trained_later(twin)), []).append(name)
    edits = []
    for (is_hidden, is_trained_later), chosen in reasons.items():
        for module, parameters in by_module(chosen, index).items():
            ran = absence.ran(names.paths.get(module, module))
            what: What = Reach(here.is_new, here.pair.title, ran)
            if is_hidden:
                what = Hiding(hidden=other.is_new, why=Opaque.CHECKPOINTED)
            elif is_trained_later:
                what = AbsentFromBatch(other.name, ran)
            part = ModelPart(here.name, parameters, _absent_modules(here, parameters))
            edits.append(Edit(here.new_name(module), what, (part,)))
    here.give_parts(edits)
    return edits


def _absent_modules(here: Unmatched, parameters: list[str]) -> tuple[str, ...]:
    """The largest around these parameters that have no part in the other side's graph."""
    largest = []
    for name in parameters:
        absent = [step for step in paths.lineage(name) if here.names.paths.get(step) not in here.other.side.active]
        largest += absent[-1:]
    return tuple(dict.fromkeys(largest))


def _owned(here: Unmatched, *sorts: type) -> dict[Edit, list[int]]:
    return grouped((edit, node) for node, edit in sorted(here.owner.items()) if isinstance(edit.what, sorts))


class _StackOps:
    """Which ops the caller of a list's members makes for each of them, going by the members that both sides run."""

    def __init__(self, here: Unmatched) -> None:
        self._here, side = here, here.side
        self._calls = grouped((call.path, call) for call in side.calls.calls)
        self._labels = grouped((side.path(op), side.labels[op]) for op in here.partner if side.nodes[op].inputs)
        self._known: dict[tuple[str, str], Counter[str]] = {}

    def caller(self, member: str) -> str:
        calls = self._calls.get(member)
        return self._here.side.calls.calls[calls[0].parent].path if calls else paths.parent(paths.parent(member))

    def ops_of(self, member: str) -> Counter[str]:
        stack, caller = paths.parent(member), self.caller(member)
        if (stack, caller) not in self._known:
            names, other = self._here.names, self._here.other.side
            members = (path for path in names.own.members(stack) if path in self._here.side.active)
            kept = sum(names.paths.get(path) in other.active for path in members)
            counts = Counter(self._labels.get(caller, ())) if kept else Counter()
            each = {label: math.ceil(count / kept) for label, count in counts.items() if count >= kept - 1}
            self._known[stack, caller] = Counter(each)
        return self._known[stack, caller]


def give_turns_of_stacks(here: Unmatched) -> None:
    """A member of a list comes and goes with the ops that its caller makes for it."""
    owned = _owned(here, Depth, Reach, AbsentFromBatch)
    if not owned or not here.free():
        return
    side, turns = here.side, _StackOps(here)
    for edit, nodes in owned.items():
        modules = [module for part in here.parts_of(edit) for module in part.modules]
        members = [module for module in modules if module.rpartition(".")[2].isdecimal()]
        if not members:
            continue
        caller = turns.caller(members[0])
        allowance = Counter({label: count * len(members) for label, count in turns.ops_of(members[0]).items()})
        for node in nodes:  # it grows as ops are taken
            for near in (*side.consumers[node], *side.inputs(node)):
                if here.is_free(near) and allowance[side.labels[near]] and side.path(near) == caller:
                    allowance[side.labels[near]] -= 1
                    here.give(edit, [near])
                    nodes.append(near)


def give_branches(here: Unmatched) -> None:
    """A module beside the old way needs an op that joins the two. Ops before and after one *in* the way do not."""
    for edit, nodes in _owned(here, Presence, Depth, Reach, AbsentFromBatch).items():
        listed = isinstance(edit.what, Presence)
        ends = [taker for node in nodes for taker in here.side.consumers[node] if here.is_free(taker)]
        ways = [way for end in ends if (way := _way_to_a_join(here, edit, end))]
        for way in ways:
            here.give(edit, way, listed=listed)
        if ways or (isinstance(edit.what, Reach) and _is_cut_off(here, nodes[-1])):
            here.give(edit, _only_for(here, nodes), listed=listed)


def _is_cut_off(here: Unmatched, last: int) -> bool:
    """Does the op that took from it take a tensor without a gradient instead? Or else it was taken out of the way."""
    taker = here.first_taker[last]
    if taker is None:
        return True
    pair = here.pair
    before, after = pair.old.core.sources[pair.back[taker]].count(None), pair.new.core.sources[taker].count(None)
    return before > after if here.is_new else after > before


def _way_to_a_join(here: Unmatched, edit: Edit, op: int) -> list[int]:
    side, way = here.side, [op]
    while len(side.inputs(op)) == 1 and len(side.consumers[op]) == 1 and here.is_free(side.consumers[op][0]):
        op = side.consumers[op][0]
        way.append(op)
    others = [source for source in side.inputs(op) if source not in way and here.owner.get(source) is not edit]
    return way if others and all(_was_the_way(here, source, op) for source in others) else []


def _was_the_way(here: Unmatched, source: int, join: int) -> bool:
    """On the other side, does what follows the join take this input of the join? If not, the join is a new skip."""
    taker, other = here.first_taker[join], here.other
    if source not in here.partner or taker is None:
        return True
    twin = here.partner[taker] if here.is_new else taker
    return any(here.in_new_terms(source) in other.origins(node) for node in other.side.inputs(twin))


def _only_for(here: Unmatched, nodes: Iterable[int]) -> list[int]:
    """The free ops that lead to nothing but these nodes."""
    side, found, pending = here.side, [], list(nodes)
    taken: Counter[int] = Counter()
    while pending:
        for source in side.inputs(pending.pop()):
            taken[source] += 1
            if here.is_free(source) and side.nodes[source].inputs and taken[source] == len(side.consumers[source]):
                found.append(source)
                pending.append(source)
    return found


def _causes(here: Unmatched) -> Iterator[tuple[int, Edit]]:
    """The free ops whose every gradient goes to parameters that came, went or were frozen, each with that edit."""
    side = here.side
    cause: dict[int, Edit] = {}
    for node in here.nodes:
        inputs = side.inputs(node)
        if side.labels[node] == LEAF and node in here.owner:
            cause[node] = here.owner[node]
        elif inputs and all(source in cause for source in inputs):
            edits = [cause[source] for source in inputs]
            cause[node] = next((edit for edit in edits if isinstance(edit.what, Freezing)), edits[0])
            if here.is_free(node):
                yield node, cause[node]


def _is_in_another_module(here: Unmatched, op: int) -> bool:
    """Then the other side does not have the op even out of sight."""
    names, path = here.names, here.side.path(op)
    return bool(path) and names.own.whole and path not in names.own.held and names.is_another_module(path)


def give_users_of_parameters(here: Unmatched) -> None:
    """An op that takes a new parameter is there for it. One that takes an unfrozen one would have been there before."""
    side = here.side
    for op in here.free():
        weights = side.weights(op)
        edit = here.owner.get(weights[0]) if weights else None
        if (
            edit
            and all(map(here.owner.__contains__, weights))
            and not isinstance(edit.what, (Freezing, InputGradient, Tie))
        ):
            here.give(edit, [op], listed=isinstance(edit.what, Presence) and side.labels[op] != "T")


def give_consequences(old: Unmatched, new: Unmatched) -> None:
    """Ops that autograd shows on one side only because a parameter before them has a gradient on that side only."""
    found = {here: list(_causes(here)) for here in (old, new)}
    hunks = {here: {here.hunk_of[op] for op, _ in ops} for here, ops in found.items()}
    for here, ops in found.items():
        for op, edit in ops:
            if _is_in_another_module(here, op):
                continue
            twin = here.names.paths.get(here.side.path(op))
            was_out_of_sight = twin is not None and twin not in here.other.side.active
            if was_out_of_sight or not isinstance(edit.what, (Presence, ModuleClass, Depth)):
                here.give(edit, [op])
            elif here.hunk_of[op] not in hunks[here.other]:  # or else one may stand for the other
                here.give(edit, [op], listed=True)


def give_frozen_biases(here: Unmatched) -> None:
    """A bias is part of its layer's op. When it is frozen, an Add of a constant may be left of it.

    The other way round, what is added to a frozen layer passes for its bias for as long as it has no gradient.
    """
    side, other = here.side, here.other
    for op in here.free():
        inputs = side.inputs(op)
        layers = [here.partner[source] for source in inputs if source in here.partner]
        if side.labels[op] != "Add" or len(layers) != 1:
            continue
        owners = []
        if len(inputs) == 1:
            owners = [other.owner.get(leaf) for leaf in other.side.weights(layers[0])]
        elif other.side.core.sources[layers[0]][1:] == (None, None):
            owners = [here.owner.get(source) for source in inputs]
        for edit in owners:
            if edit and isinstance(edit.what, (Freezing, InputGradient)):
                here.give(edit, [op])
