"""`stale-gradient`: an optimizer steps on a gradient that was left from before a step."""

from collections.abc import Iterator

from ...values import paths
from ..case import Case
from ..rule import Rule, Suspicion


def _find(case: Case) -> Iterator[Suspicion]:
    for leftover in case.observed.episodes_of("reused"):
        if not (subjects := case.holding(case.trainable.intersection(leftover.names))):
            continue
        start = f"{leftover.optimizer} steps on a gradient of {paths.summary(subjects)}"
        if leftover.cause:
            fault = f"is partly left from the loss that {leftover.cause} stepped on, so that loss trains it too"
            advice = "Call its zero_grad() just before its own backward pass."
        else:
            fault, advice = "it has stepped on before, so past gradients add up", "Call zero_grad() after each step."
        message = f"{start} that {fault}. It first did at step {leftover.step}. {advice}"
        yield Suspicion(subjects, message, step=leftover.step)


RULE = Rule("stale-gradient", _find)
