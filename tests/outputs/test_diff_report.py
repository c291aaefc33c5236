"""What a reader of a diff sees: who is compared with whom, in the report, the pictures and a notebook."""

import dataclasses
from pathlib import Path

import pytest
import torch
from helpers import Lit, Stack, captured, fit, mlp, recorded, regress, svg_text
from hypothesis import given
from hypothesis import strategies as st
from werkzeug.test import Client

from lightning_graphviz import GraphCallback, GraphError, diff
from lightning_graphviz.compare.result import Origin, SettingChange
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


@pytest.mark.pictures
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


@pytest.fixture(scope="module")
def long_diff():
    """Long names that differ in their middle, markup in a name, and more text than a window holds."""
    changes = diff(graph(Stack(3)), graph(Stack(4, act=torch.nn.ReLU, hidden=16)))
    settings = tuple(SettingChange(f"<i>{'encoder.' * 9}{number}.p", 0.1, "x" * 90) for number in range(30))
    before, after = Origin(LONG.format("<b>one"), 0), Origin(LONG.format("$two$"), 500)
    return dataclasses.replace(changes, changes=changes.changes * 8, settings=settings, before=before, after=after)


def overlap(a, b):
    return all(a[at] < b[at] + b[size] and b[at] < a[at] + a[size] for at, size in (("x", "width"), ("y", "height")))


@pytest.mark.parametrize("width", [800, 1400])
def test_the_report_tells_all_and_its_text_never_covers_the_picture(long_diff, browser, width):
    long_diff.save("report.html")
    page = browser.new_page(viewport={"width": width, "height": 700})
    page.goto(Path("report.html").resolve().as_uri())
    rows = [row.split("\t") for row in page.locator("tr").all_inner_texts()]
    assert rows[:2] == [["BEFORE", f"{long_diff.before.name}, step 0"], ["AFTER", f"{long_diff.after.name}, step 500"]]
    assert all([change.kind.upper(), change.message] in rows for change in long_diff.changes)
    assert all([setting.subject, "0.1", "x" * 90] in rows for setting in long_diff.settings)
    assert all(name in page.locator("svg").text_content() for name in ("<b>one", "$two$"))
    for share in (0, 0.5, 1):
        page.evaluate(f"scrollTo(0, {share} * document.body.scrollHeight)")
        assert not overlap(page.locator("section").bounding_box(), page.locator("figure").bounding_box())
    for selector in ("html", "section"):
        assert page.locator(selector).evaluate("element => element.scrollWidth <= element.clientWidth")


def test_a_notebook_shows_a_diff_and_keeps_its_own_look(long_diff, browser):
    others = (
        "<div id=other><section><h1>a</h1><table><tr><th>b<td>c</table><figure><svg></svg></figure></section></div>"
    )
    look = "all => all.map(one => ['font', 'margin', 'width', 'display'].map(key => getComputedStyle(one)[key]))"
    page = browser.new_page()
    looks = []
    for cell in ("", long_diff._repr_html_()):
        page.set_content(f"<!doctype html>{others}{cell}")
        looks.append(page.locator("body, #other *").evaluate_all(look))
    assert looks[0] == looks[1]
    assert page.locator(".graph-diff h1").inner_text() == long_diff.headline
    assert page.locator(".graph-diff svg .node").count() > 1


def test_a_notebook_shows_the_changes_without_graphviz(monkeypatch):
    def fail(*_):
        raise GraphError("there is no Graphviz")

    monkeypatch.setattr(Engine, "render", fail)
    changes = diff(graph(mlp(4, 8, 1)), graph(mlp(4, 9, 1)))
    cell = changes._repr_html_()
    assert changes.changes[0].message in cell
    assert "there is no Graphviz" in cell
    assert "<svg" not in cell
