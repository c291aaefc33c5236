"""A loss that reaches a module, and whose gradient there is cleared before any step, does not update it."""

import itertools
from pathlib import Path

import pytest
import torch
from helpers import Lit, adam, captured, fit, gan, mlp
from torch import nn

from lightning_graphviz import GraphCallback, load, watch
from lightning_graphviz.cli import main
from lightning_graphviz.monitor.publisher import Publisher

pytestmark = pytest.mark.filterwarnings("ignore::lightning_graphviz.GraphWarning")


class Game:
    """An actor whose loss passes through a critic. Each method is one line of a loop."""

    def __init__(self, scaler=None):
        self.model = nn.ModuleDict({"actor": mlp(4, 8, 4), "critic": mlp()})
        self.optimizers = {name: adam(module) for name, module in self.model.items()}
        self.scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)

    def backward(self, name):
        x = torch.randn(8, 4)
        self.scaler.scale(self.model.critic(self.model.actor(x) if name == "actor" else x).square().mean()).backward()

    def step(self, name):
        self.scaler.step(self.optimizers[name])
        self.scaler.update()

    def clear(self, name):
        self.optimizers[name].zero_grad()

    def zero(self, name):
        self.optimizers[name].zero_grad(set_to_none=False)

    def zero_data(self, name):
        for parameter in self.model[name].parameters():
            if parameter.grad is not None:
                parameter.grad.data.zero_()

    def clip(self, name):
        nn.utils.clip_grad_norm_(self.model[name].parameters(), 1e-3)

    def freeze(self, name):
        self.model[name].requires_grad_(False)

    def thaw(self, name):
        self.model[name].requires_grad_(True)

    def stash(self, name):
        self.stashed = [parameter.grad.clone() for parameter in self.model[name].parameters()]

    def restore(self, name):
        for parameter, gradient in zip(self.model[name].parameters(), self.stashed):
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)

    def descend(self, name):
        for parameter in self.model[name].parameters():
            parameter.data -= 0.1 * parameter.grad

    def play(self, script, batches=4, **options):
        """For each loss of the saved capture, the modules that it does not update."""
        with watch(self.model, list(self.optimizers.values()), logdir="run", **options):
            for _, line in itertools.product(range(batches), script.split(", ")):
                action, name = line.split()
                getattr(self, action)(name)
        return discarded_modules(load("run"))


def discarded_modules(capture):
    return [sorted({name.partition(".")[0] for name in graph.measured.discarded}) for graph in capture.graphs]


CRITIC = "clear critic, backward critic, step critic"
ACTOR = "clear actor, backward actor, step actor"
LOOPS = {
    "cleared in the next batch": (f"{CRITIC}, {ACTOR}", [[], ["critic"]]),
    "cleared in the same batch": (f"{ACTOR}, {CRITIC}", [["critic"], []]),
    "zeros left": (f"{CRITIC}, {ACTOR}".replace("clear", "zero"), [[], ["critic"]]),
    "zeroed through data": (f"{CRITIC}, {ACTOR}".replace("clear", "zero_data"), [[], ["critic"]]),
    "clipped": (f"clear critic, backward critic, clip critic, step critic, {ACTOR}", [[], ["critic"]]),
    "a leak": (f"backward critic, step critic, clear critic, {ACTOR}", [[], []]),
    "a clipped leak": (f"backward critic, step critic, clear critic, {ACTOR}, clip critic", [[], []]),
    "summed": ("backward actor, backward critic, step actor, step critic, clear actor, clear critic", [[], []]),
    "toggled off between its pass and its step": (
        f"clear critic, backward critic, freeze critic, {ACTOR}, thaw critic, step critic",
        [[], []],
    ),
    "cleared by mistake": (
        "clear critic, backward critic, clear critic, clear actor, backward actor, step actor, step critic",
        [["critic"], []],
    ),
    "set aside and put back": (
        "clear critic, backward critic, stash critic, clear critic, clear actor, backward actor, restore critic, "
        "step actor, step critic",
        [[], []],
    ),
    "updated by hand": (f"clear critic, backward critic, descend critic, {ACTOR}", [[], []]),
}


@pytest.mark.parametrize("follow", [True, False])
@pytest.mark.parametrize("name", LOOPS)
def test_a_gradient_is_discarded_only_if_no_step_uses_it(name, follow):
    script, expected = LOOPS[name]
    assert Game().play(script, follow=follow) == expected


def test_nothing_is_said_of_a_run_that_ends_before_it_shows():
    assert Game().play(f"{CRITIC}, {ACTOR}", batches=1) == [[], []]


def test_a_trial_pass_tells_nothing_of_its_loss():
    game = Game()
    with watch(game.model, list(game.optimizers.values()), logdir="run", follow=False):
        for batch in range(4):
            game.clear("critic")
            game.backward("critic")
            if batch:
                game.step("critic")
    assert discarded_modules(load("run")) == [[]]


def test_a_loss_that_appears_late_gets_its_own_discards():
    callback = GraphCallback()
    fit(gan(critic_steps=4), callback, max_steps=12)
    assert [graph.name for graph in callback.capture.graphs] == ["critic", "generator"]
    assert [bool(graph.measured and graph.measured.discarded) for graph in callback.capture.graphs] == [False, True]


def test_a_gradient_that_was_zero_all_along_was_not_cleared():
    game = Game()
    nn.init.zeros_(game.model.critic[-1].weight)  # nothing gets past it
    assert game.play(LOOPS["summed"][0]) == [[], []]


@pytest.mark.parametrize("scale", [2.0, 3e38])
def test_a_step_that_the_scaler_skips_is_no_discard(scale):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, backoff_factor=2.0**-64)
    game = Game(scaler)
    nn.init.constant_(game.model.critic[-1].bias, 100)
    assert game.play(f"{CRITIC}, {ACTOR}", batches=6) == [[], ["critic"]]


@pytest.mark.parametrize(("toggle", "expected"), [(False, ["critic"]), (True, [])])
def test_a_gan_under_the_trainer(toggle, expected, capsys):
    assert discarded_modules(captured(gan(toggle=toggle))) == [[], expected]
    main(["show", "lightning_logs"])
    (report,) = Path("lightning_logs").rglob("report.md")
    for text in (capsys.readouterr().out, report.read_text("utf-8")):
        assert ("critic, generator (reached, not updated by this loss)" in text) == bool(expected)


@pytest.mark.parametrize(("build", "expected"), [(Lit, [False]), (gan, [False, True])])
def test_a_capture_is_written_and_drawn_again_only_for_a_late_discard(build, expected, monkeypatch):
    redraws, publish = [], Publisher.publish

    def noting(self, entry, capture, *, redraw=False, **others):
        redraws.append(redraw)
        publish(self, entry, capture, redraw=redraw, **others)

    monkeypatch.setattr(Publisher, "publish", noting)
    captured(build(), max_steps=8)
    assert redraws == expected
