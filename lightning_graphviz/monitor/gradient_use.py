"""What the ledger's rows mean: which gradients were stepped on twice, thrown away, or used to no effect."""

from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from ..capture.grad_fn_reader import dtype_name
from ..capture.ledger import NONE, Ledger, Look, Names, PassRow, Row, StepRow
from ..values import paths
from ..values.measurements import Episode

_ENOUGH_STEPS, _FEWEST_STEPS = 8, 2  # for a weight to move in; the second is for the end of a short run
# A layer behind a small gate or a zero may stand still for a while, so its tiny updates are given longer.
_STEPS_FOR_TINY, _FEWEST_FOR_TINY = 128, 32
_LONG_AT_ZERO = 32  # steps
_MANY_PASSES = 16  # more than a trial has


class Reuse(NamedTuple):
    """An optimizer stepped on gradients that had outlived a step: its own, or that of the optimizer `after`."""

    optimizer: int
    after: int
    parameters: Names
    step: int


def reuses(rows: Sequence[Row]) -> Iterator[Reuse]:
    """A GAN's leak goes so: the generator's pass writes to both networks' gradients, and they outlive its step. The
    critic's pass finds the critic's untouched, and adds to it. Then the critic's optimizer, and no other, steps.
    """
    left: dict[int, Names] = {}  # by the optimizer whose step they outlived
    carried: dict[int, Names] = {}  # the same, once a pass has found them untouched
    written, steppers, leaks = NONE, set[int](), list[Reuse]()
    for row in rows:
        if isinstance(row, PassRow):
            if len(steppers) == 1:  # several optimizers that share a loss may well step at different rates
                yield from leaks
            untouched = row.kept - row.edited
            carried = {one: (carried.get(one, NONE) | left.get(one, NONE)) & untouched for one in {*carried, *left}}
            left, written, steppers, leaks = {}, row.written, set(), []
        elif isinstance(row, StepRow):
            own = row.held - row.replaced - (row.edited - written)  # clipping is no new gradient
            if repeated := carried.get(row.optimizer, NONE) & own:
                yield Reuse(row.optimizer, row.optimizer, repeated, row.step)
            for other, names in carried.items():
                if other != row.optimizer and (leaked := (names & own & written) - repeated):
                    leaks.append(Reuse(row.optimizer, other, leaked, row.step))
            carried = {other: names - row.held for other, names in carried.items()}
            if not own.isdisjoint(written):
                steppers.add(row.optimizer)
            left[row.optimizer] = row.held | written if row.optimizer in steppers else row.held


def habits(rows: Sequence[Row]) -> dict[tuple[int, int], Reuse]:
    """The first reuse of each kind that happened again. Once may be a first step after some trial pass."""
    firsts, repeated = dict[tuple[int, int], Reuse](), {}
    for reuse in reuses(rows):
        key = reuse.optimizer, reuse.after
        if firsts.setdefault(key, reuse) is not reuse:
            repeated[key] = firsts[key]
    return repeated


class Fate(NamedTuple):
    """What became of the gradients that one pass gave."""

    is_used: bool = False  # some optimizer stepped on a part of them
    discarded: Names = NONE  # cleared before their optimizer stepped


def fate_of(row: PassRow, given: Set[str], zeros: Set[str], rows: Sequence[Row]) -> Fate:
    """`zeros` were zero from the start, so finding zeros later proves nothing."""
    if row not in rows:
        return Fate()
    waiting, cleared, stepped, edited, is_used = row.written.intersection(given), NONE, NONE, NONE, False
    for later in rows[rows.index(row) + 1 :]:
        if isinstance(later, PassRow):
            cleared |= (waiting - later.present) | (waiting - later.kept).difference(zeros)
            waiting -= cleared
        elif isinstance(later, StepRow):
            is_used |= not waiting.isdisjoint(later.held)
            waiting, stepped, edited = waiting - later.held, stepped | later.held, edited | later.edited
    if not is_used and (row.scale is not None or not edited.isdisjoint(cleared)):
        return Fate()  # its step may have been skipped, or its gradients set aside and put back
    return Fate(is_used, cleared & stepped)  # where no step was seen, the update may be made by hand


class Stillness(NamedTuple):
    optimizer: int
    cause: str


def standstills(rows: Sequence[Row], ledger: Ledger, steps: int) -> dict[str, Stillness]:
    """The parameters that stayed as they were through so many steps that had a gradient for them."""
    spans: dict[str, tuple[int, int]] = {}  # from the first look at each to the last
    for at, row in enumerate(rows):
        for name in row.still if isinstance(row, Look) else ():
            if name in ledger.still and row.step >= ledger.still[name].since:
                spans[name] = spans.get(name, (at,))[0], at
    found = {}
    for name, (first, last) in spans.items():
        between = rows[max(0, first - 1) : last] if last > first else []
        if still := _stillness(name, between, ledger.moved, dtype_name(ledger.parameters[name].dtype), steps):
            found[name] = still
    return found


def _stillness(name: str, rows: Sequence[Row], moved: Set[str], dtype: str, steps: int) -> Stillness | None:
    chances = chances_at_rate_zero = 0
    found_after_step: set[bool] = set()  # was a gradient that it had been given still there?
    is_fed, last = False, None
    for row in rows:
        if isinstance(row, PassRow) and name in row.written:
            is_fed = row.is_finite and name in row.nonzero
        elif isinstance(row, StepRow) and name in row.held:
            if last and (row.rate_of(name) or 0) > (last.rate_of(name) or 0):  # a warm-up
                chances = 0
            elif is_fed and row.rate_of(name) != 0:
                chances += 1
            chances_at_rate_zero += is_fed and row.rate_of(name) == 0
            if is_fed and row.with_gradient is not None:
                found_after_step.add(name in row.with_gradient)
            is_fed, last = False, row
    if last is None:
        return None
    if chances < steps:
        is_off = last.rate_of(name) == 0 and chances_at_rate_zero >= steps
        return Stillness(last.optimizer, "zero rate") if is_off else None
    if found_after_step == {False}:
        return Stillness(last.optimizer, "cleared")
    if dtype in ("float16", "bfloat16"):
        return Stillness(last.optimizer, dtype)
    return Stillness(last.optimizer, "unknown" if last.held.isdisjoint(moved) else "tiny")


class GradientUse:
    """The ledger keeps only its latest rows, so what they show is kept here."""

    def __init__(self) -> None:
        self.episodes: list[Episode] = []
        self._habits: dict[tuple[int, int], Reuse] = {}
        self._reused: list[Episode] = []
        self._still: dict[str, Stillness] = {}

    def review(self, ledger: Ledger, *, final: bool) -> None:
        rows, optimizers = list(ledger.rows), {key: listed.name for key, listed in ledger.optimizers.items()}
        self._reused = self._review_reuses(rows, optimizers) or self._reused  # its optimizer may have been dropped
        self.episodes = self._reused + self._review_stillness(rows, optimizers, ledger, final)
        self.episodes += _never_stepped(rows, ledger) if final else []

    def _review_reuses(self, rows: Sequence[Row], optimizers: Mapping[int, str]) -> list[Episode]:
        if any(isinstance(row, PassRow) and row.kept for row in rows):
            self._habits = habits(rows) | self._habits
        episodes = []
        for own, after, names, step in self._habits.values():
            if own in optimizers and after in optimizers:
                cause = "" if after == own else optimizers[after]
                episodes.append(Episode("reused", tuple(sorted(names)), step, optimizer=optimizers[own], cause=cause))
        return episodes

    def _review_stillness(
        self, rows: Sequence[Row], optimizers: Mapping[int, str], ledger: Ledger, final: bool
    ) -> list[Episode]:
        self._still = {name: still for name, still in self._still.items() if name in ledger.still}
        if not ledger.still or not rows:
            return []
        self._still |= standstills(rows, ledger, _FEWEST_STEPS if final else _ENOUGH_STEPS)
        groups: dict[Stillness, list[str]] = {}
        for name, still in self._still.items():
            if still.optimizer in optimizers:
                groups.setdefault(still, []).append(name)
        episodes, now = [], rows[-1].step
        for (optimizer, cause), names in groups.items():
            if cause not in ("cleared", "zero rate"):  # others that have moved before may have converged
                names = [name for name in names if not ledger.still[name].had_moved]
            if cause == "tiny":
                names = _whole_layers(names, ledger, now - (_FEWEST_FOR_TINY if final else _STEPS_FOR_TINY))
            if names:
                step = min(ledger.still[name].since for name in names)
                if cause == "zero rate" and _has_stalled(rows, step, final):
                    cause = "stalled"
                episode = Episode("still", tuple(sorted(names)), step, optimizer=optimizers[optimizer], cause=cause)
                episodes.append(episode)
        return episodes


def _never_stepped(rows: Sequence[Row], ledger: Ledger) -> Iterator[Episode]:
    """The loop clears their gradients again and again, so it is not accumulating. Nor is a scaler skipping steps."""
    passes = [row for row in rows if isinstance(row, PassRow) and row.scale is None]
    for key, (name, held, _) in ledger.optimizers.items():
        still = held.intersection(ledger.still)
        if key in ledger.stepped or not held.isdisjoint(ledger.moved):
            continue
        if sum(still.isdisjoint(row.kept) and not still.isdisjoint(row.nonzero) for row in passes) >= _MANY_PASSES:
            step = min(ledger.still[one].since for one in still)
            yield Episode("still", tuple(sorted(still)), step, optimizer=name, cause="no step")


def _whole_layers(names: list[str], ledger: Ledger, since: int) -> list[str]:
    """A vector alone may have a gradient of mere rounding noise, as a bias before a batch norm does."""
    old = [name for name in names if ledger.still[name].since <= since]
    layers = {paths.parent(name) for name in old if ledger.parameters[name].ndim > 1}
    return [name for name in old if paths.parent(name) in layers]


def _has_stalled(rows: Sequence[Row], since: int, final: bool) -> bool:
    """Has nothing at all been learnt, for too long to be a schedule's end or a warm-up's first epoch?"""
    rates = {row.optimizer: row.rates for row in rows if isinstance(row, StepRow)}
    if any(rate != 0 for of_groups in rates.values() for rate in of_groups):
        return False
    lasted = rows[-1].step - since
    if final:
        return lasted >= max(_LONG_AT_ZERO, since / 2)
    return since > 0 and lasted > max(_LONG_AT_ZERO, since)
