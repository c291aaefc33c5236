"""Which of a loss's gradients are cleared before their optimizer steps, as an actor's loss leaves a critic's."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace
from torch import Tensor

from ...values.graph import Graph
from ..events import Backward, Optimizer, Training
from ..norms import gradient_of, norms_of, read_norms
from ..private import stamp_of
from . import Observer
from .optimizers import parameters_of

# Telling zeros from a gradient waits for the device. Most loops clear in the captured batch or at the top of the next.
_BATCHES_WITH_READS = 2


@dataclass
class _Fate:
    """What has become of one loss's gradients. Parameters go by name."""

    waiting: set[str] = field(default_factory=set)  # still in `.grad`
    zeros: set[str] = field(default_factory=set)  # from the start, so finding zeros later proves nothing
    cleared: set[str] = field(default_factory=set)
    is_used: bool = False  # some optimizer has stepped on a part of them


def _with_discarded(graph: Graph, discarded: tuple[str, ...]) -> Graph:
    if graph.measured is None or graph.measured.discarded == discarded:
        return graph
    return replace(graph, measured=replace(graph.measured, discarded=discarded))


class DiscardObserver(Observer):
    """Looks at `.grad` before each backward pass, and hears of each step. Whichever comes first decides."""

    def __init__(self) -> None:
        self._fates: list[_Fate] = []  # one for each recorded loss
        self._parameters: dict[str, Tensor] = {}  # that those losses gave a gradient
        self._stamps: dict[str, tuple[int, int]] = {}  # of their gradients, as the last pass left them
        self._stepped: set[str] = set()  # whose optimizer was seen to step
        self._edited: set[str] = set()  # whose gradient was written to between a pass and a step
        self._may_skip_steps = False
        self._batches = 0  # that have ended

    def add_loss(self) -> None:
        """Nothing is said of it unless its pass ends."""
        self._fates.append(_Fate())

    def loss_ends(self, position: int, graph: Graph, parameters: Mapping[str, Tensor], training: Training) -> None:
        """Start to follow the gradients that it has left."""
        if graph.measured is None or training.one_loss or training.reruns_closure:
            return  # an optimizer that runs a closure uses gradients, and clears them, within one step
        norms = {gradient.parameter: gradient.norm for gradient in graph.measured.gradients}
        if self._may_skip_steps and "non-finite" in norms.values():
            return  # the scaler throws these away, which tells nothing of the loop
        names = {name for name in norms if gradient_of(parameters[name]) is not None}
        if graph.measured.joint:  # the figures are also of the pass's other losses
            names &= {node.name for node in graph.nodes if node.kind == "parameter"}
        self._fates[position] = _Fate(waiting=names, zeros={name for name in names if norms[name] == 0})
        self._parameters.update({name: parameters[name] for name in names})

    def _gradients(self) -> dict[str, Tensor]:
        """Also of parameters that are toggled off, as those keep their gradients."""
        return {name: parameter.grad for name, parameter in self._parameters.items() if parameter.grad is not None}

    def backward_begins(self, backward: Backward) -> None:
        self._may_skip_steps |= backward.scaler is not None
        waiting = {name for fate in self._fates for name in fate.waiting}
        gradients = {name: gradient for name, gradient in self._gradients().items() if name in waiting}
        removed, zeroed = waiting - gradients.keys(), self._find_zeros(gradients)
        for fate in self._fates:
            fate.cleared |= fate.waiting & (removed | (zeroed - fate.zeros))
            fate.waiting -= fate.cleared

    def _find_zeros(self, gradients: Mapping[str, Tensor]) -> set[str]:
        """By their values: clipping changes a gradient's stamp too, and zeroing through `.data` does not."""
        if self._batches >= _BATCHES_WITH_READS:
            return set()
        norms = read_norms({name: norms_of(gradient) for name, gradient in gradients.items()})
        return {name for name, norm in norms.items() if norm == 0}

    def backward_ends(self) -> None:
        self._stamps = {name: stamp_of(gradient) for name, gradient in self._gradients().items()}

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        held = set(map(id, parameters_of(optimizer)))
        names = {name for name, parameter in self._parameters.items() if id(parameter) in held}
        changed = {name for name, gradient in self._gradients().items() if stamp_of(gradient) != self._stamps.get(name)}
        self._stepped |= names
        self._edited |= names & changed
        for fate in self._fates:
            fate.is_used |= not fate.waiting.isdisjoint(names)
            fate.waiting -= names

    def batch_ends(self) -> None:
        self._batches += 1

    def _discarded(self, fate: _Fate) -> tuple[str, ...]:
        # A loss that seems to update nothing may have had its step skipped, or its gradients set aside and put back.
        if not fate.is_used and (self._may_skip_steps or not self._edited.isdisjoint(fate.cleared)):
            return ()
        # Where no step was ever seen, the update may be made by hand or between batches.
        return tuple(sorted(fate.cleared & self._stepped))

    def amend(self, graphs: tuple[Graph, ...]) -> tuple[Graph, ...]:
        if not any(fate.is_used for fate in self._fates):
            return graphs  # a batch that no step uses, such as a trial, tells nothing of the batches that train
        earlier_graphs = len(graphs) - len(self._fates)  # a capture that began in mid-batch has those first
        recorded = map(_with_discarded, graphs[earlier_graphs:], map(self._discarded, self._fates))
        return (*graphs[:earlier_graphs], *recorded)
