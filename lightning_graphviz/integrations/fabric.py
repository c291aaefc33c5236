"""The adapter for Lightning Fabric, which tells a callback only of `setup` and of optimizer steps."""

import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import nn

from ..capture.events import Optimizer
from ..capture.interception.frames import stack_of, when_freed
from ..capture.private import outside_compiler
from ..monitor import console
from ..monitor.options import MonitorOptions
from ..monitor.reporter import Destination
from ..storage.files import Place
from ..values.errors import GraphError, explain
from ..values.graph import Capture
from .arguments import Models
from .lightning_loggers import log_folder, sinks_for
from .optimizer_search import Optimizers, live_instances, unwrapped
from .plain_loop import PlainLoop
from .strategies import ddp_needs_all_within
from .unasked_end import UnaskedEnd

if TYPE_CHECKING:
    from lightning_fabric import Fabric


def _package_of(part: object) -> str:
    """Fabric comes in two packages, each with its own classes."""
    modules = [kind.__module__ for kind in type(part).__mro__]
    return "lightning_fabric" if any(name.startswith("lightning_fabric.") for name in modules) else "lightning.fabric"


def _fabric_of(strategy: object) -> "Fabric | None":
    fabrics = live_instances(sys.modules[_package_of(strategy)].Fabric)
    return next((fabric for fabric in fabrics if fabric.strategy is strategy), None)


def _wrappers(kind: str, strategy: object) -> list[Any]:
    """The live objects of one of Fabric's wrapper classes that belong to a strategy."""
    wrappers: list[Any] = live_instances(getattr(sys.modules[f"{_package_of(strategy)}.wrappers"], kind))
    return [wrapper for wrapper in wrappers if _belongs_to(wrapper, strategy)]


def _belongs_to(wrapper: object, strategy: object) -> bool:
    fields = vars(wrapper)
    if "_strategy" in fields:
        return fields["_strategy"] is strategy
    return "_precision" in fields and fields["_precision"] is getattr(strategy, "precision", None)  # Lightning 2.2


def _named_by_class(modules: list[nn.Module]) -> nn.Module:
    if len(modules) == 1:
        return modules[0]
    names = [type(module).__name__ for module in modules]
    counts = Counter(names)
    unique = (name if counts[name] == 1 else f"{name}_{index}" for index, name in enumerate(names))
    return Models(dict(zip(unique, modules)))


class _Run:
    """Fabric has no end. The run ends with the function that set it up and trains, with its models, or with Python."""

    def __init__(self, fabric: "Fabric", options: MonitorOptions, taken: "weakref.WeakSet[object]") -> None:
        """`taken` has the models and optimizers of every run so far, and gets this one's."""
        self.strategy, self._taken = fabric.strategy, taken
        self._modules: list[nn.Module] = []  # the user's own, as we must not keep Fabric's wrappers alive
        self._wrappers: list[weakref.ref[nn.Module]] = []
        self._model: nn.Module | None = None
        self._ddp_needs_all = True
        self._setup_callers = {id(frame): frame.f_code for frame in stack_of(sys._getframe())}
        optimizers, rank = Optimizers(set_up=self._new_optimizers), fabric.global_rank
        self._loop = PlainLoop(options, self._find_model, optimizers, rank, lambda: self._ddp_needs_all, self.strategy)
        self.monitor = self._loop.monitor
        self._unasked_end = UnaskedEnd(self.end)

    @property
    def has_trained(self) -> bool:
        return self._loop.first_reached is not None

    def begin(self, fabric: "Fabric", dirpath: str | None, first_step: int) -> None:
        def home() -> Place:
            return log_folder(fabric.loggers, fabric.global_rank) or Place(".")

        def destination() -> Destination:
            return Destination.choose(dirpath, home, lambda: sinks_for(fabric.loggers), fabric.global_rank)

        self._loop.begin(destination, first_step)

    def add(self, wrapper: nn.Module) -> None:
        """A model that Fabric has set up."""
        module = wrapper.module
        if not isinstance(module, nn.Module) or any(known() is wrapper for known in self._wrappers):
            return
        self._wrappers.append(weakref.ref(wrapper, self._wrapper_dropped))
        self._ddp_needs_all &= ddp_needs_all_within(wrapper)
        self._taken.add(module)
        if not any(module is known for known in self._modules):
            self._modules.append(module)
            self._model = None

    @outside_compiler
    def _wrapper_dropped(self, _reference: object) -> None:
        if all(wrapper() is None for wrapper in self._wrappers):
            self._unasked_end()

    def _find_model(self) -> nn.Module:
        """`setup_module` tells no callback, so its models are sought. An earlier run's count if they still train."""
        if self._model is None:
            reached = self._loop.first_reached or frozenset()
            wrappers = _wrappers("_FabricModule", self.strategy)
            for wrapper in sorted(wrappers, key=lambda wrapper: type(wrapper.module).__name__):
                if wrapper.module not in self._taken or not reached.isdisjoint(map(id, wrapper.parameters())):
                    self.add(wrapper)
            if not self._modules:
                raise GraphError("no model was given to fabric.setup, so there is none to watch")
            self._model = _named_by_class(self._modules)
        return self._model

    def _new_optimizers(self) -> list[Optimizer]:
        found = map(unwrapped, _wrappers("_FabricOptimizer", self.strategy))
        new = [optimizer for optimizer in found if optimizer not in self._taken]
        self._taken.update(new)
        return new

    def optimizer_stepped(self) -> None:
        """The first step shows which function both set the model up and trains it."""
        if not self._setup_callers:
            return
        callers, self._setup_callers = self._setup_callers, {}
        with self.monitor.guarded():
            for frame in stack_of(sys._getframe()):
                if callers.get(id(frame)) is frame.f_code and not _is_library(frame.f_globals.get("__name__", "")):
                    when_freed(frame, self._unasked_end)
                    return

    def end(self) -> None:
        self._unasked_end.cancel()
        try:
            self._loop.end(self._loop.last_error)
        finally:
            self._modules, self._wrappers, self._model = [], [], None


class FabricRuns:
    """One callback's runs: one at a time for each Fabric, which its hooks know only by its strategy."""

    def __init__(self, options: MonitorOptions) -> None:
        self._options = options
        self._runs: dict[int, _Run] = {}  # by strategy, in the order in which they began
        self._steps_unwatched: Counter[int] = Counter()  # by strategy
        self._taken: weakref.WeakSet[object] = weakref.WeakSet()
        self._earlier_capture: Capture | None = None  # of a run that another has replaced
        self._has_failed = False

    @property
    def capture(self) -> Capture | None:
        """The latest run's. It waits for the files."""
        for run in self._runs.values():
            run.monitor.flush()
        captures = (run.monitor.capture for run in reversed(self._runs.values()))
        return next(filter(None, captures), self._earlier_capture)

    def model_set_up(self, fabric: "Fabric", wrapper: nn.Module) -> None:
        """A model that comes after training has begun, as the next fold's does, begins a new run."""
        with self._guarded():
            run = self._runs.get(id(fabric.strategy))
            if run is None or run.monitor.has_ended or run.has_trained:
                run = self._begin(fabric)
            with run.monitor.guarded():
                run.add(wrapper)

    def optimizer_stepped(self, strategy: object, optimizer: object) -> None:
        run = self._runs.get(id(strategy))
        if run and (not run.monitor.has_ended or (run.has_trained and optimizer in self._taken)):
            run.optimizer_stepped()
            return
        # No `setup` has told of this model. A batch is over once each optimizer has had its turn.
        with self._guarded():
            self._steps_unwatched[id(strategy)] += 1
            steps = self._steps_unwatched[id(strategy)]
            if (fabric := _fabric_of(strategy)) and steps >= len(_wrappers("_FabricOptimizer", strategy)):
                self._begin(fabric, steps)

    def end(self) -> None:
        """`fabric.call` does not say which Fabric calls, so it is sought among the callers."""
        callers = (frame.f_locals.get("self") for frame in stack_of(sys._getframe()) if frame.f_code.co_name == "call")
        fabric = next(callers, None)
        own = self._runs.get(id(getattr(fabric, "strategy", None)))
        for run in [own] if own else list(self._runs.values()):
            run.end()

    def _begin(self, fabric: "Fabric", first_step: int = 0) -> _Run:
        key = id(fabric.strategy)
        if key in self._runs:
            self._runs[key].end()
        for other, run in list(self._runs.items()):
            # One whose own Fabric may still step must stay, or that step would begin another.
            if other == key or (run.monitor.has_ended and _fabric_of(run.strategy) is None):
                self._earlier_capture = self._runs.pop(other).monitor.capture or self._earlier_capture
        del self._steps_unwatched[key]
        run = self._runs[key] = _Run(fabric, self._options, self._taken)
        run.begin(fabric, self._options.dirpath, first_step)
        return run

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """For the work that comes before there is a monitor to guard it."""
        try:
            yield
        except Exception as error:
            if self._options.strict:
                raise
            if not self._has_failed:
                self._has_failed = True
                console.warn(f"{explain(error).rstrip('.')}. Training is not affected.")


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in ("lightning", "lightning_fabric", "lightning_graphviz")
