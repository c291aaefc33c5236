"""Loops that do not keep to one pass and one step for each batch, and the ways in which a run can end."""

import gc
import threading
import warnings
from pathlib import Path

import lightning_fabric
import pytest
import torch
from helpers import data, files_in, inject_failure, mlp, needs_shapes, no_listener
from loops import LOOPS, Job, adam
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import GraphCallback, GraphError, GraphWarning, TransformersCallback, load, watch
from lightning_graphviz.integrations.finalizer import Finalizer

pytestmark = pytest.mark.filterwarnings("ignore::lightning_graphviz.GraphWarning")

X = torch.ones(2, 4)


def update(optimizer, loss, backward=torch.Tensor.backward):
    optimizer.zero_grad()
    backward(loss)
    optimizer.step()


def codes(findings):
    return [finding.code for finding in findings]


def fabric_with(callback):
    return lightning_fabric.Fabric(accelerator="cpu", callbacks=[callback])


def skip_without_transformers(loop="transformers"):
    if loop == "transformers":
        pytest.importorskip("transformers")


def test_an_inner_loop_on_one_batch_of_a_loader_is_one_batch():
    generator, critic = mlp(4, 8, 4), mlp()
    first, second = adam(generator), adam(critic)
    with watch({"generator": generator, "critic": critic}, every_n_steps=9) as run:
        for x, _ in data(rows=160):
            for _ in range(3):
                update(second, critic(generator(x).detach()).square().mean())
            update(first, critic(generator(x)).mean())
    assert files_in("runs/graphs") == ["step=0"]
    assert [graph.name for graph in run.capture.graphs] == ["critic", "critic-2", "critic-3", "generator"]
    assert run.capture.graphs[0].calls[0].kind == "Models"


def test_a_gan_on_a_batch_that_was_fetched_once_has_two_losses():
    generator, critic = mlp(4, 8, 4), mlp()
    first, second = adam(generator), adam(critic)
    with watch({"generator": generator, "critic": critic}) as run:
        x, _ = next(iter(data()))
        for _ in range(4):
            update(second, critic(generator(x).detach()).square().mean())
            update(first, critic(generator(x)).mean())
    assert len(run.capture.graphs) == 2


def test_the_losses_that_one_line_takes_before_a_step_are_one_batch():
    body, heads = mlp(4, 8, 4), nn.ModuleList(mlp() for _ in range(10))
    optimizer = adam(nn.ModuleList([body, heads]))
    with watch({"body": body, "heads": heads}, strict=True) as run:
        for _ in range(20):
            optimizer.zero_grad()
            for head in heads:
                head(body(X)).square().mean().backward()
            optimizer.step()
    assert (files_in("runs/graphs"), len(run.capture.graphs), run.capture.findings) == (["step=0"], 10, ())


@pytest.mark.parametrize("prefetch", [list, iter])
def test_accumulation_gives_one_graph(prefetch):
    model = mlp()
    optimizer = adam(model)
    with watch(model, strict=True) as run:
        for _ in range(3):
            for x, y in prefetch(data(rows=32)):
                F.mse_loss(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert (files_in("runs/graphs"), len(run.capture.graphs)) == (["step=0"], 1)


@pytest.mark.parametrize("keeps_models", [False, True])
def test_fabric_captures_every_fold(keeps_models):
    callback, kept = GraphCallback(strict=True), []
    fabric = fabric_with(callback)
    for width in range(2, 6):
        net = mlp(4, width, 1)
        model, optimizer = fabric.setup(net, adam(net))
        kept += [model, optimizer] * keeps_models
        for _ in range(3):
            update(optimizer, model(X).square().mean(), fabric.backward)
        assert (callback.capture.model.parameters[0].shape, callback.capture.findings) == ((width, 4), ())
    fabric.call("on_train_end")
    assert len(files_in("graphs")) == 4
    assert no_listener()


def test_one_callback_serves_two_live_fabrics():
    callback, jobs = GraphCallback(strict=True), []
    for net in (mlp(4, 2, 1), mlp(4, 3, 1)):
        fabric = fabric_with(callback)
        jobs.append((fabric, *fabric.setup(net, adam(net))))
    for _ in range(3):
        for fabric, model, optimizer in jobs:
            update(optimizer, model(X).square().mean(), fabric.backward)
    jobs[0][0].call("on_train_end")
    update(optimizer, model(X).sin().mean(), fabric.backward)  # the other goes on
    fabric.call("on_train_end")
    assert callback.capture.step == 3
    shapes = {load(Path("graphs", step)).model.parameters[0].shape for step in files_in("graphs")}
    assert shapes == {(2, 4), (3, 4)}


def test_one_callback_serves_a_trainer_inside_another(monkeypatch):
    skip_without_transformers()
    callback, calls = TransformersCallback(strict=True), []
    monkeypatch.setattr(Job, "callbacks", lambda *_: [callback])
    monkeypatch.setattr("accelerate.state.AcceleratorState._reset_state", lambda **_: None)

    def loss(m, x, y):
        if not calls:
            calls.append(1)
            LOOPS["transformers"](Job(batches=2), "inner")
        return F.mse_loss(m.head(m.body(x)), y)

    LOOPS["transformers"](Job(loss, batches=2), "outer")
    assert load("inner").fingerprint == load("outer").fingerprint


def test_fabrics_optimizer_of_replaced_parameters_is_stale():
    callback, net = GraphCallback(), nn.Sequential(mlp())
    fabric, optimizer = fabric_with(callback), adam(net)
    net[0] = mlp()
    model, optimizer = fabric.setup(net, optimizer)
    for _ in range(3):
        update(optimizer, model(X).square().mean(), fabric.backward)
    fabric.call("on_train_end")
    assert codes(callback.capture.warnings) == ["stale-optimizer"]


@pytest.mark.parametrize("scaled_ahead", [False, True])
def test_only_a_scaled_loss_is_divided_by_the_scale(scaled_ahead):
    models = {name: nn.Linear(4, 1, bias=False) for name in "abc"}
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    with watch(models) as run:
        a = scaler.scale(models["a"](X).sum())
        b = scaler.scale(models["b"](X).sum()) if scaled_ahead else None
        a.backward()
        (b if scaled_ahead else scaler.scale(models["b"](X).sum())).backward()
        (models["c"](X).sum() * 1.0).backward()
    assert [parameter.gradient for parameter in run.capture.model.parameters] == pytest.approx([4, 4, 4])


def test_an_overflow_after_a_missed_scale_call_is_no_fault():
    model, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = adam(model)

    def scaled_elsewhere(loss):
        return scaler.scale(loss)

    with watch(model, strict=True):
        for step in range(30):
            optimizer.zero_grad()
            loss = model(X).square().mean() * (1e36 if step == 25 else 1.0)
            (scaler.scale(loss) if step < 20 else scaled_elsewhere(loss)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2**16


@pytest.mark.parametrize("loop", ["fabric", "transformers"])
def test_a_carried_state_that_ends_training_is_explained(loop):
    skip_without_transformers(loop)
    carried = [0]

    def loss(m, x, y):
        carried[0] = m.body(x + carried[0])
        return F.mse_loss(m.head(carried[0]), y)

    with pytest.raises(RuntimeError, match=r"a second time|inplace operation"):
        LOOPS[loop](Job(loss, options={}), "ours")
    gc.collect()
    assert codes(load("ours").warnings) == ["graph-leak"]
    assert load("ours").observed.trouble.reran_old_graph


@pytest.mark.parametrize(("passes", "ddp"), [(1, "will fail"), (2, "")])
def test_ddp_will_fail_only_with_one_pass_for_each_step(passes, ddp):
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        model = nn.parallel.DistributedDataParallel(mlp())
        optimizer = adam(model)
        with watch(model) as run:
            for _ in range(passes):
                model(X).sum().backward()
            optimizer.step()
    finally:
        torch.distributed.destroy_process_group()
    assert run.capture.observed.loop.ddp == ddp


def test_a_finalizer_on_another_thread_leaves_the_end_to_the_exit(monkeypatch):
    at_exit, ends = [], []
    monkeypatch.setattr("atexit.register", at_exit.append)
    thread = threading.Thread(target=Finalizer(lambda _: ends.append(1)))
    thread.start()
    thread.join()
    assert ends == []
    at_exit[0]()
    assert ends == [1]


@pytest.mark.parametrize(
    "broken",
    [
        "capture.tape.Tape._record",
        "capture.stack.StackReader.place",
        "capture.private.called_module",
        "capture.ledger.Ledger.backward_ends",
        "integrations.fabric._FabricRun.__init__",
        "integrations.fabric._FabricRun.add",
        "integrations.transformers._training_of",
    ],
)
def test_a_failure_of_ours_in_the_users_calls_does_not_stop_training(broken, monkeypatch):
    loop = "transformers" if "transformers" in broken else "fabric"
    skip_without_transformers(loop)
    calls = inject_failure(monkeypatch, broken)
    LOOPS[loop](Job(batches=3, options={}), "ours")
    gc.collect()
    assert calls
    assert no_listener()


def test_passes_are_no_steps_while_a_remade_optimizer_has_yet_to_step():
    model = mlp()
    optimizer = adam(model)
    with watch(model, every_n_steps=1) as run:
        update(optimizer, model(X).sum())
        optimizer = adam(model)
        gc.collect()
        for _ in range(8):
            model(X).sum().backward()
        optimizer.step()
        update(optimizer, model(X).sin().sum())
    assert run.capture.step == 2
    assert len(load("runs/graphs/step=0").graphs) == 1


def test_a_second_network_with_its_own_optimizer_is_only_noted():
    generator, critic = mlp(4, 8, 4), mlp()
    first, second = adam(generator), adam(critic)
    with watch(generator, first, strict=True) as run:
        for _ in range(20):
            update(second, critic(generator(X).detach()).square().mean())
            update(first, critic(generator(X)).mean())
    assert set(codes(run.capture.findings)) == {"unregistered-parameter"}
    assert "a dict of both models" in run.capture.findings[0].message


@needs_shapes  # the same versions of torch show saved tensors
def test_transformers_names_the_batchs_entry_that_has_a_nan(monkeypatch):
    skip_without_transformers()
    loader = Job().data()
    for x, _ in loader.dataset:
        x[0] = float("nan")
    monkeypatch.setattr(Job, "data", lambda _: loader)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GraphWarning)
        LOOPS["transformers"](Job(options={}), "ours")
    assert "batch['x']" in " ".join(str(warning.message) for warning in caught).replace('"', "'")


def test_a_mistyped_option_is_refused_with_the_valid_names():
    message = "no option 'every_n_step'. The options are dirpath, every_n_steps"
    with pytest.raises(GraphError, match=message), watch(mlp(), every_n_step=1):
        pass
    skip_without_transformers()
    with pytest.raises(GraphError, match=message):
        TransformersCallback(every_n_step=1)


def test_a_step_inside_another_optimizers_step_is_not_counted():
    class Outer(torch.optim.Optimizer):
        def __init__(self, model):
            super().__init__(model.parameters(), {})
            self.inner = adam(model)

        def step(self):
            self.inner.step()

    model = mlp()
    optimizer = Outer(model)
    with watch(model, every_n_steps=1) as run:
        for last in (torch.sum, torch.sum, torch.mean):
            update(optimizer, last(model(X)))
    assert (run.capture.step, run.capture.model.optimizers) == (2, ("Outer",))
