"""A sweep as JSON, and as tables that fit a terminal."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..compare.numbers import NumbersDiff
from ..compare.sweep import Group, Sweep, SweepRun
from ..values.flat_settings import setting_texts
from ..values.text import clip, clip_distinct, listing, plural, printable
from .diff_report import numbers_json, to_json
from .terminal import COLUMN_GAP, print_line, print_sentence, print_table, terminal_width

_NAME_WIDTH, _HEADING_WIDTH, _VALUE_WIDTH = 60, 28, 20
_FINGERPRINT_WIDTH = 8
_ABSENT = "-"
_MOST_DIFFS = 5  # each takes longer than reading a run, and nobody reads hundreds
_PLACE_WIDTH = 24


class _Column(NamedTuple):
    heading: str
    cells: Sequence[str]

    @property
    def width(self) -> int:
        return COLUMN_GAP + max(map(len, [self.heading, *self.cells]))


def _run_json(run: SweepRun, varying: Sequence[str]) -> dict[str, object]:
    stored = run.settings
    numbers = run.numbers or NumbersDiff(remarks=(f"not compared, as {run.obstacle}",) if run.obstacle else ())
    return {
        "fingerprint": run.fingerprint,
        "settings": None if stored is None else {subject: stored[subject] for subject in varying if subject in stored},
        "graph_changes_at": run.changes_at,
        "damage": run.damage,
        "resumed_in": list(run.resumed_in),
        "warnings": run.warnings,
        "compared_with": run.compared_with or None,
        **numbers_json(numbers),
    }


def _group_json(group: Group, largest: Group) -> dict[str, object]:
    return {
        "fingerprint": group.fingerprint,
        "runs": [run.name for run in group.runs],
        "warnings": group.warnings,
        "diff": None if group is largest else to_json(group.diff_from(largest)),
    }


def sweep_json(sweep: Sweep, varying: Sequence[str]) -> dict[str, object]:
    return {
        "groups": [_group_json(group, sweep.groups[0]) for group in sweep.groups],
        "damaged": sweep.damaged,
        "damaged_files": {str(file): reason for file, reason in sweep.damaged_files},
        "varying": list(varying),
        "runs": {run.name: _run_json(run, varying) for run in sweep.runs},
    }


def _group_line(group: Group) -> str:
    warned = f", {plural(group.warnings, 'warning')}" if group.warnings else ""
    names = clip_distinct([run.name for run in group.runs], _NAME_WIDTH)
    return f"{group.fingerprint}  {plural(len(names), 'run')}{warned}: {listing(names, 12)}"


def _numbers_text(run: SweepRun) -> str:
    if run.numbers is None:
        return "not compared" if run.obstacle else "first"
    if parted := run.numbers.parted:
        place = f", {clip(printable(parted.subjects[0]), _PLACE_WIDTH)}" if len(parted.subjects) == 1 else ""
        return f"part at step {parted.step:,} ({parted.stage}{place})"
    if run.numbers.caveat:
        return "other seeds" if run.numbers.other_seeds else "unclear"
    return "agree"


def _remark(run: SweepRun, fewest_warnings: int) -> str:
    remarks = [
        plural(run.warnings, "warning") if run.warnings > fewest_warnings else "",
        "" if run.changes_at is None else f"* graph changes at step {run.changes_at}",
        f"resumed in {printable(listing(run.resumed_in, 2))}" if run.resumed_in else "",
        "a later capture is damaged" if run.damage else "",
        "no settings stored" if run.settings is None else "",
    ]
    return "; ".join(filter(None, remarks))


def _cells(runs: Sequence[SweepRun], subject: str) -> tuple[str, ...]:
    values = {run.name: run.settings[subject] for run in runs if run.settings and subject in run.settings}
    texts = dict(zip(values, map(printable, setting_texts(list(values.values())))))
    return tuple("" if run.settings is None else texts.get(run.name, _ABSENT) for run in runs)


def _headings(subjects: Sequence[str]) -> list[str]:
    """A long subject loses the start of its path, unless that tells it from another."""
    tails = [subject if len(subject) <= _HEADING_WIDTH else _tail(subject) for subject in subjects]
    counts = Counter(tails)
    return clip_distinct(
        [tail if counts[tail] == 1 else subject for tail, subject in zip(tails, subjects)], _HEADING_WIDTH
    )


def _tail(subject: str) -> str:
    """Its last whole words that fit; or all of it, if none does."""
    match = re.search(rf"[. ](.{{1,{_HEADING_WIDTH - 1}}})$", subject)
    return f"…{match[1]}" if match else subject


def _setting_columns(runs: Sequence[SweepRun], varying: Sequence[str]) -> tuple[list[_Column], list[str]]:
    """With their legend. Settings that are equal in every run, as a hyperparameter and its use are, share a column."""
    subjects_of: dict[tuple[str, ...], list[str]] = {}
    for subject in varying:
        subjects_of.setdefault(_cells(runs, subject), []).append(printable(subject))
    headings = _headings([subjects[0] for subjects in subjects_of.values()])
    columns, legend = [], []
    for heading, (cells, subjects) in zip(headings, subjects_of.items()):
        columns.append(_Column(heading, clip_distinct(cells, _VALUE_WIDTH)))
        if subjects != [heading]:
            legend.append(f"{heading} stands for {listing(subjects, 6)}")
    return columns, legend


def _in_blocks(columns: Sequence[_Column], width: int) -> Iterator[list[_Column]]:
    block: list[_Column] = []
    for column in columns:
        if block and sum(one.width for one in (*block, column)) > width:
            yield block
            block = []
        block.append(column)
    yield block


def _print_runs(groups: Sequence[Group], varying: Sequence[str]) -> None:
    """Columns that do not fit go on in a further table. There is none if it would only name the runs."""
    runs = [run for group in groups for run in group.runs]
    columns, legend = _setting_columns(runs, varying)
    numbers, remarks = [], []
    for group in groups:
        cells, fewest_warnings = list(map(_numbers_text, group.runs)), min(run.warnings for run in group.runs)
        numbers += cells if len(set(cells)) > 1 else [""] * len(cells)  # then no run had another to be compared with
        remarks += [_remark(run, fewest_warnings) for run in group.runs]
    notes = [column for column in (_Column("numbers", numbers), _Column("note", remarks)) if any(column.cells)]
    if any(run.numbers and run.numbers.parted for run in runs):
        legend.append("`lightning-graphviz diff FIRST RUN` tells more of where a run parts from its group's first.")
    if not columns and not notes:
        return
    fingerprints = [group.fingerprint[:_FINGERPRINT_WIDTH] for group in groups for _ in group.runs]
    graphs = [_Column("graph", fingerprints)] if len(groups) > 1 else []
    names = _Column("run", clip_distinct([printable(run.name) for run in runs], _NAME_WIDTH))
    print_line()
    for block in _in_blocks([*graphs, *notes, *columns], terminal_width() + COLUMN_GAP - names.width):
        notes_last = sorted(block, key=lambda column: column in notes)  # they are in the first table, at its end
        headings, cells_by_column = zip(names, *notes_last)
        print_table([headings, *zip(*cells_by_column)])
    for line in legend:
        print_sentence(line, "note")


def print_sweep(groups: Sequence[Group], varying: Sequence[str]) -> None:
    for number, group in enumerate(groups):
        print_sentence(_group_line(group), "bold")
        if 0 < number <= _MOST_DIFFS:
            for kind, text in group.diff_from(groups[0]).lines():
                if kind not in ("setting", "parted", "numbers"):  # these are of two runs, and the table is of all
                    print_sentence(f"  {text}", kind)
    if untold := len(groups[1 + _MOST_DIFFS :]):
        where = "add --json, or run `lightning-graphviz diff` on two runs"
        print_sentence(f"For the changes of the last {plural(untold, 'group')}, {where}.", "note")
    _print_runs(groups, varying)
