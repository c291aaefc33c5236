"""Settings in a comparison: each true change is told once, and nothing that merely moves."""

import random
from dataclasses import dataclass

import pytest
import torch
from helpers import Lit, Net, adam, captured, data, fit, mlp, needs_constants, regress
from msgspec.structs import replace
from setting_diffs import told, traced
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from lightning_graphviz import GraphCallback, GraphError, diff, load, record, trace, watch
from lightning_graphviz.compare.result import SettingChange
from lightning_graphviz.values.flat_settings import flat_settings
from lightning_graphviz.values.ops import Role, role_of


def watched(net, optimizer, after_step=lambda: None, steps=2, **options):
    with watch(net, optimizer, **options) as run:
        for _ in range(steps):
            optimizer.zero_grad()
            net(torch.randn(8, 4)).sum().backward()
            optimizer.step()
            after_step()
    return run.capture


def with_dropout(rate, *before):
    return nn.Sequential(*before, nn.Linear(4, 8), nn.Dropout(rate), nn.Linear(8, 1))


@needs_constants
def test_only_settings_differ():
    def run(rate, lr, weight):
        def step(m, x, y):
            guess = m.net(x)
            shrink = guess.abs().mean()
            return F.mse_loss(guess, y) + weight * shrink

        return captured(Lit(step, lambda m: torch.optim.Adam(m.parameters(), lr), net=with_dropout(rate)))

    a, b = run(0.1, 1e-3, 0.01), run(0.5, 0.1, 10.0)
    result = diff(a, b)
    assert result.settings[:2] == (("net.1 Dropout p", 0.1, 0.5), ("Adam lr", 0.001, 0.1))
    assert [setting[1:] for setting in result.settings[2:]] == [(0.01, 10)]
    assert result.settings[2].subject.startswith("weight of ")
    assert result.headline.startswith("The structure is the same; 3 settings differ. The runs part at step 0")
    assert a.fingerprint == b.fingerprint
    assert result.same
    assert diff(a, b, settings=True)
    assert not diff(a, a, settings=True)
    assert diff(b, a).settings == tuple((subject, after, before) for subject, before, after in result.settings)


@pytest.mark.parametrize(
    ("before", "after", "text"),
    [
        (1 / 3, 10.0, "0.3333 → 10"),
        (0.100001, 0.100002, "0.100001 → 0.100002"),
        (1e-8, 20000.0, "1e-08 → 20000"),
        ((0.9, 0.999), (0.9, 0.95), "(0.9, 0.999) → (0.9, 0.95)"),
        (None, "norm", "none → norm"),
        ("1", 1, "'1' → 1"),
    ],
)
def test_wording(before, after, text):
    assert SettingChange("x", before, after).message == f"x: {text}"


def test_the_same_change_in_many_places_is_one_line():
    a, b = (
        traced(nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Dropout(p)) for _ in range(6)))) for p in (0.1, 0.2)
    )
    assert told(a, b) == ["0–5.1 Dropout p: 0.1 → 0.2"]


def test_a_renumbered_module_is_followed():
    a, b = traced(with_dropout(0.1)), traced(with_dropout(0.3, nn.LayerNorm(4)))
    assert told(a, b) == ["2 Dropout p: 0.1 → 0.3"]


def test_a_mode_is_told_by_the_top_of_its_subtree():
    net = nn.Sequential(mlp(4, 8, 4), mlp())
    a = traced(net)
    net[0].eval()
    assert told(a, traced(net)) == ["0 mode: train → eval"]
    assert told(traced(net.eval()), a) == ["model mode: eval → train"]


@pytest.mark.parametrize(
    ("make", "before", "after"),
    [
        (lambda width: mlp(4, width, 1), 8, 16),
        (lambda width: nn.Sequential(nn.Linear(4, width), nn.LayerNorm(width)), 8, 16),
        (lambda dim: nn.Sequential(nn.Linear(4, 4), nn.Softmax(dim)), 0, -1),
        (lambda eps: nn.BatchNorm1d(4, eps), 1e-5, 1e-3),
        (lambda affine: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4, elementwise_affine=affine)), True, False),
        (lambda stride: nn.Conv1d(8, 2, 2, stride), 1, 2),
        (lambda kernel: nn.Conv1d(8, 2, kernel), 1, 2),
        (lambda kind: nn.Sequential(nn.Linear(4, 4), kind()), lambda: nn.ELU(0.5), lambda: nn.CELU(2.0, True)),
    ],
)
def test_what_the_structure_tells_is_no_setting(make, before, after):
    result = diff(traced(make(before)), traced(make(after)))
    assert result.changes
    assert result.settings == ()
    assert "0 ops added, 0 removed" not in result.headline


@needs_constants
@pytest.mark.parametrize(
    ("loss", "before", "after", "text"),
    [
        (lambda y, t: (y / t).softmax(1).var(), 2, 4, "loss Div divisor: 2 → 4"),
        (lambda y, d: (y * d**-0.5).tanh().sum(), 8, 3, "loss Mul factor: 0.3536 → 0.5774"),
        (lambda y, k: y.topk(k).values.sum(), 2, 3, "loss Topk k: 2 → 3"),
        (lambda y, n: F.pad(y, (n, 0)).sum(), 1, 2, "loss ConstantPadNd pad: (1, 0) → (2, 0)"),
        (lambda y, base: (base**y).sum(), 2, 10, "loss Pow base: 2 → 10"),
        (lambda y, w: y.var() + y.abs().mean() / w, 10, 100, "weight of Abs: 0.1 → 0.01"),
        (lambda y, w: y.var() + w * y.abs().mean(), 64, 250, "weight of Abs: 64 → 250"),
    ],
)
def test_constants_of_ops(loss, before, after, text):
    a, b = (traced(nn.Linear(4, 6), lambda y, number=number: loss(y, number)) for number in (before, after))
    assert told(a, b) == [text]


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: y.sum() / len(y),
        lambda y: (y / len(y)).sum(),
        lambda y: y.mean() * len(y),
        lambda y: y.var() + y.abs().sum() * (1 / y.numel()),
        lambda y: y.var() + len(y) / 1000 * y.abs().mean(),
        lambda y: (y / y.shape[1] ** 0.5).tanh().sum(),
        lambda y: (y * (mask := torch.rand(y.shape) > 0.5)).sum() / mask.sum(),
        lambda y: y.var() + y.abs().sum() / int((torch.rand(y.shape) > 0.5).sum()),
        lambda y: y.var() + 0.1 * (y.abs().mean() * (torch.rand(y.shape) > 0.5).sum()),
        lambda y: (y / y.detach().abs().max()).tanh().sum(),
        lambda y: y.flatten().topk(y.numel() // 4).values.sum(),
        lambda y: F.pad(y, (0, 0, 0, 9 - y.shape[1]))[:, : y.shape[1]].sum(),
        lambda y: torch.stack([turn.tanh().sum() for turn in y.unbind(1)]).mean(),
    ],
)
def test_data_and_random_draws_give_no_setting(loss):
    first, *others = (traced(nn.Linear(4, 5), loss, (*size, 4)) for size in [(8, 5), (8, 5), (10, 5), (8, 2), (4, 8)])
    assert [told(first, other) for other in others] == [[]] * 4


def test_a_draw_for_each_batch_gives_no_setting():
    def step(m, x, _y):
        guess, mix = m.net(x), random.random()
        return mix * guess.var() + (1 - mix) * guess.abs().mean()

    random.seed(0)
    assert told(captured(Lit(step)), captured(Lit(step))) == []


def test_a_statistic_of_a_seeds_split_is_no_setting():
    def graph(seed):
        net = Net(lambda m, x: m.net(x - m.input_mean), net=mlp())
        net.input_mean = torch.randn(100, generator=torch.Generator().manual_seed(seed)).mean().item()
        return traced(net)

    assert told(graph(0), graph(1)) == []


def test_constants_that_follow_from_a_modules_setting_are_not_told_again():
    class Classifier(nn.Module):
        def __init__(self, smoothing):
            super().__init__()
            self.net, self.criterion = nn.Linear(4, 5), nn.CrossEntropyLoss(label_smoothing=smoothing)

        def forward(self, x):
            return self.criterion(self.net(x), torch.zeros(len(x), dtype=torch.long))

    a, b = (traced(Classifier(smoothing), lambda loss: loss) for smoothing in (0.1, 0.2))
    assert told(a, b) == ["criterion CrossEntropyLoss label_smoothing: 0.1 → 0.2"]


def test_roles_go_by_op():
    assert role_of("Topk", "k") is Role.SIZE
    assert role_of("Rot90", "k") is Role.EXTENT
    assert role_of("AsStrided", "stride") is Role.SPELLING
    assert role_of("Convolution", "stride") is Role.STRUCTURE


def test_groups_and_schedulers():
    def run(head_lr, gamma, kind=lr_scheduler.ExponentialLR):
        net = mlp()
        optimizer = torch.optim.SGD(
            [{"params": net[0].parameters()}, {"params": net[2].parameters(), "lr": head_lr}], 0.1
        )
        scheduler = kind(optimizer, gamma)
        return watched(net, optimizer, scheduler.step, schedulers=scheduler)

    a = run(0.01, 0.9)
    assert told(a, run(0.02, 0.5)) == ["SGD group 1 lr: 0.01 → 0.02", "SGD ExponentialLR gamma: 0.9 → 0.5"]
    assert told(a, run(0.01, 5, lr_scheduler.StepLR)) == ["SGD scheduler: ExponentialLR → StepLR"]
    net = mlp()
    assert told(a, watched(net, torch.optim.SGD(net.parameters(), 0.1), schedulers=[])) == [
        "SGD parameter groups: 2 → 1",
        "SGD lr: (0.1, 0.01) → 0.1",
        "SGD scheduler: ExponentialLR → none",
    ]


def test_the_parts_of_a_sequence_of_schedulers():
    def run(warmup):
        optimizer = adam(net := mlp())
        parts = [lr_scheduler.LinearLR(optimizer, total_iters=warmup), lr_scheduler.CosineAnnealingLR(optimizer, 9)]
        scheduler = lr_scheduler.SequentialLR(optimizer, parts, [warmup])
        return watched(net, optimizer, scheduler.step, schedulers=scheduler)

    assert told(run(3), run(5)) == ["Adam SequentialLR milestones: (3) → (5)", "Adam LinearLR total_iters: 3 → 5"]


class Tuned(Lit):
    def __init__(self, lr=0.01, width=8):
        super().__init__(regress, lambda m: torch.optim.Adam(m.parameters(), lr), net=mlp(4, width, 1))
        self.save_hyperparameters()


def test_hyperparameters_and_the_trainers_options():
    a, b = captured(Tuned()), captured(Tuned(0.1, 16), gradient_clip_val=1.0, accumulate_grad_batches=2)
    assert told(a, b) == [
        "hparams.lr (Adam lr): 0.01 → 0.1",
        "hparams.width: 8 → 16",
        "accumulate_grad_batches: 1 → 2",
        "gradient_clip_val: none → 1",
    ]
    assert flat_settings(b).items() >= {"hparams.lr": 0.1, "Adam lr": 0.1, "precision": "32-true"}.items()
    assert told(a, captured(Tuned(), loader=data(batch_size=5))) == []


def test_strict_stops_on_settings_only_on_request(tmp_path, caplog):
    captured(Tuned()).save(baseline := tmp_path / "baseline.json")
    fit(Tuned(0.1), GraphCallback(baseline=baseline, strict=True))
    assert "0.01 → 0.1" in caplog.text
    with pytest.raises(GraphError, match=r"Adam lr\): 0.01 → 0.1"):
        fit(Tuned(0.1), GraphCallback(baseline=baseline, strict=True, settings=True))
    with pytest.raises(GraphError, match="settings"):
        GraphCallback(settings="yes")


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.forwards, self.sizes, self.shift, self.steps = mlp(), 0, [], random.random(), 0
        self.temperature = 2.0

    def forward(self, x):
        self.forwards += 1
        self.sizes.append(len(x))
        return self.net(x + self.shift)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 20).step,
        lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2, 2).step,
        lambda optimizer: lambda: optimizer.param_groups[0].update(lr=optimizer.param_groups[0]["lr"] / 2),
    ],
)
def test_what_moves_in_a_run_is_no_setting(schedule, tmp_path):
    net = Restless()
    optimizer = adam(net)
    move = schedule(optimizer)

    def after_step():
        move()
        net.steps += 1
        if net.steps == 3:
            net.net[0].requires_grad_(False)  # so that a later step is written

    last = watched(net, optimizer, after_step, steps=8, every_n_steps=1, logdir=tmp_path)
    first = load(tmp_path)
    assert first.step < last.step
    assert first.model.settings == last.model.settings
    assert {name for name in flat_settings(last) if name.startswith("Restless")} == {"Restless temperature"}


def test_a_side_without_settings_is_not_compared():
    a, b = traced(with_dropout(0.1)), traced(with_dropout(0.5))
    result = diff(replace(a, model=replace(a.model, settings=None)), b, settings=True)
    assert result.same
    assert result.notes == ("settings were not compared, as the first side has none stored",)


@needs_constants
def test_constants_need_no_model():
    x = torch.randn(3, requires_grad=True)
    a, b = (replace(trace((x * factor).sin()), varying=()) for factor in (2, 3))
    assert told(a, b) == ["loss Mul factor: 2 → 3"]


@needs_constants
def test_saved_memory_is_a_note():
    net = mlp(4, *[250] * 10, 1)

    def graph(forward, rows=100):
        with record(net) as recording:
            return recording.trace(forward(torch.randn(rows, 4)).square().sum())

    def halved(x):
        return net[-3:](checkpoint(net[:-3], x, use_reentrant=False))

    result = diff(graph(net), graph(halved), settings=True)
    assert result.same
    assert "memory saved for backward: 1 MB → 200 kB" in result.notes
    assert not any("memory" in note for note in diff(graph(net), graph(net, 400)).notes)


@needs_constants
def test_constants_that_change_places_are_told():
    a, b = nn.Linear(4, 4), nn.Linear(4, 4)

    def graph(first, second):
        return traced(Net(lambda m, x: (first * m.a(x) + second * m.b(x)).tanh(), a=a, b=b))

    assert told(graph(0.9, 0.1), graph(0.1, 0.9)) == ["loss Mul factor: 0.9 → 0.1", "loss Mul factor: 0.1 → 0.9"]


class Configured(nn.Linear):
    def __init__(self, scales=(2, 2), cfg=None, targets=()):
        super().__init__(4, 4)
        self.scales, self.cfg, self.targets = scales, cfg, targets


@dataclass(slots=True)
class Slotted:
    rate: float


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"scales": (2, 2)}, {"scales": (2, 2, 2)}),
        ({"cfg": Slotted(0.1)}, {"cfg": Slotted(0.5)}),
        ({"targets": ("key", "value")}, {"targets": ("query", "value")}),
    ],
)
def test_awkward_values_are_compared(before, after):
    assert len(told(traced(Configured(**before)), traced(Configured(**after)))) == 1
