"""The last stage: where the histories part, of two runs whose first step agrees."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...values import paths
from ...values.history import History, Number, Series
from .comparison import Comparison, Difference
from .differences import LAST_BITS, values_text

# Training is chaotic: once two runs differ by rounding, only a sudden and large difference is something else.
_FROM_SAME_BITS, _FROM_ROUNDING, _FROM_HALF, _JUMP = 1e-4, 1e-2, 0.2, 100
_GROSS, _GROSS_JUMP = 0.5, 5
_OF_A_SIZE = 1e-2  # of a gradient or an update, of which few digits are kept
_OF_A_FAINT_MODULE = 0.25
_NOISE = 2e-6  # of the largest gradient: ten times what rounding left in a batch of 4,096
_SAME_RATE = 1e-4
_BEFORE_A_PLATEAU = 8  # steps
_PATIENCE = 3  # stretches


class Stretch(NamedTuple):
    """Some steps, and the spans that each history has for them."""

    first: int
    last: int
    old: range
    new: range


def stretches(old: History, new: History) -> Iterator[Stretch]:
    """The shortest that both have whole. A longer run has merged more of its spans."""
    starts, ends = {span.first: at for at, span in enumerate(old.spans)}, {s.last: at for at, s in enumerate(old.spans)}
    begun = None
    for at, span in enumerate(new.spans):
        if begun is None and span.first in starts:
            begun = at
        if begun is not None and span.last in ends:
            first = new.spans[begun].first
            yield Stretch(first, span.last, range(starts[first], ends[span.last] + 1), range(begun, at + 1))
            begun = None


def _peak(values: Sequence[Number], spans: range) -> float | None:
    numbers = [math.inf if value == "non-finite" else value for value in (values[at] for at in spans)]
    return max((number for number in numbers if isinstance(number, float | int)), key=abs, default=None)


def _mean(loss: Series, spans: range) -> float | None:
    counted = [(mean, loss.counts[at]) for at in spans if (mean := loss.means[at]) is not None and loss.counts[at]]
    total = sum(math.inf if isinstance(mean, str) else mean * count for mean, count in counted)
    return total / sum(count for _, count in counted) if counted else None


def _apart(a: float | None, b: float | None, floor: float = 0.0) -> float:
    if a is None or b is None or a == b:
        return 0.0
    return abs(a - b) / max(abs(a), abs(b), floor) if math.isfinite(a + b) else math.inf


def _text(a: float | None, b: float | None) -> str:
    if math.inf in (a, b):
        return f"is not finite in the {'first' if a == math.inf else 'second'} run"
    return f"differs: {values_text(a or 0, b or 0)}"


def _are_same_stages(a: Series, b: Series, stretch: Stretch) -> bool:
    """Do both hold each rate for a while, and come to the other's? So it is where a loop stops its rounds early."""
    was, now = _peak(a.values, stretch.old), _peak(b.values, stretch.new)
    firsts = (one.values[:_BEFORE_A_PLATEAU] for one in (a, b))
    return was == now or (was in b.values and now in a.values and all(len(set(one)) < len(one) for one in firsts))


class Histories:
    def __init__(self, runs: Comparison) -> None:
        self._runs = runs
        self._old, self._new = (capture.history for capture in runs.captures)
        self.agree_until: int | None = None  # the last step up to which the losses were compared, and are close
        self.drift_from: int | None = None
        self.rates_from: int | None = None  # they differ, which may be no fault
        self._largest_loss = 0.0
        self._suspect: Difference | None = None
        self._patience = 0  # for the loss to confirm it
        self._noise = min(runs.noise, LAST_BITS)
        self._losses, self._rates = self._twins("loss"), self._twins("rate")
        self._updates = self._twins("update")
        columns = {runs.renamed(module): at for at, module in enumerate(self._old.modules)}
        self._modules = [(name, columns[name], at) for at, name in enumerate(self._new.modules) if name in columns]
        self._scale = self._scale_of_losses() if runs.other_samples else 1.0
        self.has_same_data = self._scale is not None and not runs.other_seeds

    def _scale_of_losses(self) -> float | None:
        """Under another accumulation a step's mean loss is the same, but that a loop may divide it by its passes."""
        runs, first = self._runs, next(stretches(self._old, self._new), None)
        if first is None or len(self._losses) != 1 or runs.old.ranks != runs.new.ranks:
            return None
        was, now = _mean(self._losses[0][0], first.old), _mean(self._losses[0][1], first.new)
        scales = (1.0, runs.new.steps[0].passes / max(1, runs.old.steps[0].passes))
        return next((scale for scale in scales if now and _apart(was, scale * now) < runs.tolerances.forward), None)

    def _may_follow_the_loss(self, stretch: Stretch) -> bool:
        """Once the losses differ by chance, so do the rates that wait for a plateau, or for a round's end."""
        if self.has_same_data and self.drift_from is None:
            return False
        is_early = stretch.first < self._runs.new.step + _BEFORE_A_PLATEAU
        if is_early and not all(_are_same_stages(a, b, stretch) for a, b in self._rates):
            return False
        settings = [capture.model.settings for capture in self._runs.captures]
        optimizers = [one for stored in settings if stored for one in stored.optimizers or ()]
        schedulers = [scheduler.name for one in optimizers for scheduler in one.schedulers or ()]
        return not schedulers or any("Plateau" in name for name in schedulers)

    def unlike_ends(self) -> tuple[float, float] | None:
        """The mean losses over the last tenth of what both runs have, if one is twice the other."""
        shared = list(stretches(self._old, self._new))
        if len(self._losses) != 1 or len(shared) < 20 or self._scale is None:
            return None
        (a, b), first, last = self._losses[0], shared[-len(shared) // 10], shared[-1]
        was, now = _mean(a, range(first.old.start, last.old.stop)), _mean(b, range(first.new.start, last.new.stop))
        return (was, now) if was and now and 0.5 < _apart(was, self._scale * now) < math.inf else None

    def _twins(self, kind: str) -> list[tuple[Series, Series]]:
        rename = self._runs.renamed if kind == "update" else str
        old = {rename(one.name): one for one in self._old.series if one.kind == kind}
        return [(old[one.name], one) for one in self._new.series if one.kind == kind and one.name in old]

    def parting(self) -> Difference | None:
        for stretch in stretches(self._old, self._new):
            if found := self._in_lone_loss(stretch) or self._in_stretch(stretch):
                return found if found.step is not None else found._replace(step=stretch.first, until=stretch.last)
            if self.has_same_data and self._losses and self.drift_from is None:
                self.agree_until = stretch.last
        return self._in_faint_module() if self._runs.is_exact and not self._runs.is_coarse else None

    def _in_faint_module(self) -> Difference | None:
        """One that hardly counts in the loss. Its update must stay far off, while the loss agrees."""
        agreeing = [one for one in stretches(self._old, self._new) if one.last <= (self.agree_until or 0)]
        for a, b in self._updates:
            since, far = self._runs.new.step, list[Difference]()
            for stretch in agreeing:
                was, now = _peak(a.values, stretch.old), _peak(b.values, stretch.new)
                if was is None or now is None:
                    continue
                if _apart(was, now) <= _OF_A_SIZE:
                    since = stretch.last + 1
                if _apart(was, now) <= _OF_A_FAINT_MODULE or self._may_be_noise(b.name, stretch):
                    far.clear()
                    continue
                place, details = f"in the update of {b.name}", f"It {_text(was, now)}."
                far.append(Difference("later", (b.name,), place, details, step=since, until=stretch.last))
                if len(far) == _PATIENCE:
                    return far[0]
        return None

    def _may_be_noise(self, module: str, stretch: Stretch) -> bool:
        """Adam makes whole steps of a gradient that is only rounding, as that of a shift before a normalization."""
        spans = [self._new.spans[at].sizes for at in stretch.new]
        sizes = {name: _peak(column, range(len(spans))) or 0 for name, column in zip(self._new.modules, zip(*spans))}
        return sizes.get(module, 0) <= _NOISE * max(sizes.values(), default=0)

    def _in_stretch(self, stretch: Stretch) -> Difference | None:
        """A step's rate comes after its loss. Within several steps, it is the likelier cause."""
        of_rate = self._in_rate(stretch)
        if of_rate and self._may_follow_the_loss(stretch):
            of_rate, self.rates_from = None, self.rates_from or stretch.first
        if not self.has_same_data or stretch.last == self._runs.new.step or (of_rate and stretch.first < stretch.last):
            return of_rate
        return self._in_training(stretch) or of_rate

    def _in_lone_loss(self, stretch: Stretch) -> Difference | None:
        """One that begins after the first batch, in a run that has all of the other's too."""
        paired = {b.name for _, b in self._losses}
        sides = ("first", self._old, self._new, stretch.old), ("second", self._new, self._old, stretch.new)
        for side, own, other, spans in sides:
            if not paired or len(paired) < len(other.of_kind("loss")):
                continue
            for loss in own.of_kind("loss"):
                if loss.name not in paired and any(loss.counts[at] for at in spans) and not any(loss.counts[:2]):
                    details = f"Only the {side} run has it."
                    return Difference("later", (loss.name,), f"in the loss {loss.name}", details, is_of_loss=True)
        return None

    def _in_training(self, stretch: Stretch) -> Difference | None:
        """A gradient or an update that differs may be noise, so it counts only if the loss soon follows."""
        found = self._in_loss(stretch)
        if self._patience:
            self._patience -= 1
            return self._suspect if found or self.drift_from is not None else None
        if not found and (suspect := self._in_sizes(stretch)):
            self._suspect, self._patience = suspect._replace(step=stretch.first, until=stretch.last), _PATIENCE
        return found

    def _in_loss(self, stretch: Stretch) -> Difference | None:
        least = _FROM_ROUNDING
        if self._runs.is_coarse:  # only the first few steps show what the optimizer makes of so much rounding
            least = _FROM_HALF if stretch.first > self._runs.new.step + _PATIENCE else _GROSS
        tolerance = min(max(least, _JUMP * self._noise), max(_GROSS, _GROSS_JUMP * self._noise))
        tolerance = tolerance if self._noise else _FROM_SAME_BITS
        for a, b in self._losses:
            was, now = _mean(a, stretch.old), _mean(b, stretch.new)
            now = now and now * (self._scale or 1)
            apart = _apart(was, now, self._largest_loss / 100 if self._noise else 0)
            if apart > tolerance:
                name = "the loss" if len(self._losses) == 1 else f"the loss {b.name}"
                mean = "Its mean" if stretch.first < stretch.last else "It"
                return Difference("later", (b.name,), f"in {name}", f"{mean} {_text(was, now)}.", is_of_loss=True)
            self._largest_loss = max(self._largest_loss, abs(now or 0))
            if apart > 3e-7 or len(stretch.old) == len(stretch.new) == 1:  # a mean of means is rounded twice
                self._noise = max(self._noise, apart)
            if apart > self._runs.tolerances.forward and self.drift_from is None:
                self.drift_from = stretch.first
        return None

    def _in_sizes(self, stretch: Stretch) -> Difference | None:
        """Of gradients and updates. They tell only while all else has had the same bits."""
        if self._noise:
            return None
        gradients = {}
        for name, a, b in self._modules:
            was = _peak([self._old.spans[at].sizes[a] for at in stretch.old], range(len(stretch.old)))
            gradients[name] = was, _peak([self._new.spans[at].sizes[b] for at in stretch.new], range(len(stretch.new)))
        updates = {b.name: (_peak(a.values, stretch.old), _peak(b.values, stretch.new)) for a, b in self._updates}
        for what, sizes in (("gradient", gradients), ("update", updates)):
            if what == "update" and self._in_rate(stretch):
                break
            floor = max((size or 0 for pair in sizes.values() for size in pair if size != math.inf), default=0) / 1000
            if names := [name for name, pair in sizes.items() if _apart(*pair, floor) > _OF_A_SIZE]:
                subjects, others = paths.cover(names, sizes.keys() - names), len(names) < len(sizes)
                place = f"in the {what} of {paths.summary(subjects)}" if others else f"in the {what}"
                return Difference("later", tuple(subjects), place, f"That of {names[-1]} {_text(*sizes[names[-1]])}.")
        return None

    def _in_rate(self, stretch: Stretch) -> Difference | None:
        for a, b in self._rates:
            was, now = _peak(a.values, stretch.old), _peak(b.values, stretch.new)
            if _apart(was, now) > _SAME_RATE:
                return Difference(
                    "later", (b.name,), f"in the rate of {b.name}", f"It {_text(was, now)}.", is_of_rate=True
                )
        return None
