"""Looks out for losses and parts that no capture shows yet."""

from collections.abc import Set

from ...values import paths
from ...values.graph import Capture
from ...values.near_loss import Signature, signature_of, which_loss

MOST_NEW_LOSSES = 6  # a loss whose last ops vary at random must not be captured without end
# Each batch of a watch costs a third of a step. A GAN's generator or a lazy penalty comes round within these.
_FIRST_WATCH = 16  # batches, for parameters that the first capture does not reach
_LATER_WATCH = 32  # batches, for those that have had a gradient out of our sight
_SETTLED = 8  # batches in a row, after as many without, that tell a new block from an expert


class LateStarts:
    def __init__(self) -> None:
        self.awaited: set[str] = set()  # parameters whose loss is to be captured on sight
        self._losses: set[Signature] = set()
        self._new_losses = 0
        self._batch = self._until = 0
        self._shown: set[str] = set()  # by the latest captures
        self._siblings: set[str] | None = None  # not reached at first, beside like ones that were: perhaps experts
        self._on_trial: dict[str, int] = {}  # siblings that have come late, with the batch

    def captured(self, capture: Capture) -> None:
        self._losses.update(which_loss(signature_of(graph)) for graph in capture.graphs)
        unreached = set(capture.observed.unreached if capture.observed else ())
        self._shown.update(p.name for p in capture.model.parameters if p.trainable and p.name not in unreached)
        self.awaited -= self._shown
        if self._siblings is None:
            patterns = set(map(paths.pattern, self._shown))
            self._siblings = {name for name in unreached if paths.pattern(name) in patterns}
            self.awaited, self._until = unreached - self._siblings, self._batch + _FIRST_WATCH

    def is_new_loss(self, signature: Signature) -> bool:
        """It says so once for each."""
        if which_loss(signature) in self._losses or self._new_losses == MOST_NEW_LOSSES:
            return False
        self._losses.add(which_loss(signature))
        self._new_losses += self._siblings is not None
        return True

    def forget(self, stopped: list[str]) -> None:
        self._shown.difference_update(stopped)

    def batch_ends(self, touched: Set[str], new: Set[str]) -> bool:
        """Has a part begun to be trained that no capture shows? `new` are those that were not trained before."""
        self._batch += 1
        if self._batch > self._until:
            self.awaited = set()
        if self._siblings is None or not (new or self._on_trial):
            return False
        if self._batch > _SETTLED:
            self._on_trial.update(dict.fromkeys(new & self._siblings, self._batch))
        self._on_trial = {
            name: at for name, at in self._on_trial.items() if name in touched and name not in self._shown
        }
        settled = {name for name, at in self._on_trial.items() if self._batch - at >= _SETTLED}
        unseen = (set(new) - self._siblings - self._shown) | settled
        if unseen:
            self._shown |= settled
            self.awaited, self._until = self.awaited | unseen, self._batch + _LATER_WATCH
        return bool(unseen)
