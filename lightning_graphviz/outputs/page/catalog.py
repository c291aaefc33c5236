"""The runs that a Source holds: their captures in order and with labels, and the settings that vary between them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from msgspec import to_builtins

from ...compare.sweep import Group, SweepRun, varying_settings
from ...storage.folders import natural
from ...values.errors import GraphError, explain
from ...values.flat_settings import flat_settings, setting_texts
from ...values.graph import Capture
from ...values.text import printable
from .source import CaptureHeader, Stored, WarningHeader, header_of

_HEADERS_KEPT = 100_000  # they are tiny, and each list of runs needs them all

_SETTINGS_KEPT = 10_000  # so that a new run costs one reading, and not that of all


class Listed(NamedTuple):
    """A capture whose header could be read."""

    stored: Stored
    header: CaptureHeader


class ListedRun(NamedTuple):
    name: str
    captures: list[Listed]  # by fit, then by step
    damaged: dict[Stored, str]  # with the error


def _header(stored: Stored) -> CaptureHeader:
    header = stored.header()
    return header if len(header.warned) == header.warnings else header_of(stored.capture())


class Catalog:
    def __init__(self) -> None:
        self._header = lru_cache(_HEADERS_KEPT)(_header)

    def runs(self, captures: Iterable[Stored]) -> list[ListedRun]:
        runs: dict[str, ListedRun] = {}
        for stored in captures:
            run = runs.setdefault(stored.run, ListedRun(stored.run, [], {}))
            try:
                run.captures.append(Listed(stored, self._header(stored)))
            except Exception as error:  # it spoils only its own run, and is not cached, as it may pass
                run.damaged[stored] = explain(error)
        for run in runs.values():
            run.captures.sort(key=lambda one: (one.stored.fit, one.header.step))
        return [runs[name] for name in sorted(runs, key=natural)]


def first_warnings(captures: Iterable[Listed]) -> list[tuple[WarningHeader, Stored]]:
    """Each with the first capture that has it."""
    firsts: dict[str, Stored] = {}
    every = ((warning, stored) for stored, header in captures for warning in header.warned)
    return [(warning, stored) for warning, stored in every if firsts.setdefault(warning.key, stored) is stored]


def labels(run: ListedRun) -> dict[str, str]:
    """For each capture's id a name that is unique in the run, such as `120` or `0 (fit 2)`."""
    names = [(one.stored, str(one.header.step)) for one in run.captures]
    for stored, error in run.damaged.items():
        names.append((stored, "no autograd graph" if "no autograd graph" in error else "damaged"))
    seen = Counter[tuple[int, str]]()
    found = {}
    for stored, name in names:
        seen[stored.fit, name] += 1
        counts = {"fit": stored.fit, "capture": seen[stored.fit, name]}
        remarks = ", ".join(f"{word} {count}" for word, count in counts.items() if count > 1)
        found[stored.id] = f"{name} ({remarks})" if remarks else name
    return found


def _changes_of_graph(captures: Sequence[Listed]) -> Iterator[int]:
    """A fit that resumes another goes on from its graph. One that starts over changes nothing."""
    whole = [one for one in captures if one.header.whole]
    for before, after in pairwise(whole):
        goes_on = after.stored.fit == before.stored.fit or after.header.step > before.header.step
        if goes_on and after.header.fingerprint != before.header.fingerprint:
            yield after.header.step


def run_json(run: ListedRun) -> dict[str, Any]:
    label_of = labels(run)
    facts = []
    for stored, header in run.captures:
        facts.append((stored.id, to_builtins(header) | {"warned": [warning.key for warning in header.warned]}))
    facts += [(stored.id, {"step": 0, "error": error}) for stored, error in run.damaged.items()]
    return {
        "name": run.name,
        "captures": [{"id": key, "label": label_of[key], **known} for key, known in facts],
        "changes_at": next(_changes_of_graph(run.captures), None),
        "warnings": [to_builtins(warning) | {"capture": stored.id} for warning, stored in first_warnings(run.captures)],
        "fits": len({one.stored.fit for one in run.captures}),
    }


def _without_echoes(texts: dict[str, str]) -> dict[str, str]:
    """A hyperparameter is left out where it shows in its place too, as `hparams.lr` does in `Adam lr`."""
    in_place = {(word, text) for subject, text in texts.items() if " " in subject for word in subject.lower().split()}
    kept = {}
    for subject, text in texts.items():
        name = subject.rpartition(".")[2].lower().replace("learning_rate", "lr")
        if not subject.startswith("hparams.") or (name, text) not in in_place:
            kept[subject] = text
    return kept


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
        return {"varying": varying, "runs": {name: _without_echoes(own) for name, own in texts.items()}}
