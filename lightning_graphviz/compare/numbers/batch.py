"""The stage of the batch: what came from the data."""

import math

from ...values.numbers import Activation, Labels
from ...values.text import shape_text
from ..grouping import grouped
from .comparison import BY_CHANCE, Comparison, Difference
from .differences import activation_distance, activation_text, capitalized, ratio, with_line
from .ports import PassPair

_TRUSTED_BITS = 8
_HALF = 1e-2  # what a cast may change
_MOST_TOLD = 3
_LEAST_BY_CHANCE, _MOST_BY_CHANCE = 5, 50  # by which the size of the values may vary, for many samples and for one


def is_too_small(data: Activation) -> bool:
    """Is so little kept of it that another could well look the same?"""
    return not data.summary.signature and not (data.labels and data.labels.bits >= _TRUSTED_BITS)


def data_name(data: Activation) -> str:
    if data.name.startswith("batch"):
        return data.name
    if data.takers and data.name != "input":
        return f"the input {data.name}"
    return with_line(f"the {data.name}", data.source)


def _twins(passes: PassPair) -> list[tuple[Activation, Activation]]:
    olds, news = (
        grouped((one.name, one) for one in run.activations if one.role == "data") for run in (passes.old, passes.new)
    )
    twins: list[tuple[Activation, Activation]] = []
    for name, alike in news.items():
        if len(olds.get(name, ())) == len(alike):
            twins += zip(olds[name], alike)
    return twins


def batch(passes: PassPair) -> Difference | None:
    runs, twins = passes.runs, _twins(passes)
    tolerance = _HALF if runs.is_coarse else runs.tolerances.forward
    found = [
        (a, b) for a, b in twins if a.summary.size != b.summary.size or (activation_distance(a, b) or 0) > tolerance
    ]
    runs.by_chance |= bool(found) and runs.other_seeds
    if runs.by_chance or runs.other_samples:
        samples = min((_rows(one) for pair in twins for one in pair if one.shape), default=1)  # a target may be flat
        found = [(a, b) for a, b in found if _is_beyond_chance(runs, a, b, samples)]
    if found:
        texts = grouped((data_name(b), _text(runs, a, b)) for a, b in found)
        details = "; ".join(f"{name} {alike[0]}" for name, alike in list(texts.items())[:_MOST_TOLD])
        return Difference(
            "batch", tuple(dict.fromkeys(b.name for _, b in found)), "in the batch", capitalized(details) + "."
        )
    if twins and not runs.other_samples and not any(is_too_small(b) for _, b in twins):
        runs.agree("the batch")
    return None


def _text(runs: Comparison, a: Activation, b: Activation) -> str:
    if a.summary.size != b.summary.size and ratio(a.summary, b.summary) < BY_CHANCE:
        return f"has the shape {shape_text(b.shape)}, not {shape_text(a.shape)}"
    return activation_text(a, b, by_size=runs.by_chance)


def _rows(data: Activation) -> int:
    return (data.shape or (1,))[0] or 1


def _is_beyond_chance(runs: Comparison, a: Activation, b: Activation, samples: int) -> bool:
    rows = [_rows(a), _rows(b)]
    given = [dict(run.conditions).get("batch size") for run in (runs.old, runs.new)]
    is_chosen = rows == given or all(count >= 8 and count.bit_count() == 1 for count in rows)  # as a batch size is
    if is_chosen and rows[0] != rows[1] and not runs.other_samples:
        return True
    values = min(a.summary.size, b.summary.size)
    if (
        a.labels
        and b.labels
        and values >= 16
        and _labels_are_beyond_chance(a.labels, b.labels, samples, is_alike=rows[0] == rows[1])
    ):
        return True
    labels = a.labels or b.labels
    if bool(a.labels) != bool(b.labels) and labels and labels.distinct > 2 and values >= 256:
        return True  # as pixels that are no longer divided by 255
    # A few samples vary much, and a loop may blank a batch at random.
    return (
        max(_LEAST_BY_CHANCE, min(math.exp(7 / math.sqrt(samples)), _MOST_BY_CHANCE))
        < ratio(a.summary, b.summary)
        < math.inf
    )


def _labels_are_beyond_chance(a: Labels, b: Labels, samples: int, *, is_alike: bool) -> bool:
    """A few long samples vary much in their padding and their words."""
    least, most = sorted((a.ignored, b.ignored))
    if most - least > 0.5 and (most == 1 or samples >= 4):
        return True
    few, many = sorted((a.distinct, b.distinct))
    return is_alike and samples >= 32 and many >= 5 * few
