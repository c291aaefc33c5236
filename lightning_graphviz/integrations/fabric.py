"""The adapter for Lightning Fabric, which tells a callback only of `setup` and of optimizer steps."""

import sys
import threading
import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any

from torch import nn

from ..capture.interception.frames import stack_of, when_freed
from ..monitor import console
from ..monitor.options import MonitorOptions
from ..monitor.reporter import Destination
from ..storage.files import Place
from ..storage.runs import GRAPHS
from ..values.errors import GraphError
from .lightning_loggers import log_folder, sinks_for
from .optimizer_search import Optimizers, live_instances
from .plain_loop import PlainLoop

if TYPE_CHECKING:
    from lightning_fabric import Fabric


def _package_of(part: object) -> str:
    """Fabric comes in two packages, each with its own classes."""
    modules = [kind.__module__ for kind in type(part).__mro__]
    return "lightning_fabric" if any(name.startswith("lightning_fabric.") for name in modules) else "lightning.fabric"


def fabric_of(strategy: object) -> "Fabric | None":
    fabrics = live_instances(sys.modules[_package_of(strategy)].Fabric)
    return next((fabric for fabric in fabrics if fabric.strategy is strategy), None)


def _wrappers(kind: str, strategy: object) -> list[Any]:
    """The live objects of one of Fabric's wrapper classes that belong to a strategy."""
    wrappers: list[Any] = live_instances(getattr(sys.modules[f"{_package_of(strategy)}.wrappers"], kind))
    return [wrapper for wrapper in wrappers if vars(wrapper).get("_strategy") is strategy]


def count_optimizers(strategy: object) -> int:
    return len(_wrappers("_FabricOptimizer", strategy))


def _named_by_class(modules: list[nn.Module]) -> nn.Module:
    if len(modules) == 1:
        return modules[0]
    names = [type(module).__name__ for module in modules]
    counts = Counter(names)
    unique = (name if counts[name] == 1 else f"{name}_{index}" for index, name in enumerate(names))
    return nn.ModuleDict(dict(zip(unique, modules)))


class FabricRun:
    """Fabric has no end. The run ends with the function that set it up and trains, with the model, or with Python."""

    def __init__(self, fabric: "Fabric", options: MonitorOptions, first_step: int) -> None:
        self.strategy = fabric.strategy
        self._modules: list[nn.Module] = []  # the user's own, as we must not keep Fabric's wrappers alive
        self._model: nn.Module | None = None
        self._thread = threading.get_ident()
        self._setup_callers = {id(frame): frame.f_code for frame in stack_of(sys._getframe())}
        self._loop = PlainLoop(options, self._find_model, Optimizers(), fabric.global_rank, self.strategy)
        self.monitor = self._loop.monitor
        self._loop.begin(lambda: self._destination(fabric, options.dirpath), first_step)

    def _destination(self, fabric: "Fabric", dirpath: str | None) -> Destination:
        folder = Place(dirpath) if dirpath else (log_folder(fabric.loggers, fabric.global_rank) or Place(".")) / GRAPHS
        return Destination(folder, [] if fabric.global_rank else sinks_for(fabric.loggers))

    def add(self, wrapper: nn.Module) -> None:
        """A model that Fabric has set up."""
        module = wrapper.module
        if isinstance(module, nn.Module) and not any(module is known for known in self._modules):
            if not self._modules:
                weakref.finalize(wrapper, self._end_unasked)
            self._modules.append(module)
            self._model = None

    def _find_model(self) -> nn.Module:
        """`setup_module` tells no callback, so its models are sought."""
        if self._model is None:
            for wrapper in sorted(
                _wrappers("_FabricModule", self.strategy), key=lambda wrapper: type(wrapper.module).__name__
            ):
                self.add(wrapper)
            if not self._modules:
                raise GraphError("no model was given to fabric.setup, so there is none to watch")
            self._model = _named_by_class(self._modules)
        return self._model

    def optimizer_stepped(self) -> None:
        """The first step shows which function both set the model up and trains it."""
        callers, self._setup_callers = self._setup_callers, {}
        for frame in stack_of(sys._getframe()) if callers else ():
            if callers.get(id(frame)) is frame.f_code and not _is_library(frame.f_globals.get("__name__", "")):
                when_freed(frame, self._end_unasked)
                return

    def _end_unasked(self) -> None:
        """From a finalizer, where nothing can be raised. The collector may run one on any thread."""
        if threading.get_ident() == self._thread:
            try:
                self.end()
            except Exception as error:  # under `strict`
                console.warn(str(error))

    def end(self) -> None:
        self._loop.end()
        self._modules, self._model = [], None


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in ("lightning", "lightning_fabric", "lightning_graphviz")
