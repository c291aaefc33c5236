"""Runs whose graph changes after their first step: what `diff`, `show` and the page tell of it."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn
from werkzeug.test import Client

from lightning_graphviz import diff, load, watch
from lightning_graphviz.outputs.page.app import App
from lightning_graphviz.outputs.page.source import FileSource
from lightning_graphviz.outputs.tables import training_table
from lightning_graphviz.values.run import Run

pytestmark = pytest.mark.filterwarnings("ignore::lightning_graphviz.GraphWarning")

HEADLINE = "The graphs are the same at step 0, but by step 40 the second run has another."
CHANGE = "at step 40 of the second run: body: no longer frozen"


def plain(net, x, step):
    return net.head(net.body(x))


def train(folder, forward=plain, steps=60, frozen=("body", "spare"), **options):
    torch.manual_seed(0)
    net = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("body", "head", "spare")})
    for name in frozen:
        net[name].requires_grad_(False)
    optimizer = torch.optim.Adam(net.parameters())
    with watch(net, optimizer, folder, **options):
        for step in range(steps):
            optimizer.zero_grad()
            forward(net, torch.randn(8, 4), step).square().mean().backward()
            optimizer.step()
    return folder


def thawing(net, x, step):
    net.body.requires_grad_(step >= 40)
    return plain(net, x, step)


def with_spare_at(steps):
    return lambda net, x, step: plain(net, net.spare(x) if step in steps else x, step)


def captured_steps(folder):
    return len(list(Path(folder).rglob("capture.json")))


def test_a_graph_that_only_one_run_comes_to_is_told_and_does_not_count(cli):
    result = diff(train("a"), train("b", thawing))
    assert result.same
    assert result.headline.startswith(HEADLINE)
    assert ("later", CHANGE) in result.lines()
    assert diff("b", "a").later[:2] == (40, "first")
    printed = cli("diff", "a", "b", "--json", "-o", "diff.html")
    assert printed.status == 0
    assert [change["kind"] for change in json.loads(printed.out)["later"]["changes"]] == ["unfrozen"]
    assert all(text in Path("diff.html").read_text() for text in (HEADLINE, CHANGE))
    view = Client(App(FileSource("."))).get("/view?run=b&base_run=a").json
    assert view["headline"].startswith(HEADLINE)
    assert CHANGE in [change["message"] for change in view["changes"]]


def test_a_later_graph_is_not_told_if_the_other_run_may_have_it_too():
    load(train("a", thawing)).save("pinned.json")
    for other in ("pinned.json", train("b", thawing), train("short", steps=30)):
        assert diff(other, "a").later is None


def looping(net, x, step):
    for _ in range(5 + step % 3):
        x = net.head(x)
    return x


@pytest.mark.parametrize(
    ("usual", "varying"),
    [(plain, with_spare_at({40, 41, 47})), (lambda net, x, _: looping(net, x, 0), looping)],
    ids=["a rare expert", "random lengths"],
)
def test_graphs_that_vary_by_chance_are_not_told(usual, varying):
    options = {"frozen": ("body",), "every_n_steps": 40}
    result = diff(train("a", usual, **options), train("b", varying, **options))
    assert captured_steps("b") > captured_steps("a")
    assert (result.changes, result.later) == ((), None)


def trains(cli, folder):
    title, _, *rows = cli("show", folder).out.split("What trains what")[1].split("\n\n")[0].splitlines()
    return title, [" ".join(row.split()) for row in rows]


def test_show_tells_of_training_that_begins_or_ends_later(cli):
    def in_stages(net, x, step):
        return plain(net, x, step) if step < 40 else net.spare(net.body(x)).tanh()

    assert trains(cli, train("a", in_stages, frozen=())) == (
        ", as of step 0",
        [
            "body 20 params loss Adam",
            "head 20 params loss, until step 39 Adam",
            "spare 20 params loss, from step 40 Adam",
        ],
    )
    assert "body 20 params loss, from step 40 Adam" in trains(cli, train("b", thawing))[1]


def test_the_table_tells_of_a_module_that_only_the_history_saw_trained():
    first = load(train("a", with_spare_at({2}), steps=4, frozen=()))
    rows = training_table(first, Run(first.run, (first,), first.history))
    assert rows[-1] == ("spare", "20 params", "a loss of other batches", "Adam")


def test_show_names_the_step_of_a_run_that_was_not_followed(cli):
    assert trains(cli, train("a", thawing, follow=False))[0] == ", as of step 0"
    assert trains(cli, train("b"))[0] == ""
