import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import Lit, Stack, captured, gan, mlp, recorded, svg_boxes

import lightning_graphviz
from lightning_graphviz.cli import main


def save_run(name, model):
    recorded(model, torch.ones(2, 4)).save(f"logs/{name}/checkpoints/graphs/step=0/capture.json")
    return f"logs/{name}"


def run(capsys, *argv):
    return main(argv), *capsys.readouterr()


def test_show(capsys):
    capture = captured(Lit(net=mlp(), spare=mlp()))
    capsys.readouterr()
    status, out, _ = run(capsys, "show", "lightning_logs", "--json")
    shown = json.loads(out)
    assert (status, shown["fingerprint"]) == (0, capture.fingerprint)
    assert [(g["name"], g["ops"], g["leaves"]) for g in shown["graphs"]] == [("loss", 6, 4)]
    assert [(f["code"], f["severity"], f["subjects"]) for f in shown["findings"]] == [
        ("no-gradient", "warning", ["spare"])
    ]
    assert "spare    49 params  none        none (held by Adam)" in run(capsys, "show", "lightning_logs")[1]


def test_render(capsys):
    captured(gan())
    assert run(capsys, "render", "lightning_logs", "-o", "g.svg", "--loss", "generator", "--depth", "1")[0] == 0
    assert svg_boxes(Path("g.svg").read_bytes())[0].startswith("generator · Sequential")
    assert "choose another: generator" in run(capsys, "render", "lightning_logs", "-o", "d.pdf")[2]
    status, _, err = run(capsys, "render", "lightning_logs", "-o", "x.svg", "--loss", "actor")
    assert (status, err) == (2, "lightning-graphviz: there is no loss 'actor'; choose one of: critic, generator\n")


def test_diff(capsys):
    a, b, c = save_run("a", Stack(2)), save_run("b", Stack(2)), save_run("c", Stack(3))
    assert run(capsys, "diff", a, b, "-o", "same.html")[:2] == (0, "The graphs are the same.\n")
    status, out, _ = run(capsys, "diff", a, c, "--json", "-o", "diff.png")
    result = json.loads(out)
    assert (status, result["same"], result["ops_added"], result["ops_removed"]) == (1, False, 7, 0)
    assert result["changes"] == [{"kind": "depth", "subject": "layers", "message": "layers: 2 → 3 layers of Block"}]
    assert Path("diff.png").read_bytes().startswith(b"\x89PNG")


def test_colour_only_on_a_terminal():
    command = [sys.executable, "-m", "lightning_graphviz", "diff", save_run("a", Stack(2)), save_run("b", Stack(3))]
    env = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    assert b"\033" not in subprocess.run(command, capture_output=True, env=env).stdout
    assert b"\\u2192" in subprocess.run(command, capture_output=True, env={**env, "PYTHONIOENCODING": "ascii"}).stdout
    ours, theirs = pty.openpty()
    assert subprocess.run(command, stdout=theirs, env=env).returncode == 1
    os.close(theirs)
    assert b"\033[1m1 change" in os.read(ours, 1000)


def test_runs(capsys):
    for number in range(51):
        save_run(f"version_{number}", Stack(3 if number == 2 else 2))
    Path("logs/version_5/checkpoints/graphs/step=0/capture.json").write_text('{"format"')
    status, out, err = run(capsys, "runs", "logs", "--json")
    groups = json.loads(out)["groups"]
    assert (status, [len(group["runs"]) for group in groups], groups[1]["runs"]) == (1, [49, 1], ["version_2"])
    assert "passed over version_5: the record is damaged" in err
    assert "read 50 of 51 runs" in err
    assert run(capsys, "runs", "logs")[1].endswith("1 run: version_2\n  layers: 2 → 3 layers of Block\n")
    assert run(capsys, "runs", "logs/version_1")[0] == 0
    assert run(capsys, "runs", "nowhere")[0] == 2


@pytest.mark.parametrize(
    "code",
    [
        "from lightning_graphviz.cli import main; main(['diff', 'logs', 'logs', '-o', 'a.svg'])",
        "import lightning_graphviz.outputs.tensorboard.source, lightning_graphviz.outputs.page.serve",
    ],
)
def test_reading_needs_no_torch(code):
    save_run("a", mlp())
    check = "; import sys; assert not {'torch', 'pytorch_lightning', 'lightning'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code + check], check=True)


def test_the_plugin_imports_nothing_until_it_is_used():
    code = "import sys, tensorboard.plugins.base_plugin; before = set(sys.modules); "
    code += "import lightning_graphviz.outputs.tensorboard.plugin; print(*set(sys.modules) - before)"
    added = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split()
    assert sorted(name for name in added if name.partition(".")[0] not in sys.stdlib_module_names) == [
        "lightning_graphviz",
        "lightning_graphviz.outputs",
        "lightning_graphviz.outputs.tensorboard",
        "lightning_graphviz.outputs.tensorboard.plugin",
        "lightning_graphviz.values",
        "lightning_graphviz.values.showable",
    ]


def test_the_public_names():
    assert all(getattr(lightning_graphviz, name).__name__ == name for name in lightning_graphviz.__all__)
    assert not hasattr(lightning_graphviz, "Trainer")
