"""The adapter for a loop that has no hooks: it makes the events out of backward passes and optimizer steps."""

from collections.abc import Callable
from types import FrameType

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
from .backward_calls import BackwardCalls, call_site
from .batch_boundaries import BatchBoundaries, Sighting
from .optimizers import Optimizers
from .strategies import why_hidden


class PlainLoop:
    """From `begin` to `end`, on one thread. A batch ends as its one optimizer steps, or else as the next begins."""

    def __init__(
        self,
        options: MonitorOptions,
        model: Callable[[], nn.Module],
        optimizers: Optimizers,
        rank: int,
        ddp_needs_all: Callable[[], bool],
        strategy: object = None,
    ) -> None:
        """`ddp_needs_all` says whether DDP would fail on an unused parameter, given one pass for each step."""
        self.monitor = Monitor(options, self._training, rank, on_raise=self.end)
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
            schedulers=self._optimizers.schedulers,
            options=self._fabric_options,
        )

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
        sighting = Sighting(
            call_site(frame), reached, self._follows_fetch(), stepping is not None, backward.passes_gradient_on
        )
        if self._boundaries.begins_batch(sighting, self._optimizers.alive(), self._unclaimed):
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
