"""Follows a run by its ledger, and tells when something calls for a capture."""

from collections import Counter
from collections.abc import Sequence, Set
from functools import reduce
from operator import and_

from ..capture.attendance import Attendance
from ..capture.events import Backward
from ..capture.ledger import NONE, Ledger, Norms, PassRow, StepRow
from ..findings.rules.non_finite_gradient import MANY_SKIPS, MOST_SKIPS
from ..values import paths
from ..values.graph import Capture
from ..values.measurements import Episode, EpisodeKind, Observed
from ..values.near_loss import Signature, signature_of, which_loss
from .curves import Curves
from .gradient_use import GradientUse
from .known_graphs import KnownGraphs
from .schedule import Reason

_SOUND_PASSES = 4  # in a row. Spoilt weights give none, so these show that the NaN has left no trace


class AfterNan:
    """In it, whatever goes wrong may be the doing of that NaN."""

    def __init__(self) -> None:
        self._passes_to_go = 0

    @property
    def lasts(self) -> bool:
        return self._passes_to_go > 0

    def begin(self) -> None:
        self._passes_to_go = _SOUND_PASSES

    def note_pass(self, *, is_finite: bool) -> None:
        if self.lasts:
            self._passes_to_go = self._passes_to_go - 1 if is_finite else _SOUND_PASSES


class Overflows:
    def __init__(self) -> None:
        self._steps: list[int] = []  # the latest that overflowed, in a row
        self._accepted: int | None = None  # a later step that has not, so far

    @property
    def skipped(self) -> int:
        return len(self._steps)

    @property
    def look_suspicious(self) -> bool:
        return MANY_SKIPS <= self.skipped <= MOST_SKIPS and self._accepted is None

    def note(self, step: int, *, overflowed: bool) -> None:
        """A step may be told of several times, for each of its passes and by a capture. One overflow skips it."""
        if self._steps and step <= self._steps[-1]:
            return
        if self._accepted is not None and step > self._accepted:
            self._steps = []
        self._accepted = None if overflowed else step
        if overflowed:
            self._steps = [*self._steps[-MOST_SKIPS:], step]


_MOST_ALARMS = 3  # for one op, or for the loss. An op that keeps raising them has a pole that the model masks
_MOST_OP_ALARMS = 24  # in all, as each costs a capture
MOST_NEW_LOSSES = 6  # a loss whose last ops vary at random must not be captured without end
# Each awaited batch is taped. A GAN's generator or a lazy penalty comes round within these.
_FIRST_WAIT, _LATER_WAIT = 16, 32  # for what the first capture does not reach; for what was trained out of our sight
_SETTLED = 8  # batches in a row, after as many without, that tell a new block from an expert
_STEPS_IN_EVAL = 3
_OF_THE_RUN: tuple[EpisodeKind, ...] = ("reused", "still", "spike", "jumped", "died", "apart")
_REVIEW_EVERY = 16  # batches, and each of the first so many


def late_starters(reached: Attendance, shown: Set[str], experts: Set[str]) -> set[str]:
    """The parameters that have lately begun to be trained, and that no capture shows."""
    late = set()
    for name in reached.accounts.keys() - shown:
        account = reached.accounts[name]
        age = reached.now - account.started
        if name in experts:
            is_steady = account.started > _SETTLED and account.is_present and account.since == account.started
            age = age - _SETTLED if is_steady else -1
        if 0 <= age <= _LATER_WAIT and not account.has_stopped(reached.now):
            late.add(name)
    return late


class Follower:
    def __init__(self, overflows: Overflows, after_nan: AfterNan) -> None:
        self._overflows, self._after_nan, self._use = overflows, after_nan, GradientUse()
        self._known = KnownGraphs()
        self.curves = Curves()
        self._of_run: list[Episode] = []
        self._spikes: list[Episode] = []
        self._eval_shown: Set[str] = NONE  # modules that were in eval mode in the last capture
        self._eval_since: int | None = None  # from which step further ones have been
        self.muted_ops: set[tuple[Signature, int]] = set()  # by loss and position: their poles have proved harmless
        self._op_alarms: Counter[tuple[Signature, int]] = Counter()
        self._loss_alarms = self._new_losses = 0
        self._missed_nan: tuple[PassRow, dict[str, float]] | None = None
        self._had_several_passes = False
        self._losses: set[Signature] = set()
        self._shown: set[str] = set()  # by the captures
        self._first_unreached: set[str] | None = None
        self._experts: set[str] = set()  # not reached at first, beside like ones that were
        self._late: set[str] = set()
        self._awaited: set[str] = set()  # their loss is captured on sight
        self._stopped: set[str] = set()
        self._replacements = 0

    @property
    def awaits_a_loss(self) -> bool:
        return bool(self._awaited) and not self._after_nan.lasts

    def reason_to_capture(self, row: PassRow, backward: Backward, ledger: Ledger) -> Reason | None:
        """Why this very pass should be captured, if so."""
        if self._after_nan.lasts or self._missed_nan:
            return None
        if self._is_alarming(row):
            return Reason.ALARM
        if self._is_new_loss(which_loss(row.signature)) or (self._awaited and self._reaches_awaited(backward, ledger)):
            return Reason.NEW_LOSS
        return None

    def _is_alarming(self, row: PassRow) -> bool:
        if not row.loss_is_finite:
            self._loss_alarms += 1
            return self._loss_alarms <= _MOST_ALARMS
        ops = [(which_loss(row.signature), position) for position, finite in row.slopes.items() if not finite]
        if not ops:
            return False
        self._op_alarms.update(ops)
        self.muted_ops.update(op for op in ops if self._op_alarms[op] >= _MOST_ALARMS)
        return self._op_alarms.total() <= _MOST_OP_ALARMS

    def _is_new_loss(self, loss: Signature) -> bool:
        """It says so once for each."""
        if loss in self._losses or self._new_losses == MOST_NEW_LOSSES:
            return False
        self._losses.add(loss)
        self._new_losses += self._first_unreached is not None
        return True

    def _reaches_awaited(self, backward: Backward, ledger: Ledger) -> bool:
        return not backward.reached_parameters().isdisjoint(id(ledger.parameters.get(name)) for name in self._awaited)

    def pass_entered(self, row: PassRow, norms: Norms, ledger: Ledger) -> None:
        if row.scale is not None:
            self._overflows.note(row.step, overflowed=not row.is_finite)
        self._after_nan.note_pass(is_finite=row.is_finite and row.loss_is_finite)
        is_fault = not row.loss_is_finite or (not row.is_finite and row.scale is None)
        if is_fault and not (row.is_captured or self._after_nan.lasts or self._missed_nan):
            self._missed_nan = row, dict(zip(*norms))
        self.curves.pass_entered(row, norms, ledger)

    def step_entered(self, row: StepRow, ledger: Ledger) -> None:
        self.curves.step_entered(row, ledger)

    def take_missed_nan(self) -> Capture | None:
        """The capture of an earlier pass, if its gradient has just turned out not to be finite."""
        missed, self._missed_nan = self._missed_nan, None
        return self._known.capture_of(*missed, alone=not self._had_several_passes) if missed else None

    def complete(self, capture: Capture, ledger: Ledger) -> Capture:
        """One that began in mid-batch."""
        return self._known.complete(capture, [row.signature for row in ledger.batch_passes if not row.is_captured])

    def captured(self, capture: Capture, ledger: Ledger, *, was_due: bool) -> None:
        if was_due:  # one that began in mid-batch has not seen which dropouts ran
            self._eval_shown, self._eval_since = _in_eval(ledger.batch_passes), None
        self._known.add(capture)
        self._losses.update(which_loss(signature_of(graph)) for graph in capture.graphs)
        unreached = set(capture.observed.parameters.unreached if capture.observed else ())
        self._shown.update(p.name for p in capture.model.parameters if p.trainable and p.name not in unreached)
        if self._first_unreached is None:
            patterns = set(map(paths.pattern, self._shown))
            self._experts = {name for name in unreached if paths.pattern(name) in patterns}
            self._first_unreached = unreached - self._experts

    def batch_ends(self, ledger: Ledger, passes: Sequence[PassRow]) -> bool:
        """Has the set of trained parameters, or of modules in train mode, changed for good?"""
        self._had_several_passes |= len(passes) > 1
        if self._first_unreached is None:
            return False
        reached, stopped = ledger.reached, ledger.reached.stopped()
        self._shown -= stopped
        stopped.update(filter(reached.is_current, ledger.nonzero.stopped()))
        late = (
            late_starters(reached, self._shown, self._experts) if not reached.accounts.keys() <= self._shown else set()
        )
        has_changed = bool(late - self._late or stopped - self._stopped) or ledger.replacements > self._replacements
        self._late, self._stopped, self._replacements = late, stopped, ledger.replacements
        self._awaited = late | (self._first_unreached - self._shown if reached.now <= _FIRST_WAIT else set())
        if passes and (reached.now <= _REVIEW_EVERY or reached.now % _REVIEW_EVERY == 0):
            self.review(ledger, final=False)
        has_changed &= not self.curves.has_spike  # the spike's finding tells what has died of it
        return (self._went_into_eval(passes) or has_changed) and not self._after_nan.lasts

    def _went_into_eval(self, passes: Sequence[PassRow]) -> bool:
        if not passes:
            return False
        in_eval, step = _in_eval(passes), passes[0].step
        if in_eval is self._eval_shown or in_eval <= self._eval_shown:
            self._eval_shown, self._eval_since = in_eval, None
        elif self._eval_since is None:
            self._eval_since = step
        return self._eval_since is not None and step >= self._eval_since + _STEPS_IN_EVAL

    def episodes_of_capture(self, *, has_nan: bool) -> list[Episode]:
        """For one that is being taken."""
        growth = self.curves.growth() if has_nan else None
        late_eval = None if self._eval_since is None else Episode("eval", (), self._eval_since)
        return list(filter(None, (growth, late_eval)))

    def review(self, ledger: Ledger, *, final: bool) -> None:
        self._use.review(ledger, final=final)
        self._of_run = list(self._use.episodes)
        if not self._after_nan.lasts:  # the NaN's finding tells how it came about
            self._spikes = self.curves.spikes(ledger, final=final)
        self._of_run += self._spikes
        for check in ledger.ranks or ():
            if final:
                check.compare()
            self._of_run += filter(None, [check.episode])

    def with_episodes_of_run(self, observed: Observed) -> Observed:
        return observed.with_episodes(_OF_THE_RUN, self._of_run)


def _in_eval(passes: Sequence[PassRow]) -> Set[str]:
    """In all of a batch's passes, as a loop may switch a network for another's turn."""
    return reduce(and_, (row.in_eval for row in passes)) if passes else NONE
