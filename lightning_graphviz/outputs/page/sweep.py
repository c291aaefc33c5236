"""The settings that vary between runs, for the list of runs."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from ...compare.sweep import Group, SweepRun, varying_settings
from ...values.errors import GraphError
from ...values.flat_settings import flat_settings, setting_texts
from ...values.graph import Capture
from ...values.text import printable
from .catalog import Listed, ListedRun
from .source import Stored

_SETTINGS_KEPT = 10_000  # so that a new run costs one reading, and not that of all


class SweepTable:
    def __init__(self, read: Callable[[Stored], Capture]) -> None:
        self._read = read
        self._settings = lru_cache(_SETTINGS_KEPT)(lambda stored: flat_settings(read(stored)))
        self._table = lru_cache(1)(self._make_table)

    def json(self, runs: Sequence[ListedRun]) -> dict[str, Any]:
        return self._table(tuple(run.captures[0] for run in runs if run.captures))

    def _groups(self, firsts: Sequence[Listed]) -> list[Group]:
        groups: dict[str, Group] = {}
        for stored, header in firsts:
            try:
                run = SweepRun(stored.run, header.fingerprint, header.warnings, self._settings(stored), None, "")
                if header.fingerprint not in groups:
                    groups[header.fingerprint] = Group(self._read(stored))
            except GraphError:  # a damaged run has no say, and tells so when it is chosen
                continue
            groups[header.fingerprint].runs.append(run)
        return list(groups.values())

    def _make_table(self, firsts: tuple[Listed, ...]) -> dict[str, Any]:
        groups = self._groups(firsts)
        varying = varying_settings(groups)
        settings = {run.name: run.settings or {} for group in groups for run in group.runs}
        texts: dict[str, dict[str, str]] = {first.stored.run: {} for first in firsts}
        for subject in varying:
            values = {name: own[subject] for name, own in settings.items() if subject in own}
            for name, text in zip(values, setting_texts(list(values.values()))):
                texts[name][subject] = printable(text)
        return {"varying": varying, "runs": texts}
