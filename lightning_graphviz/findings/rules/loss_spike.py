"""`loss-spike`: a loss jumped far above all that it had been. It is a warning if the run did not recover."""

from collections.abc import Iterator

from ...values import paths
from ...values.measurements import Episode
from ...values.text import number_text
from ..case import Case, the_loss, times
from ..rule import Rule, Suspicion

_JUMPS = {
    "data": "{name} was {times} its usual size",
    "weight": "{name} rose {times}",
    "rate": "the rate of {name} rose {times}",
    "gradient": "the gradient grew most in {name}, {times}",
}
_OVERSHOOT = 10
_ADVICE = {"data": "Check that batch, or clip the gradient.", "rate": "Check the schedule."}


def _jump_text(jump: Episode) -> str:
    if not jump.before:
        return f"{jump.names[0]} was no longer zero"
    text = _JUMPS[jump.cause].format(name=jump.names[0], times=times(jump.after / jump.before))
    if jump.step == jump.until:
        return text
    return f"{text.replace('grew most', 'grew first')}, at step {jump.step}"


def _changes_the_task(jump: Episode, spike: Episode) -> bool:
    """A reward that sets in lifts the loss for good. So does a term, with no peak far above the new level."""
    if jump.cause == "weight":
        return spike.peak < _OVERSHOOT * spike.after
    return jump.cause == "data" and not jump.before


def _outcome(spike: Episode) -> str:
    if spike.until is not None:
        return f"and came back at step {spike.until}"
    if spike.cause and spike.is_gradual:
        return "and has not recovered"
    if spike.cause:
        return f"and has not recovered: it stays near {number_text(spike.after)}"
    return "and the run ended too soon to tell if it comes back"


def _suspicion(spike: Episode, case: Case) -> Suspicion:
    (name,) = spike.names
    loss = the_loss(name)
    before, peak = number_text(spike.before), number_text(spike.peak)
    rise = f"From step {spike.step} on {loss} climbed" if spike.is_gradual else f"At step {spike.step} {loss} jumped"
    message = f"{rise} from {before} to {peak}, {_outcome(spike)}."
    jumps = [jump for jump in case.observed.episodes_of("jumped") if jump.until == spike.step]
    if jumps:
        message += f" Unusual then: {'; '.join(dict.fromkeys(map(_jump_text, jumps)))}."
    dead = [one for died in case.observed.episodes_of("died") if died.step == spike.step for one in died.names]
    if modules := case.holding(dead):
        message += f" Since then the gradient of {paths.summary(modules)} has died."
    has_new_task = not dead and any(_changes_the_task(jump, spike) for jump in jumps)
    if spike.cause and not has_new_task:
        advice = (_ADVICE[jump.cause] for jump in jumps if jump.cause in _ADVICE)
        message += f" {next(advice, 'Lower the learning rate, warm it up, or clip the gradient.')}"
    outputs = [loss.output for loss in case.losses if loss.graph.name == name]
    details = (f"step {spike.step}: {before} → {peak}",)
    return Suspicion([], message, outputs, note=has_new_task or not spike.cause, step=spike.step, details=details)


def _find(case: Case) -> Iterator[Suspicion]:
    for spike in case.observed.episodes_of("spike"):
        yield _suspicion(spike, case)


RULE = Rule("loss-spike", _find)
