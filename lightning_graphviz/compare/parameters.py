"""What changed among the parameters, told by module."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from ..values import paths
from ..values.graph import Capture, Parameter
from ..values.text import listing, plural, shape_text
from .changes import MOVED, ChangeKind, Edit, Spot
from .modules import pair_paths
from .pair import Pair

Table = dict[str, Parameter]


def _table(capture: Capture, whole: bool) -> Table:
    """All the parameters; or, to be fair to a side that knows no more, those in the graphs."""
    if whole:
        return {parameter.name: parameter for parameter in capture.model.parameters if parameter.name}
    leaves = (node for graph in capture.graphs for node in graph.nodes if node.kind == "parameter" and node.name)
    return {node.name: Parameter(node.name, node.shape) for node in leaves}


def _stems(old: str, new: str) -> tuple[str, str]:
    """Two names without the end that they share."""
    a, b = old.split("."), new.split(".")
    while len(a) > 1 and len(b) > 1 and a[-1] == b[-1]:
        del a[-1], b[-1]
    return ".".join(a), ".".join(b)


def _modules(names: Sequence[str], index: paths.Index) -> dict[str, list[str]]:
    """The largest modules that hold only these parameters, each with its own."""
    modules: dict[str, list[str]] = {module: [] for module in index.cover(names)}
    for name in names:
        modules[next((step for step in paths.lineage(name) if step in modules), name)].append(name)
    return modules


def _changed_sizes(was: Parameter, now: Parameter) -> set[object]:
    return {(a, b) for a, b in zip(was.shape or (), now.shape or ()) if a != b} or {None}


def _overlapping(sets: Sequence[set[object]]) -> Iterator[list[int]]:
    """The positions of the sets, in groups that common members tie together."""
    latest = list(range(len(sets)))  # leads from a position to the latest one of its group
    joined: list[list[int]] = []  # the groups that each position tied together
    holder: dict[object, int] = {}
    for position, members in enumerate(sets):
        joined.append([])
        for at in [holder[member] for member in members if member in holder]:
            while at != position:
                following, latest[at] = latest[at], position
                if following == at:
                    joined[position].append(at)
                at = following
        holder.update(dict.fromkeys(members, position))
    for position in (at for at, leader in enumerate(latest) if at == leader):
        group, stack = [], [position]
        while stack:
            group.append(at := stack.pop())
            stack += sorted(joined[at])
        yield group[::-1]


class Parameters:
    """`names` pairs old paths with new ones. It is empty if a side has no names."""

    def __init__(self, old: Capture, new: Capture) -> None:
        self._models = old.model, new.model
        self._whole = bool(old.model.modules and new.model.modules)
        self._old, self._new = _table(old, self._whole), _table(new, self._whole)
        if not self._whole and not (self._old and self._new):
            self._old = self._new = {}
        self.named = bool(self._old or self._new)
        self.names = pair_paths(self._models, (self._old, self._new))
        self._kept = {name: self.names[name] for name in self._old if name in self.names}
        self.renumbered = [(was, now) for was, now in self._kept.items() if was != now]
        self._pairs: Sequence[Pair] = ()

    def edits(self, pairs: Sequence[Pair]) -> list[Edit]:
        self._pairs = pairs
        edits = list(self._renames())
        gone = [name for name in self._old if name not in self._kept]
        kept = set(self._kept.values())
        edits += self._membership(gone, [name for name in self._new if name not in kept])
        edits += self._shapes()
        shift = {was: self._new[now].trainable - self._old[was].trainable for was, now in self._kept.items()}
        edits += self._by_module("frozen", ": now frozen", [name for name in shift if shift[name] < 0])
        edits += self._by_module("unfrozen", ": no longer frozen", [name for name in shift if shift[name] > 0])
        steady = [name for name in shift if not shift[name]]  # for the others, freezing explains the rest
        edits += self._optimizers(steady)
        for pair in pairs:
            edits += self._reach(pair, steady)
        return edits

    def _spots(self, old: Iterable[str] = (), new: Iterable[str] = ()) -> tuple[Spot, ...]:
        old, new = list(old), list(new)
        spots = [Spot(p.number, "new", p.new.leaf_named[n]) for p in self._pairs for n in new if n in p.new.leaf_named]
        spots += [Spot(p.number, "old", p.old.leaf_named[n]) for p in self._pairs for n in old if n in p.old.leaf_named]
        return tuple(spots)

    def _renames(self) -> Iterator[Edit]:
        """A parameter with another name in the same place of the graph; or, outside it, of the same shape."""
        found = {}
        for pair in self._pairs:
            for leaf in pair.old.core.leaves:
                was, now = (
                    pair.old.nodes[leaf].name,
                    pair.new.nodes[pair.pairs[leaf]].name if leaf in pair.pairs else "",
                )
                if was in self._old and was not in self._kept and now in self._new:
                    found[was] = now
        taken = {*self._kept.values(), *found.values(), *(name for pair in self._pairs for name in pair.new.leaf_named)}
        spare: dict[tuple[object, ...], list[str]] = {}
        for name, parameter in reversed(self._new.items()):
            if name not in taken:
                spare.setdefault((name.rpartition(".")[2], parameter.shape, parameter.trainable), []).append(name)
        for name, parameter in self._old.items():
            idle = name not in self._kept and not any(name in pair.old.leaf_named for pair in self._pairs)
            if idle and (twins := spare.get((name.rpartition(".")[2], parameter.shape, parameter.trainable))):
                found[name] = twins.pop()
        self._kept.update(found)
        stems: dict[tuple[str, str], list[str]] = {}
        for was, now in found.items():
            stems.setdefault(_stems(was, now), []).append(now)
        for (was, now), names in stems.items():
            (old_home, _, old_name), (home, _, name) = was.rpartition("."), now.rpartition(".")
            text = (
                MOVED + (home or "the model")
                if name == old_name
                else f": renamed to {name if home == old_home else now}"
            )
            yield Edit("renamed", was, text, self._spots(new=names))

    def _membership(self, gone: list[str], come: list[str]) -> Iterator[Edit]:
        if not gone and not come:
            return
        removed, added = _modules(gone, paths.Index(self._old)), _modules(come, paths.Index(self._new))
        old_kinds, new_kinds = (dict(model.modules) for model in self._models)
        for module in [m for m in removed if m in added]:
            text = f": {old_kinds.get(module, 'its parameters')} → {new_kinds.get(module, 'other parameters')}"
            yield Edit("replaced", module, text, self._spots(removed.pop(module), added.pop(module)))
        for grew, modules in ((False, removed), (True, added)):
            kind = new_kinds if grew else old_kinds
            yield from self._depths(modules, removed if grew else added, kind, grew=grew)
            for module, names in modules.items():
                what = f" ({kind[module]})" if module in kind else ""
                word: ChangeKind = "added" if grew else "removed"
                text = (
                    f"{what} was {word}" if self._whole else f"{what} is {'new in' if grew else 'gone from'} the graph"
                )
                yield Edit(word, module, text, self._spots(**{"new" if grew else "old": names}))

    def _depths(
        self, modules: dict[str, list[str]], opposite: Iterable[str], kinds: dict[str, str], *, grew: bool
    ) -> Iterator[Edit]:
        """Takes out of `modules` those that only make a stack deeper, or shallower."""
        siblings: dict[str, list[str]] = {}
        for module in modules:
            siblings.setdefault(paths.parent(module), []).append(module)
        every = {step for name in (self._new if grew else self._old) for step in paths.lineage(name)}
        sizes = Counter((paths.parent(step), kinds.get(step)) for step in every)
        mixed = set(map(paths.parent, opposite))  # members both came and went
        for stack in dict.fromkeys(paths.parent(m) for m in modules if m.rpartition(".")[2].isdecimal()):
            members = siblings[stack]
            kind = kinds.get(members[0])
            longer, shorter = sizes[stack, kind], sizes[stack, kind] - len(members)
            if shorter > 0 and stack not in mixed and all(kinds.get(member) == kind for member in members):
                names = [name for member in members for name in modules.pop(member)]
                text = f": {shorter} → {longer} layers" if grew else f": {longer} → {shorter} layers"
                spots = self._spots(new=names) if grew else self._spots(old=names)
                yield Edit("depth", stack or "model", text if kind is None else f"{text} of {kind}", spots)

    def _shapes(self) -> Iterator[Edit]:
        """One width that changed is one edit, however many parameters have it."""
        kept = ((self._old[a], self._new[b]) for a, b in self._kept.items())
        resized = [(was, now) for was, now in kept if was.shape != now.shape]
        for group in _overlapping([_changed_sizes(was, now) for was, now in resized]):
            members = [resized[position] for position in group]
            (was, now), names = members[0], [now.name for _, now in members]
            text = f": shape {shape_text(was.shape)} → {shape_text(now.shape)}"
            if len(members) > 1:
                others = paths.summary((paths.parent(name) or name for name in names[1:]), 3)
                text += f", and {plural(len(members) - 1, 'more parameter')} in {others}"
            yield Edit("shape", now.name, text, self._spots(new=names))

    @cached_property
    def _ever_trainable(self) -> paths.Index:
        """A module counts as a whole even if some of it was frozen all along. Renames must be known by now."""
        constant = {
            now for was, now in self._kept.items() if not self._old[was].trainable and not self._new[now].trainable
        }
        return paths.Index(self._new.keys() - constant)

    def _by_module(self, kind: ChangeKind, text: str, old_names: list[str]) -> Iterator[Edit]:
        if not old_names:
            return
        back = {self._kept[name]: name for name in old_names}
        for module, names in _modules(list(back), self._ever_trainable).items():
            yield Edit(kind, module, text, self._spots(map(back.__getitem__, names), names))

    def _optimizers(self, steady: list[str]) -> Iterator[Edit]:
        before, after = (model.optimizers for model in self._models)
        if before is None or after is None or not self._whole:
            return

        moves: dict[str, list[str]] = {}
        for name in steady:
            was = listing(sorted(before[index] for index in self._old[name].optimizers), 99)
            now = listing(sorted(after[index] for index in self._new[self._kept[name]].optimizers), 99)
            if was != now:
                moves.setdefault(f": optimizer {was or 'none'} → {now or 'none'}", []).append(name)
        for text, names in moves.items():
            yield from self._by_module("optimizer", text, names)

    def _reach(self, pair: Pair, steady: list[str]) -> Iterator[Edit]:
        loss = "the loss" if pair.title == "loss" else f"the loss {pair.title}"
        shift = {name: (self._kept[name] in pair.new.leaf_named) - (name in pair.old.leaf_named) for name in steady}
        yield from self._by_module("unreached", f" no longer reaches {loss}", [n for n in steady if shift[n] < 0])
        yield from self._by_module("reached", f" now reaches {loss}", [n for n in steady if shift[n] > 0])
