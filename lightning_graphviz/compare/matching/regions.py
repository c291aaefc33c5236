"""Opens compiled and checkpointed code for a comparison, wherever both sides can be seen in the same way."""

from msgspec.structs import replace

from ...values.graph import Graph
from ...values.nodes import Region
from ...values.opaque import Opaque, opaque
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
    own, theirs = _is_recovered(graph), _is_recovered(other)
    opened = []
    for region in graph.regions:
        node = graph.nodes[region.node]
        why, module = opaque(node), graph.call_of(node).path
        if own.get((why, module)) and theirs.get((why, names.paths.get(module)), why is Opaque.CHECKPOINTED):
            opened.append(_for_any_backend(region) if why is Opaque.COMPILED else region)
    return splice(replace(graph, regions=tuple(opened))).graph if opened else graph


def _for_any_backend(region: Region) -> Region:
    nodes = (replace(node, attrs=()) if op_name(node.name) in _RESPELLED else node for node in region.nodes)
    return replace(region, nodes=tuple(nodes))


def _is_recovered(graph: Graph) -> dict[tuple[Opaque | None, str | None], bool]:
    """For each way of hiding ops, and each module that does so: are all those ops known?"""
    regions = {region.node for region in graph.regions}
    recovered: dict[tuple[Opaque | None, str | None], bool] = {}
    for index, node in enumerate(graph.nodes):
        if why := opaque(node):
            place = why, graph.call_of(node).path
            recovered[place] = recovered.get(place, True) and index in regions
    return recovered
