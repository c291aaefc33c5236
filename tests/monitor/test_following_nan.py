"""The first NaN of a run is explained once, by what made it."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import (
    Lit,
    Net,
    Stack,
    data,
    files_in,
    gan,
    mlp,
    needs_shapes,
    regress,
    scaler_plugin,
    svg_boxes,
    update,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from loops import LOOPS, Job
from nan_runs import BACKWARD, BAD, FORWARD, hurting, train
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import GraphError, load
from lightning_graphviz.cli import main
from lightning_graphviz.findings import judge

pytestmark = needs_shapes  # the same versions of torch show saved tensors


@pytest.mark.parametrize("options", [{}, {"every_n_steps": 1}, {"every_n_steps": 7}])
@pytest.mark.parametrize("op", FORWARD)
def test_a_nan_loss_names_the_forward_op_and_its_module(op, options):
    (warning,) = train(hurting(FORWARD[op]), options=options)
    assert warning.startswith(f"[non-finite-loss] At step {BAD} the loss is NaN or infinite, ")
    assert f"made by {op} in middle" in warning
    capture = load(f"out/step={BAD}")
    assert judge(capture).findings == capture.findings


@pytest.mark.parametrize("clip", [None, 1.0])
@pytest.mark.parametrize("depth", [1, 30])
@pytest.mark.parametrize("op", BACKWARD)
def test_a_nan_gradient_names_the_backward_op_near_the_loss_or_far_from_it(op, depth, clip):
    (warning,) = train(hurting(BACKWARD[op], net=Stack(depth)), gradient_clip_val=clip)
    assert warning.startswith(f"[non-finite-gradient] At step {BAD} the gradient of encoder has NaN or infinity")
    named = warning.partition("made by ")[2].partition(". ")[0]
    assert f"{op} in middle" in named
    assert named.count("in middle") == named.partition(" unless")[0].count(" in ") <= (1 if depth == 1 else 3)
    assert files_in("out") == ["step=0", f"step={BAD}"]


@settings(max_examples=15)
@given(
    st.lists(st.sampled_from([torch.tanh, torch.neg, torch.sin, torch.square, F.gelu]), max_size=6), st.integers(0, 6)
)
def test_no_op_that_only_passes_a_nan_on_is_named(harmless, at):
    def hurt(h, bad):
        for op in [*harmless[:at], lambda h: (h.sigmoid() - bad).log(), *harmless[at:]]:
            h = op(h)
        return h

    (warning,) = train(hurting(hurt), BAD + 1)
    assert "first made by Log in middle" in warning


@pytest.mark.pictures
def test_the_place_is_marked_and_the_command_gives_the_step(capsys):
    train(hurting(FORWARD["Log"], spare=mlp()))
    assert [
        box
        for box in svg_boxes(Path(f"out/step={BAD}/loss.svg").read_bytes())
        if "! non-finite-loss" in box and "Log" in box
    ]
    assert main(["show", "out", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["findings"]
    assert [(f["code"], f["step"]) for f in found] == [("no-gradient", 0), ("non-finite-loss", BAD)]
    assert main(["check", "out"]) == 1
    assert f"step {BAD}: warning [non-finite-loss]" in capsys.readouterr().out


@pytest.mark.parametrize("entry", ["x", "y"])
def test_a_nan_in_the_batch_is_named_by_its_entry(entry):
    model = Lit(net=nn.Sequential(mlp(), Net(lambda m, h: h.exp().log())))
    model.training_step = lambda batch, *_: (model.net(batch["x"]) - batch["y"]).pow(2).mean()
    batches = [{"x": x, "y": y} for x, y in data(4)]
    batches[BAD][entry][0, 0] = torch.nan
    (warning,) = train(model, loader=torch.utils.data.DataLoader(batches, batch_size=None))
    assert warning.startswith(
        f"[non-finite-loss] At step {BAD} the loss is NaN or infinite: the batch held it, in batch['{entry}']."
    )


def test_a_nan_that_the_batch_holds_on_purpose_is_not_blamed():
    model = hurting(FORWARD["Log"])
    model.on_after_batch_transfer = lambda batch, _: [*batch, torch.tensor(torch.nan)]
    model.training_step = lambda batch, *_: model.step(model, *batch[:2])
    assert ["first made by Log" in warning for warning in train(model)] == [True]


@pytest.mark.parametrize("options", [{}, {"follow": False, "every_n_steps": BAD + 2}])
def test_weights_that_were_spoilt_are_named(options):
    def step(m, x, y):
        if m.global_step == BAD:
            m.net[2].bias.data.fill_(torch.nan)
        return regress(m, x, y).sqrt()

    (warning,) = train(Lit(step), options=options)
    assert "the weights of net" in warning
    assert "made by" not in warning


def test_a_divergence_says_what_led_up_to_it():
    model = Lit(optimizers=lambda m: torch.optim.SGD(m.parameters(), 3.0), net=nn.Linear(4, 1))
    (warning,) = train(model, 200)
    assert "The gradient of net grew" in warning
    assert "too large" in warning
    assert "grew" not in train(hurting(FORWARD["Log"]))[0]


def test_a_pole_that_the_model_masks_raises_no_alarm():
    assert train(hurting(lambda h, bad: torch.where(h > 0, h.relu().sqrt(), 0))) == []
    assert files_in("out") == ["step=0"]


@pytest.mark.parametrize("depth", [1, 30])
@pytest.mark.parametrize("hurt", [FORWARD["Log"], BACKWARD["Sqrt"], BACKWARD["Explodes"]])
def test_strict_stops_before_the_weights_are_spoilt(hurt, depth):
    model = hurting(hurt, net=Stack(depth))
    with pytest.raises(GraphError, match=f"At step {BAD}"):
        train(model, options={"strict": True})
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert load(f"out/step={BAD}").warnings


@pytest.mark.parametrize("hurt", [FORWARD["Log"], BACKWARD["Explodes"]])
def test_a_nan_in_the_last_step_is_still_explained(hurt):
    assert [f"At step {BAD}" in warning for warning in train(hurting(hurt), BAD + 1)] == [True]


def test_a_nan_later_in_an_accumulated_step_gets_a_folder_of_the_same_run():
    model = Lit(lambda m, x, y: (regress(m, x, y) - 99 * (m.batch_idx == 2)).log())
    assert len(train(model, 2, accumulate_grad_batches=4)) == 1
    assert (files_in("out"), main(["check", "out"]), load("out").warnings) == (["step=0", "step=0.1"], 1, ())


@pytest.mark.parametrize("backward", [None, torch.Tensor.backward])
def test_a_gans_second_loss_is_named(backward):
    def step(m, x, _y):
        fake = m.generator(x)
        update(m, m.optimizers()[1], m.critic(fake.detach()).mean(), backward)
        update(m, m.optimizers()[0], -(m.critic(fake).sigmoid() - float(m.batch_idx == BAD)).log().mean(), backward)

    model = gan()
    model.step = step
    (warning,) = train(model, 2 * BAD + 8)
    assert f"At step {2 * BAD} the loss generator is NaN or infinite, first made by Log" in warning


@pytest.mark.parametrize("hurt", [FORWARD["Log"], BACKWARD["Sqrt"]])
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.filterwarnings("ignore::lightning_graphviz.GraphWarning")
def test_every_loop_explains_it(loop, hurt):
    calls = []

    def loss(m, x, y):
        calls.append(1)
        return F.mse_loss(m.head(hurt(m.body(x), float(len(calls) == BAD + 1))), y)

    LOOPS[loop](replace(Job(loss, options={}), batches=BAD + 4), "ours")
    (warning,) = load(f"ours/graphs/step={BAD}").warnings
    assert f"first made by {'Log' if hurt is FORWARD['Log'] else 'Sqrt'}" in warning.message


@pytest.mark.parametrize("follow", [True, False])
def test_gradient_sizes_come_from_the_first_step_that_a_scaler_accepts(follow):
    model = Lit(lambda m, x, y: regress(m, x, 10 * y))
    assert (
        train(model, options={"follow": follow}, plugins=[scaler_plugin(init_scale=2.0**22, growth_interval=3)]) == []
    )
    capture = load("out")
    assert (files_in("out"), capture.findings) == (["step=0"], ())
    assert all(0 < parameter.gradient < 100 for parameter in capture.model.parameters)
    assert "The gradient scaler skipped step 0" in capture.limits[-1]


@pytest.mark.parametrize("start", [0, BAD])
def test_a_scaler_that_skips_every_step_is_a_warning_with_the_op(start):
    model = Lit(
        lambda m, x, y: (m.net(x).square() * (m.global_step < start) + (m.global_step < start)).sqrt().float().mean()
    )
    (warning,) = train(model, start + 40, plugins=[scaler_plugin()])
    assert "No step is taken: the gradient scaler has skipped" in warning
    assert "first made by Sqrt" in warning


def test_a_bad_step_that_leaves_no_trace_does_not_hide_a_later_one():
    model = hurting(FORWARD["Log"])
    step = model.step
    model.step = lambda m, x, y: step(m, x, y) + (torch.inf if m.global_step == 5 else 0)
    first, second = train(model)
    assert ("At step 5" in first, "made by" in first, f"At step {BAD}" in second) == (True, False, True)


def test_a_nan_from_a_hook_is_blamed_on_no_op_for_certain():
    def hurt(h, bad):
        (inner := h.tanh()).register_hook(lambda gradient: gradient * (torch.nan if bad else 1))
        return inner.exp() / 4

    for depth, words in ((1, "No op could be singled out"), (30, "unless a hook")):
        (warning,) = train(hurting(hurt, net=Stack(depth)))
        assert (words in warning, "Div" in warning, "first made" in warning) == (True, False, False)


@pytest.mark.parametrize(
    ("term", "op"),
    [
        (lambda log_p, h, bad: -log_p[:, 1].mean() + (h.sigmoid() - bad).log().mean(), "Log"),
        (lambda log_p, h, bad: -(log_p.exp() * log_p).sum() if bad else -log_p[:, 1].mean(), "Mul"),
        (lambda log_p, h, bad: -(torch.eye(3)[1] * log_p).sum() if bad else -log_p[:, 1].mean(), "Mul"),
    ],
)
def test_minus_infinity_in_a_mask_or_a_weight_is_innocent(term, op):
    def step(m, x, _y):
        h = m.net(x)
        return term((h + m.forbidden).log_softmax(1), h, float(m.global_step == BAD))

    model = Lit(step, net=mlp(4, 3), forbidden=nn.Parameter(torch.tensor([-torch.inf, 0, 0]), requires_grad=False))
    (warning,) = train(model)
    assert f"At step {BAD} the loss is NaN or infinite, first made by {op}" in warning
    assert ("zero times minus infinity" in warning) == (op == "Mul")
