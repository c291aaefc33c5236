"""Finds addends that were computed from the model and have no graph, by reading the statement that sums them.

Autograd shows such an addend as it shows a constant. The code tells them apart: a dead one goes back to a value that
had a graph. Where the source can't be read, or leaves doubt, nothing is found.
"""

import ast
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import NamedTuple

from ..scopes import Kind, Local, Scalar, Scope
from .function_source import callee, key_of, operands, what_it_cuts
from .lineage import Cut, Lineage

_GATHERING = frozenset({"sum", "stack", "mean", "values", "items", "list", "tuple"})
_LISTS = (ast.List, ast.Tuple, ast.GeneratorExp, ast.ListComp)
_MOST_ADDENDS = 256  # it also ends a list that is assigned to itself


class DeadAddend(NamedTuple):
    name: str
    weight: float | None  # within its statement
    value: Scalar | None
    cut: Cut


class _Weighted(NamedTuple):
    node: ast.expr
    weight: float | None = 1.0


def _name_of(node: ast.expr) -> str:
    name = (
        key_of(node.slice)
        if isinstance(node, ast.Subscript)
        else getattr(node, "id", None) or getattr(node, "attr", None)
    )
    return name or ast.unparse(node)


def _corrects(node: ast.expr, addends: list[_Weighted]) -> bool:
    """Is it the second of `soft + (hard - soft).detach()`, which is cut on purpose?"""
    match what_it_cuts(node):
        case ast.BinOp(op=ast.Sub(), right=soft):
            return any(ast.dump(addend.node) == ast.dump(soft) for addend in addends)
    return False


class Addends:
    def __init__(self, lineage: Lineage, constants: Set[object], dead_calls: Mapping[str, DeadAddend]) -> None:
        """`constants` has the addresses of what helpers returned without looking at a tensor's values.

        `dead_calls` has, by name, the helpers that cut their results from the model.
        """
        self._lineage, self._source = lineage, lineage.source
        self._constants, self._dead_calls = constants, dead_calls

    def dead_at(self, line: int) -> Iterator[DeadAddend]:
        for statement in self._source.statements_at(line):
            addends = list(self._flattened(_Weighted(statement.value, statement.sign)))
            if statement.is_added or not all(self._lineage.surely_has_no_graph(one.node) for one in addends):
                suspects = (one for one in addends if one.weight != 0 and not _corrects(one.node, addends))
                yield from filter(None, map(self._if_dead, suspects))

    def _dead_call(self, node: ast.expr) -> DeadAddend | None:
        return self._dead_calls.get(callee(node)) if isinstance(node, ast.Call) else None

    def _flattened(self, whole: _Weighted) -> Iterator[_Weighted]:
        pending = [whole]
        for node, weight in pending:
            parts = self._parts_of(node) if len(pending) < _MOST_ADDENDS else []
            if parts is None:
                yield _Weighted(node, weight)
            for part, factor in parts or ():
                pending.append(_Weighted(part, None if weight is None or factor is None else weight * factor))

    def _parts_of(self, node: ast.expr) -> list[_Weighted] | None:
        """None if it is no sum, and no product with a weight."""
        match node:
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return [_Weighted(operand, -1.0)]
            case ast.BinOp():
                return self._sides(node)
            case ast.List(elts=members) | ast.Tuple(elts=members):
                return list(map(_Weighted, members))
            case ast.GeneratorExp(generators=loops) | ast.ListComp(generators=loops):
                return [_Weighted(loop.iter, None) for loop in loops]
            case ast.Call() if self._gathers(node):
                return [_Weighted(operand, None if callee(node) == "mean" else 1.0) for operand in operands(node)]
            case ast.Name():
                return self._members_of(node)
        return None

    def _members_of(self, variable: ast.Name) -> list[_Weighted] | None:
        """Of a container, or of the dict that a loop's variable goes through."""
        assigned = self._source.assigned_to(variable) or []
        if members := (self._lineage.local(variable) or Local()).members:
            keys = [key for key in members if not key.startswith("[")]
            by_key = [
                ast.copy_location(ast.Subscript(variable, ast.Constant(key), ast.Load()), variable) for key in keys
            ]
            return list(map(_Weighted, by_key or assigned))
        return [_Weighted(value) for value in assigned if callee(value) in ("values", "items")] or None

    def _gathers(self, call: ast.expr) -> bool:
        """Does it sum or stack a container's members, rather than a tensor's elements?"""
        return callee(call) in _GATHERING and any(
            isinstance(one, _LISTS) or (self._lineage.local(one) or Local()).members or self._gathers(one)
            for one in operands(call)
        )

    def _sides(self, node: ast.BinOp) -> list[_Weighted] | None:
        match node.op:
            case ast.Add() | ast.Sub():
                return [_Weighted(node.left), _Weighted(node.right, -1.0 if isinstance(node.op, ast.Sub) else 1.0)]
            case ast.Div() if not self._lineage.cut_of(node.right):
                divisor = self._number(node.right)
                return [_Weighted(node.left, 1 / divisor if divisor else None)]
            case ast.Mult() if not (self._lineage.cut_of(node.left) or self._dead_call(node.left)):
                return [_Weighted(node.right, self._number(node.left))]
            case ast.Mult() if not self._lineage.cut_of(node.right):
                return [_Weighted(node.left, self._number(node.right))]
        return None

    def _number(self, node: ast.expr) -> float | None:
        value = node.value if isinstance(node, ast.Constant) else (self._lineage.local(node) or Local()).scalar
        return float(value) if isinstance(value, (int, float)) else None

    def _if_dead(self, addend: _Weighted) -> DeadAddend | None:
        node, lineage = addend.node, self._lineage
        if call := self._dead_call(node):
            return call._replace(weight=addend.weight)
        if not lineage.surely_has_no_graph(node) or (cut := lineage.cut_of(node)) is None:
            return None
        if any(value.lineno > node.lineno for value in self._source.assigned_to(node) or ()):
            return None  # what it held at last, as after `kl = kl.item()` for a log, is not what was summed
        while uncut := what_it_cuts(node):  # `kl.item()` is called kl
            node = uncut
        local = lineage.local(node)
        if local and (local.scalar is None or (local.kind is Kind.PLAIN and local.address in self._constants)):
            return None
        return DeadAddend(_name_of(node), addend.weight, local.scalar if local else None, cut)


def find_dead_calls(helpers: Iterable[Scope], module_names: Mapping[object, str]) -> dict[str, DeadAddend]:
    """By the name that each is called by. One that also returned a live value is left out."""
    dead, alive = {}, set()
    for helper in helpers:
        name = helper.code.co_name
        if name == "forward" and helper.code.co_argcount:
            name = module_names.get(helper.locals.get(helper.code.co_varnames[0], Local()).address, name)
        if cut := Lineage(helper).cut_of_result():
            dead[name] = DeadAddend(name, 1.0, helper.returned.scalar, cut)
        else:
            alive.add(name)
    return {name: addend for name, addend in dead.items() if name not in alive}
