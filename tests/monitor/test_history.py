"""The history: losses, rates, updates and terms, in bounded space and wherever a run is shown."""

import json
import warnings
from pathlib import Path

import pytest
import torch
from helpers import Lit, fit, gan, mlp, needs_constants, regress
from hypothesis import given, settings
from hypothesis import strategies as st
from loops import LOOPS, Job
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import GraphCallback, load, watch
from lightning_graphviz.cli import main
from lightning_graphviz.monitor.history import MOST_MODULES, MOST_SPANS, HistoryKeeper
from lightning_graphviz.outputs.tensorboard.source import EventSource
from lightning_graphviz.storage.history import encode


def series(history, kind):
    return {one.name: one.values for one in history.series if one.kind == kind}


def by_step(history, values):
    return {span.first: value for span, value in zip(history.spans, values) if value is not None}


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@pytest.mark.parametrize("job", [{}, {"precision": "16"}, {"accumulate": 2}], ids=str)
@pytest.mark.parametrize("loop", LOOPS)
def test_each_loop_has_the_users_own_loss(loop, job):
    losses = []

    def loss(m, x, y):
        losses.append(F.mse_loss(m.head(m.body(x)), y).float() - 1)  # it crosses zero
        return losses[-1]

    LOOPS[loop](Job(loss, options={}, batches=8, **job), "ours")
    (stored,) = load("ours").history.of_kind("loss")
    true = torch.stack(losses).view(-1, job.get("accumulate", 1)).mean(1)
    assert stored.means == pytest.approx(true.tolist(), abs=1e-5)


@pytest.mark.parametrize("rate", [0.1, torch.tensor(0.1)], ids=["number", "tensor"])
def test_each_groups_rate_is_the_one_that_its_step_used(rate):
    net = mlp()
    optimizer = torch.optim.SGD([{"params": net[0].parameters(), "lr": rate}, {"params": net[2].parameters()}], 0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with watch(net, optimizer) as run:
        for _ in range(3):
            step(optimizer, net(torch.randn(8, 4)).square().mean())
            schedule.step()
    rates = {"SGD group 0": (0.1, 0.05, 0.025), "SGD group 1": (0.01, 0.005, 0.0025)}
    assert series(run.capture.history, "rate") == series(load("runs").history, "rate") == rates


def test_updates_are_measured_at_the_sparse_steps():
    net, true = mlp(64, 64, 1), {}
    with watch(net, optimizer := torch.optim.Adam(net.parameters())) as run:
        for at in range(20):
            before = nn.utils.parameters_to_vector(net[0].parameters())
            step(optimizer, net(torch.randn(8, 64)).square().mean())
            true[at] = ((nn.utils.parameters_to_vector(net[0].parameters()) - before).norm() / before.norm()).item()
    history = run.capture.history
    expected = {at: true[at] for at in (0, 1, 2, 3, 4, 6, 8, 12, 16)}
    assert by_step(history, series(history, "update")["0"]) == pytest.approx(expected, rel=0.13)


def test_an_embedding_whose_sample_did_not_move_is_not_said_to_stand_still():
    net = nn.ModuleDict({"table": nn.Embedding(100_000, 2)})
    with watch(net, optimizer := torch.optim.SGD(net.parameters(), 0.1)) as run:
        for _ in range(10):
            step(optimizer, net["table"](torch.tensor([77])).square().mean())
    assert 0 not in series(run.capture.history, "update").get("table", ())[1:]


@needs_constants
@pytest.mark.parametrize(("rows", "is_seen"), [(slice(500, 1000), True), (slice(1, 2), False)])
def test_an_update_is_sampled_all_over_a_round_tensor_and_is_never_a_false_zero(rows, is_seen):
    table = nn.Embedding(1000, 1000)
    with watch(table, optimizer := torch.optim.SGD(table.parameters(), 1)):
        for _ in range(4):
            step(optimizer, table(torch.arange(1000)[rows]).square().sum() / 10)
    updates = [value for one in load("runs").history.of_kind("update") for value in one.values]
    assert 0 not in updates
    assert any(updates) or not is_seen


@needs_constants
def test_an_annealed_weight_and_its_share_are_followed():
    net, shares = mlp(), {}
    with watch(net, optimizer := torch.optim.Adam(net.parameters())) as run:
        for at in range(13):
            guess = net(torch.randn(8, 4)) if at % 3 else net(torch.randn(8, 4)).tanh()  # the graph varies
            recon = guess.square().mean()
            kl = (guess - 1).abs().mean()
            sizes = [torch.autograd.grad(one, guess, retain_graph=True)[0].norm() for one in (recon, at / 4 * kl)]
            shares[at] = (sizes[1] / sum(sizes)).item()
            step(optimizer, recon + at / 4 * kl)
    history, sparse = run.capture.history, (0, 1, 2, 3, 4, 6, 8, 12)
    assert by_step(history, series(history, "weight")["kl"]) == {at: at / 4 for at in sparse}
    assert by_step(history, series(history, "share")["kl"]) == pytest.approx(
        {at: shares[at] for at in sparse}, abs=2e-3
    )


def test_a_loss_that_gains_a_term_keeps_its_name_and_a_gans_losses_have_theirs():
    late = Lit(lambda m, x, y: regress(m, x, y) + m.net(x).abs().mean() if m.global_step > 2 else regress(m, x, y))
    fit(late, GraphCallback(dirpath="late"), max_steps=6)
    assert [(name, None in values) for name, values in series(load("late").history, "loss").items()] == [
        ("loss", False)
    ]
    fit(gan(), GraphCallback(dirpath="gan"), max_steps=8)
    assert list(series(load("gan").history, "loss")) == [graph.name for graph in load("gan").graphs]


@pytest.mark.parametrize("phase", [0, 1])
def test_losses_that_take_turns_are_one_table(phase, capsys, console):
    nets = {"actor": mlp(4, 4), "critic": mlp()}
    for_actor, for_critic = optimizers = [torch.optim.Adam(net.parameters()) for net in nets.values()]
    with watch(nets, optimizers, every_n_steps=4):
        for at in range(20):
            step(for_critic, nets["critic"](torch.randn(8, 4)).square().mean())
            if at % 2 == phase:
                step(for_actor, nets["critic"](nets["actor"](torch.randn(8, 4))).mean())
    assert main(["show", "runs"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["actor", "20", "params", "actor", "Adam", "(0)"] in lines
    assert sum(line[:2] == ["mean", "loss"] for line in lines) == 2
    assert [line for line in console if "is gone" in line] == []


def test_the_history_is_in_the_json_and_the_report(capsys):
    fit(Lit(), GraphCallback(dirpath="out"), max_steps=4)
    main(["show", "out", "--json"])
    shown = json.loads(capsys.readouterr().out)["history"]
    assert [(one["kind"], one["name"]) for one in shown["series"]] == [
        ("loss", "loss"),
        ("rate", "Adam"),
        ("update", "net.0"),
        ("update", "net.2"),
    ]
    assert {len(one["values"]) for one in shown["series"]} == {len(shown["spans"])}
    assert "| rate of Adam | 0.01 |" in Path("out/step=0/report.md").read_text(encoding="utf-8")


def test_tensorboard_has_the_current_history_without_getting_all_of_it_each_time(monkeypatch):
    monkeypatch.setattr("lightning_graphviz.monitor.monitor.HISTORY_SECONDS", 0)
    net = mlp()
    with watch(net, optimizer := torch.optim.Adam(net.parameters())):
        for _ in range(45):
            step(optimizer, net(torch.randn(8, 4)).square().mean())
    events = EventMultiplexer(tensor_size_guidance={"lightning_graphviz_history": 0}).AddRun("runs", ".").Reload()
    (stored,) = EventSource(MultiplexerDataProvider(events, "runs")).captures({})
    assert stored.history() == load("runs").history
    wholes, tails = (len(events.Tensors(".", tag)) for tag in sorted(events.Runs()["."]["tensors"]) if "history" in tag)
    assert tails > 4 * wholes


@settings(max_examples=25)
@given(st.integers(1, 1500), st.integers(0, 1499), st.integers(1, 3))
def test_merged_spans_are_bounded_cover_every_step_and_keep_a_spike(steps, spike, stride):
    keeper, spike = HistoryKeeper(), spike % steps * stride
    keeper.meet(["a.weight"])
    for at in range(0, steps * stride, stride):
        keeper.add_gradients(at, ["a.weight"], [9.0 if at == spike else 1.0])
        keeper.add(at, "loss", keeper.loss_for(at, (), frozenset("a")), 9.0 if at == spike else 1.0)
    history = keeper.snapshot()()
    spans, (loss,) = history.spans, history.series
    assert len(spans) <= MOST_SPANS
    assert [span.first for span in spans] == [0, *(span.last + stride for span in spans[:-1])]
    assert all(span.first == span.last for span in spans[:50])
    peaks = [9.0 if span.first <= spike <= span.last else 1.0 for span in spans]
    assert [span.sizes[0] for span in spans] == list(loss.values) == peaks
    assert sum(mean * count for mean, count in zip(loss.means, loss.counts)) == pytest.approx(steps + 8)


def test_a_large_models_modules_are_taken_together():
    names, keeper = (
        [f"layers.{layer}.experts.{expert}.weight" for layer in range(30) for expert in range(64)],
        HistoryKeeper(),
    )
    keeper.meet(names)
    keeper.add_gradients(0, names, [1.0] * len(names))
    history = keeper.snapshot()()
    assert (len(names) > MOST_MODULES, len(history.modules), set(history.spans[0].sizes)) == (True, 30, {8.0})


@pytest.mark.parametrize("modules", [45, MOST_MODULES, 300])
def test_the_file_stays_under_200_kb_and_has_each_of_many_siblings(modules):
    names, keeper = [f"a_stack_with_a_long_name_{number}.weight" for number in range(modules)], HistoryKeeper()
    keeper.meet(names)
    sizes = []
    for at in range(450):
        norms = (1e-5 * (1 + torch.rand(modules))).tolist()
        keeper.add_gradients(at, names, norms)
        keeper.add(at, "loss", keeper.loss_for(at, (), frozenset("a")), norms[0])
        keeper.add_updates(at, {name: (norms[0], 1) for name in names if at % 3 == 0}, set())
        if at % 25 == 24:
            sizes.append(len(encode(keeper.snapshot()())))
    assert (len(keeper.snapshot()().modules), max(sizes) < 200_000) == (modules, True)


def test_a_rate_stays_one_curve_as_optimizers_and_groups_come_and_go():
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    optimizers = [torch.optim.SGD(net[2].parameters(), 0.01)]
    with warnings.catch_warnings(), watch(net):
        warnings.simplefilter("ignore")
        for turn in range(40):
            if turn == 10:
                optimizers.append(torch.optim.SGD(net[0].parameters(), 0.02))
            if turn == 20:
                optimizers[0].add_param_group({"params": list(net[1].parameters()), "lr": 0.03})
            if turn >= 30:
                optimizers[1] = torch.optim.SGD(net[0].parameters(), 0.02)
            net.zero_grad()
            net(torch.randn(8, 4)).mean().backward()
            for optimizer in optimizers:
                optimizer.step()
    rates = {rate.name: set(rate.values) - {None} for rate in load("runs").history.of_kind("rate")}
    assert rates == {"SGD (0)": {0.02}, "SGD (1) group 0": {0.01}, "SGD (1) group 1": {0.03}}
