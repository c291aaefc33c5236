"""The first promise: training is the same with the callback as without."""

import copy
import gc
import io
import signal
import warnings
import weakref

import pytest
import pytorch_lightning as pl
import torch
from helpers import (
    QUIET,
    Lit,
    data,
    fit,
    gan,
    inject_failure,
    mlp,
    no_listener,
    regress,
    scaler_plugin,
    update,
)
from noisy_models import checkpointed, noisy, outcome
from pytorch_lightning.callbacks import BackboneFinetuning, LearningRateFinder, StochasticWeightAveraging
from pytorch_lightning.tuner import Tuner
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import GraphCallback, GraphError, load


def copying(m, x, y):
    twin = copy.deepcopy(m.net)
    torch.save(m.net, io.BytesIO())
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in twin.modules())
    return regress(m, x, y)


def frozen_encoder():
    """With padding, torch's fast path gives zeros where its slow path gives numbers."""

    def step(m, x, y):
        padding = torch.arange(len(x))[None] >= 5
        with torch.no_grad():
            x = m.encoder.eval()(x[None], src_key_padding_mask=padding)[0]
        assert not x[5:].any(), "the fast path is off"
        return regress(m, x, y)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 2).requires_grad_(False)
    return Lit(step, encoder=encoder, net=noisy())


def sparse():
    step = lambda m, x, y: F.mse_loss(m.table((x[:, 0] > 0).long()), y)  # noqa: E731
    return Lit(step, lambda m: torch.optim.SparseAdam(m.parameters()), table=nn.Embedding(5, 1, sparse=True))


def nested(m, x, y):
    rows = torch.nested.as_nested_tensor(list(m.net(x).split([3, 5])))
    return rows.relu().to_padded_tensor(0).sum() + regress(m, x, y)


def resizing(m, x, y):
    if m.scale.shape == (1,):
        m.scale.data = x.std(0)
    update(m, m.optimizers(), regress(m, x / m.scale, y), torch.Tensor.backward)


def finetuned():
    model = Lit(lambda m, x, y: regress(m, m.backbone(x), y), backbone=mlp(4, 4), net=noisy())
    model.make_optimizers = lambda m: torch.optim.Adam(m.net.parameters())
    return model


def plain():
    return Lit(net=noisy())


SETUPS = {
    "dropout and BatchNorm": (plain, dict),
    "reentrant checkpointing": (lambda: checkpointed(True), dict),
    "non-reentrant checkpointing": (lambda: checkpointed(False), dict),
    "bf16-mixed": (plain, lambda: {"precision": "bf16-mixed"}),
    "bf16-true": (
        lambda: Lit(lambda m, x, y: (m.net(x) - y).abs().mean(), net=noisy()),
        lambda: {"precision": "bf16-true"},
    ),
    "16-mixed with a scaler": (lambda: Lit(net=mlp()), lambda: {"plugins": [scaler_plugin(init_scale=2.0**18)]}),
    "64-bit": (plain, lambda: {"precision": "64-true"}),
    "accumulation": (plain, lambda: {"accumulate_grad_batches": 3}),
    "LBFGS": (lambda: Lit(optimizers=lambda m: torch.optim.LBFGS(m.parameters(), max_iter=4), net=noisy()), dict),
    "skipped steps": (lambda: Lit(lambda m, x, y: regress(m, x, y) if m.batch_idx % 2 else None), dict),
    "GAN": (gan, dict),
    "resized in the step": (lambda: Lit(resizing, manual=True, net=mlp(), scale=nn.Parameter(torch.ones(1))), dict),
    "raw backward": (lambda: gan(torch.Tensor.backward, toggle=True), dict),
    "overfit_batches": (plain, lambda: {"overfit_batches": 1}),
    "SWA": (
        plain,
        lambda: {
            "callbacks": [StochasticWeightAveraging(0.01, 1)],
            "max_epochs": 3,
            "max_steps": -1,
            "limit_train_batches": 2,
        },
    ),
    "fine-tuning": (finetuned, lambda: {"callbacks": [BackboneFinetuning(1)], "limit_train_batches": 2}),
    "lazy": (lambda: Lit(net=nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(1))), dict),
    "parametrized": (lambda: Lit(net=nn.utils.parametrizations.spectral_norm(nn.Linear(4, 1))), dict),
    "copied in the step": (lambda: Lit(copying, net=noisy()), dict),
    "transformer fast path": (frozen_encoder, dict),
    "sparse": (sparse, dict),
    "nested": (lambda: Lit(nested), dict),
    "forked loaders": (plain, lambda: {"loader": data(num_workers=1, shuffle=True), "limit_train_batches": 1}),
}


@pytest.mark.parametrize("name", SETUPS)
def test_weights_buffers_and_random_state_are_bit_identical(name):
    _, tensors, generators = outcome(*SETUPS[name], False)
    trainer, our_tensors, our_generators = outcome(*SETUPS[name], GraphCallback(every_n_steps=2))
    torch.testing.assert_close(our_tensors, tensors, rtol=0, atol=0)
    assert our_generators == generators
    assert trainer.warned == []
    assert load(trainer.log_dir).graphs[0].leaves


@pytest.mark.parametrize("ending", ["normally", "in forward", "in backward", "by Ctrl-C", "by skipping"])
@pytest.mark.parametrize("manual", [False, True])
def test_nothing_is_left_behind(ending, manual):
    watched = []

    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            watched.extend([weakref.ref(ctx), weakref.ref(x)])
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            if ending == "in backward":
                raise ZeroDivisionError
            return grad

    def step(m, x, y):
        assert not any(ref() for ref in watched), "the last batch's graph is alive"
        loss = Spy.apply(regress(m, x, y))
        if ending in ("in forward", "by Ctrl-C"):
            raise ZeroDivisionError if ending == "in forward" else KeyboardInterrupt
        return loss.backward() if manual else loss

    model, callback = Lit(step, manual=manual), GraphCallback()
    if ending == "by skipping":
        model.on_train_batch_start = lambda *_: -1
    try:
        fit(model, callback, max_epochs=1, limit_train_batches=3)
    except (ZeroDivisionError, SystemExit):
        assert ending not in ("normally", "by skipping")
    else:
        swallows = ending == "by Ctrl-C" and pl.__version__.startswith("2.2.")
        assert ending in ("normally", "by skipping") or swallows
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Lightning ignores it after one
    gc.collect()
    assert watched or ending == "by skipping"
    assert not any(ref() for ref in watched)
    assert no_listener()
    assert not any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters())
    assert callback._runs == {}
    if ending == "in backward" and not manual:
        assert "An exception ended this batch, so it may lack losses." in load("lightning_logs").limits


@pytest.mark.parametrize(
    "target",
    [
        "capture.walk.Walk.add_ops",
        "capture.batch_recorder.BatchRecorder.finish",
        "monitor.pending.judge",
        "integrations.lightning.home_folder",
        "monitor.publisher.complete_dot",
        pytest.param("picture.drawing.fold", marks=pytest.mark.pictures),
        "outputs.tensorboard.writer.to_graphdef",
    ],
)
@pytest.mark.parametrize("build", [plain, lambda: gan(torch.Tensor.backward)])
def test_a_bug_of_ours_is_one_warning_or_under_strict_an_error(target, build, monkeypatch):
    calls = inject_failure(monkeypatch, target)
    trainer = fit(build(), GraphCallback(every_n_steps=1), max_steps=4)
    assert calls
    assert trainer.global_step == 4
    assert trainer.warned == ["ZeroDivisionError: division by zero. Training is not affected."]
    assert no_listener()
    with pytest.raises(ZeroDivisionError):
        fit(build(), GraphCallback(strict=True))


def test_warnings_as_errors_do_not_stop_training(console):
    trainer = pl.Trainer(callbacks=[GraphCallback(max_nodes=2)], max_steps=3, **QUIET)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", module="lightning_graphviz")
        trainer.fit(Lit(), data())
    assert trainer.global_step == 3
    assert "more than max_nodes=2 ops" in console[0]


def test_a_loss_without_a_gradient_keeps_torchs_own_error():
    with pytest.raises(RuntimeError, match="does not require grad"):
        fit(Lit(lambda m, x, y: regress(m, x, y).detach()))
    with pytest.raises(GraphError, match="no output requires a gradient"):
        fit(Lit(lambda m, x, y: regress(m, x, y).detach()), GraphCallback(strict=True))


def test_the_tuner_is_not_captured(console):
    model = Lit(optimizers=lambda m: torch.optim.Adam(m.parameters(), m.lr))
    model.lr = 0.01
    trainer = pl.Trainer(callbacks=[GraphCallback(strict=True)], max_steps=3, **QUIET)
    Tuner(trainer).lr_find(model, data(), num_training=5, update_attr=False)
    assert console == []
    trainer.fit(model, data())
    fit(model, callbacks=[LearningRateFinder(num_training_steps=5, update_attr=False)])
    assert len(console) == 2
