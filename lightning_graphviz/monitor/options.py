"""The callback's options, checked."""

import math
import os
from dataclasses import dataclass

from ..findings import Ignore
from ..picture.options import Options
from ..values.errors import GraphError, require_count, require_flag


def path_option(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise GraphError(f"{name} must be a path or a URL, not {value!r}")
    return str(os.fspath(value))


@dataclass(frozen=True)
class Settings:
    dirpath: str | None
    every_n_steps: int | None
    every_n_epochs: int | None
    baseline: str | None
    strict: bool
    ignore: Ignore
    all_ranks: bool
    source_lines: bool
    max_nodes: int
    timeout: float
    picture: Options

    def __post_init__(self) -> None:
        for name in ("every_n_steps", "every_n_epochs", "max_nodes"):
            require_count(name, getattr(self, name))
        for name in ("strict", "all_ranks", "source_lines"):
            require_flag(name, getattr(self, name))
        if type(self.timeout) not in (int, float) or not 0 < self.timeout < math.inf:
            raise GraphError(f"timeout must be a positive number of seconds, not {self.timeout!r}")
