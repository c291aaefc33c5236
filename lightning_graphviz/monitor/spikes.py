"""Watches a loss for a spike, and keeps the latest steps' figures to tell what led up to one, or to a NaN.

Healthy losses jump hundreds of times in their first steps and tens of times later, so height alone tells nothing.
What marks a fault is that the loss stays up.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from statistics import fmean, median

from msgspec.structs import replace

from ..values import paths
from ..values.measurements import Episode

_EARLY = 20  # steps
_EARLY_HEIGHT, _HEIGHT = 1_000, 10  # times the largest loss so far
_AS_GOOD_AS_ZERO = 0.01  # of the largest loss before a spike
_LEAST_EARLY = 0.1  # a trained model's first few samples may all be easy
_AFTER_RECOVERY = 3  # times the largest before it is all that a spike adds to that, or it would hide a later one
_BEFORE, _JUST_BEFORE = 50, 10  # the steps that tell a loss's level, and that it was still there
_WINDOW, _LASTING = 20, 50  # it has come back if the median of so many steps has; or else it lasts after so many

_CLIMB, _CLIMB_STEPS = 100_000, 100  # a loss that grows so many times in so many steps runs away, jump or no jump

_RECENT = 21  # steps
_LEAD = 4  # steps before a spike, in which its cause is sought
_UNUSUAL = {"data": 4, "weight": 3, "rate": 3, "gradient": 10}  # times the usual
_TELLING_GROWTH = 100  # before a NaN. Healthy gradients vary by ten times from batch to batch


class SpikeWatch:
    """Of one loss. Under accumulation, a step's loss is the mean of its passes."""

    def __init__(self) -> None:
        self.spike: Episode | None = None  # the latest
        self._step, self._passes = 0, list[float]()
        self._steps, self._largest, self._high = 0, 0.0, 0.0
        self._before: deque[float] = deque(maxlen=_BEFORE)
        self._records: deque[tuple[int, float]] = deque(maxlen=_CLIMB_STEPS)  # the largest loss up to each step
        self._after: deque[tuple[int, float]] = deque(maxlen=_LASTING + _WINDOW)
        self._is_early = self._stayed_high = False

    @property
    def is_up(self) -> bool:
        return self.spike is not None and self.spike.until is None

    def is_high(self, loss: float) -> bool:
        bar = _EARLY_HEIGHT * max(self._largest, _LEAST_EARLY) if self._steps < _EARLY else _HEIGHT * self._largest
        return not self.is_up and self._largest > 0 and bar < loss < math.inf

    def add(self, step: int, loss: float) -> None:
        if step != self._step:
            self.end_step()
        self._step = step
        self._passes.append(loss)

    def end_step(self) -> None:
        passes, self._passes = self._passes, []
        if not passes or not math.isfinite(sum(passes)):
            return
        loss = fmean(passes)
        if self.spike and self.is_up:
            self._follow(self.spike, loss)
        elif self.is_high(loss):
            self._begin(loss)
        elif self._records and loss > _CLIMB * max(self._records[0][1], _LEAST_EARLY):
            self._begin_climb(loss)
        self._before.append(loss)
        self._steps, self._largest = self._steps + 1, max(self._largest, abs(loss))
        if not self.is_up:
            self._records.append((self._step, self._largest))

    def _begin(self, loss: float) -> None:
        level, self._is_early = median(self._before), self._steps < _EARLY
        if self._is_early or median(list(self._before)[-_JUST_BEFORE:]) <= level + abs(level) / 2:
            self._watch(Episode("spike", (), self._step, before=level, after=loss, peak=loss), self._largest)

    def _begin_climb(self, loss: float) -> None:
        """It is judged as an early spike is: it has no level to come back to."""
        start = self._records[0][1]
        step = next((step for step, largest in self._records if largest > _HEIGHT * start), self._step)
        self._is_early = True
        self._watch(Episode("spike", (), step, before=start, after=loss, peak=loss, is_gradual=True), start)

    def _watch(self, spike: Episode, largest_before: float) -> None:
        self.spike, self._high, self._stayed_high = spike, _HEIGHT * largest_before, not self._is_early
        self._after.clear()
        self._records.clear()

    def _follow(self, spike: Episode, loss: float) -> None:
        """An early loss has nothing to come back to, so it has recovered once it is below its start."""
        self._after.append((self._step, loss))
        losses = [one for _, one in self._after]
        if len(losses) <= _JUST_BEFORE and sum(one > self._high for one in losses) >= 3:
            self._stayed_high = True
        is_fault = self._is_early and self._stayed_high
        bar = spike.before + abs(spike.before) * (-0.25 if is_fault else 0.5)
        bar = bar if is_fault else max(bar, self._high / _HEIGHT * _AS_GOOD_AS_ZERO)
        level = median(losses[-_WINDOW:])
        if len(losses) >= _WINDOW and level <= bar:
            back = next(step for step, one in list(self._after)[-_WINDOW:] if one <= bar)
            self.spike = replace(spike, until=back, after=level, cause="")
            self._largest = min(self._largest, _AFTER_RECOVERY * self._high / _HEIGHT)
        elif not spike.cause:  # then its figures stay, and so does the finding's text
            lasts = self._stayed_high and len(losses) >= _LASTING
            self.spike = replace(spike, after=level, peak=max(spike.peak, loss), cause="lasting" if lasts else "")

    def verdict(self, *, final: bool) -> Episode | None:
        """None while it is in doubt. At the run's end, a spike from the first steps needs less time."""
        if self.spike is None or (self.is_up and not self.spike.cause and not final):
            return None
        if self.is_up and self._is_early and self._stayed_high and len(self._after) >= _JUST_BEFORE:
            return replace(self.spike, cause="lasting")
        if self.is_up and not self.spike.cause and self._after and self.spike.after <= 1.5 * abs(self.spike.before):
            return replace(self.spike, until=next(step for step, one in self._after if one <= self.spike.after))
        return self.spike


class RecentSteps:
    def __init__(self) -> None:
        self._squares: deque[tuple[int, list[float]]] = deque(maxlen=_RECENT)  # of each module's gradient
        self._rates: dict[str, deque[tuple[int, float]]] = {}
        self._usual_data: dict[str, float] = {}
        self._unusual_data: deque[Episode] = deque(maxlen=_RECENT)

    def add_gradients(self, step: int, squares: list[float]) -> None:
        if self._squares and self._squares[-1][0] == step and len(self._squares[-1][1]) == len(squares):
            squares = list(map(max, self._squares.pop()[1], squares))
        self._squares.append((step, squares))

    def add_rate(self, step: int, name: str, rate: float) -> None:
        self._rates.setdefault(name, deque(maxlen=_RECENT)).append((step, rate))

    def add_data(self, step: int, names: list[str], sizes: list[float], *, is_usual: bool, cause: str = "data") -> None:
        """The sizes of the data, or the weights of terms."""
        for name, size in zip(names, sizes):
            usual = self._usual_data.get(name, 0.0)
            if is_usual:
                self._usual_data[name] = max(usual, size) if math.isfinite(size) else usual
            elif name in self._usual_data and _UNUSUAL[cause] * usual < size < math.inf:
                self._unusual_data.append(Episode("jumped", (name,), step, cause=cause, before=usual, after=size))

    def _norms(self, positions: Iterable[int]) -> dict[int, float]:
        """Of some modules together, by step."""
        chosen, norms = list(positions), {}
        for step, squares in self._squares:
            total = sum(max(0, squares[at]) for at in chosen if at < len(squares))
            if 0 < total < math.inf:
                norms[step] = math.sqrt(total)
        return norms

    def lead_up(self, step: int, modules: Mapping[str, int]) -> list[Episode]:
        """What was unusual at a spike's step or just before. Of each kind the first, and of those the largest."""
        data = [episode for episode in self._unusual_data if episode.step == step]
        rates = [_jump("rate", name, dict(rates), step) for name, rates in self._rates.items()]
        gradients = [_jump("gradient", name, self._norms([at]), step) for name, at in modules.items()]
        firsts = []
        for jumps in (data, list(filter(None, rates)), list(filter(None, gradients))):
            firsts += sorted(jumps, key=lambda jump: (jump.step, jump.before / jump.after))[:1]
        return [replace(jump, until=step) for jump in firsts]

    def growth(self, modules: Mapping[str, int]) -> Episode | None:
        """Of the top-level module whose gradient has grown most in the last steps, if any has grown much."""
        root = paths.common(map(paths.parent, modules))
        tops: dict[str, list[int]] = {}
        for module, at in modules.items():
            tops.setdefault(paths.join(root, paths.relative(module, root).partition(".")[0]), []).append(at)
        growths = []
        for module, positions in tops.items():
            norms = self._norms(positions)
            steps, sizes = list(norms), list(norms.values())
            # Against the largest of the first quarter, so that one small gradient at the start is no growth.
            if len(sizes) > 2 and sizes[-1] >= _TELLING_GROWTH * max(sizes[: max(2, len(sizes) // 4)]):
                growths.append(Episode("grew", (module,), steps[0], steps[-1], before=sizes[0], after=sizes[-1]))
        return max(growths, key=lambda growth: growth.after / growth.before, default=None)


def _jump(cause: str, name: str, by_step: Mapping[int, float], spike: int) -> Episode | None:
    """The first time, shortly before a spike, that a figure was far above all that it had been."""
    steps = [step for step in by_step if step <= spike]
    for at in range(max(1, len(steps) - _LEAD - 1), len(steps)):
        earlier = [by_step[step] for step in steps[:at]]
        if 0 < _UNUSUAL[cause] * max(earlier) < by_step[steps[at]] and median(earlier):
            return Episode("jumped", (name,), steps[at], cause=cause, before=median(earlier), after=by_step[steps[at]])
    return None
