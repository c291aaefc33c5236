"""Edits of the model: modules and parameters that came, went or changed, told by the largest module that they fill."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from ...values import paths
from ...values.base import Shape
from ...values.text import listing, plural, shape_text
from ..changes import ChangeKind, Edit, gradient_label, now, subject_text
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
    for was, twin in names.paths.items():
        before, after = old.kinds.get(was), new.kinds.get(twin)
        if before == after or not was or not (was in old.held or twin in new.held) or _PLACEHOLDER in (before, after):
            continue
        is_whole = (was in gone or was not in old.held) and (twin in come or twin not in new.held)
        if is_whole or not (old.has_submodules(was) or new.has_submodules(twin)):
            edit = Edit(twin, "replaced", f"{before} → {after}", modules={"old": [was], "new": [twin]})
            edit.parameters = {"old": _take(gone, old, was), "new": _take(come, new, twin)}
            yield edit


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
        # Where only the graph is known, a gap in the numbers may be a frozen block.
        is_known = shorter and (own.whole or shorter[-1].rpartition(".")[2] == str(len(shorter) - 1))
        if is_known and len(sorts) == 1 and len(longer) - len(shorter) == len(blocks):
            before, after = (len(shorter), len(longer)) if side == "new" else (len(longer), len(shorter))
            subject, kind = stack if side == "new" else names.paths[stack], own.kinds.get(blocks[0])
            phrase = f"{before} → {after} layers" + (f" of {kind}" if kind else "")
            parameters = [name for block in blocks for name in lone.pop(block)]
            yield Edit(subject or "model", "depth", phrase, parameters={side: parameters}, modules={side: blocks})


def _comings_or_goings(names: Names, side: SideName, lone: Lone) -> Iterator[Edit]:
    yield from _depths(names, side, lone)
    verb: ChangeKind = "added" if side == "new" else "removed"
    for path, parameters in lone.items():
        kind = f"({names.own.kinds[path]}) " if names.own.kinds.get(path) else ""
        phrases = f"{kind}was {verb}", f"{kind}were {verb}"
        if not names.own.whole:  # the model may still have it
            state = "new in the graph" if side == "new" else "gone from the graph"
            phrases = f"is {state}", f"are {state}"
        # A recurrent module's weights for a layer bring that layer's ops.
        module = paths.parent(path) if names.own.kinds.get(paths.parent(path)) in _RECURRENT else path
        yield Edit(path, verb, *phrases, parameters={side: parameters}, modules={side: [module]})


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
            subject, label = name if side == "new" else names.paths[name], f"{now(side == 'old')} tied"
            kind: ChangeKind = "tied" if side == "old" else "untied"
            yield Edit(subject, kind, f"{label} to {twin.name}", label=label, parameters={side: [name]})


def tie_edits(names: Names) -> Iterator[Edit]:
    yield from _ties(names, "old")
    yield from _ties(names.swapped(), "new")


def by_module(chosen: Sequence[str], index: paths.Index) -> dict[str, list[str]]:
    """The largest modules that hold only the chosen parameters of the index, each with its own."""
    modules = set(index.cover(chosen))
    return grouped((paths.nearest(name, modules), name) for name in chosen)


def ever_trainable(names: Names) -> paths.Index:
    """Of the parameters that both have. A module counts as a whole even if some of it was frozen all along."""
    own, other = names.own.parameters, names.other.parameters
    return paths.Index(name for name, twin in names.parameters.items() if own[name].trainable or other[twin].trainable)


def _module_edits(names: Names, kind: ChangeKind, phrases: dict[str, str], label: str = "") -> Iterator[Edit]:
    """`phrases` say what happened to each of some old parameters."""
    if not phrases:
        return
    backwards = names.swapped()
    index = ever_trainable(backwards)
    for phrase, chosen in grouped((phrase, names.parameters[name]) for name, phrase in phrases.items()).items():
        for module, new_names in by_module(chosen, index).items():
            old_names = [backwards.parameters[name] for name in new_names]
            yield Edit(module, kind, phrase, label=label, parameters={"old": old_names, "new": new_names})


def freezing_edits(names: Names) -> Iterator[Edit]:
    old, new = names.own.parameters, names.other.parameters
    changed = [name for name, twin in names.parameters.items() if old[name].trainable != new[twin].trainable]
    frozen = {name: "now frozen" for name in changed if old[name].trainable}
    unfrozen = {name: "no longer frozen" for name in changed if name not in frozen}
    yield from _module_edits(names, "frozen", frozen, gradient_label(gained=False))
    yield from _module_edits(names, "unfrozen", unfrozen, gradient_label(gained=True))


def _same_optimizers(names: Names, before: Sequence[str], after: Sequence[str]) -> dict[int, int]:
    """An optimizer's name has a number only beside others. So when one comes or goes, what they hold pairs them."""
    if len(before) == len(after):
        return {index: index for index in range(len(before)) if before[index] == after[index]}
    old, new = names.own.parameters, names.other.parameters
    shared = Counter(
        (a, b) for name, twin in names.parameters.items() for a in old[name].optimizers for b in new[twin].optimizers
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
    phrases = {}
    for name, twin in names.parameters.items():
        old, new = names.own.parameters[name], names.other.parameters[twin]
        if old.trainable == new.trainable and {same.get(index) for index in old.optimizers} != set(new.optimizers):
            held, holds = ", ".join(before[i] for i in old.optimizers), ", ".join(after[i] for i in new.optimizers)
            phrases[name] = f"optimizer {held or 'none'} → {holds or 'none'}"
    return _module_edits(names, "optimizer", phrases)


def _rename_phrase(names: Names, was: str, path: str) -> str:
    """Without the module's own path where possible, so that it is the same in each block."""
    old_home, (home, _, name) = paths.parent(was), path.rpartition(".")
    if names.paths.get(was) == home and not name.isdecimal():
        return f"now wrapped, as its {name}"
    if names.paths.get(old_home) == path:
        return "no longer wrapped"
    return f"renamed to {name if names.paths.get(old_home) == home else path}"


def rename_edits(names: Names) -> Iterator[Edit]:
    """What keeps its own name in another module is told together with all else that went there."""
    moved: dict[str, dict[str, list[str]]] = {}
    for (was, path), renamed in grouped((paths.stems(*both), both[1]) for both in names.renames.items()).items():
        home, _, name = path.rpartition(".")
        if name == was.rpartition(".")[2]:
            moved.setdefault(home, {})[was] = renamed
        else:
            yield Edit(was, "renamed", _rename_phrase(names, was, path), new_path=path, parameters={"new": renamed})
    for home, modules in moved.items():
        phrase, renamed = f"renamed, now under {home or 'the model'}", list(chain(*modules.values()))
        yield Edit(subject_text(modules), "renamed", phrase, new_path=home, parameters={"new": renamed})


def renumbering(names: Names) -> str:
    """Of parameters that have another name only because members of a list came or went."""
    moved = [(name, twin) for name, twin in names.parameters.items() if name != twin and name not in names.renames]
    return f"{plural(len(moved), 'parameter')} renumbered, such as {' → '.join(moved[0])}" if moved else ""


class _Resized(NamedTuple):
    name: str  # empty if it has none
    before: Shape | None
    after: Shape | None

    @property
    def sizes(self) -> list[str]:
        """Those that changed."""
        if self.before is None or self.after is None or len(self.before) != len(self.after):
            return []
        return [f"{a} → {b}" for a, b in zip(self.before, self.after) if a != b]


def _resizes(resized: Sequence[_Resized]) -> Iterator[tuple[str, list[int]]]:
    """One width that changed is one edit, however many parameters have it. Each phrase comes with its positions."""
    traits = [(at, shared) for at, one in enumerate(resized) for shared in ((one.before, one.after), *one.sizes)]
    for positions in sharing(range(len(resized)), traits):
        first, *rest = (resized[at] for at in positions)
        phrase = f"shape {shape_text(first.before)} → {shape_text(first.after)}"
        if rest:
            modules = paths.summary(paths.parent(one.name) or one.name for one in rest if one.name)
            phrase += f", and {plural(len(rest), 'more parameter')}" + (f" in {modules}" if modules else "")
        if others := [size for one in rest for size in one.sizes if size not in first.sizes]:
            phrase += f" (also {listing(others)})"
        yield phrase, positions


def resize_edits(names: Names) -> Iterator[Edit]:
    old, new = names.own.parameters, names.other.parameters
    both = (_Resized(twin, old[name].shape, new[twin].shape) for name, twin in names.parameters.items())
    resized = [one for one in both if one.before != one.after]
    for phrase, positions in _resizes(resized):
        members = [resized[at].name for at in positions]
        yield Edit(members[0], "shape", phrase, parameters={"new": members})


def unnamed_resize_edits(new: Unmatched) -> Iterator[Edit]:
    """Parameters that only their place in the graph identifies."""
    leaves, resized = [], []
    for leaf in (leaf for leaf in new.side.core.leaves if leaf in new.partner):
        was, twin = new.other.side.nodes[new.partner[leaf]], new.side.nodes[leaf]
        if was.kind == twin.kind == "parameter" and was.shape != twin.shape and not (was.name and twin.name):
            leaves.append(leaf)
            resized.append(_Resized("", was.shape, twin.shape))
    for phrase, positions in _resizes(resized):
        yield new.mark(Edit(new.pair.title, "shape", phrase), (leaves[at] for at in positions))
