"""Follows a value without a graph back to where it came from, also through a Python number."""

import ast
from collections.abc import Iterator
from itertools import islice

from ..cuts import is_cut
from ..expressions import expression_at, lies_in, name_of, names_given, operand
from ..tape import Tape
from ..tape_ops import FROM_PYTHON, ITEM, Input, Op, Source, Weight, ancestors

_MOST_CANDIDATES = 64  # the latest numbers that left torch
_REDUCTIONS = frozenset({"sum", "mean", "count_nonzero", "nansum"})


def _is_exit(op: Op) -> bool:
    """Do values leave torch here? `numpy()` shows as a detach of what has no graph."""
    return op.name == ITEM or (op.name == "detach" and not op.live)


class Outside:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._exits = list(filter(_is_exit, tape.ops))

    def behind_number(self, op: Op) -> Op | None:
        """The `item()` or `numpy()` that an op's Python number came from.

        The tape sees such a number leave torch and come back. It is known again by its value, or as it is used in the
        statement in which it left, or under the name that this gave it.
        """
        if op.number in (None, 0, 1, -1):
            return None
        earlier = list(islice((one for one in reversed(self._exits) if one.index < op.index), _MOST_CANDIDATES))
        if not earlier:
            return None
        expressions = operand(op, None)
        if any(isinstance(expression, ast.Constant) for expression in expressions):
            return None
        if type(op.number) is float or op.name.startswith("div"):
            for one in earlier:
                if one.number == op.number:
                    return one
        return next((one for one in earlier for expression in expressions if _feeds(one, expression, op)), None)

    def _behind_new_tensor(self, op: Op) -> Op | None:
        """`torch.tensor` reads the numbers in its first argument unseen, also those that have a graph."""
        call = expression_at(op.site)
        if not isinstance(call, ast.Call) or not call.args:
            return None
        before = reversed(self._tape.between(op.index - 1_000, op.index))
        numbers = (one for one in before if _is_exit(one) or (one.depth and one.value is not None))
        return next((one for one in islice(numbers, _MOST_CANDIDATES) if _feeds(one, call.args[0], op)), None)

    def _history(self, source: Source) -> Iterator[Op]:
        pending, seen = [source], set[int]()
        for start in pending:
            for op in ancestors(start):
                if op.index not in seen and op.index >= self._tape.first:
                    seen.add(op.index)
                    yield op
                    if op.name == FROM_PYTHON:
                        pending.append(self._behind_new_tensor(op))
                    elif op.number is not None and op.name != ITEM and not op.live:
                        pending.append(self.behind_number(op))

    def cut_behind(self, source: Source) -> Op | None:
        """The op at which it left the graph of something that is trained."""
        last = None
        for op in self._history(source):
            if is_cut(op) and _owes_to_weight(op):
                return op
            if op.depth and last and _owes_to_weight(op):
                return last
            last = op if op.name == FROM_PYTHON else last
        return None

    def is_data(self, source: Source) -> bool:
        """Is it a number of the batch, or one that many were reduced to, as a count of tokens is?"""
        if isinstance(source, Input):
            return True
        for op in self._history(source):
            if op.name in _REDUCTIONS or op.live or any(isinstance(taken, Input) for taken in op.takes):
                return True
        return False


def _feeds(earlier: Op, expression: ast.AST, op: Op) -> bool:
    if op.site is None or earlier.site is None:
        return False
    if lies_in(earlier, expression, op.site):
        return True
    names = set(names_given(earlier, or_what_is_made_of_it=True))
    return any(name_of(part) in names for part in _parts(expression))


def _parts(expression: ast.AST) -> Iterator[ast.AST]:
    """It, and what it is computed from. An attribute, such as a shape, is no part of a value."""
    pending = [expression]
    for node in pending:
        yield node
        if isinstance(node, ast.Call):
            is_method = isinstance(node.func, ast.Attribute) and node.func.attr not in ("size", "numel", "dim")
            pending += [node.func.value] if is_method and isinstance(node.func, ast.Attribute) else []
            pending += [] if name_of(node.func) == "len" else node.args
        elif isinstance(node, (ast.BinOp, ast.UnaryOp, ast.List, ast.Tuple)):
            pending += ast.iter_child_nodes(node)


def _owes_to_weight(op: Op) -> bool:
    """An input that requires a gradient, as for a penalty, has a graph too. Only a weight's is the model's."""
    pending, seen = [op], {op.index}
    for one in pending:
        for position, source in enumerate(one.takes):
            if isinstance(source, Weight) and one.live >> position & 1:
                return True
            if isinstance(source, Op) and source.index not in seen:
                seen.add(source.index)
                pending.append(source)
    return False
