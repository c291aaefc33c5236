"""A capture whose findings wait for more batches."""

from collections.abc import Callable

from msgspec.structs import replace

from ..capture import constants
from ..capture.attendance import Attendance
from ..capture.batch_recorder import Recorded
from ..capture.events import Backward, Training
from ..capture.ledger import Ledger, StepRow
from ..findings import judge
from ..values.graph import Capture, Finding, Graph
from ..values.measurements import THE_LOSS, Episode, Observed
from .gradient_use import Fate, fate_of

ENOUGH_BATCHES = 12  # a head that runs every few batches has run by then
MOST_BATCHES = 256  # while no optimizer has stepped, as under long accumulation
_UNUSED = "No optimizer step used this batch's gradients, so whether the model trains in eval mode is not judged."


def has_overflowed(capture: Capture) -> bool:
    return capture.is_scaled and any(parameter.gradient == "non-finite" for parameter in capture.model.parameters)


def _with_error(observed: Observed, error: BaseException) -> Observed:
    """What the error that ended training proves."""
    text = str(error)
    if "through the graph a second time" in text or "modified by an inplace operation" in text:
        reran = any(holder.name == THE_LOSS for holder in observed.holders)
        return replace(observed, trouble=replace(observed.trouble, reran_old_graph=reran))
    if "not used in producing" in text or "Expected to have finished reduction" in text:
        return replace(observed, loop=replace(observed.loop, ddp="failed"))
    return observed


def _with_reach(observed: Observed, ledger: Ledger, *, is_open: bool) -> Observed:
    """A parameter that other batches train is no fault of this one."""
    columns, reached, nonzero = observed.parameters, ledger.reached, ledger.nonzero
    if not columns.unreached and not columns.only_zeros:
        return observed
    unreached = tuple(name for name in columns.unreached if not reached.is_current(name))
    newly_reached = filter(reached.is_current, columns.unreached) if is_open else ()
    only_zeros = tuple(name for name in (*columns.only_zeros, *newly_reached) if not nonzero.is_current(name))
    observed = replace(observed, parameters=replace(columns, unreached=unreached, only_zeros=only_zeros))
    return observed.with_episodes(["silent"], [*_silences(unreached, reached), *_silences(only_zeros, nonzero)])


def _silences(names: tuple[str, ...], column: Attendance) -> list[Episode]:
    """Of those that were trained before."""
    by_step: dict[int, list[str]] = {}
    for name in names:
        if name in column.accounts:
            by_step.setdefault(column.accounts[name].since_step, []).append(name)
    return [Episode("silent", tuple(silent), step) for step, silent in by_step.items()]


class PendingCapture:
    """It looks at each batch until it is `closed`. After that, only the ledger's totals change its findings."""

    def __init__(self, recorded: Recorded, training: Callable[[], Training], max_nodes: int | None) -> None:
        self.capture, self._rows, self._leaks, self._membership, _ = recorded
        self.closed = False
        self.doubts: tuple[Finding, ...] = ()  # the warnings that wait to be confirmed
        self._training = training
        own_graphs = self.capture.graphs[len(self.capture.graphs) - len(self._rows) :]  # the others are borrowed
        self._constants = [constants.ConstantCheck(graph, max_nodes) for graph in own_graphs]
        self._batches = 0
        self._stepped: set[int] = set()  # the optimizers' ids
        self._first_step_at: int | None = None  # in batches
        self._judged: Observed | None = None

    def backward_begins(self, backward: Backward) -> None:
        if self._leaks:
            self._leaks.backward_begins(backward)
        for check in self._constants if self._batches < constants.BATCHES else ():
            check.backward_begins(backward)

    def batch_ends(self, ledger: Ledger | None) -> None:
        self._batches += 1
        if self._leaks:
            self._leaks.batch_ends()
        rows = ledger.rows if ledger else ()
        self._stepped.update(
            row.optimizer for row in rows if isinstance(row, StepRow) and row.step >= self.capture.step
        )
        if self._stepped and self._first_step_at is None:
            self._first_step_at = self._batches

    def awaits_optimizers(self, ledger: Ledger | None) -> bool:
        """The fingerprint covers what each optimizer holds, and one that the user did not name shows as it steps."""
        if self._judged or self._membership is None or ledger is None:
            return False
        training = self._training()
        if not training.may_have_more_optimizers:
            return False
        if list(map(id, training.optimizers or ())) != self._membership.optimizers:
            self.capture = self._membership.apply(self.capture, training)
        copies = self.capture.observed.parameters.copies if self.capture.observed else ()
        unheld = {p.name for p in self.capture.model.parameters if p.trainable and not p.optimizers}
        limit = MOST_BATCHES if self._first_step_at is None else self._first_step_at + ENOUGH_BATCHES
        return bool(unheld.difference(copies, ledger.moved)) and self._batches < limit

    def judge(
        self,
        ledger: Ledger | None,
        of_run: Callable[[Observed], Observed],
        *,
        final: bool = False,
        error: BaseException | None = None,
    ) -> None:
        """Bring the capture's findings up to date. `final` says that no batch will follow."""
        observed = of_run(self.capture.observed or Observed())
        has_doubtful_parts = observed.parameters.unreached or observed.parameters.only_zeros or observed.loop.foreign
        if self.closed and observed == self.capture.observed and not has_doubtful_parts:
            return
        if ledger:
            observed = _with_reach(observed, ledger, is_open=not self.closed)
        if self._membership:
            self._membership.let_go()
            foreign = self._membership.foreign(ledger.trained_strangers if ledger else set())
            observed = replace(observed, loop=replace(observed.loop, foreign=foreign))
        graphs = self.capture.graphs
        if not self.closed:
            observed, graphs = self._with_batches(observed, ledger, final, error), self._amended_graphs(ledger)
        # One more batch alone changes no finding, and judging a large model takes a while.
        is_same = self._judged is not None and replace(observed, batches=self._judged.batches) == self._judged
        if not is_same or graphs != self.capture.graphs:
            capture = replace(self.capture, graphs=graphs, observed=observed)
            if all(graph.measured and graph.measured.unused for graph in graphs) and _UNUSED not in capture.limits:
                capture = replace(capture, limits=(*capture.limits, _UNUSED))
            verdict = judge(capture)
            self.capture, self.doubts = replace(capture, findings=verdict.findings), verdict.doubts
            self._judged = observed
        has_constants = any(check.has_constants for check in self._constants)
        enough = constants.BATCHES if has_constants else 2  # a leak shows in the second batch
        if observed.final or (self._batches >= enough and not self.doubts):
            self.closed, self._leaks, self._constants = True, None, []

    def _with_batches(
        self, observed: Observed, ledger: Ledger | None, final: bool, error: BaseException | None
    ) -> Observed:
        observed = self._leaks.report(observed) if self._leaks else observed
        observed = _with_error(observed, error) if error else observed
        model, optimizers = self.capture.model, self._membership.optimizers if self._membership else []
        stepped = tuple(index for index, key in enumerate(optimizers) if key in self._stepped)
        unheld = (p.name for p in model.parameters if model.optimizers and not p.optimizers)
        moved = tuple(name for name in unheld if ledger and name in ledger.moved)
        enough = self._batches >= (MOST_BATCHES if model.optimizers and not stepped else ENOUGH_BATCHES)
        loop, columns = replace(observed.loop, stepped=stepped), replace(observed.parameters, moved=moved)
        return replace(observed, loop=loop, parameters=columns, batches=self._batches, final=final or enough)

    def _amended_graphs(self, ledger: Ledger | None) -> tuple[Graph, ...]:
        borrowed = len(self.capture.graphs) - len(self._rows)
        graphs = [check.apply(graph) for check, graph in zip(self._constants, self.capture.graphs[borrowed:])]
        fates = self._fates(graphs, ledger)
        # A batch that no step uses, such as a trial, tells nothing of the batches that train.
        is_trial = not any(fate.is_used for fate in fates)
        for at, (graph, fate) in enumerate(zip(graphs, fates)):
            if graph.measured:
                discarded = () if is_trial else tuple(sorted(fate.discarded))
                measured = replace(
                    graph.measured, discarded=discarded, unused=bool(fate.discarded and not fate.is_used)
                )
                graphs[at] = graph if measured == graph.measured else replace(graph, measured=measured)
        return (*self.capture.graphs[:borrowed], *graphs)

    def _fates(self, graphs: list[Graph], ledger: Ledger | None) -> list[Fate]:
        training = self._training() if graphs else None
        if ledger is None or training is None or training.one_loss or training.reruns_closure:
            return []  # an optimizer that runs a closure uses gradients, and clears them, within one step
        if has_overflowed(self.capture):
            return []  # the scaler throws these away, which tells nothing of the loop
        fates, rows = [], list(ledger.rows)
        for graph, row in zip(graphs, self._rows):
            norms = {one.parameter: one.norm for one in graph.measured.gradients} if graph.measured else {}
            given = set(norms)
            if graph.measured and graph.measured.joint:  # the figures are also of the pass's other losses
                given &= {node.name for node in graph.nodes if node.kind == "parameter"}
            fates.append(fate_of(row, given, {name for name in given if norms[name] == 0}, rows) if row else Fate())
        return fates
