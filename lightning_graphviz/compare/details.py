"""What differs between the nodes that a match paired: attributes, precision and shapes."""

from collections.abc import Iterator, Sequence

from ..values.ops import is_extent
from ..values.text import plural, shape_text
from .changes import Edit, Spot
from .pair import Pair

_FOLLOW_WIDTH = ("normalized_shape", "hidden_size")


def attribute_edits(pair: Pair, resized: bool) -> Iterator[Edit]:
    """`resized` says that parameters changed shape, which is then the cause of some attributes."""
    old, new = pair.old, pair.new
    for a, b in sorted(pair.pairs.items()):
        if old.nodes[a].attrs == new.nodes[b].attrs or (pair.is_isomorphic and old.core.exact):
            continue
        was, now = dict(old.core.settings(a)), dict(new.core.settings(b))
        names = {**was, **now} if old.core.exact else [name for name in was if name in now]
        changed = [
            f"{name} {was.get(name, 'unset')} → {now.get(name, 'unset')}"
            for name in names
            if was.get(name, ...) != now.get(name, ...) and not (resized and name in _FOLLOW_WIDTH)
        ]
        if changed:
            text = f": {new.title(b)} {', '.join(changed)}"
            yield Edit("attribute", new.path(b) or pair.title, text, (Spot(pair.number, "new", b),))


def unnamed_shape_edits(pair: Pair) -> Iterator[Edit]:
    """Parameters that only their place in the graph identifies."""
    found = [
        (was, now, b)
        for a, b in pair.pairs.items()
        if (was := pair.old.nodes[a]).kind == (now := pair.new.nodes[b]).kind == "parameter"
        if was.shape != now.shape and not (was.name and now.name)
    ]
    if found:
        was, now, _ = found[0]
        text = f": shape {shape_text(was.shape)} → {shape_text(now.shape)} in {plural(len(found), 'unnamed parameter')}"
        yield Edit("shape", pair.title, text, tuple(Spot(pair.number, "new", b) for _, _, b in found))


def precision_edits(pairs: Sequence[Pair], alone: bool) -> Iterator[Edit]:
    """One for all casts. `alone` says that no other change could explain a different number of them."""
    exact = [pair for pair in pairs if pair.old.core.exact]
    was, now = ({dtype for pair in exact for dtype in getattr(pair, side).core.dtypes} for side in ("old", "new"))
    more = sum(pair.new.core.casts - pair.old.core.casts for pair in exact)
    casts = f"{plural(abs(more), 'cast')} {'added' if more > 0 else 'removed'}" if more else ""
    if was != now and was and now:
        text = f"{' + '.join(sorted(was))} → {' + '.join(sorted(now))}" + (f" ({casts})" if casts else "")
        yield Edit("precision", "precision", f": {text}")
    elif casts and alone:
        yield Edit("precision", "precision", f": {casts}")


def remarks(pairs: Sequence[Pair]) -> Iterator[str]:
    """What differs and is not counted."""
    shapes, extents, layout = [], 0, 0
    for pair in pairs:
        for a, b in sorted(pair.pairs.items()):
            was, now = pair.old.nodes[a], pair.new.nodes[b]
            if was.kind != "parameter" and None not in (was.shape, now.shape) and was.shape != now.shape:
                shapes.append(f"{shape_text(was.shape)} → {shape_text(now.shape)}")
            elif pair.old.core.exact and was.attrs != now.attrs:
                extents += any(is_extent(pair.old.labels[a], name) for name, _ in set(was.attrs) ^ set(now.attrs))
        if not pair.removed and not pair.added:
            layout += pair.new.graph.ops - pair.old.graph.ops - pair.new.core.casts + pair.old.core.casts
    if shapes:
        yield f"activation shapes differ in {plural(len(shapes), 'place')}, such as {shapes[0]}"
    if extents:
        yield f"sizes, indices or scalars differ in {plural(extents, 'op')}"
    if layout:
        yield f"{plural(abs(layout), 'op')} {'more' if layout > 0 else 'fewer'} for reshaping, copying or adding a bias"
