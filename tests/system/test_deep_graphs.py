"""Graphs so deep that freeing them by recursion would end the process. Each test has a process of its own."""

import gc
import weakref

import pytest
import pytorch_lightning as pl
import torch
from helpers import Lit, captured, fit, in_child, regress

from lightning_graphviz import GraphCallback, GraphError, make_dot, trace
from lightning_graphviz.capture.edges import discover


@pytest.mark.parametrize("look", ["trace", "make_dot", "give up"])
def test_200_000_nodes_are_walked_and_then_freed_without_a_crash(look):
    def is_freed():
        x = torch.ones(1, requires_grad=True)
        start = weakref.ref(x)
        for _ in range(200_000 if look == "trace" else 80_000):
            x = x.neg()
        if look == "trace":
            assert trace(x).ops == 200_000
        elif look == "make_dot":
            assert len(make_dot(x).body) > 160_000
        else:
            with pytest.raises(GraphError, match="max_nodes=70,000"):
                discover([x.grad_fn], 70_000)
        del x
        gc.collect()
        return start() is None

    assert in_child(is_freed)


def test_a_deep_graph_is_freed_without_a_crash():
    def step(m, x, y):
        loss = regress(m, x, y)
        for _ in range(60_000):
            loss = loss.neg()
        return loss

    def train():
        capture = captured(Lit(step), max_steps=2, logger=pl.loggers.CSVLogger("logs"))
        return capture.graph().ops, capture.limits

    ops, limits = in_child(train)
    assert ops > 60_000
    assert "Past 50,000 nodes" in limits[0]


def chain(m, x, length=60_000, cut=lambda h: None):
    h = first = m.net(x)
    for _ in range(length):
        cut(h := h.sin())
    return first.sum(), h.sum()


CHAINS = {
    "detached": lambda m, x, y: (ends := chain(m, x, cut=torch.detach))[0] + ends[1].detach(),
    "skipped": lambda m, x, y: chain(m, x) and None,
    "past max_nodes": lambda m, x, y: chain(m, x)[1],
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain_that_is_never_walked_is_freed_without_a_crash(name):
    def train():
        trainer = fit(Lit(CHAINS[name]), GraphCallback(source_lines=True, max_nodes=100), max_steps=1, logger=False)
        gc.collect()
        return trainer.global_step

    assert in_child(train) == 1
