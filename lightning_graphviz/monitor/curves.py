"""Follows the numbers that people look at: each loss, rate, gradient and update goes into the history."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from ..capture.data_sizes import data_of, data_sizes
from ..capture.events import Backward, Batch
from ..capture.interruptions import optional
from ..capture.ledger import Ledger, Norms, PassRow, StepRow
from ..capture.terms.later import KnownTerms, TermProbe
from ..values.graph import Graph
from ..values.history import next_sparse
from ..values.loss_names import parameters_in
from ..values.measurements import Episode
from ..values.near_loss import Signature, signature_of, which_loss
from ..values.nodes import Term
from .history import FollowedLoss, FollowedRate, HistoryKeeper
from .spikes import RecentSteps, SpikeWatch

_MOST_LOSSES = 16  # whose last ops vary at random must not fill the memory
_MOST_RATES = 100  # of one optimizer


class Curves:
    def __init__(self) -> None:
        self.history, self._recent = HistoryKeeper(), RecentSteps()
        self._watches: dict[FollowedLoss, SpikeWatch] = {}
        self._by_ops: dict[Signature, SpikeWatch] = {}  # as a pass begins, only its ops tell which loss it is
        self._lead_ups: dict[FollowedLoss, tuple[int, list[Episode]]] = {}  # of each loss's latest spike, by its step
        self._rates: dict[tuple[str, int], dict[int, FollowedRate]] = {}  # by class and group, then by id
        self._known_terms: dict[Signature, KnownTerms] = {}
        self._due: dict[Signature, int] = {}  # each loss's next sparse step, as losses may take turns
        self._probe: tuple[TermProbe, PassRow] | None = None

    @property
    def has_spike(self) -> bool:
        """One that has not come back."""
        return any(watch.is_up for watch in self._watches.values())

    # While a pass has its graph

    def backward_begins(self, row: PassRow, backward: Backward, batch: Batch, ledger: Ledger) -> None:
        self.close()
        ops = which_loss(row.signature)
        watch = self._by_ops.get(ops)
        is_high = watch is not None and row.loss is not None and watch.is_high(row.loss)
        is_due = row.step >= self._due.get(ops, 0) and (ops in self._due or len(self._due) < _MOST_LOSSES)
        if is_due:
            self._due[ops] = next_sparse(row.step)
        if is_due or is_high:
            with optional("the size of the data"):
                data = data_of(batch.data(), backward, ledger.parameters)
                sizes, amount = data_sizes(data), sum(tensor.numel() for tensor in data.values())
                # In a loss that sums over its samples, their number is a weight.
                self._recent.add_data(row.step, ["the batch's size"], [amount], is_usual=not is_high, cause="weight")
                note = partial(self._recent.add_data, row.step, list(sizes), is_usual=not is_high)
                ledger.readings.ask(list(sizes.values()), note)
        if (is_due or is_high) and ops in self._known_terms and not row.is_captured and len(backward.tensors) == 1:
            with optional("the terms at this step"):
                self._probe = TermProbe(self._known_terms[ops], backward.likely_loss(), ledger.inventory), row

    def backward_ends(self) -> None:
        if self._probe:
            probe, row = self._probe
            self.close()
            row.terms = probe.terms()

    def close(self) -> None:
        if self._probe:
            self._probe[0].close()
            self._probe = None

    def captured(self, graph: Graph, row: PassRow | None, known: KnownTerms | None) -> None:
        ops = which_loss(signature_of(graph))
        if known and (ops in self._known_terms or len(self._known_terms) < _MOST_LOSSES):
            self._known_terms[ops] = known
        if known and row and row.loss is not None:
            loss = self.history.loss_for(row.step, ops, row.written or frozenset(parameters_in(graph)))
            self.history.add_terms(row.step, loss, graph.terms)
            self._note_weights(row.step, graph.terms, is_usual=True)

    def _note_weights(self, step: int, terms: Sequence[Term], *, is_usual: bool) -> None:
        weights = {f"the weight of {term.name}": abs(term.weight) for term in terms if term.weight is not None}
        self._recent.add_data(step, list(weights), list(weights.values()), is_usual=is_usual, cause="weight")

    # As the ledger's rows are entered

    def pass_entered(self, row: PassRow, norms: Norms, ledger: Ledger) -> None:
        history = self.history
        history.meet(ledger.parameters)
        if norms.names and (row.is_finite or row.scale is None):
            self._recent.add_gradients(row.step, history.add_gradients(row.step, *norms))
        if row.loss is None:
            return
        ops = which_loss(row.signature)
        loss = history.loss_for(row.step, ops, row.written)
        history.add(row.step, "loss", loss, row.loss)
        history.add_terms(row.step, loss, row.terms)
        watch = self._watches.get(loss) or self._watches.setdefault(loss, SpikeWatch())
        if ops in self._due:
            self._by_ops[ops] = watch
        self._note_weights(row.step, row.terms, is_usual=not watch.is_high(row.loss))
        watch.add(row.step, row.loss)
        self._note_lead_up(loss, watch)

    def _note_lead_up(self, loss: FollowedLoss, watch: SpikeWatch) -> None:
        if watch.spike and self._lead_ups.get(loss, (None,))[0] != (step := watch.spike.step):
            self._lead_ups[loss] = step, self._recent.lead_up(step, self.history.modules)

    def step_entered(self, row: StepRow, ledger: Ledger) -> None:
        self.history.meet(ledger.parameters)
        optimizer = ledger.optimizers.get(row.optimizer)
        for group, rate in enumerate(row.rates[:_MOST_RATES]):
            if optimizer and rate is not None:
                name = optimizer.name if len(row.rates) == 1 else f"{optimizer.name} group {group}"
                self.history.add(row.step, "rate", self._followed_rate(row.optimizer, group, name, ledger), rate)
                self._recent.add_rate(row.step, name, rate)
        if row.updates:
            still = {name for name, unmoved in ledger.still.items() if unmoved.is_confirmed}
            self.history.add_updates(row.step, row.updates, still)

    def _followed_rate(self, optimizer: int, group: int, name: str, ledger: Ledger) -> FollowedRate:
        """An optimizer that takes the place of another of its class goes on with that one's curve."""
        place = self._rates.setdefault((name.partition(" ")[0], group), {})
        if optimizer not in place:
            gone = next((other for other in place if other not in ledger.optimizers), None)
            place[optimizer] = FollowedRate(name) if gone is None else place.pop(gone)
        place[optimizer].name = name
        return place[optimizer]

    # What they show

    def growth(self) -> Episode | None:
        return self._recent.growth(self.history.modules)

    def spikes(self, ledger: Ledger, *, final: bool) -> list[Episode]:
        """Each loss's latest, with what led up to it and what followed."""
        episodes = []
        for loss, watch in self._watches.items():
            if final:
                watch.end_step()
                self._note_lead_up(loss, watch)
            if spike := watch.verdict(final=final):
                episodes += [replace(spike, names=(self.history.loss_names()[loss],)), *self._lead_ups[loss][1]]
                if spike.cause and (dead := _dead_since(spike.step, ledger)):
                    episodes.append(Episode("died", dead, spike.step))
        return episodes


def _dead_since(step: int, ledger: Ledger) -> tuple[str, ...]:
    stopped = filter(ledger.reached.is_current, ledger.nonzero.stopped())
    return tuple(sorted(name for name in stopped if ledger.nonzero.accounts[name].since_step >= step))
