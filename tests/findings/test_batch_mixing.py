"""Samples that leak into each other are named, and the many healthy ways to look across a batch are not."""

from collections import UserDict
from contextlib import suppress

import pytest
import torch
from helpers import Lit, Net, captured, needs_shapes
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from lightning_graphviz import check, trace
from lightning_graphviz.capture.containers import describe_batch
from lightning_graphviz.findings import axes
from lightning_graphviz.values.measurements import BatchEntry

pytestmark = needs_shapes
N, T, E = 8, 5, 4
X, Y, LABELS = torch.randn(N, T, E), torch.randn(N, 1), torch.arange(N) % 3
LONG = torch.randn(N, 2 * N, E)  # its length is a multiple of the batch's size


def parts():
    return {
        "embed": nn.Linear(E, E),
        "lstm": nn.LSTM(E, E),
        "gru": nn.GRU(E, E),
        "first": nn.LSTM(E, E, batch_first=True),
        "both": nn.GRU(E, E // 2, batch_first=True, bidirectional=True),
        "layer": nn.TransformerEncoderLayer(E, 2, 8),
        "layer_first": nn.TransformerEncoderLayer(E, 2, 8, batch_first=True),
        "attention": nn.MultiheadAttention(E, 2),
        "conv": nn.Conv1d(T, N, 1),
        "norm": nn.BatchNorm1d(E),
        "head": nn.Linear(E, 1),
        "classes": nn.Linear(E, 3),
    }


def scored(m, h):
    return F.mse_loss(m.head(h), Y)


def rows(m):
    return m.embed(X[:, 0])


def mixing(step):
    model = Net(step, **parts())
    return [finding for finding in check(model, model, batches=1) if finding.code == "batch-mixing"]


FAULTS = {
    "LSTM": (lambda m: scored(m, m.lstm(X)[0][:, -1]), "LSTM in lstm takes the batch's 8 samples"),
    "GRU": (lambda m: scored(m, m.gru(m.embed(X))[0].mean(1)), "GRU in gru"),
    "time-first data": (lambda m: scored(m, m.first(X.transpose(0, 1))[0][-1]), "LSTM in first"),
    "encoder": (lambda m: scored(m, m.layer(X).amax(1)), "MultiheadAttention in layer.self_attn"),
    "attention": (lambda m: F.cross_entropy(m.classes(m.attention(X, X, X)[0][:, 0]), LABELS), "in attention"),
    "by hand": (lambda m: (m.head(m.layer(X)[:, 0]) - Y).abs().mean() / 2 + 1, "MultiheadAttention"),
    "hidden state": (lambda m: scored(m, m.both(X)[1].view(N, E)), "View turns (2, 8, 2), whose dim 1 is the batch"),
    "view to time-first": (lambda m: scored(m, m.gru(m.embed(X).view(T, N, E))[0][-1]), "turns (8, 5, 4)"),
    "long view": (lambda m: scored(m, m.lstm(m.embed(LONG).view(-1, N, E))[0][-1]), "turns (8, 16, 4)"),
    "view to batch-first": (lambda m: scored(m, m.lstm(X.transpose(0, 1))[0].view(N, T, E).mean(1)), "turns (5, 8, 4)"),
    "view in two steps": (
        lambda m: scored(m, m.embed(m.gru(LONG.transpose(0, 1))[0].view(-1, E)).view(N, -1, E)[:, -1]),
        "turns (16, 8, 4), whose dim 1 is the batch, into (8, 16, 4)",
    ),
    "log_softmax": (lambda m: F.nll_loss(m.classes(rows(m)).log_softmax(0), LABELS), "LogSoftmax normalizes over"),
    "pooling weights": (lambda m: scored(m, (m.head(X).softmax(0) * m.embed(X)).sum(1)), "dim 0 of (8, 5, 1)"),
    "gate": (lambda m: scored(m, m.head(rows(m)).softmax(0) * rows(m)), "Softmax normalizes"),
}


def experts(m):
    h = rows(m)
    weights, chosen = m.classes(h).softmax(0).topk(2, dim=0)  # each expert chooses its samples
    out = torch.zeros(N, E).index_add(0, chosen.flatten(), m.embed(h[chosen.flatten()]) * weights.reshape(-1, 1))
    return scored(m, out)


def contrastive(m):
    logits = rows(m) @ m.embed(X[:, 1]).T
    return F.cross_entropy(logits, torch.arange(N)) - logits.log_softmax(0).diag().mean()


HEALTHY = {
    "batch_first": lambda m: scored(m, m.first(X)[0][:, -1]) + scored(m, m.layer_first(X).mean(1)),
    "last state": lambda m: scored(m, m.first(X)[1][0][-1]),
    "time-first": lambda m: scored(m, m.layer(m.gru(X.transpose(0, 1))[0])[-1]),
    "time-first steps": lambda m: (m.head(m.lstm(X)[0]).squeeze(-1) - X[..., 0]).pow(2).mean(1).mean(),
    "permuted state": lambda m: scored(m, m.both(X)[1].transpose(0, 1).reshape(N, E)),
    "view there and back": lambda m: scored(m, m.embed(m.embed(X).view(T, N, E)).view(N, T, E).mean(1)),
    "channels of the batch's size": lambda m: scored(m, m.conv(X).view(N * 2, N // 2, E).view(N, N, E).mean(1)),
    "patches of the batch's size": lambda m: scored(m, m.embed(LONG.view(2 * N, N, E)).view(N, -1, E).mean(1)),
    "batch norm": lambda m: scored(m, m.norm(rows(m))),
    "mixup": lambda m: scored(m, 0.3 * rows(m) + 0.7 * rows(m)[torch.randperm(N)] + rows(m).flip(0)),
    "contrastive": contrastive,
    "listwise": lambda m: -(m.head(rows(m)).log_softmax(0) * Y.softmax(0)).sum(),
    "listwise error": lambda m: F.mse_loss(m.head(rows(m)).softmax(0), Y.softmax(0)),
    "bag": lambda m: m.head((m.head(rows(m)).softmax(0) * rows(m)).sum(0)).pow(2).sum(),
    "additive bag": lambda m: (m.head(m.head(rows(m)).softmax(0) * rows(m)).sum() - 1).pow(2),
    "bag with labels": lambda m: scored(m, m.layer(X[:, :1])[:, 0]),
    "one sequence": lambda m: scored(m, m.lstm(X[:, 0])[0]),
    "graph network": lambda m: scored(m, (rows(m) @ rows(m).T).softmax(0).T @ rows(m)),
    "experts": experts,
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_op_is_named(name):
    step, words = FAULTS[name]
    (finding,) = mixing(step)
    assert words in finding.message


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_ways_across_a_batch(name):
    assert mixing(HEALTHY[name]) == []


def pointwise_ops():
    """Each of torch's ops with that tag that has a gradient, in-place ones too, as a function of one tensor."""
    examples = {"number": 1, "float": 0.5, "int": 1, "bool": False, "Optional[number]": 0.5}

    def calling(op):
        def call(h):
            arguments = {}
            for argument in op._schema.arguments:
                kind = str(argument.type)
                if kind == "Tensor":
                    arguments[argument.name] = h > 0 if argument.name in ("condition", "mask") else h.clone()
                elif not argument.has_default_value() or kind == "Optional[number]":
                    arguments[argument.name] = examples.get(kind)
            result = op(**arguments)
            return result[0] if isinstance(result, tuple) else result

        return call

    for name in torch._C._dispatch_get_all_op_names():
        space, _, full_name = name.partition("::")
        packet, _, overload = full_name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default") if space == "aten" else None
        if op is not None and torch.Tag.pointwise in op.tags:
            with suppress(RuntimeError, TypeError, ValueError, AttributeError):  # it takes or gives other things
                if calling(op)(torch.full((2, 3), 0.75, requires_grad=True)).requires_grad:
                    yield full_name, calling(op)


def reaches_its_input(op, shape, dim):
    graph = trace(op(torch.full(shape, 0.75, requires_grad=True)).neg())
    start = axes.Position(len(graph.nodes) - 2, 0, axes.axis_of(shape, dim))
    return start._replace(node=0) in axes.trail(graph, start)


def test_an_axis_is_followed_through_every_pointwise_op_of_torch():
    ops = dict(pointwise_ops())
    assert len(ops) > 150
    assert [name for name, op in ops.items() for dim in range(3) if not reaches_its_input(op, (N, T, E), dim)] == []


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, h: h.clone())
    backward = staticmethod(lambda _, gradient: -gradient)


@pytest.mark.parametrize("op", [torch.atan, F.hardswish, F.softsign, F.logsigmoid, torch.relu_, Reversed.apply])
def test_mixing_is_found_behind_an_elementwise_op_and_none_is_invented(op):
    assert mixing(lambda m: scored(m, op(m.gru(X)[0][:, -1])))
    assert mixing(lambda m: scored(m, op(m.embed(m.gru(X)[0])).mean(1)))
    assert not mixing(lambda m: scored(m, op(m.gru(X.transpose(0, 1))[0][-1])))
    assert not mixing(lambda m: scored(m, op(m.embed(m.first(X)[0])).mean(1)))
    assert not mixing(lambda m: scored(m, op((m.gru(X.transpose(0, 1))[0].transpose(0, 1) * 2)[:, -1])))


SQUARE, ORDER = torch.eye(E) + 0.1, torch.arange(E).flip(0)
MOVERS = {
    "index": lambda h: h[ORDER],
    "index_select": lambda h: h.index_select(0, ORDER),
    "embedding": lambda h: F.embedding(ORDER, h),
    "take": lambda h: h.take(torch.arange(E * E).view(E, E).T),
    "roll": lambda h: h.roll(1),
    "rot90": torch.rot90,
    "cumprod": lambda h: h.cumprod(0),
    "fft": lambda h: torch.fft.fft(h, dim=0).abs(),
    "inverse": lambda h: (h + SQUARE).inverse(),
    "solve": lambda h: torch.linalg.solve(SQUARE, h),
    "matrix_exp": torch.matrix_exp,
    "sparse": lambda h: torch.sparse.mm(SQUARE.to_sparse(), h),
    "cdist": lambda h: torch.cdist(SQUARE, h),
    "strides": lambda h: h.as_strided((E, E), (1, E)),
    "checkpoint": lambda h: checkpoint(torch.t, h, use_reentrant=True),
}


@pytest.mark.parametrize("name", MOVERS)
def test_an_op_that_only_keeps_the_shape_is_not_taken_for_elementwise(name):
    assert not reaches_its_input(MOVERS[name], (E, E), 0)


def per_token(batch_first, loader):
    def step(m, x, y):
        return F.cross_entropy(m.classes(m.rnn(x)[0]).flatten(0, 1), y.flatten())

    model = Lit(step, rnn=nn.LSTM(E, E, batch_first=batch_first), classes=nn.Linear(E, 3))
    return [(finding.code, finding.subjects) for finding in captured(model, loader=loader, max_steps=1).warnings]


def test_only_the_loader_tells_samples_from_steps_where_each_token_has_a_label():
    tags = torch.randint(3, (N, T))
    loader = DataLoader(TensorDataset(X, tags), batch_size=N)
    assert per_token(False, loader) == [("batch-mixing", ("rnn",))]
    assert per_token(True, loader) == []
    assert per_token(False, DataLoader([(X, tags)], batch_size=None)) == []


REARRANGEMENTS = st.lists(st.permutations(range(3)) | st.sampled_from([(6, 4, 5), (2, 12, 5), (30, 2, 2)]), max_size=4)


@given(REARRANGEMENTS, st.integers(0, 2))
def test_an_axis_is_where_its_values_come_from(steps, dim):
    """Autograd is the oracle: the gradient of each slice of the result marks that slice's values."""
    start = h = torch.zeros(4, 6, 5, requires_grad=True)
    for step in steps:
        h = (h.permute(step) if isinstance(step, list) else h.reshape(step)).exp().log()
    graph = trace(h.neg())
    last = len(graph.nodes) - 2
    found = axes.trail(graph, axes.Position(last, 0, axes.axis_of(tuple(h.shape), dim)))
    numbers = torch.arange(h.shape[dim]).view([-1 if at == dim else 1 for at in range(3)])
    (marks,) = torch.autograd.grad((h * numbers).sum(), start)
    at_start = [position.axis for position in found if position.node == 0]
    assert at_start or any(isinstance(step, tuple) for step in steps)  # only a reshape can tear an axis apart
    for axis in at_start:
        assert marks.flatten().tolist() == [at // axis.stride % axis.size for at in range(start.numel())]


def test_a_short_batch_is_not_taken_for_a_time_first_one():
    loader = DataLoader(TensorDataset(X[:3], torch.randint(3, (3, T))), batch_size=T)
    assert per_token(True, loader) == []


def test_the_batch_is_described_without_its_own_code():
    class Augmenting(UserDict):
        def __getitem__(self, key):
            raise AssertionError("it was read")

    assert describe_batch([Augmenting(x=X), Y]) == (
        BatchEntry("batch[1]", (N, 1)),
        BatchEntry("batch[0]['x']", (N, T, E)),
    )
