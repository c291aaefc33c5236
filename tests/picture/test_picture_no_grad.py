"""What the picture and the page say of a module call that takes no gradient."""

import torch
from helpers import drawn, svg_boxes, svg_text
from msgspec.structs import replace
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import Capture, record
from lightning_graphviz.outputs.page.scene import Scene
from lightning_graphviz.picture.engine import Engine
from lightning_graphviz.values.nodes import Gradless, Link, StandIn


def with_calls(*calls):
    """The graph of a loss of `q`, and before its last op these calls, each a path and whether it was under no_grad."""
    model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("q", "target", "frozen")})
    model.frozen.requires_grad_(False)
    with record(model) as recording:
        graph = recording.trace(F.mse_loss(model.q(torch.ones(2, 4)), torch.ones(2, 4)))
    count, loss = len(graph.nodes), len(graph.nodes) - 2
    stand_ins = tuple(StandIn(path, "Linear", (2, 4), before=loss, no_grad=no_grad) for path, no_grad in calls)
    return replace(graph, gradless=Gradless(stand_ins, tuple(Link(count + at, loss) for at in range(len(calls)))))


def said_of(path, *calls):
    return [
        box.partition("params")[2].strip(" ·|") for box in svg_boxes(drawn(with_calls(*calls))) if box.startswith(path)
    ]


def test_a_trained_network_under_no_grad_says_so_at_that_call_only():
    assert said_of("q", ("q", True)) == ["", "run under no_grad"]
    assert said_of("target", ("target", True)) == ["run under no_grad"]


def test_a_frozen_module_stays_frozen():
    assert said_of("frozen", ("frozen", True)) == ["frozen"]


def test_a_call_with_gradients_on_is_untrained_only_if_no_other_call_trains_it():
    assert said_of("target", ("target", False)) == ["not trained by this loss"]
    assert said_of("q", ("q", False)) == ["", "no gradient through this call"]


def test_calls_with_gradients_on_and_off_do_not_fold_together():
    calls = [("target", False)] * 4 + [("target", True)] * 4
    assert set(said_of("target", *calls)) == {"not trained by this loss", "run under no_grad"}


def test_the_model_itself_under_no_grad_says_so():
    assert sum("run under no_grad" in box for box in svg_boxes(drawn(with_calls(("", True))))) == 1


def test_the_page_says_so_in_the_calls_details():
    graph = with_calls(("q", True))
    parts = Scene.of_loss(Capture((graph,), graph.model), None, "kind", Engine()).show(None, "")["parts"]
    calls = [part["details"] for part in parts.values() if part["title"].startswith("q")]
    assert [["run under", "no_grad"] in details for details in calls] == [False, True]


def test_a_stopped_edge_does_not_hide_a_gradient_between_the_same_boxes():
    net = nn.ModuleDict({"encoder": nn.Linear(4, 4), "decoder": nn.Linear(4, 1)})
    with record(net) as recording:
        code = net.encoder(torch.ones(2, 4))
        graph = recording.trace(net.decoder(code + (code.round() - code).detach()).sum())
    assert any(link.stopped for link in graph.gradless.links)
    assert "stopped" not in svg_text(drawn(graph))
