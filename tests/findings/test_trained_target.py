"""`trained-target`: copies that only give the target and are optimized, and copies that are meant to learn."""

import copy

import pytest
import torch
from helpers import Lit, adam, captured, mlp
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import check

DRAW = torch.Generator().manual_seed(0)
X, NEXT, REWARD = (torch.randn(shape, generator=DRAW) for shape in [(8, 4), (8, 4), (8,)])
LABELS = X.argmax(1)


def copies(names="a b", **others):
    net = mlp(4, 8, 4)
    return nn.ModuleDict({name: copy.deepcopy(net) for name in names.split()} | others)


def with_predictor():
    return copies(predictor=nn.Linear(4, 4))


def drifted():
    nets = copies()
    for parameter in nets.b.parameters():
        parameter.data *= 0.95
    return nets


def two_pairs():
    return copies(**copies("c d"))


def q(net, x=X):
    return net(x).gather(1, LABELS[:, None]).squeeze(1)


def bootstrap(value):
    return REWARD + 0.9 * (REWARD > -1) * value


def dqn(m):
    return F.smooth_l1_loss(q(m.a), bootstrap(m.b(NEXT).max(1).values))


def ddpg(m):
    return F.mse_loss(q(m.a), bootstrap(q(m.b, m.d(NEXT)))) - q(m.a, m.c(X)).mean()


def sac(m):
    target = bootstrap(torch.min(q(m.b, NEXT), q(m.d, NEXT)) - 0.2 * REWARD)
    return F.mse_loss(q(m.a), target) + F.mse_loss(q(m.c), target)


def kl(student, teacher):
    return F.kl_div(student.log_softmax(1), teacher.softmax(1), reduction="batchmean")


def kl_by_hand(student, teacher):
    return (teacher.softmax(1) * (teacher.log_softmax(1) - student.log_softmax(1))).sum(1).mean()


def supervised(net):
    return F.cross_entropy(net(X), LABELS)


def byol(m, first, second):
    return (2 - 2 * (F.normalize(m.predictor(m.a(first))) * F.normalize(m.b(second))).sum(1)).mean()


FAULTS = {
    "dqn": (copies, dqn, "b"),
    "dqn, resumed": (drifted, dqn, "b"),
    "arguments swapped": (copies, lambda m: F.mse_loss(bootstrap(q(m.b, NEXT)), q(m.a)), "b"),
    "by hand": (copies, lambda m: (bootstrap(q(m.a, NEXT)) - q(m.b)).pow(2).mean(), "a"),
    "absolute": (copies, lambda m: F.l1_loss(q(m.a), bootstrap(q(m.b, NEXT))), "b"),
    "ddpg": (two_pairs, ddpg, "b d"),
    "sac": (two_pairs, sac, "b d"),
    "mean teacher": (copies, lambda m: supervised(m.a) + F.mse_loss(m.a(X).softmax(1), m.b(NEXT).softmax(1)), "b"),
    "kl": (copies, lambda m: kl(m.a(X), m.b(NEXT)), "b"),
    "kl by hand": (copies, lambda m: kl_by_hand(m.a(X), m.b(NEXT)), "b"),
    "soft labels": (copies, lambda m: F.cross_entropy(m.a(X), m.b(NEXT).softmax(1)), "b"),
    "byol": (with_predictor, lambda m: byol(m, X, NEXT) + byol(m, NEXT, X), "b"),
    "cosine": (with_predictor, lambda m: -F.cosine_similarity(m.b(NEXT), m.predictor(m.a(X))).mean(), "b"),
    "by its name": (lambda: copies("net ema_net"), lambda m: F.mse_loss(m.net(X), m.ema_net(NEXT)), "ema_net"),
}
HEALTHY = {
    "aligned encoders": (with_predictor, lambda m: m.predictor(m.a(X)).exp().mean() + F.mse_loss(m.a(X), m.b(NEXT))),
    "detached": (copies, lambda m: F.mse_loss(q(m.a), bootstrap(q(m.b, NEXT)).detach())),
    "twin critics": (copies, lambda m: F.mse_loss(q(m.a), REWARD) + F.mse_loss(q(m.b), REWARD)),
    "twin critics' minimum": (copies, lambda m: F.mse_loss(torch.min(q(m.a), q(m.b)), REWARD)),
    "double q-learning": (copies, lambda m: dqn(m) + F.mse_loss(q(m.b), bootstrap(q(m.a, NEXT)))),
    "two towers": (copies, lambda m: F.cross_entropy(m.a(X) @ m.b(NEXT).T, torch.arange(8))),
    "two towers, cosine": (copies, lambda m: -F.cosine_similarity(m.a(X), m.b(NEXT)).mean()),
    "two towers, distance": (copies, lambda m: F.mse_loss(m.a(X), m.b(NEXT))),
    "two languages": (lambda: copies("source target"), lambda m: F.mse_loss(m.source(X), m.target(NEXT))),
    "a tower with a head": (
        with_predictor,
        lambda m: F.mse_loss(F.cosine_similarity(m.predictor(m.a(X)), m.b(NEXT)), REWARD),
    ),
    "mutual learning": (copies, lambda m: supervised(m.a) + supervised(m.b) + kl(m.a(X), m.b(NEXT))),
    "symmetric kl": (copies, lambda m: kl(m.a(X), m.b(NEXT)) + kl(m.b(NEXT), m.a(X))),
    "teacher with its own loss": (copies, lambda m: supervised(m.b) + F.mse_loss(m.a(X), m.b(NEXT))),
    "student of a learning model": (
        lambda: copies("a student"),
        lambda m: supervised(m.a) + F.mse_loss(m.a(X), m.student(NEXT)),
    ),
    "siamese": (copies, lambda m: F.mse_loss(m.a(X), m.a(NEXT))),
    "no copy": (lambda: copies("a", b=mlp(4, 8, 4)), dqn),
}


def found(nets, loss, optimized=None):
    findings = check(nets, lambda: loss(nets), adam(optimized or nets), batches=1)
    return [finding for finding in findings if finding.code == "trained-target"]


@pytest.mark.parametrize("name", FAULTS)
def test_the_target_is_named_once(name):
    build, loss, subjects = FAULTS[name]
    assert [sorted(finding.subjects) for finding in found(build(), loss)] == [subjects.split()]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_look_alike_is_left_alone(name):
    build, loss = HEALTHY[name]
    assert found(build(), loss) == []


def test_a_target_in_no_optimizer_is_not_moved():
    nets = copies()
    assert found(nets, dqn, nets.a) == []


def test_in_a_trainer():
    def step(m, x, y):
        return F.mse_loss(m.online(x), y + 0.9 * m.target(x.roll(1, 1)))

    online = mlp()
    (finding,) = captured(Lit(step, online=online, target=copy.deepcopy(online))).warnings
    assert finding.message.startswith("target only gives the loss its target, as a copy of online")
