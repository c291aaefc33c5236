"""Pairs the modules and parameters of two models by name, allowing for renumbered lists and for wrappers."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ...values.graph import Capture, Parameter
from ...values.paths import lineage, stems

Children = dict[str, dict[str, str]]  # for each module, the name and path of all that is straight in it


def _children(paths: Iterable[str]) -> Children:
    children: Children = {}
    for path in paths:
        while path:
            above, _, name = path.rpartition(".")
            name = name if above else path  # `.fc` keeps its dot, as it is not `fc`
            if above in children:  # and so are its ancestors
                children[above][name] = path
                break
            children[above] = {name: path}
            path = above
    return children


class ModelTree:
    """With `whole`, all that the model owns. Without, what the graphs show: to be fair to a side that knows no more."""

    def __init__(self, capture: Capture, *, whole: bool, named: bool) -> None:
        self.capture, self.whole = capture, whole
        self.kinds: dict[str, str] = {}
        self.parameters: dict[str, Parameter] = {}
        if whole:
            self.kinds = dict(capture.model.modules)
            self.parameters = {parameter.name: parameter for parameter in capture.model.parameters if parameter.name}
        elif named:
            self.parameters = _parameters_in_graphs(capture)
        # A tied parameter is here under each of its names.
        self.by_any_name = {name: p for p in self.parameters.values() for name in (p.name, *p.aliases)}
        self.children = _children([*self.kinds, *self.by_any_name])

    @cached_property
    def held(self) -> dict[str, list[str]]:
        """The parameters in each module that has any, short of the model itself."""
        held: dict[str, list[str]] = {}
        for name in self.by_any_name:
            for module in lineage(name.rpartition(".")[0]):
                held.setdefault(module, []).append(name)
        return held

    def members(self, path: str) -> list[str]:
        """The paths of a list's members, in order. A module that is no list has none."""
        children = self.children.get(path, {})
        return [children[name] for name in sorted(filter(str.isdecimal, children), key=lambda n: (len(n), n))]

    def has_submodules(self, path: str) -> bool:
        return any(child not in self.by_any_name for child in self.children.get(path, {}).values())

    def outline(self, path: str) -> object:
        """A module's class and the names of its parts, with the shapes of those that are parameters."""
        parts = {name: self.by_any_name.get(part) for name, part in self.children.get(path, {}).items()}
        return self.kinds.get(path), {name: parameter and parameter.shape for name, parameter in parts.items()}

    def features(self, path: str) -> frozenset[Hashable]:
        """What a module is like, wherever it stands: its classes, its parameters' names, and their shapes.

        The shapes are one feature, as one edit changes many of them.
        """
        found: list[Hashable] = []
        shapes = []
        stack = [path]
        while stack:
            step = stack.pop()
            inner = step[len(path) :]
            if parameter := self.by_any_name.get(step):
                found.append(inner)
                shapes.append((inner, parameter.shape))
            else:
                found.append((inner, self.kinds.get(step)))
                stack += self.children.get(step, {}).values()
        return frozenset([*found, frozenset(shapes)] if shapes else found)


def _parameters_in_graphs(capture: Capture) -> dict[str, Parameter]:
    leaves = (node for graph in capture.graphs for node in graph.nodes if node.kind == "parameter" and node.name)
    return {node.name: Parameter(node.name, node.shape, aliases=node.aliases) for node in leaves}


@dataclass(frozen=True)
class Names:
    """What each path of one model is called in the other."""

    own: ModelTree
    other: ModelTree
    paths: dict[str, str]  # of modules, and of parameters under each of their names
    renames: dict[str, str]  # of parameters, but not those that were only renumbered

    def swapped(self) -> Names:
        return self._swapped

    @cached_property
    def _swapped(self) -> Names:
        paths = {now: was for was, now in self.paths.items()}
        return Names(self.other, self.own, paths, {now: was for was, now in self.renames.items()})

    @cached_property
    def parameters(self) -> dict[str, str]:
        """The parameters that both have, by their first names. A tied one may be known by any of its names."""
        own, other = self.own.parameters, self.other.parameters
        kept = {name: self.paths[name] for name in own if self.paths.get(name) in other}
        taken = set(kept.values())
        for parameter in own.values():
            if parameter.name in kept:
                continue
            for name in (parameter.name, *parameter.aliases):
                twin = self.other.by_any_name.get(self.paths.get(name, ""))
                if twin and twin.name not in taken:
                    kept[parameter.name] = twin.name
                    taken.add(twin.name)
                    break
        return kept

    def is_another_module(self, path: str) -> bool:
        """Has the other model nothing at this path, or a module of another class?"""
        twin = self.paths.get(path)
        return twin is None or self.own.kinds.get(path) != self.other.kinds.get(twin)

    def with_renames(self, renames: Mapping[str, str]) -> Names:
        """What else lies in a renamed module follows it."""
        if not renames:
            return self
        paths = self.paths | dict(renames)
        taken = set(paths.values())
        for was, now in dict.fromkeys(stems(was, now) for was, now in renames.items()):
            if now not in taken:
                paths[was] = now  # also if `was` has a partner, which is then its wrapper
                taken.add(now)
            if paths.get(was) == now:
                below = _pair_paths(self.own, was, self.other, now)
                more = {a: b for a, b in below.items() if a not in paths and b not in taken}
                paths |= {a: b for a, b in more.items() if a not in self.own.by_any_name}
                taken.update(more.values())
        return Names(self.own, self.other, paths, self.renames | dict(renames))


def _wrapped_in(tree: ModelTree, wrapper: str, outline: object) -> str:
    """The nearest module inside that has this outline, as peft's `base_layer`; or else `wrapper` itself."""
    level = [wrapper]
    while level:
        parts = [part for above in level for part in tree.children.get(above, {}).items()]
        level = [path for name, path in parts if not name.isdecimal()]
        if alike := [path for path in level if tree.outline(path) == outline]:
            return alike[0] if len(alike) == 1 else wrapper
    return wrapper


def _pair_paths(old: ModelTree, old_root: str, new: ModelTree, new_root: str) -> dict[str, str]:
    pairs = {old_root: new_root}
    pending = [(old_root, new_root)]
    while pending:
        a, b = pending.pop()
        if a in old.children and b in new.children and old.children[a].keys().isdisjoint(new.children[b]):
            a, b = _wrapped_in(old, a, new.outline(b)), _wrapped_in(new, b, old.outline(a))
        ours, theirs = old.children.get(a, {}), new.children.get(b, {})
        named = [(path, theirs[name]) for name, path in ours.items() if name in theirs and not name.isdecimal()]
        numbered = _pair_members(old, a, new, b) if len(named) < len(ours) else []
        for was, now in (*named, *numbered):
            if (was in old.by_any_name) == (now in new.by_any_name):
                pairs[was] = now
                if was in old.children:
                    pending.append((was, now))
    return pairs


def pair_names(old: Capture, new: Capture) -> Names:
    """From old to new. Other renames than by a wrapper need the graph. If a side has no names, there are none."""
    whole = bool(old.model.modules and new.model.modules)
    named = whole or bool(_parameters_in_graphs(old) and _parameters_in_graphs(new))
    was = ModelTree(old, whole=whole, named=named)
    now = ModelTree(new, whole=whole, named=named)
    paths = _pair_paths(was, "", now, "")
    wrapped = {name: paths[name] for name in was.by_any_name if paths.get(name, name).count(".") != name.count(".")}
    return Names(was, now, paths, wrapped)


_MOST_COMPARISONS = 20_000  # of members with each other; past this they are paired by position
_SAME_POSITION = 0.01  # breaks ties
_SAME_BLOCK = 1.0  # a block of the same class and number was more likely edited than moved
_BOTH_PLAIN = 0.1  # neither has parameters, as when one activation stands for another


class _Member(NamedTuple):
    path: str
    number: str
    kind: str | None
    has_parameters: bool
    is_block: bool  # it has submodules
    features: frozenset[Hashable]


def _members(tree: ModelTree, path: str) -> list[_Member]:
    return [
        _Member(m, m.rpartition(".")[2], tree.kinds.get(m), m in tree.held, tree.has_submodules(m), tree.features(m))
        for m in tree.members(path)
    ]


def _numbers_and_kinds(tree: ModelTree, path: str) -> list[tuple[str, str | None]]:
    return [(member.rpartition(".")[2], tree.kinds.get(member)) for member in tree.members(path)]


def _parameters(tree: ModelTree, path: str) -> set[tuple[str, object]]:
    names = tree.held.get(path, []) if path else tree.by_any_name
    return {(name[len(path) :], tree.by_any_name[name].shape) for name in names}


def _pair_members(old: ModelTree, old_path: str, new: ModelTree, new_path: str) -> list[tuple[str, str]]:
    """Of two lists of modules, of which some may have been put in or taken out."""
    was, now = _numbers_and_kinds(old, old_path), _numbers_and_kinds(new, new_path)
    if was == now or not was or not now:
        return list(zip(old.members(old_path), new.members(new_path)))
    a, b = _members(old, old_path), _members(new, new_path)
    pairs = list(_align(a, b))
    if _was_edited_in_place(a, b, pairs):
        pairs = list(zip(a, b))
    is_renumbered = any(one.number != other.number and one.has_parameters for one, other in pairs)
    ours, theirs = _parameters(old, old_path), _parameters(new, new_path)
    may_be_frozen = not old.whole and (ours < theirs or theirs < ours)  # and so out of sight
    if is_renumbered and (ours == theirs or may_be_frozen):
        numbered = {member.number: member for member in b}
        pairs = [(member, numbered[member.number]) for member in a if member.number in numbered]
    return [(one.path, other.path) for one, other in pairs]


def _was_edited_in_place(a: list[_Member], b: list[_Member], pairs: list[tuple[_Member, _Member]]) -> bool:
    """In a stack, a block that is unlike all the other side's was more likely edited than put in between."""
    members = [*a, *b]
    if not all(member.is_block and member.kind == a[0].kind for member in members):
        return False
    paired = {id(member) for pair in pairs for member in pair}
    shared = {member.features for member in a} & {member.features for member in b}
    novel = sum(id(member) not in paired and member.features not in shared for member in members)
    return 0 < sum(one.features != other.features for one, other in zip(a, b)) <= novel


def _equal_start(a: Sequence[_Member], b: Sequence[_Member]) -> int:
    unequal = (at for at, (one, other) in enumerate(zip(a, b)) if one.features != other.features)
    return next(unequal, min(len(a), len(b)))


def _align(a: list[_Member], b: list[_Member]) -> Iterator[tuple[_Member, _Member]]:
    """From both ends first: among equal blocks, it is the last that came or went."""
    start = _equal_start(a, b)
    end = _equal_start(a[start:][::-1], b[start:][::-1])
    middle_a, middle_b = a[start : len(a) - end], b[start : len(b) - end]
    yield from zip(a[:start], b[:start])
    if len(middle_a) * len(middle_b) > _MOST_COMPARISONS:
        yield from zip(middle_a, middle_b)
    else:
        yield from _most_alike(middle_a, middle_b)
    yield from zip(a[len(a) - end :], b[len(b) - end :])


def _likeness(one: _Member, other: _Member) -> float:
    likeness = len(one.features & other.features) / len(one.features | other.features)
    if one.has_parameters:
        likeness *= 2
    elif not other.has_parameters:
        likeness += _BOTH_PLAIN
    if one.number == other.number:
        likeness += _SAME_BLOCK if one.is_block and one.kind == other.kind else _SAME_POSITION
    return likeness


def _most_alike(a: list[_Member], b: list[_Member]) -> Iterator[tuple[_Member, _Member]]:
    """The pairs that keep their order and have the greatest likeness in all."""
    best = [[0.0] * (len(b) + 1) for _ in range(len(a) + 1)]  # for a[i:] and b[j:]
    for i in reversed(range(len(a))):
        for j in reversed(range(len(b))):
            best[i][j] = max(best[i + 1][j], best[i][j + 1], best[i + 1][j + 1] + _likeness(a[i], b[j]))
    i = j = 0
    while i < len(a) and j < len(b):
        likeness = _likeness(a[i], b[j])
        if likeness and best[i][j] == best[i + 1][j + 1] + likeness:
            yield a[i], b[j]
            i, j = i + 1, j + 1
        elif best[i][j] == best[i + 1][j]:
            i += 1
        else:
            j += 1
