"""Finds the addends of a loss that were computed from the model and have no graph.

Such a value is followed back on the tape to where it came from, also through a Python number.
"""

import ast
from collections.abc import Iterator, Set
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from ..cuts import how_it_cuts, is_cut
from ..expressions import expression_at, lies_in, name_of, names_given, operand
from ..tape import Tape
from ..tape_ops import FROM_PYTHON, ITEM, Input, Op, Source, Weight, ancestors
from .naming import is_telling


class DeadAddend(NamedTuple):
    name: str
    position: int  # in the addition or the stack
    factor: float  # by which it is multiplied on its way there
    value: Tensor | float | None
    cut: Op

    @property
    def how(self) -> str:
        return how_it_was_cut(self.cut)


def how_it_was_cut(cut: Op) -> str:
    return "torch.tensor()" if cut.name == FROM_PYTHON else how_it_cuts(cut)


def dead_addends(addition: Op, outside: "Outside") -> Iterator[DeadAddend]:
    left_torch = outside.behind_number(addition)
    if left_torch and (cut := outside.cut_behind(left_torch)):
        yield DeadAddend(_name(left_torch, operand(addition, None), cut), 1, 1.0, addition.number, cut)
    for position, source in enumerate(addition.takes):
        has_gradient = addition.live >> position & 1
        if has_gradient or not isinstance(source, Op) or not (cut := outside.cut_behind(source)):
            continue
        # Constant factors belong to its weight, so the addend is what lies below them.
        taker, at, factor = addition, position, 1.0
        while (inner := _scaled(source)) and isinstance(source.takes[0], Op) and not outside.behind_number(source):
            taker, at = source, 0
            source, factor = source.takes[0], factor * inner
        yield DeadAddend(_name(source, operand(taker, at), cut), position, factor, source.value, cut)


def corrects_a_live_term(addend: DeadAddend, live: Set[int]) -> bool:
    """As in `soft + (hard - soft).detach()`, which is cut on purpose. `live` has the ops that the loss sums."""
    near: list[Source] = list(addend.cut.takes)
    near += [taken for source in near if isinstance(source, Op) and source.name == "sub" for taken in source.takes]
    return any(isinstance(source, Op) and source.index in live for source in near)


def _scaled(op: Op) -> float | None:
    """The factor, if the op only multiplies by one."""
    if op.name == "neg":
        return -1.0
    if op.name in ("mul", "div") and op.number:
        return op.number if op.name == "mul" else 1 / op.number
    return None


def _name(source: Op, expressions: list[ast.expr], cut: Op) -> str:
    """Its variable; or the function that returned it; or what was cut, as `kl` in `kl.item()`; or its expression."""
    written = expressions[0] if len(expressions) == 1 else None
    names = [name_of(written), *reversed(names_given(source, or_what_is_made_of_it=source.value is None))]
    if isinstance(written, ast.Call) and source.site and expression_at(source.site.caller) is written:
        names.append(name_of(written.func))
    if cut.name != FROM_PYTHON and (source is cut or source.name == FROM_PYTHON):
        called = expression_at(cut.site)
        method = called.func if isinstance(called, ast.Call) else called
        names.append(name_of(method.value) if isinstance(method, ast.Attribute) else "")
    return next(filter(is_telling, names), ast.unparse(written) if written else source.name.strip("_"))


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
