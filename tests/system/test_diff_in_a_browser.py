"""A diff's report and its notebook cell, as a browser lays them out."""

import dataclasses
from pathlib import Path

import pytest
import torch
from helpers import Stack, recorded

from lightning_graphviz import diff
from lightning_graphviz.compare.result import Origin, SettingChange

LONG = "sweep/" + "a_very_long_name_" * 6 + "{}" + "_and_the_same_end" * 4


def graph(model):
    return recorded(model, torch.ones(2, 4))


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
