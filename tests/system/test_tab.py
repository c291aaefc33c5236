"""Real runs in a real TensorBoard, under both loaders, and in `view`; and whole jobs in a real browser."""

import io
import json
import re
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import torch
from boards import HOSTILE, board, each_board, get, listed, logs, servers, train, wait_for  # noqa: F401
from helpers import Lit, mlp, svg_boxes
from marionette_driver import By, Wait
from marionette_driver.keys import Keys
from PIL import Image
from playwright.sync_api import expect
from servers import opened, tensorboard, viewer

from lightning_graphviz import trace
from lightning_graphviz.outputs.tensorboard import PLUGIN_NAME

# ruff: noqa: F811

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def board_page(browser, board):
    """TensorBoard's own page takes seconds to load, so tests share it."""
    with opened(browser, f"{board}#{PLUGIN_NAME}") as page:
        expect(page.frame_locator("iframe").locator(".node").first).to_be_visible()
        yield page


@pytest.fixture
def tab(board_page):
    """Our tab, loaded anew at the first run."""
    board_page.evaluate(
        f"history.replaceState(history.state, '', location.pathname + '#{PLUGIN_NAME}&autograd.run=base_0')"
    )
    inner = board_page.locator("iframe").element_handle().content_frame()
    inner.evaluate("document.body.replaceChildren(); location.reload()")
    frame = board_page.frame_locator("iframe")
    expect(box(frame, "embed · Linear")).to_be_visible()
    return board_page, frame


@pytest.fixture
def saved(servers):
    return servers["view"]


def settled(frame):
    expect(frame.locator(".status")).not_to_contain_text("Laying out")


def choose(frame, run):
    frame.get_by_title(run, exact=True).and_(frame.locator(".run")).click()
    settled(frame)


def box(frame, title):
    return frame.locator(f'.node[aria-label="{title}"]')


def search(frame, text):
    frame.get_by_label("Search modules").fill(text)
    frame.get_by_label("Search modules").press("Enter")


def is_selected(frame, title):
    expect(frame.locator(".selected")).to_have_attribute("aria-label", title)
    expect(frame.locator(".selected")).to_be_in_viewport()


def test_the_list_of_runs(tab):
    _, frame = tab
    expect(frame.locator("nav section", has_text="base_0").locator(".name")).to_have_text(["base_0", "base_1"])
    expect(frame.locator("nav section", has_text="broken")).to_contain_text("differs")
    expect(frame.get_by_title("broken")).to_contain_text("2 warnings")
    expect(frame.get_by_title("growing")).to_contain_text("changes at step 1")
    expect(frame.get_by_title("base_1")).to_contain_text("Adam lr 0.5")
    choose(frame, "damaged")
    expect(frame.locator(".status")).to_contain_text("damaged cannot be shown: the record is damaged")
    frame.get_by_label("Filter runs").fill("gan")
    expect(frame.locator(".run")).to_have_count(1)
    choose(frame, "gan")
    expect(frame.locator("svg")).to_contain_text("Lit · critic")
    frame.locator(".card.loss", has=frame.locator("b", has_text="generator")).click()
    expect(frame.locator("svg")).to_contain_text("Lit · generator")


def test_the_place_outlasts_back_and_a_reload(tab):
    page, frame = tab
    frame.get_by_label("Colour").select_option("memory")
    expect(box(frame, "embed · Linear")).to_contain_text("saves")
    box(frame, "embed · Linear").dblclick()
    box(frame, "Linear").click()
    choose(frame, "gan")
    for leave in (page.go_back, page.reload):
        leave()
        is_selected(frame, "Linear")
        expect(frame.locator('.cluster[aria-label="embed · Linear"]')).to_be_visible()
        expect(frame.get_by_label("Colour")).to_have_value("memory")


def test_tensorboards_reload_brings_new_runs_and_keeps_selection_and_zoom(tab, board, servers, logs):
    page, frame = tab
    box(frame, "embed · Linear").click()
    frame.get_by_label("Zoom in").click()
    zoom, name = frame.locator(".sheet").get_attribute("style"), f"late_{len(listed(board))}"
    train(logs, name, Lit(net=mlp(4, len(listed(board)) + 20, 1)))
    wait_for(lambda: name in listed(board) and name in listed(servers["fast loader"]))
    page.locator(".reload-button").click()  # the tab hears of it as it does of a timed one
    expect(frame.get_by_title(name)).to_be_visible()
    is_selected(frame, "embed · Linear")
    assert frame.locator(".sheet").get_attribute("style") == zoom


def test_opening_closing_and_selecting(tab):
    _, frame = tab
    blocks = frame.locator('[aria-label="layers.0–11 · Block ×12"]')
    before = blocks.locator("path").first.bounding_box()
    blocks.locator(".handle").dblclick(position={"x": 20, "y": 10})
    expect(blocks).to_have_attribute("aria-expanded", "false")
    after = blocks.locator("path").first.bounding_box()
    assert (after["y"], after["x"] + after["width"] / 2) == pytest.approx(
        (before["y"], before["x"] + before["width"] / 2), abs=8
    )
    blocks.dblclick()
    box(frame, "0 · Linear").click()
    for text in ("net.layers.0–11.mlp.0", "Adam", "gradient (RMS)"):
        expect(frame.locator(".details")).to_contain_text(text)
    frame.locator(".details summary", has_text="more").first.click()
    expect(frame.locator(".details li", has_text="net.layers.11.mlp.0.bias")).to_be_visible()
    expect(box(frame, "loss")).to_have_class(re.compile("path"))
    expect(box(frame, "embed · Linear")).not_to_have_class(re.compile("path"))


def test_a_search_lands_on_one_turn_and_follows_no_stale_match(tab):
    _, frame = tab
    search(frame, "layers.7.mlp.2.bias")
    is_selected(frame, "2 · Linear")
    expect(frame.locator(".selected")).to_be_focused()
    expect(frame.locator(".details")).to_contain_text("net.layers.7.mlp.2.bias (4)")
    expect(frame.locator(".details dl")).not_to_contain_text("layers.6")
    frame.get_by_label("Turn", exact=True).select_option("3")
    expect(frame.locator(".details")).to_contain_text("net.layers.3.mlp.2.bias (4)")
    choose(frame, "gan")
    frame.get_by_label("Search modules").press("Enter")
    expect(frame.locator(".matches")).to_have_text("Nothing matches.")
    expect(frame.locator(".selected")).to_have_count(0)


def test_the_keyboard_alone(tab):
    page, frame = tab
    frame.locator(".canvas").focus()
    for key, title in (
        ("Down", "batch[0]"),
        ("Down", "embed · Linear"),
        ("Down", "norm · LayerNorm"),
        ("Up", "embed · Linear"),
    ):
        page.keyboard.press(f"Arrow{key}")
        expect(box(frame, title)).to_be_focused()
    page.keyboard.press("Enter")
    expect(frame.locator('.cluster[aria-label="embed · Linear"]')).to_be_focused()
    page.keyboard.press("r")
    expect(box(frame, "embed · Linear")).to_be_visible()
    expect(frame.locator(".selected")).to_have_count(0)
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Tab")
    expect(frame.get_by_label("Zoom out")).to_be_focused()


def test_dragging_colours_and_downloads(tab):
    page, frame = tab
    before = box(frame, "embed · Linear").bounding_box()
    page.mouse.move(before["x"] + 10, before["y"] + 10)
    page.mouse.down()
    page.mouse.move(before["x"] + 110, before["y"] + 60, steps=4)
    page.mouse.up()
    assert box(frame, "embed · Linear").bounding_box()["x"] == pytest.approx(before["x"] + 100, abs=3)
    expect(frame.locator(".selected")).to_have_count(0)
    frame.get_by_label("Colour").select_option("gradient")
    expect(box(frame, "embed · Linear")).to_contain_text("gradient")
    for kind, start in (("SVG", b"<?xml"), ("PNG", b"\x89PNG"), ("DOT", b"digraph")):
        with page.expect_download() as download:
            frame.get_by_role("button", name=kind).click()
        assert Path(download.value.path()).read_bytes().startswith(start)
        assert download.value.suggested_filename.startswith("base_0")


def test_a_finding_and_a_change_lead_to_their_places(tab):
    _, frame = tab
    choose(frame, "broken")
    for code, title in (("zero-gradient", "1 · Net"), ("no-gradient", "spare · Sequential")):
        frame.locator(".card", has_text=code).click()
        is_selected(frame, title)
        expect(frame.locator('.card[aria-current="true"]')).to_contain_text(code)
    frame.get_by_role("button", name="Compare").click()
    frame.get_by_label("From", exact=True).select_option("base_1")
    frame.locator(".card", has_text="net.layers.7.mlp.1: Gelu → Round").click()
    is_selected(frame, "mlp · Sequential")
    expect(frame.locator(".list")).to_contain_text("new finding: [zero-gradient]")
    expect(frame.locator(".settings td")).to_have_text(["Adam lr", "0.5", "0.01"])
    frame.get_by_role("button", name="Swap").click()
    expect(frame.locator(".list")).to_contain_text("Round → Gelu")
    expect(frame.locator(".run", has=frame.locator(".from"))).to_contain_text("broken")


def test_a_run_compared_with_itself_offers_its_other_steps(tab):
    _, frame = tab
    frame.get_by_role("button", name="Compare").click()
    for label in ("From", "To"):
        frame.get_by_label(label, exact=True).select_option("growing")
    expect(frame.locator(".list")).to_contain_text("compared with itself")
    frame.get_by_role("button", name="Step 1", exact=True).click()
    expect(frame.locator(".card")).to_have_text([re.compile("loss: Tanh added")])


def test_the_history_leads_to_a_capture_and_a_term_lights_what_it_trains(tab):
    _, frame = tab
    choose(frame, "growing")
    frame.locator(".marks").get_by_label(re.compile("^Step 4:")).first.click()
    expect(frame.get_by_label("Step", exact=True).locator("option:checked")).to_have_text("4")
    choose(frame, "terms")
    frame.locator(".card.term", has=frame.locator("b", has_text="spread")).click()
    expect(frame.locator(".lit")).to_have_text([re.compile("encoder")])


def test_hostile_names_stay_text(tab):
    _, frame = tab
    choose(frame, "hostile")
    for name in HOSTILE:
        expect(frame.locator("svg")).to_contain_text(name)
    frame.get_by_label("Search modules").fill("<img")
    frame.locator(".matches button").first.click()
    expect(frame.locator(".details h3")).to_have_text(f"{HOSTILE[-1]} · Linear")
    expect(frame.locator(".page :is(script, img)")).to_have_count(0)
    expect(frame.locator(".card.warning")).to_contain_text("<b>idle</b>")


def test_dark_mode_at_an_address_in_a_new_tab(browser, board):
    with opened(browser, f"{board}?darkMode=true#{PLUGIN_NAME}&autograd.run=gan&autograd.loss=generator") as page:
        expect(page.frame_locator("iframe").locator("svg")).to_contain_text("Lit · generator")
        assert Image.open(io.BytesIO(page.screenshot())).convert("L").getpixel((310, 400)) < 80


def test_the_main_jobs_in_firefox(firefox, board):
    def shown(selector):
        return Wait(firefox, timeout=30).until(lambda _: firefox.find_elements(By.CSS_SELECTOR, selector))[0]

    def enter():
        firefox.switch_to_frame()
        firefox.switch_to_frame(shown("iframe"))

    firefox.navigate(f"{board}#{PLUGIN_NAME}&autograd.run=broken")
    enter()
    shown(".card.warning").click()
    shown('.selected[aria-label="spare · Sequential"]')
    shown(".search input").send_keys("layers.3.mlp.2.bias", Keys.ENTER)
    shown('.selected[aria-label="2 · Linear"]:focus')
    firefox.actions.sequence("key", "keyboard").send_keys(Keys.ARROW_UP).perform()
    shown('.selected[aria-label="1 · GELU"]')
    firefox.refresh()
    enter()
    shown('.selected[aria-label="1 · GELU"]')
    assert "net.layers.3.mlp.1" in shown(".details dl").text
    shown('button[value="compare"]').click()
    assert "Gelu → Round" in shown(".card.replaced").text
    firefox.switch_to_frame()


def test_an_empty_tensorboard_says_what_to_do(browser, tmp_path):
    with tensorboard(tmp_path) as url, opened(browser, f"{url}#{PLUGIN_NAME}") as page:
        expect(page.frame_locator("iframe").locator(".status")).to_contain_text("No graphs yet. Train with")


def test_view_serves_saved_runs_and_names_a_from_run_that_is_gone(browser, saved):
    with opened(browser, saved) as page:
        choose(page, "broken")
        expect(page.locator(".card.warning")).to_have_count(2)
        page.goto(f"{saved}#autograd.mode=compare&autograd.run=gan&autograd.base_run=deleted")
        expect(page.locator(".status")).to_contain_text("The From run deleted is not here")
    with pytest.raises(HTTPError, match="403"):
        urlopen(Request(f"{saved}runs", headers={"Host": "elsewhere.example"}))


def test_the_picture_has_room_and_can_be_read_in_any_window(browser, saved):
    with opened(browser, f"{saved}#autograd.run=base_0") as page:
        for width, least in ((720, 450), (375, 375)):
            page.set_viewport_size({"width": width, "height": 700})
            expect(box(page, "embed · Linear")).to_be_in_viewport(ratio=1)
            wait_for(lambda: page.locator(".canvas").bounding_box()["width"] >= least)  # noqa: B023
            assert box(page, "embed · Linear").locator("text").first.bounding_box()["height"] >= 11
        page.get_by_role("button", name="Runs").click()
        choose(page, "gan")
        expect(page.locator("nav")).to_be_hidden()


def test_long_names_of_a_sweep_are_told_apart(browser, saved):
    settings = [f"lr={lr}_seed={seed}" for lr in (0.1, 0.001) for seed in (2, 3)]
    shorten = "async (names) => [...(await import('./short_names.js')).shortNames(names).values()]"
    with opened(browser, saved) as page:
        for version, left in [("", ""), ("/version_0", "…")]:
            names = [f"resmlp_cifar10_ablation/bs=8_wd=0.01_{one}{version}" for one in settings]
            assert [one["text"] for one in page.evaluate(shorten, names)] == [f"…{one}{left}" for one in settings]


def test_view_refuses_more_than_can_be_laid_out_and_goes_on(browser):
    x = torch.ones(1, requires_grad=True)
    for step in range(3000):
        x = [x.sin, x.cos, x.tanh, x.exp, x.neg][hash((step, step * step)) % 5]()
    trace(x).save("long.dot")
    with viewer("long.dot") as url, opened(browser, url, expected=["413"]) as page:
        where = {"run": "long.dot", "capture": json.loads(get(f"{url}runs"))[0]["captures"][0]["id"]}
        every = [f"p-{a}{rest}" for a in range(12) for rest in ("", *(f"-{b}" for b in range(12)))]
        with pytest.raises(HTTPError) as refusal:
            get(f"{url}view", open=",".join(every), **where)
        assert "at most 400 can be laid out" in json.load(refusal.value)["error"]
        assert len(svg_boxes(get(f"{url}download", format="svg", **where))) <= 60
        expect(page.locator(".node").first).to_be_visible()


def test_images_and_texts(each_board):
    tags = json.loads(get(f"{each_board}data/plugin/images/tags"))["gan"]
    assert sorted(tags) == [
        f"autograd/{loss}/{kind}" for loss in ("critic", "generator") for kind in ("overview", "picture")
    ]
    (image,) = json.loads(get(f"{each_board}data/plugin/images/images", run="base_0", tag="autograd/loss/overview"))
    with urlopen(f"{each_board}data/plugin/images/individualImage?{image['query']}") as response:
        assert Image.open(response).width <= 480

    def text(run, tag):
        return json.loads(get(f"{each_board}data/plugin/text/text", run=run, tag=f"autograd/{tag}"))[-1]["text"]

    assert re.search(r"loss\.dot.*<pre><code>digraph \{", text("base_0", "loss/dot"), re.DOTALL)
    assert "<td>generator</td>" in text("gan", "report")
    assert "autograd" not in json.loads(get(f"{each_board}data/plugin/text/tags"))["gan"]  # the report is there once
    assert "&#60;b&#62;idle" in text("hostile", "report") or "&lt;b&gt;idle" in text("hostile", "report")


def test_the_graphs_tab_has_our_graph_beside_the_users(each_board):
    info = json.loads(get(f"{each_board}data/plugin/graphs/info"))
    assert info["base_0"]["run_graph"]
    assert "autograd/loss" in info["base_0"]["tags"]
    assert b"aten::" in get(f"{each_board}data/plugin/graphs/graph", run="base_0")
    assert b"net/layers/3/mlp/0/Addmm(0)" in get(
        f"{each_board}data/plugin/graphs/graph", run="base_0", tag="autograd/loss"
    )


def test_no_capture_is_lost_to_sampling_and_findings_are_the_final_ones(each_board):
    runs = listed(each_board)
    assert [capture["step"] for capture in runs["growing"]] == list(range(13))
    assert runs["broken"][0]["warnings"] == 2


def test_requests_cannot_name_a_file(each_board):
    for route in ("..%2F..%2Fapp.py", "app.py", "view?run=../base_0&capture=x", "view?run=base_0&capture=/etc/passwd"):
        with pytest.raises(HTTPError) as refusal:
            urlopen(f"{each_board}data/plugin/{PLUGIN_NAME}/{route}")
        assert refusal.value.code in (400, 404)


def test_the_graphs_tab_draws_it_whatever_the_names(browser, logs):
    with tensorboard(logs / "hostile") as url:
        wait_for(lambda: json.loads(get(f"{url}data/plugin/graphs/info")))
        with opened(browser, f"{url}#graphs") as page:
            expect(page.locator('g.node[data-name$="constructor."]').first).to_be_visible()


def test_both_loaders_give_the_page_the_same_answers(servers):
    def answers(board):
        routes, runs = f"{board}data/plugin/{PLUGIN_NAME}/", listed(board)
        yield runs["damaged"]
        for run in ("broken", "gan", "growing"):
            yield runs[run]
            yield get(f"{routes}history", run=run)
            yield get(f"{routes}view", run=run, capture=runs[run][-1]["id"])

    assert list(answers(servers["fast loader"])) == list(answers(servers["Python loader"]))
