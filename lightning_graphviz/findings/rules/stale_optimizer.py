"""`stale-optimizer`: an optimizer holds parameters that the model has replaced."""

from collections.abc import Iterator

from ...values import paths
from ...values.graph import Capture
from ...values.measurements import Observed
from ...values.text import plural
from ..parameters import unoptimized
from ..rule import Confirmation, Needs, Rule, Suspicion
from ..wording import Modules


def _find(capture: Capture, observed: Observed) -> Iterator[Suspicion]:
    names, modules, moved = capture.model.optimizers or (), Modules(capture.model), set(observed.parameters.moved)
    for foreign, replacements in zip(observed.loop.foreign, unoptimized(capture, observed).replacements):
        if not moved.isdisjoint(replacements):
            continue  # it holds master weights, and something copies them into the model
        subjects = modules.holding(replacements)
        message = (
            f"{names[foreign.optimizer]} holds {plural(len(foreign.shapes), 'parameter')} that the model does not have"
        )
        if subjects:
            message += (
                f", while {paths.summary(subjects)} is in no optimizer: it was replaced after the optimizer was made"
            )
        yield Suspicion(
            subjects, f"{message}. Make the optimizer after the last change to the model.", note=not subjects
        )


RULE = Rule("stale-optimizer", _find, Needs.TRAINING, Confirmation.NO_DISPROOF)
