"""How findings name things."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from ..values import paths
from ..values.graph import Graph, Model, Parameter
from ..values.ops import op_name


class Modules:
    """A model's modules, indexed once so that no finding has to go through all of them."""

    def __init__(self, model: Model) -> None:
        self._parameters = model.parameters
        self.kinds = dict(model.modules)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {parameter.name: position for position, parameter in enumerate(self._parameters)}

    @cached_property
    def _trainable(self) -> Counter[str]:
        return _count_trainable(self._parameters)

    def holding(self, names: Iterable[str]) -> list[str]:
        """The largest modules whose trainable parameters are all among these; else the parameters."""
        chosen = [self._parameters[position] for position in sorted({self._positions[name] for name in names})]
        counts = _count_trainable(chosen)
        whole = ([s for s in paths.lineage(p.name) if counts[s] == self._trainable[s]] or [p.name] for p in chosen)
        return list(dict.fromkeys(steps[-1] for steps in whole))

    def container_of(self, module: str) -> str | None:
        """The list or dict that has the module as a member, if any: members may be chosen by the data."""
        container, _, name = module.rpartition(".")
        kind = self.kinds.get(container, "")
        return container if container and (kind.endswith("Dict") or (name.isdigit() and kind != "Sequential")) else None


def _count_trainable(parameters: Iterable[Parameter]) -> Counter[str]:
    """How many trainable parameters each path holds."""
    return Counter(step for p in parameters if p.trainable for step in paths.lineage(p.name))


def op_text(graph: Graph, index: int) -> str:
    """`Sqrt in encoder.norm (model.py:12)`."""
    node = graph.nodes[index]
    path = graph.call_of(node).path
    return op_name(node.name) + (f" in {path}" if path else "") + (f" ({node.source})" if node.source else "")


def module_of(graph: Graph, index: int) -> list[str]:
    path = graph.call_of(graph.nodes[index]).path
    return [path] if path else []
