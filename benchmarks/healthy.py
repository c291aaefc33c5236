"""Healthy runs with noisy losses, none of which may draw a warning. `python benchmarks/healthy.py FIRST_SEED SEEDS`."""

import itertools
import logging
import math
import os
import sys
import tempfile
import warnings
from collections import Counter

import torch
from torch import distributed, nn
from torch.nn import functional as F

from lightning_graphviz import GraphWarning, watch

STEPS = 1_000


def mlp(*widths, act=nn.ReLU):
    layers = [layer for a, b in itertools.pairwise(widths) for layer in (nn.Linear(a, b), act())]
    return nn.Sequential(*layers[:-1])


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def labelled(centres, count):
    labels = torch.randint(len(centres), (count,))
    return centres[labels] + 0.6 * torch.randn(count, centres.shape[1]), labels


def ring(count):
    angle = torch.randint(8, (count, 1)) * math.pi / 4
    return 2 * torch.cat([angle.cos(), angle.sin()], 1) + 0.05 * torch.randn(count, 2)


# Each gives its model, and then takes a step for each further turn.


def gan():
    nets = {"generator": mlp(4, 32, 32, 2), "critic": mlp(2, 32, 32, 1, act=nn.LeakyReLU)}
    for_generator, for_critic = (torch.optim.Adam(net.parameters(), 2e-3, (0.5, 0.999)) for net in nets.values())
    yield nets
    while True:
        fake, critic = nets["generator"](torch.randn(32, 4)), nets["critic"]
        update(for_critic, F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(ring(32))).mean())
        update(for_generator, F.softplus(-critic(fake)).mean())
        yield


def policy_gradient():
    """A bandit with rare large rewards. The actor is updated at every second step."""
    nets, payoff = {"actor": mlp(6, 32, 4, act=nn.Tanh), "critic": mlp(6, 32, 1)}, torch.randn(6, 4)
    for_actor, for_critic = (torch.optim.Adam(net.parameters(), 3e-3) for net in nets.values())
    yield nets
    for step in itertools.count():
        state = torch.randn(16, 6)
        policy = torch.distributions.Categorical(logits=nets["actor"](state))
        action = policy.sample()
        reward = (state @ payoff).gather(1, action[:, None])[:, 0] + 30 * (torch.rand(16) < 0.002)
        value = nets["critic"](state)[:, 0]
        update(for_critic, F.mse_loss(value, reward))
        if step % 2:
            gain = policy.log_prob(action) * (reward - value.detach())
            update(for_actor, -gain.mean() - 0.01 * policy.entropy().mean())
        yield


def diffusion():
    """One noise level for each batch, and a loss that is weighted by it."""
    optimizer = torch.optim.AdamW((net := mlp(3, 64, 64, 2, act=nn.SiLU)).parameters(), 2e-3)
    yield net
    while True:
        x, sigma = ring(8), torch.randn(()).mul(1.2).sub(1.2).exp()
        noisy = torch.cat([x + sigma * torch.randn_like(x), sigma.log().expand(8, 1)], 1)
        update(optimizer, F.mse_loss(net(noisy), x) * (sigma**2 + 0.25) / (sigma / 2) ** 2)
        yield


def single_samples():
    optimizer, centres = torch.optim.SGD((net := mlp(16, 32, 5)).parameters(), 0.02), torch.randn(5, 16)
    yield net
    while True:
        x, label = labelled(centres, 1)
        update(optimizer, F.cross_entropy(net(x), label if torch.rand(()) > 0.02 else (label + 1) % 5))
        yield


def restarts():
    """The rate starts again at its highest, and at the end it is zero."""
    net, centres = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 5)), torch.randn(5, 16)
    optimizer = torch.optim.SGD(net.parameters(), 0.3, 0.9)
    yield net
    for step in itertools.count():
        optimizer.param_groups[0]["lr"] = 0.15 * (1 + math.cos(math.pi * (step % 240) / 240)) * (step < 960)
        x, labels = labelled(0.4 * centres, 32)
        update(optimizer, F.cross_entropy(net(x), labels))
        yield


def crossing_zero():
    optimizer, rule = torch.optim.Adam((net := mlp(4, 32, 2, act=nn.Tanh)).parameters(), 5e-3), torch.randn(4)
    yield net
    while True:
        mean, log_scale = net(x := torch.randn(16, 4)).unbind(1)
        target = x @ rule / 3 + 0.05 * torch.randn(16)
        update(optimizer, (log_scale + ((target - mean) / log_scale.exp()).square() / 2).mean())
        yield


def sorted_data():
    optimizer, centres = torch.optim.SGD((net := mlp(16, 32, 5)).parameters(), 0.05, 0.9), torch.randn(5, 16)
    yield net
    for step in itertools.count():
        labels = torch.full((16,), step // 40 % 5)
        update(optimizer, F.cross_entropy(net(centres[labels] + 0.6 * torch.randn(16, 16)), labels))
        yield


def local_sgd():
    """On two ranks, which average their weights at every 25th step."""
    net, centres = nn.parallel.DistributedDataParallel(mlp(16, 32, 5)), torch.randn(5, 16)
    optimizer = torch.optim.SGD(net.parameters(), 0.05, 0.9)
    torch.manual_seed(torch.initial_seed() + distributed.get_rank())
    yield net
    for step in itertools.count(1):
        x, labels = labelled(centres, 8)
        with net.no_sync():
            update(optimizer, F.cross_entropy(net(x), labels))
        for parameter in net.parameters() if step % 25 == 0 else ():
            distributed.all_reduce(parameter.data.div_(2))
        yield


ON_ONE_RANK = [gan, policy_gradient, diffusion, single_samples, restarts, crossing_zero, sorted_data]


def told(kind, seed, steps=STEPS):
    """The warnings that a run gave, also those that it took back, and the codes of its notes."""
    torch.manual_seed(seed)
    turns = kind()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with watch(next(turns), logdir=folder) as run:
            for _ in range(steps):
                next(turns)
    notes = [finding.code for finding in run.capture.findings if finding.severity == "note"]
    return [str(one.message) for one in caught if one.category is GraphWarning], notes


def report(kind, seeds):
    results = [told(kind, seed) for seed in seeds]
    warned = [text for texts, _ in results for text in texts]
    notes = Counter(code for _, codes in results for code in codes)
    print(f"{kind.__name__}: {len(seeds)} runs, {len(warned)} warnings, notes {dict(notes)}", *warned, sep="\n  ")


def main(first, count):
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    seeds = range(first, first + count)
    for kind in ON_ONE_RANK:
        report(kind, seeds)
    sys.stdout.flush()
    store, child = f"file://{tempfile.mkdtemp()}/store", os.fork()
    distributed.init_process_group("gloo", init_method=store, rank=int(child == 0), world_size=2)
    report(local_sgd, seeds)  # each rank tells of its own
    distributed.destroy_process_group()
    if child:
        os.waitpid(child, 0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
