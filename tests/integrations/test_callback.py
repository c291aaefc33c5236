"""When the callback captures, what, and where it goes."""

import importlib
import pickle
from pathlib import Path

import fsspec
import pytest
import torch
from helpers import (
    FILES,
    QUIET,
    STEP_0,
    Lit,
    adam,
    captured,
    data,
    files_in,
    fit,
    gan,
    mlp,
    op_names,
    regress,
    scaler_plugin,
    svg_boxes,
    update,
)
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_graphviz import GraphCallback, GraphError, diff, load, trace

TEXTS = ["capture.json", "history.json", "loss.dot", "report.md"]


@pytest.mark.pictures
def test_one_line_writes_the_files_and_says_where(console):
    assert fit(Lit()).warned == []
    assert files_in(STEP_0) == FILES
    assert console == [f"GraphCallback: the graph of step 0 is in {STEP_0}"]
    assert "| net | 49 params | loss | Adam |" in Path(STEP_0, "report.md").read_text()


@pytest.mark.parametrize("accumulate", [1, 3])
def test_the_graph_is_the_users_loss_with_the_users_own_division(accumulate):
    model = Lit(lambda m, x, y: regress(m, x, y) / 2)
    graph = captured(model, accumulate_grad_batches=accumulate).graph()
    assert op_names(graph)[-2:] == ["MseLoss", "Div"]
    assert graph.fingerprint == trace(model.step(model, *next(iter(data()))), model).fingerprint


@pytest.mark.parametrize("enabled", [True, False])
def test_the_scalers_product_is_gone_and_gradients_are_unscaled(enabled):
    model = Lit(lambda m, x, y: regress(m, x, y) * 2)
    step = model.step(model, *next(iter(data())))
    true = torch.autograd.grad(step, model.net[0].weight)[0].norm().item()
    capture = captured(model, plugins=[scaler_plugin(init_scale=64, enabled=enabled)], accumulate_grad_batches=4)
    assert op_names(capture.graph())[-2:] == ["MseLoss", "Mul"]
    assert capture.model.parameters[0].gradient == pytest.approx(true, rel=0.02)


def test_it_waits_for_a_batch_with_a_backward_pass_and_runs_no_extra_forward():
    calls = []
    model = Lit(lambda m, x, y: calls.append(1) or (regress(m, x, y) if m.batch_idx >= 2 else None))
    assert op_names(captured(model, max_steps=4).graph())[-1] == "MseLoss"
    assert len(calls) == 4


def test_resume_and_a_second_fit():
    callback = GraphCallback()
    trainer = fit(Lit(), callback)
    path = trainer.checkpoint_callback.best_model_path
    assert not [key for key in torch.load(path, weights_only=True)["callbacks"] if "Graph" in key]
    assert load(path).step == 0
    fit(Lit(), callback, ckpt_path=path, max_steps=5)
    assert load("lightning_logs/version_1").step == 3
    trainer.fit_loop.epoch_loop.max_steps = 6
    trainer.fit(Lit(), data())
    assert files_in(Path(STEP_0).parent) == ["step=0", "step=3"]


@pytest.mark.parametrize("toggle", [False, True])
@pytest.mark.parametrize("backward", [None, torch.Tensor.backward, torch.autograd.backward])
def test_a_gan_gives_two_named_graphs_also_with_a_raw_backward(backward, toggle):
    capture = captured(gan(backward, toggle), max_steps=4)
    assert [(graph.name, graph.leaves) for graph in capture.graphs] == [
        ("critic", 4),
        ("generator", 4 if toggle else 8),
    ]
    assert op_names(capture.graphs[1])[-3:] == ["Neg", "Softplus", "Mean"]
    assert {"critic.dot", "generator.dot"} < set(files_in(STEP_0))
    assert all(parameter.trainable and parameter.gradient for parameter in capture.model.parameters)


def test_a_raw_backward_through_reentrant_checkpointing_is_not_mistaken_for_the_inner_pass():
    def step(m, x, y):
        loss = F.mse_loss(checkpoint(m.head, m.net(x), use_reentrant=True), y)
        update(m, m.optimizers(), loss, torch.Tensor.backward)

    capture = captured(Lit(step, manual=True, net=mlp(4, 4), head=mlp()))
    assert op_names(capture.graph())[-2:] == ["CheckpointFunction", "MseLoss"]


@pytest.mark.parametrize("manual", [False, True])
def test_lbfgs_reruns_give_one_graph(manual):
    def step(m, x, y):
        def closure():
            m.optimizers().zero_grad()
            m.manual_backward(loss := regress(m, x, y))
            return loss

        m.optimizers().step(closure=closure)

    model = Lit(step if manual else regress, lambda m: torch.optim.LBFGS(m.parameters()), manual)
    assert [graph.name for graph in captured(model).graphs] == ["loss"]


def test_many_backward_passes_are_capped_and_the_capture_says_so():
    def step(m, x, y):
        for _ in range(18):
            update(m, m.optimizers(), regress(m, x, y))

    capture = captured(Lit(step, manual=True), max_steps=1, logger=CSVLogger("logs"))
    assert [graph.name for graph in capture.graphs][-1] == "loss-16"
    assert capture.limits == ("The batch had 2 more backward passes, not captured.",)


def test_it_says_once_why_nothing_was_captured():
    def step(m, x, y):
        torch.autograd.grad(regress(m, x, y), list(m.parameters()))

    (warning,) = fit(Lit(step, manual=True), max_epochs=1).warned
    assert "nothing was captured" in warning


@pytest.mark.parametrize(
    ("options", "dirpath", "folder"),
    [
        (lambda: {"enable_checkpointing": False}, None, "lightning_logs/version_0/graphs"),
        (lambda: {"logger": False}, None, "checkpoints/graphs"),
        (lambda: {"logger": False, "enable_checkpointing": False, "default_root_dir": "root"}, None, "root/graphs"),
        (lambda: {"logger": CSVLogger("csv")}, None, "csv/lightning_logs/version_0/checkpoints/graphs"),
        (lambda: {"callbacks": [ModelCheckpoint("a"), ModelCheckpoint("b", every_n_epochs=2)]}, None, "a/graphs"),
        (dict, Path("my gräphs [1]"), "my gräphs [1]"),
        (lambda: {"fast_dev_run": True}, "given", "given"),
        (lambda: {"barebones": True, "log_every_n_steps": None}, None, "graphs"),
    ],
)
def test_where_it_writes(options, dirpath, folder):
    assert fit(Lit(), GraphCallback(dirpath=dirpath), **options()).warned == []
    assert files_in(f"{folder}/step=0") == TEXTS
    assert load(folder).graph().leaves == 4


def test_fast_dev_run_writes_nothing():
    assert fit(Lit(), fast_dev_run=True).warned == []
    assert files_in(".") == []


@pytest.mark.pictures
def test_a_remote_folder():
    fit(Lit(), callbacks=[ModelCheckpoint("memory://remote")])
    fit(Lit(), GraphCallback(dirpath="memory://remote/graphs"))
    memory = fsspec.filesystem("memory")
    assert all(memory.isfile(f"/remote/graphs/{step}/{name}") for name in FILES for step in ("step=0", "step=0-v1"))
    assert load("memory://remote/graphs/step=0-v1").graph().leaves == 4


def test_another_runs_capture_is_never_overwritten():
    fit(Lit(), GraphCallback(dirpath="out"), callbacks=[GraphCallback(dirpath="out")])
    fit(Lit(net=mlp(4, 1)), GraphCallback(dirpath="out"))
    assert [load(f"out/{name}").graph().leaves for name in files_in("out")] == [4, 4, 2]


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
@pytest.mark.parametrize("how", ["list", "bare", "configure_callbacks", "cli"])
def test_one_import_serves_both_packages(package, how, monkeypatch):
    lightning = importlib.import_module(package)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch):
            return regress(self, *batch)

        def configure_optimizers(self):
            return adam(self)

        def train_dataloader(self):
            return data()

        def configure_callbacks(self):
            return GraphCallback() if how == "configure_callbacks" else []

    if how == "cli":
        Path("config.yaml").write_text(
            "trainer:\n  max_steps: 1\n  callbacks:\n  - class_path: lightning_graphviz.GraphCallback\n"
            "    init_args: {every_n_steps: 5, ignore: [graph-leak], baseline: previous, timeout: 30}\n"
        )
        monkeypatch.setattr("sys.argv", ["train", "fit", "--config", "config.yaml"])
        importlib.import_module(f"{package}.cli").LightningCLI(Model, seed_everything_default=False)
    else:
        callbacks = {"list": [GraphCallback(), GraphCallback(dirpath="second")], "bare": GraphCallback()}.get(how)
        lightning.Trainer(callbacks=callbacks, max_steps=1, **QUIET).fit(Model())
    assert files_in(STEP_0) == TEXTS
    assert b"autograd/report" in next(Path("lightning_logs/version_0").glob("events*")).read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        {"every_n_steps": 0},
        {"every_n_steps": True},
        {"every_n_epochs": 1.5},
        {"dirpath": 3},
        {"baseline": ""},
        {"strict": "yes"},
        {"ignore": ["no-gradients"]},
        {"ignore": "no_gradient"},
        {"ignore": 5},
        {"color": "red"},
        {"max_boxes": -1},
        {"timeout": 0},
    ],
)
def test_wrong_options_are_refused_at_once(options):
    with pytest.raises(GraphError, match=next(iter(options))):
        GraphCallback(**options)


@pytest.mark.pictures
def test_picture_options():
    fit(Lit(net=mlp(4, 4, 4, 1)), GraphCallback(module="net.2"))
    assert len(svg_boxes(Path(STEP_0, "loss.svg").read_bytes())) == 3


def test_it_can_be_pickled_during_a_run():
    callback, copies = GraphCallback(), []
    fit(Lit(lambda m, x, y: copies.append(pickle.dumps(callback)) or regress(m, x, y)), callback)
    fit(Lit(), pickle.loads(copies[0]))
    assert not diff("lightning_logs/version_0", "lightning_logs/version_1")


def unfreezing(when):
    def step(m, x, y):
        m.net[0].requires_grad_(when(m))
        return regress(m, x, y)

    model = Lit(step)
    model.net[0].requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("option", "when", "step"),
    [
        ({"every_n_steps": 2}, lambda m: m.global_step >= 3, 4),
        ({"every_n_epochs": 1}, lambda m: m.current_epoch >= 2, 6),
    ],
)
@pytest.mark.pictures
def test_it_captures_again_and_writes_only_changes(option, when, step, console):
    assert (
        fit(unfreezing(when), GraphCallback(follow=False, **option), max_steps=12, limit_train_batches=3).warned == []
    )
    graphs = Path(STEP_0).parent
    assert files_in(graphs) == ["step=0", f"step={step}"]
    assert files_in(graphs / f"step={step}") == sorted({*FILES, "diff.md", "diff.png", "diff.svg"} - {"history.json"})
    assert sum("net.0: no longer frozen" in line for line in console) == 1
    assert load(next(graphs.parent.glob("*.ckpt"))).step == step


def test_a_discriminator_that_starts_late():
    capture = captured(gan(critic_steps=3), options={"every_n_steps": 1}, max_steps=4)
    assert [change.message for change in diff(capture, f"{STEP_0[:-1]}2").changes] == ["generator: this loss is new"]


@pytest.mark.pictures
def test_baseline_previous(console):
    fit(Lit(), GraphCallback(baseline="previous", strict=True))
    assert "no earlier run" in console[0]
    fit(Lit(net=mlp(4, 9, 1)), False, logger=TensorBoardLogger(".", version=9))
    fit(Lit(), GraphCallback(baseline="previous", strict=True))
    assert any("version_0" in line and "The graphs are the same" in line for line in console)
    trainer = fit(Lit(lambda m, x, y: regress(m, x, y).sqrt()), GraphCallback(baseline="previous"))
    folder = Path(trainer.log_dir)
    assert "version_10" in console[-2]
    assert "loss: Sqrt added" in console[-2]
    assert "loss: Sqrt added" in (folder / "checkpoints/graphs/step=0/diff.md").read_text()
    assert b"autograd/diff/picture" in next(folder.glob("events*")).read_bytes()


@pytest.mark.pictures
def test_a_strict_baseline_stops_the_run_and_leaves_the_diff():
    captured(Lit()).save("pinned.json")
    model = Lit(net=mlp(4, 9, 1))
    with pytest.raises(GraphError, match=r"shape \(8, 4\) → \(9, 4\)"):
        fit(model, GraphCallback(baseline="pinned.json", strict=True, dirpath="out"))
    assert model.batch_idx == 0
    assert "diff.png" in files_in("out/step=0")


def test_a_missing_baseline_costs_one_warning_and_not_the_capture():
    (warning,) = fit(Lit(), GraphCallback(baseline="nowhere")).warned
    assert "cannot load nowhere" in warning
    assert files_in(STEP_0) == TEXTS
