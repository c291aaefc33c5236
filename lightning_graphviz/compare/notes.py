"""What differs and is not counted."""

from collections.abc import Iterator, Sequence

from ..values import paths
from ..values.nodes import Node
from ..values.ops import Role, role_of
from ..values.text import listing, plural, shape_text
from .counts import Counts
from .grouping import grouped
from .matching.names import Names
from .pair import Pair
from .side import Side


def notes_on_nodes(pairs: Sequence[Pair], counts: Counts) -> Iterator[str]:
    shapes, extents = [], 0
    for pair in pairs:
        old, new = pair.old.nodes, pair.new.nodes
        for a, b in pair.unlike:
            was, now = old[a], new[b]
            if was.kind != "parameter" and None not in (was.shape, now.shape) and was.shape != now.shape:
                shapes.append(f"{shape_text(was.shape)} → {shape_text(now.shape)}")
            elif pair.old.core.exact:
                extents += _extents_differ(pair.old.labels[a], was, now)
    if shapes:
        yield f"activation shapes differ in {plural(len(shapes), 'place')}, such as {shapes[0]}"
    if extents:
        yield f"sizes or indices differ in {plural(extents, 'op')}"
    if more := counts.more_reshapes:
        yield f"{plural(abs(more), 'op')} {'more' if more > 0 else 'fewer'} for reshaping, copying or adding a bias"


def _extents_differ(op: str, was: Node, now: Node) -> bool:
    return any(role_of(op, name) is Role.EXTENT for name, _ in set(was.attrs) ^ set(now.attrs))


def note_on_kernels(counts: Counts) -> str:
    """Autocast has other rules for other kernels, so their casts are no sign of an edit."""
    more = counts.more_casts
    casts = f", and {plural(abs(more), 'cast')} {'more' if more > 0 else 'fewer'}" if more else ""
    return f"the same ops ran with other kernels, as on another device{casts}"


def notes_on_classes(names: Names, pairs: Sequence[Pair]) -> Iterator[str]:
    """Modules that no graph shows, as in a frozen part, and that came, went or are of another class."""
    if not all(pair.old.recorded and pair.new.recorded for pair in pairs):
        return
    old, new = names.own, names.other
    unseen = (
        (f"{old.kinds[was]} → {new.kinds[now]}", now)
        for was, now in names.paths.items()
        if was and was in old.kinds and now in new.kinds and old.kinds[was] != new.kinds[now]
        if was not in old.held and now not in new.held
        if not any(was in pair.old.active or now in pair.new.active for pair in pairs)
    )
    went = _unseen_and_lone(names, [pair.old for pair in pairs], "removed")
    came = _unseen_and_lone(names.swapped(), [pair.new for pair in pairs], "added")
    if groups := grouped([*unseen, *went, *came]):
        yield "outside the graph, " + listing(f"{paths.summary(modules)}: {text}" for text, modules in groups.items())


def _unseen_and_lone(names: Names, sides: Sequence[Side], verb: str) -> Iterator[tuple[str, str]]:
    """Such as a dropout on the batch itself. What is inside a module that came or went is told with that."""
    for path, kind in names.own.kinds.items():
        is_lone = path not in names.paths and path not in names.own.held
        has_kept_parent = not paths.parent(path) or paths.parent(path) in names.paths
        if path and is_lone and has_kept_parent and not any(path in side.active for side in sides):
            yield f"{kind} {verb}", path
