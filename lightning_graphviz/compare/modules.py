"""Pairs the modules and parameters of two models by name, allowing for a list that was renumbered."""

from collections import deque
from collections.abc import Iterator
from difflib import SequenceMatcher

from ..values import paths
from ..values.graph import Model, Parameter


class _Tree:
    def __init__(self, model: Model, parameters: dict[str, Parameter], with_kinds: bool) -> None:
        self.kinds = dict(model.modules) if with_kinds else {}
        self.children: dict[str, dict[str, str]] = {}  # the name and path of each
        self.shapes: dict[str, list[object]] = {}
        for path in (*self.kinds, *parameters):
            for step in paths.lineage(path):
                above = paths.parent(step)
                name = step[len(above) + 1 :] if above else step  # `.fc` keeps its dot, as it is not `fc`
                self.children.setdefault(above, {})[name] = step
                if path in parameters:
                    self.shapes.setdefault(step, []).append(parameters[path].shape)

    def numbered(self, path: str) -> dict[str, tuple[str, str]]:
        """The members of a list, in order, each with its class and the shapes that it holds."""
        names = sorted((name for name in self.children.get(path, ()) if name.isdecimal()), key=lambda n: (len(n), n))
        members = {name: self.children[path][name] for name in names}
        return {n: (self.kinds.get(m, ""), repr(sorted(map(repr, self.shapes.get(m, ()))))) for n, m in members.items()}


def _align(old: dict[str, tuple[str, str]], new: dict[str, tuple[str, str]]) -> Iterator[tuple[str, str]]:
    shared = [name for name in old if name in new]
    if len(shared) == min(len(old), len(new)) and all(old[name] == new[name] for name in shared):
        yield from zip(shared, shared)
    elif len(old) == len(new):
        yield from zip(old, new)
    else:
        a, b = deque(old), deque(new)
        # From both ends first: among equal blocks, the longest match is not the likeliest.
        for end, pop in ((0, deque[str].popleft), (-1, deque[str].pop)):
            while a and b and old[a[end]] == new[b[end]]:
                yield pop(a), pop(b)
        was, now = list(a), list(b)
        matcher = SequenceMatcher(None, [old[name][0] for name in was], [new[name][0] for name in now])
        for _, a_from, a_to, b_from, b_to in matcher.get_opcodes():
            yield from zip(was[a_from:a_to], now[b_from:b_to])


def pair_paths(
    models: tuple[Model, Model], parameters: tuple[dict[str, Parameter], dict[str, Parameter]]
) -> dict[str, str]:
    """Each old path with its new one. Renames are not found here: they need the graph."""
    with_kinds = all(model.modules for model in models)
    old, new = (_Tree(model, table, with_kinds) for model, table in zip(models, parameters))
    old_parameters, new_parameters = parameters
    pairs = {"": ""}
    pending = [("", "")]
    while pending:
        a, b = pending.pop()
        named = [(n, n) for n in old.children.get(a, ()) if not n.isdecimal() and n in new.children.get(b, ())]
        for old_name, new_name in (*named, *_align(old.numbered(a), new.numbered(b))):
            was, now = old.children[a][old_name], new.children[b][new_name]
            if (was in old_parameters) == (now in new_parameters):
                pairs[was] = now
                pending.append((was, now))
    return pairs
