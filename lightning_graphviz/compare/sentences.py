"""Says what happened in each region where two graphs differ."""

from collections import Counter
from collections.abc import Iterator

from ..values import paths
from ..values.text import listing
from .changes import ChangeKind, Edit
from .pair import Pair, Region
from .side import Side

Words = tuple[ChangeKind, str]


def region_edits(pair: Pair) -> Iterator[Edit]:
    for region in (_untold(pair, region) for region in pair.regions()):
        if region == Region():
            continue
        takers = [pair.pairs[a] for a in region.rewired]
        places = [*map(pair.old_path, region.removed), *map(pair.new.path, region.added)]
        subject = paths.common(places or map(pair.new.path, takers)) or pair.title
        kind, text = _loop(pair, region) or _detach(pair, region) or _ops(pair, region)
        yield Edit(kind, subject, f": {text}", pair.spots(region.removed, region.added) or pair.spots([], takers))


def _untold(pair: Pair, region: Region) -> Region:
    """Where named parameters come or go, the sentence about them tells of their side's ops too."""
    sides = (pair.old, region.removed), (pair.new, region.added)
    old_told, new_told = (any(side.labels[i] == "leaf" and side.nodes[i].name for i in nodes) for side, nodes in sides)
    if not pair.named or not (old_told or new_told):
        return region
    removed, added = ([i for i in nodes if not side.is_lone_add(i)] for side, nodes in sides)
    return Region([] if old_told else removed, [] if new_told else added)


def _loop(pair: Pair, region: Region) -> Words | None:
    """Is the region whole turns of a loop that both sides have?"""
    side, nodes = (pair.new, region.added) if region.added else (pair.old, region.removed)
    if (region.removed and region.added) or len(nodes) < 2:
        return None
    loops = Counter(map(side.loops.get, nodes))
    loop, inside = loops.most_common(1)[0]
    if loop is None or loops[None] > loop.period or inside < loop.period - 1:
        return None
    more, longer = round(inside / loop.period), round((loop.stop - loop.start) / loop.period)
    module = max(counts := Counter(map(side.path, nodes)), key=counts.__getitem__)
    fewer_calls, more_calls = sorted(one.times_called[module] for one in (pair.old, pair.new))
    if pair.old.recorded and pair.new.recorded and more_calls - fewer_calls == more:
        longer = more_calls  # surer than the count of turns, of which the first may look different
    was, now = (longer - more, longer) if region.added else (longer, longer - more)
    return ("loop", f"the loop runs {was:,} → {now:,} times") if longer > more else None


def _detach(pair: Pair, region: Region) -> Words | None:
    """Do ops take as many arguments as before, of which more or fewer carry a gradient?"""
    old, new, pairs = pair.old, pair.new, [(a, pair.pairs[a]) for a in region.rewired]
    gain = sum(len(new.edges[b]) - len(old.edges[a]) for a, b in pairs)
    if not gain or (region.removed if gain > 0 else region.added):
        return None
    if any(len(old.core.wires[a]) != len(new.core.wires[b]) for a, b in pairs):
        return None
    side, state = (new, "no longer") if gain > 0 else (old, "now")
    inputs = (pair.rewired[a].gained if gain > 0 else pair.rewired[a].lost for a in region.rewired)
    sources = listing(side.title(source) for changed in inputs for source in changed)
    return "rewired", f"the input of {listing(map(old.title, region.rewired))} from {sources} is {state} detached"


def _ops(pair: Pair, region: Region) -> Words:
    was, now = _titles(pair.old, region.removed), _titles(pair.new, region.added)
    if was and now:
        return "replaced", f"{was} → {now}"
    if not was and not now:
        takers = listing(map(pair.old.title, region.rewired))
        return "rewired", f"{takers} takes other inputs, or the same in another order"
    side, nodes = (pair.old, region.removed) if was else (pair.new, region.added)
    kind: ChangeKind = "removed" if was else "added"
    if all(_is_skip(side, index) for index in nodes):
        return kind, f"skip connection {'lost' if was else 'added'} ({was or now} {kind})"
    last = nodes[-1]
    if side.labels[last] in ("Add", "Sub") and len(side.inputs[last]) == 2 and side.nodes[last].shape == ():
        return kind, f"loss term {'dropped' if was else 'added'} ({was or now})"
    return kind, f"{was or now} {kind}"


def _is_skip(side: Side, index: int) -> bool:
    """Does it add a tensor to something computed from that tensor?"""
    if side.labels[index] != "Add" or len(side.inputs[index]) != 2:
        return False
    return side.feeds(*sorted(source for source, _ in side.inputs[index]))


def _titles(side: Side, nodes: list[int]) -> str:
    """`Gelu`, or `Dropout` for a whole module whose ops would say less, or `Mul ×3, Add`."""
    graph = side.graph
    ops = Counter(graph.nodes[index].call for index in nodes if side.nodes[index].kind == "op")
    titles: dict[object, str] = {}
    for index in nodes:
        call = graph.nodes[index].call
        whole = call and graph.calls[call].kind and side.recorded and ops[call] == side.ops_of_call[call]
        if (
            whole
            and side.labels[index] != "Add"
            and (ops[call] > 1 or side.labels[index] == "Mul")
            and call not in side.callers
        ):
            titles["call", call] = graph.calls[call].kind
        else:
            titles[index] = side.title(index)
    counts = Counter(titles.values())
    return listing((title if count == 1 else f"{title} ×{count:,}" for title, count in counts.items()), 6)
