"""How far apart two summaries of a tensor are, and that in words."""

import math

from ...values.numbers import UNIT, Activation, Labels, Summary
from ...values.text import number_text, plural

LAST_BITS = UNIT / 10  # the distance of tensors that differ in nothing else
_OF_OUR_SUMS = 5 * UNIT  # they are rounded in another way for another layout
_IN_PROPORTION = 0.01  # they are this close once both are brought to one size


def size_of(summary: Summary | None) -> float:
    """Its root mean square, or 0 where there is none."""
    return summary.rms if summary and isinstance(summary.rms, float | int) else 0.0


def _apart(a: Summary, b: Summary, size_a: float, size_b: float) -> float:
    """The root mean square of their difference, if they had these sizes. Each of three estimates may miss it."""
    projections = [(x * size_a - y * size_b) * UNIT for x, y in zip(a.signature, b.signature)]
    by_signature = math.hypot(*projections) / math.sqrt(len(projections) or 1)
    return max(by_signature, abs(abs(size_a) - abs(size_b)), abs(a.mean * size_a - b.mean * size_b) * UNIT)


def distance(a: Summary | None, b: Summary | None, floor: float = 0.0, *, by_size: bool = False) -> float | None:
    """‖a − b‖ over the larger of them, and 0 only for the same bits. None if they can't be compared.

    Below `floor`, a size is taken for noise.
    """
    if a is None or b is None or a.size != b.size or a.rms is None or b.rms is None:
        return None
    if a == b:
        return None if a.rms == "non-finite" else 0.0
    if "non-finite" in (a.rms, b.rms):
        return math.inf
    size_a, size_b = size_of(a), size_of(b)
    apart = abs(size_a - size_b) if by_size else min(_apart(a, b, size_a, size_b), size_a + size_b)
    if a.signature and a.checksum == b.checksum and apart < _OF_OUR_SUMS * size_a:
        return 0.0
    return max(apart / max(size_a, size_b, floor, 1e-300), LAST_BITS)


def ratio(a: Summary | None, b: Summary | None) -> float:
    """Of the larger size to the smaller; 1 where that is not known."""
    if a is None or b is None or a.rms is None or b.rms is None or a.rms == b.rms:
        return 1.0
    smaller, larger = sorted((size_of(a), size_of(b)))
    return larger / smaller if smaller else math.inf


def is_in_proportion(a: Summary, b: Summary) -> bool:
    return _apart(a, b, 1, 1) < _IN_PROPORTION * (distance(a, b) or 0)


def _labels_differ(a: Labels | None, b: Labels | None) -> bool:
    if a is None or b is None:
        return False
    same_digest = (a.digest - b.digest) % 2 ** min(a.bits, b.bits, 64) == 0
    return (a.distinct, a.ignored, a.bits) != (b.distinct, b.ignored, b.bits) or not same_digest


def _has_other_numbers(a: Activation, b: Activation) -> bool:
    """Are they whole in only one run? That is looked for in what the step itself makes."""
    return bool(a.labels) != bool(b.labels) and not any(one.maker or one.gradient for one in (a, b))


def activation_distance(a: Activation, b: Activation, floor: float = 0.0) -> float | None:
    if _labels_differ(a.labels, b.labels):
        return math.inf
    apart = distance(a.summary, b.summary, floor)
    if apart is None and _has_other_numbers(a, b):
        return math.inf
    return 0.0 if apart is None and a.labels and b.labels else apart


def with_line(text: str, line: str) -> str:
    return f"{text} ({line})" if line else text


def capitalized(text: str) -> str:
    """A name stays as it is."""
    return "T" + text[1:] if text.startswith("the ") else text


def percent(share: float) -> str:
    return f"{number_text(100 * share, 2)}%"


def values_text(before: float, after: float) -> str:
    """With as many digits as tell them apart."""
    for digits in (3, 4, 5, 6, 7):
        if number_text(before, digits) != number_text(after, digits):
            return f"{number_text(before, digits)} → {number_text(after, digits)}"
    return f"{number_text(before)} in both"


def _factor_text(factor: float) -> str:
    if abs(factor - 0.5) < 0.001:
        return "half as large"
    return f"{number_text(factor, 3 if abs(factor - 1) > 0.01 else 5)} times as large"


def difference_text(a: Summary, b: Summary, *, by_size: bool = False) -> str:
    """`is 255 times as large (rms 0.6 → 153)`, or `differs by 31% (…)`."""
    if "non-finite" in (a.rms, b.rms):
        return f"is not finite in the {'first' if a.rms == 'non-finite' else 'second'} run"
    before, after = size_of(a), size_of(b)
    if a.size == 1:
        return f"differs: {values_text(math.copysign(before, a.mean), math.copysign(after, b.mean))}"
    sizes = f"(rms {values_text(before, after)})"
    if not before or not after:
        return f"is all zeros in the {'second' if before else 'first'} run {sizes}"
    apart = distance(a, b) or 0.0
    if by_size or ratio(a, b) >= 2 or is_in_proportion(a, b):
        return f"is {_factor_text(after / before)} {sizes}"
    if _apart(a, b, 1, -1) < _IN_PROPORTION:
        return f"has the opposite sign {sizes}"
    means = a.mean * UNIT * before, b.mean * UNIT * after
    if abs(means[0] - means[1]) > apart * max(before, after) / 2:
        sizes = f"(mean {values_text(*means)})"
    return f"differs by {percent(apart)} {sizes}"


def activation_text(a: Activation, b: Activation, *, by_size: bool) -> str:
    if ratio(a.summary, b.summary) < 2:
        if a.labels and b.labels and _labels_differ(a.labels, b.labels):
            return _labels_text(a.labels, b.labels)
        if _has_other_numbers(a, b) and (labels := a.labels or b.labels):
            values = plural(labels.distinct, "distinct value")
            return f"has only whole numbers in the {'first' if a.labels else 'second'} run, with {values}"
    return difference_text(a.summary, b.summary, by_size=by_size)


def _labels_text(a: Labels, b: Labels) -> str:
    texts = []
    if a.distinct != b.distinct:
        texts.append(f"{plural(b.distinct, 'distinct value')}, not {a.distinct:,}")
    if a.ignored != b.ignored:
        texts.append(f"{b.ignored:.0%} negative values, not {a.ignored:.0%}")
    return "has " + ", and ".join(texts) if texts else "has other values, or the same in another order"
