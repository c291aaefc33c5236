"""What only a GPU can show. All of it is skipped without CUDA."""

import gc
import os
import warnings
from contextlib import contextmanager, nullcontext
from itertools import pairwise

import lightning_fabric
import pytest
import pytorch_lightning as pl
import torch
from devices import CASES
from helpers import Lit, Net, Stack, adam, data, fit, mlp, op_names, regress
from nan_runs import BACKWARD, BAD, FORWARD, hurting, train
from noisy_models import checkpointed, noisy
from torch import nn
from torch.nn import functional as F

import lightning_graphviz
from lightning_graphviz import GraphCallback, GraphError, GraphWarning, diff, load, watch

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

GPU = "cuda"
ON_GPU = {"accelerator": GPU, "devices": 1, "logger": False, "enable_checkpointing": False}
PRECISIONS = ["32-true", "bf16-mixed", "16-mixed"]
STEPS = 24


@pytest.fixture(autouse=True)
def deterministic(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def recurrent():
    step = lambda m, x, y: regress(m, m.rnn(x[None])[0][0], y)  # noqa: E731
    return Lit(step, rnn=nn.LSTM(4, 4, 2, dropout=0.2, batch_first=True), net=mlp())


def attending():
    step = lambda m, x, y: regress(m, m.layer(m.embed(x)[None])[0], y)  # noqa: E731
    return Lit(step, embed=mlp(4, 16), layer=nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), net=mlp(16, 1))


def compiled(mode=None):
    torch.compiler.reset()
    return Lit(net=torch.compile(noisy(), mode=mode))


MODELS = {
    "dropout": lambda: Lit(net=noisy()),
    "recurrent": recurrent,
    "attention": attending,
    "checkpoint": lambda: checkpointed(False),
    "reentrant": lambda: checkpointed(True),
    "compiled": compiled,
    "cuda graphs": lambda: compiled("reduce-overhead"),
    "fused": lambda: Lit(optimizers=lambda m: torch.optim.Adam(m.parameters(), 0.01, fused=True), net=noisy()),
}


def lightning(precision, ours, build=MODELS["dropout"], **options):
    model = build()
    callback = ours and GraphCallback(dirpath="out")
    trainer = fit(model, callback, precision=precision, max_steps=STEPS, **ON_GPU, **options)
    assert trainer.warned == []
    return model


def regressor():
    return Net(regress, net=noisy())


def batches():
    return ((x.to(GPU), y.to(GPU)) for x, y in data(rows=8 * STEPS))


def plain(precision, ours):
    model = regressor().to(GPU)
    optimizer, scaler = adam(model), torch.amp.GradScaler(GPU, enabled=precision == "16-mixed")
    dtype = torch.float16 if precision == "16-mixed" else torch.bfloat16
    with watch(model, optimizer, logdir="out") if ours else nullcontext():
        for batch in batches():
            with torch.autocast(GPU, dtype, enabled=precision != "32-true"):
                loss = model(*batch)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return model


def fabric(precision, ours):
    callbacks = [GraphCallback(dirpath="out")] * ours
    fabric = lightning_fabric.Fabric(accelerator=GPU, devices=1, precision=precision, callbacks=callbacks)
    net = regressor()
    model, optimizer = fabric.setup(net, adam(net))
    for batch in batches():
        fabric.backward(model(*batch))
        optimizer.step()
        optimizer.zero_grad()
    return net


def forget_accelerate():
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)


def accelerate(precision, ours):
    from accelerate import Accelerator

    forget_accelerate()
    accelerator = Accelerator(mixed_precision=dict(zip(PRECISIONS, ["no", "bf16", "fp16"]))[precision])
    net = regressor()
    model, optimizer = accelerator.prepare(net, adam(net))
    with watch(model, optimizer, logdir="out") if ours else nullcontext():
        for batch in batches():
            accelerator.backward(model(*batch))
            optimizer.step()
            optimizer.zero_grad()
    return net


def transformers(precision, ours):
    from transformers import Trainer, TrainingArguments

    forget_accelerate()
    net = regressor()
    net.forward = lambda x, y: {"loss": regress(net, x, y)}
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "remove_unused_columns": False}
    half = {"bf16": precision == "bf16-mixed", "fp16": precision == "16-mixed"}
    arguments = TrainingArguments("trainer", max_steps=STEPS, **quiet, **half)
    callbacks = [lightning_graphviz.TransformersCallback(dirpath="out")] * ours
    Trainer(net, arguments, train_dataset=[{"x": x, "y": y} for x, y in data().dataset], callbacks=callbacks).train()
    return net


LOOPS = [lightning, plain, fabric, accelerate, transformers]


def end_state(loop, *arguments, **options):
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = loop(*arguments, **options)
    assert [str(warning.message) for warning in caught if warning.category is GraphWarning] == []
    return model.state_dict(), torch.get_rng_state(), torch.cuda.get_rng_state()


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", MODELS)
def test_lightning_trains_the_same_and_gives_no_warning(name, precision):
    alone, watched = (end_state(lightning, precision, ours, MODELS[name]) for ours in (False, True))
    torch.testing.assert_close(watched, alone, rtol=0, atol=0)
    assert all(parameter.gradient is not None for parameter in load("out").model.parameters)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("loop", LOOPS[1:])
def test_other_loops_train_the_same_and_give_no_warning(loop, precision):
    alone, watched = (end_state(loop, precision, ours) for ours in (False, True))
    torch.testing.assert_close(watched, alone, rtol=0, atol=0)
    assert op_names(load("out").graph())[-1] == "MseLoss"


@pytest.mark.parametrize("loop", LOOPS)
def test_gradient_norms_are_without_the_scale(loop):
    """The scaler skips the first steps, so the two are of different batches."""
    loop("16-mixed", True)
    capture = load("out")
    assert capture.observed.loop.scale >= 256
    assert 0.05 < max(parameter.gradient for parameter in capture.model.parameters) < 20


def test_a_scaled_gradient_has_the_norm_that_autograd_gives():
    model = Lit()
    gradients = torch.autograd.grad(regress(model, *next(iter(data()))), list(model.parameters()))
    plugin = pl.plugins.MixedPrecision("16-mixed", GPU, torch.amp.GradScaler(GPU, init_scale=1024))
    fit(model, GraphCallback(dirpath="out"), plugins=[plugin], **ON_GPU)
    norms = [parameter.gradient for parameter in load("out").model.parameters]
    assert norms == pytest.approx([gradient.norm().item() for gradient in gradients], rel=0.02)


@pytest.mark.parametrize("name", ["dropout", "checkpoint", "reentrant"])
def test_modules_and_lines_are_those_of_a_cpu_run(name):
    def places(accelerator):
        fit(MODELS[name](), GraphCallback(dirpath=accelerator), **ON_GPU | {"accelerator": accelerator})
        graph = load(accelerator).graph()
        return {(graph.call_of(node).path, node.source, node.hides) for node in graph.nodes if node.kind == "op"}

    on_gpu = places(GPU)
    assert on_gpu == places("cpu")
    assert all(source for _, source, _ in on_gpu)
    assert not diff("cpu", GPU).changes


@pytest.mark.parametrize("depth", [1, 30])
@pytest.mark.parametrize(("op", "hurt"), [*FORWARD.items(), *BACKWARD.items()])
def test_a_nan_is_found(op, hurt, depth):
    (warning,) = train(hurting(hurt, net=Stack(depth)), **ON_GPU)
    assert f"At step {BAD} " in warning
    assert f"{op} in middle" in warning


def test_a_nan_loss_is_found_under_a_scaler():
    (warning,) = train(hurting(FORWARD["Log"]), precision="16-mixed", **ON_GPU)
    assert "made by Log in middle" in warning


def test_strict_stops_before_the_weights_are_spoilt():
    model = hurting(FORWARD["Log"])
    with pytest.raises(GraphError, match=f"At step {BAD}"):
        train(model, options={"strict": True}, **ON_GPU)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def readings_by_step(meter, callback, build, precision):
    """What `meter` reads at each batch's start, once the first captures are over."""
    readings = []
    hook = pl.callbacks.LambdaCallback(on_train_batch_start=lambda *_: readings.append(meter()))
    torch.manual_seed(0)
    trainer = pl.Trainer(
        callbacks=[hook, callback] if callback else [hook],
        precision=precision,
        max_epochs=1,
        enable_progress_bar=False,
        **ON_GPU,
    )
    trainer.fit(build(), data(rows=8 * 48))
    return readings[STEPS:]


@contextmanager
def counted_waits():
    """torch warns each time that the host waits for the device."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("synchronizing" in str(warning.message) for warning in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("follow", [True, False])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("build", [attending, lambda: Lit(lambda m, x, y: (regress(m, x, y) + 1).log().sqrt())])
def test_a_step_waits_for_the_device_at_most_once(build, precision, follow):
    def waits(callback):
        with counted_waits() as count:
            return [after - before for before, after in pairwise(readings_by_step(count, callback, build, precision))]

    extra = {ours - alone for ours, alone in zip(waits(GraphCallback(dirpath="out", follow=follow)), waits(None))}
    assert extra == {int(follow)}


@pytest.mark.parametrize("precision", PRECISIONS)
def test_no_memory_is_kept(precision):
    def wide():
        return Lit(lambda m, x, y: F.mse_loss(m.net(x.repeat(512, 1)), y.repeat(512, 1)), net=mlp(4, 1024, 1024, 1))

    def memory(callback):
        gc.collect()
        before = torch.cuda.memory_allocated()
        during = readings_by_step(torch.cuda.memory_allocated, callback, wide, precision)
        gc.collect()
        return max(during) - before, torch.cuda.memory_allocated() - before

    memory(None)  # cuBLAS keeps its workspace
    callback = GraphCallback(dirpath="out")
    (during, after), (during_alone, after_alone) = memory(callback), memory(None)
    assert (
        during - during_alone <= 512 * 1024
    )  # the signs and the figures of the first step; one activation has 8 MB or more
    assert after == after_alone


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.autocast])
def test_the_same_code_is_the_same_on_both_devices(name):
    """Autocast has other rules on each device, so there the precision really differs."""
    torch.use_deterministic_algorithms(False)
    assert not diff(CASES[name].graph("cpu"), CASES[name].graph(GPU)).changes
