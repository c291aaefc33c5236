"""A real TensorBoard, under both loaders, on real runs, in a real browser."""

import json
import re
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
import torch
from boards import HOSTILE, get, listed, wait_for
from helpers import Net, recorded
from PIL import Image
from playwright.sync_api import expect
from servers import opened, tensorboard
from torch import nn

from lightning_graphviz.outputs.tensorboard import PLUGIN_NAME
from lightning_graphviz.outputs.tensorboard.graphdef import to_graphdef
from lightning_graphviz.outputs.tensorboard.writer import MOST_DOT_CHARS, fenced_dot

expect.set_options(timeout=20_000)


def test_images_and_texts(board):
    tags = json.loads(get(f"{board}data/plugin/images/tags"))["gan"]
    assert sorted(tags) == [
        f"autograd/{loss}/{kind}" for loss in ("critic", "generator") for kind in ("overview", "picture")
    ]
    (image,) = json.loads(get(f"{board}data/plugin/images/images", run="base_0", tag="autograd/loss/overview"))
    with urlopen(f"{board}data/plugin/images/individualImage?{image['query']}") as response:
        assert Image.open(response).width <= 480
    text = lambda run, tag: json.loads(get(f"{board}data/plugin/text/text", run=run, tag=f"autograd/{tag}"))[-1]["text"]  # noqa: E731
    assert re.search(r"loss\.dot.*<pre><code>digraph \{", text("base_0", "loss/dot"), re.DOTALL)
    assert "<td>generator</td>" in text("gan", "report")
    first = min(json.loads(get(f"{board}data/plugin/text/tags"))["gan"])  # the tab sorts its cards by tag
    assert json.loads(get(f"{board}data/plugin/text/text", run="gan", tag=first))[-1]["text"] == text("gan", "report")
    assert "&#60;b&#62;idle" in text("hostile", "report") or "&lt;b&gt;idle" in text("hostile", "report")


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


def test_the_graphs_tab_has_our_graph_beside_the_users(board):
    info = json.loads(get(f"{board}data/plugin/graphs/info"))
    assert info["base_0"]["run_graph"]
    assert "autograd/loss" in info["base_0"]["tags"]
    assert b"aten::" in get(f"{board}data/plugin/graphs/graph", run="base_0")
    assert b"net/layers/3/mlp/0/Addmm(0)" in get(f"{board}data/plugin/graphs/graph", run="base_0", tag="autograd/loss")


def test_the_graphs_tab_draws_it_whatever_the_names(browser, logs):
    with tensorboard(logs / "hostile") as url:
        wait_for(lambda: json.loads(get(f"{url}data/plugin/graphs/info")))
        with opened(browser, f"{url}#graphs") as page:
            expect(page.locator('g.node[data-name$="constructor."]').first).to_be_visible()


def test_no_capture_is_lost_to_sampling_and_findings_are_the_final_ones(board):
    runs = listed(board)
    assert [capture["step"] for capture in runs["growing"]] == list(range(13))
    assert runs["broken"][0]["warnings"] == 2


def test_requests_cannot_name_a_file(board):
    for route in ("..%2F..%2Fapp.py", "app.py", "view?run=../base_0&capture=x", "view?run=base_0&capture=/etc/passwd"):
        with pytest.raises(HTTPError) as refusal:
            urlopen(f"{board}data/plugin/{PLUGIN_NAME}/{route}")
        assert refusal.value.code in (400, 404)
