"""Where two runs part: the first thing in which their numbers differ, stage by stage (docs/reference/comparing.md)."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from ...values import paths
from ...values.flat_settings import LocalChange, differing, setting_texts
from ...values.graph import Capture
from ...values.text import clip, listing, number_text
from ..changes import Change
from ..pair import Pair
from . import weights
from .backward import backward
from .batch import batch
from .comparison import Comparison, Difference, Parting
from .differences import LAST_BITS, capitalized, percent
from .forward import forward, has_same_loss
from .later import Histories
from .ports import PassPair

__all__ = ["NumbersDiff", "Parting", "compare_numbers", "why_not_comparable"]

_LONGEST_CAUSE = 100
_NOTHING = "None of their numbers could be compared."
_OF_THE_BATCH = ("batch size", "shuffle")
_OF_THE_GRADIENT = ("clip", "grad_norm", "accumul")
_OF_THE_RATE = ("lr", "learning_rate", "schedul", "warmup")


@dataclass(frozen=True)
class NumbersDiff:
    parted: Parting | None = None
    caveat: str = ""  # for the headline: why the numbers are not simply the same, if they do not part
    remarks: tuple[str, ...] = ()
    other_seeds: bool = False
    # How far apart each module's outputs are, from 0 to 2 or infinite. Only a picture asks.
    distances: Callable[[], Mapping[str, float]] = field(default=dict, compare=False)

    @property
    def is_void(self) -> bool:
        """Could nothing be compared, as between whole weights and shards?"""
        return self.caveat == _NOTHING


def why_not_comparable(old: Capture, new: Capture) -> str:
    if old.numbers is None or new.numbers is None:
        side = "the first has" if new.numbers else "the second has" if old.numbers else "neither has"
        return f"{side} {'none' if old.numbers or new.numbers else 'any'} stored"
    if old.rank != new.rank:
        return "they are of different ranks"
    if old.numbers.step != new.numbers.step:
        return f"the first began at step {old.numbers.step}, and the second at step {new.numbers.step}"
    return ""


def compare_numbers(
    old: Capture,
    new: Capture,
    names: Mapping[str, str],
    pairs: Sequence[Pair],
    changes: Sequence[Change],
    settings: Mapping[str, Sequence[LocalChange]],
) -> NumbersDiff:
    """`settings` has the places of each setting that changed, by its sentence."""
    if old.numbers is None or new.numbers is None or why_not_comparable(old, new):
        return NumbersDiff(remarks=(f"not compared, as {why_not_comparable(old, new)}",))
    runs = Comparison(old.numbers, new.numbers, (old, new), names, list(pairs))
    twins, was, now = weights.twins_of(runs), runs.old, runs.new
    runs.other_seeds = was.seed != now.seed or (was.draws != now.draws and weights.are_redrawn(twins))
    runs.other_samples = bool(was.steps and now.steps and weights.samples_text(runs, 0))
    found = next(filter(None, _first_step(runs, twins)), None)
    histories = Histories(runs)
    found = found or histories.parting()
    conditions = {
        name: " → ".join(setting_texts([a, b])) for name, a, b in differing(runs.old.conditions, runs.new.conditions)
    }
    remarks = [*runs.remarks, *(f"{name}: {values}" for name, values in conditions.items())]
    if runs.other_samples and not (found and found.stage == "gradient"):
        remarks.append(f"the batches differ by design, as {weights.samples_text(runs, 0)}")
    distances = cache(partial(_distances, runs))
    if found is None:
        caveat, remark = _agreement(runs, histories)
        return NumbersDiff(None, caveat, tuple(filter(None, [remark, *remarks])), runs.other_seeds, distances)
    causes = [f"{name}: {conditions[name]}" for name in _OF_THE_BATCH if name in conditions and found.stage == "batch"]
    causes += _causes(found, runs, changes, settings)
    return NumbersDiff(_worded(found, runs, histories, causes), "", tuple(remarks), runs.other_seeds, distances)


def _first_step(runs: Comparison, twins: Sequence[weights.WeightPair]) -> Iterator[Difference | None]:
    """Each stage is run only if all before it have found nothing."""
    yield weights.at_start(runs, twins)
    steps = min(len(runs.old.steps), len(runs.new.steps))
    for index in range(steps + 1):
        if index and runs.agreed and (index < steps or any(one.after_steps == index for one in runs.new.passes)):
            runs.agreed = ["the earlier optimizer steps"]
        for passes in _passes_before(runs, index):
            yield batch(passes)
            yield _in_passes(passes, twins)
        if index < steps:
            runs.by_chance |= runs.other_seeds and runs.other_samples
            yield None if runs.by_chance else weights.gradient(runs, twins, index)
            yield weights.rates(runs, twins, index)
            yield None if runs.by_chance else weights.update(runs, twins, index)
    if not runs.by_chance and not runs.other_samples:  # other samples may reach other experts
        yield weights.trained_by_one(runs, twins)
    yield weights.state(runs, twins)


def _passes_before(runs: Comparison, step: int) -> Iterator[PassPair]:
    olds, news = ([one for one in run.passes if one.after_steps == step] for run in (runs.old, runs.new))
    return (PassPair(runs, old, new) for old, new in zip(olds, news))


def _in_passes(passes: PassPair, twins: Sequence[weights.WeightPair]) -> Difference | None:
    runs, agreed = passes.runs, passes.runs.agreed.copy()
    if runs.other_samples:
        runs.note(LAST_BITS)
        return None
    found = forward(passes)
    if found and not passes.is_first and "the weights" in agreed:  # they may have been edited since
        runs.agreed = ["the earlier passes", *runs.agreed[len(agreed) :]]
    if runs.by_chance:
        return found
    found = found or backward(passes)
    if found and found.may_be_harmless and has_same_loss(passes) and weights.has_same_gradients(runs, twins):
        # As when a refactoring moves a transposition from a module to its parent.
        runs.remarks.append(f"they differ {found.place}, with no effect on the loss or the gradient")
        runs.agreed = [*agreed, "the loss"]
        runs.note(LAST_BITS)
        return None
    return found


def _distances(runs: Comparison) -> dict[str, float]:
    """Of each module's output in its first pass."""
    distances: dict[str, float] = {}
    if not (runs.by_chance or runs.other_samples):
        for old, new in zip(runs.old.passes, runs.new.passes):
            distances = PassPair(runs, old, new).distances() | distances
    return distances


def _causes(
    found: Difference, runs: Comparison, changes: Sequence[Change], settings: Mapping[str, Sequence[LocalChange]]
) -> list[str]:
    """The changes that are in the very place."""

    def is_there(path: str) -> bool:
        return any(paths.within(path, subject) or (path and paths.within(subject, path)) for subject in found.subjects)

    def explains(setting: LocalChange) -> bool:
        words = f"{setting.owner} {setting.name}".lower()
        if found.is_of_rate:
            return not setting.path and any(word in words for word in _OF_THE_RATE)
        if found.stage == "gradient":
            return any(word in words for word in _OF_THE_GRADIENT)
        if found.stage == "update":
            return not setting.path and bool(setting.owner) and setting.owner.split()[0] in optimizers
        if found.stage != "later" and (found.is_of_loss or found.is_before or not found.subjects):
            return not setting.path and bool(setting.owner) and setting.owner.split()[0] not in optimizers
        return found.stage in ("forward", "backward", "state") and bool(setting.path) and is_there(setting.path)

    optimizers = {step.optimizer for step in runs.new.steps}
    # Of a model's own `lr` and its optimizer's, the later is enough.
    causes = list({places[0].values: text for text, places in settings.items() if any(map(explains, places))}.values())
    if found.stage in ("weights", "forward", "backward", "update") and not found.is_of_rate:
        for change in changes:
            if change.kind != "renamed" and any(is_there(edit.subject) for edit in change.edits):
                causes.append(change.message)
    return causes


def _agreed_text(agreed: Sequence[str]) -> str:
    text = agreed[0] if len(agreed) == 1 else f"{', '.join(agreed[:-1])} and {agreed[-1]}"
    verb = "agrees" if len(agreed) == 1 and not text.endswith(("weights", "before it", "steps", "passes")) else "agree"
    return f"{text} {verb}"


def _worded(found: Difference, runs: Comparison, histories: Histories, causes: Sequence[str]) -> Parting:
    step = runs.new.step if found.step is None else found.step
    when = f"between steps {step:,} and {found.until:,}" if (found.until or step) > step else f"at step {step:,}"
    cause = f", with {listing([clip(cause, _LONGEST_CAUSE) for cause in causes], 2)}" if causes else ""
    details = found.details
    if runs.by_chance:
        details += " The runs had other random draws, but this is beyond chance."
    elif histories.agree_until is not None and step > runs.new.step:
        details += f" Up to step {min(histories.agree_until, step - 1):,} they agree."
    elif runs.agreed:
        details += f" {capitalized(_agreed_text(runs.agreed))}."
    headline = f"The runs part {when}, {found.place}{cause}."
    return Parting(found.stage, step, found.subjects, headline, details, found.op, found.is_before, found.is_of_loss)


def _agreement(runs: Comparison, histories: Histories) -> tuple[str, str]:
    """For runs that do not part: what the headline says if they are not simply the same, and a remark."""
    remark = f"at step {runs.new.step:,} {_agreed_text(runs.agreed)}" if runs.agreed and not runs.by_chance else ""
    if runs.by_chance:
        caveat = "The runs had other random draws, and their first step differs by no more than chance."
    elif not runs.agreed:
        return _NOTHING, ""
    elif runs.noise > runs.tolerances.backward and not runs.is_coarse:
        caveat, remark = (
            f"The numbers drift apart by up to {percent(runs.noise)} in the first step, at no one place.",
            "",
        )
    elif runs.other_seeds:
        caveat = "The first step agrees. After it the runs have other seeds."
    elif not histories.has_same_data:
        caveat = "The first step agrees. Later losses are of other samples, and are not compared."
    elif histories.drift_from is not None:
        caveat = (
            f"The losses drift apart from step {histories.drift_from:,} on, with no step that stands out from rounding."
        )
    else:
        is_followed = histories.agree_until is not None and histories.agree_until > runs.new.step
        return "", remark + (f"; so does the loss up to step {histories.agree_until:,}" if is_followed else "")
    if histories.rates_from is not None:
        caveat += (
            f" The rates differ from step {histories.rates_from:,} on, as they may if a scheduler follows the loss."
        )
    if ends := histories.unlike_ends():
        caveat += (
            f" The loss ends near {number_text(ends[0])} in the first run, and {number_text(ends[1])} in the second."
        )
    return caveat, remark
