"""Turns a matching into edits.

Each step below gives some of the nodes that came or went to an edit, and the last takes all that are left. So each
belongs to exactly one edit, and the order is that of the likeliest cause.
"""

from collections.abc import Sequence

from ..edits import Edit, LossPresence, ModuleClass
from ..matching.names import Names
from ..pair import Pair
from .causes import (
    give_branches,
    give_consequences,
    give_frozen_biases,
    give_turns_of_stacks,
    give_users_of_parameters,
    hiding_edits,
    input_edits,
    reach_edits,
    region_edits,
    term_edits,
)
from .model import (
    freezing_edits,
    membership_edits,
    optimizer_edits,
    rename_edits,
    resize_edits,
    tie_edits,
    unnamed_resize_edits,
)
from .ops import call_edits, loop_edits, op_edits
from .unmatched import Unmatched, unmatched_of
from .wiring import attribute_edits, precision_edits, wiring_edits


def explain(names: Names, pairs: Sequence[Pair], more_casts: int, *, in_one_run: bool) -> list[Edit]:
    causes = [*membership_edits(names), *tie_edits(names), *freezing_edits(names)]
    resizes = list(resize_edits(names))
    in_place = [*resizes, *optimizer_edits(names), *rename_edits(names)]
    losses: list[Edit] = []
    in_graphs: list[Edit] = []
    for number, pair in enumerate(pairs):
        old, new = unmatched_of(number, pair, names)
        if not pair.is_on_both_sides:
            here = new if pair.new.nodes else old
            losses.append(here.give(Edit(pair.title, LossPresence(here.is_new, in_one_run)), here.free()))
            continue
        new.mark_parameters(in_place)
        unnamed = list(unnamed_resize_edits(new))
        in_graphs += [*_graph_edits(old, new, causes), *unnamed]
        in_graphs += attribute_edits(new, resized=bool(resizes or unnamed))
    causes = [edit for edit in causes if not _only_the_class_differs(edit)]
    return [*losses, *causes, *in_place, *in_graphs, *precision_edits(pairs, more_casts)]


def _only_the_class_differs(edit: Edit) -> bool:
    """A class that has another name and does the same is no change."""
    return isinstance(edit.what, ModuleClass) and not edit.spots and not any(part.parameters for part in edit.parts)


def _graph_edits(old: Unmatched, new: Unmatched, causes: Sequence[Edit]) -> list[Edit]:
    old.give_parts(causes)
    new.give_parts(causes)
    edits: list[Edit] = []
    for find in (hiding_edits, region_edits, term_edits, reach_edits, input_edits):
        edits += [*find(old), *find(new)]
    for give in (give_turns_of_stacks, give_branches, give_users_of_parameters):
        give(old)
        give(new)
    give_consequences(old, new)
    give_frozen_biases(old)
    give_frozen_biases(new)
    edits += [*loop_edits(old, new), *call_edits(old), *call_edits(new)]
    return [*edits, *wiring_edits(old, new), *op_edits(old, new)]
