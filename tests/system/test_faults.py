"""Broken Graphviz, broken disks, signals and races."""

import errno
import gc
import io
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from fsspec.implementations.local import LocalFileSystem
from helpers import FILES, STEP_0, Lit, data, files_in, fit, gan, mlp, recorded, regress
from PIL import Image

from lightning_graphviz import GraphCallback, GraphError, load, watch
from lightning_graphviz.monitor import publisher
from lightning_graphviz.picture import engine
from lightning_graphviz.storage.files import Place
from lightning_graphviz.storage.load import open_run
from lightning_graphviz.storage.runs import claim

pytestmark = pytest.mark.pictures

BAD_DOTS = {
    "missing": None,
    "failing": "echo 'Format: png not recognized' >&2; exit 1",
    "silent": "exit 0",
    "crashing": "kill -SEGV $$",
    "hanging": "/bin/sleep 60 & echo $! >> PIDS; wait",
}
COMPLAINTS = {
    "missing": "Graphviz was not found",
    "failing": "png not recognized",
    "silent": "no picture came out",
    "crashing": "status -11",
    "hanging": "did not finish in 1 s",
}


def install_dot(script, monkeypatch):
    Path("bin").mkdir()
    if script:
        script = script.replace("PIDS", str(Path.cwd() / "pids"))
        Path("bin/dot").write_text(f"#!/bin/sh\necho >> {Path.cwd()}/calls\n{script}\n")
        Path("bin/dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd() / "bin"))


def calls_of_dot():
    return Path("calls").read_text().count("\n") if Path("calls").exists() else 0


def is_running(pid):
    state = subprocess.run(["/bin/ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def no_orphans():
    pids = Path("pids").read_text().split() if Path("pids").exists() else []
    return not any(map(is_running, pids))


@pytest.mark.parametrize("kind", BAD_DOTS)
def test_the_wheel_stands_in_for_a_bad_dot(kind, monkeypatch):
    install_dot(BAD_DOTS[kind], monkeypatch)
    assert fit(Lit(), GraphCallback(timeout=3)).warned == []
    assert files_in(STEP_0) == FILES
    assert calls_of_dot() == (kind != "missing")  # it is tried, but not twice
    wait_for(no_orphans)


@pytest.mark.parametrize("kind", BAD_DOTS)
def test_without_an_engine_the_record_and_dot_still_land(kind, monkeypatch):
    install_dot(BAD_DOTS[kind], monkeypatch)
    monkeypatch.setattr(engine, "find_spec", lambda name: None)
    (warning,) = fit(gan(), GraphCallback(timeout=1)).warned
    assert "apt-get install graphviz" in warning
    assert COMPLAINTS[kind] in warning
    assert files_in(STEP_0) == ["capture.json", "critic.dot", "generator.dot", "history.json", "report.md"]
    with pytest.raises(GraphError, match="no picture"):
        fit(Lit(), GraphCallback(timeout=1, strict=True))
    wait_for(no_orphans)


def test_training_does_not_wait_for_the_layout(monkeypatch, dot):
    install_dot(f'while [ ! -e {Path.cwd()}/trained ]; do /bin/sleep 0.05; done; exec {dot} "$@"', monkeypatch)
    monkeypatch.setattr(engine, "find_spec", lambda name: None)
    model = Lit(lambda m, x, y: (m.batch_idx == 9 and Path("trained").touch()) or regress(m, x, y))
    assert fit(model, max_steps=10).warned == []
    assert calls_of_dot()
    assert files_in(STEP_0) == FILES


def test_all_is_flushed_when_training_fails():
    with pytest.raises(ZeroDivisionError):
        fit(Lit(lambda m, x, y: regress(m, x, y) + 1 / (1 - m.batch_idx)))
    assert files_in(STEP_0) == FILES


@pytest.mark.parametrize("use", ["dot", "pygraphviz"])
def test_letters_are_legible_without_system_fonts(use, monkeypatch, dot):
    monkeypatch.setattr(engine, "_FONT_FOLDERS", [])
    if use == "pygraphviz":
        monkeypatch.setenv("PATH", "")

    def ink(text):
        png = engine.Engine().render(f'digraph {{ a [shape=plain fontname=Roboto label="{text}"] }}', ["png"])["png"]
        return sum(Image.open(io.BytesIO(png)).convert("L").histogram()[:160])

    assert ink("WWWW") > 4 * ink("....") > 0  # empty boxes would all have the same ink


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk(code, monkeypatch):
    def pipe_file(self, path, value, **_):
        if code == errno.ENOSPC:
            Path(path).write_bytes(value[:10])
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(LocalFileSystem, "pipe_file", pipe_file)
    trainer = fit(Lit())
    assert trainer.warned == [f"OSError: [Errno {code}] {os.strerror(code)}. Training is not affected."]
    assert (trainer.global_step, files_in(STEP_0)) == (3, [])
    assert b"autograd/loss/picture" in next(Path(trainer.log_dir).glob("events*")).read_bytes()


X = torch.ones(2, 4)


def test_a_file_in_place_of_the_folder():
    Path("out").write_text("mine")
    (warning,) = fit(Lit(), GraphCallback(dirpath="out")).warned
    assert "out is a file, not a folder" in warning
    assert Path("out").read_text() == "mine"


def test_a_disk_that_hangs_is_given_up(monkeypatch):
    release = threading.Event()
    monkeypatch.setattr(Place, "patience", 0.2)
    monkeypatch.setattr(Place, "write", lambda *_: release.wait())
    try:
        (warning,) = fit(Lit()).warned
    finally:
        release.set()
    assert "made no progress for 0.2 s" in warning


@pytest.mark.parametrize("folder", ["out", "memory://raced"])
def test_of_many_that_race_for_a_folder_each_gets_its_own(folder):
    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(lambda _: claim(Place(folder), 0, 0)[0].path, range(40)))
    assert len(set(folders)) == 40


def test_a_failed_save_keeps_the_old_file(monkeypatch):
    Path("graph.svg").write_text("old")
    install_dot(None, monkeypatch)
    monkeypatch.setattr(engine, "find_spec", lambda name: None)
    with pytest.raises(GraphError, match="Graphviz was not found"):
        recorded(mlp(), torch.ones(1, 4)).save("graph.svg")
    assert Path("graph.svg").read_text() == "old"


def train_for_ever(during):
    def step(m, x, y):
        loss = regress(m, x, y)
        if during == "capture":
            loss.register_hook(lambda _: Path("pids").touch() or time.sleep(1))
        return loss

    signal.signal(signal.SIGINT, signal.default_int_handler)
    fit(Lit(step), GraphCallback(timeout=3), max_steps=-1, max_epochs=-1, enable_checkpointing=False)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
@pytest.mark.parametrize("during", ["capture", "layout"])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_leaves_no_broken_file_and_no_orphan(name, during, monkeypatch):
    install_dot("echo $$ >> PIDS; exec /bin/sleep 600" if during == "layout" else None, monkeypatch)
    process = multiprocessing.get_context("fork").Process(target=train_for_ever, args=[during])
    process.start()
    try:
        wait_for(Path("pids").exists)
        os.kill(process.pid, getattr(signal, name))
        wait_for(lambda: not process.is_alive())
    finally:
        process.kill()
    wait_for(no_orphans)
    folder = Path("lightning_logs/version_0/graphs/step=0")
    if name != "SIGKILL":
        assert set(files_in(folder)) | {"history.json"} == set(FILES)  # one that ends in its first pass has none
    elif during == "layout":
        assert files_in(folder) == ["capture.json", "loss.dot", "report.md"]
    assert (name, during) == ("SIGKILL", "capture") or load(folder).graph().leaves == 4


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_warning_that_was_shown_is_on_disk_with_the_history_up_to_it(name):
    def train():
        warnings.simplefilter("always")
        warnings.showwarning = lambda *_: os.kill(os.getpid(), getattr(signal, name))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with watch(net := mlp(), optimizer := torch.optim.Adam(net.parameters())):
            for step in range(100):
                optimizer.zero_grad()
                net(X * (torch.nan if step == 58 else 1)).sum().backward()
                optimizer.step()

    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    process.join(120)
    run = open_run("runs").run
    assert process.exitcode == -getattr(signal, name)
    assert (run.captures[-1].warnings[0].code, run.history.spans[-1].last) == ("non-finite-loss", 58)


def test_a_forked_child_that_exits_neither_waits_nor_writes(monkeypatch):
    writing, release, write = threading.Event(), threading.Event(), Place.write
    monkeypatch.setattr(Place, "write", lambda *arguments: (writing.set(), release.wait(), write(*arguments)))
    child = None
    try:
        with watch(net := mlp(), optimizer := torch.optim.Adam(net.parameters())):
            net(X).sum().backward()
            optimizer.step()
            net(X).sum().backward()
            assert writing.wait(60)
            if (child := os.fork()) == 0:
                signal.alarm(20)
                sys.exit()
            status = os.waitpid(child, 0)[1]
            release.set()
    finally:
        if child == 0:
            os._exit(0)
    assert (status, files_in("runs/graphs")) == (0, ["step=0"])


def test_capturing_on_each_step_keeps_memory_flat():
    sizes = {}

    class Gauge(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 500:
                tracemalloc.start()
            if trainer.global_step in (300, 550, 650):
                gc.collect()
                sys._clear_type_cache()  # it keeps up to 4,096 of the names that torch makes to look ops up
                sizes[trainer.global_step] = len(gc.get_objects()), tracemalloc.get_traced_memory()[0]

    try:
        options = {"logger": False, "enable_checkpointing": False, "loader": data(1, 650), "max_steps": 650}
        assert fit(Lit(), GraphCallback(every_n_steps=1), callbacks=[Gauge()], **options).warned == []
    finally:
        tracemalloc.stop()
    assert sizes[650][0] - sizes[300][0] < 100
    assert sizes[650][1] - sizes[550][1] < 100_000  # 25 spans of history, and what Python keeps of freed frames
    assert files_in("graphs") == ["step=0"]


def test_a_graph_that_changes_on_each_step_keeps_the_backlog_bounded(monkeypatch, dot):
    install_dot(f'while [ ! -e {Path.cwd()}/trained ]; do /bin/sleep 0.05; done; exec {dot} "$@"', monkeypatch)
    callback, backlog, workers = GraphCallback(every_n_steps=1, dirpath="out", timeout=60), [], []

    class Watched(publisher.Worker):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            workers.append(self)

    monkeypatch.setattr(publisher, "Worker", Watched)

    def step(m, x, y):
        backlog.append([worker.backlog for worker in workers])
        if m.batch_idx == 30:
            Path("trained").touch()
        return (regress(m, x, y) + 1) ** (1 + m.batch_idx / 100)

    (warning,) = fit(Lit(step), callback, max_steps=32, loader=data(1), logger=False).warned
    assert "faster than they can be drawn" in warning
    records, pictures = zip(*filter(None, backlog))
    assert max(records) <= publisher.MOST_RECORDS
    assert 0 < max(pictures) <= publisher.MOST_PICTURES + 1
    assert len(list(Path("out").glob("*/capture.json"))) == 32
    assert Path("out/step=0/loss.png").exists()
    assert Path("out/step=31/loss.png").exists()
