"""The expression that made an op, and the names that the code gives its result and its operands."""

import ast
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, SimpleNamespace
from typing import Any

from executing import executing

from .interruptions import optional
from .stack import Site
from .tape_ops import Op

_SEQUENCES = (ast.Tuple, ast.List)


def expression_at(site: Site | None) -> ast.AST | None:
    """None where there is no source. Each node has its `parent`."""
    if site and not site.was_looked_up:
        with optional("an expression"):
            site.expression = _look_up(site.code, site.code.co_filename, site.instruction, site.line)
        site.was_looked_up = True
    return site.expression if site else None


@lru_cache(maxsize=4096)  # Python 3.10 compiles the whole file for each. Code of two files may be equal
def _look_up(code: CodeType, _file: str, instruction: int, line: int) -> ast.AST | None:
    """As `Source.executing` does, which would also swallow an exception from a signal handler."""
    frame: Any = SimpleNamespace(f_code=code, f_lasti=instruction, f_lineno=line, f_globals={})
    source = executing.Source.for_frame(frame)
    statements = source.statements_at_line(line) if source.tree else None
    if not statements or not source.tree:
        return None
    node: ast.AST | None
    if executing.is_ipython_cell_code(code):
        _, node = executing.find_node_ipython(frame, instruction, statements, source)
    else:
        finder = executing.NodeFinder  # type: ignore[attr-defined]
        node = finder(frame, statements, source.tree, instruction, source).result
    return node


def _parent(node: ast.AST) -> ast.AST | None:
    return getattr(node, "parent", None)


def name_of(node: ast.AST | None) -> str:
    """Of a variable, an attribute or a dict's key; or else empty."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
            return name
    return ""


def is_loop_variable(node: ast.AST) -> bool:
    """It stands for each of several values in turn, and so names none."""
    around = _parent(node)
    while around and isinstance(node, ast.Name):
        loops = [around] if isinstance(around, ast.For) else getattr(around, "generators", [])
        if any(name_of(part) == node.id for loop in loops for part in ast.walk(loop.target)):
            return True
        around = _parent(around)
    return False


def _binding(node: ast.AST, position: int | None) -> str:
    """The name that an expression, or that member of it, is given on the spot."""
    match parent := _parent(node):
        case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target) | ast.NamedExpr(target=target):
            if position is None:
                return name_of(target)
            members = target.elts if isinstance(target, _SEQUENCES) else []
            is_plain = position < len(members) and not any(isinstance(one, ast.Starred) for one in members)
            return name_of(members[position]) if is_plain else ""
        case ast.Dict(keys=keys, values=values) if node in values and position is None:
            key = keys[values.index(node)]
            return key.value if isinstance(key, ast.Constant) and isinstance(key.value, str) else ""
        case ast.keyword(arg=str(name)) if position is None and _makes_a_record(_parent(parent)):
            return name
    return ""


def _makes_a_record(call: ast.AST | None) -> bool:
    """As `dict(kl=...)` and `Losses(kl=...)` do. A function's keyword says what it does with a value."""
    name = name_of(call.func) if isinstance(call, ast.Call) else ""
    return name in ("dict", "update") or name[:1].isupper()


def _later_uses(variable: ast.AST, name: str) -> Iterator[ast.Name]:
    """Those in the statement that its function returns with, if nothing assigns the variable anew before that."""
    function: ast.AST | None = variable
    while function and not isinstance(function, ast.FunctionDef):
        function = _parent(function)
    line = getattr(variable, "end_lineno", 0)
    later = [one for one in ast.walk(function) if isinstance(one, ast.Name) and one.lineno > line] if function else []
    uses = [one for one in later if one.id == name]
    if isinstance(function, ast.FunctionDef) and all(isinstance(one.ctx, ast.Load) for one in uses):
        yield from (one for one in uses if one.lineno >= function.body[-1].lineno)


def _is_returned(node: ast.AST) -> tuple[bool, int | None]:
    """With its position, if it is one of several results."""
    parent, position = _parent(node), None
    if isinstance(parent, _SEQUENCES):
        position = parent.elts.index(node)  # type: ignore[arg-type]
        parent = _parent(parent)
    return isinstance(parent, (ast.Return, ast.Lambda)), position


def names_given(op: Op, *, or_what_is_made_of_it: bool = False) -> list[str]:
    """What an op's result is called where it is made, and then in each caller that it is returned to."""
    names, site, position = [], op.site, None
    while site and (node := expression_at(site)):
        while or_what_is_made_of_it and isinstance(_parent(node), (ast.BinOp, ast.UnaryOp, ast.Call, ast.Attribute)):
            node = _parent(node) or node
        group = _parent(node)
        if position is None and isinstance(group, _SEQUENCES):
            name = _binding(group, group.elts.index(node))  # type: ignore[arg-type]
        else:
            name = _binding(node, position)
        names.append(name)
        if position is not None and not name:
            is_returned, inner = _is_returned(node)
            if not is_returned or inner is not None:
                break
        else:
            uses = list(_later_uses(node, name)) if name else []
            names += [_binding(use, None) for use in uses if isinstance(_parent(use), (ast.Dict, ast.keyword))]
            is_returned, position = next((one for one in map(_is_returned, [node, *uses]) if one[0]), (False, None))
            if not is_returned:
                break
        site = site.caller
    return [name for name in names if name]


def lies_in(op: Op, expression: ast.AST, site: Site) -> bool:
    """Was the op made in the course of an expression of the function that is at `site`?"""
    own = op.site
    while own and not (own.code is site.code and own.caller is site.caller):
        own = own.caller
    node = expression_at(own)
    while node and node is not expression:
        node = _parent(node)
    return node is not None


def _operands(node: ast.AST | None, count: int) -> list[ast.expr]:
    match node:
        case ast.BinOp(left=left, right=right) | ast.AugAssign(target=left, value=right):
            return [left, right]
        case ast.UnaryOp(operand=operand) | ast.Attribute(value=operand) | ast.Subscript(value=operand):
            return [operand]
        case ast.Call(func=ast.Attribute(value=ast.Name(id="torch")), args=[ast.List() | ast.Tuple() as members, *_]):
            return members.elts if len(members.elts) == count else []
        case ast.Call(func=ast.Attribute(value=ast.Name(id="torch")), args=arguments):
            return arguments[:2]
        case ast.Call(func=ast.Attribute(value=receiver), args=arguments):
            return [receiver, *arguments[:1]]
    return []


def operand(op: Op, position: int | None) -> list[ast.expr]:
    """The expression of one of an op's tensors or, for None, of its Python number.

    Both sides are given where the code leaves it open: torch gets `beta * kl` as it gets `kl * beta`.
    """
    node = expression_at(op.site)
    if isinstance(node, ast.Call) and not op.name.startswith(name_of(node.func)[:3] or " ") and op.name != "_to_copy":
        return []  # the op is one of several in a function of torch
    sides = _operands(node, len(op.takes))
    if op.number is None or len(sides) != 2:
        return [] if position is None else sides[position : position + 1]
    if not isinstance(node, ast.BinOp):
        return [sides[position is None]]
    source = op.takes[0]
    for tensor, number in (sides, sides[::-1]):
        is_made_here = isinstance(source, Op) and op.site is not None and lies_in(source, tensor, op.site)
        is_named = isinstance(source, Op) and name_of(tensor) in names_given(source)
        if isinstance(number, ast.Constant) or is_made_here or is_named:
            return [number if position is None else tensor]
    return sides
