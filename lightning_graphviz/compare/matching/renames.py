"""Finds parameters that have another name. A like shape alone proves little, so the evidence must add up."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from ...values import paths
from ..grouping import grouped
from ..pair import Side
from .names import Names
from .nodes import match_nodes

Sides = Sequence[tuple[Side, Side]]


def _unpaired(names: Names) -> list[str]:
    return [name for name in names.own.parameters if name not in names.parameters and name not in names.paths]


def find_renames(names: Names, sides: Sides) -> dict[str, str]:
    """Each old name with its new one."""
    gone, come = _unpaired(names), _unpaired(names.swapped())
    if not gone or not come:
        return {}
    found = _in_the_same_place(names, sides, set(gone), set(come))
    found |= _outside_the_graphs(names, sides, gone, come)
    found = {was: now for was, now in found.items() if _is_alike(names, was, now)}
    while (fewer := _whole_modules(names, found)) != found:
        found = fewer
    return found if _are_related(names, len(found)) else {}


def _in_the_same_place(names: Names, sides: Sides, gone: set[str], come: set[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for old, new in sides:
        if gone.isdisjoint(old.leaf_named) or come.isdisjoint(new.leaf_named):
            continue
        pairs = match_nodes(old, new, names, seek_renames=True).pairs
        for was, leaf in old.leaf_named.items():
            now = new.nodes[pairs[leaf]].name if leaf in pairs else ""
            if was in gone and was not in found and now in come:
                found[was] = now
                come.remove(now)
    return found


def _outside_the_graphs(names: Names, sides: Sides, gone: list[str], come: list[str]) -> dict[str, str]:
    """Frozen and idle parameters go by what they are, and by the module around them that both sides have."""
    was = _idle(names, gone, [old for old, _ in sides])
    now = _idle(names.swapped(), come, [new for _, new in sides])
    found: dict[str, str] = {}
    for (home, name, shape), group in was.items():
        found.update(zip(group, now.get((names.paths[home], name, shape), ())))
    return found


def _idle(names: Names, candidates: list[str], sides: list[Side]) -> dict[tuple[str, str, Hashable], list[str]]:
    reached = {name for side in sides for name in side.leaf_named}
    idle = (names.own.parameters[name] for name in candidates if name not in reached)
    return grouped(((paths.nearest(p.name, names.paths), p.name.rpartition(".")[2], p.shape), p.name) for p in idle)


def _is_alike(names: Names, was: str, now: str) -> bool:
    """It stays in its module, or it keeps its own name in a module of the same class."""
    (old_module, _, old_name), (new_module, _, new_name) = was.rpartition("."), now.rpartition(".")
    if names.paths.get(old_module) == new_module:
        return True
    old_stem, new_stem = paths.stems(was, now)
    if old_stem in names.paths and new_stem in names.swapped().paths:
        return False  # both sides have both modules, as when an adapter goes from one layer to another
    if not old_module or not new_module:  # the model's own class is free to change
        return old_name == new_name
    return old_name == new_name and names.own.kinds.get(old_module) == names.other.kinds.get(new_module)


def _whole_modules(names: Names, found: Mapping[str, str]) -> dict[str, str]:
    """Only the renames that take most of their modules along."""
    old, new = _well_supported(names, list(found)), _well_supported(names.swapped(), list(found.values()))
    return {was: now for was, now in found.items() if was in old and now in new}


def _well_supported(names: Names, renamed: list[str]) -> set[str]:
    """Those of which most of the own module is renamed, and a third of the largest module that has no partner."""
    counts = Counter(step for name in renamed for step in paths.lineage(paths.parent(name)))

    def is_supported(name: str) -> bool:
        lone = [step for step in paths.lineage(paths.parent(name)) if step not in names.paths]
        if not lone:
            return True
        own, largest = (counts[module] / len(names.own.held[module]) for module in (lone[0], lone[-1]))
        return own > 1 / 2 and largest > 1 / 3

    return set(filter(is_supported, renamed))


def _are_related(names: Names, renamed: int) -> bool:
    """Most parameters of both models are the same ones; or most of the smaller model's, by their names alone."""
    own, other = names.own.parameters, names.other.parameters
    kept = sum(own[was].shape == other[now].shape for was, now in names.parameters.items())
    fewer, more = sorted((len(own), len(other)))
    return 2 * (len(names.parameters) + renamed) > more or 2 * kept >= fewer
