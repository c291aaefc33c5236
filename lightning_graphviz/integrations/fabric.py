"""The adapter for Lightning Fabric, which tells a callback only of `setup` and of optimizer steps."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Iterable
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import nn

from ..capture import private
from ..capture.edges import discover
from ..capture.events import Backward, Optimizer
from ..capture.private import outside_compiler
from ..capture.user_code import stack_of
from ..monitor.guard import Guard
from ..monitor.options import MonitorOptions
from ..monitor.reporter import Destination
from ..storage.files import Place
from ..values.errors import GraphError
from ..values.graph import Capture
from .finalizer import Finalizer
from .known_optimizers import KnownOptimizers, unwrapped
from .lightning_loggers import log_folder, sinks_for
from .plain_loop import Models, PlainLoop
from .strategies import ddp_needs_all_within

if TYPE_CHECKING:
    from lightning_fabric import Fabric


_MOST_PASSES_MISSED = 4  # by a run that began in mid-batch


def _calling_fabric() -> Fabric | None:
    """Its hooks do not say which Fabric calls, so it is sought among the callers."""
    for frame in stack_of(sys._getframe()):
        if str(frame.f_globals.get("__name__")).endswith("fabric.fabric") and frame.f_code.co_varnames[:1] == ("self",):
            fabric: Fabric = frame.f_locals["self"]
            return fabric
    return None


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


def _destination(fabric: Fabric | None, dirpath: str | None, rank: int) -> Destination:
    loggers = fabric.loggers if fabric else []
    return Destination.choose(
        dirpath, lambda: log_folder(loggers, rank) or Place("."), lambda: sinks_for(loggers), rank
    )


class _FabricRun(PlainLoop):
    """Fabric has no end. The run ends when its models are dropped, or with Python."""

    def __init__(self, strategy: Any, options: MonitorOptions, taken: weakref.WeakSet[object]) -> None:
        """`taken` has the models and optimizers of every run so far, and gets this one's."""
        rank = getattr(strategy, "global_rank", 0)
        super().__init__(options, self._whole_model, KnownOptimizers(), rank, lambda: self._ddp_wraps_all, strategy)
        self._rank, self._taken = rank, taken
        self._modules: list[nn.Module] = []  # the user's own, as we must not keep Fabric's wrappers alive
        self._wrappers: list[weakref.ref[nn.Module]] = []
        self._whole: nn.Module | None = None
        self._ddp_wraps_all = True
        self._passes_to_miss = 0
        self._finalizer = Finalizer(self.end)

    def begin_with(self, fabric: Fabric) -> None:
        self.begin(lambda: _destination(fabric, self._options.dirpath, self._rank))

    def begin_after_step(self) -> None:
        """`setup_module` tells no callback, so the first that we hear of its run is a step."""
        self._passes_to_miss = _MOST_PASSES_MISSED
        self.begin(None, first_step=1)

    def add(self, wrapper: nn.Module) -> None:
        """A model that Fabric has set up."""
        module = wrapper.module
        if not isinstance(module, nn.Module) or any(known() is wrapper for known in self._wrappers):
            return
        self._wrappers.append(weakref.ref(wrapper, self._wrapper_dropped))
        self._ddp_wraps_all &= ddp_needs_all_within(wrapper)
        self._taken.add(module)
        if self.monitor.tape:
            self.monitor.tape.spare(lambda: module)
        if not any(module is known for known in self._modules):
            self._modules.append(module)
            self._whole = None

    @outside_compiler
    def _wrapper_dropped(self, _reference: object) -> None:
        if all(wrapper() is None for wrapper in self._wrappers):
            self._finalizer()

    def _wrapped_in(self) -> Iterable[object]:
        return [child for known in self._wrappers if (wrapper := known()) for child in wrapper.children()]

    def _whole_model(self) -> nn.Module:
        if not self._modules:
            raise GraphError("no model was given to fabric.setup, so there is none to watch")
        self._whole = _named_by_class(self._modules) if self._whole is None else self._whole
        return self._whole

    def backward_begins(self, backward: Backward, frame: FrameType) -> None:
        if self._passes_to_miss and self._began_before_tape(backward):
            self._passes_to_miss -= 1
            return
        self._passes_to_miss = 0
        if not self.monitor.has_begun:
            self.monitor.run_begins(_destination(_calling_fabric(), self._options.dirpath, self._rank), self._step)
        if not self.monitor.has_captured:
            known = len(self._modules)
            self._add_called_models()
            if self.has_trained and len(self._modules) > known:  # so all names have changed
                self.start_batch_anew()
        super().backward_begins(backward, frame)

    def _began_before_tape(self, backward: Backward) -> bool:
        numbers = private.op_numbers(discover(tensor.grad_fn for tensor in backward.tensors)).values()
        return self.monitor.tape is not None and min(numbers, default=sys.maxsize) < self.monitor.tape.first_node

    def _add_called_models(self) -> None:
        """Those of `setup_module`. An earlier run's count if they still train."""
        calls = [call for call in self.monitor.tape.calls if call.kind == "_FabricModule"] if self.monitor.tape else []
        wrappers = [(wrapper, call) for call in calls if (wrapper := call.module()) is not None]
        for wrapper, call in sorted(wrappers, key=lambda pair: type(pair[0].module).__name__):
            if _belongs_to(wrapper, self._strategy) and (call.had_gradients or wrapper.module not in self._taken):
                self.add(wrapper)

    def end(self, error: BaseException | None = None) -> None:
        self._finalizer.cancel()
        try:
            super().end(error or self.last_error or self.monitor.last_op_error)
        finally:
            self._modules, self._wrappers, self._whole = [], [], None


class FabricRuns:
    """One callback's runs: one at a time for each Fabric, which its hooks know only by its strategy."""

    def __init__(self, options: MonitorOptions) -> None:
        self._options = options
        self._runs: dict[int, _FabricRun] = {}  # by strategy, in the order in which they began
        self._taken: weakref.WeakSet[object] = weakref.WeakSet()
        self._earlier_capture: Capture | None = None  # of a run that another has replaced
        self._guard = Guard(strict=options.strict, speaks=True).guard  # for what comes before there is a monitor

    @property
    def capture(self) -> Capture | None:
        """The latest run's. It waits for the files."""
        for run in self._runs.values():
            run.monitor.flush()
        captures = (run.monitor.capture for run in reversed(self._runs.values()))
        return next(filter(None, captures), self._earlier_capture)

    def model_set_up(self, fabric: Fabric, wrapper: nn.Module) -> None:
        """A model that comes after training has begun, as the next fold's does, begins a new run."""
        self._guard(self._add_model, fabric, wrapper)

    def _add_model(self, fabric: Fabric, wrapper: nn.Module) -> None:
        run = self._runs.get(id(fabric.strategy))
        if run is None or run.monitor.has_ended or run.has_trained:
            run = self._replace_run(fabric.strategy)
            run.begin_with(fabric)
        run.monitor.guard(run.add, wrapper)

    def optimizer_stepped(self, strategy: object, wrapped: Optimizer) -> None:
        run, optimizer = self._runs.get(id(strategy)), unwrapped(wrapped)
        if run and not run.monitor.has_ended:
            run.optimizer_stepped(optimizer, claim=True)
        elif optimizer not in self._taken:
            self._guard(lambda: self._replace_run(strategy).begin_after_step())
        self._taken.add(optimizer)

    def end(self) -> None:
        fabric = _calling_fabric()
        own = self._runs.get(id(fabric.strategy)) if fabric else None
        for run in [own] if own else list(self._runs.values()):
            run.end()

    def _replace_run(self, strategy: object) -> _FabricRun:
        if id(strategy) in self._runs:
            self._runs[id(strategy)].end()
        for key, run in list(self._runs.items()):
            if run.monitor.has_ended:
                self._earlier_capture = self._runs.pop(key).monitor.capture or self._earlier_capture
        run = self._runs[id(strategy)] = _FabricRun(strategy, self._options, self._taken)
        return run
