"""What is kept count of around NaNs: the time after one was explained, and the steps that a gradient scaler skips."""

from ..findings.rules.non_finite_gradient import MANY_SKIPS, MOST_SKIPS

_SOUND_PASSES = 4  # in a row. Spoilt weights give none, so these show that the NaN has left no trace


class Aftermath:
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
