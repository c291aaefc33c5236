"""The stages that are about parameters and buffers: at the start, in an optimizer's step, and after it."""

import math
from collections.abc import Callable, Iterator, Sequence

from ...values import paths
from ...values.numbers import Summary, WeightNumbers
from ...values.text import plural
from .comparison import SINGLE, Comparison, Difference, Stage
from .differences import LAST_BITS, difference_text, distance, is_in_proportion, ratio, size_of, values_text, with_line

WeightPair = tuple[WeightNumbers, WeightNumbers]

_SINGLE, _HALF = 1e-4, 1e-2  # what a cast or a reload may change in a weight
_UNRELATED = 0.3  # two draws are 1.4 apart, which a signature puts above this
_SAME_RATE = 1e-5
_BY_MASKS = 1.5  # times. A sum in the place of a mean makes it two at least
_ULP, _HALF_ULP = 2.0**-23, 2.0**-7


def twins_of(runs: Comparison) -> list[WeightPair]:
    old = {runs.renamed(weight.name): weight for weight in runs.old.weights}
    return [(old[b.name], b) for b in runs.new.weights if b.name in old and old[b.name].start.size == b.start.size]


def are_redrawn(twins: Sequence[WeightPair]) -> bool:
    """Is every weight that is no constant unrelated to its twin?"""
    spread = [(a, b) for a, b in twins if b.start.size >= 32 and size_of(b.start) and abs(b.start.mean) < 500_000]
    trained = [(a, b) for a, b in spread if b.step is not None] or spread
    return bool(trained) and all((distance(a.start, b.start) or 0) > _UNRELATED for a, b in trained)


def _difference(runs: Comparison, stage: Stage, found: Sequence[WeightPair], place: str, details: str) -> Difference:
    """`place` has a gap for where. It is left out if that is all that could differ there."""
    names = [b.name for _, b in found]
    is_of_trained = stage in ("gradient", "update") and all(a.step is not None and b.step is not None for a, b in found)
    others = {weight.name for weight in runs.new.weights if weight.step is not None or not is_of_trained}.difference(
        names
    )
    subjects, where = paths.cover(names, others), ""
    if len(subjects) == 1:
        where = with_line(f", at {subjects[0]}", runs.captures[1].first_lines.get(subjects[0], ""))
    elif others:
        where = f", at {paths.summary(subjects)}"
    return Difference(stage, tuple(subjects), place.format(where), details)


def _beyond_chance(a: Summary, b: Summary) -> bool:
    return b.size >= 8 and ratio(a, b) > 1.25 * math.exp(6 / math.sqrt(b.size))


def at_start(runs: Comparison, twins: Sequence[WeightPair]) -> Difference | None:
    found, floors = [], _floors(twins, lambda weight: weight.start, SINGLE.floor)
    for a, b in twins:
        if (distance(a.start, b.start, floors[b.name]) or 0) > (_HALF if a.is_half or b.is_half else _SINGLE):
            found.append((a, b))
    if found and runs.other_seeds:
        runs.by_chance = True
        found = [(a, b) for a, b in found if _beyond_chance(a.start, b.start)]
    if not found:
        if twins:
            runs.agree("the weights")
        return None
    a, b = max(found, key=lambda pair: _beyond_chance(pair[0].start, pair[1].start))
    details = f"{b.name} {difference_text(a.start, b.start, by_size=runs.by_chance)}."
    if 2 * len(found) < len(twins):
        runs.agree("the other weights")
    return _difference(runs, "weights", found, "in the first weights{}", details)


def _floors(
    twins: Sequence[WeightPair], of: Callable[[WeightNumbers], Summary | None], share: float
) -> dict[str, float]:
    """For each weight, the size below which its figure may be noise."""
    largest: dict[str, float] = {}
    for a, b in twins:
        module = paths.parent(b.name)
        largest[module] = max(largest.get(module, 0), size_of(of(a)), size_of(of(b)))
    of_model = max(largest.values(), default=0) / 100
    return {b.name: share * max(largest[paths.parent(b.name)], of_model) for _, b in twins}


def _of_step(twins: Sequence[WeightPair], index: int) -> list[WeightPair]:
    return [(a, b) for a, b in twins if a.step == b.step == index]


def samples_text(runs: Comparison, index: int) -> str:
    """How the runs gather the samples of a step in different ways, if they do."""
    was, now, texts = runs.old.steps[index].passes, runs.new.steps[index].passes, []
    if runs.old.ranks != runs.new.ranks:
        texts.append(f"is taken on {plural(runs.new.ranks, 'rank')}, not {runs.old.ranks}")
    if was != now:
        texts.append(f"comes after {plural(now, 'backward pass', 'backward passes')}, not {was}")
    return f"the step {', and '.join(texts)}" if texts else ""


def has_same_gradients(runs: Comparison, twins: Sequence[WeightPair]) -> bool:
    """As closely as outputs agree, which they can only if no ReLU has flipped."""
    floors = _floors(twins, lambda weight: weight.gradient, runs.tolerances.floor)
    distances = [distance(a.gradient, b.gradient, floors[b.name]) for a, b in twins]
    return max((apart for apart in distances if apart is not None), default=1) < SINGLE.forward


def _may_be_of_other_masks(runs: Comparison, twins: Sequence[WeightPair]) -> bool:
    """Samples that are split in another way get other dropout masks. That leaves a gradient about as large."""
    if not any(one.draws for one in runs.new.passes):
        return False
    was = math.hypot(*(size_of(a.gradient) * math.sqrt(a.start.size) for a, _ in twins))
    now = math.hypot(*(size_of(b.gradient) * math.sqrt(b.start.size) for _, b in twins))
    return max(was, now) < _BY_MASKS * min(was, now)


def gradient(runs: Comparison, twins: Sequence[WeightPair], index: int) -> Difference | None:
    twins = _of_step(twins, index)
    floors = _floors(twins, lambda weight: weight.gradient, runs.tolerances.floor)
    found, distances = [], []
    for a, b in twins:
        apart = distance(a.gradient, b.gradient, floors[b.name], by_size=runs.is_coarse)
        if apart is None or b.gradient is None:
            continue
        distances.append(apart)
        if runs.stands_out(apart, runs.gradient_tolerance(b.gradient.size, is_exact=runs.is_exact)):
            found.append((a, b))
    if not found:
        runs.note(max(distances, default=LAST_BITS))
        if distances:
            runs.agree("the optimizer's gradient")
        return None
    if runs.other_samples and _may_be_of_other_masks(runs, twins):
        runs.by_chance = runs.other_seeds = True
        return None
    a, b = max(found, key=lambda pair: size_of(pair[1].gradient) * math.sqrt(pair[1].start.size))
    was, now = a.gradient or a.start, b.gradient or b.start
    details = f"That of {b.name} {difference_text(was, now, by_size=runs.is_coarse)}."
    if runs.other_samples and not is_in_proportion(was, now):
        details += " They may have had other samples, as only the first batch of the first rank is recorded."
    place = f"in the gradient that {runs.new.steps[index].optimizer} gets{{}}"
    if samples := samples_text(runs, index):
        place += f", where {samples}"
    return _difference(runs, "gradient", found, place, details)


def rates(runs: Comparison, twins: Sequence[WeightPair], index: int) -> Difference | None:
    was, now = runs.old.steps[index], runs.new.steps[index]
    if len(was.rates) != len(now.rates):
        return None
    for group, (a, b) in enumerate(zip(was.rates, now.rates)):
        if a is not None and b is not None and not math.isclose(a, b, rel_tol=_SAME_RATE):
            name = f"{now.optimizer}'s group {group}" if len(now.rates) > 1 else now.optimizer
            moved = [] if runs.by_chance else list(_other_updates(runs, _of_step(twins, index)))
            details = f"The rate of {name} differs: {values_text(a, b)}."
            found = _difference(runs, "update", moved, "in the update{}", details) if moved else None
            return (found or Difference("update", (now.optimizer,), "in the update", details))._replace(is_of_rate=True)
    return None


def _other_updates(runs: Comparison, twins: Sequence[WeightPair]) -> Iterator[WeightPair]:
    """Adam makes a whole step of a gradient that is noise. So unless that had the same bits, only sizes count."""
    floors = _floors(twins, lambda weight: weight.gradient, runs.tolerances.floor)
    for a, b in twins:
        is_exact = runs.is_exact and a.gradient is not None
        if b.update is None or not (is_exact or min(size_of(a.gradient), size_of(b.gradient)) > floors[b.name]):
            continue
        rounding = 2 * size_of(b.start) * (_HALF_ULP if a.is_half or b.is_half else _ULP)  # of the weight itself
        tolerance = 1e-3 if is_exact else max(0.1 + 1.5 / math.sqrt(b.update.size), 2 * runs.noise)
        if (distance(a.update, b.update, rounding / tolerance, by_size=not is_exact) or 0) > tolerance:
            yield a, b


def update(runs: Comparison, twins: Sequence[WeightPair], index: int) -> Difference | None:
    twins = _of_step(twins, index)
    if found := list(_other_updates(runs, twins)):
        a, b = max(found, key=lambda pair: distance(pair[0].update, pair[1].update) or 0)
        text = difference_text(a.update or a.start, b.update or b.start, by_size=not runs.is_exact)
        return _difference(runs, "update", found, "in the update{}", f"That of {b.name} {text}.")
    if any(a.update != b.update for a, b in twins):
        runs.note(LAST_BITS)
    if any(size_of(b.update) for _, b in twins):
        runs.agree("the update")
    return None


def trained_by_one(runs: Comparison, twins: Sequence[WeightPair]) -> Difference | None:
    if runs.old.is_partial or runs.new.is_partial:
        return None
    found = [(a, b) for a, b in twins if (a.step is None) != (b.step is None)]
    if not found:
        return None
    b = found[0][1]
    details = f"{b.name} is trained in the first batch only by the {'first' if b.step is None else 'second'} run."
    return _difference(runs, "update", found, "in the update{}", details)


def state(runs: Comparison, twins: Sequence[WeightPair]) -> Difference | None:
    """An average of weights that begin at zero has their noise, unless all had the same bits."""
    floors = _floors(twins, lambda weight: weight.after or weight.start, 0 if runs.is_exact else 1)
    has_ended = not (runs.old.is_partial or runs.new.is_partial)
    found, texts = [], []
    for a, b in twins:
        if a.step is not None or b.step is not None:
            continue
        if a.after and b.after and not runs.by_chance and not runs.other_samples:
            apart = distance(a.after, b.after, floors[b.name]) or 0
            tolerance = _HALF if a.is_half or b.is_half else 1e-5 if runs.is_exact else runs.tolerances.backward
            if runs.stands_out(apart, tolerance):
                found.append((a, b))
                texts.append(f"{b.name} then {difference_text(a.after, b.after)}.")
        elif has_ended and (a.after is None) != (b.after is None) and (runs.is_exact or size_of(b.start)):
            still, side = (a, "first") if b.after else (b, "second")
            how = "does not change"
            if still.is_stuck:
                how = "is written to and does not change" + (", in half precision" if still.is_half else "")
            found.append((a, b))
            texts.append(f"In the {side} run {b.name} {how}; in the other it changes.")
    return _difference(runs, "state", found, "in the state after the update{}", texts[0]) if found else None
