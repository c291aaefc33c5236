"""What changed among the parameters, told by module."""

from collections.abc import Iterable, Iterator, Sequence

from .. import paths
from ..graph import Capture, Parameter
from ..text import listing, plural, shape_text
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

    def _modules(self, names: Sequence[str], table: Table) -> dict[str, list[str]]:
        """The largest modules that hold only these parameters, each with its own."""
        modules: dict[str, list[str]] = {m: [] for m in paths.cover(names, table.keys() - set(names))}
        for name in names:
            modules[next((step for step in paths.lineage(name) if step in modules), name)].append(name)
        return modules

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
        removed, added = self._modules(gone, self._old), self._modules(come, self._new)
        kinds = [dict(model.modules) for model in self._models]
        for module in [m for m in removed if m in added]:
            text = f": {kinds[0].get(module, 'its parameters')} → {kinds[1].get(module, 'other parameters')}"
            yield Edit("replaced", module, text, self._spots(removed.pop(module), added.pop(module)))
        for grew, modules in ((False, removed), (True, added)):
            table, kind = (self._new, kinds[1]) if grew else (self._old, kinds[0])
            for stack in dict.fromkeys(paths.parent(m) for m in modules if m.rpartition(".")[2].isdecimal()):
                members = [m for m in modules if paths.parent(m) == stack]
                every = {s for name in table for s in paths.lineage(name) if paths.parent(s) == stack}
                alike = [m for m in every if kind.get(m) == kind.get(members[0])]
                if (
                    len(alike) > len(members)
                    and set(members) <= set(alike)
                    and not any(paths.parent(m) == stack for m in (removed if grew else added))
                ):
                    names = [name for member in members for name in modules.pop(member)]
                    counts = [len(alike) - len(members), len(alike)][:: 1 if grew else -1]
                    text = f": {counts[0]} → {counts[1]} layers" + (
                        f" of {kind[members[0]]}" if members[0] in kind else ""
                    )
                    yield Edit("depth", stack or "model", text, self._spots(**{"new" if grew else "old": names}))
            for module, names in modules.items():
                what = f" ({kind[module]})" if module in kind else ""
                word: ChangeKind = "added" if grew else "removed"
                text = (
                    f"{what} was {word}" if self._whole else f"{what} is {'new in' if grew else 'gone from'} the graph"
                )
                yield Edit(word, module, text, self._spots(**{"new" if grew else "old": names}))

    def _shapes(self) -> Iterator[Edit]:
        """One width that changed is one edit, however many parameters have it."""
        groups: list[tuple[set[object], list[tuple[Parameter, Parameter]]]] = []
        for was, now in ((self._old[a], self._new[b]) for a, b in self._kept.items()):
            if was.shape != now.shape:
                sizes: set[object] = {pair for pair in zip(was.shape or (), now.shape or ()) if pair[0] != pair[1]} or {
                    None
                }
                joined = [group for group in groups if group[0] & sizes]
                groups = [group for group in groups if not group[0] & sizes]
                groups.append((sizes.union(*(g[0] for g in joined)), [*(m for g in joined for m in g[1]), (was, now)]))
        for _, members in groups:
            (was, now), names = members[0], [now.name for _, now in members]
            text = f": shape {shape_text(was.shape)} → {shape_text(now.shape)}"
            if len(members) > 1:
                others = paths.summary((paths.parent(name) or name for name in names[1:]), 3)
                text += f", and {plural(len(members) - 1, 'more parameter')} in {others}"
            yield Edit("shape", now.name, text, self._spots(new=names))

    def _by_module(self, kind: ChangeKind, text: str, old_names: list[str]) -> Iterator[Edit]:
        if not old_names:
            return
        back = {self._kept[name]: name for name in old_names}
        # A module counts as a whole even if some of it was frozen all along.
        constant = {
            now for was, now in self._kept.items() if not self._old[was].trainable and not self._new[now].trainable
        }
        table = {name: parameter for name, parameter in self._new.items() if name not in constant}
        for module, names in self._modules(list(back), table).items():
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
