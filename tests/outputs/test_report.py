"""What the report and a notebook say of a capture."""

import re

import pytest
from msgspec.structs import replace

from lightning_graphviz import Capture, Graph
from lightning_graphviz.outputs.tables import training_table
from lightning_graphviz.picture import engine
from lightning_graphviz.values.graph import Finding, Model, Parameter
from lightning_graphviz.values.measurements import Gradient, Measured
from lightning_graphviz.values.nodes import Node

NODES = (Node("parameter", "used"), Node("op", "SinBackward0", (0,)), Node("output", inputs=(1,)))
HOSTILE = "<img src=x onerror=alert(1)>"
TWO_LOSSES = Capture(
    (Graph(NODES, "critic"), Graph(NODES, HOSTILE)),
    findings=(Finding("no-gradient", "warning", (HOSTILE,), f"{HOSTILE} gets no gradient"),),
    limits=(HOSTILE,),
)


@pytest.mark.parametrize(
    ("parameter", "optimizers", "expected"),
    [
        (Parameter("used", optimizers=(0,)), ("Adam",), ("loss", "Adam")),
        (Parameter("used"), ("Adam",), ("loss", "none")),
        (Parameter("spare", optimizers=(0,)), ("Adam",), ("none", "none (held by Adam)")),
        (Parameter("ice", trainable=False, optimizers=(0,)), ("Adam",), ("frozen", "none (held by Adam)")),
        (Parameter("ice", trainable=False), None, ("frozen", "none")),
        (Parameter("used"), None, ("loss", "unknown")),
    ],
)
def test_an_optimizer_updates_only_what_a_loss_reaches(parameter, optimizers, expected):
    model = Model(parameters=(parameter,), optimizers=optimizers)
    (row,) = training_table(Capture((Graph(NODES, model=model),), model))
    assert (row.losses, row.optimizers) == expected


def test_a_measured_gradient_reaches_a_parameter_that_the_graph_does_not_show():
    model = Model(parameters=(Parameter("checkpointed", optimizers=(0,), gradient=1.0),), optimizers=("Adam",))
    graph = Graph(NODES, model=model, measured=Measured((Gradient("checkpointed", 1.0),)))
    (row,) = training_table(Capture((graph,), model))
    assert (row.losses, row.optimizers) == ("loss", "Adam")


def test_a_notebook_shows_every_loss_and_names_stay_text():
    page = TWO_LOSSES._repr_html_()
    assert page.count("<svg") == 2
    assert re.findall("<figcaption>(.*?):", page) == ["critic", "&lt;img src=x onerror=alert(1)&gt;"]
    assert "[no-gradient] &lt;img" in page
    assert "<img" not in page
    assert "<?xml" not in page


def test_a_notebook_shows_the_findings_without_graphviz(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(engine, "find_spec", lambda name: None)
    page = replace(TWO_LOSSES, limits=())._repr_html_()
    assert "gets no gradient" in page
    assert "Graphviz was not found" in page
