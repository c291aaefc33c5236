"""A diff's picture marks the place where two runs part."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import Lit, Net, Stack, data, fit, mlp, regress, svg_boxes, svg_text
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_graphviz import GraphCallback, diff
from lightning_graphviz.picture.svg import svg_size


def compared(build, loader=lambda _: data()):
    for bad, folder in enumerate(("good", "bad")):
        torch.manual_seed(0)
        fit(build(bad), GraphCallback(dirpath=folder), loader=loader(bad), logger=False, enable_checkpointing=False)
    return diff("good", "bad")


def picture(changes):
    changes.save("diff.svg")
    return Path("diff.svg").read_bytes()


def other_weights(bad):
    net = Stack()
    net.layers[5].mlp[2].weight.data *= 3 if bad else 1
    return Lit(net=net)


def other_buffer(bad):
    norm = nn.BatchNorm1d(4)
    norm.running_var *= 3 if bad else 1
    return Lit(net=nn.Sequential(nn.Linear(4, 4), norm, mlp()))


def wrong_backward(bad, body=lambda module, x: module(x)):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(context, gradient):
            return gradient * (2 if bad else 3) * context.saved_tensors[0] ** 2

    return Lit(lambda m, x, y: regress(m, Cube.apply(body(m.body, m.stem(x))), y), **parts())


def parts():
    return {"stem": nn.Linear(4, 4), "body": mlp(4, 4, 4, 4), "net": mlp()}


def wrong_backward_behind_a_region(bad):
    return wrong_backward(bad, lambda module, x: checkpoint(module, x, use_reentrant=True))


def other_code_between_modules(bad):
    return Lit(lambda m, x, y: regress(m, m.body(m.stem(x)).roll(1 + bad, 1), y), **parts())


def other_code_before_the_model(bad):
    return Lit(lambda m, x, y: regress(m, x * (1 + bad), y))


def other_own_code(bad):
    net = Net(lambda m, x: m.last(m.first(x).tanh().roll(1 + bad, 1)), first=nn.Linear(4, 4), last=nn.Linear(4, 1))
    return Lit(net=net)


def other_activation(bad):
    return Lit(net=nn.Sequential(nn.Linear(4, 4), nn.ReLU() if bad else nn.Tanh(), mlp()))


@pytest.mark.parametrize(
    ("build", "title", "words"),
    [
        (other_weights, "2 · Linear", "in the first weights"),
        (other_buffer, "1 · BatchNorm1d", "in the first weights"),
        (wrong_backward, "Cube", "in the backward pass"),
        (wrong_backward_behind_a_region, "Cube", "in the backward pass"),
        (other_code_between_modules, "Roll", "the runs part before net"),
        (other_code_before_the_model, "0 · Linear", "the runs part before net"),
        (other_own_code, "2 ops", "the runs part in net"),
        (other_activation, "1 · ReLU", "the runs part here"),
    ],
)
def test_one_box_is_marked(build, title, words):
    (marked,) = (box for box in svg_boxes(picture(compared(build))) if "the runs part" in box)
    assert marked.startswith(title)
    assert words in marked


def test_a_removed_module_has_no_output_to_compare():
    boxes = svg_boxes(picture(compared(other_activation)))
    assert ["output differs" in box for box in boxes if box.startswith("1 · ")] == [False, True]


def test_another_batch_has_no_box_and_shades_every_layer():
    changes = compared(lambda _: Lit(), loader=lambda bad: data(sampler=range(8 * bad, 128)))
    shaded = [box for box in svg_boxes(picture(changes)) if "output differs by" in box]
    assert [box.partition(" | ")[0] for box in shaded] == ["0 · Linear", "1 · Tanh", "2 · Linear"]


@pytest.mark.pictures(png=False)
def test_the_picture_of_training_with_a_baseline_has_the_mark():
    for bad, callback in enumerate([GraphCallback(dirpath="good"), GraphCallback(dirpath="bad", baseline="good")]):
        torch.manual_seed(0)
        fit(other_weights(bad), callback, logger=False, enable_checkpointing=False)
    assert "the runs part here" in svg_text(Path("bad/step=0/diff.svg").read_bytes())


def test_a_long_headline_does_not_widen_the_picture():
    changes = compared(other_weights)
    parted = replace(changes.parted, headline=f"The runs part at {'encoder.' * 200}weight.")
    long = picture(replace(changes, numbers=replace(changes.numbers, parted=parted)))
    assert svg_size(long)[0] < 600
    assert svg_text(long).count("encoder.") < 40
