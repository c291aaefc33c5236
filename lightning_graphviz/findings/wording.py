"""How findings name things."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property

from ..values import paths
from ..values.graph import Graph, Model
from ..values.measurements import Observed
from ..values.ops import op_name
from ..values.text import number_text, plural

_FEW_OPS = 4  # a longer list of suspects helps no one
OVERFLOW_ADVICE = "The numbers have grown too large: lower the learning rate, or clip the gradient."


class Modules:
    """A model's modules, indexed once so that no finding has to go through all of them."""

    def __init__(self, model: Model) -> None:
        self._parameters = model.parameters
        self.kinds = dict(model.modules)

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {parameter.name: position for position, parameter in enumerate(self._parameters)}

    @cached_property
    def _members(self) -> Counter[str]:
        """For each module, how many of its parameters and children are trainable or hold something that is."""
        return Counter(map(paths.parent, paths.with_ancestors(p.name for p in self._parameters if p.trainable)))

    def holding(self, names: Iterable[str]) -> list[str]:
        """The largest modules whose trainable parameters are all among these; else the parameters."""
        chosen = sorted(self._positions.keys() & set(names), key=self._positions.__getitem__)
        filled: Counter[str] = Counter()  # of each module's members, those that are wholly chosen
        for path in self.trainable(chosen):
            while path := paths.parent(path):
                filled[path] += 1
                if filled[path] < self._members[path]:
                    break
        holders = []
        for path in chosen:
            while (above := paths.parent(path)) and filled[above] == self._members[above]:
                path = above
            holders.append(path)
        return list(dict.fromkeys(holders))

    def trainable(self, names: Iterable[str]) -> list[str]:
        """Less those that are frozen, ignored or gone."""
        return [name for name in names if name in self._positions and self._parameters[self._positions[name]].trainable]

    def container_of(self, module: str) -> str | None:
        """The list or dict that has the module as a member, if any: members may be chosen by the data."""
        container, _, name = module.rpartition(".")
        kind = self.kinds.get(container, "")
        return container if container and (kind.endswith("Dict") or (name.isdigit() and kind != "Sequential")) else None


def op_text(graph: Graph, index: int) -> str:
    """`Sqrt in encoder.norm`."""
    node = graph.nodes[index]
    path = graph.call_of(node).path
    return op_name(node.name) + (f" in {path}" if path else "")


def are_few(graph: Graph, ops: Iterable[int]) -> bool:
    """The turns of a loop count as one."""
    return len({op_text(graph, op) for op in ops}) <= _FEW_OPS


def one_of(graph: Graph, ops: Iterable[int]) -> str:
    """`Sqrt`, or `Sqrt or Log in head`."""
    *others, last = dict.fromkeys(op_text(graph, op) for op in ops)
    return f"one of {', '.join(others)} or {last}" if others else last


def module_of(graph: Graph, index: int) -> list[str]:
    path = graph.call_of(graph.nodes[index]).path
    return [path] if path else []


def lead_up(observed: Observed) -> str:
    """A sentence on what came before a NaN, if anything did."""
    for growth in observed.episodes_of("grew"):
        factor, steps = growth.after / growth.before, plural((growth.until or 0) - growth.step, "step")
        return f" The gradient of {growth.names[0]} grew {times(factor)} in the last {steps}."
    return ""


def times(factor: float) -> str:
    return f"{number_text(factor, 2)} times" if factor < 1e9 else f"{factor:.0e} times"


def silent_since(subjects: Iterable[str], observed: Observed) -> int | None:
    """The step from which all that is silent in these modules has been, if they were trained before."""
    inside = set(subjects)
    steps = []
    for silence in observed.episodes_of("silent"):
        if not inside.isdisjoint(paths.with_ancestors(silence.names)):
            steps.append(silence.step)
    return max(steps, default=None)
