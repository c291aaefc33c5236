"""Tells a class's settings from its state, by its code: what a method assigns after the object is built is state."""

import dis
import re
from collections.abc import Iterator, Set
from functools import lru_cache
from types import CodeType, FunctionType

_STORE = dis.opmap["STORE_ATTR"]
_BUILDS = re.compile(r"__(init|post_init|setstate)__|_?(setup|build|init|configure)(_.*)?")


def init_arguments(kind: type) -> list[str]:
    """Those of the class and of its bases."""
    codes = (code for base in kind.__mro__ for code in _codes_of(vars(base).get("__init__")))
    return [name for code in codes for name in code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]]


def torchs_arguments(kind: type) -> set[str]:
    """Those of its bases that are torch's own."""
    return {name for base in kind.__mro__ if base.__module__.startswith("torch.") for name in init_arguments(base)}


def state_among(names: Set[str], kind: type) -> set[str]:
    """Torch's own layers keep their state in buffers."""
    bases = (base for base in kind.__mro__ if not base.__module__.startswith(("torch.nn.", "builtins")))
    methods = (method for base in bases for name, method in vars(base).items() if not _BUILDS.fullmatch(name))
    codes = (code for method in methods for code in _codes_of(method))
    return {name for code in codes if _may_assign(code, names) for name in _assigned_by(code) & names}


def _may_assign(code: CodeType, names: Set[str]) -> bool:
    """A search of the bytes spares nearly every method its disassembly, which is slow."""
    if names.isdisjoint(code.co_names):
        return False
    return any(bytes([_STORE, at % 256]) in code.co_code for at, name in enumerate(code.co_names) if name in names)


def _codes_of(method: object) -> Iterator[CodeType]:
    """A function's code, with that of the functions that it wraps or defines."""
    codes, seen = [], set()
    while type(method) is FunctionType and method not in seen:
        seen.add(method)
        codes.append(method.__code__)
        method = vars(method).get("__wrapped__")
    for code in codes:
        codes += [inner for inner in code.co_consts if type(inner) is CodeType]
        yield code


@lru_cache(maxsize=1024)
def _assigned_by(code: CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in dis.get_instructions(code) if step.opcode == _STORE)
