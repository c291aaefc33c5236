"""Follows an expression back through one call of a function, to tell whether it owes anything to the model."""

import ast
from itertools import islice
from types import CodeType
from typing import NamedTuple

from ..scopes import Kind, Local, Scope
from .function_source import FunctionSource, callee, how_it_cuts, key_of, operands

_MOST_STEPS = 2_000  # through the expressions of a function, which may be a whole script
_KNOWN_GLOBALS = frozenset({"torch", "F", "nn", "np", "numpy", "math", "sum", "abs", "max", "min", "round", "int"})


class Cut(NamedTuple):
    how: str  # empty if the code does not show it
    line: int
    code: CodeType | None = None  # if it is in another function


def _root_of(node: ast.expr) -> ast.expr:
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node


class Lineage:
    def __init__(self, scope: Scope) -> None:
        self.source, self._scope = FunctionSource(scope.code), scope

    def local(self, node: ast.expr) -> Local | None:
        """What a variable, or a member of one, held at last."""
        if isinstance(node, (ast.Subscript, ast.Attribute)) and isinstance(node.value, ast.Name):
            key = node.attr if isinstance(node, ast.Attribute) else key_of(node.slice)
            return (self._scope.locals.get(node.value.id, Local()).members or {}).get(key or "")
        return self._scope.locals.get(node.id) if isinstance(node, ast.Name) else None

    def _is_from_model(self, node: ast.expr) -> bool:
        """A value with a graph; or a call of a module, on a line that made ops."""
        if isinstance(node, ast.Call):
            owner = self.local(_root_of(node.func))
            return owner is not None and owner.kind is Kind.MODULE and node.lineno in self._scope.lines_with_ops
        local = self.local(node)
        return local is not None and local.kind is Kind.GRAPH

    def cut_of(self, start: ast.expr) -> Cut | None:
        """Where an expression left the graph, if it goes back to the model at all."""
        pending, unexplained = [(start, Cut("", start.lineno))], None
        seen: set[tuple[ast.expr, str]] = set()
        while pending and len(seen) < _MOST_STEPS:
            node, cut = pending.pop()
            if (node, cut.how) in seen:
                continue
            seen.add((node, cut.how))
            if self._is_from_model(node):
                if cut.how:
                    return cut
                unexplained = unexplained or cut
            elif (assigned := self.source.assigned_to(node)) is not None:
                pending += [(value, cut if cut.how else Cut("", value.lineno)) for value in assigned]
            else:
                how = how_it_cuts(node)
                pending += [(operand, Cut(how, node.lineno) if how else cut) for operand in operands(node)]
        return unexplained

    def cut_of_fresh_leaf(self, start: ast.expr) -> Cut | None:
        """For a value with a graph of its own: the cut, in it or its variables, that took its leaf from the model."""
        pending = [start]
        for node in islice(pending, _MOST_STEPS):
            if how_it_cuts(node) and (cut := self.cut_of(node)):
                return cut
            assigned = self.source.assigned_to(node)
            pending += operands(node) if assigned is None else assigned
        return None

    def cut_of_result(self) -> Cut | None:
        """If the function returned one number that goes back to the model and has no graph."""
        if self._scope.returned.kind is not Kind.PLAIN or self._scope.returned.scalar is None:
            return None
        cuts = (self.cut_of(statement.value) for statement in self.source.statements_at(self._scope.last_line))
        return next((cut._replace(code=self._scope.code) for cut in cuts if cut), None)

    def surely_has_no_graph(self, start: ast.expr) -> bool:
        """Is all that goes into it cut off, a plain number, or a tensor that needs no gradient?"""
        pending = [start]
        for node in pending:
            if how_it_cuts(node) or isinstance(node, ast.Compare):
                continue
            if (local := self.local(node)) and not (isinstance(node, ast.Name) and node.id in _KNOWN_GLOBALS):
                if local.kind is not Kind.PLAIN:
                    return False
            elif _is_unknown_name(node):
                return False
            else:
                pending += operands(node)
        return True

    def returns_a_constant(self) -> bool:
        """Does what the function returns owe nothing to its arguments' values, nor to the model?"""
        pending, seen = self.source.results(), set()
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen.add(node)
            local = self.local(node)
            is_argument = isinstance(node, ast.Name) and node.id in self.source.parameters
            if self._is_from_model(node) or (is_argument and (local is None or local.kind is not Kind.MODULE)):
                return False
            assigned = self.source.assigned_to(node)
            pending += operands(node) if assigned is None else assigned
        return bool(seen)


def _is_unknown_name(node: ast.expr) -> bool:
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return callee(node) not in _KNOWN_GLOBALS and callee(node) != "len"
    return isinstance(node, ast.Name) and node.id not in _KNOWN_GLOBALS
