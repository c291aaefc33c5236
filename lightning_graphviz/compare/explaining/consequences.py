"""Ops that autograd shows on one side only because a parameter before them has a gradient on that side only."""

from collections.abc import Iterator

from ...values.fingerprint import LEAF
from ..edits import Depth, Edit, Freezing, Module, ModuleClass, Tie
from .ledger import Ledger


def _causes(ledger: Ledger) -> Iterator[tuple[int, Edit]]:
    """The free ops whose every gradient goes to parameters that came, went or were frozen, each with that edit."""
    side = ledger.side
    cause: dict[int, Edit] = {}
    for node in ledger.unmatched:
        inputs = side.inputs(node)
        if side.labels[node] == LEAF and node in ledger.owner:
            cause[node] = ledger.owner[node]
        elif inputs and all(source in cause for source in inputs):
            edits = [cause[source] for source in inputs]
            cause[node] = next((edit for edit in edits if isinstance(edit.what, Freezing)), edits[0])
            if ledger.is_free(node):
                yield node, cause[node]


def _is_in_another_module(ledger: Ledger, op: int) -> bool:
    """Then the other side does not have the op even out of sight."""
    names, path = ledger.names, ledger.side.path(op)
    if not path or not names.own.whole or path in names.own.held:
        return False
    return path not in names.paths or names.own.kinds.get(path) != names.other.kinds.get(names.paths[path])


def _give_users_of_parameters(ledger: Ledger) -> None:
    """An op that takes a new parameter is there for it. One that takes an unfrozen one would have been there before."""
    side = ledger.side
    for op in ledger.free():
        weights = side.weights(op)
        edit = ledger.owner.get(weights[0]) if weights else None
        if edit and all(map(ledger.owner.__contains__, weights)) and not isinstance(edit.what, (Freezing, Tie)):
            ledger.give(edit, [op], listed=isinstance(edit.what, Module) and side.labels[op] != "T")


def give_consequences(old: Ledger, new: Ledger) -> None:
    for ledger in (old, new):
        _give_users_of_parameters(ledger)
    found = {ledger: list(_causes(ledger)) for ledger in (old, new)}
    regions = {ledger: {ledger.region_of[op] for op, _ in ops} for ledger, ops in found.items()}
    for ledger, ops in found.items():
        for op, edit in ops:
            if _is_in_another_module(ledger, op):
                continue
            twin = ledger.names.paths.get(ledger.side.path(op))
            was_out_of_sight = twin is not None and twin not in ledger.other.side.active
            if was_out_of_sight or not isinstance(edit.what, (Module, ModuleClass, Depth)):
                ledger.give(edit, [op])
            elif ledger.region_of[op] not in regions[ledger.other]:  # or else one may stand for the other
                ledger.give(edit, [op], listed=True)


def give_frozen_biases(ledger: Ledger) -> None:
    """A bias is part of its layer's op. When it is frozen, an Add of a constant may be left of it."""
    side, other = ledger.side, ledger.other
    for op in ledger.free():
        inputs = side.inputs(op)
        if side.labels[op] == "Add" and len(inputs) == 1 and inputs[0] in ledger.partner:
            owners = (other.owner.get(leaf) for leaf in other.side.weights(ledger.partner[inputs[0]]))
            if edit := next((edit for edit in owners if edit and isinstance(edit.what, Freezing)), None):
                ledger.give(edit, [op])
