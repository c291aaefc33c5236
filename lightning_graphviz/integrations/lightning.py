"""The adapter for Lightning's Trainer, of `lightning.pytorch` or of `pytorch_lightning`."""

import sys
from types import FrameType

import pytorch_lightning as pl
import torch
from torch import Tensor

from ..capture.events import Backward, Batch, Optimizer, Scaling, Training, batch_size_of
from ..capture.optimizers import OptimizerSteps
from ..monitor.monitor import Monitor
from ..monitor.options import MonitorOptions
from ..monitor.reporter import Destination
from ..storage.files import Place
from .backward_calls import BackwardCalls
from .lightning_loggers import log_folder, sinks_for
from .strategies import ddp_needs_all, why_hidden

_ADVICE = "Return the loss from training_step, or call self.manual_backward(loss); autograd.grad is no backward pass."
_TRAINER_OPTIONS = ("precision", "accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm")


def home_folder(trainer: pl.Trainer) -> Place:
    """Not by `trainer.log_dir`, which is a collective operation."""
    if checkpoints := getattr(trainer.checkpoint_callback, "dirpath", None):
        return Place(str(checkpoints))
    return log_folder(trainer.loggers, trainer.global_rank) or Place(trainer.default_root_dir)


class LightningRun:
    """One `fit`. Its methods are called inside the monitor's guard, except `end`."""

    def __init__(self, trainer: pl.Trainer, options: MonitorOptions) -> None:
        self._trainer, self._options = trainer, options
        self.monitor = monitor = Monitor(options, self._training, trainer.global_rank, advice=_ADVICE)
        # The user may call `backward` and a scaler without Lightning.
        self._raw = BackwardCalls(monitor, self._raw_backward_begins, self._raw_backward_ends)
        self._takes_raw_pass = self._has_raw_passes = False
        self._steps: OptimizerSteps | None = None

    @property
    def _is_automatic(self) -> bool:
        return self._trainer.lightning_module.automatic_optimization

    def _training(self) -> Training:
        trainer = self._trainer
        # With accumulation or manual optimization DDP may not fail, and we learn it from its error.
        one_pass = self._is_automatic and trainer.accumulate_grad_batches == 1
        return Training(
            trainer.lightning_module,
            trainer.optimizers,
            one_loss=self._is_automatic,
            hidden_because=why_hidden(trainer.strategy),
            ddp_needs_all=one_pass and ddp_needs_all(trainer.strategy.model),
            wrappers=lambda: [trainer.strategy.model],
            schedulers=lambda: [config.scheduler for config in trainer.lr_scheduler_configs],
            options=lambda: {name: getattr(trainer, name) for name in _TRAINER_OPTIONS},
            batch_size=lambda: batch_size_of(trainer.train_dataloader),
            loader=lambda: trainer.train_dataloader,
        )

    def _scale(self, loss: Tensor) -> Tensor | None:
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        return scaler.scale(torch.ones((), device=loss.device)) if scaler is not None and scaler.is_enabled() else None

    def begin(self) -> None:
        trainer, dirpath = self._trainer, self._options.dirpath
        writes = bool(dirpath) or not getattr(trainer, "fast_dev_run", False)
        loggers = trainer.loggers if writes else []
        destination = Destination.choose(
            dirpath, lambda: home_folder(trainer), lambda: sinks_for(loggers), trainer.global_rank
        )
        checkpoint = Place(str(trainer.ckpt_path)) if trainer.ckpt_path else None
        self.monitor.run_begins(destination._replace(writes=writes, resumed_from=checkpoint), trainer.global_step)
        self._steps = OptimizerSteps(self._optimizer_stepped)

    def batch_begins(self, data: object) -> None:
        self.monitor.batch_begins(Batch(self._trainer.global_step, self._trainer.current_epoch, lambda: data))
        self._watch_raw_passes()

    def backward_begins(self, loss: Tensor) -> None:
        division = [Scaling("Div", self._trainer.accumulate_grad_batches)] if self._is_automatic else []
        if (scale := self._scale(loss)) is not None:
            backward = Backward([loss], [Scaling("Mul"), *division], scale)
        elif self._is_automatic or not loss.requires_grad:
            backward = Backward([loss], division)
        else:
            backward = self._raw.describe([loss], division, sys._getframe(), announced=True)
        self._raw.is_in_announced_pass = True
        self.monitor.backward_begins(backward)

    def backward_ends(self) -> None:
        self._raw.is_in_announced_pass = False
        self.monitor.backward_ends()

    def _raw_backward_begins(self, backward: Backward, _frame: FrameType) -> None:
        """With automatic optimization the loss is the one that is returned, unless it is computed in parts."""
        self._takes_raw_pass = not self._is_automatic or backward.passes_gradient_on
        if not self._takes_raw_pass and self.monitor.tape:  # the first part is of outputs that were cut off
            self._takes_raw_pass = not backward.reached_parameters()
        if self._takes_raw_pass:
            self._has_raw_passes = True
            self.monitor.backward_begins(backward)

    def _raw_backward_ends(self) -> None:
        if self._takes_raw_pass:
            self.monitor.backward_ends()

    def _optimizer_stepped(self, optimizer: Optimizer) -> None:
        if not self.monitor.is_done:
            self.monitor.guard(self.monitor.optimizer_stepped, optimizer)

    def batch_ends(self) -> None:
        self.monitor.batch_ends()
        self._watch_raw_passes()

    def batch_abandoned(self) -> None:
        self.monitor.batch_abandoned()
        self._watch_raw_passes()

    def _watch_raw_passes(self) -> None:
        self._raw.is_in_announced_pass = False
        if self._has_raw_passes or not self._is_automatic or self.monitor.tape:
            self._raw.listen()
        else:
            self._raw.stop()

    def end(self, error: BaseException | None) -> None:
        self._raw.stop()
        if self._steps:
            self._steps.stop()
        self.monitor.run_ends(error)
