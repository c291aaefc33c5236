"""A forward pass that raises is explained, and its error comes through unchanged."""

import gc
import warnings
from pathlib import Path

import pytest
import torch
from helpers import Lit, Net, adam, fit, mlp, regress, svg_boxes
from loops import LOOPS, Job
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import GraphWarning, check, load, watch

pytestmark = pytest.mark.filterwarnings("ignore::lightning_graphviz.GraphWarning")
MISMATCH = r"^(addmm: )?mat1 and mat2 shapes cannot be multiplied \(8x5 and 7x1\)$"


def mismatched():
    return nn.Sequential(nn.Linear(4, 12), nn.ReLU(), nn.Linear(12, 5), nn.Linear(7, 1))


@pytest.mark.pictures(png=False)
def test_the_picture_has_the_modules_that_ran_and_marks_the_one_that_failed(cli):
    with pytest.raises(RuntimeError, match=MISMATCH):
        fit(Lit(net=mismatched()))
    (finding,) = load("lightning_logs").warnings
    assert (finding.code, finding.subjects) == ("forward-error", ("net.3",))
    assert "RuntimeError at Addmm in net.3, on inputs of shape (1), (8, 5), (7, 1)" in finding.message
    assert finding.source.endswith(f"helpers.py:{regress.__code__.co_firstlineno + 1}")
    (picture,) = Path("lightning_logs").rglob("loss.svg")
    boxes = svg_boxes(picture.read_bytes())
    assert ["(8, 5)" in box for box in boxes if "forward-error" in box] == [True]
    assert [kind for kind in ("Linear", "ReLU") if kind in str(boxes)] == ["Linear", "ReLU"]
    assert cli("check", "lightning_logs").status == 1


def own_check(_, h):
    raise ValueError("private words")


@pytest.mark.parametrize(
    ("middle", "error", "words"),
    [
        (nn.BatchNorm2d(4), ValueError, "ValueError at BatchNorm2d in net.1, on an input of shape (8, 4)"),
        (nn.LayerNorm(5), RuntimeError, "LayerNorm in net.1, on inputs of shape (8, 4), (5), (5)"),
        (Net(own_check), ValueError, "ValueError at Net in net.1, on an input of shape (8, 4)"),
        (Net(lambda _, h: h.view(3, -1)), RuntimeError, "View in net.1, on an input of shape (8, 4)"),
    ],
)
def test_an_error_is_placed_whoever_raises_it(middle, error, words):
    with pytest.raises(error):
        fit(Lit(net=nn.Sequential(nn.Linear(4, 4), middle)))
    (finding,) = load("lightning_logs").warnings
    assert words in finding.message
    assert b"private words" not in next(Path("lightning_logs").rglob("capture.json")).read_bytes()


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda h, y: (h @ y).sum(), "Mm, on inputs of shape (8, 1), (8, 1)"),
        (lambda h, y: F.cross_entropy(h, y[:4, 0].long()), "ValueError at CrossEntropy"),
    ],
)
def test_an_error_in_the_loss_is_placed(loss, words):
    with pytest.raises((RuntimeError, ValueError)):
        fit(Lit(lambda m, x, y: loss(m.net(x), y)))
    assert words in load("lightning_logs").warnings[0].message


def test_an_error_in_a_later_batch_has_its_module_and_step():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        fit(Lit(lambda m, x, y: regress(m, x[:, : 4 - (m.global_step == 9)], y)), max_steps=12)
    (finding,) = load(next(Path("lightning_logs").rglob("step=9"))).warnings
    assert "step 9 the forward pass raised RuntimeError at Linear in net.0, on an input of shape (8, 3)" in str(finding)


@pytest.mark.parametrize("loop", LOOPS)
def test_every_loop_explains_it(loop):
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        LOOPS[loop](Job(lambda m, x, y: m.head(m.body(x)[:, :3]).sum(), options={}), "ours")
    gc.collect()
    assert [(finding.code, finding.subjects) for finding in load("ours").warnings] == [("forward-error", ("head.0",))]


def test_check_warns_and_raises():
    net = mismatched()
    with pytest.warns(GraphWarning, match="forward-error"), pytest.raises(RuntimeError, match=MISMATCH):
        check(net, lambda: net(torch.ones(8, 4)).sum())


def test_an_error_that_the_user_catches_or_raises_outside_the_model_is_none_of_ours():
    net = mlp()
    with warnings.catch_warnings(), pytest.raises(KeyError), watch(net, optimizer := adam(net)):
        warnings.simplefilter("error")
        with pytest.raises(RuntimeError):
            net(torch.ones(3))
        net(torch.ones(4)).sum().backward()
        optimizer.step()
        raise KeyError
    assert load("runs").warnings == ()
