"""The edges of a core, the other way round."""

from collections import defaultdict

from ..values.fingerprint import Core


class Consumers(dict[int, list[int]]):
    """The nodes that take each node, once for each edge.

    Most nodes have one, and few are asked about. So a node's list is made only when it is looked up.
    """

    def __init__(self, core: Core) -> None:
        first: list[int | None] = [None] * len(core.nodes)
        later: defaultdict[int, list[int]] = defaultdict(list)
        for index, sources in core.sources.items():
            for source in sources:
                if source is None:
                    continue
                if first[source] is None:
                    first[source] = index
                else:
                    later[source].append(index)
        self._first, self._later = first, later

    def __missing__(self, index: int) -> list[int]:
        first = self._first[index]
        self[index] = [] if first is None else [first, *self._later[index]]
        return self[index]
