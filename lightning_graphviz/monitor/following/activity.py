"""Which parameters keep getting a gradient, and which have stopped for good."""

from collections import Counter
from collections.abc import Set

_FEWEST_BATCHES = 3  # a parameter that was trained less often has no habit to break
_SHORTEST_SILENCE = 8  # batches
_PATIENCE = 4  # times its longest pause so far: an expert or a task may well come round again


class GradientActivity:
    """A batch like the one before costs one comparison of sets."""

    def __init__(self) -> None:
        self.stopped: dict[str, int] = {}  # with the step of the first batch without
        self._batch = 0
        self._present: Set[str] = frozenset()
        self._since: dict[str, int] = {}  # the batch at which each came or went last
        self._pausing: dict[str, int] = {}  # those that are absent and not yet stopped, with the step
        self._batches: Counter[str] = Counter()
        self._longest_pause: dict[str, int] = {}

    def is_current(self, name: str) -> bool:
        return name in self._since and name not in self.stopped

    def update(self, present: Set[str], step: int) -> set[str]:
        """Take a batch's parameters, and give those that are there for the first time, or again after a stop."""
        self._batch += 1
        new: set[str] = set()
        if present is self._present or present == self._present:
            return new
        for name in self._present - present:
            self._batches[name] += self._batch - self._since[name]
            self._since[name], self._pausing[name] = self._batch, step
        for name in present - self._present:
            if not self.is_current(name):
                new.add(name)
            pause = self._batch - self._since.get(name, 1)
            self._longest_pause[name] = max(pause, self._longest_pause.get(name, 0)) if name in self._since else 0
            self._since[name] = self._batch
            self._pausing.pop(name, None)
            self.stopped.pop(name, None)
        self._present = present
        return new

    def take_stops(self) -> list[str]:
        """Those that have now been absent for too long."""
        stops = [name for name in self._pausing if self._is_overdue(name)]
        self.stopped.update((name, self._pausing.pop(name)) for name in stops)
        return stops

    def _is_overdue(self, name: str) -> bool:
        silence = self._batch + 1 - self._since[name]
        patience = max(_SHORTEST_SILENCE, _PATIENCE * self._longest_pause[name])
        return silence >= patience and self._batches[name] >= _FEWEST_BATCHES
