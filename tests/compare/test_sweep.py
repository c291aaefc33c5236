"""`lightning-graphviz runs`: groups, the settings that vary, and graphs that change later."""

import json
import math
import re
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from helpers import DATA, Lit, Net, fit, mlp, recorded
from msgspec.structs import replace
from torch import nn

from lightning_graphviz import GraphCallback, load, watch
from lightning_graphviz.compare.sweep import FingerprintCache, Group, SweepRun, varying_settings
from lightning_graphviz.values.measurements import Observed, Trouble

OLD_RUN = DATA / "release-1" / "runs" / "thawed"


def train(name, lr=0.01, dropout=0.1, **hparams):
    """Without its numbers, so that the table has only settings."""
    net = nn.Sequential(nn.Dropout(dropout), mlp())
    model = Lit(optimizers=lambda m: torch.optim.Adam(m.parameters(), lr=lr), net=net)
    if hparams:
        model.save_hyperparameters(hparams)
    fit(model, GraphCallback(dirpath=f"logs/{name}/graphs"), logger=False, enable_checkpointing=False, max_steps=1)
    replace(load(f"logs/{name}"), numbers=None).save(f"logs/{name}/graphs/step=0/capture.json")


def follow(name, seed=0, lr=0.01, nan_at=None, function=torch.square):
    torch.manual_seed(seed)
    net = mlp()
    optimizer = torch.optim.SGD(net.parameters(), lr)
    with warnings.catch_warnings(), watch(net, optimizer, f"logs/{name}"):
        warnings.simplefilter("ignore")
        for step in range(6):
            optimizer.zero_grad()
            function(net(torch.randn(8, 4) * (math.nan if step == nan_at else 1))).mean().backward()
            optimizer.step()


def rows_of(out):
    return [re.split("  +", line) for line in out.split("\n\n")[1].splitlines()]


def save(name, function, step=0, **fields):
    recorded(Net(lambda m, x: function(m.net(x)), net=mlp()), torch.ones(2, 4)).save("graph.json")
    replace(load("graph.json"), step=step, **fields).save(f"logs/{name}/graphs/step={step}/capture.json")


@pytest.fixture
def runs(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")

    def run(*flags):
        status, out, _ = cli("runs", "logs", *flags)
        return status, json.loads(out) if "--json" in flags else out

    return run


def test_the_table_has_a_row_for_each_run_and_only_the_settings_that_vary(runs):
    train("a")
    train("b", lr=0.5)
    train("c", dropout=0.3)
    status, out = runs()
    assert (status, runs("--settings")[0]) == (0, 1)
    assert out.splitlines()[2:6] == [
        "run  Adam lr  net.* Dropout p",
        "a    0.01     0.1",
        "b    0.5      0.1",
        "c    0.01     0.3",
    ]
    found = runs("--json")[1]
    assert found["varying"] == ["Adam lr", "net.* Dropout p"]
    assert found["runs"]["b"]["settings"] == {"Adam lr": 0.5, "net.* Dropout p": 0.1}


def test_settings_count_in_a_diff_only_on_request(cli):
    train("a")
    train("b", lr=0.5)
    for flags, status in (([], 0), (["--settings"], 1)):
        printed = cli("diff", "logs/a", "logs/b", "--json", *flags)
        assert printed.status == status
        result = printed.json
        assert result["same"] == (not status)
        assert result["settings"] == [{"subject": "Adam lr", "before": 0.01, "after": 0.5}]


def test_a_run_without_stored_settings_does_not_differ(runs):
    train("a")
    capture = load("logs/a")
    replace(capture, model=replace(capture.model, settings=None)).save("logs/old/graphs/step=0/capture.json")
    status, out = runs("--settings")
    assert (status, out.splitlines()[2:5]) == (0, ["run  note", "a", "old  no settings stored"])
    assert runs("--json")[1]["runs"]["old"]["settings"] is None


def test_a_setting_varies_by_its_value_or_by_its_absence(runs):
    train("a", kernel=3, scale=1.00001, extra=7)
    train("b", kernel=(3, 3), scale=1.00002)
    rows = [line.split() for line in runs()[1].splitlines()[2:5]]
    assert [sorted(row) for row in rows] == [
        ["hparams.extra", "hparams.scale", "run"],
        ["1.00001", "7", "a"],
        ["-", "1.00002", "b"],
    ]


def test_long_names_and_many_settings_fit_the_terminal(runs):
    for number in range(2):
        many = {f"some_long_name_of_a_hyperparameter_{index}": 100 * index + number for index in range(12)}
        train(f"{'long_' * 12}{number}{'_long' * 12}", lr=0.5 + number, rate=0.5 + number, **many)
    _, *tables, legend = runs()[1].split("\n\n")
    rows = [table.splitlines() for table in tables]
    assert max(len(line) for table in rows for line in table) <= 100
    assert all("_0_" in first and "_1_" in second for _, first, second in rows)
    cells = [cell for _, _, second in rows for cell in second.split()[1:]]
    assert sorted(cells) == sorted(["1.5", *(str(100 * index + 1) for index in range(12))])
    assert "hparams.rate stands for hparams.rate, Adam lr" in legend


def test_only_another_graph_at_a_later_step_is_marked(runs):
    for name in ("changed", "damaged", "partial", "respelled", "same"):
        save(name, lambda y: y**2)
        save(name, lambda y: y**2, step=3)
    save("changed", torch.sin, step=7)
    save("changed", torch.cos, step=12)
    save("partial", torch.sin, step=7, observed=Observed(trouble=Trouble(cut_short=True)))
    save("respelled", lambda y: y**2.0, step=7)
    Path("logs/damaged/graphs/step=3/capture.json").write_text("{")
    status, found = runs("--json")
    assert (status, found["damaged"]) == (0, {})
    assert [run["graph_changes_at"] for run in found["runs"].values()] == [7, None, None, None, None]
    assert found["runs"]["damaged"]["damage"].startswith("step=3: the record is damaged")
    assert runs()[1].splitlines()[3:5] == [
        "changed    * graph changes at step 7",
        "damaged    a later capture is damaged",
    ]


def test_a_run_of_the_first_release_is_marked(runs):
    shutil.copytree(OLD_RUN, "logs/thawed")
    assert "thawed  * graph changes at step 2; no settings stored" in runs()[1]


def test_runs_between_which_diff_finds_no_change_are_one_group(runs):
    functions = {"a": torch.sin, "b": torch.sin, "c": lambda y: y**2, "d": lambda y: y**2.0, "e": lambda y: y**2}
    for name, function in (functions | {"f": lambda y: y**3}).items():
        save(name, function)
    assert load("logs/c").fingerprint != load("logs/d").fingerprint
    found = runs("--json")[1]
    assert [group["runs"] for group in found["groups"]] == [["c", "d", "e"], ["a", "b"], ["f"]]
    assert [group["diff"] and group["diff"]["same"] for group in found["groups"]] == [None, False, False]
    assert found["runs"]["d"]["fingerprint"] == load("logs/d").fingerprint
    for name in "abf":
        shutil.rmtree(f"logs/{name}")
    assert runs()[0] == 0


def test_a_remembered_fingerprint_is_the_true_one():
    structures = FingerprintCache()
    for record in sorted(OLD_RUN.parent.rglob("capture.json")) * 2:
        assert structures.structure(load(record)).fingerprint == load(record).fingerprint


def test_a_scheduler_that_one_run_could_not_see_does_not_vary():
    def varying(*settings):
        return varying_settings([Group(None, [SweepRun("run", "", 0, one, None, "") for one in settings])])

    assert varying({"SGD scheduler": None}, {}) == []
    assert varying({"SGD scheduler": None}, {}, {"SGD scheduler": "StepLR"}) == ["SGD scheduler"]


def test_each_run_is_compared_with_the_first_of_its_group(runs, cli):
    follow("a")
    follow("b")
    assert runs("--numbers")[0] == 0
    follow("c", seed=1)
    assert runs("--numbers")[0] == 0
    follow("d", lr=0.5)
    follow("e", nan_at=4)
    follow("f", seed=1, nan_at=4)
    status, out = runs()
    assert (status, runs("--numbers")[0]) == (0, 1)
    assert [row[2:] for row in rows_of(out)] == [
        ["numbers", "note"],
        ["first"],
        ["agree"],
        ["other seeds"],
        ["part at step 0 (update)"],
        ["part at step 4 (later, loss)", "1 warning"],
        ["other seeds", "1 warning"],
    ]
    found = runs("--json")[1]["runs"]
    assert [run["compared_with"] for run in found.values()] == [None, *"aaaaa"]
    for name in "bce":
        alone = cli("diff", "logs/a", f"logs/{name}", "--json").json
        assert (found[name]["parted"], found[name]["numbers"]) == (alone["parted"], alone["numbers"])


def test_the_op_of_a_backward_pass_is_named_as_by_diff(runs, cli):
    def hooked(y):
        y = y.sin()
        y.register_hook(lambda gradient: 2 * gradient)
        return y.square().exp()

    follow("a", function=lambda y: y.sin().square().exp())
    follow("b", function=hooked)
    parted = runs("--json")[1]["runs"]["b"]["parted"]
    assert parted == cli("diff", "logs/a", "logs/b", "--json").json["parted"]
    assert parted["stage"] == "backward"


def test_joined_groups_have_one_first_run(runs):
    follow("a", function=lambda y: y**2.0)
    follow("b", function=lambda y: y**2)
    follow("c", function=lambda y: y**2, lr=0.5)
    assert [row[2][:5] for row in rows_of(runs()[1])[1:]] == ["first", "agree", "part "]
    assert [run["compared_with"] for run in runs("--json")[1]["runs"].values()] == [None, "a", "a"]


def test_a_run_without_numbers_passes_no_test_of_them(runs, cli):
    for name in "abc":
        follow(name)
    replace(load("logs/a"), numbers=None).save("logs/a/graphs/step=0/capture.json")
    status, out = runs()
    assert (status, rows_of(out)[1:]) == (0, [["a", "not compared"], ["b", "first"], ["c", "agree"]])
    status, _, err = cli("runs", "logs", "--numbers")
    assert (status, err) == (2, "lightning-graphviz: the numbers of a can't be compared, as it has none stored\n")


def test_only_json_has_the_changes_of_every_group(runs):
    for width in range(1, 10):
        recorded(mlp(4, width), torch.ones(2, 4)).save(f"logs/{width}/graphs/step=0/capture.json")
    out = runs()[1]
    assert (out.count("1 run: "), out.count("weight: shape")) == (9, 5)
    assert "For the changes of the last 3 groups, add --json" in out
    assert [len(group["diff"]["changes"]) for group in runs("--json")[1]["groups"][1:]] == [1] * 8
