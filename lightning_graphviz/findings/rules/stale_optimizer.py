"""`stale-optimizer`: an optimizer holds parameters that the model has replaced."""

from collections.abc import Iterator

from ...values import paths
from ...values.text import plural
from ..case import Case
from ..rule import Confirmation, Rule, Suspicion


def _find(case: Case) -> Iterator[Suspicion]:
    names, moved = case.model.optimizers or (), set(case.observed.parameters.moved)
    for foreign, replacements in zip(case.observed.loop.foreign, case.unoptimized.replacements):
        if not moved.isdisjoint(replacements):
            continue  # it holds master weights, and something copies them into the model
        count, subjects = plural(len(foreign.shapes), "parameter"), case.holding(replacements)
        fault = f"{names[foreign.optimizer]} holds {count} that the model does not have"
        if subjects:
            who = paths.summary(subjects)
            fault += f", while {who} is in no optimizer: it was replaced after the optimizer was made"
        yield Suspicion(subjects, f"{fault}. Make the optimizer after the last change to the model.", note=not subjects)


RULE = Rule("stale-optimizer", _find, confirmed_by=Confirmation.NO_DISPROOF)
