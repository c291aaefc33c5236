"""Two real processes on gloo, over loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from helpers import Lit, captured, data, files_in, mlp, op_names, recorded
from pytorch_lightning.strategies import SingleDeviceStrategy
from two_ranks import Model

from lightning_graphviz import GraphCallback, load
from lightning_graphviz.cli import main

HAS_FSDP2 = hasattr(pl.strategies, "ModelParallelStrategy")


def launch(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    env["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    command = [sys.executable, str(Path(__file__).with_name("two_ranks.py")), *arguments]
    return subprocess.run(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=240)


@pytest.mark.parametrize(
    "strategy",
    [
        "ddp",
        "ddp_spawn",
        "ddp_find_unused_parameters_true",
        pytest.param("fsdp2", marks=pytest.mark.skipif(not HAS_FSDP2, reason="this Lightning has no FSDP2")),
    ],
)
def test_a_strategy_gives_the_one_process_graph_and_the_same_weights(strategy, capsys):
    result = launch(strategy, "with", "without", *["odd"] * (strategy != "ddp_spawn"))
    assert result.returncode == 0, result.stdout
    assert "GraphWarning" not in result.stdout
    assert all(Path(f"with-{rank}.json").read_text() == Path(f"without-{rank}.json").read_text() for rank in (0, 1))
    capture, alone = load("logs/with"), captured(Model("alone"))
    assert len(list(Path("logs/with").rglob("loss.png"))) == 1
    assert (capture.fingerprint, capture.findings) == (alone.fingerprint, ())
    assert (op_names(capture.graph()), capture.graph().calls) == (op_names(alone.graph()), alone.graph().calls)
    assert all(parameter.gradient is not None for parameter in capture.model.parameters)
    if strategy != "ddp_spawn":
        assert files_in("logs/odd/version_0/graphs") == ["rank=1", "step=0"]
        capsys.readouterr()
        assert main(["runs", "logs/odd", "--json"]) == 1
        odd = json.loads(capsys.readouterr().out)["groups"][1]
        assert (odd["runs"], odd["diff"]["changes"][0]["message"]) == (["version_0 rank 1"], "loss: Sqrt added")


def test_unused_parameters_are_named_before_ddps_own_error():
    result = launch("ddp", "unused")
    assert result.returncode != 0
    assert (
        0
        < result.stdout.index("[no-gradient] spare gets no gradient: it never ran")
        < result.stdout.index("RuntimeError")
    )
    assert load("logs/unused").warnings[0].subjects == ("spare",)


def test_strict_stops_every_rank():
    recorded(mlp(), torch.ones(1, 4)).save("pinned.json")
    assert launch("ddp", "strict").returncode != 0
    assert all("strict=True" in Path(f"error-{rank}.txt").read_text() for rank in (0, 1))


@pytest.mark.parametrize("name", ["FSDPStrategy", "DeepSpeedStrategy"])
def test_where_gradients_cannot_be_seen_the_findings_are_silent_and_the_report_says_why(name):
    """Neither runs on a CPU, so a strategy of that name stands in."""
    strategy = type(name, (SingleDeviceStrategy,), {})()
    model = Lit(net=mlp(), spare=mlp(), optimizers=lambda m: torch.optim.SGD([torch.nn.Parameter(torch.ones(9))], 0.1))
    pl.Trainer(strategy=strategy, callbacks=[GraphCallback(strict=True)], max_steps=2).fit(model, data())
    assert load("lightning_logs").findings == ()
    assert "findings about gradients, optimizers and ownership are off" in next(Path().rglob("report.md")).read_text()
