"""See what your loss really trains.

Names are imported on first use, so that the command line and TensorBoard start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .callback import GraphCallback
    from .capture.check import check
    from .capture.recording import record, trace
    from .compare import Diff, diff
    from .compat import make_dot
    from .errors import GraphError, GraphWarning
    from .graph import Capture, Graph
    from .storage.load import load

_HOMES = {
    "Capture": ".graph",
    "Diff": ".compare",
    "Graph": ".graph",
    "GraphCallback": ".callback",
    "GraphError": ".errors",
    "GraphWarning": ".errors",
    "check": ".capture.check",
    "diff": ".compare",
    "load": ".storage.load",
    "make_dot": ".compat",
    "record": ".capture.recording",
    "trace": ".capture.recording",
}

__all__ = [
    "Capture",
    "Diff",
    "Graph",
    "GraphCallback",
    "GraphError",
    "GraphWarning",
    "check",
    "diff",
    "load",
    "make_dot",
    "record",
    "trace",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
