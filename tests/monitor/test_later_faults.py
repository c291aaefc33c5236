"""Faults that only the run's numbers show: spikes, a rate at zero, updates too small to count, and late eval mode."""

import warnings

import healthy
import pytest
import torch
from helpers import mlp, needs_constants
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import GraphWarning, load, watch
from lightning_graphviz.cli import main


def train(net, optimizer, steps, loss_of=None, before=lambda _step: None):
    """The warnings that were given, and the findings of the first capture."""
    with warnings.catch_warnings(record=True) as caught, watch(net, optimizer):
        warnings.simplefilter("always")
        for step in range(steps):
            before(step)
            x = torch.randn(16, 4)
            healthy.update(optimizer, loss_of(step, x) if loss_of else F.mse_loss(net(x), x[:, :1]))
    return [str(one.message) for one in caught if one.category is GraphWarning], load("runs").findings


def scripted(steps, losses):
    """A run whose loss is 1, but for the steps in `losses`."""
    net = mlp()

    def loss_of(step, x):
        out = net(x).mean()
        return out - out.detach() + losses.get(step, 1.0)

    return train(net, torch.optim.SGD(net.parameters(), 0.01), steps, loss_of)


@needs_constants
def test_a_bad_batch_is_named_and_the_units_that_die_of_it_are_no_new_fault():
    net, centres = healthy.mlp(16, 32, 32, 32, 5), torch.rand(5, 16)

    def loss_of(step, _x):
        x, labels = healthy.labelled(centres, 32)
        if step == 42:
            nn.init.constant_(net[0].bias, -1e6)
        return F.cross_entropy(net(x * (5000 if step == 40 else 1)), labels) + 9 * (step > 40)

    (warning,), (finding,) = train(net, torch.optim.SGD(net.parameters(), 1e-4), 110, loss_of)
    assert (finding.code, finding.step, finding.severity) == ("loss-spike", 40, "warning")
    assert all(text in warning for text in ("has not recovered", "the input of 0 was ", "gradient of 0", "has died"))


def test_a_rate_that_jumps_is_named():
    net = mlp()
    optimizer = torch.optim.SGD(net.parameters(), 0.001)

    def loss_of(step, x):
        return F.mse_loss(net(x), x[:, :1]) + 1000 * (step >= 31)

    (warning,), _ = train(
        net, optimizer, 90, loss_of, lambda at: optimizer.param_groups[0].update(lr=0.001 + 0.019 * (at >= 30))
    )
    assert "At step 31" in warning
    assert "the rate of SGD rose 20 times, at step 30" in warning


def test_a_spike_that_comes_back_is_a_note():
    warned, (finding,) = scripted(70, {30: 500.0, 31: 40.0, 32: 3.0})
    assert (warned, finding.severity) == ([], "note")
    assert finding.message.startswith("At step 30 the loss jumped from 1 to 500, and came back at step 33.")


@pytest.mark.parametrize("before", [{30: 1e4}, dict.fromkeys(range(5, 100), 0.0)], ids=["a blip", "a loss of zero"])
def test_a_lasting_spike_is_told_after(before):
    (warning,), _ = scripted(170, before | dict.fromkeys(range(100, 170), 5e3))
    assert "At step 100 the loss jumped" in warning


def test_a_loss_that_was_zero_has_come_back_once_it_is_tiny():
    warned, _ = scripted(170, dict.fromkeys(range(5, 100), 0.0) | dict.fromkeys(range(101, 170), 1e-5) | {100: 50})
    assert warned == []


def test_easy_first_samples_of_a_trained_model_are_no_spike():
    assert scripted(90, dict.fromkeys(range(90), 2e-4) | {0: 6e-7, 1: 6e-7, 2: 0.6}) == ([], ())


@needs_constants
@pytest.mark.parametrize("what", ["term", "reward"])
def test_a_term_or_a_reward_that_sets_in_is_only_a_note(what):
    net = mlp()

    def loss_of(step, x):
        guess = net(x)
        fit, extra = (
            F.mse_loss(guess, torch.full((16, 1), 30.0 * (what == "reward" and step >= 100))),
            guess.cos().mean(),
        )
        return fit + 100.0 * (what == "term" and step >= 100) * extra

    warned, findings = train(net, torch.optim.SGD(net.parameters(), 1e-6), 170, loss_of)
    (spike,) = (finding for finding in findings if finding.code == "loss-spike")
    assert (warned, spike.severity) == ([], "note")
    assert f"{'the weight of extra' if what == 'term' else 'the target'} was no longer zero" in spike.message


def test_a_late_recovery_takes_the_warning_back(console):
    (_,), (finding,) = scripted(140, dict.fromkeys(range(25, 100), 50.0))
    assert (finding.severity, "came back at step 100" in finding.message) == ("note", True)
    assert any("withdrawn" in line for line in console)


def test_a_spike_at_the_end_is_not_called_lasting():
    warned, (finding,) = scripted(40, dict.fromkeys(range(30, 40), 50.0))
    assert (warned, finding.severity, "too soon to tell" in finding.message) == ([], "note", True)


@pytest.mark.parametrize(("height", "expected"), [(500.0, []), (5000.0, ["warning"])])
def test_in_the_first_steps_a_spike_must_be_higher(height, expected):
    _, findings = scripted(25, dict.fromkeys(range(2, 25), height))
    assert [finding.severity for finding in findings] == expected


def test_a_spike_that_ends_in_a_nan_is_told_once():
    (warning,), _ = scripted(100, {30: 1e3, 31: 1e9} | dict.fromkeys(range(32, 100), float("nan")))
    assert warning.startswith("[non-finite-loss] At step 32")


@pytest.mark.parametrize(
    ("zero", "expected"),
    [
        (range(30, 100), ("warning", 30)),
        (range(100), ("warning", 0)),
        (range(80, 100), ("note", 80)),  # a schedule's end
        (range(25), None),  # a warm-up by epochs
        (range(40, 60), None),
    ],
    ids=str,
)
def test_a_rate_at_zero(zero, expected):
    optimizer = torch.optim.Adam((net := mlp()).parameters())
    warned, findings = train(
        net, optimizer, 100, before=lambda at: optimizer.param_groups[0].update(lr=0.01 * (at not in zero))
    )
    assert [(finding.severity, finding.step) for finding in findings] == [expected] * bool(expected)
    assert len(warned) == (expected is not None and expected[0] == "warning")


def test_weights_that_move_at_a_rate_of_zero_are_not_said_to_stand_still():
    optimizer = torch.optim.SGD((net := mlp()).parameters(), 0)
    assert train(net, optimizer, 40, before=lambda _: [one.data[0].mul_(1.01) for one in net.parameters()]) == ([], ())


def test_layers_whose_gradient_is_too_small_to_change_a_bit():
    net = healthy.mlp(*[4] * 16, 1, act=nn.Sigmoid)
    before = [layer.weight.clone() for layer in net[::2]]
    _, (finding,) = train(net, torch.optim.SGD(net.parameters(), 0.05), 40)
    still = {str(2 * at) for at, old in enumerate(before) if old.equal(net[2 * at].weight)}
    assert {subject.removesuffix(".weight") for subject in finding.subjects} == still != set()
    assert "too small to change a bit" in finding.message


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(8)], ids=["dropout", "norm"])
@pytest.mark.parametrize("comes_back", [False, True])
def test_a_model_that_a_validation_leaves_in_eval_mode(layer, comes_back, capsys):
    net = nn.Sequential(nn.Linear(4, 8), layer.train(), nn.Linear(8, 1))

    def validate(step):
        if step == 10:
            net.eval()(torch.randn(2, 4))
            net.train(comes_back)

    warned, _ = train(net, torch.optim.Adam(net.parameters()), 20, before=validate)
    assert len(warned) == main(["check", "runs"]) == (not comes_back)
    assert (
        "step 10: warning [eval-mode] The model is in eval mode from step 10 on" in capsys.readouterr().out
    ) != comes_back


@pytest.mark.parametrize("kind", healthy.ON_ONE_RANK)
def test_a_noisy_healthy_run_draws_no_warning(kind):
    """`benchmarks/healthy.py` takes more steps and seeds."""
    assert healthy.told(kind, seed=1, steps=260)[0] == []


def new_layer(net):
    net[2] = nn.Linear(net[2].in_features, 1)


def new_weight(net):
    net[2].weight = nn.Parameter(10 * net[2].weight.detach())


@pytest.mark.parametrize("replace", [new_layer, new_weight])
@pytest.mark.parametrize("at", [2, 30, 32])
def test_a_part_that_is_replaced_behind_the_optimizers_back_is_told(replace, at):
    net = mlp()
    (warning,), _ = train(net, torch.optim.Adam(net.parameters()), 70, before=lambda step: step == at and replace(net))
    assert "[stale-optimizer]" in warning


@pytest.mark.parametrize("replace", [new_layer, new_weight])
@pytest.mark.parametrize("at", [30, 32])
def test_a_part_that_is_replaced_with_its_optimizer_leaves_one_whole_history(replace, at):
    net = mlp()
    optimizer = torch.optim.Adam(net.parameters())
    with warnings.catch_warnings(), watch(net):
        warnings.simplefilter("error", GraphWarning)
        for step in range(70):
            if step == at:
                replace(net)
                optimizer = torch.optim.Adam(net.parameters())
            x = torch.randn(16, 4)
            healthy.update(optimizer, F.mse_loss(net(x), x[:, :1]))
    history = load("runs").history
    assert [loss.name for loss in history.of_kind("loss")] == ["loss"]
    assert all(None not in span.sizes for span in history.spans)
    assert max(size or 0 for update in history.of_kind("update") for size in update.values) < 0.1


def test_a_weight_that_is_replaced_in_its_optimizer_too_draws_no_warning():
    net = mlp()
    optimizer = torch.optim.SGD(net[2].parameters(), 0.01)
    optimizer.add_param_group({"params": list(net[0].parameters())})

    def grow(step):
        if step % 10 == 9:
            optimizer.param_groups[0]["params"][0] = net[2].weight = nn.Parameter(net[2].weight.detach().clone())

    assert train(net, optimizer, 60, before=grow) == ([], ())


@pytest.mark.parametrize(("growth", "start", "steps"), [(1.5, 0, 90), (1.2, 150, 290), (3, 30, 60)])
def test_a_loss_that_runs_away_without_a_jump(growth, start, steps):
    (warning,), (finding,) = scripted(steps, {step: growth ** (step - start) for step in range(start, steps)})
    assert "climbed from 1 to" in warning
    assert start < finding.step < start + 15


def test_a_loss_that_grows_over_a_long_curriculum_does_not_run_away():
    assert scripted(400, {step: 1.04**step for step in range(400)}) == ([], ())


@pytest.mark.parametrize(("decay", "is_told"), [(0.1, True), (0.6, True), (0.97, False)])
def test_a_rate_that_decays_to_next_to_nothing(decay, is_told):
    optimizer = torch.optim.Adam((net := mlp()).parameters())
    warned, _ = train(net, optimizer, 200, before=lambda at: optimizer.param_groups[0].update(lr=0.01 * decay**at))
    assert ["its learning rate fell to zero" in warning for warning in warned] == [True] * is_told
    (rate,) = load("runs").history.of_kind("rate")
    assert rate.values[-1] > 0


@pytest.mark.parametrize(("clears", "by_hand", "codes"), [(True, 0, ["no-update"]), (False, 0, []), (True, 0.1, [])])
@pytest.mark.filterwarnings("ignore::lightning_graphviz.GraphWarning")
def test_a_loop_that_never_steps(clears, by_hand, codes):
    optimizer = torch.optim.Adam((net := mlp()).parameters())
    with watch(net, optimizer):
        for _ in range(20):
            if clears:
                optimizer.zero_grad()
            net(torch.randn(8, 4)).square().mean().backward()
            for weight in net.parameters():
                weight.data -= by_hand * weight.grad
    assert [finding.code for finding in load("runs").findings] == codes


@pytest.mark.parametrize("cut", [torch.Tensor.detach, lambda term: torch.tensor(term.item()), None])
def test_a_term_that_starts_late_is_judged_with_the_tape(cut):
    net = mlp()

    def loss_of(step, x):
        loss = F.mse_loss(net(x), x[:, :1])
        if step < 20:
            return loss
        penalty = net(x).abs().mean()
        return loss + 0.1 * (cut(penalty) if cut else penalty)

    warned, _ = train(net, torch.optim.Adam(net.parameters()), 50, loss_of)
    assert ["[dead-term]" in warning for warning in warned] == [True] * bool(cut)
    if not cut:
        assert "penalty" in [share.name for share in load("runs").history.of_kind("share")]


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_later_optimizer_that_lacks_a_layer(is_whole):
    optimizer = torch.optim.Adam((net := mlp()).parameters())
    with warnings.catch_warnings(record=True) as caught, watch(net, optimizer):
        warnings.simplefilter("always", GraphWarning)
        for step in range(60):
            if step == 30:
                optimizer = torch.optim.SGD((net if is_whole else net[0]).parameters(), 0.01)
            net.zero_grad()
            net(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    assert [str(one.message).count("[not-optimized] 2 ") for one in caught] == [1] * (not is_whole)


@pytest.mark.filterwarnings("ignore::lightning_graphviz.GraphWarning")
def test_gradients_that_are_cleared_too_early_only_in_a_later_phase():
    optimizer = torch.optim.Adam((net := mlp()).parameters())
    with watch(net, optimizer):
        for step in range(100):
            optimizer.zero_grad()
            net(torch.randn(8, 4)).square().mean().backward()
            if step >= 30:
                optimizer.zero_grad()
            optimizer.step()
    (finding,), history = load("runs").findings, load("runs").history
    assert (finding.code, finding.step) == ("no-update", 32)
    assert [update.values[96] for update in history.of_kind("update")] == [0, 0]


def test_weights_that_come_to_rest_under_a_small_rate_draw_no_warning():
    optimizer = torch.optim.SGD((net := nn.Linear(4, 1)).parameters(), 0.1)
    found = train(net, optimizer, 300, before=lambda at: at == 10 and optimizer.param_groups[0].update(lr=2e-10))
    assert 0 in load("runs").history.of_kind("update")[0].values
    assert found == ([], ())


def test_an_embedding_whose_sample_does_not_move_has_no_update_of_zero():
    net = nn.Sequential(nn.Embedding(50_000, 4), nn.Linear(4, 1))
    found = train(net, torch.optim.SGD(net.parameters(), 0.1), 70, lambda *_: net(torch.randint(50_000, (2,))).mean())
    assert found == ([], ())
    assert not any(0 in update.values for update in load("runs").history.of_kind("update"))


@pytest.mark.filterwarnings("ignore::lightning_graphviz.GraphWarning")
def test_one_of_two_optimizers_never_steps():
    net = mlp()
    first, second = torch.optim.Adam(net[0].parameters()), torch.optim.Adam(net[2].parameters())
    with watch(net, [first, second]):
        for _ in range(20):
            net.zero_grad()
            net(torch.randn(8, 4)).square().mean().backward()
            first.step()
    assert [(finding.code, finding.subjects) for finding in load("runs").findings] == [("no-update", ("2",))]


@needs_constants
def test_a_summed_loss_that_grows_with_its_batch_is_only_a_note():
    net = mlp()

    def loss_of(step, _x):
        x = torch.randn(4 if step < 60 else 512, 4)
        return F.mse_loss(net(x), torch.randn(len(x), 1), reduction="sum")

    warned, (note,) = train(net, torch.optim.Adam(net.parameters()), 130, loss_of)
    assert (warned, note.code) == ([], "loss-spike")
    assert "the batch's size rose 130 times" in note.message


@pytest.mark.parametrize("kind", [torch.Tensor.requires_grad_, nn.Parameter])
def test_an_input_that_is_optimized_after_the_training_is_no_eval_mode(kind):
    net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.1), nn.Linear(8, 1))
    optimizer, inverter = torch.optim.Adam(net.parameters()), torch.optim.Adam([z := kind(torch.randn(2, 4))])
    with warnings.catch_warnings(record=True) as caught, watch(net, optimizer):
        warnings.simplefilter("always", GraphWarning)
        for _ in range(20):
            healthy.update(optimizer, net(torch.randn(8, 4)).square().mean())
        net.eval()
        for _ in range(30):
            healthy.update(inverter, net(z).abs().sum())
    assert not [one.message for one in caught if "[eval-mode]" in str(one.message)]
