"""Turns a matching into edits.

Each step below gives some of the nodes that came or went to an edit, and the last takes all that are left. So each
belongs to exactly one edit, and the order is that of the likeliest cause.
"""

from collections.abc import Callable, Iterator, Sequence

from ..changes import Edit
from ..matching.names import Names
from ..pair import Pair
from . import causes, model, ops, wiring
from .unmatched import Unmatched, unmatched_of


def explain(names: Names, pairs: Sequence[Pair], *, in_one_run: bool) -> list[Edit]:
    of_model = [*model.membership_edits(names), *model.tie_edits(names), *model.freezing_edits(names)]
    resizes = list(model.resize_edits(names))
    in_place = [*resizes, *model.optimizer_edits(names), *model.rename_edits(names)]
    losses: list[Edit] = []
    in_graphs: list[Edit] = []
    for number, pair in enumerate(pairs):
        old, new = unmatched_of(number, pair, names)
        if not pair.is_on_both_sides:
            losses.append(_lone_loss(new if pair.new.nodes else old, in_one_run))
            continue
        for edit in in_place:
            new.mark(edit, (leaf for leaf in new.leaves_of(edit) if leaf in new.partner))
        old.give_parts(of_model)
        new.give_parts(of_model)
        unnamed = list(model.unnamed_resize_edits(new))
        in_graphs += [*_graph_edits(old, new), *unnamed]
        in_graphs += wiring.attribute_edits(new, resized=bool(resizes or unnamed))
    # A class that has another name and does the same is no change.
    of_model = [edit for edit in of_model if edit.spots or any(edit.parameters.values())]
    return [*losses, *of_model, *in_place, *in_graphs]


def _lone_loss(here: Unmatched, in_one_run: bool) -> Edit:
    state = "not in this batch" if in_one_run else "gone"  # one run's losses may take turns
    return here.give(Edit(here.pair.title, "loss", f"this loss is {'new' if here.is_new else state}"), here.free())


def _graph_edits(old: Unmatched, new: Unmatched) -> list[Edit]:
    def on_both_sides(find: Callable[[Unmatched], Iterator[Edit]]) -> list[Edit]:
        return [*find(old), *find(new)]

    hidden = on_both_sides(causes.hiding_edits) + on_both_sides(causes.region_edits)
    terms = on_both_sides(causes.term_edits)
    reach = on_both_sides(causes.reach_edits)
    inputs = on_both_sides(causes.input_edits)
    for give in (causes.give_consequences, causes.give_frozen_biases):
        give(old)
        give(new)
    calls = on_both_sides(ops.loop_edits) + on_both_sides(ops.call_edits)
    if reach or calls:  # a total then begins and ends with other parts, which is no detach and no further edit
        old.totals, new.totals = wiring.running_totals(old.side), wiring.running_totals(new.side)
    rewired = list(wiring.wiring_edits(old, new, has_other_terms=bool(terms)))
    contested = {old.hunk_of[node] for node in old.free()} & {new.hunk_of[node] for node in new.free()}
    causes.give_surroundings(old, contested)
    causes.give_surroundings(new, contested)
    return [*hidden, *terms, *reach, *inputs, *calls, *rewired, *ops.op_edits(old, new)]
