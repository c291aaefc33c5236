"""What the callback leaves alone besides the weights: loggers, warnings, the console, threads."""

import io
import logging
import re
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from helpers import (
    QUIET,
    Lit,
    Stack,
    captured,
    data,
    fit,
    gan,
    in_child,
    limit_file_size,
    logging_step,
    mlp,
    no_listener,
    regress,
    update,
)
from msgspec.structs import replace
from pytorch_lightning.callbacks import RichProgressBar, TQDMProgressBar
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator as PluginAccumulator
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from lightning_graphviz import GraphCallback, load, record


def logged_steps(folder):
    return [event.step for event in EventAccumulator(folder).Reload().Scalars("index")]


@pytest.mark.parametrize("limit", [50_000, 10**9])
def test_a_limit_on_file_size_never_reaches_the_users_logger(limit):
    def train():
        limit_file_size(limit)
        model = Lit(logging_step, net=nn.Sequential(*(nn.Linear(4, 4) for _ in range(80)), mlp()))
        callback = GraphCallback(ignore="no-update")  # so deep a stack gives its first layers no gradient to speak of
        return fit(model, callback, loader=data(1), max_steps=100, enable_checkpointing=False).warned

    warned = in_child(train)
    assert len(warned) == (limit == 50_000)
    assert logged_steps("lightning_logs/version_0") == list(range(100))
    assert PluginAccumulator("lightning_logs/version_0").Reload().PluginTagToContent("lightning_graphviz")


def test_a_reader_that_follows_a_live_run_sees_our_events_and_the_users():
    reader = PluginAccumulator("lightning_logs/version_0")

    def step(m, x, y):
        m.logger.experiment.flush()
        reader.Reload()
        return logging_step(m, x, y)

    fit(Lit(step), max_steps=20)
    assert "autograd/report" in reader.Reload().Tags()["tensors"]
    assert len(reader.Tensors("index")) == 20


def test_a_full_disk_leaves_the_users_event_file_to_the_user(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 100_000}))
    fit(Lit(logging_step))
    ours, users = sorted(Path("lightning_logs/version_0").glob("events*"))
    assert b"autograd/report" in ours.read_bytes()
    assert b"autograd" not in users.read_bytes()


def test_one_callback_serves_several_trainers_at_once():
    callback, together = GraphCallback(), threading.Barrier(3, timeout=60)

    def train(depth):
        model = Lit(lambda m, x, y: (together.wait(), regress(m, x, y), together.wait())[1], net=Stack(depth))
        pl.Trainer(callbacks=[callback], max_steps=3, default_root_dir=str(depth), **QUIET).fit(model, data())
        return sys.getprofile(), sys.gettrace()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(train, [1, 2, 3])) == [(None, threading.gettrace())] * 3
    for depth in (1, 2, 3):
        capture = load(str(depth))
        assert capture.findings == ()
        assert sum(call.kind == "Block" for call in capture.graph().calls) == depth


@pytest.mark.pictures
def test_a_warning_that_is_shown_once_is_shown_once():
    model = Lit(lambda m, x, y: warnings.warn("mine", stacklevel=1) or regress(m, x, y), net=mlp(), spare=mlp())
    trainer = pl.Trainer(callbacks=[GraphCallback(every_n_steps=1)], max_steps=14, **QUIET)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        trainer.fit(model, data())
    assert [str(warning.message) for warning in caught].count("mine") == 1


def test_a_tensor_that_cannot_be_measured_costs_only_its_figure():
    capture = captured(Lit(lambda m, x, y: m.net(TwoTensor(x, x.clone())).pow(2).mean()), max_steps=1)
    assert (capture.graph().leaves, capture.findings) == (4, ())


def test_a_complex_parameter_is_measured_without_a_warning():
    model = Lit(lambda m, x, y: m.net(x + 0j).abs().sum(), lambda m: torch.optim.SGD([m.net.bias], 0.1))
    model.net = nn.Linear(4, 4, dtype=torch.cfloat)
    true = torch.autograd.grad(model.step(model, *next(iter(data()))), model.net.weight)[0].abs().norm().item()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Casting complex")
        warnings.filterwarnings("ignore", r"\[not-optimized")
        pl.Trainer(callbacks=[GraphCallback()], max_steps=2, **QUIET).fit(model, data())
    capture = load("lightning_logs")
    assert capture.model.parameters[0].gradient == pytest.approx(true, rel=1e-3)
    assert [finding.code for finding in capture.warnings] == ["not-optimized"]


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def lines(self):
        """What stands on each line as it ends, with the cursor's returns obeyed."""
        plain = re.sub(r"\x1b\[[?0-9;]*[a-zA-Z]", "", self.getvalue())
        return [line.rpartition("\r")[2] for line in plain.split("\n")]


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_our_lines_stay_off_the_progress_bars_line(bar, monkeypatch):
    rich = pytest.importorskip("rich")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(rich, "_console", None)
    terminal = Terminal()
    monkeypatch.setattr(logging.getLogger("pytorch_lightning"), "handlers", [logging.StreamHandler(terminal)])
    model = Lit(lambda m, x, y: regress(m, x, y).round())
    with redirect_stdout(terminal), redirect_stderr(terminal), warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda *shown: sys.stderr.write(warnings.formatwarning(*shown[:4]))
        options = {**QUIET, "enable_progress_bar": True}
        pl.Trainer(callbacks=[GraphCallback(), bar()], max_steps=100, **options).fit(model, data(1))
    ours = [line for line in terminal.lines() if "GraphCallback" in line]
    assert len(ours) == 2
    assert all(line.startswith("GraphCallback:") for line in ours)


def without_lines(graph):
    return [replace(node, source="") for node in graph.nodes], graph.calls


@pytest.mark.parametrize("tool", ["debugger", "profiler"])
def test_a_debugger_or_profiler_keeps_its_place_and_the_capture_is_the_same(tool):
    alone = captured(gan(torch.Tensor.backward))
    get, put = (sys.gettrace, sys.settrace) if tool == "debugger" else (sys.getprofile, sys.setprofile)
    seen, before = [], get()

    def listener(frame, event, _argument):
        seen.append(event == "call" and frame.f_code is torch.autograd.backward.__code__)

    put(listener)
    try:
        beside = captured(gan(torch.Tensor.backward), max_steps=4)
        assert get() is listener
    finally:
        put(before)
    assert sum(seen) == 4
    assert list(map(without_lines, beside.graphs)) == list(map(without_lines, alone.graphs))


@pytest.mark.parametrize("backward", [None, torch.Tensor.backward])
def test_a_tool_that_saves_and_restores_the_slot_leaves_nothing_of_ours_in_it(backward):
    def step(m, x, y):
        before = sys.gettrace()
        sys.settrace(lambda *_: None)
        update(m, m.optimizers(), regress(m, x, y))
        sys.settrace(before)
        update(m, m.optimizers(), regress(m, x, y).sqrt(), backward)

    assert in_child(lambda: (fit(Lit(step, manual=True), max_steps=8).warned, no_listener())) == ([], True)


def test_torchs_profiler_may_start_in_the_captured_batch():
    def step(m, x, y):
        with torch.profiler.profile(with_stack=True):
            return regress(m, x, y)

    assert len(captured(Lit(step), max_steps=1).graph().calls) == 5


def test_a_debugger_that_starts_in_mid_forward_puts_no_op_in_a_wrong_module():
    model, before = nn.Sequential(mlp(4, 4), mlp()), sys.gettrace()
    model[0].register_forward_hook(lambda *_: sys.settrace(lambda *_: None))
    try:
        with record(model) as recording:
            graph = recording.trace(model(torch.ones(1, 4)).sum())
    finally:
        sys.settrace(before)
    last_layer = [node for node in graph.nodes if node.name.startswith("Addmm")][-1]
    assert graph.call_of(last_layer).path in ("", "1.2")
