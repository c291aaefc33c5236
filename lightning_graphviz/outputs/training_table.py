"""What trains what: which loss reaches which module, and which optimizer updates it."""

from itertools import islice
from typing import NamedTuple

from ..values import paths
from ..values.base import numel
from ..values.graph import Capture, Graph, Model, Parameter
from ..values.text import params_text

TRAINING_HEADER = ("modules", "size", "reached by", "updated by")
NOT_UPDATED = "reached, not updated by this loss"
_MOST_ROWS = 40  # about a screenful
_MOST_MODULES = 8  # named in one row, so that the table stays narrow


class Row(NamedTuple):
    """Modules that the same losses reach and the same optimizers update."""

    modules: str
    size: str
    losses: str
    optimizers: str


class _Training(NamedTuple):
    """A row's last two cells."""

    losses: str
    optimizers: str


class _Reacher(NamedTuple):
    """A loss that reaches a parameter."""

    loss: str
    updates: bool  # unless its gradient was seen to be discarded

    def __str__(self) -> str:
        return self.loss if self.updates else f"{self.loss} ({NOT_UPDATED})"


def discarded_parameters(graph: Graph) -> set[str]:
    return set(graph.measured.discarded if graph.measured else ())


def reached_parameters(graph: Graph) -> set[str]:
    """The parameters in the graph, and the trainable ones of modules that ran inside an opaque op."""
    reached = {node.name for node in graph.nodes if node.kind == "parameter"}
    if hidden := {path for node in graph.nodes for path in node.hides}:
        trainable = (parameter.name for parameter in graph.model.parameters if parameter.trainable)
        reached.update(name for name in trainable if not hidden.isdisjoint(paths.lineage(name)))
    return reached


def _training_of(parameter: Parameter, losses: list[_Reacher], model: Model) -> _Training:
    reached_by = ", ".join(map(str, losses)) or ("none" if parameter.trainable else "frozen")
    if model.optimizers is None:
        return _Training(reached_by, "unknown" if losses or parameter.trainable else "none")
    holders = ", ".join(model.optimizers[index] for index in parameter.optimizers)
    if holders and not any(
        loss.updates for loss in losses
    ):  # an optimizer passes over a parameter that has no gradient
        return _Training(reached_by, f"none (held by {holders})")
    return _Training(reached_by, holders or "none")


def _groups(capture: Capture) -> dict[_Training, list[Parameter]]:
    """The parameters, by the losses that reach them and the optimizers that update them."""
    model = capture.model
    reached_by: dict[str, list[_Reacher]] = {}
    for graph in capture.graphs:
        discarded = discarded_parameters(graph)
        for name in reached_parameters(graph):
            reached_by.setdefault(name, []).append(_Reacher(graph.name, updates=name not in discarded))
    measured = any(parameter.gradient is not None for parameter in model.parameters)
    groups: dict[_Training, list[Parameter]] = {}
    for parameter in model.parameters:
        # Compiled code is linked also to parameters that it sends no gradient.
        losses = [] if measured and parameter.gradient is None else reached_by.get(parameter.name, [])
        groups.setdefault(_training_of(parameter, losses, model), []).append(parameter)
    return groups


def training_table(capture: Capture) -> list[Row]:
    groups = _groups(capture)
    index = paths.Index(p.name for p in capture.model.parameters)
    rows = []
    for training, members in islice(groups.items(), _MOST_ROWS):
        modules = paths.summary(index.cover([p.name for p in members]), _MOST_MODULES)
        size = params_text(sum(numel(p.shape) for p in members))
        rows.append(Row(modules, size, training.losses, training.optimizers))
    if len(groups) > _MOST_ROWS:
        rows.append(Row(f"{len(groups) - _MOST_ROWS} more rows", "", "", ""))
    return rows
