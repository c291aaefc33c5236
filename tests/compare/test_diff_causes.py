"""Changes that look like others in the graph, told by their real cause."""

import copy

import pytest
import torch
from helpers import Lit, Net, Stack, captured, edited, gan, mlp, needs_shapes, recorded, svg_boxes
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_graphviz import diff, trace

X = torch.randn(2, 4)


def told(a, b):
    return [(change.kind, change.message) for change in diff(a, b).changes]


@pytest.mark.parametrize(
    ("wrap", "sentence"),
    [
        (lambda block, h: checkpoint(block, h, use_reentrant=True), "now checkpointed; it still reaches the loss"),
        (lambda block, h: torch.compile(block, backend="aot_eager")(h), "now compiled"),
    ],
)
def test_hidden_ops_are_not_told_as_lost(wrap, sentence):
    def run(call):
        return captured(Lit(lambda m, x, y: F.mse_loss(call(m.block, m.stem(x)), y), stem=mlp(4, 4), block=mlp()))

    assert told(run(lambda block, h: block(h)), run(wrap)) == [("hidden", f"block: {sentence}")]


def test_a_lost_tie_adds_no_layer():
    def model(share):
        first, out = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
        out.weight = share(first.weight)
        return recorded(Net(lambda m, x: m.out(m.first(x).tanh()), first=first, out=out), X)

    tied, untied = model(lambda weight: weight), model(copy.deepcopy)
    assert told(tied, untied) == [("untied", "out.weight: no longer tied to first.weight")]
    assert told(untied, tied) == [("tied", "out.weight: now tied to first.weight")]


def test_a_layer_that_one_batch_skips_is_still_trained():
    def run(skipped_first):
        def step(m, x, y):
            for name in ("a", "b", "c"):
                if m.batch_idx or name != skipped_first:
                    x = x + getattr(m, name)(x)
            return x.pow(2).mean()

        return captured(Lit(step, a=nn.Linear(4, 4), b=nn.Linear(4, 4), c=nn.Linear(4, 4)), max_steps=12)

    ((kind, message),) = told(run(None), run("b"))
    assert kind == "skipped"
    assert message.startswith("b did not run in the batch captured after, and is trained in other batches")


def test_unrelated_models_have_no_renames_and_no_depth():
    stack = captured(Lit(net=Stack(6)))
    kinds = {kind for kind, _ in told(stack, captured(gan()))}
    assert kinds <= {"added", "removed", "loss"} and {"added", "removed"} <= kinds


def test_a_reduction_is_told_in_words():
    net = mlp()
    mean, total = (trace(F.mse_loss(net(X), X[:, :1], reduction=how), net) for how in ("mean", "sum"))
    assert told(mean, total) == [("attribute", "loss: MseLoss reduction mean → sum")]


def test_each_box_of_a_wider_model_shows_its_own_shapes(tmp_path):
    diff(recorded(mlp(4, 8, 6, 1), X), recorded(mlp(4, 16, 12, 1), X)).save(tmp_path / "diff.svg")
    boxes = svg_boxes((tmp_path / "diff.svg").read_bytes())
    for shapes in ("(8, 4) → (16, 4)", "(6, 8) → (12, 16)", "(1, 6) → (1, 12)"):
        assert sum(shapes in box for box in boxes) == 1


def test_a_lost_bias_does_not_mark_its_layer_as_removed(tmp_path):
    def graph(bias):
        return recorded(nn.Sequential(nn.Linear(4, 4, bias=bias), nn.ReLU()), X)

    diff(graph(True), graph(False)).save(tmp_path / "diff.svg")
    assert [box for box in svg_boxes((tmp_path / "diff.svg").read_bytes()) if "~ bias removed" in box]


def test_another_recurrent_layer_is_its_weights_and_no_skip_connection():
    def graph(layers):
        return recorded(Net(lambda m, x: m.rnn(x)[0], rnn=nn.GRU(4, 4, layers)), torch.randn(5, 2, 4))

    assert not [message for _, message in told(graph(1), graph(2)) if "skip connection" in message]


def test_a_dropout_on_the_batch_is_named():
    layers = list(mlp())
    result = diff(recorded(nn.Sequential(*layers), X), recorded(nn.Sequential(nn.Dropout(), *layers), X))
    assert "outside the graph, 0: Dropout added" in result.notes


def weighted(name, weight):
    net = mlp()

    def step(m, x, y):
        out = m.net(x)
        terms = {"fit": F.mse_loss(out, y), "abs": out.abs().mean(), "sigmoid": out.sigmoid().mean()}
        return terms["fit"] + weight * terms[name]

    return captured(Lit(step, net=net))


@needs_shapes
def test_a_weight_that_is_not_round_is_a_setting():
    result = diff(weighted("abs", 1 / 3), weighted("abs", 1 / 300))
    assert [setting.message for setting in result.settings] == ["weight of abs: 0.3333 → 0.003333"]
    assert result.notes == ()


def test_the_weights_of_two_different_terms_are_not_compared():
    assert diff(weighted("abs", 0.01), weighted("sigmoid", 0.3)).settings == ()


def test_a_swap_beside_a_new_block_is_told():
    before = Stack(3)
    after = edited(Stack(4), lambda stack: stack.layers[1].mlp.__setitem__(1, nn.ReLU()))
    assert sorted(told(recorded(before, X), recorded(after, X))) == [
        ("depth", "layers: 3 → 4 layers of Block"),
        ("replaced", "layers.1.mlp.1: Gelu → Relu"),
    ]
