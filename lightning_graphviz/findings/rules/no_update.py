"""`no-update`: parameters get a gradient and their optimizer steps, yet they never move."""

from collections.abc import Iterator

from ...values import paths
from ...values.graph import Capture
from ...values.measurements import Observed
from ..rule import Confirmation, Needs, Rule, Suspicion
from ..wording import Modules

_CAUSES = {
    "cleared": "Its gradient is gone by the time of the step. Call zero_grad() after step(), or before backward().",
    "zero rate": "Its learning rate is zero.",
    "unknown": "Look for a learning rate that is far too small, or for code that puts the old weights back.",
}
_ROUNDED = "Each update is rounded away in {}. Keep the weights in float32, with mixed precision."


def _find(capture: Capture, observed: Observed) -> Iterator[Suspicion]:
    modules = Modules(capture.model)
    for still in observed.episodes_of("still"):
        if subjects := modules.holding(modules.trainable(still.names)):
            cause = _CAUSES.get(still.cause) or _ROUNDED.format(still.cause)
            message = (
                f"{paths.summary(subjects)} gets a gradient and {still.optimizer} steps, yet it never moves. {cause}"
            )
            yield Suspicion(subjects, message, note=still.cause == "zero rate", step=still.step)


RULE = Rule("no-update", _find, Needs.TRAINING, Confirmation.PROOF)
