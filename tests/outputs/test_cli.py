import json
import sys
from pathlib import Path

import pytest
from helpers import Lit, Stack, captured, fit, gan, mlp, needs_shapes, regress, save_run, svg_boxes
from msgspec.structs import replace

import lightning_graphviz
from lightning_graphviz.values.graph import Finding


def test_show(cli):
    capture = captured(Lit(net=mlp(), spare=mlp()))
    status, out, _ = cli("show", "lightning_logs", "--json")
    shown = json.loads(out)
    assert (status, shown["fingerprint"]) == (0, capture.fingerprint)
    assert [(g["name"], g["ops"], g["leaves"]) for g in shown["graphs"]] == [("loss", 6, 4)]
    assert [(f["code"], f["severity"], f["subjects"]) for f in shown["findings"]] == [
        ("no-gradient", "warning", ["spare"])
    ]
    assert "spare    49 params  none        none (held by Adam)" in cli("show", "lightning_logs")[1]


def test_show_fits_a_terminal_and_loses_no_word(cli, monkeypatch):
    captured(Lit(net=mlp(), a_spare_module_whose_name_is_long=mlp()), max_steps=6)
    piped = cli("show", "lightning_logs").out
    monkeypatch.setenv("COLUMNS", "52")
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    narrow = cli("show", "lightning_logs").out
    (findings, history, training, _), wide = narrow.split("\n\n"), piped.split("\n\n")
    assert max(map(len, findings.splitlines() + history.splitlines())) <= 52
    assert len(wide[0].splitlines()) == 1 < len(findings.splitlines())
    assert findings.split() == wide[0].split()
    assert history.splitlines()[1].split() == ["steps", "0–1", "2–3", "4–5"]
    assert [row.split("  ")[0] for row in wide[1].splitlines()[:4]] == [
        "How the run went",
        "steps",
        "loss",
        "rate of Adam",
    ]
    assert len(training.splitlines()) > len(wide[2].splitlines())
    assert sorted(training.split()) == sorted(wide[2].split())


@needs_shapes
@pytest.mark.parametrize("weight", [0.005, 1e-6])
def test_show_words_a_small_share_as_the_table_of_terms_does(cli, weight):
    def faint(m, x, y):
        guess = m.net(x)
        error, spread = (guess - y).square().mean(), guess.abs().mean()
        return error + weight * spread

    captured(Lit(faint), max_steps=2)
    rows = [line.split() for line in cli("show", "lightning_logs").out.splitlines() if line.startswith("share of")]
    assert [row[-2:] for row in rows] == [["over", "99%"], ["under", "1%"]]


def test_render(cli):
    captured(gan())
    assert cli("render", "lightning_logs", "-o", "g.svg", "--loss", "generator", "--depth", "1")[0] == 0
    assert svg_boxes(Path("g.svg").read_bytes())[0].startswith("generator · Sequential")
    assert "choose another: generator" in cli("render", "lightning_logs", "-o", "d.pdf")[2]
    status, _, err = cli("render", "lightning_logs", "-o", "x.svg", "--loss", "actor")
    assert (status, err) == (2, "lightning-graphviz: there is no loss 'actor'; choose one of: critic, generator\n")


def test_diff(cli):
    a, b, c = save_run("a", Stack(2)), save_run("b", Stack(2)), save_run("c", Stack(3))
    assert cli("diff", a, b, "-o", "same.html")[:2] == (0, "The graphs are the same.\n")
    status, out, _ = cli("diff", a, c, "--json", "-o", "diff.png")
    result = json.loads(out)
    assert (status, result["same"], result["ops_added"], result["ops_removed"]) == (1, False, 7, 0)
    assert result["changes"] == [{"kind": "depth", "subject": "layers", "message": "layers: 2 → 3 layers of Block"}]
    assert Path("diff.png").read_bytes().startswith(b"\x89PNG")


def test_runs(cli):
    for number in range(51):
        save_run(f"version_{number}", Stack(3 if number == 2 else 2))
    Path("logs/version_5/checkpoints/graphs/step=0/capture.json").write_text('{"format"')
    status, out, err = cli("runs", "logs", "--json")
    groups = json.loads(out)["groups"]
    assert (status, [len(group["runs"]) for group in groups], groups[1]["runs"]) == (1, [49, 1], ["version_2"])
    assert "passed over version_5: the record is damaged" in err
    assert "read 50 of 51 runs" in err
    assert cli("runs", "logs")[1].endswith("1 run: version_2\n  layers: 2 → 3 layers of Block\n")
    assert cli("runs", "logs/version_1")[0] == 0
    assert cli("runs", "nowhere")[0] == 2


def test_the_public_names():
    assert all(getattr(lightning_graphviz, name).__name__ == name for name in lightning_graphviz.__all__)
    assert not hasattr(lightning_graphviz, "Trainer")


def test_show_tells_each_spike_of_a_capture(cli):
    spikes = Finding("loss-spike", "warning", (), "", step=90), Finding("loss-spike", "note", (), "", step=30)
    replace(captured(Lit()), findings=spikes).save("spikes.json")
    assert [one["step"] for one in json.loads(cli("show", "spikes.json", "--json").out)["findings"]] == [90, 30]


def test_a_notebook_shows_how_the_run_went():
    assert "How the run went" in captured(Lit())._repr_html_()


def test_a_diff_back_in_a_run_calls_no_finding_gone(cli):
    fit(Lit(lambda m, x, y: regress(m, x, y) / (m.global_step != 3)), max_steps=5)
    first, later = sorted(map(str, Path().rglob("capture.json")))
    told = cli("diff", later, first).out
    assert "only at step 3: [non-finite-loss]" in told
    assert "gone" not in told
