"""Other loggers and S3, each with its real client and no network."""

import os
import random
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
from helpers import FILES, Lit, files_in, fit, in_child, limit_file_size, logging_step, mlp
from msgspec.structs import replace
from pytorch_lightning.loggers import CSVLogger, MLFlowLogger, TensorBoardLogger, WandbLogger
from torch import nn

from lightning_graphviz import GraphCallback, diff, load
from lightning_graphviz.outputs import loggers
from lightning_graphviz.storage.files import Place
from lightning_graphviz.storage.runs import claim
from lightning_graphviz.values.history import History

SENT = [name for name in FILES if name != "history.json"]


def client(name):
    return __import__(name) if os.environ.get("CI") else pytest.importorskip(name)


def faulty():
    return Lit(net=mlp(), spare=mlp())


@pytest.fixture
def wandb(monkeypatch, tmp_path):
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "SILENT": "true",
        "CONFIG_DIR": tmp_path,
        "CACHE_DIR": tmp_path,
        "DATA_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    return client("wandb")


@pytest.mark.pictures
def test_weights_and_biases(wandb):
    logger = WandbLogger(offline=True)
    run, state = logger.experiment, random.getstate()
    try:
        assert len(fit(faulty(), GraphCallback(dirpath="out"), logger=logger).warned) == 1
        assert run.summary["graph_warnings"] == 1
        assert random.getstate() == state
        assert run.config["graph_fingerprint"] == load("out").fingerprint
        home = Path(run.dir)
    finally:
        wandb.finish()
        wandb.teardown()
    assert files_in(home / "graphs/step=0") == SENT
    assert load(home / "graphs").warnings[0].code == "no-gradient"
    assert list(home.glob("media/images/autograd/loss*.png"))


@pytest.fixture
def mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return client("mlflow")


@pytest.mark.pictures
def test_mlflow(mlflow, tmp_path, monkeypatch):
    monkeypatch.setattr(loggers, "SECONDS_FOR_A_SERVICE", 120)
    logger = MLFlowLogger(save_dir=str(tmp_path / "mlruns"))
    run, state = logger.run_id, random.getstate()
    assert len(fit(faulty(), GraphCallback(dirpath="out"), logger=logger).warned) == 1
    assert random.getstate() == state
    tags = logger.experiment.get_run(run).data.tags
    assert (tags["graph_fingerprint"], tags["graph_warnings"]) == (load("out").fingerprint, "1")
    folder = logger.experiment.download_artifacts(run, "graphs/step=0")
    assert files_in(folder) == SENT
    assert load(folder) == replace(load("out"), history=History())  # a service gets the captures, and not the history


@contextmanager
def logger_whose_store_is_down(monkeypatch, *, hangs):
    asked, release = threading.Event(), threading.Event()

    class Down(BaseHTTPRequestHandler):
        def do_PUT(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            asked.set()
            if hangs:
                release.wait(120)
            self.send_error(503)

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Down) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        store = f"http://127.0.0.1:{server.server_port}/store"
        logger = MLFlowLogger(save_dir=os.path.abspath("mlruns"), artifact_location=store)
        assert logger.run_id
        state = random.getstate()
        try:
            yield logger
            assert asked.wait(120)
        finally:
            release.set()
            server.shutdown()
    assert (files_in("out/step=0"), random.getstate()) == (FILES, state)


@pytest.mark.pictures
def test_an_artifact_store_that_is_down_costs_no_file_and_no_random_number(mlflow, monkeypatch):
    monkeypatch.setattr(loggers, "SECONDS_FOR_A_SERVICE", 120)
    with logger_whose_store_is_down(monkeypatch, hangs=False) as logger:
        (warning,) = fit(Lit(), GraphCallback(dirpath="out"), logger=logger).warned
    assert "could not be sent to MLflow" in warning


@pytest.mark.pictures
def test_a_slow_artifact_store_neither_holds_up_nor_ends_a_strict_run(mlflow, monkeypatch, console):
    assert loggers.MLflowSink("", "").patience < 10
    monkeypatch.setattr(loggers, "SECONDS_FOR_A_SERVICE", 0.1)
    with logger_whose_store_is_down(monkeypatch, hangs=True) as logger:
        trainer = fit(Lit(), GraphCallback(dirpath="out", strict=True), logger=logger, max_steps=12)
    assert (trainer.global_step, trainer.warned) == (12, [])
    assert sum("upload goes on in the background" in line for line in console) == 1


def test_a_limit_on_file_size_leaves_the_users_metrics_whole(wandb, mlflow, tmp_path):
    def train():
        every = [WandbLogger(offline=True), MLFlowLogger(save_dir=str(tmp_path / "mlruns")), CSVLogger("csv")]
        run = every[0].experiment
        limit_file_size(20_000)
        model = Lit(logging_step, net=nn.Sequential(*(nn.Linear(4, 4) for _ in range(80)), mlp()))
        try:
            warned = fit(model, logger=every, max_steps=10, enable_checkpointing=False).warned
            history = every[1].experiment.get_metric_history(every[1].run_id, "index")
            return len(warned), run.summary["index"], len(history)
        finally:
            wandb.finish()
            wandb.teardown()

    assert in_child(train) == (1, 9, 10)
    assert len(Path("csv/lightning_logs/version_0/metrics.csv").read_text().splitlines()) == 11


@pytest.mark.pictures
def test_every_tensorboard_logger_gets_the_graph():
    fit(Lit(), logger=[CSVLogger("csv"), TensorBoardLogger("a"), TensorBoardLogger("b", sub_dir="below")])
    assert all(b"autograd/loss/picture" in next(Path(name).rglob("events*")).read_bytes() for name in "ab")
    assert load("csv").graph().leaves == 4


def test_no_client_is_imported_unless_it_is_in_use():
    code = "import sys, lightning_graphviz.outputs.loggers; assert not {'wandb', 'mlflow', 's3fs'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.pictures
def test_s3(monkeypatch):
    client("s3fs"), client("moto")
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    options = {"endpoint_url": f"http://127.0.0.1:{server.get_host_and_port()[1]}", "key": "test", "secret": "test"}
    monkeypatch.setitem(fsspec.config.conf, "s3", options)
    try:
        s3 = fsspec.filesystem("s3")
        s3.mkdir("bucket")
        for _ in range(2):
            assert fit(Lit(), GraphCallback(dirpath="s3://bucket/my run", baseline="previous")).warned == []
        assert set(FILES) <= {path.rpartition("/")[2] for path in s3.find("bucket/my run/step=0")}
        assert s3.exists("bucket/my run/step=0-v1/diff.md")
        assert not diff("s3://bucket/my run/step=0", "s3://bucket/my run/step=0-v1/loss.png")
        assert claim(Place("s3://bucket/my run"), 0, 0)[1] == 2
    finally:
        server.stop()
