"""Times us and our peers side by side, and prints the tables of docs/reference/performance.md.

python benchmarks/run.py [trace] [picture] [callback] [numbers] [follow] [scaling] [compare] [tab]
"""

import argparse
import gc
import io
import json
import logging
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
import warnings
from contextlib import redirect_stdout
from itertools import accumulate
from pathlib import Path
from unittest import mock
from urllib.parse import urlencode
from urllib.request import urlopen

import follow
import msgspec
import pytorch_lightning as pl
import setuptools  # noqa: F401 (it provides the distutils that torchviz imports)
import torch
import torchviz
from models import MODELS, llama, lstm, mixture, wide_gpt2

from lightning_graphviz import GraphCallback, cli, diff, load, record, trace
from lightning_graphviz.picture.complete import complete_dot

PATIENCE = 60  # seconds that `dot` gets for one of torchviz's pictures
HOOKS = ["on_train_start", "on_train_batch_start", "on_before_backward", "on_after_backward"]
HOOKS += ["on_before_optimizer_step", "on_train_batch_end"]


def seconds(work, clock=time.perf_counter):
    start = clock()
    work()
    return clock() - start


def best(*works, rounds=5):
    """The best time of each, taking turns so that a slow moment of the machine hits all."""
    return [min(times) for times in zip(*([seconds(work) for work in works] for _ in range(rounds)))]


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells):
    print()
    row(*cells)
    print("|---" * len(cells) + "|")


def ms(time):
    return f"{time * 1000:,.0f} ms" if time >= 0.01 else f"{time * 1000:.1f} ms"


def recorded_loss(model):
    with record(model) as recording:
        return recording, model.training_step()


def torchviz_source(loss, model):
    return torchviz.make_dot(loss, dict(model.named_parameters())).source


def bench_trace():
    peers = "torchlens `walk_grad_fn`", "ours ÷ torchlens", "torchviz `make_dot().source`", "ours ÷ torchviz"
    header("loss of", "grad_fn nodes", "`trace`", *peers)
    for name, build in MODELS.items():
        trace_row(name, build())


def trace_row(name, model):
    from torchlens.debug import walk_grad_fn  # the `bench` extra, which no other section needs

    loss = model.training_step()
    graph = trace(loss, model)
    nodes = graph.ops + graph.leaves
    works = [
        lambda: trace(loss, model),
        lambda: walk_grad_fn(loss, model=model, max_nodes=2 * nodes),  # by default it cuts a large graph short
        lambda: torchviz_source(loss, model),
    ]
    # A ratio within a turn, as the machine's speed changes between turns. Fewer where a turn takes seconds.
    turns = [[seconds(work, time.thread_time) for work in works] for _ in range(25 if nodes < 10_000 else 3)]
    ours, *peers = zip(*turns)
    cells = [ms(statistics.median(ours))]
    for theirs in peers:
        cells += [ms(statistics.median(theirs)), f"{statistics.median(a / b for a, b in zip(ours, theirs)):.2f}"]
    row(name, f"{nodes:,}", *cells)


def bench_picture():
    header("loss of", "loss to PNG", "torchviz and `dot -Tpng`", "ratio")
    for name, build in MODELS.items():
        picture_row(name, build())


def picture_row(name, model):
    recording, loss = recorded_loss(model)
    (ours,) = best(lambda: recording.trace(loss).save("ours.png"), rounds=3)
    start = time.perf_counter()
    try:
        source = torchviz_source(loss, model).encode()
        subprocess.run(
            ["dot", "-Tpng", "-otheirs.png"], input=source, timeout=PATIENCE, capture_output=True, check=True
        )
    except (subprocess.TimeoutExpired, subprocess.CalledProcessError) as error:
        slow = isinstance(error, subprocess.TimeoutExpired)
        row(
            name,
            ms(ours),
            f"over {PATIENCE} s" if slow else "`dot` fails",
            f"over {PATIENCE / ours:.0f}×" if slow else "",
        )
    else:
        theirs = time.perf_counter() - start
        row(name, ms(ours), f"{theirs:.1f} s", f"{theirs / ours:.0f}×")


class Clock(pl.Callback):
    """The training thread's own CPU time for each batch, so that the worker thread's is left out."""

    def __init__(self):
        self.marks = []

    def on_train_batch_start(self, *_):
        self.marks.append(time.thread_time())


def batch_times(model, callback, steps):
    clock = Clock()
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = pl.Trainer(callbacks=[clock, *filter(None, [callback])], max_steps=steps + 1, accelerator="cpu", **quiet)
    gc.collect()
    trainer.fit(model)
    return [after - before for before, after in zip(clock.marks, clock.marks[1:])]


def bench_callback():
    header("model", "one step", "the captured batch adds", "in steps", "to the peak of tensor memory")
    for name, build in MODELS.items():
        callback_row(name, build)


def time_in_hooks(model, steps=1, **options):
    """The training thread's CPU time inside the callback over `steps + 1` batches."""
    callback, spent = GraphCallback(**options), []

    def timed(hook):
        def run(*args):
            start = time.thread_time()
            hook(*args)
            spent.append(time.thread_time() - start)

        return run

    for name in HOOKS:
        setattr(callback, name, timed(getattr(callback, name)))
    batch_times(model, callback, steps)
    return sum(spent)


def peak_tensor_bytes(model, callback):
    gc.collect()  # or earlier runs would be freed in this one
    with torch.profiler.profile(profile_memory=True) as profile:
        batch_times(model, callback, 0)
    events = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def callback_row(name, build):
    is_huge, model = name == "lstm-10000", build()
    rounds = [
        (*batch_times(model, None, 2), *batch_times(model, GraphCallback(), 1)) for _ in range(1 if is_huge else 3)
    ]
    first, step, captured = map(min, zip(*rounds))
    memory = "not measured"
    if not is_huge:
        memory = f"{peak_tensor_bytes(build(), GraphCallback()) / peak_tensor_bytes(build(), None) - 1:.1%}"
    row(name, ms(step), ms(captured - first), f"{(captured - first) / step:.2f}", memory)


def bench_numbers():
    header("model", "one step", "its numbers add, in steps", "to the record")
    for name, build in {
        "gpt2, 768 wide": wide_gpt2,
        **{n: MODELS[n] for n in ("resnet-50", "gpt2-12", "llama-32")},
    }.items():
        model, callback, rounds = build(), GraphCallback(), []
        for _ in range(3):
            with mock.patch("lightning_graphviz.monitor.monitor.NumbersRecorder", return_value=None):
                without = sum(batch_times(model, GraphCallback(), 2))
            rounds.append((batch_times(model, None, 2)[1], without, sum(batch_times(model, callback, 2))))
        step, without, whole = map(min, zip(*rounds))
        size = len(msgspec.json.encode(callback.capture.numbers))
        row(name, ms(step), f"{(whole - without) / step:.1f}", f"{size / 1000:.0f} kB")


def bench_follow():
    header("model", "one step", "following", "`follow=False`", "`detect_anomaly`")
    narrow = {name: MODELS[name] for name in ("resnet-50", "gpt2-12", "gpt2-48", "llama-32", "llama-80", "lstm-1000")}
    for name, build in {"gpt2, 768 wide": wide_gpt2, **narrow}.items():
        step, following, not_following, anomaly = follow.follow_figures(build)
        row(name, ms(step), f"{following:.2%}", f"{not_following:.2%}", f"{anomaly:.0%}")
    header("a plain loop with a tiny model", "")
    row("added to each step", f"{follow.plain_loop_seconds() * 1000:.2f} ms")
    row("allocated blocks after 10,000 and 100,000 steps", "{:,} and {:,}".format(*follow.objects_over_a_long_run()))


def scaling_figures(steps):
    recording, loss = recorded_loss(lstm(steps))

    def work():
        graph = recording.trace(loss)
        for name in ("capture.json", "loss.png"):
            graph.save(name)
        return complete_dot(graph)

    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    graphs = recording.trace(loss), trace(lstm(steps + 10).training_step())
    return *best(lambda: recording.trace(loss), work, lambda: diff(*graphs), rounds=3), peak


def mixture_figures(layers, experts):
    """The training thread's time in the callback over five batches, then the stages that work on its capture."""
    spent, folders = [], []
    for seed in range(2):  # each run chooses other experts
        torch.manual_seed(seed)
        folders.append(f"mixture-{layers}-{experts}-{seed}")
        spent.append(time_in_hooks(mixture(layers, experts), steps=4, dirpath=folders[-1]))
    old, new = map(load, folders)

    def report():
        with redirect_stdout(io.StringIO()):
            cli.main(["show", folders[0]])

    return min(spent), *best(report, lambda: old.save("mixture.png"), lambda: diff(old, new), rounds=3)


def scaling_of_mixture():
    header("mixture of experts", "callback, on the training thread", "`show`", "PNG", "`diff`")
    small = mixture_figures(3, 256)
    row("3 layers of 256", *map(ms, small))
    for layers, experts in ((30, 256), (3, 2560)):
        large = mixture_figures(layers, experts)
        row(f"{layers} layers of {experts:,}", *map(ms, large))
        row("ratio", *(f"{b / a:.1f}×" for a, b in zip(small, large)))


def bench_scaling():
    header("LSTM cell", "`trace`", "trace, record, DOT and PNG", "`diff`", "peak Python memory")
    small, large = scaling_figures(1_000), scaling_figures(10_000)
    for name, (*times, peak) in (("15,000 nodes", small), ("150,000 nodes", large)):
        row(name, *map(ms, times), f"{peak / 1e6:.0f} MB")
    row("ratio", *(f"{b / a:.1f}×" for a, b in zip(small, large)))
    scaling_of_mixture()


def graph_of(model):
    recording, loss = recorded_loss(model)
    return recording.trace(loss)


def bench_compare():
    header("task", "time")
    edited = llama(210)
    edited.net.model.layers[100].mlp.act_fn = torch.nn.ReLU()
    pairs = {
        "a loop of 1,000 and 1,010 steps": (lstm(1000), lstm(1010)),
        "210-layer Llamas, one edit": (llama(210), edited),
    }
    for name, models in pairs.items():
        a, b = map(graph_of, models)
        assert len(diff(a, b).changes) == 1
        row(f"`diff` of {name} ({a.ops + a.leaves:,} nodes)", *map(ms, best(lambda: diff(a, b), rounds=3)))  # noqa: B023
    graph_of(llama(32)).save("run/capture.json")
    command = [sys.executable, "-m", "lightning_graphviz", "show", "run"]
    row(
        "`show` of llama-32, from process start",
        *map(ms, best(lambda: subprocess.run(command, capture_output=True, check=True))),
    )
    model = llama(80)
    Path("big.dot").write_text(torchviz_source(model.training_step(), model))
    row(
        f"`load` of a {Path('big.dot').stat().st_size / 1000:.0f} kB torchviz file",
        *map(ms, best(lambda: load("big.dot"))),
    )


def bench_tab():
    def get(route, **params):
        with urlopen(f"{url}data/plugin/lightning_graphviz/{route}?{urlencode(params)}") as response:
            return json.load(response)

    header("the Autograd tab", "time")
    probe = "import time, tensorboard.default; t = time.perf_counter(); "
    probe += "import lightning_graphviz.outputs.tensorboard.plugin; print(time.perf_counter() - t)"
    row(
        "added to TensorBoard's start",
        ms(
            statistics.median(
                float(subprocess.check_output([sys.executable, "-c", probe], stderr=subprocess.DEVNULL))
                for _ in range(3)
            )
        ),
    )
    shutil.rmtree("lightning_logs", ignore_errors=True)
    batch_times(llama(80), GraphCallback(), 1)
    for number in range(1, 200):
        shutil.copytree("lightning_logs/version_0", f"lightning_logs/version_{number}", ignore=lambda *_: ["graphs"])
    command = [sys.executable, "-m", "tensorboard.main", "--logdir=lightning_logs", "--host=127.0.0.1", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(line for line in server.stderr if " at http" in line).split(" at ")[1].split()[0]
            time.sleep(10)  # for TensorBoard to read the event files
            runs = []
            row("first list of 200 runs", ms(seconds(lambda: runs.extend(get("runs")))))
            assert len(runs) == 200
            where, view = {"run": "version_7", "capture": runs[7]["captures"][0]["id"]}, {}
            row("first picture of llama-80", ms(seconds(lambda: view.update(get("view", **where)))))
            closed = next(key for key, part in view["parts"].items() if not part["atom"] and key not in view["open"])
            row("opening a module", ms(seconds(lambda: get("view", open=",".join([*view["open"], closed]), **where))))
        finally:
            server.terminate()


def main():
    sections = {name.removeprefix("bench_"): work for name, work in globals().items() if name.startswith("bench_")}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=", ".join(sections))
    chosen = [sections[name] for name in parser.parse_args().sections or sections]
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for section in chosen:
            section()


if __name__ == "__main__":
    sys.setrecursionlimit(10**7)  # torchviz recurses
    threading.stack_size(2**30)
    worker = threading.Thread(target=main)
    worker.start()
    worker.join()
