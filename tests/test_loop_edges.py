"""Loops that do not keep to one pass and one step for each batch, and the ways in which a run can end."""

import sys

import pytest
import torch
from helpers import mlp
from loops import adam

from lightning_graphviz import watch

pytestmark = pytest.mark.filterwarnings("ignore::lightning_graphviz.GraphWarning")

X = torch.ones(2, 4)


def test_a_long_watch_passes_over_a_generator_expression_and_misses_no_pass():
    model, traced = mlp(), []
    optimizer, before = adam(model), sys.gettrace()
    steps = (step for step in range(30))
    with watch(model, optimizer) as run:
        for _ in (step for step in range(30)):
            traced.append(any(sys.gettrace() is not before for _ in range(2)))
            optimizer.zero_grad()
            (model(X).sum() * (float("nan") if next(steps) == 25 else 1)).backward()
            optimizer.step()
    assert not any(traced[15:25])
    assert run.capture.step == 25
