"""See what your loss really trains.

Names are imported on first use, so that the command line and TensorBoard start without torch.
"""

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from .values.showable import Showable

if TYPE_CHECKING:
    from .callback import GraphCallback
    from .capture.trace import record, trace
    from .compare import Diff, diff
    from .integrations.check import check
    from .integrations.make_dot import make_dot
    from .integrations.transformers import TransformersCallback
    from .integrations.watch import watch
    from .storage.load import load
    from .values.errors import GraphError, GraphWarning
    from .values.graph import Capture, Graph

Showable.outputs = partial(import_module, ".outputs.save", __name__)

_HOMES = {
    "Capture": ".values.graph",
    "Diff": ".compare",
    "Graph": ".values.graph",
    "GraphCallback": ".callback",
    "GraphError": ".values.errors",
    "GraphWarning": ".values.errors",
    "TransformersCallback": ".integrations.transformers",
    "check": ".integrations.check",
    "diff": ".compare",
    "load": ".storage.load",
    "make_dot": ".integrations.make_dot",
    "record": ".capture.trace",
    "trace": ".capture.trace",
    "watch": ".integrations.watch",
}

__all__ = [
    "Capture",
    "Diff",
    "Graph",
    "GraphCallback",
    "GraphError",
    "GraphWarning",
    "TransformersCallback",
    "check",
    "diff",
    "load",
    "make_dot",
    "record",
    "trace",
    "watch",
]


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
