"""The options that all ways in share, checked. `GraphCallback` says what each means."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..findings import checked_entries
from ..picture.options import PictureOptions
from ..values.errors import GraphError, require_count, require_flag

Path = str | os.PathLike[str]


def checked_path(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise GraphError(f"{name} must be a path or a URL, not {value!r}")
    return str(os.fspath(value))


@dataclass(kw_only=True)
class MonitorOptions:
    dirpath: str | None = None
    every_n_steps: int | None = None
    every_n_epochs: int | None = None
    baseline: str | None = None
    strict: bool = False
    settings: bool = False
    numbers: bool = False
    ignore: tuple[str, ...] = ()
    module: str | None = None
    depth: int | None = None
    max_boxes: int | None = None
    complete: bool = False
    color: str = "kind"
    all_ranks: bool = False
    follow: bool = True
    source_lines: bool = False
    max_nodes: int | None = 500_000
    timeout: float = 20

    def __post_init__(self) -> None:
        for name in ("every_n_steps", "every_n_epochs", "max_nodes"):
            require_count(name, getattr(self, name))
        for name in ("strict", "settings", "numbers", "follow", "all_ranks", "source_lines"):
            require_flag(name, getattr(self, name))
        if type(self.timeout) not in (int, float) or not 0 < self.timeout < math.inf:
            raise GraphError(f"timeout must be a positive number of seconds, not {self.timeout!r}")
        self.dirpath, self.baseline = checked_path("dirpath", self.dirpath), checked_path("baseline", self.baseline)
        self.ignore = checked_entries(self.ignore)
        self.picture = PictureOptions(self.module, self.depth, self.max_boxes, self.complete, self.color)


def checked_options(given: Mapping[str, Any]) -> MonitorOptions:
    names = [field.name for field in fields(MonitorOptions)]
    for name in given:
        if name not in names:
            raise GraphError(f"there is no option {name!r}. The options are {', '.join(names)}.")
    return MonitorOptions(**given)
