"""A loss's terms in its picture. The terms are built here, so that these tests do not depend on finding them."""

import programs
import pytest
import torch
from helpers import Net, Stack, drawn, mlp, svg_boxes, svg_text
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from torch import nn
from torch.nn import functional as F

from lightning_graphviz import Capture, diff, record
from lightning_graphviz.compare.union import MergedGraph
from lightning_graphviz.outputs.page.scene import Scene
from lightning_graphviz.picture.dot import to_dot
from lightning_graphviz.picture.engine import Engine
from lightning_graphviz.picture.fold import Budget, fold
from lightning_graphviz.picture.marks import Mark, Marks
from lightning_graphviz.picture.outline import Outline
from lightning_graphviz.picture.view import make_view
from lightning_graphviz.values.graph import Finding
from lightning_graphviz.values.nodes import Gradless, Term

X = torch.randn(2, 4)


def split(model, *inputs, **weights):
    """The graph of a weighted sum, for a model that returns its terms by name: each a tensor, or a list of them."""
    with record(model) as recording:
        turns = {name: value if isinstance(value, list) else [value] for name, value in model(*inputs).items()}
        loss = sum(weights.get(name, 1) * turn for name in turns for turn in turns[name])
    # As outputs, the turns tell their nodes. They come after the loss, so they can be cut off again.
    graph = recording.trace({"": loss, **turns})
    end = next(index for index, node in enumerate(graph.nodes) if node.kind == "output") + 1
    terms = []
    for name in turns:
        nodes = tuple(node.inputs[0] for node in graph.nodes[end:] if node.name == name and node.inputs[0] is not None)
        terms.append(Term(name, weights.get(name, 1), 0.5, nodes, cut=None if nodes else "detach"))
    return replace(graph, nodes=graph.nodes[:end], terms=tuple(terms), gradless=Gradless())


def view_of(graph, boxes=60, marks=None, width=3200):
    return make_view(fold(Outline(graph, marks or Marks()), Budget(boxes, width, 3200)), "")


def ops_of_terms(graph):
    parts = [box.part for view in [view_of(graph)] for box in view.boxes + view.frames if box.part.term]
    return {part.term.name: [part.tree.op_of(item) for item in part.items[0].children] for part in parts}


def elbo(m, x):
    mean, log_var = m.encoder(x).chunk(2, dim=1)
    z = mean + torch.randn_like(mean) * (0.5 * log_var).exp()
    return {"recon": m.criterion(m.decoder(z), x), "kl": (mean**2 + log_var.exp() - log_var).sum()}


def vae():
    return Net(elbo, encoder=mlp(4, 8, 4), decoder=mlp(2, 8, 4), criterion=nn.MSELoss())


def test_a_term_has_its_arithmetic_and_none_of_the_model():
    assert ops_of_terms(split(vae(), X, kl=0.1)) == {"recon": ["MseLoss"], "kl": ["Pow", "Exp", "Add", "Sub", "Sum"]}


def test_terms_are_named_and_their_sum_is_one_box():
    graph = split(vae(), X, kl=0.1)
    svg = drawn(replace(graph, terms=(replace(graph.terms[0], share=0.997, met_at="z"), graph.terms[1])))
    assert "recon | MseLoss | weight 1 · value 0.5 | gradient share at z: | >99%" in svg_boxes(svg)
    assert "kl\nweight 0.1\nvalue 0.5" in svg_text(svg)
    assert any(box.startswith("sum of terms | recon + 0.1 × kl") for box in svg_boxes(svg))
    assert not any(box.startswith("× 0.1") for box in svg_boxes(svg))


@pytest.mark.parametrize("boxes", [6, 60])
@pytest.mark.parametrize(("met_at", "place"), [("the output of encoder",) * 2, ("", "its meeting with other terms")])
def test_a_share_is_never_given_without_its_place(met_at, place, boxes):
    graph = split(vae(), X)
    graph = replace(graph, terms=tuple(replace(term, share=0.37, met_at=met_at) for term in graph.terms))
    svg = drawn(graph, max_boxes=boxes)
    text = svg_text(svg).replace("\n", " ")
    assert text.count("37%") == text.count(f"gradient share at {place}: 37%") == 2
    assert svg.decode().count(f"share: 37% at {place}") == 2


def test_one_term_changes_nothing():
    graph = split(Net(lambda m, x: {"only": m.net(x).abs().sum()}, net=mlp()), X)
    assert drawn(graph) == drawn(replace(graph, terms=()))


def test_a_dead_term_says_so_and_has_no_solid_edge():
    model = Net(lambda m, x: {"fit": m.net(x).sum(), "penalty": m.net(x).detach().sum()}, net=mlp())
    graph = split(model, X)
    assert "penalty | weight 1 · value 0.5 | trains nothing: cut by detach" in svg_boxes(drawn(graph))
    view = view_of(graph)
    dead = next(box for box in view.boxes if box.labels.title.kind == "penalty")
    assert dead.role == "untrained"
    assert [edge.kind for edge in view.edges if dead.part.id in edge] == ["value"]


def test_a_dead_term_without_ops_bears_its_finding():
    graph = split(Net(lambda m, x: {"fit": m.net(x).sum(), "penalty": m.net(x).detach().sum()}, net=mlp()), X)
    finding = Finding("dead-term", "warning", ("penalty",), "", ((graph.name, len(graph.nodes) - 1),))
    boxes = svg_boxes(drawn(Capture((graph,), graph.model, (finding,))))
    assert {box.split()[0] for box in boxes if "! dead-term" in box} == {"penalty", "loss"}


def test_a_term_that_is_a_layers_output_lies_between_it_and_the_sum():
    model = Net(lambda m, x: {"score": m.a(x), "size": m.b(x).abs()}, a=nn.Linear(4, 1), b=nn.Linear(4, 1))
    view = view_of(split(model, X))
    names = {box.part.id: box.labels.title.name or box.labels.title.kind for box in view.boxes}
    edges = {(names[source], names[target], kind) for source, target, kind in view.edges}
    assert {edge for edge in edges if edge[0] in ("a", "score")} == {
        ("a", "score", "flow"),
        ("score", "sum of terms", "flow"),
    }


def test_a_loop_stays_folded_around_its_terms():
    def rollout(m, h):
        terms = {"fit": [], "size": []}
        for _ in range(200):
            h = m.cell(h).tanh()
            terms["fit"].append(F.mse_loss(m.head(h), X))
            terms["size"].append(h.pow(2).mean())
        return terms

    svg = drawn(split(Net(rollout, cell=nn.Linear(4, 4), head=nn.Linear(4, 4)), X))
    assert svg_text(svg).count("×200") == 3
    assert len(svg_boxes(svg)) == 8


@pytest.mark.parametrize("boxes", [6, 12, 60])
def test_names_outlast_the_models_detail_wherever_the_terms_were_computed(boxes):
    def inner(m, x):
        y = m.stack(x)
        for op in (torch.sin, torch.exp, torch.abs, torch.tanh, torch.cos):
            y = op(y)
        return {"first": y.sum(), "second": y.std()}

    model = Net(lambda m, x: m.inner(x), inner=Net(inner, stack=Stack(30)))
    view = view_of(split(model, X), boxes)
    assert {"first", "second"} <= {box.labels.title.kind for box in view.boxes + view.frames}


def test_many_terms_keep_the_budget():
    model = Net(lambda m, x: {f"t{i}": m.net(x).pow(i).sum() for i in range(2, 102)}, net=nn.Linear(4, 1))
    graph = split(model, X)
    assert len(svg_boxes(drawn(graph))) <= 60
    assert "100 terms" in [box.labels.title.kind for box in view_of(graph, 12, width=480).boxes]


def test_a_mark_in_a_term_or_in_the_sum_is_shown():
    graph = split(vae(), X, kl=0.0)
    for node in (graph.terms[1].nodes[0] - 1, len(graph.nodes) - 2):
        view = view_of(graph, 8, Marks({node: Mark("warning", "code")}))
        assert "! code" in to_dot(view)


def test_the_page_opens_the_sum_and_finds_a_loss_module_in_its_term():
    graph = split(vae(), X, kl=0.1)
    scene = Scene.of_loss(Capture((graph,), graph.model), None, "kind", Engine())
    start = scene.show(None, "")
    total = next(name for name, part in start["parts"].items() if part["title"] == "sum of terms")
    assert "Add" in [part["title"] for name, part in scene.show([total], "")["parts"].items() if name.startswith(total)]
    found = scene.show(None, "path:criterion")
    assert found["parts"][found["focus"]]["title"] == "recon"


def test_a_closed_term_names_the_parameter_that_only_it_has():
    def terms(m, x):
        return {"fit": m.net(x).sum(), "noise": (m.log_sigma.exp() * m.net(x)).sum()}

    graph = split(Net(terms, net=mlp(), log_sigma=nn.Parameter(torch.zeros(1))), X)
    assert any(
        box.startswith("noise | 3 ops · Exp, Mul, Sum | with log_sigma") for box in svg_boxes(drawn(graph, max_boxes=6))
    )


def test_a_name_stays_text():
    graph = split(vae(), X)
    graph = replace(graph, terms=tuple(replace(term, name=f'<b>"&{term.name}') for term in graph.terms))
    assert '<b>"&recon + <b>"&kl' in svg_text(drawn(graph))


def test_pictures_that_renumber_nodes_have_no_terms():
    graph = split(vae(), X)
    assert "recon" not in svg_text(drawn(graph, module="decoder"))
    assert MergedGraph(diff(graph, replace(graph, terms=()))).graph.terms == ()


@given(programs.models, st.integers(1, 70), st.data())
def test_whatever_the_terms_every_node_is_in_one_box(model, boxes, data):
    graph = split(Net(lambda m, x: {"all": m.net(x).sum()}, net=model), torch.randn(3, 3))
    nodes = st.lists(st.integers(0, len(graph.nodes) - 1), max_size=3)
    terms = tuple(Term(f"t{at}", nodes=tuple(data.draw(nodes))) for at in range(data.draw(st.integers(2, 15))))
    view = view_of(replace(graph, terms=terms), boxes)
    assert len(view.boxes) <= boxes
    assert sorted(node for box in view.boxes for node in box.part.nodes) == list(range(len(graph.nodes)))
    assert to_dot(view, "gradient")
    assert to_dot(view, overview=True)
