"""Real runs in a real TensorBoard, under both loaders, and in `view`; and whole jobs in a real browser."""

import io
import json
import re
import runpy
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import torch
from boards import HOSTILE, board, each_board, get, growing, listed, logs, servers, train, wait_for  # noqa: F401
from helpers import ROOT, Lit, Net, Stack, mlp, needs_shapes, regress, svg_boxes
from marionette_driver import By, Wait
from marionette_driver.keys import Keys
from PIL import Image
from playwright.sync_api import expect
from servers import opened, tensorboard, viewer
from torch import nn

from lightning_graphviz import GraphCallback, load, trace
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
    expect(frame.locator(".sheet svg")).to_contain_text("Lit · critic")
    frame.locator(".card.loss", has=frame.locator("b", has_text="generator")).click()
    expect(frame.locator(".sheet svg")).to_contain_text("Lit · generator")


@needs_shapes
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
        expect(frame.locator(".sheet svg")).to_contain_text(name)
    frame.get_by_label("Search modules").fill("<img")
    frame.locator(".matches button").first.click()
    expect(frame.locator(".details h3")).to_have_text(f"{HOSTILE[-1]} · Linear")
    expect(frame.locator(".page :is(script, img)")).to_have_count(0)
    expect(frame.locator(".card.warning")).to_contain_text("<b>idle</b>")


def test_dark_mode_at_an_address_in_a_new_tab(browser, board):
    with opened(browser, f"{board}?darkMode=true#{PLUGIN_NAME}&autograd.run=gan&autograd.loss=generator") as page:
        expect(page.frame_locator("iframe").locator(".sheet svg")).to_contain_text("Lit · generator")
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


# Under `view`, on runs of their own


def with_rate(rate, step=regress, **parts):
    model = Lit(step, lambda m: torch.optim.Adam(m.parameters(), rate), net=Stack(), **parts)
    model.hparams["lr"] = rate
    return model


def quantized(m, x, y):
    return regress(m, m.quantizer(x, m.codebook.weight), y)


@pytest.fixture(scope="module")
def own_logs(tmp_path_factory):
    logs = tmp_path_factory.mktemp("own")
    train(logs, "slow", with_rate(0.01))
    train(logs, "fast", with_rate(0.1, lambda m, x, y: regress(m, x, y).tanh()))
    train(logs, "growing_" + "long" * 12, Lit(growing), GraphCallback(every_n_steps=1), max_steps=13)
    quantizer = Net(lambda m, x, codes: x @ codes * m.scale, scale=nn.Parameter(torch.ones(4)))
    train(logs, "quantized", Lit(quantized, net=mlp(), codebook=nn.Embedding(4, 4), quantizer=quantizer))
    sac = runpy.run_path(str(ROOT / "examples" / "sac.py"))["SAC"]()
    train(logs, "sac", sac, loader=sac.train_dataloader(), max_steps=9)
    (logs / "papers" / "2019").mkdir(parents=True)
    trace(torch.ones(1, requires_grad=True).exp()).save(logs / "papers" / "2019" / "old.dot")
    return logs


@pytest.fixture(scope="module")
def own_viewer(own_logs):
    with viewer(own_logs) as url:
        yield url


@pytest.fixture
def page(browser, own_viewer):
    with opened(browser, f"{own_viewer}#autograd.run=slow") as page:
        expect(box(page, "embed · Linear")).to_be_visible()
        yield page


def detail(page, name):
    return page.locator(f'.details dt:text-is("{name}") + dd')


def compare(page, base):
    page.get_by_role("button", name="Compare").click()
    page.get_by_label("From", exact=True).select_option(base)
    expect(page.locator(".sheet svg")).to_contain_text(f"before: {base}")


def test_a_weight_has_its_own_gradient(page, own_logs):
    norms = {one.parameter: one.norm for one in load(own_logs / "slow").graph().measured.gradients}
    search(page, "layers.7.mlp.2.weight")
    expect(detail(page, "gradient (RMS) of weight")).to_have_text(f"{norms['net.layers.7.mlp.2.weight'] / 32**0.5:.3g}")
    expect(detail(page, "gradient (RMS) of bias")).to_have_text(f"{norms['net.layers.7.mlp.2.bias'] / 2:.3g}")


def test_back_and_forward_return_to_the_pan_and_zoom_of_each_view(page):
    sheet = page.locator(".sheet")
    for _ in range(3):
        page.get_by_label("Zoom in").click()
    before = sheet.get_attribute("style")
    search(page, "head.weight")
    is_selected(page, "head · Linear")
    after = sheet.get_attribute("style")
    assert after != before
    page.go_back()
    expect(sheet).to_have_attribute("style", before)
    page.go_forward()
    expect(sheet).to_have_attribute("style", after)


def test_a_term_trains_neither_what_it_only_reaches_nor_a_call_under_no_grad(page):
    choose(page, "sac")
    page.get_by_label("Loss", exact=True).select_option("actor")
    critic, log_prob = (
        page.locator(".card.term", has=page.locator(f'b:text-is("{n}")')) for n in ("critic", "log_prob")
    )
    expect(critic).to_contain_text("critic: reached, not updated by this loss")
    expect(critic).not_to_contain_text("trains")
    critic.click()
    expect(detail(page, "reached, not updated by this loss")).to_have_text("critic")
    expect(detail(page, "trains")).to_have_count(0)
    log_prob.click()
    expect(box(page, "log_std · Linear")).to_have_class(re.compile("lit"))
    expect(page.locator(".node", has_text="run under no_grad")).not_to_have_class(re.compile("lit"))


@needs_shapes
def test_a_module_counts_only_the_parameters_that_it_holds(page):
    choose(page, "quantized")
    search(page, "quantizer")
    expect(detail(page, "parameters")).to_have_text("quantizer.scale (4)")
    page.keyboard.press("Enter")
    expect(box(page, "quantizer · Net")).to_contain_text(re.compile(r"· 4 params\s*uses codebook.weight"))


def test_the_focus_outlasts_a_panel_that_is_drawn_again(page):
    choose(page, "sac")
    card = page.locator(".card.loss", has=page.locator('b:text-is("actor")'))
    card.press("Enter")
    expect(page.locator(".sheet svg")).to_contain_text("SAC · actor")
    expect(card).to_be_focused()
    page.get_by_role("button", name="Fit").click()
    box(page, "log_std · Linear").click()
    page.get_by_role("button", name="Close parent").press("Enter")  # which leaves no such button
    expect(page.locator(".details h3")).to_have_text("actor · Actor")
    expect(page.locator(".details")).to_be_focused()


@pytest.mark.parametrize("title", ["Tanh", "net · Stack"])
def test_swap_keeps_the_selection(page, title):
    compare(page, "fast")
    box(page, title).click()
    page.get_by_role("button", name="Swap").click()
    expect(page.locator(".sheet svg")).to_contain_text("before: slow")
    is_selected(page, title)


def test_the_pickers_keep_to_one_line(page):
    run = "growing_" + "long" * 12
    choose(page, run)
    compare(page, run)
    for controls in (".choices select:visible", ".list .actions button"):
        assert len({round(one.bounding_box()["y"]) for one in page.locator(controls).all()}) == 1
    page.set_viewport_size({"width": 1100, "height": 700})
    assert page.get_by_label("To", exact=True).bounding_box()["width"] > 70


def test_settings_come_before_changes_and_each_is_listed_once(page):
    expect(page.get_by_title("slow", exact=True).locator("small").last).to_have_text("Adam lr 0.01")
    compare(page, "fast")
    expect(page.locator(".list h2")).to_have_text(["Settings", "Changes"])


def test_view_finds_torchviz_files_at_any_depth_and_none_of_a_capture(page):
    expect(page.locator('.run[title$=".dot"]')).to_have_count(1)
    choose(page, "papers/2019/old.dot")
    expect(box(page, "Exp")).to_be_visible()


def test_a_refresh_shows_a_live_runs_new_warning_and_the_list_counts_them_all(browser, tmp_path):
    def failing(m, x, y):
        return regress(m, x, y) * (torch.nan if m.global_step == 6 else 1)

    for name, step in (("live", failing), ("sound", regress)):
        train(tmp_path, name, Lit(step), max_steps=9)
    train(tmp_path, "twice", Lit(failing, net=mlp(), spare=mlp()), max_steps=9)
    late, hidden = tmp_path / "live/graphs/step=6", tmp_path / "live/graphs/.not_yet"
    late.rename(hidden)
    with viewer(tmp_path) as url, opened(browser, f"{url}#autograd.run=live") as page:
        expect(page.locator(".list")).to_contain_text("None.")
        expect(page.get_by_title("twice").locator(".badge")).to_have_text("2 warnings")
        hidden.rename(late)
        page.get_by_role("button", name="Refresh").click()
        expect(page.locator(".card.elsewhere")).to_contain_text("non-finite-loss · at step 6")
        expect(page.locator(".run", has_text="live")).to_contain_text(re.compile("1 warning.*non-finite-loss"))
        page.locator(".card.elsewhere").click()
        expect(page.locator('.card.warning[aria-current="true"]')).to_contain_text("non-finite-loss")
