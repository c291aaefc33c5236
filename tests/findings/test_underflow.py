"""`gradient-underflow`, and the half-precision training that it leaves alone."""

import pytest
import torch
from helpers import Lit, captured, mlp, needs_shapes, scaler_plugin
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import check

pytestmark = needs_shapes


def two_heads(term, dtype=torch.float16, whole=False):
    """`depth` has a sound loss, and `rays` the given one."""
    net = nn.ModuleDict({"depth": mlp(4, 8, 1), "rays": mlp(4, 8, 4)})
    x = torch.randn(16, 4)
    if whole:
        net, x = net.to(dtype), x.to(dtype)

    def step():
        with torch.autocast("cpu", dtype, enabled=not whole):
            depth, rays = net.depth(x), net.rays(x)
        return depth.float().square().mean() + term(rays, x)

    return check(net, step)


def weighted(weight):
    return lambda rays, x: weight * F.mse_loss(rays.float(), x.float())


FAULTS = {
    "about half": (weighted(1e-6), {}, "much of its gradient at a cast"),
    "all": (weighted(1e-9), {}, "all of its gradient at a cast"),
    "squares underflow too": (weighted(1e-30), {}, "all of its gradient at a cast"),
    "an implicit cast": (lambda rays, x: 1e-6 * (rays - x).square().mean(), {}, "much of its gradient at Sub"),
    "an implicit cast, all": (lambda rays, x: 1e-9 * (rays - x).square().mean(), {}, "all of its gradient at Sub"),
    "a half model": (lambda rays, x: 1e-6 * F.mse_loss(rays, x), {"whole": True}, "of its gradient at MseLoss"),
    "a half model's mean": (
        lambda rays, x: 1e-6 * rays.square().mean(),
        {"whole": True},
        "all of its gradient at Mean",
    ),
    "a half model's weight": (
        lambda rays, x: 1e-9 * F.mse_loss(rays, x),
        {"whole": True},
        "all of its gradient at Mul",
    ),
}
HEALTHY = {
    "large enough": (weighted(1e-3), {}),
    "bfloat16": (weighted(1e-9), {"dtype": torch.bfloat16}),
    "scaled by hand": (lambda rays, x: 1024 * weighted(1e-6)(rays, x), {}),
    "a half model": (F.mse_loss, {"whole": True}),
    "a mask": (lambda rays, x: (rays.float() * (x == x.max())).sum() * 1e-5, {}),
    "a ReLU": (lambda rays, x: (rays - rays.max().detach() + 0.01).relu().float().mean(), {}),
    "a faint term beside a sound one": (lambda rays, x: weighted(1)(rays, x) + weighted(1e-9)(rays, x), {}),
}


@pytest.mark.parametrize("name", FAULTS)
def test_underflow_is_named(name):
    term, options, words = FAULTS[name]
    (finding,) = two_heads(term, **options)
    assert (finding.code, finding.subjects) == ("gradient-underflow", ("rays",))
    assert words in finding.message and "GradScaler" in finding.message


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_half_precision(name):
    term, options = HEALTHY[name]
    assert two_heads(term, **options) == []


def test_a_mask_of_zeros_is_no_underflow():
    assert [f.code for f in two_heads(lambda rays, x: (rays * (x > 9)).float().sum())] == ["zero-gradient"]


def test_a_softmax_may_lose_its_negligible_entries():
    head, x, labels = nn.Linear(4, 4000), torch.randn(8, 4), torch.arange(8)
    assert check(head, lambda: 1e-4 * F.cross_entropy(head(x).half().float(), labels)) == []


def test_a_bias_that_gets_only_noise_is_no_underflow():
    net, x = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Linear(16, 4)), torch.randn(16, 4)
    for weight in (1e-1, 1e-2, 3e-3):
        with torch.autocast("cpu", torch.float16):
            assert check(net, lambda weight=weight: weight * F.mse_loss(net(x), x)) == []


def test_a_scaler_cures_it():
    def step(m, x, _y):
        with torch.autocast("cpu", torch.float16):
            return 1e-6 * F.mse_loss(m.net(x), x) / 2

    assert [finding.code for finding in captured(Lit(step, net=mlp(4, 8, 4))).warnings] == ["gradient-underflow"]
    assert not captured(Lit(step, net=mlp(4, 8, 4)), plugins=scaler_plugin()).warnings
