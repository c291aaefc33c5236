"""What the tape shows of modules that ran, and of the places where a value was taken out of the graph."""

import ast
from collections.abc import Iterator, Sequence, Set

from ..values import paths
from ..values.measurements import Cut, ModuleCall
from .attribution import nearest_path, path_of
from .expressions import expression_at
from .inventory import Inventory
from .stack import FrameRole, RunningCall
from .tape_ops import GRAD, ITEM, Op


def is_cut(op: Op) -> bool:
    """Does it take a tensor that requires a gradient, and give one that does not?"""
    if not op.live or (op.call and op.call.function):
        return False
    return op.name in ("detach", GRAD) or not op.with_gradients or not op.is_float


def how_it_cuts(op: Op) -> str:
    """In the user's words."""
    if op.name == GRAD:
        return "autograd.grad without create_graph=True"
    if not op.with_gradients:
        return "no_grad"
    match expression_at(op.site) if op.name in ("detach", ITEM, "_to_copy") else None:
        case ast.Attribute(attr="data"):
            return ".data"
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)) if op.through is FrameRole.TORCH:
            return f"{name}()"
    return "item()" if op.name == ITEM else f"{op.name.strip('_')}()"


def find_cuts(ops: Sequence[Op], in_graphs: Set[int], inventory: Inventory) -> tuple[Cut, ...]:
    """Those in the user's code. A detach of what reaches a loss anyway, as for a log, is no cut."""
    cuts = []
    for op in ops:
        if op.site and op.through is not FrameRole.FRAMEWORK and is_cut(op):
            for position, source in enumerate(op.takes):
                if isinstance(source, Op) and op.live >> position & 1 and source.index not in in_graphs:
                    cuts.append(Cut(nearest_path(source.call, inventory), how_it_cuts(op).strip(".()"), str(op.site)))
    return tuple(dict.fromkeys(cuts))


def module_calls(calls: Sequence[RunningCall], inventory: Inventory) -> Iterator[ModuleCall]:
    for call in calls:
        path = path_of(call, inventory)
        if path and path != nearest_path(call.parent, inventory):
            yield ModuleCall(path, not call.had_gradients, str(call.site or ""), call.is_starved)


def called_without_ops(candidates: Set[str], ops: Sequence[Op], inventory: Inventory) -> tuple[str, ...]:
    """Of modules that make no op, as a dropout in eval mode: those that code which ran with gradients on would call.

    That is a Sequential that holds one, or a function of its holder that names it.
    """
    codes: dict[str, dict[int, tuple[str, ...]]] = {}  # by module, the names in each function that ran in it
    ran: set[str] = set()
    for call, site in {(op.call, op.site) for op in ops if op.with_gradients}:
        holders = [nearest_path(one, inventory) for one in call.lineage()] if call else []
        ran.update(holders)
        while site:
            for holder in ("", *holders):
                codes.setdefault(holder, {})[id(site.code)] = site.code.co_names
            site = site.caller
    found = []
    for path in candidates:
        holder = paths.parent(path)
        if inventory.kinds.get(holder) == "Sequential":
            if holder in ran:
                found.append(path)
            continue
        if inventory.kinds.get(holder) in ("ModuleList", "ModuleDict"):
            path_to_name, holder = holder, paths.parent(holder)
        else:
            path_to_name = path
        name = paths.relative(path_to_name, holder)
        is_of_torch = holder in ran and _is_of_torch(holder, inventory)
        if is_of_torch or any(name in names for names in codes.get(holder, {}).values()):
            found.append(path)
    return tuple(path for path in inventory.kinds if path in found)


def _is_of_torch(path: str, inventory: Inventory) -> bool:
    return any(
        type(module).__module__.startswith("torch.") for own, module in inventory.modules.values() if own == path
    )
