"""Finds the module call of each recovered op. One compiled graph may serve many modules of the same class."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile

from ...values import paths
from ...values.nodes import Call
from .. import private
from .backward_graph import TracedModule
from .forward_ops import Op

Stack = tuple[TracedModule, ...]

_MOST_HOPS = 5  # from a variable to a module, through lists, bound methods and plain objects


def _by_variable(modules: Iterable[TracedModule], hops: int) -> dict[str, dict[TracedModule, str]]:
    """With two hops, `L['self'].blocks[0]` is the path `blocks.0` from the variable `L.self`."""
    groups: dict[str, dict[TracedModule, str]] = {}
    for module in modules:
        words = private.words_of_expression(module.expression)
        groups.setdefault(".".join(words[:hops]), {})[module] = ".".join(words[hops:])
    return groups


def _below(root: str, path: str) -> str:
    return ".".join(filter(None, (root, path)))


def _common(one: Stack, other: Stack) -> Stack:
    return tuple(module for module, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other)))


def stacks_of(ops: Sequence[Op]) -> dict[Op, Stack]:
    """An op of an unknown call goes into the innermost one that has both its inputs, or both its neighbours."""
    following: dict[Op, Stack] = {}
    after: Stack = ()
    for op in reversed(ops):
        following[op] = after = op.trace.modules if op.trace and op.trace.function else after
    stacks: dict[Op, Stack] = {}
    before: Stack = ()
    for op in ops:
        if op.trace and op.trace.function:
            stacks[op] = op.trace.modules
        else:
            sources = [stacks.get(source.op, ()) for source in op.inputs if source]
            around_inputs = _common(*sources) if len(sources) == 2 else ()
            stacks[op] = max(_common(before, following[op]), around_inputs, key=len)
        before = stacks[op]
    return stacks


class ModuleFinder:
    """Makes a region's calls. `host` is the module that ran it, and `parameters` names those of its arguments."""

    def __init__(
        self, stacks: Mapping[Op, Stack], parameters: Mapping[Op, Sequence[str]], host: str, kinds: Mapping[str, str]
    ) -> None:
        self.calls = [Call()]
        self._stacks, self._parameters, self._kinds = stacks, parameters, kinds
        self._index_of: dict[tuple[int, str], int] = {}
        self._paths: dict[TracedModule, str] = {}
        traced = {module for stack in stacks.values() for module in stack}
        for hops in range(1, _MOST_HOPS + 1):
            for modules in _by_variable(traced - self._paths.keys(), hops).values():
                running = (*paths.lineage(host), "") if hops <= 2 else ()  # further down, a fit may be chance
                roots = dict.fromkeys([*self._roots(modules), *running])
                self._paths.update(next(filter(None, (self._found_below(root, modules) for root in roots)), {}))

    def _roots(self, modules: Mapping[TracedModule, str]) -> Iterator[str]:
        """What a variable may have held: by the parameters that its modules take."""
        for op, stack in self._stacks.items():
            if stack and stack[-1] in modules:
                path = modules[stack[-1]]
                names = (name for source in op.inputs if source for name in self._parameters.get(source.op, ()))
                owners = (f".{paths.parent(name)}" for name in names)
                ending = f".{path}" if path else ""
                yield from (owner.removesuffix(ending)[1:] for owner in owners if owner.endswith(ending))

    def _found_below(self, root: str, modules: Mapping[TracedModule, str]) -> dict[TracedModule, str]:
        """Their paths, if most are there and none is of another class. A shared module is known by one path only."""
        found = {module: full for module, path in modules.items() if (full := _below(root, path)) in self._kinds}
        fits = all(module.kind.endswith(self._kinds[path]) for module, path in found.items())  # FSDP adds a prefix
        return found if fits and 2 * len(found) > len(modules) else {}

    def call_of(self, op: Op) -> int:
        """A module that was not found is left out, and its ops go to the call around it."""
        call = 0
        for module in self._stacks[op]:
            if (path := self._paths.get(module)) and path != self.calls[call].path:
                if (key := (call, module.call)) not in self._index_of:
                    self._index_of[key] = len(self.calls)
                    self.calls.append(Call(path, self._kinds[path], call))
                call = self._index_of[key]
        return call
