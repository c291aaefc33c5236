"""What several adapters make of the user's arguments."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from ..monitor.options import MonitorOptions
from ..values.errors import GraphError


class Models(nn.ModuleDict):
    """Several models as one. Its name is their picture's title."""


def checked_options(options: Mapping[str, Any]) -> MonitorOptions:
    names = inspect.signature(MonitorOptions).parameters
    for name in options:
        if name not in names:
            raise GraphError(f"there is no option {name!r}. The options are {', '.join(names)}.")
    return MonitorOptions(**options)
