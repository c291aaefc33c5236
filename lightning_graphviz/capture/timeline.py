"""Notes which module is running as each op is made, by torch's count of ops.

The hooks are global: a ScriptModule refuses its own, a `deepcopy` would copy them, and they would
turn off TransformerEncoderLayer's fast path.
"""

import threading
import warnings
from bisect import bisect_right
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.hooks import RemovableHandle

from ..graph import Call
from . import private
from .inventory import Inventory
from .lines import SourceLines
from .private import GradFn

Origin = tuple[int, tuple[str, ...], str, range]


class Run(NamedTuple):
    """One call of a module, whether or not it left an op in a graph."""

    path: str
    parent: int
    no_grad: bool


class Timeline:
    """Records from `start` to `stop`, on the thread that started it: torch counts ops per thread."""

    def __init__(self, inventory: Inventory, source_lines: bool = False) -> None:
        self.runs = [Run("", 0, False)]
        self.hidden: dict[int, list[int]] = {}  # a custom Function's number, and the runs inside its forward
        self.unsharded = Inventory(None)  # FSDP2 computes with other tensors than those that it lists
        self.lines = SourceLines() if source_lines else None
        self._numbers = [0]  # from each of these on, the ops are of the run beside it
        self._owners = [0]
        self._open = [0]
        self._modules = inventory.modules
        self._sharded = {key for key, (_, m) in self._modules.items() if type(m).__name__.startswith("FSDP")}
        self._counter: Callable[[], int] = private.op_counter() or int
        self._thread = threading.get_ident()
        self._handles: list[RemovableHandle] = []
        self._undo = ExitStack()

    def start(self) -> None:
        self._undo.callback(self._unhook)
        self._hook()
        # Compiled code that never saw the hooks is not compiled again when they go.
        self._undo.callback(private.around_compilation(self._unhook, self._hook))
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global hooks")
        self._undo.callback(_drop_filter, warnings.filters[0])
        if self.lines:
            self._undo.enter_context(self.lines)

    def stop(self) -> None:
        self._undo.close()
        self._modules = {}

    def run_at(self, number: int) -> tuple[int, range]:
        """The run that made an op, and the numbers of the ops that it made in the same stretch."""
        after = bisect_right(self._numbers, number)
        stop = self._numbers[after] if after < len(self._numbers) else 2**62
        return self._owners[after - 1] if self._numbers[-1] else 0, range(self._numbers[after - 1], stop)

    def _hook(self) -> None:
        self._unhook()
        self._handles = [
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._exit, always_call=True),
        ]

    def _unhook(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _enter(self, module: nn.Module, _args: object) -> None:
        if torch.compiler.is_compiling():
            return
        known = self._modules.get(id(module))
        if known is None or threading.get_ident() != self._thread:
            return
        run = parent = self._open[-1]
        number = self._counter()
        if known[0] and known[0] != self.runs[parent].path:  # a wrapper and what it wraps are one call
            run = len(self.runs)
            no_grad = not torch.is_grad_enabled()
            self.runs.append(Run(known[0], parent, no_grad))
            if no_grad and private.in_custom_forward():
                self.hidden.setdefault(number - 1, []).append(run)
        self._open.append(run)
        self._numbers.append(number)
        self._owners.append(run)

    def _exit(self, module: nn.Module, _args: object, _output: object) -> None:
        if torch.compiler.is_compiling():
            return
        known = self._modules.get(id(module))
        if known is None or threading.get_ident() != self._thread or len(self._open) == 1:
            return
        if id(module) in self._sharded:
            self.unsharded.add(module, known[0])
        self._open.pop()
        self._numbers.append(self._counter())
        self._owners.append(self._open[-1])


def _drop_filter(entry: object) -> None:
    with suppress(ValueError):
        warnings.filters.remove(entry)  # type: ignore[attr-defined]


class Attribution:
    """Turns the runs that made a graph's ops into that graph's calls."""

    NOWHERE: Origin = (0, (), "", range(0))

    def __init__(self, timeline: Timeline | None, kinds: dict[str, str]) -> None:
        self.calls = [Call("", kinds.get("", ""))]
        self._timeline = timeline
        self._kinds = kinds
        self._call_of = {0: 0}

    def locate(self, number: int, fn: GradFn) -> Origin:
        """An op's call, the modules that it hides, its source line, and the ops for which the same holds."""
        timeline = self._timeline
        assert timeline
        run, span = timeline.run_at(number)
        hides: tuple[str, ...] = ()
        if number in timeline.hidden and private.is_custom(fn):
            inside = [inner for inner in timeline.hidden[number] if timeline.runs[inner].parent == run]
            hides = tuple(dict.fromkeys(timeline.runs[inner].path for inner in inside))
            if len(inside) == 1:
                run = inside[0]
        if run not in self._call_of:
            self._add_call(run, timeline.runs)
        line = timeline.lines.of_op.get(number, "") if timeline.lines else ""
        return self._call_of[run], hides, line, range(0) if timeline.lines or timeline.hidden else span

    def _add_call(self, run: int, runs: list[Run]) -> None:
        missing = []
        while run not in self._call_of:
            missing.append(run)
            run = runs[run].parent
        for run in reversed(missing):
            path, parent, _ = runs[run]
            self._call_of[run] = len(self.calls)
            self.calls.append(Call(path, self._kinds.get(path, ""), self._call_of[parent]))
