"""Ten times the model costs at most 13 times the work. Work is counted in lines run, so no test is timed."""

import sys
from itertools import product
from string import ascii_lowercase

import pytest
import torch
from helpers import Net, needs_shapes, recorded
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import Capture, Graph, check, diff
from lightning_graphviz.cli import main
from lightning_graphviz.values.graph import Model, Parameter
from lightning_graphviz.values.nodes import Node

X = torch.ones(4, 4)


def lines_run(work):
    """Lines of this package only: the model's own work grows evenly, and would hide ours."""
    count = 0

    def on_line(_frame, _event, _argument):
        nonlocal count
        count += 1
        return on_line

    def on_call(frame, _event, _argument):
        return on_line if frame.f_globals.get("__name__", "").startswith("lightning_graphviz") else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def assert_linear(prepare, size=12):
    """`prepare(size)` returns the work."""
    prepare(size)()  # imports and caches
    small, large = lines_run(prepare(size)), lines_run(prepare(10 * size))
    assert 0 < large <= 13 * small


def words(count):
    """Names that differ by more than a number, so that each module gets a sentence of its own."""
    return ["m" + "".join(letters) for letters in product(ascii_lowercase, repeat=3)][:count]


def linears(count, width=4):
    return nn.ModuleList(nn.Linear(4, width) for _ in range(count))


def mixture(layers, experts, first=0):
    """Every other expert is chosen."""

    def forward(m, x):
        for layer in m.layers:
            x = x + sum(expert(x) for expert in layer[first::2]) / len(layer)
        return x

    return Net(forward, layers=nn.ModuleList(linears(experts) for _ in range(layers)))


def branches(count, forward, make=lambda: nn.Linear(4, 4)):
    """Like modules under unlike names. `forward(m, x)` runs one, which has the layers `a` and `b`."""
    members = {word: Net(forward, a=make(), b=make()) for word in words(count)}
    return Net(lambda m, x: sum(member(x).sum() for member in m.children()), **members)


def plain(m, x):
    return m.b(m.a(x))


# For each fault, one branch that has it.
FAULTS = {
    "cut-off": ("no-gradient", lambda m, x: m.b(m.a(x).detach())),
    "never-run": ("no-gradient", lambda m, x: m.b(x)),
    "rounded": ("zero-gradient", lambda m, x: m.b(m.a(x).round())),
    "unregistered": ("unregistered-parameter", lambda m, x: nn.Linear(4, 4)(plain(m, x))),
    "broadcast": ("broadcast-loss", lambda m, x: (plain(m, x).sum(1, keepdim=True) - x[0]).pow(2).mean()),
    "double-softmax": ("double-activation", lambda m, x: F.log_softmax(plain(m, x).softmax(1), 1)[0, 0]),
}


@pytest.mark.parametrize(
    "fault", [pytest.param(one, marks=needs_shapes) if one == "broadcast" else one for one in FAULTS]
)
def test_many_findings(fault):
    code, forward = FAULTS[fault]

    def prepare(count):
        model = branches(count, forward)

        def work():
            findings = check(model, lambda: model(X), batches=1)
            assert len({path for f in findings if f.code == code for path in f.subjects}) == count

        return work

    assert_linear(prepare)


@pytest.mark.parametrize("build", [lambda n: mixture(n // 4, 8), lambda n: mixture(2, n)], ids=["layers", "experts"])
def test_unchosen_experts(build):
    def prepare(size):
        model = build(size)
        return lambda: check(model, lambda: model(X).sum(), batches=2)

    assert_linear(prepare)


def test_many_stale_optimizers_and_ignored_modules():
    def prepare(count):
        model = branches(count, plain)
        optimizers = [torch.optim.SGD([nn.Parameter(torch.ones(4))], 0.1) for _ in range(count)]
        ignore = [f"{word}.a.*" for word in words(count)]
        return lambda: check(model, lambda: model(X), optimizers, batches=1, ignore=ignore)

    assert_linear(prepare)


def test_each_of_many_teachers_is_known_as_a_copy():
    model = branches(100, lambda m, x: m.a(x) - m.b(x).detach(), lambda: nn.Linear(4, 16))
    for member in model.children():
        member.b.weight.data = member.a.weight.data + 0.002 * torch.randn(16, 4)
    assert check(model, lambda: model(X), batches=1) == []


def test_report_of_many_optimizers():
    def prepare(count):
        parameters = [Parameter(f"{w}.{i}", (4,), optimizers=(n,)) for n, w in enumerate(words(count)) for i in "ab"]
        model = Model(parameters=tuple(parameters), optimizers=tuple(words(count)))
        Capture((Graph((Node("output"),), model=model),), model).save(f"{count}.json")
        return lambda: main(["show", f"{count}.json"])

    assert_linear(prepare, 30)


def test_picture_of_a_mixture():
    def prepare(experts):
        graph = recorded(mixture(2, experts), X)
        return lambda: graph.save("picture.svg")

    assert_linear(prepare, 40)


def u_net(count, join):
    def forward(m, x):
        skips = [x := layer(x).tanh() for layer in m.down]
        for layer in m.up:
            x = join(layer(x), skips.pop())
        return x

    return Net(forward, down=linears(count), up=linears(count))


def widths(count, more):
    layers = nn.ModuleList(nn.Linear(4, 2 * index + more) for index in range(count))
    return Net(lambda m, x: sum(layer(x).sum() for layer in m.layers), layers=layers)


def loops(count, turns):
    def forward(m, x):
        for _ in range(turns):
            x = m.a(x).tanh()
        return m.b(x)

    return branches(count, forward)


EDITS = {
    "other-experts-chosen": lambda n: (mixture(n // 4, 8), mixture(n // 4, 8, first=1)),
    "more-experts": lambda n: (mixture(n, 2), mixture(n, 4)),
    "each-width": lambda n: (widths(n, 1), widths(n, 2)),
    "each-activation": lambda n: (branches(n, plain), branches(n, lambda m, x: m.b(m.a(x).relu()))),
    "each-loop": lambda n: (loops(n, 4), loops(n, 5)),
    "long-skips": lambda n: (u_net(n, lambda x, _: x), u_net(n, torch.add)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_diff_of_many_edits(edit):
    def prepare(size):
        old, new = (recorded(model, X) for model in EDITS[edit](size))

        def work():
            assert diff(old, new)

        return work

    assert_linear(prepare)
