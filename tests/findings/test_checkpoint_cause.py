"""`no-gradient` names reentrant checkpointing where that is the cause, and only there."""

from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import QUIET, Lit, adam, captured, data, mlp, regress
from pytorch_lightning import Trainer
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from lightning_graphviz import GraphCallback, GraphWarning, check, load, watch

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs")
reentrant = partial(checkpoint, use_reentrant=True)
TORCHS_ERROR = "^element 0 of tensors does not require grad"


class Opaque(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, module, x):
        return module(x)


def findings(run):
    net, x = nn.ModuleDict({"adapter": mlp(4, 4, 4), "head": mlp()}), torch.randn(8, 4)
    return check(net, lambda: net.head(run(net.adapter, x)).square().mean())


STARVED = {
    "a module": (reentrant, ("adapter",)),
    "a function": (lambda block, x: reentrant(lambda h: h + block(h), x), ("adapter",)),
    "a forward method": (lambda block, x: block[2](reentrant(block[0].forward, x)), ("adapter.0",)),
    "nested": (lambda block, x: reentrant(partial(reentrant, block), x), ("adapter",)),
    "a sequence": (lambda block, x: checkpoint_sequential(block, 2, x, use_reentrant=True), ("adapter.0",)),
    "an input in a list": (lambda block, x: reentrant(lambda h: block(h[0]), [x.requires_grad_()]), ("adapter",)),
}
OTHER_CAUSES = {
    "no_grad": torch.no_grad()(lambda block, x: block(x)),
    "no_grad around a checkpoint": torch.no_grad()(lambda block, x: reentrant(block, 2 * x)),
    "another Function": Opaque.apply,
    "a detach after a sound checkpoint": lambda block, x: reentrant(block, x.requires_grad_()).detach(),
    "a detach after a starved one of nothing": lambda block, x: block(reentrant(torch.sin, x)).detach(),
}
HEALTHY = {
    "not reentrant": partial(checkpoint, use_reentrant=False),
    "an input requires a gradient": lambda block, x: reentrant(block, x.requires_grad_()),
    "frozen": lambda block, x: reentrant(block.requires_grad_(False), x),
}


@pytest.mark.parametrize("name", STARVED)
def test_checkpointing_is_named(name):
    run, subjects = STARVED[name]
    (finding,) = findings(run)
    assert (finding.code, finding.subjects) == ("no-gradient", subjects)
    assert "reentrant checkpoint" in finding.message and "use_reentrant=False" in finding.message


@pytest.mark.parametrize("name", OTHER_CAUSES)
def test_other_causes_are_not_called_checkpointing(name):
    (finding,) = findings(OTHER_CAUSES[name])
    assert finding.code == "no-gradient" and "reentrant" not in finding.message


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_checkpointing(name):
    assert findings(HEALTHY[name]) == []


def test_a_cut_before_the_checkpoint_is_a_finding_of_its_own():
    def step(m, x, y):
        return regress(m, reentrant(m.adapter, m.stem(x).detach()), y)

    warnings = captured(Lit(step, stem=mlp(4, 4), adapter=mlp(4, 4), net=mlp())).warnings
    assert {f.subjects: "reentrant" in f.message for f in warnings} == {("adapter",): True, ("stem",): False}


def graphless(m, x, _y=None):
    return reentrant(m.net, x).square().mean()


def test_transformers_adapters_and_their_cure():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=2, vocab_size=16, bos_token_id=0, eos_token_id=0)
    model, tokens = transformers.GPT2LMHeadModel(config).requires_grad_(False), torch.arange(8).view(2, 4)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.transformer.h[1].mlp.requires_grad_()
    if hasattr(model, "_require_grads_hook"):  # recent versions turn it on with checkpointing
        model.disable_input_require_grads()
    with pytest.warns(GraphWarning, match="reentrant checkpoint"), pytest.raises(RuntimeError, match=TORCHS_ERROR):
        check(model, lambda: model(tokens, labels=tokens).loss)
    model.enable_input_require_grads()
    assert check(model, lambda: model(tokens, labels=tokens).loss) == []


def by_lightning(step=graphless, manual=False, strict=False):
    trainer = Trainer(callbacks=GraphCallback(strict=strict), max_steps=1, **QUIET)
    trainer.fit(Lit(step, manual=manual), data())


def by_watch(model=None):
    model = model or Lit()
    with watch(model, adam(model)):
        graphless(model, torch.randn(8, 4)).backward()


def by_check():
    model = Lit()
    check(model, lambda: graphless(model, torch.randn(8, 4)))


LOOPS = {
    "lightning": by_lightning,
    "strict": partial(by_lightning, strict=True),
    "raw backward": partial(by_lightning, lambda *arguments: graphless(*arguments).backward(), manual=True),
    "watch": by_watch,
    "check": by_check,
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loss_without_a_graph_is_explained_beside_torchs_error(name):
    with pytest.warns(GraphWarning) as caught, pytest.raises(RuntimeError, match=TORCHS_ERROR) as raised:
        LOOPS[name]()
    (text,) = [str(warning.message) for warning in caught if warning.category is GraphWarning]
    assert raised.type is RuntimeError
    assert text.startswith("[no-gradient] net gets no gradient") and "enable_input_require_grads" in text


@pytest.mark.pictures(png=False)
def test_the_explanation_is_saved():
    with pytest.warns(GraphWarning), pytest.raises(RuntimeError, match=TORCHS_ERROR):
        by_watch()
    assert [finding.code for finding in load("runs").warnings] == ["no-gradient"]
    assert Path("runs/graphs/step=0/loss.svg").exists()


def test_a_frozen_model_is_not_blamed_on_checkpointing(recwarn):
    with pytest.raises(RuntimeError, match=TORCHS_ERROR):
        by_watch(Lit().requires_grad_(False))
    assert not [warning for warning in recwarn if warning.category is GraphWarning]
