"""The page's `view` and `search` routes, through its WSGI app, on saved records."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import Block, Lit, Net, Stack, adam, captured, edited, mlp, recorded, svg_text, update
from torch import nn
from werkzeug.test import Client

from lightning_graphviz.outputs.page.app import App
from lightning_graphviz.outputs.page.source import FileSource

X = torch.ones(3, 4)


class Page:
    """The page of one saved value, or of its diff from `base`."""

    def __init__(self, value, base=None):
        for name, saved in {"new": value, "old": base or value}.items():
            Path(f"runs/{name}/graphs/step=0").mkdir(parents=True)
            saved.save(f"runs/{name}/graphs/step=0/capture.json")
        self._client = Client(App(FileSource("runs")))
        self._where = {"run": "new", "capture": "step=0"}
        if base:
            self._where |= {"base_run": "old", "base_capture": "step=0"}

    def get(self, route, **args):
        response = self._client.get(f"/{route}", query_string=self._where | args)
        assert response.status_code == 200, response.text
        return response

    def view(self, **args):
        return self.get("view", **args).json

    def find(self, name):
        match = self.get("search", q=name).json["matches"][0]
        assert match["name"] == name
        return self.view(reveal=match["target"])


def selected(view):
    return view["parts"][view["focus"]]


def details(view):
    return {name: value for name, value, *_ in selected(view)["details"]}


def test_a_search_lands_on_one_turn_with_its_own_figures():
    capture = captured(Lit(net=Stack()))
    page = Page(capture)
    view = page.find("net.layers.7.mlp.0.weight")
    ((repeat, turn),) = view["turns"].items()
    assert (turn, view["parts"][repeat]["turns"][7]) == (7, "net.layers.7")
    assert details(view)["parameters"] == "net.layers.7.mlp.0.weight (8, 4), net.layers.7.mlp.0.bias (8)"
    norms = [g.norm for g in capture.graph().measured.gradients if g.parameter.startswith("net.layers.7.mlp.0.")]
    assert details(view)["gradient (RMS) of weight"] == f"{norms[0] / math.sqrt(32):.3g}"
    assert details(view)["gradient (RMS), pooled"] == f"{math.hypot(*norms) / math.sqrt(40):.3g}"
    assert "turn 8 of 12" in svg_text(view["svg"])
    place = {"open": ",".join(view["open"])}
    assert "net.layers.7.mlp.0.weight" in page.get("download", format="svg", turns=f"{repeat}:7", **place).text

    every = page.view(turns=f"{repeat}:12,p:0,nonsense", **place)
    assert (every["turns"], every["parts"].keys(), every["links"]) == ({}, view["parts"].keys(), view["links"])
    box = every["parts"][view["focus"]]
    assert len(next(row[2] for row in box["details"] if row[0] == "parameters")) == 24
    again = page.view(reveal=box["target"])
    assert (again["focus"], again["turns"]) == (view["focus"], {})
    assert page.view(reveal="path:net.layers")["turns"] == {}


def test_a_turn_of_a_nested_repeat():
    stages = nn.Sequential(*(nn.Sequential(*(Block() for _ in range(5))) for _ in range(4)))
    page = Page(recorded(Net(lambda m, x: m.stages(x), stages=stages), X))
    view = page.find("stages.2.3.norm.bias")
    assert ([turn for _, turn in sorted(view["turns"].items())], details(view)["module"]) == ([2, 3], "stages.2.3.norm")
    inner = max(view["turns"])
    assert view["parts"][inner]["turns"][0] == "stages.2.0"
    only_inner = page.view(open=",".join(view["open"]), turns=f"{inner}:3")
    assert details(only_inner | {"focus": view["focus"]})["module"] == "stages.0–3.3.norm"


def test_a_loop_has_numbered_turns_and_its_module_is_in_all():
    def loop(m, x):
        for _ in range(40):
            x = m.cell(x).tanh()
        return x

    page = Page(recorded(Net(loop, cell=nn.Linear(4, 4)), X))
    view = page.find("cell.weight")
    repeat = next(name for name, part in view["parts"].items() if "turns" in part)
    assert (view["turns"], view["parts"][repeat]["turns"][7]) == ({}, "turn 8")
    assert page.view(turns=f"{repeat}:7")["parts"][repeat]["title"] == "cell · Linear, turn 8 of 40"


def test_all_that_a_search_finds_leads_to_a_box():
    def forward(m, x):
        hidden = m.frozen(m.embed(x)).view(1, 3, 4)
        return m.lm_head(m.attention(hidden, hidden, hidden)[0])

    parts = {"embed": nn.Embedding(5, 4), "lm_head": nn.Linear(4, 5), "attention": nn.MultiheadAttention(4, 2)}
    model = Net(forward, frozen=nn.Linear(4, 4).requires_grad_(False), spare=mlp().requires_grad_(False), **parts)
    model.lm_head.weight = model.embed.weight
    page = Page(recorded(model, torch.arange(3)))
    assert details(page.find("lm_head.weight"))["module"] == "lm_head"
    assert details(page.find("embed.weight"))["module"] == "embed"
    assert "frozen.weight (4, 4) frozen" in details(page.find("frozen.weight"))["parameters"]
    assert "spare.2.bias (1) frozen" in details(page.find("spare.2.bias"))["parameters"]
    assert "attention.out_proj.weight" in details(page.find("attention.out_proj"))["parameters"]
    assert "ViewBackward0" in details(page.find("View"))["ops"]
    assert page.view(reveal="path:nowhere")["focus"] is None


def test_a_term_lights_what_it_trains():
    def step(m, x, y):
        code = m.encoder(x)
        recon, fit = F.mse_loss(m.decoder(code), x), F.mse_loss(m.head(code), y)
        return recon + 0.5 * fit

    page = Page(captured(Lit(step, encoder=nn.Linear(4, 2), decoder=nn.Linear(2, 4), head=nn.Linear(2, 1))))
    start = page.view()
    term = start["terms"][1]
    assert (term["name"], term["text"].split(",")[0], term["trains"]) == ("fit", "weight 0.5", ["encoder", "head"])
    view = page.view(reveal=term["target"])
    assert [view["parts"][name]["target"] for name in selected(view)["lights"]] == ["path:encoder", "path:head"]
    assert start["judged"]


def test_a_finding_leads_to_a_loss_that_reaches_its_place():
    def step(m, x, y):
        for_a, for_b = m.optimizers()
        update(m, for_a, first := F.mse_loss(m.a(x), y))
        update(m, for_b, F.mse_loss(m.b(m.forgotten(x)), y))
        m.a.kept.append(first)

    model = Lit(step, lambda m: [adam(m.a), adam(m.b)], True, a=mlp(), b=mlp(), forgotten=nn.Linear(4, 4))
    model.a.kept = []
    capture = captured(model, max_steps=12)
    page, (first, second) = Page(capture), (graph.name for graph in capture.graphs)
    view = page.view()
    places = {finding["code"]: (finding["loss"], finding["target"]) for finding in view["findings"]}
    assert places["not-optimized"] == (second, "path:forgotten")
    assert places["graph-leak"] == (first, "path:a")
    one, other = capture.model.optimizers
    assert [row["text"] for row in view["trains"]] == [
        f"a through {one}",
        f"b through {other}; forgotten (reached, in no optimizer)",
    ]


def test_a_trace_is_judged_as_far_as_it_can_be():
    view = Page(recorded(Net(lambda m, x: m.net(x).softmax(1).log_softmax(1), net=mlp(4, 4)), X)).view()
    assert not view["judged"]
    assert view["limits"][0].startswith("Not judged")
    assert [finding["code"] for finding in view["findings"]] == ["double-activation"]


def _rename_head(model):
    model.out = model.head
    del model.head
    model.forward = lambda x: model.out(nn.Sequential(*model.layers)(model.embed(x)))


@pytest.mark.parametrize(
    ("edit", "title"),
    [
        (lambda m: m.layers.append(Block()), "layers.8 · Block"),
        (lambda m: m.layers[5].mlp.__setitem__(1, nn.ReLU()), "mlp · Sequential"),
        (_rename_head, "out · Linear"),
    ],
)
def test_a_change_selects_its_block(edit, title):
    model = Stack(8)
    page = Page(recorded(edited(model, edit), X), base=recorded(model, X))
    view = page.view(reveal=page.view()["changes"][0]["target"])
    assert selected(view)["title"] == title


def test_settings_stand_apart_from_changes():
    before, after = (
        captured(Lit(optimizers=lambda m, lr=lr: torch.optim.SGD(m.parameters(), lr))) for lr in (0.1, 0.2)
    )
    view = Page(after, base=before).view()
    assert (view["changes"], [(row["before"], row["after"]) for row in view["settings"]]) == ([], [("0.1", "0.2")])
