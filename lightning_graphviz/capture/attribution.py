"""Joins a graph's nodes to the tape's ops, by torch's count of nodes. That gives each its module call and its line."""

from bisect import bisect_right
from typing import NamedTuple

from ..values.nodes import Call
from . import private
from .inventory import Inventory
from .private import GradFn
from .stack import RunningCall
from .tape import Tape
from .tape_ops import Op

# Autograd makes these once the op before them has returned: for a write into a view, and for a tensor subclass.
_MADE_AFTERWARDS = ("CopySlices", "AliasBackward0")


class Provenance(NamedTuple):
    call: int = 0  # into Graph.calls
    source: str = ""
    hides: tuple[str, ...] = ()
    op: Op | None = None  # for a custom Function, the first inside it


def path_of(call: RunningCall | None, inventory: Inventory) -> str | None:
    """None if it is of no module of the model."""
    known = inventory.modules.get(id(call.module())) if call else None
    return known.path if known else None


def nearest_path(call: RunningCall | None, inventory: Inventory) -> str:
    """Of the innermost of the model's modules around a call."""
    return next(filter(None, (path_of(one, inventory) for one in call.lineage())), "") if call else ""


class Attribution:
    """Gives one graph those of the model's calls that made its ops."""

    def __init__(self, tape: Tape | None, inventory: Inventory) -> None:
        self.calls = [Call("", inventory.kinds.get("", ""))]
        self.index_of: dict[RunningCall | None, int] = {None: 0}  # each call that has a node in the graph
        self._inventory = inventory
        self._ops = tape.ops if tape else []
        self._first_node = tape.first_node if tape else 0
        self._next_nodes = [op.next_node for op in self._ops]
        self._in_function: dict[RunningCall, list[RunningCall]] = {}
        for call in tape.calls if tape else ():
            if call.function and call.kind and not self._is_inside_module(call):
                self._in_function.setdefault(call.function, []).append(call)

    def _is_inside_module(self, call: RunningCall) -> bool:
        """Is it no module of the model, or is there another between it and its Function?"""
        around = (one for one in call.lineage()[1:] if one.function)
        return not path_of(call, self._inventory) or any(path_of(one, self._inventory) for one in around)

    def locate(self, number: int, fn: GradFn) -> Provenance:
        if not self._ops or number < self._first_node:
            return Provenance()
        at = bisect_right(self._next_nodes, number)
        op = self._ops[at] if at < len(self._ops) else None
        if private.is_custom(fn):
            return self._of_function(number, self._ops[at - 1] if at else None, op)
        name = type(fn).__name__
        if at and name in _MADE_AFTERWARDS and (op is None or op.name != "alias"):
            op = self._ops[at - 1]
            return Provenance(self.index(op.call), str(op.site or ""), op=op if name == "CopySlices" else None)
        return Provenance(self.index(op.call), str(op.site or ""), op=op) if op else Provenance()

    def _of_function(self, number: int, before: Op | None, op: Op | None) -> Provenance:
        function = op.call.function if op and op.call else None
        if op is None or op.next_node != number + 1 or (function is None and op.with_gradients):
            # It ran no op that a mode sees, as a fused kernel does not. So all we know is what ran around it.
            earlier = before.call.lineage() if before and before.call else []
            later = op.call.lineage() if op and op.call else []
            return Provenance(self.index(next((call for call in later if call in earlier), None)))
        if function is None:
            return Provenance(self.index(op.call), str(op.site or ""), op=op)
        inside = self._in_function.get(function, [])
        hides = tuple(dict.fromkeys(nearest_path(call, self._inventory) for call in inside))
        self.index(function)
        return Provenance(self.index(inside[0] if len(inside) == 1 else function), str(function.site or ""), hides, op)

    def index(self, call: RunningCall | None) -> int:
        """Into `calls`."""
        if call and call not in self.index_of:
            for one in reversed(call.lineage()):
                if one not in self.index_of:
                    self._add(one)
        return self.index_of[call]

    def _add(self, call: RunningCall) -> None:
        parent, path = self.index_of[call.parent], path_of(call, self._inventory)
        if not path or path == self.calls[parent].path:  # a wrapper and what it wraps are one call
            self.index_of[call] = parent
        else:
            self.index_of[call] = len(self.calls)
            self.calls.append(Call(path, self._inventory.kinds[path], parent))
