"""Runs: their identity, resumes, several in one folder, and damaged files."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from helpers import DATA, Lit, data, files_in, fit, mlp, regress
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from lightning_graphviz import GraphCallback, GraphWarning, diff, load
from lightning_graphviz.values.history import History, Return, Span, joined_history

OLD = DATA / "release-1" / "runs"


@pytest.fixture
def show(cli):
    return lambda path: cli("show", path, "--json").json


@pytest.fixture
def listed(cli):
    return lambda path: json.loads(cli("runs", path, "--json").out)["runs"]


def steps_of(shown):
    return [span["first"] for span in shown["history"]["spans"]]


def nan_at(step):
    return Lit(lambda m, x, y: (regress(m, x, y) - 100 * (m.global_step == step)).log())


def spare():
    return Lit(net=mlp(), spare=mlp())


def train(model, folder="c", callback=None, **options):
    """With its graphs and its checkpoints in one folder. The path of its last checkpoint."""
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)
    fit(model, callback, callbacks=[saver], logger=False, **options)
    return saver.best_model_path


def version(model, **options):
    """In a new `version_N`. The path of its checkpoint."""
    return fit(model, **options).checkpoint_callback.best_model_path


def as_released(folder):
    """Takes the identity out of a folder's records."""
    for path in Path(folder).rglob("capture.json"):
        record = json.loads(path.read_bytes())
        del record["fit"], record["capture"]["run"]
        path.write_text(json.dumps(record))


# Identity


def test_runs_of_one_seed_differ_by_their_identity_and_not_to_diff():
    captures = []
    for folder in "ab":
        random.seed(0)
        torch.manual_seed(0)
        state = random.getstate()
        checkpoint = train(nan_at(1), folder, callback := GraphCallback())
        assert random.getstate() == state
        assert load(folder).run == load(f"{folder}/graphs/step=1").run == callback.capture.run
        assert callback.capture.run.encode() not in Path(checkpoint).read_bytes()
        captures.append(load(folder))
    a, b = captures
    assert a.run != b.run
    assert (a.fingerprint, diff(a, b, settings=True).same) == (b.fingerprint, True)


# Resumes


def test_a_run_that_is_resumed_twice_from_one_checkpoint(show, listed):
    checkpoint = train(Lit())
    train(Lit(), ckpt_path=checkpoint, max_steps=9)
    train(Lit(), ckpt_path=checkpoint, max_steps=6)
    assert list(listed("c")) == ["c"]
    for path in ("c", checkpoint, "c/graphs/step=3", "c/graphs/step=3-v1/report.md"):
        assert (show(path)["captures"], steps_of(show(path))) == ([0, 3, 3], list(range(6)))


def test_a_resume_from_further_back_replaces_the_history_and_keeps_the_findings(show):
    train(Lit())
    train(nan_at(4), ckpt_path="c/step=3.ckpt", max_steps=6)
    train(Lit(), ckpt_path="c/step=2.ckpt", max_steps=5)
    shown = show("c")
    assert (shown["captures"], steps_of(shown)) == ([0, 3, 4, 2], list(range(5)))
    assert "non-finite" not in json.dumps(shown["history"])
    assert ("non-finite-loss", 4) in [(finding["code"], finding["step"]) for finding in shown["findings"]]


def test_a_resume_into_a_new_version_is_found_from_either_folder(cli, show, listed):
    checkpoint = version(Lit())
    version(spare())
    version(nan_at(4), ckpt_path=checkpoint, max_steps=6)
    assert {name: run["resumed_in"] for name, run in listed("lightning_logs").items()} == {
        "version_0": ["version_2"],
        "version_1": [],
    }
    assert "1 run, 1 warning: version_0" in cli("runs", "lightning_logs").out
    for name, step in (("version_0", 0), ("version_2", 3), ("", 0)):
        shown = show(f"lightning_logs/{name}")
        assert (shown["step"], shown["captures"], steps_of(shown)) == (step, [0, 3, 4], list(range(6)))
    assert cli("check", "lightning_logs/version_0", "lightning_logs/version_2").out.count("[non-finite-loss]") == 1


def test_a_resume_joins_the_run_that_wrote_its_checkpoint():
    first, second, _ = (train(Lit()) for _ in range(3))
    for checkpoint in (second, first):
        train(Lit(), ckpt_path=checkpoint, max_steps=4)
    assert load("c/graphs/step=3").run == load("c/graphs/step=0").run == load(first).run
    assert load("c/graphs/step=3-v1").run == load("c/graphs/step=0-v1").run == load(second).run
    assert load(first).run != load(second).run


@pytest.mark.parametrize(
    "other", [lambda: mlp(4, 5, 1), lambda: nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))]
)
@pytest.mark.parametrize("is_released", [False, True])
def test_a_resume_never_joins_another_models_run(other, is_released, show, listed):
    train(Lit(net=other()))
    if is_released:
        as_released("c")
    checkpoint = train(Lit(), "elsewhere", callback=False)
    for steps in (5, 6):
        train(Lit(), ckpt_path=checkpoint, max_steps=steps)
    assert list(listed("c")) == ["c", "c -v1"]
    assert (show("c/graphs/step=0")["captures"], show("c")["captures"]) == ([0], [3, 3])


def test_a_run_that_began_after_the_checkpoint_was_written_is_not_resumed(listed):
    checkpoint = train(Lit(), "elsewhere", callback=False)
    train(Lit())
    train(Lit(), ckpt_path=checkpoint, max_steps=5)
    assert list(listed("c")) == ["c", "c -v1"]


def test_a_second_fit_of_a_trainer_goes_on_with_the_run_that_had_its_graph(show):
    options = {"logger": False, "enable_checkpointing": False}
    trainer = fit(model := Lit(), **options)
    fit(Lit(lambda m, x, y: regress(m, x, y).sqrt()), **options)
    trainer.fit_loop.epoch_loop.max_steps = 5
    trainer.fit(model, data())
    assert files_in("graphs") == ["step=0", "step=0-v1", "step=3"]
    assert show("graphs")["captures"] == [0, 3]


def test_a_resume_on_a_remote_file_system(show, tmp_path):
    folder = f"memory://{tmp_path.name}"
    train(Lit(), folder, ckpt_path=train(Lit(), folder), max_steps=5)
    assert steps_of(show(folder)) == list(range(5))


def test_a_store_that_fails_in_the_search_costs_only_the_joining(monkeypatch, tmp_path):
    def refuse(*_):
        raise RuntimeError("no such request")

    checkpoint = train(Lit(), f"memory://{tmp_path.name}")
    monkeypatch.setattr("fsspec.implementations.memory.MemoryFileSystem.modified", refuse)
    (warning,) = fit(Lit(), ckpt_path=checkpoint, max_steps=5).warned
    assert ("no such request" in warning, load("lightning_logs").step) == (True, 3)


def test_histories_are_joined_by_module_and_cut_where_the_later_begins():
    first = History(
        ("a", "b"), (Span(0, 3, (1, 2)), Span(4, 7, (3, 4)), Span(8, 9, (5, 6))), (Return(2, 0), Return(6, 0))
    )
    second = History(("c", "a"), (Span(6, 6, (7, 8)),))
    # The span from 4 to 7 goes, as its figures may be of steps that were rolled back.
    spans = (Span(0, 3, (1, 2, None)), Span(6, 6, (8, None, 7)))
    assert joined_history([first, History(), second]) == History(("a", "b", "c"), spans, (Return(2, 0),))


# Several runs


def test_runs_that_share_a_folder_mean_the_latest(cli, show, console):
    train(spare())
    train(nan_at(1))
    for path in ("c", "c/graphs/step=0-v1", "c/graphs/step=0-v1/loss.dot", "c/graphs/step=0-v1/capture.json"):
        status, out, _ = cli("check", path)
        assert (status, "c -v1" in out, "[non-finite-loss]" in out, "[no-gradient]" in out) == (1, True, True, False)
    note = "run c -v1, the latest of 2 in c"
    assert cli("show", "c").out.splitlines()[0] == show("c")["run"]["note"] == note
    assert cli("diff", "c", "c/graphs/step=0-v1") == (0, "The graphs are the same.\n", f"{note}\n")
    assert cli("render", "c", "-o", "latest.json").err == f"{note}\n"
    with pytest.warns(GraphWarning, match=note):
        assert load("c") == load("c/graphs/step=0-v1") == load("latest.json")
    train(nan_at(None), "d", GraphCallback(baseline="c", strict=True))
    assert any(note in line for line in console)


def test_the_latest_goes_by_time_and_not_by_name(show):
    for name in "bca":
        train(Lit(), f"sweep/{name}")
    shutil.copytree("sweep", "copy", copy_function=shutil.copy)
    assert show("copy")["run"]["name"] == "copy/a"


def test_check_reads_each_run_of_a_sweep_and_each_path(cli):
    for name, model in (("a", spare()), ("b", spare()), ("b", Lit()), ("c", Lit())):
        train(model, f"sweep/{name}")
    status, out, _ = cli("check", "sweep")
    headings = [line for line in out.splitlines() if line.startswith("run ")]
    assert headings == ["run sweep/a", "run sweep/b -v1, the latest of 2 in sweep/b", "run sweep/c"]
    assert (status, out.count("[no-gradient]"), out.count("No warnings.")) == (1, 1, 2)
    assert cli("check", "sweep/b", "sweep/c").status == 0
    assert cli("check", "gone", "sweep/c").status == 2
    status, out, err = cli("check", "gone", "sweep/a")
    assert (status, "[no-gradient]" in out, "cannot load gone" in err) == (1, True, True)


def test_check_ignores_codes_and_modules(cli):
    train(spare())
    assert [cli("check", "c", "--ignore", entry).status for entry in ("no-gradient", "sp*", "net")] == [0, 0, 1]
    assert cli("check", "c", "--ignore", "spare", "--ignore", "graph-leak").out == "No warnings.\n"
    status, _, err = cli("check", "c", "--ignore", "no-gradients")
    assert (status, "unknown code" in err) == (2, True)


def test_a_link_is_no_second_run_and_a_copy_is(show, listed):
    version(Lit(), ckpt_path=version(Lit()), max_steps=5)
    Path("lightning_logs/latest").symlink_to("version_1")
    Path("lightning_logs/version_0/loop").symlink_to("..")
    assert list(listed("lightning_logs")) == ["version_0"]
    assert show("lightning_logs/latest")["captures"] == [0, 3]
    shutil.copytree("lightning_logs", "backup", symlinks=True)
    assert {name: run["resumed_in"] for name, run in listed(".").items()} == {
        "backup/version_0": ["backup/version_1"],
        "lightning_logs/version_0": ["lightning_logs/version_1"],
    }


def test_runs_as_deep_as_hydra_puts_them(listed):
    roots = [f"logs/train/multiruns/2026-03-01/12-00-00/{job}" for job in range(2)]
    for root in roots:
        version(Lit(), default_root_dir=root)
    assert list(listed(".")) == [f"{root}/lightning_logs/version_0" for root in roots]


def test_checkpoints_that_lie_apart_from_the_graphs_lead_to_the_run(show):
    checkpoint = train(Lit(), "out/checkpoints", GraphCallback(dirpath="out/graphs"))
    assert show("out/checkpoints") == show(checkpoint) == show("out")


# Folders without an identity


def test_released_runs_go_by_their_numbers(cli, show):
    for number, name in ((9, "faulty"), (10, "thawed")):
        shutil.copytree(OLD / name, f"logs/version_{number}")
    assert (show("logs")["run"]["name"], show("logs")["captures"]) == ("logs/version_10", [0, 2])
    assert show("logs/version_10/graphs/step=2")["captures"] == [0, 2]
    assert (cli("check", "logs").status, cli("check", "logs/version_10").status) == (1, 0)


def test_a_released_run_is_resumed_in_its_folder(show, listed):
    checkpoint = train(Lit())
    as_released("c")
    for steps in (5, 6):
        train(Lit(), ckpt_path=checkpoint, max_steps=steps)
    assert (list(listed("c")), steps_of(show("c"))) == (["c"], list(range(6)))


# Damage


@pytest.mark.parametrize("keep", [0, 40, 400])
@pytest.mark.parametrize("file", ["step=0/capture.json", "step=0/history.json", "step=3/capture.json"])
def test_a_damaged_file_is_named_and_hides_nothing_else(file, keep, cli):
    train(nan_at(4), ckpt_path=train(Lit()), max_steps=6)
    path = Path("c/graphs", file)
    path.write_bytes(path.read_bytes()[:-9][:keep])
    for command, expected in (("check", 1), ("show", 2)):
        status, out, err = cli(command, "c")
        assert (status, "[non-finite-loss]" in out, err.count("\n"), str(path) in err) == (expected, True, 1, True)
    shown = json.loads(cli("show", "c/graphs/step=0/loss.dot", "--json").out)
    assert steps_of(shown) == list(range(3 if "history" in file else 0, 6))
    assert list(shown["damaged_files"]) == [str(path)]
    _, out, err = cli("runs", "c")
    assert ("1 run, 1 warning: c" in out, str(path) in err) == (True, True)


def test_check_does_not_vouch_for_what_it_could_not_read(cli):
    train(nan_at(1))
    Path("c/graphs/step=1/capture.json").write_text("")
    assert cli("check", "c")[:2] == (2, "No warnings in the files that could be read.\n")


def test_a_latest_run_that_is_all_damaged_is_not_taken_for_the_one_before(cli):
    train(Lit())
    train(Lit())
    Path("c/graphs/step=0-v1/capture.json").write_text("")
    status, out, err = cli("check", "c")
    assert (status, out, "step=0-v1/capture.json" in err) == (2, "", True)


@pytest.mark.parametrize("step", [0, 3])
def test_a_record_that_is_gone_is_named(step, cli):
    train(nan_at(3), max_steps=5)
    Path(f"c/graphs/step={step}/capture.json").unlink()
    status, out, err = cli("show", "c", "--json")
    assert (status, f"step={step}/capture.json: the file is missing" in err) == (2, True)
    assert steps_of(json.loads(out)) == list(range(5))


def test_a_resume_whose_only_record_is_empty_is_still_part_of_its_run(cli):
    checkpoint = fit(nan_at(1)).checkpoint_callback.best_model_path
    fit(Lit(), ckpt_path=checkpoint, max_steps=4)
    (record,) = Path("lightning_logs/version_1").rglob("capture.json")
    record.write_bytes(b"")
    status, out, err = cli("check", "lightning_logs/version_1")
    assert (status, "At step 1 the loss is NaN" in out, "the file is empty" in err) == (1, True, True)


@pytest.mark.parametrize("path", ["checkpoint-5", "checkpoint-5/model.safetensors"])
def test_a_checkpoints_folder_leads_into_the_run_that_wrote_it(path, cli):
    train(nan_at(4), max_steps=5)
    Path("c/checkpoint-5").mkdir()
    Path("c/checkpoint-5/model.safetensors").write_bytes(b"never opened")
    train(Lit())
    assert (cli("check", f"c/{path}").status, cli("check", "c").status) == (1, 0)


def test_the_previous_run_is_never_that_of_another_rank():
    fit(Lit(), GraphCallback(dirpath="graphs"), logger=False)
    fit(Lit(net=mlp(4, 1)), GraphCallback(dirpath="later"), logger=False)
    shutil.move("later", "graphs/rank=1")
    assert fit(Lit(), GraphCallback(dirpath="graphs", baseline="previous", strict=True), logger=False).warned == []
    assert "The graphs are the same" in Path("graphs/step=0-v1/diff.md").read_text("utf-8")
