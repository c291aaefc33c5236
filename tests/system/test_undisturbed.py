"""What the callback leaves alone besides the weights: the compiler, loggers, warnings, the console, threads."""

import gc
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
from torch._dynamo import compiled_autograd, convert_frame
from torch._dynamo.utils import counters
from torch.testing._internal.two_tensor import TwoTensor

import lightning_graphviz
from lightning_graphviz import GraphCallback, load, record


def logged_steps(folder):
    return [event.step for event in EventAccumulator(folder).Reload().Scalars("index")]


@pytest.mark.parametrize("limit", [20_000, 10**9])
def test_a_limit_on_file_size_never_reaches_the_users_logger(limit):
    def train():
        limit_file_size(limit)
        model = Lit(logging_step, net=nn.Sequential(*(nn.Linear(4, 4) for _ in range(80)), mlp()))
        return fit(model, loader=data(1), max_steps=100, enable_checkpointing=False).warned

    warned = in_child(train)
    assert len(warned) == (limit == 20_000)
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


def chain(m, x, length=60_000, cut=lambda h: None):
    h = first = m.net(x)
    for _ in range(length):
        cut(h := h.sin())
    return first.sum(), h.sum()


CHAINS = {
    "detached": lambda m, x, y: (ends := chain(m, x, cut=torch.detach))[0] + ends[1].detach(),
    "skipped": lambda m, x, y: chain(m, x) and None,
    "past max_nodes": lambda m, x, y: chain(m, x)[1],
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain_that_is_never_walked_is_freed_without_a_crash(name):
    def train():
        trainer = fit(Lit(CHAINS[name]), GraphCallback(source_lines=True, max_nodes=100), max_steps=1, logger=False)
        gc.collect()
        return trainer.global_step

    assert in_child(train) == 1


def manual(backward=None):
    return Lit(lambda m, x, y: update(m, m.optimizers(), regress(m, x, y), backward), manual=True)


def with_compiled_autograd():
    backward = torch.compile(lambda m, x, y: m.net(x).pow(2).mean().backward(), backend="aot_eager")
    return Lit(backward, manual=True)


def compiled_backward(loss):
    enable = getattr(compiled_autograd, "_enable", None) or compiled_autograd.enable
    with enable(torch.compile(backend="eager")):
        torch.autograd.backward(loss)


def with_compiled_autograd_in_a_hook():
    model = Lit()
    model.backward = compiled_backward
    return model


def with_compiled_optimizer():
    def step(m, x, y):
        regress(m, x, y).backward()
        compiled_step(m.optimizers().optimizer)

    compiled_step = torch.compile(lambda optimizer: (optimizer.step(), optimizer.zero_grad()), backend="eager")
    return Lit(step, lambda m: torch.optim.SGD(m.parameters(), 0.1), manual=True)


def exporting(m, x, y):
    torch.export.export(m.net, (x,), strict=m.batch_idx == 0)
    return regress(m, x, y)


def with_a_break():
    model = Lit(net=nn.Sequential(mlp(4, 4), mlp()))
    model.net[0].register_forward_hook(lambda *_: torch._dynamo.graph_break())
    model.net = torch.compile(model.net, backend="eager")
    return model


COMPILED = {
    "manual optimization": lambda: torch.compile(manual(), backend="eager"),
    "raw backward": lambda: torch.compile(manual(torch.Tensor.backward), backend="eager"),
    "graph break": with_a_break,
    "compiled autograd": with_compiled_autograd,
    "compiled autograd in a hook": with_compiled_autograd_in_a_hook,
    "compiled autograd in a raw backward": lambda: manual(compiled_backward),
    "compiled optimizer": with_compiled_optimizer,
    "export": lambda: Lit(exporting),
}


@pytest.mark.parametrize("name", COMPILED)
def test_the_compiler_sees_none_of_our_code_and_does_the_same_work(name, monkeypatch):
    compiled, real = [], convert_frame._compile
    monkeypatch.setattr(convert_frame, "_compile", lambda code, *a, **k: compiled.append(code) or real(code, *a, **k))
    if not hasattr(compiled_autograd, "_enable") and name.startswith("compiled autograd in"):
        pytest.skip("this torch turns compiled autograd on in another way")
    results = []
    for callback in (pl.Callback(), GraphCallback(every_n_steps=2)):
        torch.compiler.reset()
        counters.clear()
        compiled.clear()
        torch.manual_seed(0)
        with torch._dynamo.config.patch(compiled_autograd=name == "compiled autograd"):
            trainer = fit(model := COMPILED[name](), callback, max_steps=-1, max_epochs=1, limit_train_batches=3)
        recompiles = len(compiled) - len(set(compiled))
        counts = counters["stats"]["unique_graphs"], counters["graph_break"].total(), recompiles
        results.append((counts, [parameter.tolist() for parameter in model.parameters()]))
    assert results[1] == results[0]
    assert compiled or name == "export"
    assert not [code for code in compiled if code.co_filename.startswith(str(Path(lightning_graphviz.__file__).parent))]
    assert (trainer.warned, load(trainer.log_dir).graph().leaves) == ([], len(list(model.parameters())))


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
