"""What a reader of a diff sees: who is compared with whom, in the report, the pictures and a notebook."""

from pathlib import Path

import pytest
import torch
from helpers import Lit, captured, fit, mlp, recorded, regress, svg_text
from hypothesis import given
from hypothesis import strategies as st
from werkzeug.test import Client

from lightning_graphviz import GraphCallback, GraphError, diff
from lightning_graphviz.compare.result import Origin
from lightning_graphviz.outputs.page.app import App
from lightning_graphviz.outputs.page.source import FileSource
from lightning_graphviz.picture.engine import Engine
from lightning_graphviz.storage.files import Place
from lightning_graphviz.storage.runs import run_name
from lightning_graphviz.values.text import clip_distinct

LONG = "sweep/" + "a_very_long_name_" * 6 + "{}" + "_and_the_same_end" * 4


def graph(model):
    return recorded(model, torch.ones(2, 4))


def with_sqrt(m, x, y):
    return regress(m, x, y).sqrt()


def heading(path):
    return [line for line in svg_text(Path(path).read_bytes()).split("\n") if line.startswith(("before", "after"))]


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("logs/a", "logs/a"),
        ("logs/a/checkpoints/graphs/step=7/capture.json", "logs/a"),
        ("logs/a/graphs/rank=1/step=0.1-v2", "logs/a -v2 rank 1"),
        ("./tests/graph.json", "tests/graph.json"),
        ("memory://runs/a/graphs?token=secret", "memory:///runs/a/graphs"),
    ],
)
def test_a_run_is_named_without_our_folders(path, name):
    assert run_name(Place(path)) == name


def test_a_value_is_named_by_what_is_known_of_it():
    capture = captured(Lit())
    changes = diff(capture, capture.graph())
    assert (changes.before, changes.after) == (Origin("a capture of Lit", 0), Origin("graph 'loss' of Lit", None))
    capture.graph().save("alone.json")
    changes = diff("lightning_logs/version_0", "alone.json")
    assert (changes.before, changes.after) == (Origin("lightning_logs/version_0", 0), Origin("alone.json", None))


@pytest.mark.pictures(png=False)
def test_the_pictures_of_training_and_of_the_page_name_both_runs_and_steps():
    def later_without_sqrt(m, x, y):
        return (with_sqrt if m.batch_idx < 2 else regress)(m, x, y)

    fit(Lit(), GraphCallback(dirpath="shared"), logger=False, max_steps=1)
    fit(Lit(later_without_sqrt), GraphCallback(dirpath="shared", baseline="previous", every_n_steps=1), logger=False)
    assert heading("shared/step=0-v1/diff.svg") == ["before: shared, step 0", "after: shared -v1, step 0"]
    assert heading("shared/step=2-v1/diff.svg") == ["before: shared -v1, step 0", "after: shared -v1, step 2"]
    query = {"base_run": "shared", "base_capture": "step=0", "run": "shared -v1", "capture": "step=2-v1"}
    Path("page.svg").write_text(Client(App(FileSource("."))).get("/view", query_string=query).json["svg"], "utf-8")
    assert heading("page.svg") == ["before: shared, step 0", "after: shared -v1, step 2"]


@given(st.lists(st.text("ab…", max_size=30).map(LONG.format) | st.text("ab…"), min_size=1), st.integers(4, 40))
def test_texts_that_differ_still_differ_when_clipped(texts, most):
    assert len(set(clip_distinct(texts, most))) == len(set(texts))


def test_a_notebook_shows_the_changes_without_graphviz(monkeypatch):
    def fail(*_):
        raise GraphError("there is no Graphviz")

    monkeypatch.setattr(Engine, "render", fail)
    changes = diff(graph(mlp(4, 8, 1)), graph(mlp(4, 9, 1)))
    cell = changes._repr_html_()
    assert changes.changes[0].message in cell
    assert "there is no Graphviz" in cell
    assert "<svg" not in cell
