"""How many ops came and went, and notes on what differs but is not counted."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..values import paths
from ..values.nodes import Node
from ..values.opaque import opaque_ops
from ..values.ops import Role, role_of
from ..values.text import bytes_text, listing, plural, shape_text
from .changes import Edit
from .constants import Sizes
from .grouping import grouped
from .matching.names import Names
from .pair import Pair, Side


class OpCounts(NamedTuple):
    added: int = 0  # where the graphs differ
    removed: int = 0
    more_casts: int = 0  # elsewhere
    more_reshapes: int = 0  # elsewhere

    @property
    def all_added(self) -> int:
        return self.added + max(self.more_casts, 0) + max(self.more_reshapes, 0)

    @property
    def all_removed(self) -> int:
        return self.removed + max(-self.more_casts, 0) + max(-self.more_reshapes, 0)


def _left_out_before(side: Side, nodes: Iterable[int]) -> list[int]:
    """The ops outside the core that lead only to these nodes."""
    core, found = side.core, []
    taken: Counter[int] = Counter()
    pending = list(nodes)
    while pending:
        for source in side.nodes[pending.pop()].inputs:
            if source is not None and source in core.stand_ins:
                taken[source] += 1
                if taken[source] == core.uses[source]:
                    pending.append(source)
                    found.append(source)
    return [index for index in found if side.nodes[index].kind == "op"]


def _count_of_ops(side: Side, nodes: list[int]) -> int:
    return sum(side.nodes[index].kind == "op" for index in nodes)


def _count(pair: Pair) -> OpCounts:
    old, new = pair.old, pair.new
    if not pair.is_on_both_sides:
        return OpCounts(new.graph.ops, old.graph.ops)
    added = removed = 0
    more_casts = len(new.core.casts) - len(old.core.casts)
    for hunk in pair.hunks:
        was = _left_out_before(old, hunk.removed + hunk.takers)
        now = _left_out_before(new, hunk.added + [pair.pairs[taker] for taker in hunk.takers])
        added += _count_of_ops(new, hunk.added) + max(len(now) - len(was), 0)
        removed += _count_of_ops(old, hunk.removed) + max(len(was) - len(now), 0)
        more_casts -= len(new.core.casts.intersection(now)) - len(old.core.casts.intersection(was))
    return OpCounts(added, removed, more_casts, new.graph.ops - old.graph.ops - added + removed - more_casts)


def count_ops(pairs: Iterable[Pair]) -> OpCounts:
    return OpCounts(*map(sum, zip(*map(_count, pairs))))


def precision_edits(pairs: Sequence[Pair], more_casts: int) -> Iterator[Edit]:
    """One for all casts."""
    exact = [pair for pair in pairs if pair.old.core.exact]
    before = " + ".join(sorted({dtype for pair in exact for dtype in pair.old.core.dtypes}))
    after = " + ".join(sorted({dtype for pair in exact for dtype in pair.new.core.dtypes}))
    casts = f"{plural(abs(more_casts), 'cast')} {'added' if more_casts > 0 else 'removed'}"
    if before != after and before and after:
        yield Edit("precision", "precision", f"{before} → {after}" + (f" ({casts})" if more_casts else ""))
    elif exact and more_casts:
        yield Edit("precision", "precision", casts)


def notes_on_nodes(pairs: Sequence[Pair], counts: OpCounts) -> Iterator[str]:
    yield from _notes_on_hidden_ops(pairs)
    shapes, extents = [], 0
    for pair in pairs:
        old, new = pair.old.nodes, pair.new.nodes
        for a, b in pair.unlike:
            was, now = old[a], new[b]
            if was.kind != "parameter" and None not in (was.shape, now.shape) and was.shape != now.shape:
                shapes.append((was.shape, now.shape))
            elif pair.old.core.exact:
                extents += _extents_differ(pair.old.labels[a], was, now)
    if shapes:
        example = " → ".join(map(shape_text, shapes[0]))
        yield f"activation shapes differ in {plural(len(shapes), 'place')}, such as {example}"
    if extents:
        yield f"sizes or indices differ in {plural(extents, 'op')}"
    if more := counts.more_reshapes:
        yield f"{plural(abs(more), 'op')} {'more' if more > 0 else 'fewer'} for reshaping, copying or adding a bias"


def _notes_on_hidden_ops(pairs: Sequence[Pair]) -> Iterator[str]:
    """Code that is still one op, as one side or both don't show what is in it."""
    places = []
    for pair in pairs:
        for side in (pair.old, pair.new):
            for index, why in opaque_ops(side.graph):
                places += [(why, module or "the model") for module in side.nodes[index].hides or [side.path(index)]]
    for why, modules in grouped(places).items():
        code = f"{why.adjective} code" if why.adjective else "a custom Function"
        yield f"the ops of {code} in {paths.summary(modules)} could not be compared, and may differ"


def _extents_differ(op: str, was: Node, now: Node) -> bool:
    return any(role_of(op, name) is Role.EXTENT for name, _ in set(was.attrs) ^ set(now.attrs))


def note_on_kernels(counts: OpCounts) -> str:
    """Autocast has other rules for other kernels, so their casts are no sign of an edit."""
    more = counts.more_casts
    casts = f", and {plural(abs(more), 'cast')} {'more' if more > 0 else 'fewer'}" if more else ""
    return f"the same ops ran with other kernels, as on another device{casts}"


def notes_on_classes(names: Names, pairs: Sequence[Pair]) -> Iterator[str]:
    """Modules that no graph shows, as in a frozen part, and that came, went or are of another class."""
    if not all(pair.old.recorded and pair.new.recorded for pair in pairs):
        return
    old = _unseen_modules(names, [pair.old for pair in pairs])
    new = _unseen_modules(names.swapped(), [pair.new for pair in pairs])
    found = []
    for was, now in names.paths.items():
        if was in old and now in new and old[was] != new[now]:
            found.append((f"{old[was]} → {new[now]}", now))
    for unseen, twins, verb in ((old, names.paths, "removed"), (new, names.swapped().paths, "added")):
        for path, kind in unseen.items():
            if path not in twins and paths.parent(path) in twins:  # or else it is told with the module around it
                found.append((f"{kind} {verb}", path))
    if found:
        texts = (f"{paths.summary(modules)}: {text}" for text, modules in grouped(found).items())
        yield f"outside the graph, {listing(texts)}"


def _unseen_modules(names: Names, sides: Sequence[Side]) -> dict[str, str]:
    """The classes of those with no parameters and no part in any graph, such as a dropout on the batch itself."""
    seen = {""}.union(names.own.held, *(side.active for side in sides))
    return {path: kind for path, kind in names.own.kinds.items() if path not in seen}


_LEAST_FACTOR = 1.5
_LEAST_BYTES = 100_000


def memory_notes(pairs: Sequence[Pair]) -> Iterator[str]:
    for pair in pairs:
        before, after = sum(pair.old.graph.storages), sum(pair.new.graph.storages)
        least, most = sorted((before, after))
        # Nothing is known of a DOT file, or of a graph that was traced after its backward pass.
        is_large = least > 0 and most >= _LEAST_FACTOR * least and most - least >= _LEAST_BYTES
        if is_large and not any((now > was) == (after > before) for was, now in Sizes(pair).of_data):
            loss = f" by {pair.title}" if len(pairs) > 1 else ""
            yield f"memory saved for backward{loss}: {bytes_text(before)} → {bytes_text(after)}"
