"""`watch` as one line, with no block to end it."""

import gc
import os
import subprocess
import sys
import threading
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from helpers import files_in, mlp, no_listener
from loops import adam

from lightning_graphviz import GraphError, GraphWarning, load, watch

X = torch.ones(2, 4)


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    assert no_listener()
    assert torch._C._len_torch_dispatch_stack() == 0


def train(model, optimizer=None, steps=3):
    optimizer = optimizer or adam(model)
    for _ in range(steps):
        optimizer.zero_grad()
        model(X).square().mean().backward()
        optimizer.step()


def on_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def test_close_gives_what_the_block_gives():
    model = mlp()
    with watch(model, logdir="block") as block:
        train(model)
    run = watch(model, logdir="line")
    train(model)
    assert repr(run) == "<watch of Sequential in line: running>"
    run.close()
    run.close()
    assert repr(run) == "<watch of Sequential in line: ended>"
    assert run.capture == load("line")
    assert (run.capture.fingerprint, len(run.capture.history.spans)) == (block.capture.fingerprint, 3)
    assert files_in("line/graphs/step=0") == files_in("block/graphs/step=0")


def test_a_dropped_value_goes_on_watching():
    model = mlp()
    watch(model, logdir="dropped")
    gc.collect()
    train(model)
    with watch(model):
        train(model)
    assert len(load("dropped").history.spans) == 3


@pytest.mark.parametrize("steps", [0, 3])
def test_a_cell_that_is_run_again_frees_the_old_model(steps, console):
    outputs, weights = [], []
    with warnings.catch_warnings():
        warnings.simplefilter("error", GraphWarning)
        for _ in range(3):
            model = mlp()
            weights.append(weakref.ref(model[0].weight))
            outputs.append(watch(model))
            train(model, steps=steps)
    gc.collect()
    assert [weight() is None for weight in weights] == [True, True, False]
    assert sum("takes the place of" in line for line in console) == (0 if steps else 2)
    assert not any("nothing was captured" in line for line in console)
    train(model)
    outputs[-1].close()
    assert [output.capture is not None for output in outputs] == [bool(steps), bool(steps), True]


def test_a_block_is_not_ended_by_another_watch():
    model = mlp()
    with watch(model, logdir="outer") as outer:
        inner = watch(model, logdir="inner")
        train(model)
        inner.close()
        train(model)
    assert (len(outer.capture.history.spans), len(inner.capture.history.spans)) == (6, 3)


def test_a_refused_call_leaves_the_running_one_alone():
    model = mlp()
    run = watch(model)
    with pytest.raises(GraphError):
        watch(model, every_n_steps=0)
    train(model)
    run.close()
    assert run.capture


def test_values_that_are_made_ahead_can_be_entered_later():
    models = {"a": mlp(), "b": mlp(), "c": mlp()}
    runs = [watch({name: model}, logdir=name, strict=True) for name, model in models.items()]
    for run, model in zip(runs[::-1], [*models.values()][::-1]):
        with run as entered:
            train(model)
        assert entered is run
    assert [load(name).model.parameters[0].name for name in models] == ["a.0.weight", "b.0.weight", "c.0.weight"]


def test_a_value_can_be_entered_on_another_thread():
    model = mlp()
    run = watch(model, strict=True)

    def work():
        with run:
            train(model)

    on_a_thread(work)
    model(X)  # the tape's mode leaves a thread after an op of that thread
    assert len(run.capture.history.spans) == 3


def test_another_threads_watch_ends_only_once_that_thread_has():
    ours, theirs, runs = mlp(), mlp(), []
    run = watch(ours, logdir="ours")
    on_a_thread(lambda: (runs.append(watch(theirs, logdir="theirs")), train(theirs)))
    train(ours)
    assert "running" in repr(run)
    with watch(ours):
        train(ours)
    assert "ended" in repr(runs[0])
    assert len(load("ours").history.spans) == len(load("theirs").history.spans) == 3


@pytest.mark.parametrize("end", [lambda run: run.close(), lambda run: run.__enter__().__exit__(None, None, None)])
def test_it_can_end_inside_inference_mode(end):
    model = mlp()
    run = watch(model)
    with pytest.warns(GraphWarning, match="nothing was captured"), torch.inference_mode():
        end(run)
    train(model)


def test_close_explains_an_error_that_the_program_survived():
    model = mlp()
    run = watch(model)
    with pytest.raises(RuntimeError):
        model(torch.ones(2, 5))
    with pytest.warns(GraphWarning, match="forward-error"):
        run.close()


def test_strict_raises_at_close_and_not_at_the_next_watch():
    model = mlp()
    with pytest.raises(GraphError, match="nothing was captured"):
        watch(model, strict=True).close()
    watch(model, strict=True)
    train(mlp())
    with pytest.warns(GraphWarning, match="nothing was captured"), watch(model):
        train(model)


SCRIPT = """
import contextlib, multiprocessing, os, signal, sys, torch, lightning_graphviz as lg
from lightning_graphviz.monitor.publisher import Publisher
Publisher.draws_pictures = False
torch.optim.SGD([torch.zeros(1)]).zero_grad()  # its imports are slow, and are shared by the forks

def main(ending, style):
    torch.manual_seed(0)
    model = torch.nn.ModuleDict({"used": torch.nn.Linear(4, 1), "spare": torch.nn.Linear(4, 1)})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    run = lg.watch(model, optimizer, f"{ending}/{style}")
    with run if style == "block" else contextlib.nullcontext():
        for step in range(3):
            optimizer.zero_grad()
            model["used"](torch.ones(2, 5 if (ending, step) == ("error", 2) else 4)).sum().backward()
            optimizer.step()
            if (ending, step) == ("fork", 0) and not os.fork():
                sys.exit()
        if ending == "fork":
            os.wait()
        if ending == "interrupt":
            signal.raise_signal(signal.SIGINT)

for ending in sys.argv[1:]:
    for style in ("block", "line"):
        if ending == "worker":
            worker = multiprocessing.get_context("fork").Process(target=main, args=(ending, style))
            worker.start()
            worker.join()
        elif os.fork():
            os.wait()
        else:
            main(ending, style)
            sys.exit()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="each ending has a forked process")
def test_the_end_of_the_process_gives_what_the_block_gives():
    endings = ["plain", "error", "interrupt", "fork", "worker"]
    Path("train.py").write_text(SCRIPT)
    stderr = subprocess.run([sys.executable, "train.py", *endings], capture_output=True, text=True, check=True).stderr
    assert (stderr.count("\nKeyboardInterrupt"), stderr.count("\nRuntimeError")) == (2, 2)
    for ending in endings:
        block, line = load(f"{ending}/block"), load(f"{ending}/line")
        assert (line.findings, line.run_warnings) == (block.findings, block.run_warnings), ending
        assert (line.history, len(line.history.spans)) == (block.history, 2 if ending == "error" else 3), ending
        assert files_in(f"{ending}/line/graphs") == files_in(f"{ending}/block/graphs")
    assert [finding.code for finding in load("error/line").run_warnings] == ["forward-error"]
