"""One column of the ledger over a whole run, in memory that does not grow: since when it has held, or not held."""

from collections.abc import Sequence
from dataclasses import dataclass

_FEWEST_BATCHES = 3  # a parameter that was trained less often has no habit to break
_SHORTEST_SILENCE = 8  # batches
_PATIENCE = 4  # times its longest pause so far: an expert or a task may well come round again


@dataclass(slots=True)
class Account:
    """Of one parameter. Times are in batches, unless they say otherwise."""

    first_step: int
    started: int  # at first, or again after a stop
    since: int  # when it came or went last
    since_step: int
    is_present: bool = True
    batches: int = 0  # in which it was present, up to `since`
    longest_pause: int = 0

    def has_stopped(self, now: int) -> bool:
        silence, patience = now + 1 - self.since, max(_SHORTEST_SILENCE, _PATIENCE * self.longest_pause)
        return not self.is_present and silence >= patience and self.batches >= _FEWEST_BATCHES


class Attendance:
    def __init__(self) -> None:
        self.accounts: dict[str, Account] = {}
        self.now = 0
        self.present: frozenset[str] = frozenset()

    def note(self, passes: Sequence[frozenset[str]], step: int) -> None:
        """A batch like the one before costs one comparison."""
        present = passes[0].union(*passes[1:]) if len(passes) > 1 else passes[0]
        self.now = now = self.now + 1
        if present is self.present:
            return
        for name in self.present - present:
            account = self.accounts[name]
            account.batches += now - account.since
            account.is_present, account.since, account.since_step = False, now, step
        for name in present - self.present:
            account = self.accounts.setdefault(name, Account(step, now, now, step))
            account.started = now if account.has_stopped(now - 1) else account.started
            account.longest_pause = max(account.longest_pause, now - account.since)
            account.is_present, account.since, account.since_step = True, now, step
        self.present = present

    def is_current(self, name: str) -> bool:
        return name in self.accounts and not self.accounts[name].has_stopped(self.now)

    def stopped(self) -> set[str]:
        if len(self.present) == len(self.accounts):
            return set()
        return {name for name in self.accounts.keys() - self.present if self.accounts[name].has_stopped(self.now)}
