"""Opens compiled and checkpointed code for a comparison, wherever both sides can be seen in the same way."""

from msgspec.structs import replace

from ...values import paths
from ...values.graph import Graph
from ...values.nodes import Region
from ...values.opaque import Opaque, opaque, opaque_ops
from ...values.ops import op_name
from ...values.regions import splice
from .names import Names

_RESPELLED = ("Transpose", "Permute", "Slice")  # each backend has its own numbers for them


def with_open_regions(graph: Graph, other: Graph, names: Names) -> Graph:
    """`names` lead from `graph` to `other`.

    A checkpoint's ops are autograd's own, and compare with any. Those of compiled code are read from its backward
    graph, and compare only with others that were read so.
    """
    if not graph.regions or not other.exact:
        return graph
    own_unknown, their_unknown = _Hosts(graph, recovered=False), _Hosts(other, recovered=False)
    their_known = _Hosts(other, recovered=True)
    opened = []
    for region in graph.regions:
        node = graph.nodes[region.node]
        why, module = opaque(node), graph.call_of(node).path
        twin = names.paths.get(module, module)
        if own_unknown.overlap(why, module) or their_unknown.overlap(why, twin):
            continue
        if why is not Opaque.COMPILED:
            opened.append(region)
        elif their_known.overlap(why, twin):
            opened.append(_for_any_backend(region))
    return splice(replace(graph, regions=tuple(opened))).graph if opened else graph


def _for_any_backend(region: Region) -> Region:
    nodes = (replace(node, attrs=()) if op_name(node.name) in _RESPELLED else node for node in region.nodes)
    return replace(region, nodes=tuple(nodes))


class _Hosts:
    """The modules that run a graph's opaque ops: those that were `recovered`, or else the others."""

    def __init__(self, graph: Graph, *, recovered: bool) -> None:
        regions = {region.node for region in graph.regions}
        ops = ((why, graph.nodes[index]) for index, why in opaque_ops(graph) if (index in regions) == recovered)
        self._hosts = {(why, graph.call_of(node).path) for why, node in ops}
        self._around = {(why, step) for why, host in self._hosts for step in (*paths.lineage(host), "")}

    def overlap(self, why: Opaque | None, module: str) -> bool:
        """Is code hidden in that way in the module, or around it?"""
        return (why, module) in self._around or any((why, step) in self._hosts for step in (*paths.lineage(module), ""))
