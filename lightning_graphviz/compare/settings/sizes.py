"""How the sizes of a pair's activations changed, to tell a number that followed them from one that was chosen."""

import math
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from operator import mul

from ...values.base import Shape
from ..pair import Pair

Resize = tuple[int, int]  # before and after


def _resizes(was: Shape, now: Shape) -> set[Resize]:
    return {(a, b) for a, b in zip(was, now) if a and b and a != b}


def _counts(shape: Shape) -> Shape:
    """The numbers of samples, of tokens and so on up to that of elements, counted from either end."""
    sizes = [size or 0 for size in shape]
    return (*accumulate(sizes, mul), *accumulate(reversed(sizes), mul))


class Sizes:
    def __init__(self, pair: Pair) -> None:
        self._pair = pair

    def _partners(self) -> Iterator[tuple[int, int]]:
        """With the reshapes that matched ops take: after a Linear, only those still show the batch's size."""
        old, new = self._pair.old, self._pair.new
        for a, b in self._pair.pairs.items():
            yield a, b
            for was, now in zip(old.nodes[a].inputs, new.nodes[b].inputs):
                if was is not None and now is not None and was not in old.labels and now not in new.labels:
                    yield was, now

    @cached_property
    def _shapes(self) -> set[tuple[Shape, Shape, bool]]:
        """Before and after, and whether it is a parameter's."""
        old, new = self._pair.old.nodes, self._pair.new.nodes
        changed = ((old[a], new[b]) for a, b in self._partners() if old[a].shapes != new[b].shapes)
        return {
            (was.shape, now.shape, now.kind == "parameter")
            for was, now in changed
            if was.shape and now.shape and len(was.shape) == len(now.shape)
        }

    @cached_property
    def of_data(self) -> set[Resize]:
        """Those of the batch's size or a sequence's length: any that no parameter's shape explains."""
        of_parameters = {size for was, now, is_parameter in self._shapes if is_parameter for size in _resizes(was, now)}
        return {size for was, now, _ in self._shapes for size in _resizes(was, now)} - of_parameters

    @cached_property
    def _all(self) -> set[Resize]:
        return {size for was, now, _ in self._shapes for size in _resizes((*was, *_counts(was)), (*now, *_counts(now)))}

    def account_for(self, before: object, after: object) -> bool:
        """Is the number a size, as in `/ batch_size` and `/ sqrt(width)`, or does it go with one of the data?"""
        if not isinstance(before, (int, float)) or not isinstance(after, (int, float)) or not before or not after:
            return False
        for power in (1, -1, 2, -2, -4):  # attention may scale both queries and keys, each by a fourth root
            a, b = _power(before, power), _power(after, power)
            if any(_close(a, was - less) and _close(b, now - less) for was, now in self._all for less in (0, 1)):
                return True
            if abs(power) == 1 and any(_close(a * now, b * was) for was, now in self.of_data):
                return True
        return False


def _power(number: float, power: int) -> float:
    """Without the OverflowError of `**`."""
    size = abs(number) if power > 0 else 1 / abs(number)
    return math.prod([size] * abs(power))


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)
