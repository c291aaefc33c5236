"""Tells a stack of layers, which all should run, from a set of experts, of which the data chooses some."""

from collections import Counter
from collections.abc import Set
from heapq import heappop, heappush

from ..values import paths
from ..values.graph import Graph


def _member_ops(graph: Graph, containers: Set[str]) -> dict[str, dict[int, str]]:
    """For each container whose members run at most once, the ops inside it and the member that has each."""
    calls = Counter(call.path for call in graph.calls)
    looping = {paths.parent(path) for path, count in calls.items() if count > 1}
    memberships = {
        path: [
            (step, paths.relative(path, step).partition(".")[0])
            for step in paths.lineage(path)
            if step in containers and step not in looping
        ]
        for path in calls
    }
    ops: dict[str, dict[int, str]] = {}
    for index, node in enumerate(graph.nodes):
        for container, member in memberships[graph.call_of(node).path] if node.kind == "op" else ():
            ops.setdefault(container, {})[index] = member
    return ops


def _feeds_another(member_of: dict[int, str], consumers: list[list[int]]) -> bool:
    """Follows the members' outputs only as far as the container's last op, as there may be many containers."""
    last = max(member_of)
    fed_by: dict[int, set[str]] = {index: set() for index in member_of}
    waiting = sorted(member_of)
    while waiting:
        index = heappop(waiting)
        member = member_of.get(index) or max(fed_by[index], default="")
        if index in member_of and fed_by[index] - {member}:
            return True
        for consumer in consumers[index]:
            if consumer > last:
                break
            if consumer not in fed_by:
                heappush(waiting, consumer)
            fed_by.setdefault(consumer, set()).add(member)
    return False


def stacks(graph: Graph, containers: Set[str]) -> set[str]:
    """The containers in which one member feeds another, each running once."""
    ops = _member_ops(graph, containers) if containers else {}
    consumers = graph.consumers() if ops else []
    return {container for container, member_of in ops.items() if _feeds_another(member_of, consumers)}
