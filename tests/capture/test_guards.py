"""Guards of harmlessness that an ordinary run never needs. Each test fails if its guard is taken out."""

import gc
import os
import threading
import time
import weakref
from contextlib import nullcontext
from pathlib import Path
from queue import Queue

import pytest
import torch
from helpers import Lit, captured, fit, in_child, inject_failure, limit_file_size, mlp, no_listener, regress
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.tensorboard import SummaryWriter

from lightning_graphviz import GraphCallback, GraphError, check, watch
from lightning_graphviz.monitor import publisher
from lightning_graphviz.monitor.options import MonitorOptions
from lightning_graphviz.outputs.tensorboard import eventfile
from lightning_graphviz.outputs.tensorboard.eventfile import EventFile
from lightning_graphviz.storage.files import Place
from lightning_graphviz.values.history import History

X = torch.ones(2, 4)


def step(model, optimizer):
    optimizer.zero_grad()
    model(X).square().mean().backward()
    optimizer.step()


def test_a_gradient_without_a_norm_costs_only_its_figure(monkeypatch):
    real = torch.linalg.vector_norm
    monkeypatch.setattr(torch.linalg, "vector_norm", lambda x, *a, **k: real(x, *a, **k) if x.ndim == 1 else 1 / 0)
    monkeypatch.setattr(torch, "_foreach_norm", lambda *_, **__: torch.ones(2) @ torch.ones(3))
    capture = captured(Lit())
    assert [parameter.gradient is None for parameter in capture.model.parameters] == [True, False, True, False]
    assert capture.findings == ()


def test_a_parameter_without_plain_numbers_costs_only_its_figures():
    model = mlp()
    model[0].bias = nn.Parameter(TwoTensor(torch.ones(8), torch.ones(8)))
    with watch(model, strict=True) as run:
        optimizer = torch.optim.SGD(model[2].parameters(), 0.1)  # so that we look whether the others move
        for _ in range(20):
            step(model, optimizer)
    assert run.capture.graph().leaves == 4


def test_a_capture_asks_nothing_of_a_parameters_subclass():
    asked = []

    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            asked.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    def train(callback):
        model = Lit(optimizers=lambda m: torch.optim.SGD(m.parameters(), 0.1))
        model.net[0].bias = nn.Parameter(torch.ones(8).as_subclass(Spy))
        asked.clear()
        return fit(model, callback, enable_checkpointing=False).warned, [*asked]

    assert train(GraphCallback()) == train(False)


@pytest.mark.parametrize("ending", ["normally", "by an exception"])
def test_a_graph_that_the_user_keeps_has_no_hook_of_ours(ending, monkeypatch):
    losses, measured = [], []

    def backward(loss):
        losses.append(loss)
        if ending == "by an exception":
            raise ZeroDivisionError
        loss.backward(retain_graph=True)

    model = Lit(optimizers=lambda m: torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.1))
    regress(model, X, X[:, :1]).backward()  # accumulators get hooks only where `.grad` is taken
    model.backward = backward
    with nullcontext() if ending == "normally" else pytest.raises(ZeroDivisionError):
        fit(model, max_steps=1)
    monkeypatch.setattr(torch.linalg, "vector_norm", lambda *arguments, **_: measured.append(arguments))
    losses[0].backward()
    assert measured == []


def test_after_a_failure_of_ours_nothing_more_is_tried(monkeypatch):
    tries = inject_failure(monkeypatch, "capture.walk.Walk.add_ops")
    assert len(fit(Lit(), GraphCallback(every_n_steps=1)).warned) == len(tries) == 1


@pytest.mark.parametrize("whose", ["named", "found", "another model's"])
def test_an_optimizer_that_the_user_drops_is_freed(whose):
    model, other = mlp(), mlp()
    trained = other if whose == "another model's" else model
    optimizer = torch.optim.Adam(trained.parameters())
    with watch(model, optimizer if whose == "named" else None, every_n_steps=100):
        for _ in range(20):
            step(trained, optimizer)
        dropped = weakref.ref(optimizer)
        optimizer = torch.optim.Adam(model.parameters())
        gc.collect()
        assert dropped() is None
        step(model, optimizer)


def test_half_an_event_is_taken_back():
    def write():
        events = EventFile(Place("events"))
        events.write(Event(step=1))
        limit_file_size(1000)
        with pytest.raises(OSError, match="no room"):
            events.write(Event(step=2, graph_def=bytes(2000)))
        events.write(Event(step=3))

    in_child(write)
    (path,) = Path("events").iterdir()
    assert [Event.FromString(raw).step for raw in RawEventFileLoader(str(path)).Load()] == [0, 1, 3]


def test_under_a_limit_on_file_size_the_users_event_file_is_left_to_the_user():
    def write():
        limit_file_size(10**9)
        EventFile(Place("events"), eventfile.SharedFile("users", threading.Lock(), Queue())).write(Event(step=1))

    Path("users").touch()
    in_child(write)
    assert (Path("users").read_bytes(), len(list(Path("events").iterdir()))) == (b"", 1)


def test_records_do_not_pile_up_behind_a_disk_that_hangs(monkeypatch):
    started, release = threading.Event(), threading.Event()
    monkeypatch.setattr(Place, "patience", 0.1)
    stuck = publisher.Publisher(Place("out"), [], MonitorOptions(), print)
    stuck.publish_history(lambda: (started.set(), release.wait(), History())[-1], to_sinks=False)
    try:
        assert started.wait(60)
        for _ in range(publisher.MOST_RECORDS):
            stuck.publish_history(History, to_sinks=False)
        with pytest.raises(GraphError, match="faster than they can be written"):
            stuck.publish_history(History, to_sinks=False)
    finally:
        release.set()


def test_failures_do_not_pile_up():
    failing = publisher.Publisher(Place("out"), [], MonitorOptions(), print)
    for _ in range(100):
        failing.publish_history(lambda: 1 / 0, to_sinks=False)
    failing.flush()
    assert 0 < len(failing.failures) < 20


def test_we_never_append_while_the_loggers_thread_writes(monkeypatch):
    """Each append is made as Windows makes it: it seeks the end, and later writes there."""
    appended = []

    def append(path, data):
        appended.append(data)
        end = os.path.getsize(path)
        time.sleep(0.002)
        with open(path, "r+b") as file:
            file.seek(end)
            file.write(data)

    writer = SummaryWriter("events")
    writer.flush()
    events = EventFile(Place("events"), eventfile.shared_file(writer))
    monkeypatch.setattr(eventfile, "_append", append)
    ours = threading.Thread(target=lambda: [events.write(Event(step=-1)) for _ in range(50)])
    ours.start()
    for step in range(1, 201):
        writer.add_scalar("loss", 0, step)
        time.sleep(0.0005)
    ours.join()
    writer.close()
    (path,) = Path("events").iterdir()
    steps = [Event.FromString(raw).step for raw in RawEventFileLoader(str(path)).Load()]
    assert len(appended) == 50
    assert sorted(steps) == [-1] * 50 + list(range(201))


@pytest.mark.parametrize("fails", [False, True])
def test_check_puts_gradients_back(fails):
    model = mlp()
    model[0].weight.grad = own = torch.ones(8, 4)
    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        check(model, lambda: model(X).sum() * (1 / (not fails)))
    assert model[0].weight.grad is own
    assert own.eq(1).all()
    assert [parameter.grad for parameter in model.parameters()][1:] == [None] * 3
    assert no_listener()


def test_nothing_of_ours_runs_while_a_cuda_graph_is_recorded(monkeypatch):
    """There is no GPU here, so torch only says that it records."""
    recording, ops = [False], []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            ops[-1].append(func)
            return func(*args, **(kwargs or {}))

    def train(context):
        model = mlp()
        with context(model, optimizer := torch.optim.SGD(model.parameters(), 0.1)):
            for index in range(8):
                recording[0] = index == 5
                ops.extend([[]] * recording[0])
                with Spy() if recording[0] else nullcontext():
                    step(model, optimizer)

    monkeypatch.setattr("lightning_graphviz.monitor.guard.is_recording_cuda_graph", lambda: recording[0])
    train(watch)
    train(lambda *_: nullcontext())
    assert ops[0] == ops[1] != []


def test_replicas_that_run_in_threads_are_no_leak():
    """As those of DataParallel do: each thread counts its ops from zero."""
    model = torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(100)])
    with watch(model, optimizer := torch.optim.Adam(model.parameters()), strict=True) as run:
        for _ in range(14):
            outputs = []
            for _ in range(2):
                replica = threading.Thread(target=lambda outputs=outputs: outputs.append(model(X)))
                replica.start()
                replica.join()
            loss = torch.cat(outputs).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert "graph-leak" not in [finding.code for finding in run.capture.findings]


@pytest.mark.skipif(torch.__version__ < "2.5", reason="this torch has no scaled fused step on the CPU")
def test_steps_that_a_fused_optimizer_skips_are_no_missing_update():
    model, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**40)
    with watch(model, optimizer := torch.optim.AdamW(model.parameters(), fused=True), strict=True) as run:
        for _ in range(40):
            optimizer.zero_grad()
            scaler.scale((model(X).half().float() - 9).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (scaler.get_scale() < 2**20, run.capture.warnings) == (True, ())
