"""Losses, and calls of a network, that come and go."""

import pytest
import torch
from helpers import Net, Stack, adam, drawn, edited, mlp, recorded
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import diff, watch

X, Y = torch.randn(2, 2, 4)


def told(a, b):
    return [change.message for change in diff(a, b).changes]


def trained(model, *losses):
    with watch(model, optimizer := adam(nn.ModuleDict(model) if isinstance(model, dict) else model), "runs") as run:
        for loss in losses:
            loss().backward()
        optimizer.step()
    return run.capture


def beside_a_critic(name, loss, widths=(4, 8, 4)):
    critic, net = mlp(), mlp(*widths)
    return trained({"critic": critic, name: net}, lambda: critic(X).pow(2).mean(), lambda: loss(net(X), critic))


def adversarial(out, critic):
    return -critic(out).mean()


def absolute(out, _critic):
    return F.l1_loss(out, X)


def squared(out, _critic):
    return F.mse_loss(out, X)


def test_as_many_losses_are_not_the_same_losses():
    assert sorted(told(beside_a_critic("generator", adversarial), beside_a_critic("encoder", absolute))) == [
        "encoder (Sequential) was added",
        "encoder: this loss is new",
        "generator (Sequential) was removed",
        "generator: this loss is gone",
    ]


@pytest.mark.parametrize(
    ("before", "after", "kinds"),
    [
        (("a", adversarial), ("b", adversarial), ["renamed"]),
        (("a", absolute), ("b", absolute), ["renamed"]),
        (("a", absolute), ("a", squared), ["replaced"]),
        (("a", absolute), ("b", squared), ["replaced", "renamed"]),
    ],
)
def test_a_renamed_or_edited_loss_is_the_same_loss(before, after, kinds):
    assert [change.kind for change in diff(beside_a_critic(*before), beside_a_critic(*after)).changes] == kinds


@pytest.mark.parametrize("kept", ["pixels", "cycle"])
@pytest.mark.parametrize("cycle_loss", [F.l1_loss, F.mse_loss])
@pytest.mark.parametrize(
    ("build", "subject"), [(lambda: mlp(4, 8, 4), "model"), (lambda: nn.ModuleDict({"net": Stack(20)}), "net")]
)
def test_a_lost_term_takes_its_call_along_and_no_layer(build, subject, cycle_loss, kept):
    def run(names):
        model = build()
        net = getattr(model, "net", model)

        def loss():
            out, back = net(X), net(Y)
            pixels = F.mse_loss(out, torch.ones_like(out))
            cycle = cycle_loss(back, torch.ones_like(back))
            if len(names) == 2:
                return pixels + cycle
            if kept == "pixels":
                return pixels
            return cycle

        return trained(model, loss)

    both, one = run(["pixels", "cycle"]), run([kept])
    lost = "cycle" if kept == "pixels" else "pixels"
    for a, b, verb, counts in ((both, one, "dropped", "2 → 1"), (one, both, "added", "1 → 2")):
        term, calls = told(a, b)
        assert term.startswith(f"loss: loss term {lost} {verb}")
        assert calls == f"{subject}: calls that reach the loss {counts}"


def test_one_of_three_terms_takes_its_call_along():
    def run(all_three):
        def loss():
            first = F.mse_loss(net(X), X)
            second = F.mse_loss(net(Y), X)
            third = F.mse_loss(net(Y), Y)
            return first + second + third if all_three else first + third

        return trained({"net": (net := mlp(4, 8, 4))}, loss)

    assert told(run(True), run(False)) == [
        "loss: loss term second dropped (MseLoss, Add)",
        "net: calls that reach the loss 3 → 2",
    ]


@pytest.mark.parametrize("detached", [0, 1])
def test_a_siamese_branch_that_is_cut_off_loses_no_layer(detached):
    def graph(detached):
        def forward(m, x):
            a, b = (m.head(m.net(x)).detach() if side == detached else m.head(m.net(x)) for side in (0, 1))
            return a - b

        return recorded(Net(forward, net=mlp(4, 8, 4), head=mlp()), X)

    result = diff(graph(None), graph(detached))
    assert [change.message for change in result.changes] == ["net, head: calls that reach the loss 2 → 1"]
    assert b"this call is gone" in drawn(result)


@pytest.mark.parametrize("times", [1, 2, 3, 6])
def test_a_shared_block_that_runs_once_more_is_one_change(times):
    def graph(times):
        def forward(m, x):
            x = m.stem(x)
            for _ in range(times):
                x = m.block(x)
            return m.head(x)

        return recorded(Net(forward, stem=nn.Linear(4, 4), block=Stack(1).layers[0], head=mlp()), X)

    for before, after in ((times, times + 1), (times + 1, times)):
        (change,) = diff(graph(before), graph(after)).changes
        assert (change.kind, change.subject) == ("loop", "block")
        assert f"{before} → {after}" in change.message


def test_an_edit_beside_a_lost_call_is_told():
    def run(net, both):
        def loss():
            pixels = F.mse_loss(net(X), X)
            cycle = F.l1_loss(net(Y), Y)
            return pixels + cycle if both else cycle

        return trained({"net": net}, loss)

    net = mlp(4, 8, 8, 8, 4)
    assert told(run(net, True), run(edited(net, lambda net: net.__setitem__(3, nn.ReLU())), False)) == [
        "loss: loss term pixels dropped (MseLoss, Add)",
        "net: calls that reach the loss 2 → 1",
        "net.3: Tanh → Relu",
    ]


@pytest.mark.parametrize("times", [2, 3, 7])
def test_calls_side_by_side_are_no_loop(times):
    def graph(times):
        return recorded(Net(lambda m, x: torch.stack([m.net(x + at) for at in range(times)]), net=mlp(4, 8, 4)), X)

    for before, after in ((times, times + 1), (times + 1, times)):
        assert told(graph(before), graph(after)) == [f"net: calls that reach the loss {before} → {after}"]
