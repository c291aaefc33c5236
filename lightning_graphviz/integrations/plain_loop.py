"""The adapter for a loop that has no hooks: it makes the events out of backward passes and optimizer steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Set
from types import FrameType
from typing import NamedTuple

from torch import Tensor, nn

from ..capture import private
from ..capture.events import Backward, Batch, Optimizer, Training
from ..capture.norms import sample
from ..capture.optimizers import OptimizerSteps, optimizers_by_tensor
from ..capture.user_code import stack_of
from ..monitor import console
from ..monitor.monitor import Monitor
from ..monitor.options import MonitorOptions
from ..monitor.reporter import Destination
from .backward_calls import BackwardCalls, CallSite, call_site
from .known_optimizers import KnownOptimizers
from .strategies import why_hidden

_MOST_PASSES = 64  # a batch that seems to have more has an end that we can't see


class SeenPass(NamedTuple):
    """What is known of a pass. Between captures no graph is walked and no fetch is seen, and those are None."""

    site: CallSite
    reached: Set[int] | None  # the ids of its parameters
    follows_fetch: bool | None  # of a DataLoader
    is_in_closure: bool
    passes_gradient_on: bool


class BatchBoundaries:
    """Tells where a batch begins. docs/reference/loops.md has the rules in words."""

    def __init__(self) -> None:
        self._passes: list[SeenPass] = []  # of this batch
        self._passes_since_step: list[SeenPass] = []
        self._stepped: set[int] = set()
        self._in_closure = self._loop_fetches = False
        self._shared_sites: set[CallSite] = set()  # that have taken several losses in turn

    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        self._stepped.add(id(optimizer))
        self.step_skipped()

    def step_skipped(self) -> None:
        self._passes_since_step, self._in_closure = [], False

    def batch_ended(self) -> None:
        self._passes, self._passes_since_step, self._stepped = [], [], set()

    def begins_batch(self, this: SeenPass, optimizers: Sequence[Optimizer], unclaimed: Set[int]) -> bool:
        """`unclaimed` has the ids of the parameters whose optimizer may yet show itself."""
        if this.is_in_closure and self._in_closure:
            return False  # the optimizer runs its closure again
        self._in_closure = this.is_in_closure
        begins = not 0 < len(self._passes) < _MOST_PASSES or self._is_boundary(this, optimizers, unclaimed)
        if begins:
            self.batch_ended()
            self._loop_fetches = self._loop_fetches if this.follows_fetch is None else this.follows_fetch
        elif any(other.site == this.site and other.reached != this.reached for other in self._passes):
            self._shared_sites.add(this.site)
        self._passes.append(this)
        self._passes_since_step.append(this)
        return begins

    def _is_boundary(self, this: SeenPass, optimizers: Sequence[Optimizer], unclaimed: Set[int]) -> bool:
        if this.passes_gradient_on and any(not other.passes_gradient_on for other in self._passes_since_step):
            return False  # a further part of that loss, as in gradient caching
        if same_line := [other for other in self._passes_since_step if other.site == this.site]:
            # The next turn of an accumulation, or else the next of several losses.
            return bool(this.follows_fetch) or any(self._repeats(this, other, ()) for other in same_line)
        all_stepped = bool(self._stepped) and self._stepped.issuperset(map(id, optimizers))
        has_more = bool(unclaimed - {key for other in self._passes for key in other.reached or ()})
        if (len(optimizers) > 1 or has_more) and self._loop_fetches and this.follows_fetch is False:
            # An inner loop, unless the whole round starts again on data that was fetched long ago.
            return all_stepped and not has_more and self._repeats(this, self._passes[0], optimizers)
        if all_stepped and (this.follows_fetch or unclaimed.isdisjoint(this.reached or ())):
            return True
        return any(self._repeats(this, other, optimizers) for other in self._passes)

    def _repeats(self, this: SeenPass, other: SeenPass, optimizers: Sequence[Optimizer]) -> bool:
        """Is it from the same line, and does it reach the same optimizers; or, without any, the same parameters?"""
        if this.site != other.site:
            return False
        if this.reached is None or other.reached is None:  # so it goes by what that line did before
            return bool(this.follows_fetch) or this.site not in self._shared_sites
        if not optimizers:
            return this.reached == other.reached
        holders = optimizers_by_tensor(optimizers)
        return {holders.get(key) for key in this.reached} == {holders.get(key) for key in other.reached}


class Models(nn.ModuleDict):
    """Several models as one. Its name is their picture's title."""


class PlainLoop:
    """From `begin` to `end`, on one thread. A batch ends as its one optimizer steps, or else as the next begins."""

    def __init__(
        self,
        options: MonitorOptions,
        model: Callable[[], nn.Module],
        optimizers: KnownOptimizers,
        rank: int,
        ddp_needs_all: Callable[[], bool],
        strategy: object = None,
    ) -> None:
        """`ddp_needs_all` says whether DDP would fail on an unused parameter, given one pass for each step."""
        self.monitor = Monitor(options, self._training, rank)
        self.monitor.on_raise = self.end
        self.has_trained = False
        self._options, self._model, self._optimizers, self._strategy = options, model, optimizers, strategy
        self._ddp_needs_all = ddp_needs_all
        self._boundaries = BatchBoundaries()
        self._calls = BackwardCalls(self.monitor, self.backward_begins, self._backward_ends)
        self._hook: OptimizerSteps | None = None
        self._step = self._passes_less_steps = 0
        self._stepped_since_pass: set[int] = set()
        self._fetches: tuple[object, int] = None, 0  # of a tape, at the last pass
        self._last_scale: tuple[Tensor, tuple[int, int]] | None = None  # with its stamp at the last pass
        self._unclaimed: set[int] = set()
        self._first_weight: tuple[Tensor, list[float]] | None = None
        self._updates_by_hand = False

    def _training(self) -> Training:
        model, optimizers = self._model(), self._optimizers.alive()
        one_pass = len(optimizers) == 1 and not self._passes_less_steps
        return Training(
            model,
            [*optimizers, *self._optimizers.neighbours()] if optimizers else None,
            may_have_more_optimizers=not self._optimizers.were_named,
            hidden_because=why_hidden(self._strategy, *model.modules()),
            ddp_needs_all=one_pass and self._ddp_needs_all(),
            wrappers=self._wrapped_in,
            schedulers=self._optimizers.schedulers,
            options=self._fabric_options,
        )

    def _wrapped_in(self) -> Iterable[object]:
        return ()

    def _fabric_options(self) -> dict[str, object]:
        """A loop's own accumulation and clipping are code, not options."""
        plugin = getattr(self._strategy, "precision", None)
        return {"precision": plugin.precision} if plugin else {}

    @property
    def last_error(self) -> Exception | None:
        """What the latest backward pass raised."""
        return self._calls.last_error

    def begin(self, destination: Callable[[], Destination] | None, first_step: int = 0) -> None:
        """Without a destination, the monitor is given one later."""
        self._step = first_step
        if self._options.every_n_epochs:
            console.warn("every_n_epochs has no effect, as this loop does not tell of epochs. Use every_n_steps.")
        if destination:
            self.monitor.guard(lambda: self.monitor.run_begins(destination(), first_step))
        self._hook = OptimizerSteps(self.optimizer_stepped)
        self.monitor.guard(self._expect_batch)

    def _expect_batch(self) -> None:
        """The next batch's forward pass may follow any backward pass or step."""
        self.monitor.batch_expected(Batch(self._step))
        self._calls.listen()

    def backward_begins(self, backward: Backward, frame: FrameType) -> None:
        monitor, self.has_trained = self.monitor, True
        self._count_unseen_step()
        self._last_scale = None if backward.scale is None else (backward.scale, private.stamp_of(backward.scale))
        reached = backward.reached_parameters() if monitor.is_attentive else None  # too slow for every step
        if reached is not None:
            self._note_reached(reached)
        if stepping := private.stepping_optimizer(stack_of(frame)):  # it runs a closure
            self._optimizers.identify(stepping, self._model)
        seen = SeenPass(
            call_site(frame), reached, self._follows_fetch(), stepping is not None, backward.passes_gradient_on
        )
        if self._boundaries.begins_batch(seen, self._optimizers.alive(), self._unclaimed):
            monitor.batch_ends()
            monitor.batch_begins(Batch(self._step))
        self._stepped_since_pass = set()
        monitor.backward_begins(backward)

    def start_batch_anew(self) -> None:
        """With the next pass, dropping what was recorded of the running one."""
        self._boundaries.batch_ended()
        self.monitor.batch_begins(Batch(self._step))

    def _follows_fetch(self) -> bool | None:
        (last_tape, before), tape = self._fetches, self.monitor.tape
        self._fetches = tape, tape.fetches if tape else 0
        return None if tape is None else tape.fetches > (before if last_tape is tape else 0)

    def _note_reached(self, reached: frozenset[int]) -> None:
        trainable = {id(parameter) for parameter in self._model().parameters() if parameter.requires_grad}
        if not reached.isdisjoint(trainable):
            self._optimizers.note_loss(reached)
        if not self._optimizers.were_named:
            self._unclaimed = trainable - optimizers_by_tensor(self._optimizers.alive()).keys()

    def _count_unseen_step(self) -> None:
        """One that a scaler skipped counts, as it does in Lightning. So does an update by hand."""
        if self._stepped_since_pass:
            return
        if self._last_scale and private.stamp_of(self._last_scale[0]) != self._last_scale[1]:
            self._step += 1
            self._passes_less_steps = 0
            self._boundaries.step_skipped()
        elif self._first_weight and not self._optimizers.has_had_any:
            weight, values = self._first_weight
            self._updates_by_hand = self._updates_by_hand or repr(sample(weight)) != repr(values)
            self._step += self._updates_by_hand

    def _backward_ends(self) -> None:
        if not self.has_trained:
            return
        self.monitor.backward_ends()
        self._passes_less_steps += 1
        if self._first_weight is None and not self._optimizers.has_had_any and not self.monitor.is_done:
            trained = [parameter for parameter in self._model().parameters() if parameter.grad is not None]
            self._first_weight = (trained[-1], sample(trained[-1])) if trained else None
        self._expect_batch()

    def optimizer_stepped(self, stepping: Optimizer, *, claim: bool = False) -> None:
        if not self.monitor.is_done and self.has_trained:
            self.monitor.guard(self._note_step, stepping, claim)

    def _note_step(self, stepping: Optimizer, claim: bool) -> None:
        optimizer = self._optimizers.identify(stepping, self._model, claim=claim)
        if optimizer is None:
            if stepping in self._optimizers.neighbours():
                self.monitor.optimizer_stepped(stepping)
            return
        if id(optimizer) in self._stepped_since_pass:
            return  # a wrapper tells of the same step
        self.monitor.optimizer_stepped(optimizer)
        self._step += not self._stepped_since_pass or not private.in_backward_pass()
        self._passes_less_steps -= 1
        self._stepped_since_pass.add(id(optimizer))
        self._boundaries.optimizer_stepped(optimizer)
        if self._unclaimed:
            self._unclaimed -= optimizers_by_tensor([optimizer]).keys()
        if private.in_backward_pass():
            return
        if len(self._optimizers.alive()) == 1 and not self._unclaimed and not self._optimizers.neighbours():
            self._boundaries.batch_ended()
            self.monitor.batch_ends()
        self._expect_batch()

    def end(self, error: BaseException | None = None) -> None:
        self._calls.stop()
        if self._hook:
            self._hook.stop()
        try:
            self.monitor.run_ends(error, with_batch=True)
        finally:  # we and our listeners refer to each other, so the model would wait for a garbage collection
            self._model, self._ddp_needs_all = nn.Module, bool
            self._first_weight = self._last_scale = self._strategy = None
