"""What the record of the first step keeps of a tensor, and what it does not."""

import itertools
import re
from pathlib import Path

import msgspec
import pytest
import torch
from helpers import Lit, fit, in_child, mlp
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from lightning_graphviz import GraphCallback, diff, load, watch
from lightning_graphviz.capture.norms import norm_of
from lightning_graphviz.capture.summaries import labels_of, measure, read
from lightning_graphviz.compare.numbers.differences import distance


def summary(tensor):
    return read([measure(tensor)])[0].summary()


SHAPES = st.lists(st.integers(1, 70), min_size=1, max_size=3).map(lambda sizes: (8, *sizes))


@given(SHAPES, st.integers(0, 99))
def test_a_summary_is_that_of_the_values_whatever_their_layout(shape, seed):
    tensor = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()
    ours = summary(tensor.float())
    assert ours.rms == pytest.approx(tensor.double().square().mean().sqrt().item(), rel=1e-5)
    transposed = tensor.float().transpose(0, -1).contiguous().transpose(0, -1)
    for alike in (tensor, tensor.double(), tensor.flatten(), transposed):
        assert distance(ours, summary(alike)) < 1e-5
    assert distance(ours, summary(transposed)) == 0


@pytest.mark.parametrize("size", [64, 1021, 5000, 300_000, 5_000_000])
def test_signatures_estimate_a_difference(size):
    torch.manual_seed(size)
    a = torch.randn(size)
    one = torch.zeros(size).index_fill(0, torch.tensor(size // 3), 5.0)
    for b in (a + 0.01 * torch.randn(size), a.roll(1), a + one, a * (torch.rand(size) > 0.1)):
        truth = ((a - b).double().norm() / max(a.double().norm(), b.double().norm())).item()
        assert 0.3 < distance(summary(a), summary(b)) / truth < 2.5


@pytest.mark.parametrize("labels", [[3, 1, 0, 2], [1, 0, 0, 1, 1, 0, 1, 0], [2, 2, 2, 2], [0] * 9 + [1]])
def test_many_batches_share_what_is_kept_of_a_few_labels(labels):
    kept, is_guessable = labels_of(torch.tensor(labels))
    values = range(4 if len(labels) == 4 else 2)
    alike = [one for one in itertools.product(values, repeat=len(labels)) if labels_of(torch.tensor(one))[0] == kept]
    assert is_guessable
    assert all(len({one[position] for one in alike}) > 1 for position in range(len(labels)))


def one_step(model, loss, folder="run"):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model, optimizer, folder):
        loss().backward()
        optimizer.step()
    return load(folder).numbers


def test_no_value_of_a_small_batch_is_in_the_record():
    model, x = mlp(4, 8, 1), torch.tensor([[1234.5, 0.5, 2.5, 3.5]])
    numbers = one_step(model, lambda: F.mse_loss(model(x), torch.tensor([[0.6789]])))
    data = [one for one in numbers.passes[0].activations if one.role == "data"]
    assert [(one.name, one.summary.rms, one.summary.signature) for one in data] == [
        ("input", None, ()),
        ("target", None, ()),
    ]
    prediction = [one for one in numbers.passes[0].activations if one.summary.size == 1 and one.role == "made"]
    assert [(one.summary.rms, one.gradient.rms) for one in prediction] == [(None, None)]
    assert "6789" not in Path("run/graphs/step=0/capture.json").read_text()


def test_data_that_is_too_small_to_compare_is_named_beside_the_loss():
    for folder, target in (("a", 0.5), ("b", 5.5)):
        torch.manual_seed(0)
        model = mlp(4, 8, 1)
        one_step(model, lambda m=model, y=target: F.mse_loss(m(torch.ones(1, 4)), torch.tensor([[y]])), folder)
    assert "the target" in diff("a", "b").parted.details


def transformer(layers):
    return nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(layers)))


@pytest.mark.parametrize("layers", [12, 60])
def test_the_record_stays_small_and_still_tells_the_layer(layers):
    for folder in "ab":
        torch.manual_seed(0)
        model = transformer(layers)
        model[7].norm1.eps = 0.5 if folder == "b" else 1e-5
        numbers = one_step(model, lambda m=model: m(torch.randn(2, 8, 16))[..., 0].square().mean(), folder)
    assert len(msgspec.json.encode(numbers)) < 110_000
    assert diff("a", "b").parted.subjects == ("7.norm1" if layers == 12 else "7",)


def test_a_long_loop_is_measured_in_part_and_says_so():
    def loss(cell, scale):
        state = None
        for turn in range(700):
            state = cell(torch.ones(2, 4) * 0.5, state) * (scale if turn == 699 else 1)
        return state.square().mean()

    for folder, scale in (("a", 1), ("b", 2)):
        torch.manual_seed(0)
        model = nn.ModuleDict({"cell": nn.RNNCell(4, 8)})
        numbers = one_step(model, lambda m=model, s=scale: loss(m["cell"], s), folder)
    assert len(msgspec.json.encode(numbers)) < 150_000
    assert "Not all modules before it were measured" in diff("a", "b").parted.details


def test_a_counter_of_the_users_does_not_count_our_products():
    model, totals = mlp(64, 64, 1), []
    for is_watched in (True, False):
        with FlopCounterMode(display=False) as counter:
            if is_watched:
                assert one_step(model, lambda: model(torch.randn(8, 64)).sum()).passes[0].activations
            else:
                model(torch.randn(8, 64)).sum().backward()
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1]


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it reads Linux's peak of memory")
def test_a_large_tensor_in_half_precision_is_measured_in_little_memory():
    def growth():
        def peak():
            return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

        torch.set_num_threads(1)
        tensor = torch.ones(2**25, dtype=torch.bfloat16)  # 64 MB
        for measured in (tensor[: 2**17], tensor):  # the first loads the kernels
            before = peak()
            norm, _ = norm_of(measured, 2), measure(measured)
        return peak() - before, float(norm)

    kilobytes, norm = in_child(growth)
    assert kilobytes < 8_000
    assert norm == pytest.approx(2**12.5, rel=1e-4)


class Predictor(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 20)

    def forward(self, tokens, labels):
        return F.cross_entropy(self.embed(tokens), labels)


@pytest.mark.parametrize("in_lightning", [False, True])
def test_a_tensor_that_is_given_twice_is_compared_under_both_names(in_lightning):
    tokens = torch.randint(20, (200,))
    for folder, labels in {"same": tokens, "copy": tokens.clone(), "shifted": tokens.roll(1)}.items():
        torch.manual_seed(0)
        net = Predictor()
        if in_lightning:
            loader = torch.utils.data.DataLoader([(tokens, labels)], batch_size=None)
            fit(Lit(lambda m, x, y: m.net(x, y), net=net), GraphCallback(dirpath=folder), loader=loader)
        else:
            with watch(net, logdir=folder):
                net(tokens, labels).backward()
    parted = diff("same", "shifted").parted
    assert (parted.stage, parted.subjects) == ("batch", ("batch[1]" if in_lightning else "labels",))
    assert diff("same", "copy").parted is None


TRANSFORMS = {
    "grad": lambda net, x: torch.func.grad(lambda x: net(x).sum())(x),
    "jacobian": lambda net, x: torch.vmap(torch.func.jacrev(net))(x),
    "jvp": lambda net, x: torch.func.jvp(net, (x,), (x,))[1],
    "vmap": lambda net, x: torch.vmap(net)(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_tensors_that_a_transform_wraps_do_not_stop_the_tape(name):
    net, x = mlp(), torch.randn(8, 4)
    with watch(net) as run:
        error = net(x).square().mean()
        penalty = TRANSFORMS[name](net, x).square().mean()
        (error + 0.1 * penalty).backward()
    assert [term.name for term in run.capture.graph().terms] == ["error", "penalty"]
    assert not run.capture.limits


def test_a_rollout_leaves_room_for_the_pass_that_trains():
    for folder, activation in {"a": nn.LeakyReLU(0.01), "b": nn.LeakyReLU(0.5)}.items():
        torch.manual_seed(0)
        net, x = nn.Sequential(nn.Linear(4, 16), activation, nn.Linear(16, 16)), torch.randn(8, 4)
        with watch(net, logdir=folder):
            with torch.no_grad():
                for _ in range(600):
                    net(x + 1)
            net(x).square().mean().backward()
    parted = diff("a", "b").parted
    assert (parted.stage, parted.subjects) == ("forward", ("1",))
