"""Backward passes that are not one loss of the model: parts of a loss, a bare tensor's loss, an attack."""

import pytest
import torch
from helpers import Lit, adam, captured, data, mlp, op_names
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import load, watch


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def cached(net, x, backward=torch.Tensor.backward):
    """Gradient caching: the loss is of all embeddings, and its gradient is passed on chunk by chunk."""
    with torch.no_grad():
        embeddings = torch.cat([net(chunk) for chunk in x.chunk(2)]).requires_grad_()
    loss = F.cross_entropy(embeddings @ embeddings.T, torch.arange(len(x)))
    backward(loss)
    for chunk, gradient in zip(x.chunk(2), embeddings.grad.chunk(2)):
        net(chunk).backward(gradient)
    return loss.detach().requires_grad_()


def under_watch(net):
    with watch(net, optimizer := adam(net)) as run:
        for x, _ in data():
            optimizer.zero_grad()
            cached(net, x)
            optimizer.step()
    return run.capture


def manually(net):
    def step(m, x, _y):
        m.optimizers().zero_grad()
        cached(m.net, x, m.manual_backward)
        m.optimizers().step()

    return captured(Lit(step, manual=True, net=net), max_steps=14)


def automatically(net):
    model = Lit(lambda m, x, _: m.zero_grad() or cached(m.net, x), net=net)
    model.optimizer_zero_grad = lambda *_: None
    return captured(model, max_steps=14)


@pytest.mark.parametrize("train", [under_watch, manually, automatically])
def test_a_loss_that_is_passed_on_in_parts_is_captured(train):
    capture = train(mlp(4, 8, 4))
    assert capture.findings == ()
    assert all(parameter.gradient for parameter in capture.model.parameters)
    assert ["T", "Addmm", "Tanh", "T", "Addmm"] in map(op_names, capture.graphs)
    assert "NllLoss" in op_names(capture.graphs[0])


def test_the_parts_of_a_loss_are_one_batch_also_where_one_line_passes_on_to_two_networks():
    towers = nn.ModuleDict({"query": mlp(4, 4), "key": mlp(4, 4)})
    with watch(towers, optimizer := adam(towers)) as run:
        for x, _ in data():
            optimizer.zero_grad()
            query, key = (tower(x).detach().requires_grad_() for tower in towers.values())
            F.cross_entropy(query @ key.T, torch.arange(len(x))).backward()
            for tower, embeddings in zip(towers.values(), (query, key)):
                for chunk, gradient in zip(x.chunk(2), embeddings.grad.chunk(2)):
                    tower(chunk).backward(gradient)
            optimizer.step()
    assert (load("runs"), run.capture.findings) == (run.capture, ())
    assert all(parameter.gradient for parameter in run.capture.model.parameters)


@pytest.mark.parametrize("delay", [1, 2, 5])
def test_a_loss_on_a_tensor_that_only_an_optimizer_holds_is_captured(delay):
    actor, log_alpha = mlp(), torch.zeros(1, requires_grad=True)
    optimizers = [adam(actor), torch.optim.Adam([log_alpha])]
    with watch(actor, optimizers) as run:
        for step, (x, _) in enumerate(data(), 1):
            update(optimizers[0], actor(x).square().mean())
            if step % delay == 0:
                update(optimizers[1], (log_alpha.exp() * x[:, 0]).mean())
    assert (len(run.capture.graphs), run.capture.findings) == (2, ())


def test_eval_mode_is_no_fault_in_passes_that_update_nothing():
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))
    with watch(net, optimizer := adam(net)) as run:
        for x, y in data():
            nudge = torch.zeros_like(x, requires_grad=True)
            for _ in range(3):
                F.mse_loss(net.eval()(x + nudge), y).backward()
                nudge.data += 0.01 * nudge.grad.sign()
            update(optimizer, F.mse_loss(net.train()(x + nudge.detach()), y))
    assert run.capture.findings == ()
    assert "eval mode is not judged" in load("runs/graphs/step=0/capture.json").limits[0]


@pytest.mark.parametrize("from_step", [0, 20])
def test_a_healthy_loss_that_overflows_only_under_a_huge_scale_is_no_bad_loss(from_step, cli):
    net, scaler = mlp(), torch.amp.GradScaler("cpu", init_scale=2.0 ** (127 - from_step), growth_interval=1)
    with watch(net, optimizer := adam(net), strict=True):
        for _ in range(from_step + 6):
            optimizer.zero_grad()
            scaler.scale(1e-3 * net(torch.ones(2, 4)).mean() + 100).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() * 100 > torch.finfo().max
    assert cli("check", "runs").status == 0
