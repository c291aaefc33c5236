"""The opt-in mode that notes the user's file and line for each op, and for each cut in the graph.

Any TorchFunctionMode can change results, by turning off torch's fast paths. So it is off by default.
"""

import inspect
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from . import private

_CUTS = frozenset({"detach", "detach_", "data", "item", "tolist", "numpy", "tensor", "argmax", "argmin"})
_CUTS |= {"argsort", "long", "int", "bool", "__float__", "__int__"}
_LIBRARIES = frozenset({"torch", "pytorch_lightning", "lightning", "lightning_fabric", "lightning_graphviz"})


class CutOp(NamedTuple):
    op: int  # the number of the op whose result was cut off
    how: str
    source: str


def _user_line() -> str:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    if frame is None:
        return ""
    return f"{frame.f_code.co_filename.removeprefix(os.getcwd() + os.sep)}:{frame.f_lineno}"


class SourceLines(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.of_op: dict[int, str] = {}
        self.cuts: list[CutOp] = []
        self._counter = private.op_counter()
        # Not by `grad_fn`: torch overflows the stack as it frees a long chain of nodes that Python has seen.
        self._op_of: Any = WeakIdKeyDictionary()

    @private.never_compiled
    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        first = self._counter()
        source = self._op_of.get(args[0]) if args and isinstance(args[0], Tensor) and not args[0].is_leaf else None
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name == "backward":
            return result
        if self._counter() > first:
            self.of_op.update(dict.fromkeys(range(first, self._counter()), _user_line()))
            for tensor in result if isinstance(result, (tuple, list)) else [result]:
                if isinstance(tensor, Tensor):
                    self._op_of[tensor] = self._counter() - 1
        elif source is not None and name in _CUTS:
            self.cuts.append(CutOp(source, name.strip("_"), _user_line()))
        elif source is not None and isinstance(result, Tensor) and not torch.is_grad_enabled():
            self.cuts.append(CutOp(source, "no_grad", _user_line()))
        return result
