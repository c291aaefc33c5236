"""Dotted paths of modules and parameters. The empty path is the model itself."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import takewhile

from .text import listing

_NUMBER = re.compile(r"([0-9]{1,9})")


def parent(path: str) -> str:
    return path.rpartition(".")[0]


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def lineage(path: str) -> Iterator[str]:
    """The path, then each of its ancestors, short of the model itself."""
    while path:
        yield path
        path = parent(path)


def nearest(path: str, among: Container[str]) -> str:
    """The first of its lineage that is among these; or else the model itself."""
    return next((step for step in lineage(path) if step in among), "")


def with_ancestors(paths: Iterable[str]) -> set[str]:
    """The lineages of all the paths. Each is followed only until it meets another."""
    found: set[str] = set()
    for path in paths:
        while path and path not in found:
            found.add(path)
            path = parent(path)
    return found


def within(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(ancestor + ".")


def relative(path: str, ancestor: str) -> str:
    return path.removeprefix(ancestor + ".")


def common(paths: Iterable[str]) -> str:
    """The lowest common ancestor."""
    columns = zip(*(path.split(".") for path in paths))
    return ".".join(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))


def stems(old: str, new: str) -> tuple[str, str]:
    """Two names without the end that they share."""
    a, b = old.split("."), new.split(".")
    while len(a) > 1 and len(b) > 1 and a[-1] == b[-1]:
        del a[-1], b[-1]
    return ".".join(a), ".".join(b)


def pattern(path: str) -> str:
    """The path without its numbers: equal for the same place in each block of a stack."""
    return _NUMBER.sub("*", path)


def cover(chosen: Iterable[str], others: Iterable[str]) -> list[str]:
    """The fewest paths that hold all that is chosen and none of the others."""
    taken = with_ancestors(others)
    tops = ([step for step in lineage(path) if step not in taken] or [path] for path in chosen)
    return list(dict.fromkeys(steps[-1] for steps in tops))


class Index:
    """Paths that are counted once, so that covering a few of them does not go through them all."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = set(paths)
        self._counts = Counter(step for path in self._paths for step in lineage(path))

    def cover(self, chosen: Sequence[str]) -> list[str]:
        """The fewest paths that hold all that is chosen and nothing else of the index."""
        counts = Counter(step for path in self._paths.intersection(chosen) for step in lineage(path))
        tops = ([step for step in lineage(path) if counts[step] == self._counts[step]] or [path] for path in chosen)
        return list(dict.fromkeys(steps[-1] for steps in tops))


def _ranges(numbers: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    text = [str(first) if first == last else f"{first}–{last}" for first, last in runs]
    if len(text) > 6:
        text[3:-1] = ["…"]
    return text[0] if len(text) == 1 else "{" + ",".join(text) + "}"


def _merge(paths: Sequence[str]) -> list[str]:
    """One text for paths of one pattern, if every combination of their numbers is among them."""
    columns = [set(column) for column in zip(*map(_NUMBER.split, paths))]
    combinations = 1
    for column in columns:
        combinations *= len(column)
    if combinations != len(paths):
        return list(paths)
    return ["".join(min(column) if len(column) == 1 else _ranges(map(int, column)) for column in columns)]


def merged(paths: Iterable[str]) -> list[str]:
    """With ranges for those that differ only in their numbers."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for path in dict.fromkeys(paths):
        groups.setdefault(tuple(_NUMBER.split(path)[::2]), []).append(path)
    return [text for group in groups.values() for text in _merge(group)]


def summary(paths: Iterable[str], most: int = 4) -> str:
    """`layers.0–31.mlp, head`."""
    return listing(merged(paths), most)
