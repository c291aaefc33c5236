"""What following a run costs at each step, beside `detect_anomaly`, and whether its memory stays flat."""

import gc
import statistics
import sys
import time
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytorch_lightning as pl
import torch

from lightning_graphviz import GraphCallback, watch
from lightning_graphviz.monitor.monitor import Monitor
from lightning_graphviz.values.history import is_sparse

WARM_UP = 20  # steps: the capture is judged, and every parameter has been seen to move


class Stopwatch(pl.Callback):
    """The training thread's CPU time in each batch, and the part of it that is spent in the monitor."""

    def __init__(self):
        self.marks, self.ours = [], []

    def mark(self):
        self.marks.append(time.thread_time())
        self.ours.append(0.0)

    def on_train_batch_start(self, *_):
        self.mark()

    @contextmanager
    def timing_the_monitor(self):
        guard = Monitor.guard

        def timed(*arguments):
            start = time.thread_time()
            guard(*arguments)
            if self.ours:
                self.ours[-1] += time.thread_time() - start

        with mock.patch.object(Monitor, "guard", timed):
            yield

    def steps(self, skip):
        return [after - before for before, after in zip(self.marks[skip:], self.marks[skip + 1 :])]

    def share(self):
        """Over 1,000 steps, of which few are sparse. Two runs differ by more than we cost, so it is timed in one."""
        shares = {False: [], True: []}
        for at, (ours, step) in enumerate(zip(self.ours[WARM_UP:], self.steps(WARM_UP)), WARM_UP):
            shares[is_sparse(at)].append(ours / (step - ours))
        return statistics.mean(statistics.mean(shares[sparse]) for sparse in map(is_sparse, range(1_000)))


def fit(model, steps, *callbacks):
    stopwatch = Stopwatch()
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = pl.Trainer(callbacks=[stopwatch, *callbacks], max_steps=steps, accelerator="cpu", logger=False, **quiet)
    with stopwatch.timing_the_monitor():
        trainer.fit(model)
    return stopwatch


def anomaly_share(model):
    def step(detecting):
        start = time.thread_time()
        with torch.autograd.detect_anomaly() if detecting else nullcontext():
            model.training_step().backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.thread_time() - start

    optimizer = model.configure_optimizers()
    return statistics.median(step(True) / step(False) - 1 for _ in range(5))


def follow_figures(build, steps=WARM_UP + 30):
    """One step's seconds, then the shares of following, of `follow=False` and of `detect_anomaly`."""
    following, not_following = (fit(build(), steps, GraphCallback(follow=follow)) for follow in (True, False))
    step = statistics.median(not_following.steps(WARM_UP))
    return step, following.share(), not_following.share(), anomaly_share(build())


def plain_loop_seconds(steps=3_000):
    """What `watch` adds to a step of a tiny model: the part that no stopwatch inside the monitor sees, too."""
    model = torch.nn.Linear(4, 1)

    def run(context):
        with context:
            return statistics.median(seconds for seconds, _ in zip(tiny_steps(model), range(steps)))

    return min(run(watch(model)) - run(nullcontext()) for _ in range(3))


def tiny_steps(model):
    optimizer, x = torch.optim.SGD(model.parameters(), 1e-4), torch.ones(2, 4)
    while True:
        start = time.thread_time()
        optimizer.zero_grad()
        (model(x).square().mean() + 1).log().backward()
        optimizer.step()
        yield time.thread_time() - start


def objects_over_a_long_run(steps=100_000):
    """Python's count of allocated blocks after a tenth of the steps, and at the end."""
    model, counts = torch.nn.Linear(4, 1), []
    with watch(model):
        for step, _ in zip(range(1, steps + 1), tiny_steps(model)):
            if step in (steps // 10, steps):
                gc.collect()
                counts.append(sys.getallocatedblocks())
    return counts
