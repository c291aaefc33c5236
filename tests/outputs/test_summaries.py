"""What we write for TensorBoard's Text and Graphs tabs."""

import re

import torch
from boards import HOSTILE
from helpers import Net, recorded
from torch import nn

from lightning_graphviz.outputs.tensorboard.graphdef import to_graphdef
from lightning_graphviz.outputs.tensorboard.writer import MOST_DOT_CHARS, fenced_dot


def test_long_dot_is_capped_and_a_fence_in_a_name_stays_inside():
    text = fenced_dot("digraph {\n```\n" + "a -> b\n" * 100_000 + "}\n", "out/loss.dot")
    assert len(text) < MOST_DOT_CHARS + 200
    assert re.match(r"\*\*Cut off\*\*.*out/loss.dot\n\n````\ndigraph", text)


def test_graphdef_keeps_every_node_and_edge_whatever_the_names():
    parts = {name: nn.Linear(4, 4) for name in [*HOSTILE, "a_1", "a/1"]}
    graph = recorded(
        Net(lambda m, x: sum(getattr(m, n)(x).chunk(2)[1] for n in [*parts, *parts]), **parts), torch.ones(2, 4)
    )
    nodes = to_graphdef(graph).node
    names = {node.name for node in nodes}
    assert len(names) == len(graph.nodes)
    assert all(re.fullmatch(r"(?!constructor/)[\w.][\w./()\[\]-]*", name) for name in names)
    assert sum(source.partition(":")[0] in names for node in nodes for source in node.input) == sum(
        map(len, graph.consumers())
    )
