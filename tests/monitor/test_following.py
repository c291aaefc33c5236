"""Faults that show only over steps, losses and parts that start late, the history, and what following costs."""

import gc
import gzip
import json
import sys
import tracemalloc
from itertools import pairwise
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from helpers import (
    Lit,
    Stack,
    adam,
    data,
    files_in,
    fit,
    gan,
    in_child,
    mlp,
    no_listener,
    regress,
    scaler_plugin,
    update,
)
from nan_runs import train
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from torch import nn
from torch.overrides import TorchFunctionMode

from lightning_graphviz import GraphCallback, load, watch
from lightning_graphviz.cli import main
from lightning_graphviz.monitor.reporter import MOST_STRUCTURES


def manual(step, optimizers=adam, **parts):
    return Lit(
        lambda m, x, y: step(m, x, y) and None, optimizers, True, **parts or {"encoder": mlp(4, 4), "net": mlp()}
    )


def both(m, x, y):
    return regress(m, m.encoder(x), y)


def two_optimizers(m):
    return [adam(m.encoder), adam(m.net)]


def never_cleared(m, x, y):
    m.manual_backward(both(m, x, y))
    m.optimizers().step()


def partly_cleared(m, x, y):
    m.encoder.zero_grad()
    never_cleared(m, x, y)


def cleared_at_first(m, x, y):
    if m.global_step < 10:
        m.zero_grad()
    never_cleared(m, x, y)


def adversarial(clear):
    def step(m, x, y):
        fake = m.encoder(x)
        for optimizer, loss in zip(m.optimizers(), (lambda: -m.net(fake).mean(), lambda: regress(m, fake.detach(), y))):
            if clear == "before":
                optimizer.zero_grad()
            m.manual_backward(loss())
            optimizer.step()
            if clear == "after":
                optimizer.zero_grad()

    return manual(step, two_optimizers)


def cleared_too_soon(keep):
    def step(m, x, y):
        m.manual_backward(both(m, x, y))
        m.optimizers().zero_grad(set_to_none=not keep)
        m.optimizers().step()

    return manual(step)


def in_bfloat16(rate, schedule=lambda step: 1):
    def optimizers(m):
        optimizer = torch.optim.Adam(m.parameters(), rate)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.LambdaLR(optimizer, schedule), "interval": "step"}]

    net = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 1)).bfloat16()
    return Lit(lambda m, x, y: (m.net(x.bfloat16()) - y).abs().mean(), optimizers, net=net)


def changing(middle, *, keep_zeros=False):
    model = Lit(
        lambda m, x, y: regress(m, middle(m, x) if m.global_step >= 10 else m.encoder(x), y),
        encoder=mlp(4, 4),
        net=mlp(),
    )
    model.optimizer_zero_grad = lambda epoch, batch, optimizer: optimizer.zero_grad(set_to_none=not keep_zeros)
    return model


FAULTS = {
    "never cleared": (lambda: manual(never_cleared), "stale-gradient", ["encoder", "net"], 1, "stepped on before"),
    "partly cleared": (lambda: manual(partly_cleared), "stale-gradient", ["net"], 1, "stepped on before"),
    "cleared at first": (
        lambda: manual(cleared_at_first),
        "stale-gradient",
        ["encoder", "net"],
        10,
        "first did at step 10",
    ),
    "a GAN's leak": (lambda: adversarial("after"), "stale-gradient", ["net"], 0, "the loss that Adam (0) stepped on"),
    "cleared too soon": (lambda: cleared_too_soon(False), "no-update", ["encoder", "net"], 0, "is gone by the time"),
    "zeroed too soon": (lambda: cleared_too_soon(True), "no-update", ["encoder", "net"], 0, "is gone by the time"),
    "rounded away": (lambda: in_bfloat16(1e-3), "no-update", ["net.1.weight"], 0, "rounded away in bfloat16"),
    "cut": (lambda: changing(lambda m, x: m.encoder(x).detach()), "no-gradient", ["encoder"], 10, "from step 10 on"),
    "cut, zeros kept": (
        lambda: changing(lambda m, x: m.encoder(x).detach(), keep_zeros=True),
        "no-gradient",
        ["encoder"],
        10,
        "cut off",
    ),
    "skipped": (lambda: changing(lambda m, x: x), "no-gradient", ["encoder"], 10, "no longer runs"),
    "turned to zeros": (
        lambda: changing(lambda m, x: (m.encoder(x) - 99).relu() + x),
        "zero-gradient",
        ["encoder"],
        10,
        "from step 10 on",
    ),
}


def shown(capsys, path="out"):
    capsys.readouterr()
    assert main(["show", path, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("options", [{}, {"every_n_steps": 3}])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_over_steps_is_named_once_with_its_step(name, options, capsys):
    build, code, subjects, step, words = FAULTS[name]
    (warning,) = train(build(), 60, options)
    assert words in warning
    warnings = [f for f in shown(capsys)["findings"] if f["severity"] == "warning"]
    assert [(f["code"], f["subjects"], f["step"]) for f in warnings] == [(code, subjects, step)]


def accumulating(m, x, y):
    m.manual_backward(both(m, x, y))
    if m.batch_idx % 3 == 2:
        nn.utils.clip_grad_norm_(m.parameters(), 1)
        m.optimizers().step()
        m.optimizers().zero_grad(set_to_none=False)


def summed(m, x, y):
    m.manual_backward(both(m, x, y))
    m.manual_backward(m.net(x).abs().mean())
    for optimizer in m.optimizers():
        optimizer.step()
    m.zero_grad()


def at_two_rates(m, x, y):
    m.manual_backward(both(m, x, y))
    for optimizer, every in zip(m.optimizers(), (1, 4)):
        if m.batch_idx % every == 0:
            optimizer.step()
            optimizer.zero_grad()


def shared_trunk(m, x, y):
    trunk, *heads = m.optimizers()
    for head, optimizer in zip(m.heads, heads):
        update(m, optimizer, (head(m.encoder(x)) - y).abs().mean())
    trunk.step()
    trunk.zero_grad()


def zeroed_through_data(m, x, y):
    for parameter in m.parameters():
        if parameter.grad is not None:
            parameter.grad.data.zero_()
    never_cleared(m, x, y)


def wasserstein(m, x, _y):
    update(m, m.optimizers()[1], m.net(m.encoder(x).detach()).mean() - m.net(x).mean())
    update(m, m.optimizers()[0], -m.net(m.encoder(x)).mean())


def assigning(m, x, y):
    by_hand, usual = m.optimizers()
    for parameter in m.encoder.parameters():
        (parameter.grad,) = torch.autograd.grad(both(m, x, y), parameter)
    by_hand.step()
    update(m, usual, regress(m, x, y))


def dropping_layers(m, x, y):
    for layer in m.layers:
        x = x + layer(x) if torch.rand(()) < 0.7 else x
    return regress(m, x, y)


def with_rate(rate):
    return Lit(optimizers=lambda m: torch.optim.SGD(m.parameters(), rate))


def warming_up(weigh):
    return Lit(
        lambda m, x, y: regress(m, x, y) + weigh(float(m.global_step >= 30), m.late(x).square()), net=mlp(), late=mlp()
    )


HEALTHY = {
    "accumulation": lambda: manual(accumulating),
    "losses summed for one step": lambda: manual(summed, two_optimizers),
    "optimizers at two rates": lambda: manual(at_two_rates, two_optimizers),
    "a trunk with two heads": lambda: manual(
        shared_trunk,
        lambda m: [adam(m.encoder), *map(adam, m.heads)],
        encoder=mlp(4, 4),
        heads=nn.ModuleList([mlp(), mlp()]),
    ),
    "leftovers that are cleared": lambda: adversarial("before"),
    "a toggled GAN": lambda: gan(toggle=True),
    "zeroed through .data": lambda: manual(zeroed_through_data),
    "bf16 with a large rate": lambda: in_bfloat16(0.05),
    "bf16 in a long warm-up": lambda: in_bfloat16(0.05, lambda step: step / 5000),
    "a bias before a batch norm": lambda: Lit(
        optimizers=lambda m: torch.optim.SGD(m.parameters(), 1e-3),
        net=nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), mlp()),
    ),
    "a critic whose last bias cancels": lambda: manual(wasserstein, two_optimizers),
    "a gradient assigned by hand": lambda: manual(assigning, two_optimizers),
    "a hinge that is solved": lambda: Lit(lambda m, x, y: (m.net(x) + 9 - 99 * (m.global_step > 9)).relu().mean()),
    "frozen in mid-run": lambda: changing(lambda m, x: m.encoder.requires_grad_(False)(x)),
    "layers dropped at random": lambda: Lit(
        dropping_layers, layers=nn.ModuleList(mlp(4, 4) for _ in range(6)), net=mlp()
    ),
    "a term with a weight of zero": lambda: warming_up(lambda weight, term: weight * term.mean()),
    "the same, inside the mean": lambda: warming_up(lambda weight, term: (weight * term).mean()),
    "a group with a rate of zero": lambda: Lit(
        both,
        lambda m: torch.optim.SGD([{"params": m.encoder.parameters(), "lr": 0}, {"params": m.net.parameters()}], 0.1),
        encoder=mlp(4, 4),
        net=mlp(),
    ),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_draws_no_warning_and_few_folders(name):
    assert train(HEALTHY[name](), 80) == []
    assert len(files_in("out")) <= 3


def test_a_short_time_at_a_rate_of_zero_and_a_weight_of_zero_are_notes():
    train(with_rate(0.0))
    assert [(f.code, f.severity) for f in load("out").findings] == [("no-update", "note")]
    train(warming_up(lambda weight, term: weight * term.mean()))
    assert [("weight of zero" in f.message, f.severity) for f in load("out/step=0-v1").findings] == [(True, "note")]


@pytest.mark.parametrize("every", [5, 50])
@pytest.mark.parametrize("backward", [None, torch.Tensor.backward])
def test_a_loss_is_captured_when_it_first_appears(backward, every):
    whole = GraphCallback(dirpath="whole")
    fit(gan(backward), whole, max_steps=4)
    assert train(gan(backward, critic_steps=every), 3 * every) == []
    assert files_in("out") == ["step=0", f"step={every - 1}"]
    later = load(f"out/step={every - 1}")
    assert ([graph.name for graph in later.graphs], later.fingerprint) == (
        ["critic", "generator"],
        whole.capture.fingerprint,
    )
    assert later.limits == (
        "The graph of critic is that of step 0, as its backward pass was over when this capture began.",
    )
    assert every > 16 or later.graph("generator").calls == whole.capture.graph("generator").calls
    assert "generator: this loss is new" in Path(f"out/step={every - 1}/diff.md").read_text()
    assert load("out").findings == ()


def test_a_block_that_joins_late_is_captured_and_its_warning_withdrawn(console):
    def step(m, x, y):
        for block in m.blocks[: 3 if m.global_step >= 30 else 2]:
            x = block(x)
        return regress(m, x, y)

    (warning,) = train(Lit(step, blocks=nn.ModuleList(mlp(4, 4) for _ in range(3)), net=mlp()), 60)
    assert warning.startswith("[no-gradient] blocks.2")
    assert "GraphCallback: the warning [no-gradient] about blocks.2 is withdrawn: later steps disprove it" in console
    assert (load("out").findings, main(["check", "out"])) == ((), 0)
    (_, later) = files_in("out")
    assert "blocks" in Path("out", later, "diff.md").read_text()
    assert "**warning**" not in Path("out/step=0/report.md").read_text()


def test_unfreezing_and_freezing_again_write_one_graph_each_and_a_checkpoint_finds_its_own():
    def step(m, x, y):
        m.encoder.requires_grad_(20 <= m.global_step < 40)
        return regress(m, m.encoder(x), y)

    model = Lit(step, encoder=mlp(4, 4).requires_grad_(False), net=Stack(2))
    assert train(model, 80) == []
    assert files_in("out") == ["step=0", "step=21"]
    assert "encoder: no longer frozen" in Path("out/step=21/diff.md").read_text()
    for step, held in ((10, 0), (30, 21), (70, 0)):
        Path(f"out/step={step}.ckpt").touch()
        assert load(f"out/step={step}.ckpt").step == held


def test_graphs_that_alternate_are_written_once_and_those_that_vary_up_to_a_bound(console):
    train(
        Lit(lambda m, x, y: regress(m, x, y).sqrt() if m.batch_idx % 2 else regress(m, x, y)), 40, {"every_n_steps": 1}
    )
    assert files_in("out") == ["step=0", "step=1"]

    def growing(m, x, y):
        for _ in range(m.global_step):
            x = m.encoder(x).tanh()
        return regress(m, m.encoder(x), y)

    assert train(Lit(growing, encoder=mlp(4, 4), net=mlp()), 50, {"every_n_steps": 1}) == []
    assert len(files_in("out")) == 2 + MOST_STRUCTURES
    assert sum("different graphs" in line for line in console) == 1


def test_the_history_has_each_modules_true_gradient_in_the_folder_and_the_events(capsys):
    true = []
    model = Lit(lambda m, x, y: both(m, x, y), encoder=mlp(4, 4), net=mlp())
    model.on_before_optimizer_step = lambda _: true.append(
        nn.utils.parameters_to_vector(p.grad for p in model.encoder.parameters()).norm().item()
    )
    fit(model, max_steps=12, plugins=[scaler_plugin(init_scale=64)])
    history = shown(capsys, "lightning_logs")["history"]
    assert history["modules"] == ["encoder.0", "net.0", "net.2"]
    assert [span["sizes"][0] for span in history["spans"]] == pytest.approx(true, rel=0.01)
    events = EventAccumulator("lightning_logs/version_0").Reload()
    (tag,) = (tag for tag in events.Tags()["tensors"] if tag.startswith("autograd/history/fit="))
    (*_, event) = events.Tensors(tag)
    assert json.loads(gzip.decompress(event.tensor_proto.string_val[0]))["history"] == history
    main(["show", "lightning_logs"])
    assert "gradient of encoder.0" in capsys.readouterr().out


def test_a_damaged_history_is_refused_by_name(capsys):
    train(Lit(), 3)
    Path("out/step=0/history.json").write_text('{"format": ')
    assert main(["show", "out"]) == 2
    assert "the history is damaged" in capsys.readouterr().err
    assert load("out").graph().leaves == 4


class HostReads(TorchFunctionMode):
    READS = frozenset({"item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__array__", "equal"})
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in self.READS
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("follow", [True, False])
@pytest.mark.parametrize(
    "name", ["plain", "scaler", "accumulation", "losses summed for one step", "rounded away", "never cleared"]
)
def test_a_step_waits_for_the_device_at_most_once(name, follow):
    def reads(callback):
        counts, mode = [], HostReads()
        meter = pl.callbacks.LambdaCallback(on_train_batch_start=lambda *_: counts.append(mode.count))
        build = HEALTHY.get(name) or FAULTS.get(name, [lambda: Lit(lambda m, x, y: (regress(m, x, y) + 1).log())])[0]
        plugins = [scaler_plugin(init_scale=4)] * (name == "scaler")
        with mode:
            fit(
                build(),
                callback,
                callbacks=[meter],
                plugins=plugins,
                max_steps=-1,
                max_epochs=1,
                loader=data(2),
                logger=False,
            )
        return [
            after - before for before, after in pairwise(counts[5 if name == "accumulation" else 2 :])
        ]  # past step 0

    extra = {ours - alone for ours, alone in zip(reads(GraphCallback(follow=follow)), reads(False))}
    assert extra == {1 if follow else 0}


def test_without_follow_nothing_is_left_watching():
    model = mlp()
    with watch(model, optimizer := adam(model), follow=False):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(4)).sum().backward()
            optimizer.step()
        assert no_listener()


def test_memory_stays_flat(monkeypatch):
    """`benchmarks/run.py follow` does the same over 100,000 steps."""
    monkeypatch.setattr("lightning_graphviz.monitor.history.MOST_SPANS", 8)  # 200 swing by 60 kB as they merge
    model, x, sizes = nn.Linear(4, 1), torch.ones(2, 4), []
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with watch(model, optimizer):
        for step in range(3001):
            optimizer.zero_grad()
            (model(x).square().mean() + 1).log().backward()
            optimizer.step()
            if step == 700:
                tracemalloc.start()
            if step in (1500, 3000):
                gc.collect()
                sys._clear_type_cache()  # it keeps up to 4,096 of the names that torch makes to look ops up
                sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < (20_000 if sys.version_info >= (3, 11) else 60_000)  # which keeps freed frames


def test_a_chain_that_grows_over_the_steps_is_freed_without_a_crash():
    def run():
        model = nn.Linear(1, 1)
        state = model(torch.ones(1))
        with watch(model, ignore="graph-leak"):
            for _ in range(500):
                for _ in range(100):
                    state = state.neg()
                (state.sum() + (aside := model(torch.ones(1))).sum()).backward(inputs=[aside], retain_graph=True)
        del state
        gc.collect()
        return True

    assert in_child(run)


def test_the_watch_for_a_module_that_never_runs_ends():
    listening = []
    train(Lit(lambda m, x, y: listening.append(not no_listener()) or regress(m, x, y), net=mlp(), spare=mlp()), 40)
    assert (all(listening[:10]), any(listening[20:])) == (True, False)
