"""The adapter for a loop that has no hooks: it makes the events out of backward passes and optimizer steps."""

from collections.abc import Callable
from types import FrameType

from torch import nn

from ..capture.events import Backward, Batch, Optimizer, Training
from ..capture.optimizer_steps import OptimizerSteps
from ..monitor import console
from ..monitor.monitor import Monitor
from ..monitor.options import MonitorOptions
from ..monitor.reporter import Destination
from .backward_calls import BackwardCalls
from .batch_boundaries import BatchBoundaries
from .optimizer_search import Optimizers, unwrapped
from .strategies import why_hidden

_STEPS_TO_FIND_A_ROUTE = 32  # a loss that comes less often than this, from new code, is not worth the slower steps


class PlainLoop:
    """From `begin` to `end`, on one thread. A batch is known to have ended only when the next one's pass begins."""

    def __init__(
        self,
        options: MonitorOptions,
        model: Callable[[], nn.Module],
        optimizers: Optimizers,
        rank: int,
        strategy: object = None,
    ) -> None:
        self.monitor = Monitor(options, self._training, rank, on_raise=self.end)
        self._options, self._model, self._optimizers, self._strategy = options, model, optimizers, strategy
        self._calls = BackwardCalls(self.monitor, self._backward_begins, self._backward_ends, self._scaler_stepped)
        self._boundaries = BatchBoundaries()
        self._hook: OptimizerSteps | None = None
        self._step = 0
        self._stepped: set[int] = set()  # the ids of the optimizers that have, ever
        self._stepped_since_pass: set[int] = set()
        self._searching_until = -1  # the step up to which a new route to `backward` is sought

    def _training(self) -> Training:
        model, optimizers = self._model(), self._optimizers.alive()
        return Training(model, optimizers or None, hidden_because=why_hidden(self._strategy, *model.modules()))

    def begin(self, destination: Callable[[], Destination], first_step: int = 0) -> None:
        self._step = first_step
        if self._options.every_n_epochs:
            console.warn("every_n_epochs has no effect, as this loop does not tell of epochs. Use every_n_steps.")
        with self.monitor.guarded():
            self.monitor.run_begins(destination(), first_step)
            self._hook = OptimizerSteps(self._optimizer_stepped)
            self._expect_batch()

    def _expect_batch(self) -> None:
        """The next batch's forward pass may follow any backward pass or step."""
        self.monitor.batch_expected(Batch(self._step))
        self._calls.attend(everywhere=self._step < self._searching_until)

    def _backward_begins(self, backward: Backward, frame: FrameType) -> None:
        monitor = self.monitor
        self._optimizers.search(self._model)
        if self._boundaries.begins_batch(backward, frame, self._optimizers.alive(), closely=monitor.is_attentive):
            monitor.batch_ends()
            monitor.batch_begins(Batch(self._step))
        self._stepped_since_pass = set()
        monitor.backward_begins(backward)

    def _backward_ends(self) -> None:
        self.monitor.backward_ends()
        if not self._optimizers.alive():
            self._step += 1  # the user updates by hand
        self._expect_batch()

    def _optimizer_stepped(self, stepping: Optimizer) -> None:
        if self.monitor.is_done:
            return
        with self.monitor.guarded():
            if optimizer := self._optimizers.identify(stepping, self._model):
                self.monitor.optimizer_stepped(optimizer)
                self._count_step(optimizer)

    def _scaler_stepped(self, optimizer: Optimizer) -> None:
        """A step that the scaler skips counts too, as it does in Lightning."""
        if known := self._optimizers.identify(unwrapped(optimizer), self._model):
            self._count_step(known)

    def _count_step(self, optimizer: Optimizer) -> None:
        key = id(optimizer)
        if key in self._stepped_since_pass:
            return  # a wrapper or a scaler tells of the same step
        if self._stepped_since_pass and key not in self._stepped:
            self._searching_until = self._step + _STEPS_TO_FIND_A_ROUTE  # we may have missed this one's loss
        self._step += 1
        self._stepped.add(key)
        self._stepped_since_pass.add(key)
        self._boundaries.optimizer_stepped(optimizer)
        self._expect_batch()

    def end(self, error: BaseException | None = None) -> None:
        self._calls.stop()
        if self._hook:
            self._hook.stop()
        self.monitor.run_ends(error, with_batch=True)
