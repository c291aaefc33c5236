"""Follows a run step by step, and tells the monitor when something calls for a capture."""

import math
from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from ...capture.events import Backward, Batch, Optimizer, Training
from ...capture.following.glance import Glance, Pass
from ...values.graph import Capture
from ...values.history import History
from ...values.measurements import Growth, Leftover, Observed, Silence, Standstill
from ...values.near_loss import Signature, which_loss
from ..aftermath import Aftermath
from ..overflows import Overflows
from ..triggers import Reason
from .activity import GradientActivity
from .history import HistoryKeeper
from .known_graphs import KnownGraphs
from .late_starts import LateStarts

_MOST_ALARMS = 3  # for one op, or for the loss. An op that keeps raising them has a pole that the model masks
_MOST_OP_ALARMS = 24  # in all, as each costs a capture


class Follower:
    def __init__(self, training: Callable[[], Training], overflows: Overflows, aftermath: Aftermath) -> None:
        self._overflows, self._aftermath = overflows, aftermath
        self._glance = Glance(training, self._norms_read)
        self._late_starts, self._known = LateStarts(), KnownGraphs()
        self._reached, self._nonzero = GradientActivity(), GradientActivity()
        self._history: HistoryKeeper | None = None
        self._op_alarms: Counter[tuple[Signature, int]] = Counter()
        self._loss_alarms = 0
        self._step = 0
        self._running: Pass | None = None
        self._passes: list[Pass] = []  # of this batch
        self._had_several_passes = False
        self._passes_read: list[Pass] = []  # the passes whose norms came in during this batch
        self._missed_nan: Pass | None = None
        self._leftovers: tuple[Leftover, ...] = ()
        self._standstills: tuple[Standstill, ...] = ()
        self._has_revisions = False

    @property
    def awaits_a_loss(self) -> bool:
        return bool(self._late_starts.awaited) and not self._aftermath.lasts

    def batch_begins(self, batch: Batch) -> None:
        self._step, self._passes = batch.step, []
        self._glance.batch_begins()

    def backward_begins(self, backward: Backward) -> Reason | None:
        """Why this very pass should be captured, if so."""
        self._running = None
        if self._passes and self._glance.followed.reruns:
            return None  # its line search may well try a point that has a NaN
        self._running = seen = self._glance.backward_begins(backward, self._step)
        if seen is None or self._aftermath.lasts or self._missed_nan:
            return None
        if self._is_alarming(seen):
            return Reason.ALARM
        is_new = self._late_starts.is_new_loss(seen.signature)
        return (
            Reason.NEW_LOSS
            if is_new or (self.awaits_a_loss and self._glance.reaches(backward, self._late_starts.awaited))
            else None
        )

    def _is_alarming(self, seen: Pass) -> bool:
        if not seen.loss_is_finite:
            self._loss_alarms += 1
            return self._loss_alarms <= _MOST_ALARMS
        ops = [(which_loss(seen.signature), position) for position, finite in seen.slopes.items() if not finite]
        self._op_alarms.update(ops)
        self._glance.muted_ops.update(op for op in ops if self._op_alarms[op] >= _MOST_ALARMS)
        return bool(ops) and self._op_alarms.total() <= _MOST_OP_ALARMS

    def backward_ends(self, *, recorded: bool) -> None:
        if seen := self._running:
            self._running, seen.recorded = None, recorded
            self._glance.backward_ends(seen)
            if seen.touched:
                self._passes.append(seen)
                self._had_several_passes |= len(self._passes) > 1

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._glance.optimizer_stepped(optimizer, self._step)

    def read_now(self) -> None:
        self._glance.read()

    def _norms_read(self, seen: Pass) -> None:
        if not seen.norms:
            return
        is_finite = math.isfinite(sum(seen.norms.values()))
        if seen.scale is not None:
            self._overflows.note(seen.step, overflowed=not is_finite)
        self._aftermath.note_pass(is_finite=is_finite and seen.loss_is_finite)
        is_fault = not seen.loss_is_finite or (not is_finite and seen.scale is None)
        if is_fault and not (seen.recorded or self._aftermath.lasts or self._missed_nan):
            self._missed_nan = seen
        self._passes_read.append(seen)
        if is_finite or seen.scale is None:
            self._history = self._history or HistoryKeeper(self._glance.followed.parameters)
            self._history.add(seen.step, seen.norms)

    def take_missed_nan(self) -> Capture | None:
        """The capture of an earlier pass, if its gradient has just turned out not to be finite."""
        missed, self._missed_nan = self._missed_nan, None
        return self._known.capture_of(missed, alone=not self._had_several_passes) if missed else None

    def complete(self, capture: Capture) -> Capture:
        """One that began in mid-batch."""
        missed: list[Signature] = [seen.signature for seen in self._passes if not seen.recorded]
        return self._known.complete(capture, missed)

    def captured(self, capture: Capture) -> None:
        self._known.add(capture)
        self._late_starts.captured(capture)
        self._glance.model_may_have_changed()

    def batch_ends(self) -> bool:
        """Has the set of trained parameters changed for good?"""
        passes, self._passes = self._passes, []
        changed = self._note_reached(_union([seen.touched for seen in passes])) if passes else False
        read, self._passes_read = self._passes_read, []
        if read:
            self._has_revisions |= bool(self._nonzero.update(_union(list(map(_nonzero, read))), read[0].step))
            changed |= any(map(self._reached.is_current, self._nonzero.take_stops()))
        self._note_run_faults(final=False)
        return changed and not self._aftermath.lasts

    def _note_reached(self, touched: frozenset[str]) -> bool:
        new, stops = self._reached.update(touched, self._step), self._reached.take_stops()
        self._has_revisions |= bool(new)
        self._late_starts.forget(stops)
        return self._late_starts.batch_ends(touched, new) or bool(stops)

    def run_ends(self) -> None:
        self.read_now()
        self.batch_ends()
        self._note_run_faults(final=True)

    def _note_run_faults(self, *, final: bool) -> None:
        leftovers, standstills = (
            tuple(self._glance.leftovers.found.values()),
            self._glance.standstills.found(final=final),
        )
        self._has_revisions |= (leftovers, standstills) != (self._leftovers, self._standstills)
        self._leftovers, self._standstills = leftovers, standstills

    def take_revisions(self) -> bool:
        """Has anything come up that may change the findings of earlier captures?"""
        has_revisions, self._has_revisions = self._has_revisions, False
        return has_revisions

    def revise(self, observed: Observed, *, is_first: bool) -> Observed:
        """With what the rest of the run shows: a parameter that other batches train is no fault of this one."""
        unreached = tuple(name for name in observed.unreached if not self._reached.is_current(name))
        only_zeros = tuple(name for name in observed.only_zeros if not self._nonzero.is_current(name))
        silences = [Silence(name, self._reached.stopped[name]) for name in unreached if name in self._reached.stopped]
        silences += [Silence(name, self._nonzero.stopped[name]) for name in only_zeros if name in self._nonzero.stopped]
        observed = replace(observed, unreached=unreached, only_zeros=only_zeros, silences=tuple(silences))
        return replace(observed, leftovers=self._leftovers, standstills=self._standstills) if is_first else observed

    def growth(self) -> Growth | None:
        return self._history.growth() if self._history else None

    def history(self) -> History:
        return self._history.history() if self._history else History()


def _union(sets: list[frozenset[str]]) -> frozenset[str]:
    return sets[0].union(*sets[1:]) if len(sets) > 1 else sets[0]


def _nonzero(seen: Pass) -> frozenset[str]:
    return seen.touched if all(seen.norms.values()) else frozenset(name for name, norm in seen.norms.items() if norm)
