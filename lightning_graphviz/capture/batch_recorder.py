"""Records one training batch into a Capture that is not yet judged: a graph for each loss, and the model."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from ..values.base import Size
from ..values.flat_settings import by_module
from ..values.graph import Capture, Graph, Model, has_nan
from ..values.loss_names import loss_names
from ..values.measurements import BatchEntry, Columns, Forward, Loop, Observed, Trouble
from ..values.opaque import Opaque, limits_of, opaque
from ..values.settings import Settings
from ..values.text import plural
from .containers import describe_batch
from .cuts import called_without_ops, find_cuts, module_calls
from .events import Backward, Batch, Loss, Training
from .inventory import Inventory
from .leaks import LeakCheck
from .ledger import PassRow
from .loss_recorder import LossRecorder
from .membership import Membership
from .numbers_recorder import NumbersRecorder
from .optimizers import optimizers_by_tensor
from .settings.reader import SettingsReader
from .tape import Tape
from .terms.later import KnownTerms

MOST_GRAPHS = 16  # each costs a walk, files and pictures; more are the turns of an inner loop


class Recorded(NamedTuple):
    """A capture, with what the next batches may add to it."""

    capture: Capture
    rows: tuple[PassRow | None, ...] = ()  # of its last graphs, in the ledger
    leaks: LeakCheck | None = None
    membership: Membership | None = None
    known_terms: tuple[KnownTerms | None, ...] = ()  # as `rows`


def _trainable(inventory: Inventory) -> set[str]:
    return {name for name, parameter in inventory.named().items() if parameter.requires_grad}


def _touches_model(graph: Graph) -> bool:
    return any(node.hides or (node.kind == "parameter" and node.name) for node in graph.nodes)


class BatchRecorder:
    """Takes a batch's events, until `finish` or `close`."""

    def __init__(
        self,
        training: Callable[[], Training],
        batch: Batch,
        max_nodes: int | None,
        settings: SettingsReader,
        numbers: NumbersRecorder | None,
    ) -> None:
        """`numbers` gets those of each pass."""
        self._numbers = numbers
        self._training, self._batch, self._max_nodes, self._settings_reader = training, batch, max_nodes, settings
        self._inventory = Inventory(training().model)
        self._trainable_at_start = _trainable(self._inventory)
        self._trainable_in_passes: list[set[str]] = []
        self._losses: dict[LossRecorder, PassRow | None] = {}
        self._running: list[LossRecorder] = []
        self._leaks = LeakCheck(self._inventory, max_nodes)
        self._tape: Tape | None = None  # if it has the forward pass of every loss
        self._tape_end = 0  # at the last backward pass
        self._has_announced_loss = self._is_half = False
        self._uncaptured_passes = 0
        self._scale: float | None = None  # of the gradient scaler
        self._settings: Settings | None = None  # as they were at the first backward pass
        self._entries: tuple[BatchEntry, ...] = ()

    @property
    def is_in_pass(self) -> bool:
        return bool(self._running)

    @property
    def is_taped(self) -> bool:
        return self._tape is not None

    @property
    def has_nan(self) -> bool:
        """One that no scaler will skip."""
        return has_nan([recorder.graph for recorder in self._losses], scaled=self._scale is not None)

    def backward_begins(self, backward: Backward, tape: Tape | None, row: PassRow | None) -> None:
        training = self._training()
        self.close()
        self._losses = {recorder: row for recorder, row in self._losses.items() if recorder.has_ended}
        self._leaks.backward_begins(backward)
        if self._losses and self._has_announced_loss and training.one_loss:
            return
        if len(self._losses) >= MOST_GRAPHS:
            self._uncaptured_passes += 1
            return
        is_first, self._inventory = not self._losses, Inventory(training.model)

        def data() -> object:
            return tape.keywords if tape and self._batch.is_in_keywords else self._batch.data()

        for loss in backward.losses():
            recorder = LossRecorder(
                loss, self._inventory, tape, self._max_nodes, with_numbers=self._numbers is not None
            )
            if self._is_of_model(recorder, backward, training) and not self._is_rerun(recorder.graph, training):
                self._losses[recorder] = row
                self._add(recorder, loss, training, data)
        if self._running:
            self._is_half |= bool(tape and tape.crossings and tape.crossings.has_half)
            self._has_announced_loss |= backward.announced
            self._trainable_in_passes.append(_trainable(self._inventory))
            self._settings = self._settings or self._settings_reader.read(training, self._inventory)
            self._entries = self._entries or describe_batch(data())
            if is_first or self._tape:  # it must have seen the earlier passes too
                self._tape, self._tape_end = tape, tape.end if tape else 0
            if backward.scale is not None:
                self._scale = max(float(backward.scale), self._scale or 0)

    def _is_of_model(self, recorder: LossRecorder, backward: Backward, training: Training) -> bool:
        """Also if it trains only a tensor of an optimizer's, or works on a model's outputs that were cut off."""
        if backward.announced or _touches_model(recorder.graph):
            return True
        held = optimizers_by_tensor(training.optimizers or ())
        bare = (leaf for at, leaf in recorder.unowned_leaves.items() if recorder.graph.nodes[at].kind == "leaf")
        return any(id(leaf) in held for leaf in bare) or any(t.nodes and t.cut for t in recorder.graph.terms)

    def _is_rerun(self, graph: Graph, training: Training) -> bool:
        return training.reruns_closure and any(other.graph.fingerprint == graph.fingerprint for other in self._losses)

    def _add(self, recorder: LossRecorder, loss: Loss, training: Training, data: Callable[[], object]) -> None:
        self._running.append(recorder)
        self._leaks.mark(recorder.accumulators.values())
        recorder.look_at_values(loss, self._inventory, data)
        recorder.probe(self._inventory, sees_gradients=not training.hidden_because)

    def backward_ends(self) -> None:
        for recorder in self._running:
            recorder.backward_ends(self._inventory, joint=len(self._running) > 1)
        if self._numbers and self._running and (measured := self._running[0].numbers):
            graph, index = self._running[0].graph, list(self._losses).index(self._running[0])
            is_half = self._is_half or any("float16" in dtype for node in graph.nodes for dtype in node.dtypes)
            self._numbers.pass_ended(replace(measured, graph=index), is_coarse=is_half)
        self._running = []

    def close(self) -> None:
        """Remove every hook, and let go of every graph."""
        while self._running:
            self._running.pop().close()

    def finish(self, *, with_failed: bool) -> Recorded | None:
        """None if the batch had no backward pass. One that failed counts only if its error ends the run."""
        self.close()
        self._losses = {recorder: row for recorder, row in self._losses.items() if with_failed or recorder.has_ended}
        if not self._losses:
            return None
        training, model = self._training(), self._model()
        graphs = self._graphs(model)
        reached, nonzero = _reached(graphs)
        trainable = [parameter.name for parameter in model.parameters if parameter.trainable]
        always_trainable = set.intersection(*self._trainable_in_passes)
        columns = Columns(
            unreached=tuple(name for name in trainable if name not in reached),
            only_zeros=() if training.hidden_because else tuple(n for n in trainable if n in reached - nonzero),
            switched_off=tuple(name for name in trainable if name not in always_trainable),
        )
        loop = Loop(
            hidden=bool(training.hidden_because),
            ddp="will fail" if training.ddp_needs_all else "",
            scale=self._scale,
            batch_size=training.batch_size(),
        )
        trouble = Trouble(cut_short=not all(recorder.has_ended for recorder in self._losses))
        forward = self._forward(model, with_calls=bool(columns.unreached))
        observed = Observed(forward=forward, loop=loop, trouble=trouble, parameters=columns)
        capture = Capture(graphs, model, limits=self._limits(training), observed=observed)
        leaves = [recorder.unowned_leaves for recorder in self._losses]
        membership = Membership(self._inventory, leaves, reached, self._settings_reader)
        rows, terms = tuple(self._losses.values()), tuple(recorder.known_terms for recorder in self._losses)
        return Recorded(membership.apply(capture, training), rows, self._leaks, membership, terms)

    def _model(self) -> Model:
        """A parameter that a hook freezes as the batch begins is frozen. One that is toggled off for a while is not."""
        graphs = [recorder.graph for recorder in self._losses]
        trainable = {node.name for graph in graphs for node in graph.nodes if node.kind == "parameter"}
        trainable.update(*self._trainable_in_passes, self._trainable_at_start & _trainable(self._inventory))
        largest = _largest_gradients(graphs)
        parameters = tuple(
            replace(parameter, trainable=parameter.name in trainable, gradient=largest.get(parameter.name))
            for parameter in graphs[-1].model.parameters
        )
        return replace(graphs[-1].model, parameters=parameters, settings=self._settings)

    def _graphs(self, model: Model) -> tuple[Graph, ...]:
        graphs = [recorder.graph for recorder in self._losses]
        if any(map(_touches_model, graphs)):
            graphs = [graph if _touches_model(graph) else _passed_on(graph) for graph in graphs]
        return tuple(replace(graph, name=name, model=model) for graph, name in zip(graphs, loss_names(graphs)))

    def _forward(self, model: Model, *, with_calls: bool) -> Forward:
        forward = Forward(self._entries)
        if self._tape is None:
            return forward
        ops, inventory = self._tape.between(0, self._tape_end), self._inventory
        in_eval = {path for path, module in by_module(model).items() if not module.training}
        if dropouts := {path for path, rate in inventory.dropout_rates().items() if rate and path in in_eval}:
            forward = replace(forward, dropouts_in_eval=called_without_ops(dropouts, ops, inventory))
        if not with_calls:
            return forward
        calls = [call for call in self._tape.calls if call.first < self._tape_end]
        cuts = find_cuts(ops, set().union(*(recorder.taped for recorder in self._losses)), inventory)
        return replace(forward, calls=tuple(module_calls(calls, inventory)), cuts=cuts)

    def _limits(self, training: Training) -> tuple[str, ...]:
        limits = [recorder.caveat for recorder in self._losses]
        if self._uncaptured_passes:
            passes = plural(self._uncaptured_passes, "more backward pass", "more backward passes")
            limits.append(f"The batch had {passes}, not captured.")
        if training.hidden_because:
            limits.append(f"{training.hidden_because}, so findings about gradients, optimizers and ownership are off.")
        limits += (limit for recorder in self._losses for limit in limits_of(recorder.graph))
        return tuple(dict.fromkeys(filter(None, limits)))


def _passed_on(graph: Graph) -> Graph:
    """A loss on outputs that were cut off is not dead if other passes of its batch take its gradient on from there."""
    return replace(graph, terms=tuple(replace(term, cut=None) if term.nodes else term for term in graph.terms))


def _gradients(graphs: list[Graph] | tuple[Graph, ...]) -> Iterator[tuple[str, Size]]:
    for graph in graphs:
        for gradient in graph.measured.gradients if graph.measured else ():
            yield gradient.parameter, gradient.norm


def _largest_gradients(graphs: list[Graph]) -> dict[str, Size]:
    largest: dict[str, Size] = {}
    for name, new in _gradients(graphs):
        old = largest.get(name, 0.0)
        largest[name] = "non-finite" if isinstance(old, str) or isinstance(new, str) else max(old, new)
    return largest


def _reached(graphs: tuple[Graph, ...]) -> tuple[set[str], set[str]]:
    """The parameters that a loss reached, and those that it gave more than zeros."""
    reached = {name for name, _ in _gradients(graphs)}
    for graph in graphs:
        # Compiled code is linked to all its parameters, also to those that it sends no gradient.
        sources = {source for node in graph.nodes if opaque(node) is not Opaque.COMPILED for source in node.inputs}
        reached.update(node.name for at, node in enumerate(graph.nodes) if node.kind == "parameter" and at in sources)
    return reached, {name for name, size in _gradients(graphs) if size != 0}
