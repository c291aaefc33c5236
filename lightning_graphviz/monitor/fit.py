"""One `fit`: which batches are captured, what is compared, and what the user is told."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from ..capture.step import Setup
from ..capture.watch import Watch
from ..compare import Diff, diff
from ..integrations import lightning_trainer as facts
from ..integrations.lightning_loggers import sinks_for
from ..storage.load import load_at
from ..storage.runs import rank_folder
from ..values.errors import GraphError
from ..values.graph import Capture, Finding
from ..values.text import printable
from .options import Settings
from .publisher import Entry, Publisher

_NO_BACKWARD = (
    "nothing was captured, as no training batch had a backward pass that could be seen. Return the loss from "
    "training_step, or call self.manual_backward(loss); torch.autograd.grad is not a backward pass."
)


@dataclass(frozen=True)
class Voice:
    say: Callable[[str], None]
    warn: Callable[[str], None]


@dataclass
class _Followed:
    watch: Watch
    entry: Entry
    published: Capture


class Fit:
    """Its methods are Lightning's hooks. Failures that need not stop it wait in `take_failures`."""

    def __init__(self, settings: Settings, trainer: facts.Trainer, voice: Voice) -> None:
        self._settings, self._trainer, self._voice = settings, trainer, voice
        self._speaks = trainer.global_rank == 0 or settings.all_ranks
        self._recording: Watch | None = None
        self._followed: list[_Followed] = []
        self._last: Capture | None = None
        self._due: tuple[float, float] = (0, 0)  # the step, or else the epoch, of the next capture
        self._step = 0
        self._in_batch = self._saw_batch = False
        self._told: set[tuple[str, tuple[str, ...]]] = set()
        self._failures: list[Exception] = []
        self._objections: list[str] = []
        self._publisher: Publisher | None = None
        self._baseline = settings.baseline
        folder = facts.graphs_folder(trainer, settings.dirpath)
        if self._baseline == "previous":  # sought now, before any rank has written
            previous = facts.previous_capture(folder, trainer.global_step)
            self._baseline = str(previous) if previous else None
            if previous is None:
                self._say("there is no earlier run to compare with")
        if self._speaks and (settings.dirpath or not trainer.fast_dev_run):
            sinks = sinks_for(trainer.loggers) if trainer.global_rank == 0 else []
            self._publisher = Publisher(rank_folder(folder, trainer.global_rank), sinks, settings, voice.say)

    def _say(self, text: str) -> None:
        if self._speaks:
            self._voice.say(text)

    def _watches(self) -> list[Watch]:
        return [followed.watch for followed in self._followed] + ([self._recording] if self._recording else [])

    def batch_start(self) -> None:
        trainer, settings = self._trainer, self._settings
        if trainer.global_step >= self._due[0] or trainer.current_epoch >= self._due[1]:
            self.close()  # of a batch that never ended
            model = trainer.lightning_module
            unseen = facts.why_unseen(trainer)
            setup = Setup(
                model,
                trainer.optimizers,
                model.automatic_optimization,
                unseen,
                settings.max_nodes,
                settings.source_lines,
            )
            self._recording, self._step = Watch(setup, settings.ignore), trainer.global_step
        self._in_batch = self._saw_batch = True
        for watch in self._watches():
            watch.begin()

    def before_backward(self, loss: Any) -> None:
        watches = self._watches() if self._in_batch else []
        if watches:
            scale, automatic = facts.loss_scale(self._trainer), self._trainer.lightning_module.automatic_optimization
            divisor = self._trainer.accumulate_grad_batches if automatic else 1
            for watch in watches:
                watch.before_backward(loss, added=automatic + (scale is not None), scale=(scale or 1) / divisor)

    def after_backward(self) -> None:
        for watch in self._watches() if self._in_batch else ():
            watch.after_backward()

    def optimizer_step(self, optimizer: object) -> None:
        for watch in self._watches():
            watch.evidence.stepped.update(i for i, held in enumerate(self._trainer.optimizers) if held is optimizer)

    def batch_end(self, error: BaseException | None = None) -> None:
        self._in_batch = False
        for watch in self._watches():
            watch.end(whole=error is None)
        recorded, self._recording = self._recording, None
        for followed in self._followed:
            self._update(followed, error, final=error is not None)
        self._followed = [followed for followed in self._followed if not followed.watch.done]
        if recorded and recorded.capture:
            self._captured(recorded, error)

    def _captured(self, watch: Watch, error: BaseException | None) -> None:
        trainer, settings = self._trainer, self._settings
        steps, epochs = settings.every_n_steps, settings.every_n_epochs
        self._due = _next(self._step, steps), _next(trainer.current_epoch, epochs)
        assert watch.capture
        limits = watch.capture.limits + ("An exception ended this batch, so it may lack losses.",) * (error is not None)
        watch.capture = replace(watch.capture, step=self._step, rank=trainer.global_rank, limits=limits)
        watch.evidence.scaled = facts.loss_scale(trainer) is not None
        watch.evidence.ddp_fails = facts.ddp_will_fail_on_unused(trainer)
        if error:
            watch.blame(error)
        capture = watch.judge(final=error is not None)
        news = any((finding.code, finding.subjects) not in self._told for finding in capture.warnings)
        if self._last and self._last.fingerprint == capture.fingerprint and not news:
            return
        entry = self._compare(capture) if error is None else Entry()
        self._last = capture
        self._publish(entry, watch, capture)
        if not watch.done:
            self._followed.append(_Followed(watch, entry, capture))

    def _compare(self, capture: Capture) -> Entry:
        before, against = self._last, f"step {self._last.step}" if self._last else self._baseline
        if not against:
            return Entry()
        try:
            changes: Diff = diff(before or load_at(against, capture.step), capture)
        except GraphError as error:
            self._failures.append(error)
            return Entry()
        text = f"compared with {against}: {changes}"
        self._say(text)
        if changes and before is None:
            self._objections.append(text)
        return Entry(changes, against)

    def _update(self, followed: _Followed, error: BaseException | None, *, final: bool) -> None:
        if error:
            followed.watch.blame(error)
        capture = followed.watch.judge(final=final)
        if capture.warnings != followed.published.warnings or (
            followed.watch.done and capture is not followed.published
        ):
            followed.published = capture
            self._publish(followed.entry, followed.watch, capture)

    def _publish(self, entry: Entry, watch: Watch, capture: Capture) -> None:
        if self._publisher:
            self._publisher.publish(entry, capture)
        for finding in capture.warnings:
            self._tell(finding, watch)

    def _tell(self, finding: Finding, watch: Watch) -> None:
        if (key := (finding.code, finding.subjects)) not in self._told:
            self._told.add(key)
            self._objections.append(printable(str(finding)))
            if self._speaks or watch.crashed_ddp:  # the rank that DDP fails on may be the only one that knows why
                self._voice.warn(printable(str(finding)))

    def end(self, error: BaseException | None = None) -> None:
        """Judge what is still in doubt, as no more batches will come."""
        if error and self._in_batch:
            self.batch_end(error)
        self.close()
        for followed in self._followed:
            self._update(followed, error, final=True)
        self._followed = []
        if self._saw_batch and self._last is None and error is None:
            raise GraphError(_NO_BACKWARD)

    def close(self) -> None:
        """Remove every hook."""
        for watch in self._watches():
            watch.close()
        self._recording, self._in_batch = None, False

    def give_up(self) -> None:
        """Capture nothing more."""
        self.close()
        self._followed, self._due, self._saw_batch = [], (_next(0, None),) * 2, False

    def flush(self) -> None:
        if self._publisher:
            self._publisher.worker.flush()

    def take_failures(self) -> list[Exception]:
        failures, self._failures = self._failures, []
        while self._publisher and self._publisher.worker.failures:
            failures.append(self._publisher.worker.failures.popleft())
        return failures

    def take_objections(self) -> list[str]:
        """The warnings, and the differences from the baseline, for which `strict` stops the run."""
        objections, self._objections = self._objections, []
        return objections


def _next(now: int, every: int | None) -> float:
    return (now // every + 1) * every if every else float("inf")
