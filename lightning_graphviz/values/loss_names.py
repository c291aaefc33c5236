"""Names a batch's backward passes by what each trains."""

import re
from collections.abc import Sequence, Set

from . import paths
from .graph import Graph

_RESERVED = frozenset({"diff", "con", "prn", "aux", "nul"})  # our own files, and Windows' devices
_MOST_WORDS, _MOST_LETTERS = 3, 60  # a name must fit a picture's title and a file's name


def parameters_in(graph: Graph) -> set[str]:
    return {node.name for node in graph.nodes if node.kind == "parameter" and node.name}


def loss_names(graphs: Sequence[Graph]) -> list[str]:
    return names_by_reach([parameters_in(graph) for graph in graphs])


def names_by_reach(reached: Sequence[Set[str]]) -> list[str]:
    """Names that are safe as file names, and depend only on the parameters that each loss reaches."""
    if len(reached) == 1:
        return ["loss"]
    root = paths.common(paths.parent(name) for names in reached for name in names)
    owners = [{paths.relative(name, root).split(".")[0] for name in names} for names in reached]
    names: list[str] = []
    for own in owners:
        # A generator's loss passes through the discriminator, which has a loss of its own.
        only = own.difference(*(other for other in owners if other < own)) or own
        words = sorted(f"{root.rpartition('.')[2]}_{owner}" if owner.isdigit() else owner for owner in only)
        telling = any(other != own for other in owners)
        stem = (
            re.sub(r"[^\w+-]", "_", "+".join(words[:_MOST_WORDS]), flags=re.ASCII)[:_MOST_LETTERS]
            if telling and words
            else "loss"
        )
        stem += "-loss" if stem.lower() in _RESERVED else ""
        name, copy = stem, 1
        while name.lower() in map(str.lower, names):
            copy += 1
            name = f"{stem}-{copy}"
        names.append(name)
    return names
