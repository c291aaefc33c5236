"""Edits that bring many nodes with them, and the further ops that come and go for the sake of an edit."""

from collections.abc import Iterator

from ...values import paths
from ...values.fingerprint import LEAF
from ...values.graph import Capture
from ...values.opaque import Opaque, opaque
from ...values.term_ops import SUM
from ..changes import ChangeKind, Edit, gradient_label, now, ops_text
from ..grouping import grouped
from .model import by_module, ever_trainable
from .unmatched import Unmatched

# The kinds of the edits that own a leaf, by what became of it.
_CAME_OR_WENT = ("added", "removed", "replaced", "depth")
_OUT_OF_REACH = ("reached", "unreached", "skipped")
_WITHOUT_GRADIENT = ("frozen", "unfrozen", "rewired")


def _hiding(subject: str, why: Opaque, *, hidden: bool) -> Edit:
    label = f"{now(hidden)} {why.adjective}"
    still = "; it still reaches the loss" if hidden and why is Opaque.CHECKPOINTED else ""
    return Edit(subject or "model", "hidden", label + still, label=label, only_shows_or_hides=True)


def hiding_edits(here: Unmatched) -> Iterator[Edit]:
    """Code that is compiled or checkpointed on this side only: one op here stands for many on the other."""
    side, other = here.side, here.other
    boxes: dict[tuple[Opaque, tuple[str, ...]], list[int]] = {}
    for op in here.free():
        why = opaque(side.nodes[op])
        if why and why is not Opaque.CUSTOM:
            boxes.setdefault((why, side.nodes[op].hides or (side.path(op),)), []).append(op)
    if not boxes:
        return
    inside = grouped((module, node) for node in other.free() for module in (*paths.lineage(other.side.place(node)), ""))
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
        edit = _hiding(paths.summary(map(here.new_name, modules)) or around_all, why, hidden=here.is_new)
        # Compiled code is linked to all its parameters, also to those that it does not use.
        here.give(edit, [*ops, *(leaf for op in ops for leaf in side.weights(op))])
        yield other.give(edit, hidden)


def region_edits(here: Unmatched) -> Iterator[Edit]:
    """Ops that both sides show, and that only this side compiles or checkpoints. Each region's last one is marked."""
    side, other = here.side, here.other
    lone = (op for op in side.region_of if op in here.partner and here.partner[op] not in other.side.region_of)
    for call, ops in grouped((side.region_of[op], op) for op in lone).items():
        if why := side.hidden_by(ops[-1]):
            edit = here.mark(_hiding(here.new_name(side.graph.calls[call].path), why, hidden=here.is_new), ops[-1:])
            if why is Opaque.COMPILED:  # its ops are not spelled as eager ones are
                _give_neighbours(here, edit, ops)
                _give_neighbours(other, edit, [here.partner[op] for op in ops])
            yield edit


def _give_neighbours(here: Unmatched, edit: Edit, ops: list[int]) -> None:
    """The hunks that touch these matched ops."""
    hunks = {here.hunk_of[node] for op in ops for node in here.side.neighbours(op) if here.is_free(node)}
    here.give(edit, (node for node in here.free() if here.hunk_of[node] in hunks and here.side.inputs(node)))


def input_edits(here: Unmatched) -> Iterator[Edit]:
    """Inputs that require a gradient on this side only, as for a gradient penalty or to checkpoint a frozen model."""
    if not here.names.own.whole:
        return  # any leaf may be a weight
    phrase, label = f"an input that is no parameter {now(here.is_new)} requires a gradient", gradient_label(here.is_new)
    for node in here.free():
        if here.side.nodes[node].kind == "leaf":
            subject = here.subject(here.side.consumers[node])
            yield here.give(Edit(subject, "rewired", phrase, label=label, only_shows_or_hides=True), [node])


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
    rewritten = {other.terms[at].name for at in _unmatched_terms(here.other)} - {""}
    without_gradient = {term.name for term in other.terms if not term.nodes}
    lone = {at: ops for at, ops in lone.items() if side.terms[at].name not in rewritten}
    if not lone:
        return
    for at, ops in _with_their_share_of_the_sum(here, lone).items():
        name, own = side.terms[at].name, [op for op in ops if here.is_free(op)]
        if name in without_gradient:
            phrase = f"loss term {name} {now(here.is_new)} has a gradient"
            yield here.give(Edit(here.pair.title, "rewired", phrase, label=gradient_label(here.is_new)), own)
        else:
            words = ["loss term", name, "added" if here.is_new else "dropped"]
            phrase = " ".join(filter(None, words)) + (f" ({ops_text(side.titles(own))})" if own else "")
            yield here.give(Edit(here.pair.title, here.verb, phrase), own)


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


def reach_edits(here: Unmatched) -> Iterator[Edit]:
    """Parameters that both models have and train, and that only this side's graph reaches."""
    names = here.names
    lone = [name for name, leaf in here.side.leaf_named.items() if here.is_free(leaf) and name in names.parameters]
    if not lone:
        return
    edits, index, idle = [], ever_trainable(names), _not_called(names.other.capture)
    elsewhere = _trained_out_of_sight(names.other.capture)
    for kind, chosen in grouped((elsewhere.get(names.parameters[name]), name) for name in lone).items():
        for module, parameters in by_module(chosen, index).items():
            edit = _absence(here, here.new_name(module), kind, is_idle=names.paths.get(module, module) in idle)
            edit.parameters[here.name], edit.modules[here.name] = parameters, _absent_modules(here, parameters)
            edits.append(edit)
    here.give_parts(edits)
    yield from edits


def _not_called(capture: Capture) -> set[str]:
    calls = capture.observed.forward.calls if capture.observed else None
    if calls is None:
        return set()
    return dict(capture.model.modules).keys() - paths.with_ancestors(call.path for call in calls)


def _trained_out_of_sight(capture: Capture) -> dict[str, ChangeKind]:
    """The parameters that no graph shows, and that got a gradient by a hidden way or in other batches."""
    observed, found = capture.observed, dict[str, ChangeKind]()
    shown = {node.name for graph in capture.graphs for node in graph.nodes if node.kind == "parameter"}
    knows_reach = observed is not None and observed.batches > 1 and not observed.loop.hidden
    unreached = set(observed.parameters.unreached if observed else ())
    for parameter in capture.model.parameters:
        if parameter.name in shown:
            continue
        if parameter.gradient is not None:
            found[parameter.name] = "hidden"
        elif knows_reach and parameter.name not in unreached:
            found[parameter.name] = "skipped"
    return found


def _absence(here: Unmatched, subject: str, kind: ChangeKind | None, *, is_idle: bool) -> Edit:
    """`is_idle` says that the other side did not call the module."""
    gained, batch = here.is_new, f"the batch captured {'before' if here.is_new else 'after'}"
    if kind == "hidden":
        return _hiding(subject, Opaque.CHECKPOINTED, hidden=not gained)
    if kind == "skipped":
        absent = f"{'did not run' if is_idle else 'got no gradient'} in {batch}"
        phrases = f"{absent}, and is trained in other batches", f"{absent}, and are trained in other batches"
        return Edit(subject, kind, *phrases, label="only in this batch")
    loss = "the loss" if here.pair.title == "loss" else f"the loss {here.pair.title}"
    if is_idle:
        loss += f" (not called in {batch})"
    phrases = f"{now(gained)} reaches {loss}", f"{now(gained)} reach {loss}"
    return Edit(subject, "reached" if gained else "unreached", *phrases, label=gradient_label(gained))


def _absent_modules(here: Unmatched, parameters: list[str]) -> list[str]:
    """The largest around these parameters that have no part in the other side's graph."""
    largest = []
    for name in parameters:
        absent = [step for step in paths.lineage(name) if here.names.paths.get(step) not in here.other.side.active]
        largest += absent[-1:]
    return largest


def give_consequences(here: Unmatched) -> None:
    """Ops that autograd shows on one side only because all their gradient goes to leaves that only that side has."""
    side, names = here.side, here.names
    cause = {node: edit for node, edit in here.owner.items() if side.labels[node] == LEAF}
    for op in here.nodes:
        inputs = side.inputs(op)
        if not inputs or not all(source in cause for source in inputs):
            continue
        edits = [cause[source] for source in inputs]
        freezing = (edit for edit in edits if edit.kind in ("frozen", "unfrozen"))
        cause[op] = edit = next(freezing, here.owner.get(op, edits[0]))
        path = side.path(op)
        if path and names.own.whole and path not in names.own.held and names.is_another_module(path):
            continue  # the other side does not have the op even out of sight
        was_out_of_sight = path in names.paths and names.paths[path] not in here.other.side.active
        here.give(edit, [op], listed=edit.kind in _CAME_OR_WENT and not was_out_of_sight)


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
            if edit and edit.kind in _WITHOUT_GRADIENT:
                here.give(edit, [op])


def give_surroundings(here: Unmatched, contested: set[int]) -> None:
    """A module comes and goes with the ops that its callers make around it, such as the Add that joins a branch.

    Those of an added or removed one stay free in the `contested` hunks, where the other side has free ops too.
    """
    side = here.side

    def goes_with(edit: Edit, node: int, op: int) -> bool:
        if any(here.owner.get(leaf) is edit for leaf in side.weights(op)):
            return True
        is_of_a_caller = paths.within(side.place(node), side.path(op))
        if edit.kind in _OUT_OF_REACH:
            return is_of_a_caller or side.consumers[op] == [node]
        return is_of_a_caller and here.hunk_of[op] not in contested

    for edit, pending in grouped((edit, node) for node, edit in sorted(here.owner.items(), reverse=True)).items():
        found: set[int] = set()
        while pending and edit.parameters and edit.kind in (*_CAME_OR_WENT, *_OUT_OF_REACH):
            node = pending.pop()
            for op in side.neighbours(node):
                if here.is_free(op) and side.inputs(op) and op not in found and goes_with(edit, node, op):
                    found.add(op)
                    pending.append(op)
        # Where modules are inferred, a block's ops can't be told from its caller's.
        here.give(edit, sorted(found), listed=side.recorded or edit.kind != "depth")
