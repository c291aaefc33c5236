"""`no-update`: parameters get a gradient and their optimizer steps, yet they do not move."""

from collections.abc import Iterator

from ...values import paths
from ...values.graph import Capture
from ...values.measurements import Episode
from ..case import Case
from ..rule import Rule, Suspicion

_CAUSES = {
    "cleared": "Its gradient is gone by the time of the step. Call zero_grad() after step(), or before backward().",
    "zero rate": "Its learning rate is zero.",
    "stalled": "Its learning rate is zero.",
    "unknown": "Look for a learning rate that is far too small, or for code that puts the old weights back.",
}
_ROUNDED = "Each update is rounded away in {}. Keep the weights in float32, with mixed precision."


def _tiny(still: Episode, capture: Capture) -> str:
    gradients = {p.name: p.gradient for p in capture.model.parameters if isinstance(p.gradient, float)}
    own = max((gradients.get(name, 0.0) for name in still.names), default=0.0)
    ratio = f": at most {own / max(gradients.values()):.0e} of the model's largest" if own else ""
    return (
        f"Its gradient is too small to change a bit of its weights{ratio}. Look for saturated activations on the way "
        "to the loss, or add skip connections or normalization."
    )


def _message(subject: str, still: Episode, capture: Capture) -> str:
    if still.cause == "no step":
        return f"{subject} gets a gradient, yet it never moves: no step of {still.optimizer} was taken. Call step()."
    start = f"{subject} gets a gradient and {still.optimizer} steps, yet it"
    if still.cause in ("zero rate", "stalled") and still.step > capture.step:
        fall = "its learning rate fell to zero or next to it"
        return f"{start} has not moved since step {still.step}, when {fall}. Check the schedule."
    if still.cause == "cleared" and still.step > capture.step:
        return f"{start} has not moved since step {still.step}. {_CAUSES[still.cause]}"
    if still.cause == "tiny":
        return f"{start} never moves. {_tiny(still, capture)}"
    return f"{start} never moves. {_CAUSES.get(still.cause) or _ROUNDED.format(still.cause)}"


def _find(case: Case) -> Iterator[Suspicion]:
    for still in case.observed.episodes_of("still"):
        if subjects := case.holding(case.trainable.intersection(still.names)):
            message = _message(paths.summary(subjects), still, case.capture)
            yield Suspicion(subjects, message, note=still.cause == "zero rate", step=still.step)


RULE = Rule("no-update", _find)
