"""Finds the addends of a loss that were computed from the model and have no graph."""

import ast
from collections.abc import Iterator, Set
from typing import NamedTuple

from torch import Tensor

from ..cuts import how_it_cuts
from ..expressions import expression_at, name_of, names_given, operand
from ..tape_ops import FROM_PYTHON, Op, Source
from .naming import is_telling
from .outside import Outside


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


def dead_addends(addition: Op, outside: Outside) -> Iterator[DeadAddend]:
    if (left_torch := outside.behind_number(addition)) and (cut := outside.cut_behind(left_torch)):
        yield DeadAddend(_name(left_torch, operand(addition, None), cut), 1, 1.0, addition.number, cut)
    for position, source in enumerate(addition.takes):
        if isinstance(source, Op) and not addition.live >> position & 1 and (cut := outside.cut_behind(source)):
            taker, at, factor = addition, position, 1.0
            while (inner := _scaled(source)) and isinstance(source.takes[0], Op) and not outside.behind_number(source):
                taker, at, factor, source = source, 0, factor * inner, source.takes[0]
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
