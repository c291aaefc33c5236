"""Edits of the model: modules and parameters that came, went or changed, told by the largest module that they fill."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

from ...values import paths
from ...values.base import Shape
from ..edits import (
    Depth,
    Edit,
    Freezing,
    ModelPart,
    ModuleClass,
    Move,
    OptimizerChange,
    Presence,
    Rename,
    Renumbering,
    Resize,
    Tie,
    What,
)
from ..grouping import grouped, sharing
from ..matching.names import ModelTree, Names
from ..pair import SideName
from .unmatched import Unmatched

Lone = dict[str, list[str]]  # modules that only one side has, each with its parameters

_PLACEHOLDER = "Identity"  # stands where there is no module
_RECURRENT = ("RNN", "LSTM", "GRU")


def _lone_modules(names: Names) -> Lone:
    """For each parameter that the other side lacks, the largest module that goes with it; or itself."""
    lacking = [name for name in names.own.parameters if name not in names.paths]
    if not lacking:
        return {}
    keeps_some = paths.with_ancestors(name for name in names.own.by_any_name if name in names.paths)
    lone: Lone = {}
    for name in lacking:
        largest = name
        for step in paths.lineage(name):
            if step not in keeps_some and names.is_another_module(step):
                largest = step
        lone.setdefault(largest, []).append(name)
    return lone


def _class_edits(names: Names, gone: Lone, come: Lone) -> Iterator[Edit]:
    """Paths at which the class differs. It takes their parameters out of `gone` and `come`."""
    old, new = names.own, names.other
    for was, now in names.paths.items():
        before, after = old.kinds.get(was), new.kinds.get(now)
        if before == after or not was or not (was in old.held or now in new.held) or _PLACEHOLDER in (before, after):
            continue
        is_whole = (was in gone or was not in old.held) and (now in come or now not in new.held)
        if is_whole or not (old.has_submodules(was) or new.has_submodules(now)):
            parts = ModelPart("old", _take(gone, old, was), (was,)), ModelPart("new", _take(come, new, now), (now,))
            yield Edit(now, ModuleClass(before, after), parts)


def _take(lone: Lone, tree: ModelTree, module: str) -> list[str]:
    return [name for path in (module, *tree.children.get(module, {}).values()) for name in lone.pop(path, ())]


def _sort_of(tree: ModelTree, member: str) -> Hashable:
    """The class; or, where that is unknown, the names of its parameters."""
    return tree.kinds.get(member) or frozenset(name[len(member) :] for name in tree.held.get(member, []))


def _depths(names: Names, side: SideName, lone: Lone) -> Iterator[Edit]:
    """Lists of like blocks that are only longer on this side. It takes those blocks out of `lone`."""
    own, other = names.own, names.other
    members = [module for module in lone if module.rpartition(".")[2].isdecimal()]
    for stack, blocks in grouped((paths.parent(member), member) for member in members).items():
        if stack not in names.paths:
            continue
        longer, shorter = own.members(stack), other.members(names.paths[stack])
        sorts = {_sort_of(own, member) for member in longer} | {_sort_of(other, member) for member in shorter}
        if shorter and len(sorts) == 1 and len(longer) - len(shorter) == len(blocks):
            before, after = (len(shorter), len(longer)) if side == "new" else (len(longer), len(shorter))
            part = ModelPart(side, [name for block in blocks for name in lone.pop(block)], tuple(blocks))
            subject = stack if side == "new" else names.paths[stack]
            yield Edit(subject or "model", Depth(before, after, own.kinds.get(blocks[0])), (part,))


def _comings_or_goings(names: Names, side: SideName, lone: Lone) -> Iterator[Edit]:
    yield from _depths(names, side, lone)
    for path, parameters in lone.items():
        what = Presence(came=side == "new", kind=names.own.kinds.get(path), of_model=names.own.whole)
        owner = paths.parent(path)
        is_of_recurrent = names.own.kinds.get(owner) in _RECURRENT  # its weights for a layer bring that layer's ops
        yield Edit(path, what, (ModelPart(side, parameters, (owner if is_of_recurrent else path,)),))


def membership_edits(names: Names) -> Iterator[Edit]:
    gone, come = _lone_modules(names), _lone_modules(names.swapped())
    yield from _class_edits(names, gone, come)
    yield from _comings_or_goings(names, "old", gone)
    yield from _comings_or_goings(names.swapped(), "new", come)


def _ties(names: Names, side: SideName) -> Iterator[Edit]:
    """Parameters that stand alone on this side, and on the other are one more name of a tied one."""
    for name in names.own.parameters:
        if name in names.paths and name not in names.parameters:
            twin = names.other.by_any_name[names.paths[name]]
            subject = name if side == "new" else names.paths[name]
            yield Edit(subject, Tie(tied=side == "old", to=twin.name), (ModelPart(side, [name]),))


def tie_edits(names: Names) -> Iterator[Edit]:
    yield from _ties(names, "old")
    yield from _ties(names.swapped(), "new")


Shapes = tuple[Shape | None, Shape | None]  # before and after


def by_module(chosen: Sequence[str], index: paths.Index) -> dict[str, list[str]]:
    """The largest modules that hold only the chosen parameters of the index, each with its own."""
    modules = set(index.cover(chosen))
    groups: dict[str, list[str]] = {}
    for name in chosen:
        module = next((step for step in paths.lineage(name) if step in modules), name)
        groups.setdefault(module, []).append(name)
    return groups


def ever_trainable(names: Names) -> paths.Index:
    """Of the parameters that both have. A module counts as a whole even if some of it was frozen all along."""
    own, other = names.own.parameters, names.other.parameters
    return paths.Index(name for name, twin in names.parameters.items() if own[name].trainable or other[twin].trainable)


def _module_edits(names: Names, whats: Sequence[tuple[What, str]]) -> Iterator[Edit]:
    """`whats` says what happened to each of some old parameters."""
    if not whats:
        return
    backwards = names.swapped()
    index = ever_trainable(backwards)
    for what, chosen in grouped((what, names.parameters[name]) for what, name in whats).items():
        for module, new_names in by_module(chosen, index).items():
            old_names = [backwards.parameters[name] for name in new_names]
            yield Edit(module, what, (ModelPart("old", old_names), ModelPart("new", new_names)))


def freezing_edits(names: Names) -> Iterator[Edit]:
    old, new = names.own.parameters, names.other.parameters
    changed = [was for was, now in names.parameters.items() if old[was].trainable != new[now].trainable]
    return _module_edits(names, [(Freezing(frozen=old[name].trainable), name) for name in changed])


def _same_optimizers(names: Names, before: Sequence[str], after: Sequence[str]) -> dict[int, int]:
    """An optimizer's name has a number only beside others. So when one comes or goes, what they hold pairs them."""
    if len(before) == len(after):
        return {index: index for index in range(len(before)) if before[index] == after[index]}
    old, new = names.own.parameters, names.other.parameters
    shared = Counter(
        (a, b) for was, now in names.parameters.items() for a in old[was].optimizers for b in new[now].optimizers
    )
    same: dict[int, int] = {}
    for (a, b), _ in shared.most_common():
        if a not in same and b not in same.values() and before[a].split()[0] == after[b].split()[0]:
            same[a] = b
    return same


def optimizer_edits(names: Names) -> Iterator[Edit]:
    """Only of parameters that are as frozen as before: for the others, freezing explains it."""
    before, after = names.own.capture.model.optimizers, names.other.capture.model.optimizers
    if before is None or after is None or not names.own.whole:
        return iter(())
    same = _same_optimizers(names, before, after)
    whats: list[tuple[What, str]] = []
    for name, twin in names.parameters.items():
        was, now = names.own.parameters[name], names.other.parameters[twin]
        if was.trainable == now.trainable and {same.get(index) for index in was.optimizers} != set(now.optimizers):
            what = OptimizerChange(tuple(before[i] for i in was.optimizers), tuple(after[i] for i in now.optimizers))
            whats.append((what, name))
    return _module_edits(names, whats)


def rename_edits(names: Names) -> Iterator[Edit]:
    for (was, now), renamed in grouped((paths.stems(was, now), now) for was, now in names.renames.items()).items():
        (old_home, _, old_name), (home, _, name) = was.rpartition("."), now.rpartition(".")
        stays = names.paths.get(old_home) == home
        what = Move(home) if name == old_name else Rename(name if stays else now)
        yield Edit(was, what, (ModelPart("new", renamed),))


def renumbering(names: Names) -> Renumbering | None:
    """Parameters that have another name only because members of a list came or went."""
    moved = [(was, now) for was, now in names.parameters.items() if was != now and was not in names.renames]
    return Renumbering(len(moved), *moved[0]) if moved else None


def _changed_sizes(shapes: Shapes) -> list[tuple[int | None, int | None]]:
    before, after = shapes
    if before is None or after is None or len(before) != len(after):
        return []
    return [(a, b) for a, b in zip(before, after) if a != b]


def _resizes(resized: Sequence[tuple[str, Shapes]]) -> Iterator[tuple[Resize, list[int]]]:
    """One width that changed is one edit, however many parameters have it. Each comes with its positions."""
    sizes = [_changed_sizes(shapes) for _, shapes in resized]
    links: list[tuple[int, Hashable]] = []
    for at, (_, shapes) in enumerate(resized):
        links += [(at, shared) for shared in (shapes, *sizes[at])]
    for positions in sharing(range(len(resized)), links):
        first, *rest = positions
        others = tuple(resized[at][0] for at in rest)
        other_sizes = dict.fromkeys(size for at in rest for size in sizes[at] if size not in sizes[first])
        yield Resize(*resized[first][1], others, tuple(other_sizes)), positions


def resize_edits(names: Names) -> Iterator[Edit]:
    old, new = names.own.parameters, names.other.parameters
    resized = [
        (now, (old[was].shape, new[now].shape))
        for was, now in names.parameters.items()
        if old[was].shape != new[now].shape
    ]
    for what, positions in _resizes(resized):
        members = [resized[at][0] for at in positions]
        yield Edit(members[0], what, (ModelPart("new", members),))


def unnamed_resize_edits(new: Unmatched) -> Iterator[Edit]:
    """Parameters that only their place in the graph identifies."""
    leaves, resized = [], []
    for leaf in (leaf for leaf in new.side.core.leaves if leaf in new.partner):
        was, now = new.other.side.nodes[new.partner[leaf]], new.side.nodes[leaf]
        if was.kind == now.kind == "parameter" and was.shape != now.shape and not (was.name and now.name):
            leaves.append(leaf)
            resized.append(("", (was.shape, now.shape)))
    for what, positions in _resizes(resized):
        yield new.mark(Edit(new.pair.title, what), (leaves[at] for at in positions))
