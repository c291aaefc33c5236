"""Every kind of loop gives what Lightning's Trainer gives, and trains as it would without us."""

import gc
import warnings
import weakref
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import lightning_fabric
import loops
import pytest
import pytorch_lightning as pl
import torch
from helpers import QUIET, Lit, Net, captured, data, files_in, gan, mlp, no_listener, op_names
from loops import LOOPS, Job, adam, event_tags
from torch import nn
from torch.nn import functional as F
from torch.optim import optimizer as optimizer_module

from lightning_graphviz import GraphCallback, GraphError, GraphWarning, TransformersCallback, load, watch

pytestmark = pytest.mark.filterwarnings("ignore::lightning_graphviz.GraphWarning")

JOBS = {
    "plain": Job(),
    "accumulation": Job(accumulate=4),
    "the user's own factors": Job(lambda m, x, y: 2 * F.mse_loss(m.head(m.body(x)), y) / 2, accumulate=2),
    "bf16": Job(precision="bf16"),
    "a scaler": Job(precision="16", accumulate=2),
    "a cut": Job(lambda m, x, y: F.mse_loss(m.head(m.body(x).detach()), y)),
    "a flat op": Job(lambda m, x, y: F.mse_loss(m.head(m.body(x)).round(), y)),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_gives_what_lightning_gives_and_trains_the_same(loop, job):
    if job == "a scaler" and loop in ("accelerate", "transformers"):
        pytest.skip("Accelerate has no scaler on a CPU")
    if job == "the user's own factors" and loop == "transformers" and version("transformers").startswith("4.46."):
        pytest.skip("this Trainer does not divide the loss, so the user's own division is taken for its")
    job = replace(JOBS[job], options={})
    without = LOOPS[loop](replace(job, options=None), "without").state_dict(), torch.get_rng_state()
    torch.testing.assert_close((LOOPS[loop](job, "ours").state_dict(), torch.get_rng_state()), without, rtol=0, atol=0)
    loops.lightning(job, "lightning")
    ours, theirs = load("ours"), load("lightning")
    assert (ours.fingerprint, ours.findings, ours.limits) == (theirs.fingerprint, theirs.findings, theirs.limits)
    assert (ours.graph().nodes, ours.graph().calls[1:]) == (theirs.graph().nodes, theirs.graph().calls[1:])
    assert files_in("ours/graphs/step=0") == files_in("lightning/graphs/step=0")
    assert event_tags("ours") == event_tags("lightning") != []
    if loop != "transformers":  # it shuffles
        gradients = [[p.gradient or 0 for p in capture.model.parameters] for capture in (ours, theirs)]
        assert gradients[0] == pytest.approx(gradients[1], rel=0.02)
    assert no_listener()
    assert not optimizer_module._global_optimizer_post_hooks


@pytest.mark.parametrize("loop", LOOPS)
def test_later_captures_have_their_steps_and_modules(loop):
    calls = []

    def loss(m, x, y):
        calls.append(1)
        return F.mse_loss(m.head(m.body(x).sin() if len(calls) > 6 else m.body(x)), y)

    LOOPS[loop](Job(loss, accumulate=2, options={"every_n_steps": 3}), "ours")
    assert files_in("ours/graphs") == ["step=0", "step=3"]
    assert load("ours/graphs/step=3").graph().calls == load("ours/graphs/step=0").graph().calls
    assert "Sin added" in Path("ours/graphs/step=3/diff.md").read_text()


@pytest.mark.parametrize("loop", LOOPS)
def test_strict_stops_the_loop_and_leaves_the_files(loop):
    with pytest.raises(GraphError, match="zero-gradient") as held:
        LOOPS[loop](replace(JOBS["a flat op"], options={"strict": True}), "ours")
    assert held.traceback
    assert no_listener()
    assert [finding.code for finding in load("ours").warnings] == ["zero-gradient"]


@pytest.mark.parametrize("loop", LOOPS)
def test_the_users_error_comes_through_and_nothing_is_left(loop):
    calls = []

    def loss(m, x, y):
        calls.append(1)
        return F.mse_loss(m.head(m.body(x)), y) * (1 / (4 - len(calls)))

    with pytest.raises(ZeroDivisionError):
        LOOPS[loop](Job(loss, options={}), "ours")
    gc.collect()
    assert no_listener()
    assert not optimizer_module._global_optimizer_post_hooks
    assert load("ours").graph().leaves == 8


def gan_losses(generator, critic, x):
    fake = generator(torch.randn_like(x))
    yield F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(x)).mean()
    yield F.softplus(-critic(fake)).mean()


def train_gan(generator, critic, optimizers, backward=torch.Tensor.backward):
    """One line takes both losses in turn."""
    for x, _ in data():
        for optimizer, loss in zip(optimizers[::-1], gan_losses(generator, critic, x)):
            optimizer.zero_grad()
            backward(loss)
            optimizer.step()


@pytest.mark.parametrize("named", [True, False])
def test_watch_gives_a_gans_two_losses(named):
    theirs = captured(gan(), max_steps=24)
    models = {"generator": mlp(4, 8, 4), "critic": mlp()}
    optimizers = [adam(model) for model in models.values()]
    with watch(models, optimizers if named else None, logdir="ours") as run:
        assert run.capture is None
        train_gan(*models.values(), optimizers)
    assert [graph.name for graph in run.capture.graphs] == ["critic", "generator"]
    assert (run.capture.fingerprint, run.capture.findings) == (theirs.fingerprint, ())
    assert run.capture == load("ours")
    assert run.capture._repr_html_().count("<svg") == 2


@pytest.mark.parametrize("first", ["setup", "setup_module"])
@pytest.mark.parametrize("second", ["setup", "setup_module"])
def test_fabric_gives_a_gans_two_losses(first, second):
    callback = GraphCallback(strict=True)
    fabric = lightning_fabric.Fabric(accelerator="cpu", callbacks=[callback])
    generator = getattr(fabric, first)(type("Generator", (nn.Sequential,), {})(*mlp(4, 8, 4)))
    critic = getattr(fabric, second)(type("Critic", (nn.Sequential,), {})(*mlp()))
    fabric.call("on_train_epoch_start")
    train_gan(generator, critic, fabric.setup_optimizers(adam(generator), adam(critic)), fabric.backward)
    fabric.call("on_train_batch_end", loss=1.0)
    fabric.call("on_train_end")
    assert sorted(graph.name for graph in callback.capture.graphs) == ["Critic", "Generator"]
    assert {call.path for call in callback.capture.graph("Generator").calls} >= {"Generator.0", "Critic.2"}
    assert (callback.capture.findings, load("graphs").fingerprint) == ((), callback.capture.fingerprint)


def test_fabric_does_not_keep_a_dropped_model_alive():
    callback = GraphCallback()
    fabric = lightning_fabric.Fabric(accelerator="cpu", callbacks=[callback])
    model = fabric.setup(mlp())
    fabric.backward(model(torch.ones(4)).sum())
    weight = weakref.ref(model.module[0].weight)
    del model
    gc.collect()
    gc.collect()
    assert (weight(), callback.capture.graph().leaves) == (None, 4)


def test_lbfgs_in_a_plain_loop_gives_one_graph():
    model, (x, y) = mlp(), next(iter(data()))
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), y)).backward()
        return loss

    with watch(model, strict=True) as run:
        for _ in range(3):
            optimizer.step(closure)
    assert ([graph.name for graph in run.capture.graphs], run.capture.model.optimizers) == (["loss"], ("LBFGS",))


def test_a_leftover_optimizer_and_another_models_pass_are_not_taken_for_the_models():
    model, other, x = mlp(), mlp(), torch.ones(2, 4)
    leftover, optimizer = torch.optim.SGD(model.parameters(), 0.1), adam(model)
    with watch(model, strict=True) as run:
        for _ in range(3):
            other(x).sum().backward()
            optimizer.zero_grad()
            model(x).pow(2).mean().backward()
            optimizer.step()
    assert leftover.state == {}
    assert (op_names(run.capture.graph())[-1], run.capture.model.optimizers) == ("Mean", ("Adam",))


def test_a_forked_loader_is_not_watched():
    loader = torch.utils.data.DataLoader(range(2), num_workers=1, collate_fn=lambda _: no_listener())
    with warnings.catch_warnings(record=True) as caught, watch(mlp()):
        warnings.simplefilter("always")
        assert list(loader) == [True, True]
    assert ["nothing was captured" in str(w.message) for w in caught if w.category is GraphWarning] == [True]


def test_a_language_model_under_transformers_has_its_own_loss_and_the_trainers_board():
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    config = LlamaConfig(vocab_size=20, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(20, (32, 6))]
    callback = TransformersCallback(strict=True)
    quiet = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "report_to": ["tensorboard"]}
    arguments = TrainingArguments("out", gradient_accumulation_steps=2, num_train_epochs=1, **quiet)
    Trainer(LlamaForCausalLM(config), arguments, train_dataset=rows, callbacks=[callback]).train()
    assert op_names(callback.capture.graph())[-2:] == ["NllLoss", "Div"]  # by the number of tokens, in the model
    (events,) = Path("out").rglob("events*")
    assert b"autograd/report" in events.read_bytes()
    assert b"train/" in events.read_bytes()


def test_a_callback_given_to_the_wrong_trainer_says_which_to_use():
    from transformers import Trainer, TrainingArguments

    with pytest.raises(GraphError, match=r"Give transformers\.Trainer a TransformersCallback"):
        Trainer(Net(None), TrainingArguments("out", use_cpu=True, report_to=[]), callbacks=[GraphCallback()])
    # Lightning 2.2 refuses a listed callback by its class, before it asks anything of it.
    listed = [] if pl.__version__.startswith("2.2.") else [[TransformersCallback()]]
    for callbacks in (TransformersCallback(), *listed):
        with pytest.raises(GraphError, match="Give Lightning and Fabric a GraphCallback"):
            pl.Trainer(callbacks=callbacks, max_steps=1, **QUIET).fit(Lit(), data())
    with pytest.raises(GraphError, match="Give Lightning and Fabric a GraphCallback"):
        lightning_fabric.Fabric(accelerator="cpu", callbacks=[TransformersCallback()]).setup(mlp())


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([3], {}, "model must be a torch.nn.Module"),
        ([mlp(), "runs/a"], {}, "optimizers must be an optimizer or a list of them, not a str"),
        ([mlp()], {"schedulers": {"scheduler": 1}}, "schedulers must be a scheduler or a list of them, not a dict"),
        ([{"a.b": mlp()}], {}, "a model's name must be one that a submodule could have"),
        ([mlp()], {"logdir": 3}, "logdir must be a path"),
        ([mlp()], {"every_n_steps": 0}, "every_n_steps"),
    ],
)
def test_watch_refuses_bad_input(arguments, options, message):
    with pytest.raises(GraphError, match=message), watch(*arguments, **options):
        pass
