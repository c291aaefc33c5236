"""The time after a NaN has been explained, in which whatever goes wrong may be its doing."""

_SOUND_PASSES = 4  # in a row. Spoilt weights give none, so these show that the NaN has left no trace


class Aftermath:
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
