"""The tape only watches: torch computes the same under it, and nothing of the interpreter is touched."""

import gc
import random
import signal
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import pytest
import torch
from helpers import Lit, adam, captured, data, fit, in_child, mlp, no_listener, regress
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from lightning_graphviz import GraphCallback, load, record, watch
from lightning_graphviz.capture.tape import PATIENCE

X = torch.ones(2, 4)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(steps=3, loss=lambda net, _: net(X).square().mean(), **options):
    net = mlp()
    with watch(net, optimizer := adam(net), **options) as run:
        for step in range(steps):
            update(optimizer, loss(net, step))
    return run.capture


class Spy(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


def test_the_users_locals_stay_as_they_were(rate=0.1):
    config = locals()
    train()
    assert config == {"rate": 0.1}


@pytest.mark.parametrize("loop", ["watch", "lightning"])
def test_no_trace_or_profile_function_is_set_and_the_collector_stays_on(loop, monkeypatch):
    before, seen = (sys.gettrace(), sys.getprofile()), []
    monkeypatch.setattr(gc, "disable", lambda: seen.append("collector off"))

    def note(loss):
        seen.append((sys.gettrace(), sys.getprofile()))
        return loss

    if loop == "watch":
        train(loss=lambda net, step: note(net(X).sum() * (1 + (step == 2))), every_n_steps=1)
    else:
        fit(Lit(lambda m, x, y: note(regress(m, x, y).sqrt() if m.batch_idx else regress(m, x, y))))
    assert seen == [before] * 3


def test_the_capture_is_the_same_beside_a_debugger_and_a_profiler():
    def loss(net, _):
        guess = net(X)
        spread = guess.detach().std() + 1
        return guess.square().mean() + spread

    def run():
        torch.manual_seed(0)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return train(loss=loss)

    def tracer(*_):
        return tracer

    captures, before = [], (sys.gettrace(), sys.getprofile())
    for tool in (None, tracer):
        sys.settrace(tool), sys.setprofile(tool)
        try:
            captures.append(run())
        finally:
            sys.settrace(before[0]), sys.setprofile(before[1])
    alone, beside = captures
    assert (beside.graphs, beside.findings) == (alone.graphs, alone.findings)
    assert [finding.subjects for finding in alone.warnings] == [("spread",)]


def test_code_without_a_source_file_lacks_only_its_names():
    source = (
        "def loss(net, _):\n  guess = net(X)\n  big = guess.square().mean()\n  return big + 0.5 * guess.abs().mean()"
    )
    exec(compile(source, "<generated>", "exec"), scope := {"X": X})
    graph = train(loss=scope["loss"]).graph()
    assert [(term.name, term.weight) for term in graph.terms] == [("Pow", 1), ("Abs", 0.5)]
    assert [call.path for call in graph.calls] == ["", "0", "1", "2"]


def test_in_a_notebook_a_place_is_a_cell_and_a_line():
    def run():
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance(user_ns={"net": mlp(), "X": X, "record": record})
        shell.run_cell("def loss():\n    size = net(X).abs().mean()\n    return 2 * size", store_history=True)
        shell.run_cell("with record(net) as recording:\n    graph = recording.trace(loss())", store_history=True)
        return [(term.name, term.source) for term in shell.user_ns["graph"].terms]

    assert in_child(run) == [("size", "Cell In[1]:2")]


class Preempted(RuntimeError):
    pass


@pytest.mark.parametrize("error", [Preempted, KeyboardInterrupt])
def test_an_exception_from_a_signal_handler_always_reaches_the_user(error):
    def run():
        def handler(*_):
            raise error

        def loss(net, step):
            if step == 0:
                signal.setitimer(signal.ITIMER_REAL, draw.uniform(1e-5, 0.03))
            return net(X).square().mean().sqrt()

        signal.signal(signal.SIGALRM, handler)
        draw, reached = random.Random(0), 0
        gc.disable()  # Python itself drops an exception that is raised in a callback of a collection
        for _ in range(40):
            gc.collect()
            try:
                train(500, loss, every_n_steps=2)
            except error:
                reached += 1
        return reached, len(train(logdir="later").graph().calls), no_listener()

    assert in_child(run) == (40, 4, True)


def test_a_backward_pass_never_runs_under_the_tape():
    modes = []

    def loss(net, _):
        guess = net(X)
        guess.register_hook(lambda _: modes.append(torch._C._len_torch_dispatch_stack()))
        (slope,) = torch.autograd.grad(guess.prod(), net[0].weight, create_graph=True)
        return slope.square().sum() + guess.sum()

    train(1, loss)
    assert modes == [0, 0]


@pytest.mark.parametrize("around", ["the run", "both passes", "the forward pass"])
def test_a_mode_of_the_users_keeps_its_place(around):
    net, spy = mlp(), Spy()
    optimizer = adam(net)
    with spy if around == "the run" else nullcontext(), watch(net, optimizer) as run:
        for _ in range(3):
            with spy if around == "both passes" else nullcontext():
                with spy if around == "the forward pass" else nullcontext():
                    loss = net(X).sum()
                update(optimizer, loss)
    assert spy.ops.count(torch.ops.aten.tanh.default) == 3
    assert len(run.capture.graph().calls) == 4
    assert no_listener()


def test_a_flop_counter_counts_the_same():
    def flops(callback):
        with FlopCounterMode(display=False) as counter:
            fit(Lit(), callback, max_steps=2)
        return counter.get_total_flops()

    assert flops(GraphCallback()) == flops(False) > 0


@pytest.mark.parametrize("inference", [True, False])
def test_the_tape_does_not_end_inside_a_scope_that_counts_on_it(inference):
    def run():
        net = mlp()
        with watch(net, optimizer := adam(net)) as run:
            for _ in range(4):
                with torch.inference_mode(inference):
                    for _ in range(PATIENCE // 4 if inference else 0):
                        net(X)
                    if not inference:
                        update(optimizer, net(X).sum())
                if inference:
                    update(optimizer, net(X).sum())
        return len(run.capture.graph().calls), no_listener(), (X + 1).sum().item()

    assert in_child(run) == (4, True, 16)


@pytest.mark.parametrize(
    "turn", [lambda net: net(X).argmax().item(), lambda net: torch.autograd.grad(net(X).sum(), net[0].bias)]
)
def test_a_long_stretch_without_a_pass_ends_the_tape_and_the_next_batch_is_measured(turn):
    net = mlp()
    with watch(net, optimizer := adam(net)) as run:
        for _ in range(PATIENCE // 4):
            turn(net)
        assert torch._C._len_torch_dispatch_stack() == 0
        for _ in range(4):
            update(optimizer, net(X).sum())
    assert (run.capture.step, len(run.capture.graph().calls), load("runs")) == (0, 4, run.capture)
    assert run.capture.limits == ("Step 0 began with a long stretch of other ops, so the figures are of step 1.",)


def test_batches_that_return_no_loss_are_not_taped_for_long():
    modes = []

    def step(m, x, y):
        modes.append(torch._C._len_torch_dispatch_stack())
        losses = [regress(m, x, y) for _ in range(PATIENCE // 40)]
        return losses[0] if m.batch_idx >= 12 else None

    capture = captured(Lit(step), max_steps=-1, max_epochs=1)
    assert (modes[0], modes[10:13], modes[13]) == (1, [0] * 3, 1)
    assert len(capture.graph().calls) == 5


def test_a_long_forward_pass_that_builds_a_graph_is_taped_to_its_end():
    def loss(net, _):
        state = X
        for _ in range(PATIENCE):
            state = (state + net[0].bias[:4]).neg()
        return net(state).sum()

    capture = train(1, loss)
    assert (capture.limits, len(capture.graph().calls)) == ((), 4)


def test_the_wrapper_is_taken_off_after_runs_in_threads_and_after_an_exception():
    together = threading.Barrier(3, timeout=60)

    def job(index):
        def loss(net, step):
            together.wait() if step == 0 else 1 / (index or step - 2)
            return net(X).sum()

        with nullcontext() if index else pytest.raises(ZeroDivisionError):
            train(3 + 20 * index, loss, logdir=str(index))
        return len(load(str(index)).graph().calls)

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(job, range(3))) == [4] * 3
    assert no_listener()


def test_a_wrapper_that_another_tool_puts_over_ours_stays():
    torchs, calls = torch.autograd._engine_run_backward, []
    net = mlp()
    try:
        with watch(net, optimizer := adam(net)):
            ours = torch.autograd._engine_run_backward
            torch.autograd._engine_run_backward = lambda *a, **k: (calls.append(1), ours(*a, **k))[1]
            update(optimizer, net(X).sum())
        assert (len(train(2, logdir="next").graphs), len(calls)) == (1, 3)
    finally:
        torch.autograd._engine_run_backward = ours
        train(1, logdir="last")
    assert torch.autograd._engine_run_backward is torchs


def test_a_failed_pass_is_freed_and_its_retry_is_captured():
    failed = []

    def fail(_):
        failed.append(1)
        raise MemoryError

    net, x = mlp(), torch.ones(8, 4)
    saved = weakref.ref(x.untyped_storage())
    with watch(net, optimizer := adam(net)) as run:
        for batch in (x, X):
            hidden = net(batch)
            if batch is not X:
                hidden.register_hook(fail)
            with suppress(MemoryError):
                update(optimizer, hidden.sum())
            x = hidden = None
        del batch
        assert (failed, saved()) == ([1], None)
    assert (run.capture.graph().gradless.stand_ins[0].shape, run.capture.limits, run.capture.findings) == (
        (2, 4),
        (),
        (),
    )


def test_a_finished_watch_frees_its_model_without_a_collection():
    def trial():
        net = mlp()
        with watch(net, optimizer := adam(net)):
            for x, y in data():
                update(optimizer, F.mse_loss(net(x), y) * 2)
        return weakref.ref(net[0].weight)

    trial()
    gc.disable()
    try:
        assert trial()() is None
    finally:
        gc.enable()


def test_calls_of_one_module_from_one_place_are_told_apart():
    cell = nn.Sequential(nn.Linear(4, 4))
    with record(cell) as recording:
        graph = recording.trace(sum(cell(X).sum() for _ in range(3)))
    assert [call.path for call in graph.calls] == ["", "0", "0", "0"]


def test_on_a_torch_that_would_stop_compiling_the_tape_stays_off_and_the_capture_says_so(monkeypatch):
    monkeypatch.setattr("lightning_graphviz.capture.private.mode_would_stop_compiling", lambda: True)
    modes = []
    capture = train(loss=lambda net, _: modes.append(torch._C._len_torch_dispatch_stack()) or net(X).sum())
    assert (modes, capture.graph().leaves, capture.findings) == ([0] * 3, 4, ())
    assert "can't watch ops beside torch.compile" in capture.limits[0]
