"""The captures of batches that come to no backward pass: a forward pass that raises, and a loss without a graph."""

import ast
from collections.abc import Sequence
from traceback import walk_tb

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from ..values.graph import Capture, Graph
from ..values.measurements import Columns, Forward, ForwardError, Observed
from ..values.nodes import Gradless, Link, Node, StandIn
from . import private
from .attribution import Attribution, path_of
from .containers import tensors_in
from .cuts import module_calls
from .expressions import expression_at, name_of
from .grad_fn_reader import dtype_name
from .interruptions import is_interruption
from .inventory import Inventory, plain_shape, shape_of
from .regions.op_names import camel_case
from .stack import FrameRole, Site
from .tape import Tape
from .tape_ops import FailedOp, Input, Op, Weight
from .walk import Walk

_RAISED = "The forward pass raised, so the graph has the ops that ran, with or without a gradient."
_NOT_TAPED = "The forward pass raised in a batch that was not measured, so the graph has only the op that failed."


def capture_graphless(loss: Tensor, inventory: Inventory, tape: Tape) -> Capture:
    """Its graph is the loss alone. The module calls may tell why."""
    walk = Walk(inventory)
    walk.add_output("", loss, (None, 0))
    graph = walk.graph()
    unreached = tuple(parameter.name for parameter in graph.model.parameters if parameter.trainable)
    observed = Observed(
        forward=Forward(calls=tuple(module_calls(tape.calls, inventory))), parameters=Columns(unreached)
    )
    return Capture((graph,), graph.model, observed=observed)


def capture_forward_error(error: BaseException, inventory: Inventory, tape: Tape | None) -> Capture | None:
    """None unless an op or one of the model's modules raised it."""
    is_taped = tape is not None
    if tape is None:
        tape = Tape()
        tape.stop()
    failed = tape.failed if tape.failed and tape.failed.message in str(error) else _by_traceback(error, inventory, tape)
    if failed is None:
        return None
    graph = _graph_of(tape, failed.op, inventory)
    observed = Observed(forward=Forward(error=ForwardError(len(graph.nodes) - 1, failed.shapes, failed.error)))
    return Capture((graph,), graph.model, limits=(_RAISED if is_taped else _NOT_TAPED,), observed=observed)


def _by_traceback(error: BaseException, inventory: Inventory, tape: Tape) -> FailedOp | None:
    """Many checks are made before any op runs. The inputs are then those of torch's function, or of the module."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    if not frames or is_interruption(error) or any(one.f_code is torch.autograd.backward.__code__ for one in frames):
        return None
    calls = [private.called_module(frame) for frame in frames if frame.f_code is private.CALL_CODE]
    is_in_function = frames[-1].f_globals.get("__name__") in ("torch.nn.functional", "torch.functional")
    if not is_in_function and not any(id(module) in inventory.modules for module, _, _ in calls):
        return None
    if is_in_function:
        code = frames[-1].f_code
        inputs: object = [frames[-1].f_locals.get(name) for name in code.co_varnames[: code.co_argcount + 1]]
    elif isinstance(calls[-1][0], nn.parallel.DistributedDataParallel):  # its error is about the last backward pass
        return None
    else:
        inputs = calls[-1][1:]
    tape.failed = None
    tape.op_failed(frames[-1], "", tensors_in(inputs), error)
    failed: FailedOp | None = tape.failed
    if failed and failed.op.through is FrameRole.FRAMEWORK:  # under DDP, Lightning's whole step is a module's call
        return None
    if failed and is_in_function:
        failed.op.name = frames[-1].f_code.co_name
    elif failed:
        running = expression_at(Site(frames[-1].f_code, frames[-1].f_lasti, frames[-1].f_lineno or 0, None))
        failed.op.name = name_of(running.func) if isinstance(running, ast.Call) else ""
    return failed


def _ops_that_count(ops: Sequence[Op], failed: Op, inventory: Inventory) -> list[Op]:
    """Those of the model's modules and the one that failed, with all that they were computed from."""
    needed = {failed.index}
    for op in reversed(ops):
        if op.index in needed or (op.call and path_of(op.call, inventory) is not None):
            needed.add(op.index)
            needed.update(source.index for source in op.takes if isinstance(source, Op))
    return [op for op in ops if op.index in needed and op.index <= failed.index]


def _graph_of(tape: Tape, failed: Op, inventory: Inventory) -> Graph:
    attribution, parameters = Attribution(tape, inventory), inventory.with_stand_ins()
    nodes: list[Node] = []
    places: dict[int, int] = {}  # by the id of an op or a weight
    fed: dict[Input, list[int]] = {}
    for op in _ops_that_count(tape.ops, failed, inventory):
        call = attribution.index(op.call)
        for source in op.takes:
            if isinstance(source, Weight) and id(source) not in places and tape.parameters[source.key].requires_grad:
                places[id(source)], owned, tensor = len(nodes), parameters.get(source.key), tape.parameters[source.key]
                shapes, dtypes = (shape_of(tensor),), (dtype_name(tensor.dtype),)
                nodes.append(
                    Node("parameter", owned.names[0] if owned else "", shapes=shapes, dtypes=dtypes, call=call)
                )
        for source in op.takes:
            if isinstance(source, Input):
                fed.setdefault(source, []).append(len(nodes))
        inputs = tuple(places.get(id(source)) for source in op.takes)
        name = camel_case(op.name) or (op.call.kind if op.call else "") or "Error"
        node = Node("op", name, inputs, call=call, source=str(op.site or ""))
        places[id(op)] = len(nodes)
        nodes.append(node if op.shape is None else replace(node, shapes=(plain_shape(op.shape),)))
    stand_ins = tuple(StandIn(source.name, shape=source.shape) for source in fed)
    links = tuple(Link(len(nodes) + at, target) for at, targets in enumerate(fed.values()) for target in targets[:8])
    return Graph(
        tuple(nodes), calls=tuple(attribution.calls), model=inventory.describe(), gradless=Gradless(stand_ins, links)
    )
