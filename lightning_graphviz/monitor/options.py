"""The options that all ways in share, checked. `GraphCallback` says what each means."""

import math
import os
from collections.abc import Iterable

from ..findings.ignore import checked_entries
from ..picture.options import PictureOptions
from ..values.errors import GraphError, require_count, require_flag

Path = str | os.PathLike[str]


def checked_path(name: str, value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, (str, os.PathLike)) or not os.fspath(value):
        raise GraphError(f"{name} must be a path or a URL, not {value!r}")
    return str(os.fspath(value))


class MonitorOptions:
    def __init__(
        self,
        *,
        dirpath: Path | None = None,
        every_n_steps: int | None = None,
        every_n_epochs: int | None = None,
        baseline: Path | None = None,
        strict: bool = False,
        settings: bool = False,
        ignore: str | Iterable[str] = (),
        module: str | None = None,
        depth: int | None = None,
        max_boxes: int | None = None,
        complete: bool = False,
        color: str = "kind",
        all_ranks: bool = False,
        follow: bool = True,
        source_lines: bool = False,
        max_nodes: int | None = 500_000,
        timeout: float = 20,
    ) -> None:
        require_count("every_n_steps", every_n_steps)
        require_count("every_n_epochs", every_n_epochs)
        require_count("max_nodes", max_nodes)
        require_flag("strict", strict)
        require_flag("settings", settings)
        require_flag("follow", follow)
        require_flag("all_ranks", all_ranks)
        require_flag("source_lines", source_lines)
        if type(timeout) not in (int, float) or not 0 < timeout < math.inf:
            raise GraphError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self.dirpath, self.baseline = checked_path("dirpath", dirpath), checked_path("baseline", baseline)
        self.every_n_steps, self.every_n_epochs = every_n_steps, every_n_epochs
        self.strict, self.settings, self.ignore = strict, settings, checked_entries(ignore)
        self.all_ranks, self.follow = all_ranks, follow
        self.max_nodes, self.timeout = max_nodes, timeout
        self.picture = PictureOptions(module, depth, max_boxes, complete, color)
