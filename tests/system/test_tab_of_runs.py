"""Whole runs in the tab, under TensorBoard and `view`: where two part, and the chart of their histories."""

import re
import shutil
from itertools import pairwise

import pytest
import torch
from boards import listed, train, wait_for
from helpers import Lit, Net, Stack, gan, mlp, needs_shapes, regress
from playwright.sync_api import expect
from servers import opened, tensorboard, viewer
from torch import nn

from lightning_graphviz import GraphCallback, diff
from lightning_graphviz.outputs.tensorboard import PLUGIN_NAME
from lightning_graphviz.storage import history
from lightning_graphviz.values.history import History, Series, Span

expect.set_options(timeout=20_000)


def nan_at_60(m, x, y):
    return regress(m, x * (torch.nan if m.global_step == 60 else 1), y)


def annealed(m, x, y):
    guess = m.net(x)
    error, spread = (guess - y).square().mean(), guess.abs().mean()
    return error + (m.global_step + 1) / 10 * spread


def penalised(m, x, y):
    guess = m.net(x)
    error, spread = (guess - y).square().mean(), guess.abs().mean()
    return error + 0.1 * spread


def spiky(m, x, y):
    return regress(m, x, y) * (1000 if m.global_step == 30 else 1)


def leaky(slope):
    """Its ops are the same for any slope, and so are its settings."""
    net = Stack()
    net.layers[7].mlp[1] = Net(lambda m, x: x * torch.where(x > 0, 1.0, slope))
    return Lit(net=net)


def compiled(activation):
    return Lit(net=torch.compile(nn.Sequential(nn.Linear(4, 1), activation()), backend="aot_eager"))


RUNS = {
    "healthy": (Lit, 70),
    "nan": (lambda: Lit(nan_at_60), 70),
    "spare": (lambda: Lit(nan_at_60, net=mlp(), spare=mlp()), 62),
    "a_spike_that_recovered": (lambda: Lit(spiky), 70),
    "annealed": (lambda: Lit(annealed), 20),
    "penalised": (lambda: Lit(penalised), 3),
    "gan": (gan, 8),
    "gentle": (lambda: leaky(0.1), 1),
    "steep": (lambda: leaky(5.0), 1),
    "relu": (lambda: compiled(nn.ReLU), 1),
    "tanh": (lambda: compiled(nn.Tanh), 1),
}


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    logs = tmp_path_factory.mktemp("whole")
    for name, (build, steps) in RUNS.items():
        torch.manual_seed(0)
        train(logs, name, build(), GraphCallback(), max_steps=steps)
    return logs


@pytest.fixture(scope="module", params=["TensorBoard", "view"])
def visit(request, browser, logs):
    """A function that goes to a place, and gives the page's own document."""
    is_embedded = request.param == "TensorBoard"
    with (tensorboard if is_embedded else viewer)(logs) as url:
        if is_embedded:
            wait_for(lambda: len(listed(url)) == len(RUNS))
        with opened(browser, f"{url}#{PLUGIN_NAME}") as page:
            tab = page.frame_locator("iframe") if is_embedded else page
            expect(tab.locator(".node").first).to_be_visible()

            def visit(run, base=None):
                expect(tab.locator(".status")).to_be_empty()  # an answer on its way would write its own address
                place = {"run": run, **({"mode": "compare", "base_run": base} if base else {})}
                hash_ = "&".join([PLUGIN_NAME, *(f"autograd.{key}={value}" for key, value in place.items())])
                page.evaluate("hash => history.replaceState(history.state, '', `#${hash}`)", hash_)
                inner = page.locator("iframe").element_handle().content_frame() if is_embedded else page
                inner.evaluate("document.body.replaceChildren(); location.reload()")
                expect(tab.locator(".node").first).to_be_attached()
                expect(tab.locator(".lanes")).to_be_visible()
                return tab

            yield visit


def chosen(tab, picker):
    return tab.get_by_label(picker, exact=True).locator("option:checked")


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2


def at_step(tab, step, last, lane="loss"):
    """The position of a step in a lane, for `hover` and `click`."""
    expect(tab.locator(".axis path").first).to_be_attached()
    extent = "axis => (({ x, width }) => ({ x, width }))(axis.querySelector('path').getBBox())"
    axis = tab.locator(".chart > .axis").evaluate(extent)  # a redraw replaces what is in it
    position = {"x": axis["x"] + axis["width"] * (step + 0.5) / (last + 1), "y": 5}
    return tab.locator(f'svg[data-kind="{lane}"]'), position


def test_compare_says_at_once_where_and_when_a_run_with_a_nan_parts(visit):
    tab = visit("nan", "healthy")
    expect(tab.locator(".headline")).to_contain_text("The runs part at step 60, in the loss.")
    expect(tab.locator(".headline")).to_contain_text("non-finite-loss at step 60")
    expect(tab.locator(".card.parted")).to_contain_text("not finite in the second run")
    expect(tab.locator(".node", has_text="the runs part here")).to_have_attribute("aria-label", "loss")
    expect(tab.get_by_title("nan", exact=True).and_(tab.locator(".run"))).to_contain_text("non-finite-loss")


def test_the_report_says_so_too(logs, browser, tmp_path):
    diff(logs / "healthy", logs / "nan").save(tmp_path / "report.html")
    page = browser.new_page()
    page.goto((tmp_path / "report.html").as_uri())
    expect(page.locator("h1")).to_contain_text("The runs part at step 60, in the loss.")
    expect(page.locator(".node", has_text="the runs part here")).to_contain_text("from step 60")
    page.close()


def test_a_finding_that_still_holds_at_a_later_step_is_not_gone(visit):
    tab = visit("spare", "spare")
    tab.get_by_label("Step", exact=True).select_option(label="60")
    expect(tab.locator(".list")).to_contain_text("new finding: [non-finite-loss]")
    expect(tab.locator(".list")).not_to_contain_text("gone")
    expect(tab.locator(".run", has_text="spare")).to_contain_text("no-gradient")
    expect(tab.locator(".marks .lane")).to_have_count(1)


def test_backwards_in_a_run_a_later_finding_is_not_gone(visit):
    tab = visit("nan", "nan")
    tab.get_by_label("From step", exact=True).select_option(label="60")
    expect(tab.locator(".list")).to_contain_text("only at step 60: [non-finite-loss]")
    expect(tab.locator(".list")).not_to_contain_text("gone")


@pytest.mark.parametrize("width", [1440, 1280, 760])
def test_the_pickers_show_their_whole_choice(logs, browser, width):
    place = "#autograd.mode=compare&autograd.run=a_spike_that_recovered&autograd.base_run=penalised"
    with viewer(logs) as url, opened(browser, url + place) as page:
        page.set_viewport_size({"width": width, "height": 900})
        expect(page.locator(".node").first).to_be_attached()
        bar = page.locator(".bar > div").bounding_box()
        for picker in page.locator(".pickers select:visible").all():
            box = picker.bounding_box()
            picker.evaluate("select => (select.style.flex = 'none')")
            assert box["width"] == pytest.approx(picker.bounding_box()["width"], abs=1)
            assert box["x"] + box["width"] <= bar["x"] + bar["width"] + 1


def test_a_spike_that_recovered_has_a_mark_that_leads_to_its_note(visit):
    tab = visit("a_spike_that_recovered")
    mark = tab.locator(".marks .note")
    lane, position = at_step(tab, 30, 69)
    assert middle(mark) == pytest.approx(lane.bounding_box()["x"] + position["x"], abs=2)
    mark.click()
    expect(tab.locator('.card.note[aria-current="true"]')).to_contain_text("came back at step")


@needs_shapes
def test_runs_whose_compiled_code_differs_are_in_two_groups(visit):
    tab = visit("relu")
    expect(tab.locator("nav section", has_text="relu").locator(".name")).to_have_text(["relu"])
    expect(tab.locator("nav section", has_text="healthy").locator(".name")).to_have_text(["healthy", "nan"])


def test_the_picture_opens_where_the_runs_part_and_is_shaded_from_there_on(visit):
    tab = visit("steep", "gentle")
    place = tab.locator(".node", has_text="the runs part")
    expect(place).to_have_attribute("aria-label", "1 · Net")
    expect(place).to_be_in_viewport(ratio=1)
    legend = tab.locator(".shades span")
    colours = legend.evaluate_all("all => all.map(one => one.style.background)")
    before, after = tab.locator('.node[aria-label="0 · Linear"]'), tab.locator('.node[aria-label="2 · Linear"]')
    expect(before).to_contain_text("output agrees")
    expect(before.locator("path")).to_have_css("fill", colours[0])
    expect(after).to_contain_text(re.compile(r"output differs by \d+%"))
    expect(after.locator("path")).to_have_css("fill", colours[-1])
    tab.locator(".card.parted").click()
    expect(tab.locator(".selected")).to_have_attribute("aria-label", "1 · Net")


def test_two_histories_are_overlaid_and_a_click_goes_to_that_steps_capture(visit):
    tab = visit("nan", "healthy")
    lane, position = at_step(tab, 60, 69)
    assert middle(tab.locator(".rule.parted")) == pytest.approx(lane.bounding_box()["x"] + position["x"], abs=2)
    healthy, broken = (lane.locator(f".{side} .main").bounding_box() for side in ("from", "to"))
    assert broken["width"] / healthy["width"] == pytest.approx(59 / 69, abs=0.02)
    expect(lane.locator(".to .not-finite")).to_have_count(1)
    expect(lane.locator(".from .not-finite")).to_have_count(0)
    lane.hover(position=position)
    expect(tab.locator(".readout tr").nth(0)).to_have_text("From, step 60To, step 60")
    expect(tab.locator(".readout tr").nth(1)).to_have_text(re.compile(r"loss[\d.]+not finite"))
    lane.click(position=position)
    expect(chosen(tab, "Step")).to_have_text("60")
    expect(chosen(tab, "From step")).to_have_text("0")
    lane.click(position=at_step(tab, 59, 69)[1])
    expect(chosen(tab, "Step")).to_have_text("0")


@needs_shapes
def test_the_chart_by_keyboard(visit):
    tab = visit("annealed")
    expect(tab.locator(".lanes .key b")).to_have_text(["loss", "rate", "weight of term", "share of term"])
    lanes = tab.locator(".lanes")
    for key in ("End", "ArrowLeft", "ArrowLeft", "ArrowLeft", "ArrowDown", "ArrowDown"):
        lanes.press(key)
    for text in ("step 16", "rate Adam0.01", "weight of term spread1.7", "gradient of net.2"):
        expect(tab.locator(".readout")).to_contain_text(text)
    tab.get_by_label("Modules", exact=True).select_option("update")
    lanes.press("ArrowRight")
    expect(tab.locator(".readout")).to_contain_text(re.compile(r"update of net\.2[\d.]+ \(step 16\)"))
    lanes.press("Enter")
    expect(tab.locator(".selected")).to_have_attribute("aria-label", "2 · Linear")
    expect(lanes).to_be_focused()


@needs_shapes
def test_weights_have_a_lane_only_if_they_differ(visit):
    expect(visit("penalised").locator(".lanes .key b").filter(has_text="term")).to_have_text([re.compile("share")])
    expect(visit("penalised", "annealed").locator('svg[data-kind="weight"]')).to_be_attached()


def test_a_batch_of_two_optimizers_fills_both_its_steps(visit):
    tab = visit("gan")
    lane, position = at_step(tab, 3, 6, "gradient")
    lane.hover(position=position)
    expect(tab.locator(".readout tr").first).to_have_text("step 2")
    expect(tab.locator(".readout tr").last).to_have_text(re.compile(r"gradient of .*\d"))
    expect(lane.locator(".shade:hover")).to_have_count(1)


def test_a_lane_has_room_for_the_names_of_two_optimizers(visit):
    lane = visit("gan").locator('.lane:has([data-kind="rate"])')
    room, name = lane.bounding_box(), lane.locator(".key span").nth(1).bounding_box()
    assert name["y"] + name["height"] <= room["y"] + room["height"]


def test_a_run_of_one_step_has_a_chart(visit):
    tab = visit("gentle")
    expect(tab.locator('svg[data-kind="loss"] .dots')).to_have_attribute("d", re.compile(r"^M[\d.]+,[\d.]+h0$"))
    expect(tab.locator(".axis text")).to_have_text(["step", "0"])


def long_history():
    """A million steps, whose loss falls through zero, with a spike and a NaN in single steps."""
    starts = [*range(62), *range(8192, 1_000_000, 8192), 1_000_000]
    spans = tuple(Span(first, after - 1, (1 / (1 + first), 1.0)) for first, after in pairwise(starts))
    means = [1 - at / 100 for at in range(len(spans))]
    peaks = [{30: "non-finite", 120: 1e6}.get(at, mean) for at, mean in enumerate(means)]
    means[30] = "non-finite"
    loss = Series("loss", "loss", tuple(peaks), tuple(means), (1,) * len(spans))
    return History(("net.0", "net.2"), spans, series=(loss,))


def test_an_update_is_not_drawn_where_none_was_measured(logs, browser, tmp_path):
    shutil.copytree(logs / "healthy", tmp_path / "run")
    spans = tuple(Span(step, step, (1.0,)) for step in range(100))
    updates = Series("update", "net.0", tuple(0.01 if step in (0, 24) else None for step in range(100)))
    stored = history.encode(History(("net.0",), spans, series=(updates,)))
    (tmp_path / "run/graphs/step=0/history.json").write_bytes(stored)
    with viewer(tmp_path) as url, opened(browser, url) as page:
        page.get_by_label("Modules", exact=True).select_option("update")
        for step, text in ((30, "0.01 (step 24)"), (40, "not measured")):
            lane, position = at_step(page, step, 99, "update")
            lane.hover(position=position)
            expect(page.locator(".readout")).to_contain_text(text)
        assert lane.locator(".shade").get_attribute("d").count("M") == len([0, *range(24, 32)])


def test_a_million_steps_with_a_loss_that_crosses_zero(logs, browser, tmp_path):
    shutil.copytree(logs / "nan", tmp_path / "long")
    (tmp_path / "long/graphs/step=0/history.json").write_bytes(history.encode(long_history()))
    with viewer(tmp_path) as url, opened(browser, url) as page:
        lane = page.locator('svg[data-kind="loss"]')
        expect(page.locator(".lanes .key b")).to_have_text("loss (log)")
        expect(lane.locator("text").first).to_have_text("1e+6")
        expect(lane.locator("text").nth(1)).to_have_text("-0.83")
        expect(lane.locator(".not-finite")).to_be_visible()
        expect(page.locator(".axis")).to_contain_text("400,000")
        expect(page.locator(".marks button")).to_have_text(["!+"])
        lane.hover(position=at_step(page, 500_000, 999_999)[1])
        expect(page.locator(".readout")).to_contain_text("steps 499,712–507,903")
        page.get_by_label("Axis").select_option("log")
        first, second = page.locator(".marks button").all()
        assert middle(second) - middle(first) > first.bounding_box()["width"]
        second.click()
        expect(page.locator('.card.warning[aria-current="true"]')).to_contain_text("non-finite-loss")
