"""The FX graph of a compiled backward pass as plain steps, and which argument of an op each gradient is for.

Only what depends on an incoming gradient is kept.
"""

import re
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ...values.base import Shape
from .. import private
from ..grad_fn_reader import dtype_name
from ..inventory import plain_shape

_FRAME = re.compile(r'^ *File "(.+)", line (\d+), in ', re.MULTILINE)


class Doubt(Exception):
    """A region can't be told for sure, so it stays one box."""


class TracedModule(NamedTuple):
    """A module as the compiler met it. The same code may later run with other modules."""

    call: str  # differs from call to call
    expression: str  # such as `L['self'].attention`
    kind: str


class Frame(NamedTuple):
    file: str
    line: int


class Trace(NamedTuple):
    """Where a forward op was called."""

    function: str = ""  # of torch, or the class of one of its modules
    modules: tuple[TracedModule, ...] = ()  # the outermost first
    frames: tuple[Frame, ...] = ()


class TensorSpec(NamedTuple):
    """The shape and dtype of a tensor, and so of its gradient."""

    shape: Shape | None = None
    dtype: str = ""


@dataclass(eq=False)
class BackwardStep:
    """One value of the backward pass."""

    result: TensorSpec
    number: int | None = None  # of the forward op whose backward it is part of; None for a sum of gradients
    aten: str = ""  # what autograd called
    target: str = ""  # what the compiler calls for it
    arguments: dict[str, Any] = field(default_factory=dict)  # a tensor is a BackwardStep, or else its TensorSpec
    takes: list["BackwardStep"] = field(default_factory=list)  # once for each use


class BackwardGraph(NamedTuple):
    steps: list[BackwardStep]  # each after those that it takes
    arriving: dict[int, BackwardStep]  # by output of the region
    leaving: list[BackwardStep | None]  # for each argument of the region
    traces: dict[int, Trace]  # by number
    helpers: dict[int, set[str]]  # by number, what its backward computes beside the gradient


def _result(node: Any) -> TensorSpec:
    value = node.meta.get("val")
    return TensorSpec(plain_shape(value.shape), dtype_name(value.dtype)) if isinstance(value, Tensor) else TensorSpec()


def _aten_name(op: object) -> str:
    return str(getattr(op, "__name__", "")).partition(".")[0]


def _trace(meta: dict[str, Any]) -> Trace:
    functions = [getattr(function, "__name__", function) for _, function in meta.get("fwd_source_fn_stack") or ()]
    modules = (
        TracedModule(str(call), str(expression), getattr(kind, "__name__", ""))
        for call, (expression, kind) in (meta.get("fwd_nn_module_stack") or {}).items()
    )
    frames = (Frame(file, int(line)) for file, line in _FRAME.findall(meta.get("stack_trace") or ""))
    function = functions[-1] if functions else ""
    if "autograd_function_apply" in functions:
        function = "CustomFunction"
    return Trace(str(function), tuple(modules), tuple(frames))


def _plain(argument: Any, steps: dict[Any, BackwardStep]) -> Any:
    if isinstance(argument, (list, tuple)):
        return tuple(_plain(member, steps) for member in argument)
    if hasattr(argument, "meta"):
        return steps.get(argument) or _result(argument)
    return argument if isinstance(argument, (bool, int, float, str)) else None


def _step(node: Any, steps: dict[Any, BackwardStep]) -> BackwardStep:
    arguments = {name: _plain(value, steps) for name, value in private.fx_arguments(node).items()}
    members = (one for value in arguments.values() for one in (value if type(value) is tuple else (value,)))
    takes = [member for member in members if isinstance(member, BackwardStep)]
    if node.meta.get("is_gradient_acc"):
        return BackwardStep(_result(node), takes=takes)
    aten, target = _aten_name(node.meta.get("original_aten")), _aten_name(node.target)
    if "seq_nr" not in node.meta or not takes:
        raise Doubt("the compiler made a step of its own")
    return BackwardStep(_result(node), node.meta["seq_nr"], aten, target, arguments, takes)


def read_backward_graph(fn: private.GradFn) -> BackwardGraph:
    nodes = private.compiled_backward_nodes(fn)
    steps: dict[Any, BackwardStep] = {
        node: BackwardStep(_result(node)) for node in nodes if node.name.startswith("tangents_")
    }
    slots = private.compiled_output_slots(fn, list(steps))
    if not steps or slots is None:
        raise Doubt("torch has not kept what its steps mean")
    graph = BackwardGraph([], dict(zip(slots, steps.values())), [], {}, {})
    for node in nodes:
        if node.op == "output":
            graph.leaving.extend(map(steps.get, node.args[0]))
        elif any(taken in steps for taken in node.all_input_nodes):
            steps[node] = step = _step(node, steps)
            if step.number is not None and step.number not in graph.traces:
                graph.traces[step.number] = _trace(node.meta)
        elif node.meta.get("autograd_backward") and "seq_nr" in node.meta:
            graph.helpers.setdefault(node.meta["seq_nr"], set()).add(_aten_name(node.meta.get("original_aten")))
    graph.steps.extend(steps.values())
    return graph


_LAST_FIRST = frozenset({"Mul", "Div", "Add", "Sub", "Where", "Pow", "Maximum", "Minimum"})  # in autograd's formulas
_PRODUCTS = ("mm", "bmm")
_ARGUMENT_COUNTS = {"Addmm": 3, "Mm": 2, "Bmm": 2, "Mul": 2, "Div": 2, "Add": 2, "Sub": 2}


def _way_back(gradient: BackwardStep, arriving: Set[BackwardStep]) -> list[BackwardStep]:
    """The op's steps that lead to a gradient, the last first."""
    way = [gradient]
    while way[-1].takes and way[-1].takes[0] not in arriving:
        way.append(way[-1].takes[0])
    return way


def _factor(way: Sequence[BackwardStep]) -> int | None:
    """Which side of a matrix product a gradient is for; None for the bias."""
    for at, step in enumerate(way):
        if step.target in _PRODUCTS:
            is_right = isinstance(step.arguments.get("mat2"), BackwardStep)
            is_transposed = any(before.aten in ("t", "transpose") for before in way[at + 1 :])
            return int(is_right != is_transposed)
    return None


def has_lost_transpose(gradient: BackwardStep, arriving: Set[BackwardStep]) -> bool:
    """A product's backward transposes twice or never. Inductor cancels the second against that of a forward `t()`."""
    way = _way_back(gradient, arriving)
    return any(step.target == "mm" for step in way) and sum(step.aten == "t" for step in way) == 1


def _position(name: str, way: Sequence[BackwardStep]) -> int | None:
    if name in ("Mm", "Bmm", "Addmm"):
        factor = _factor(way)
        if name != "Addmm":
            return factor
        return 0 if factor is None else factor + 1  # the bias comes first
    if name == "Add":  # the side that has steps is broadcast or scaled
        return 1
    if name in ("Sub", "Div"):
        return int(any(step.aten == "neg" for step in way))
    return next((step.arguments.get("1") for step in way if step.target == "getitem"), None)


def _in_formula_order(
    name: str, gradients: Sequence[BackwardStep], arriving: Set[BackwardStep], rank: int
) -> list[BackwardStep | None]:
    if "Norm" in name and "Vector" not in name:  # taken apart by the compiler: the input, then weight and bias
        inputs = [step for step in gradients if len(step.result.shape or ()) == rank][:1]
        others = [step for step in gradients if step not in inputs]
        others.sort(key=lambda step: all(one.target != "mul" for one in _way_back(step, arriving)))
        return [next(iter(inputs), None), *others]
    return list(gradients[::-1] if name in _LAST_FIRST else gradients)


def in_argument_order(
    name: str, gradients: Sequence[BackwardStep], arriving: Set[BackwardStep], rank: int
) -> list[BackwardStep | None]:
    """None stands for an argument without a gradient. `rank` is that of the op's result."""
    placed = {_position(name, _way_back(step, arriving)): step for step in gradients}
    known = [position for position in placed if position is not None]
    if name == "Convolution" and None in placed and 2 not in placed:  # the compiler sums for the bias by itself
        placed[2] = placed.pop(None)
        known.append(2)
    if len(known) == len(gradients):
        ordered = [placed.get(position) for position in range(max(known, default=-1) + 1)]
    else:
        ordered = _in_formula_order(name, gradients, arriving, rank)
    return ordered + [None] * (_ARGUMENT_COUNTS.get(name, 0) - len(ordered))
