"""Random tensor programs and random models, for property tests."""

import torch
from helpers import Net
from hypothesis import strategies as st
from torch import nn


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


OPS = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a @ b,
    lambda a, b: a - b.detach(),
    lambda a, b: a.tanh(),
    lambda a, b: a.softmax(-1),
    lambda a, b: a.t(),
    lambda a, b: a * 2,
    lambda a, b: a.clone().relu_(),
    lambda a, b: torch.cat([a, b]).chunk(2)[1],
    lambda a, b: a[torch.tensor([2, 0, 1])],
    lambda a, b: Cube.apply(a),
]

steps = st.tuples(st.integers(0, len(OPS) - 1), st.integers(0, 5), st.integers(0, 50))
programs = st.lists(steps, min_size=1, max_size=25)


def run(program, values):
    """Each step takes a recent value and any value."""
    values = list(values)
    for op, recent, anywhere in program:
        values.append(OPS[op](values[-1 - recent % len(values)], values[anywhere % len(values)]))
    return values


def leaves():
    return {name: nn.Parameter(torch.randn(3, 3)) for name in "abc"}


def _build(plan):
    kind, times, inner = plan
    if kind == "ops":
        return Net(lambda m, x: run(inner, [m.w, x])[-1] + x, w=nn.Parameter(torch.randn(3, 3)))
    if kind == "linear":
        return nn.Linear(3, 3).requires_grad_(times > 1)
    body = lambda: nn.Sequential(*map(_build, inner))  # noqa: E731
    if kind == "stack":
        return nn.Sequential(*(body() for _ in range(times)))
    if kind == "fan":
        return Net(lambda m, x: sum(arm(x) for arm in m.arms), arms=nn.ModuleList(body() for _ in range(times)))
    if kind == "unused":
        return Net(lambda m, x: x.sin(), spare=body())

    def loop(m, x):
        for _ in range(times):
            x = m.body(x) * x
        return x

    return Net(loop, body=body())


_plain = st.tuples(st.just("ops"), st.just(1), programs) | st.tuples(st.just("linear"), st.integers(1, 4), st.none())
_kinds = st.sampled_from(["stack", "fan", "loop", "unused"])
_plans = st.recursive(
    _plain, lambda inner: st.tuples(_kinds, st.integers(1, 6), st.lists(inner, min_size=1, max_size=3)), max_leaves=5
)
models = st.lists(_plans, min_size=1, max_size=4).map(lambda plans: nn.Sequential(nn.Linear(3, 3), *map(_build, plans)))
