"""`eval-mode`: modules that are trained in eval mode, and those that are in it for a reason."""

import pytest
import torch
from helpers import Lit, Net, adam, captured, needs_shapes
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import GraphWarning, check, watch

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def block(middle=None):
    return nn.Sequential(nn.Linear(4, 4), middle or nn.Dropout(), nn.Linear(4, 4))


def normed():
    return block(nn.BatchNorm1d(4))


def model(body, forward=lambda m, x: m.head(m.body(x))):
    return Net(forward, body=body, head=nn.Linear(4, 1))


def with_middle(body, change):
    change(body[1])
    return body


def attention(rate):
    body = nn.MultiheadAttention(4, 1, rate).eval()
    return model(body, lambda m, x: m.body(x, x, x)[0])


def rnn(kind, layers):
    body = kind(4, 4, layers)
    body.dropout = 0.5
    return model(body.eval(), lambda m, x: m.body(x)[0])


def adapted(adapter_trains):
    """A frozen base in eval mode, with a low-rank adapter that has a dropout of its own."""
    base = block().requires_grad_(False).eval()
    parts = {"drop": nn.Dropout(), "down": nn.Linear(4, 2), "up": nn.Linear(2, 4)}
    base[0] = Net(lambda m, x: m.base(x) + m.up(m.down(m.drop(x))), base=base[0], **parts).train(adapter_trains)
    return model(base)


def functional():
    body = Net(lambda m, x: F.dropout(m.layer(x), m.dropout, m.training), layer=nn.Linear(4, 4), dropout=0.1)
    return model(body.eval())


def eval_after_the_forward_pass(net):
    forward = net.function
    net.function = lambda m, x: (forward(m.train(), x), m.eval())[0]
    return net


def own_teacher(m, x):
    with torch.no_grad():
        target = m.body.eval()(x)
    return m.body.train()(x) - target


FAULTS = {
    "a part": (lambda: model(block().eval()), ["body"]),
    "the whole": (lambda: model(block()).eval(), []),
    "many blocks": (lambda: model(nn.Sequential(block(), block(), block()).eval()), ["body"]),
    "only the dropout": (lambda: model(with_middle(block(), nn.Module.eval)), ["body.1"]),
    "on the input": (lambda: model(nn.Sequential(nn.Dropout(), nn.Linear(4, 4)).eval()), ["body"]),
    "channels": (lambda: model(block(nn.Dropout1d()).eval()), ["body"]),
    "attention": (lambda: attention(0.1), ["body"]),
    "lstm": (lambda: rnn(nn.LSTM, 2), ["body"]),
    "gru": (lambda: rnn(nn.GRU, 2), ["body"]),
    "transformer": (lambda: model(nn.TransformerEncoderLayer(4, 1, 8).eval()), ["body"]),
    "functional": (functional, ["body"]),
    "batch norm": (lambda: model(normed()).eval(), []),
    "backbone with batch norm": (lambda: model(normed().eval()), ["body"]),
    "head on a frozen base": (lambda: nn.Sequential(block().requires_grad_(False), *block()[1:]).eval(), []),
    "adapter": (lambda: adapted(False), ["body"]),
}
HEALTHY = {
    "train mode": lambda: model(block()),
    "frozen": lambda: model(block().requires_grad_(False).eval()),
    "frozen, after a trained layer": lambda: nn.Sequential(nn.Linear(4, 4), normed().requires_grad_(False).eval()),
    "teacher": lambda: model(block().eval(), lambda m, x: m.head(x) - torch.no_grad()(m.body)(x)),
    "rate of zero": lambda: model(block(nn.Dropout(0)).eval()),
    "attention without dropout": lambda: attention(0.0),
    "one layer of lstm": lambda: rnn(nn.LSTM, 1),
    "dropout never runs": lambda: model(block().eval(), lambda m, x: m.body[2](m.body[0](x))),
    "no use of the mode": lambda: model(block(nn.LayerNorm(4))).eval(),
    "batch norm alone": lambda: model(with_middle(normed(), nn.Module.eval)),
    "frozen batch norm": lambda: model(with_middle(normed(), lambda norm: norm.requires_grad_(False)).eval()),
    "no running statistics": lambda: model(block(nn.BatchNorm1d(4, track_running_stats=False))).eval(),
    "adapter": lambda: adapted(True),
    "own teacher": lambda: model(block(), own_teacher),
    "toggled dropout": lambda: eval_after_the_forward_pass(model(block())),
    "toggled batch norm": lambda: eval_after_the_forward_pass(model(normed())),
    "toggled attention": lambda: eval_after_the_forward_pass(attention(0.1)),
    "toggled lstm": lambda: eval_after_the_forward_pass(rnn(nn.LSTM, 2)),
}


def found(net, optimizer=None):
    findings = check(net, lambda: net(X).square().mean(), optimizer, batches=1)
    return [finding for finding in findings if finding.code == "eval-mode"]


@pytest.mark.parametrize(
    "name", [pytest.param(one, marks=needs_shapes) if one == "attention" else one for one in FAULTS]
)
def test_the_largest_module_in_eval_mode_is_named_once(name):
    build, subjects = FAULTS[name]
    assert [list(finding.subjects) for finding in found(build())] == [subjects]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_look_alike_is_left_alone(name):
    assert found(HEALTHY[name]()) == []


def test_a_module_in_no_optimizer_is_not_being_trained():
    net = model(block().eval())
    assert found(net, adam(net.head)) == []


def test_in_a_trainer():
    (finding,) = captured(Lit(net=model(block()).eval())).warnings
    assert finding.message.startswith("net is in eval mode during training, so the dropout of net.body.1 is off.")


def test_in_a_plain_loop():
    net = model(block()).eval()
    with pytest.warns(GraphWarning, match="eval-mode"), watch(net, adam(net)):
        net(X).mean().backward()
