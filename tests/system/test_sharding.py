"""Sharded models on two ranks: nothing freed is read, and all parameters are followed."""

import pytest
import torch
from helpers import adam, data, mlp
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import parallel
from torch.nn import functional as F
from two_ranks import on_two_ranks

from lightning_graphviz import load, watch
from lightning_graphviz.storage.load import open_run

pytestmark = pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="this torch shards only on a GPU")


class Cooled(nn.Linear):
    """Ops near the loss save its parameters themselves."""

    def forward(self, x):
        return F.linear(x, self.weight) / self.bias.exp().mean() / self.bias * self.bias[0]


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), Cooled(8, 8), nn.Linear(8, 1))


def fsdp2(**options):
    net, mesh = layers(), init_device_mesh("cpu", (2,))
    for part in (net[1], net):
        fsdp.fully_shard(part, mesh=mesh, **options)
    return net


def fsdp1(**options):
    policy = fsdp.wrap.ModuleWrapPolicy([Cooled])
    return fsdp.FullyShardedDataParallel(layers(), auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


def tensor_parallel():
    torch.manual_seed(0)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(mlp(), init_device_mesh("cpu", (2,)), plan)


FOLLOWED = {
    "fsdp2": fsdp2,
    "fsdp2, root kept": lambda: fsdp2(reshard_after_forward=False),
    "fsdp2, all resharded": lambda: fsdp2(reshard_after_forward=True),
    "tensor parallel": tensor_parallel,
}
ALL = FOLLOWED | {"fsdp1": fsdp1, "fsdp1, original parameters": lambda: fsdp1(use_orig_params=True)}


def trained(build, loss=lambda error, _step: error, *, clear=True, watched=True):
    net = build()
    optimizer = torch.optim.Adam(net.parameters(), foreach=False)
    with watch(net, optimizer) if watched else torch.enable_grad():
        for step, (x, y) in enumerate(data(2)):
            loss(F.mse_loss(net(x), y), step).backward()
            optimizer.step()
            if clear:
                optimizer.zero_grad()
    return repr([getattr(p, "to_local", p.detach)().tolist() for p in net.parameters()])


def on_ranks(work):
    return on_two_ranks(lambda _: distributed.init_process_group("gloo") or work())


def codes(rank):
    return [text[1:].partition("]")[0] for text in rank.warned]


@pytest.mark.parametrize("name", ALL)
def test_a_healthy_run_is_captured_and_unchanged(name):
    ranks = on_ranks(lambda: trained(ALL[name]) == trained(ALL[name], watched=False))
    assert [(rank.value, rank.warned) for rank in ranks] == [(True, [])] * 2
    graph = load("runs").graph()
    assert {call.path for call in graph.calls} == {"", "0", "1", "2"}
    assert all(node.name for node in graph.nodes if node.kind == "parameter")


@pytest.mark.parametrize("name", ALL)
def test_a_nan_is_told_with_its_step(name):
    first, _ = on_ranks(lambda: trained(ALL[name], lambda error, step: (error - 1e9 * (step == 5) + 1).log()))
    assert codes(first) == ["non-finite-loss"]
    assert "At step 5" in first.warned[0]


@pytest.mark.parametrize("name", FOLLOWED)
def test_every_parameter_is_followed(name):
    first, _ = on_ranks(lambda: trained(FOLLOWED[name], clear=False))
    assert codes(first) == ["stale-gradient"]
    run = open_run("runs").run
    assert {"0", "2"} <= set(run.history.modules)
    assert set(run.captures[0].observed.episodes_of("reused")[0].names) == {
        p.name for p in load("runs").model.parameters
    }


@pytest.mark.parametrize("name", ALL)
def test_a_term_that_starts_late_draws_no_warning(name):
    ranks = on_ranks(lambda: trained(ALL[name], lambda error, step: error + error.sqrt() if step > 15 else error))
    assert [rank.warned for rank in ranks] == [[], []]
    assert [capture.step for capture in open_run("runs").run.captures] == [0, 16]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_overflows_of_a_sharded_scaler_are_no_fault(dtype):
    def train():
        net, scaler = mlp(), ShardedGradScaler("cpu")
        with watch(net, optimizer := adam(net), strict=True):
            for x, _ in data(2):
                optimizer.zero_grad()
                scaler.scale((net(x).half().to(dtype) - 3).square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
        return scaler.get_scale()

    assert all(rank.value < 2**16 and not rank.warned for rank in on_ranks(train))
