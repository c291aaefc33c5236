"""The tables of docs/reference/real-projects.md."""

import platform
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import version
from pathlib import Path

import pytest

from lightning_graphviz import Capture

from .cases import PACKAGES

MARK = "<!-- What follows is written by --table. -->"


def renew(page: Path, captures: Mapping[str, Capture]) -> None:
    """`captures` are by the name of their case."""
    count = sum(map(len, PACKAGES.values()))
    if len(captures) < count:
        pytest.exit(f"--table needs all {count} models, and {len(captures)} ran", pytest.ExitCode.USAGE_ERROR)
    written_by_hand, _, _ = page.read_text(encoding="utf-8").partition(MARK)
    versions = f"Python {platform.python_version()}, torch {version('torch')} and Lightning {version('lightning')}"
    lines = [
        written_by_hand + MARK,
        "\n## Models\n",
        f"All {count} pass, with {versions}. Ops are those of the captured batch.\n",
        *_table(["package", "model", "ops", "warnings"], _model_rows(captures)),
        "\n## Why the warnings are true\n",
        *_table(["model", "warning", "of", "reason"], _warning_rows()),
    ]
    page.write_text("\n".join(lines) + "\n", encoding="utf-8")


def _model_rows(captures: Mapping[str, Capture]) -> Iterator[list[str]]:
    for package, cases in PACKAGES.items():
        for place, case in enumerate(cases):
            ops = sum(graph.ops for graph in captures[case.name].graphs)
            codes = ", ".join(f"`{code}`" for code in dict.fromkeys(warning.code for warning in case.warnings))
            yield ["" if place else f"{package} {version(package)}", case.name, f"{ops:,}", codes]


def _warning_rows() -> Iterator[list[str]]:
    for cases in PACKAGES.values():
        for case in cases:
            for warning in case.warnings:
                subjects = ", ".join(f"`{subject}`" for subject in warning.subjects)
                yield [case.name, f"`{warning.code}`", subjects, warning.reason]


def _table(heads: list[str], rows: Iterable[list[str]]) -> list[str]:
    return [f"| {' | '.join(heads)} |", "|---" * len(heads) + "|", *(f"| {' | '.join(row)} |" for row in rows)]
