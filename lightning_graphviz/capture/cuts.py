"""Under `source_lines=True`, notes each place where the user's code takes a tensor out of the graph.

Any TorchFunctionMode can change results, by turning off torch's fast paths. So this is off by default.
"""

import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from . import private
from .interception.frames import stack_of
from .user_code import Owner, owner_of, source_text

_CUTS = frozenset({"detach", "detach_", "data", "item", "tolist", "numpy", "tensor", "argmax", "argmin"})
_CUTS |= {"argsort", "long", "int", "bool", "__float__", "__int__"}


class CutOp(NamedTuple):
    op: int  # the number of the op whose result was cut off
    how: str
    source: str


def _callers_line() -> str:
    """Empty if a trainer called torch: its cuts are none of the user's."""
    for frame in stack_of(sys._getframe(1)):
        if owner_of(frame) is not Owner.FRAMEWORK:
            return source_text(frame.f_code.co_filename, frame.f_lineno)
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in ("torch", "lightning_graphviz"):
            break
    return ""


class _Mode(TorchFunctionMode):
    """One serves all of a thread's watchers, as torch can only take off the mode that came last."""

    def __init__(self) -> None:
        super().__init__()
        self.watchers: list[CutWatcher] = []
        self._next_op = private.op_counter()
        # Not by `grad_fn`: torch overflows the stack as it frees a long chain of nodes that Python has seen.
        self._op_of: Any = WeakIdKeyDictionary()

    @private.never_compiled
    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        first = self._next_op()
        op = self._op_of.get(args[0]) if args and isinstance(args[0], Tensor) and not args[0].is_leaf else None
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if self._next_op() > first:
            for tensor in result if isinstance(result, (tuple, list)) else [result]:
                if isinstance(tensor, Tensor):
                    self._op_of[tensor] = self._next_op() - 1
        elif op is not None and (name in _CUTS or (isinstance(result, Tensor) and not torch.is_grad_enabled())):
            self._note(op, name.strip("_") if name in _CUTS else "no_grad")
        return result

    def _note(self, op: int, how: str) -> None:
        if line := _callers_line():
            for watcher in self.watchers:
                watcher.found.append(CutOp(op, how, line))


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.mode = _Mode()


_thread = _ThisThread()


class CutWatcher:
    """From its making to `stop`, on this thread."""

    def __init__(self) -> None:
        self.found: list[CutOp] = []
        self._mode = _thread.mode
        if not self._mode.watchers:
            self._mode.__enter__()  # type: ignore[no-untyped-call]
        self._mode.watchers.append(self)

    def stop(self) -> None:
        self._mode.watchers.remove(self)
        if not self._mode.watchers and self._mode is _thread.mode:
            self._mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]
