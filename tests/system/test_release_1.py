"""What the first release promised: its programs keep working, and its files keep opening.

Only public names are used here. Later releases may add keys, fields, files, notes and findings, and may reword
messages. If a test here fails, a user's program or saved run has broken: fix the code, and leave the test and its data.
"""

import copy
import gzip
import json
import logging
import pickle
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.parse import urlencode, urljoin
from urllib.request import ProxyHandler, build_opener
from xml.etree import ElementTree

import fsspec
import graphviz
import lightning.pytorch
import pytest
import pytorch_lightning as pl
import torch
from helpers import needs_shapes
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import TensorBoardLogger
from release_1_runs import DATA, GRAPHS, QUIET, RUNS, Faulty, Gan, Plain, Thawed, events_in, fit, loader, mlp
from servers import LOADERS, serving, tensorboard
from torch import nn
from torch.nn import functional as F

import lightning_graphviz
from lightning_graphviz import (
    Capture,
    Diff,
    Graph,
    GraphCallback,
    GraphError,
    GraphWarning,
    check,
    diff,
    load,
    make_dot,
    record,
    trace,
)

FINGERPRINTS = json.loads((DATA / "fingerprints.json").read_text())
RECORDS = [name for name in FINGERPRINTS if name.endswith(".json")]
OLD = DATA / "runs"
FAULTS = {"no-gradient", "not-optimized", "non-finite-gradient", "broadcast-loss"}
MAGIC = {"svg": b"<svg", "png": b"\x89PNG", "pdf": b"%PDF", "dot": b"digraph", "json": b'"format"', "html": b"<html"}
SVG = "{http://www.w3.org/2000/svg}"
X, Y = torch.linspace(-2, 2, 64).view(16, 4).sin(), torch.linspace(0, 1, 16).view(16, 1)


def stored(name):
    return json.loads((DATA / name).read_text(encoding="utf-8"))["capture"]


def old_record(run, step=0):
    return f"runs/{run}/graphs/step={step}/capture.json"


def assert_holds(value, expected, where=""):
    """Each key and value of the JSON `expected` is in `value`, which is JSON or a loaded value, and may have more."""
    if isinstance(expected, dict):
        for key, item in expected.items():
            assert_holds(value[key] if isinstance(value, dict) else getattr(value, key), item, f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(value) == len(expected), where
        for index, (found, item) in enumerate(zip(value, expected)):
            assert_holds(found, item, f"{where}[{index}]")
    else:
        assert (value, isinstance(value, bool)) == (expected, isinstance(expected, bool)), where


def assert_lists_findings(listed, expected):
    """Findings in JSON, among any newer ones."""
    found = [(finding["code"], finding["severity"], finding["subjects"]) for finding in listed]
    assert all((finding["code"], finding["severity"], finding["subjects"]) in found for finding in expected)
    assert all(finding["message"] for finding in listed)


def is_a(suffix, path):
    return MAGIC[suffix] in Path(path).read_bytes()[:1000]


def boxes(svg):
    """The text of each box of an SVG, given as its text or its path."""
    root = ElementTree.fromstring(svg if "<svg" in svg else Path(svg).read_bytes())
    groups = (group for group in root.iter(f"{SVG}g") if "node" in group.get("class", "").split())
    return [" ".join(text.text or "" for text in group.iter(f"{SVG}text")) for group in groups]


def codes(findings):
    return {finding.code for finding in findings}


def recorded(model, loss=lambda model: model(X).sum()):
    with record(model) as recording:
        return recording.trace(loss(model))


# What the release stored


def test_the_data_is_there_and_covers_every_field():
    assert {name.split("/")[1] for name in RECORDS if "/" in name} == set(RUNS)
    text = "".join((DATA / name).read_text(encoding="utf-8") for name in RECORDS)
    fields = """graphs model findings limits step rank name nodes calls storages exact path kind parent inputs slots
        shapes dtypes attrs call saved aliases hides source modules optimizers parameters shape trainable gradient code
        severity subjects message places"""
    assert set(fields.split()) <= set(re.findall(r'"(\w+)":', text))
    assert all(f'"{value}"' in text for value in ("op", "parameter", "leaf", "output", "base", "note", "non-finite"))


@pytest.mark.parametrize("name", RECORDS)
def test_an_old_record_opens_whole_and_is_saved_whole(name):
    capture = load(DATA / name)
    assert_holds(capture, stored(name))
    capture.save("again.json")
    assert_holds(load("again.json"), stored(name))


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_an_old_file_keeps_its_fingerprints(name):
    capture = load(DATA / name)
    assert capture.fingerprint == FINGERPRINTS[name]["capture"]
    assert {graph.name: graph.fingerprint for graph in capture.graphs} == FINGERPRINTS[name]["graphs"]


@needs_shapes
@pytest.mark.parametrize("run", RUNS)
def test_a_new_run_equals_the_old_one_and_passes_it_as_a_strict_baseline(run):
    model, options = RUNS[run]
    ignore = [*FAULTS, "gate", "spare"] if run == "faulty" else ()
    torch.manual_seed(7)
    assert fit(model(), GraphCallback(dirpath="new", baseline=OLD / run, strict=True, ignore=ignore, **options)) == []
    for old in (OLD / run).glob("graphs/step=*/capture.json"):
        new, expected = load(Path("new", old.parent.name)), FINGERPRINTS[old.relative_to(DATA).as_posix()]
        assert new.fingerprint == expected["capture"]
        assert {graph.name: graph.fingerprint for graph in new.graphs} == expected["graphs"]
        assert not diff(old, new)
        assert not diff(new, old)
        for graph in new.graphs:  # beside its record, a DOT file would stand for that
            assert not diff(shutil.copy(old.with_name(f"{graph.name}.dot"), "old.dot"), graph)


@needs_shapes
@pytest.mark.parametrize("name", GRAPHS)
def test_a_pinned_graph_stays_pinned(name):
    graph = GRAPHS[name]()
    assert not diff(DATA / name, graph)
    assert graph.fingerprint == FINGERPRINTS[name]["graphs"]["loss"]
    graph.save("new.json")
    assert load("new.json").fingerprint == FINGERPRINTS[name]["capture"]


@needs_shapes
def test_a_new_record_has_what_the_old_one_had():
    warned = fit(Faulty(), GraphCallback(dirpath="new", source_lines=True))
    file, old = json.loads(Path("new/step=0/capture.json").read_bytes()), stored(old_record("faulty"))
    assert file["format"] == "lightning-graphviz"
    assert file["version"] >= 1
    new = load("new")
    for node, was in zip(new.graph().nodes, old["graphs"][0]["nodes"]):
        assert node.source.endswith(was.pop("source", "").rpartition(":")[2])
        assert ("release_1_runs.py:" in node.source) or node.kind != "op"
    for parameter, was in zip(new.model.parameters, old["model"]["parameters"]):
        assert type(parameter.gradient) is type(was.pop("gradient", None))
    for expected in old.pop("findings"):
        del expected["message"]
        key = expected["code"], tuple(expected["subjects"])
        (finding,) = (finding for finding in new.findings if (finding.code, finding.subjects) == key)
        assert_holds(finding, expected)
    assert_holds(new, old)
    assert_holds(file["capture"], {"model": old["model"], "graphs": [{"nodes": old["graphs"][0]["nodes"]}]})
    assert all(any(code in text for text in warned) for code in FAULTS)


@pytest.mark.parametrize("name", RECORDS)
def test_show_and_check_tell_what_an_old_record_holds(name, cli):
    old, findings = stored(name), stored(name).get("findings", [])
    shown = cli("show", DATA / name, "--json")
    assert shown.status == 0
    graphs = [
        {
            "name": graph.get("name", "loss"),
            "fingerprint": FINGERPRINTS[name]["graphs"][graph.get("name", "loss")],
            "ops": sum(node["kind"] == "op" for node in graph["nodes"]),
            "leaves": sum(node["kind"] in ("parameter", "leaf") for node in graph["nodes"]),
        }
        for graph in old["graphs"]
    ]
    assert_holds(shown.json, {"step": old.get("step", 0), "rank": old.get("rank", 0), "graphs": graphs})
    assert shown.json["fingerprint"] == FINGERPRINTS[name]["capture"]
    assert set(old.get("limits", [])) <= set(shown.json["limits"])
    assert_lists_findings(shown.json["findings"], findings)
    checked, summary = cli("check", DATA / name), cli("show", DATA / name)
    assert (checked.status, summary.status) == (1 if findings else 0, 0)
    assert FINGERPRINTS[name]["capture"] in summary.out
    assert all(finding["code"] in checked.out and finding["code"] in summary.out for finding in findings)


def test_show_and_check_keep_the_findings_of_an_old_run(cli):
    assert_lists_findings(
        cli("show", OLD / "faulty", "--json").json["findings"], stored(old_record("faulty"))["findings"]
    )
    assert {run: cli("check", OLD / run).status for run in RUNS} == {run: int(run == "faulty") for run in RUNS}


@pytest.mark.parametrize(
    ("path", "step"),
    [
        ("", 0),
        ("checkpoints/graphs", 0),
        ("checkpoints/graphs/step=2", 2),
        ("checkpoints/graphs/step=2/report.md", 2),
        ("events.out.tfevents.0.release", 0),
        ("checkpoints/epoch=0-step=1.ckpt", 0),
        ("checkpoints/epoch=0-step=4.ckpt", 2),
    ],
)
def test_any_path_in_a_run_names_a_capture(path, step):
    run = Path(shutil.copytree(OLD / "thawed", "run"))
    (run / "checkpoints").mkdir()
    (run / "graphs").rename(run / "checkpoints/graphs")
    for name in ("epoch=0-step=1.ckpt", "epoch=0-step=4.ckpt"):
        (run / "checkpoints" / name).write_text("never opened")
    assert load(path=run / path).step == load(str(run / path)).step == step


def test_unknown_keys_are_passed_over_and_a_newer_version_is_refused():
    file = json.loads((DATA / "traced.json").read_bytes())
    file["unknown"] = file["capture"]["unknown"] = file["capture"]["graphs"][0]["nodes"][0]["unknown"] = 1
    Path("more.json").write_text(json.dumps(file))
    assert load("more.json").fingerprint == FINGERPRINTS["traced.json"]["capture"]
    Path("newer.json").write_text(json.dumps({**file, "version": 1000}))
    with pytest.raises(GraphError):
        load("newer.json")


def test_a_field_that_is_left_out_has_its_default():
    finding = {"code": "graph-leak", "severity": "note", "subjects": [], "message": "Kept."}
    nodes = [{"kind": "leaf"}, {"kind": "output", "inputs": [0]}]
    least = {"graphs": [{"nodes": nodes}], "model": {"parameters": [{"name": "w"}]}, "findings": [finding]}
    Path("least.json").write_text(json.dumps({"format": "lightning-graphviz", "version": 1, "capture": least}))
    empty = {key: [] for key in ("inputs", "slots", "shapes", "dtypes", "attrs", "saved", "aliases", "hides")}
    graph = {"name": "loss", "exact": True, "storages": [], "calls": [{"path": "", "kind": "", "parent": 0}]}
    parameter = {"shape": None, "trainable": True, "aliases": [], "optimizers": [], "gradient": None}
    defaults = {
        "graphs": [{**graph, "nodes": [{**empty, "name": "", "call": 0, "source": ""}, {}]}],
        "model": {"modules": [], "optimizers": None, "parameters": [parameter]},
        "findings": [{"places": []}],
    }
    assert_holds(load("least.json"), {**defaults, "limits": [], "step": 0, "rank": 0})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_dot_file_opens_under_any_name_and_with_text_around_it(encoding):
    name = "arithmetic.dot"
    Path("pasted.txt").write_text(f"Voilà:\n```\n{(DATA / name).read_text()}```\n", encoding=encoding)
    capture = load("pasted.txt")
    assert (capture.fingerprint, capture.graph().exact) == (FINGERPRINTS[name]["capture"], False)


# Functions and values


def test_the_names():
    names = "Capture Diff Graph GraphCallback GraphError GraphWarning check diff load make_dot record trace"
    assert set(names.split()) <= set(lightning_graphviz.__all__) & set(dir(lightning_graphviz))
    assert issubclass(GraphError, ValueError)
    assert issubclass(GraphWarning, UserWarning)


def test_trace():
    model = mlp()
    graph = trace(outputs=model(X).sum(), model=model)
    assert isinstance(graph, Graph)
    assert (graph.ops, graph.leaves, graph.name, graph.exact) == (6, 4, "loss", True)
    assert {node.name for node in graph.nodes if node.kind == "parameter"} == set(dict(model.named_parameters()))
    assert graph.fingerprint == trace(model(X[:3]).sum(), model).fingerprint
    several = trace((model(X).sum(), [model(X).mean()], {"key": model(X).std()}))
    assert sum(node.kind == "output" for node in several.nodes) == 3
    assert "<svg" in graph._repr_svg_()
    with pytest.raises(GraphError):
        trace(model(X).detach())


def test_record():
    model = mlp()
    with record(model=model, source_lines=True) as recording:
        loss = model(X).sum()
    graph = recording.trace(outputs=loss)
    (tanh,) = (node for node in graph.nodes if node.name == "TanhBackward0")
    call = graph.call_of(node=tanh)
    assert (call.path, call.kind, call.parent) == ("1", "Tanh", 0)
    assert re.search(r"test_release_1\.py:\d+$", tanh.source)
    assert graph.fingerprint == recorded(model).fingerprint


def test_a_capture():
    gan, faulty = load(OLD / "gan"), load(OLD / "faulty")
    assert isinstance(gan, Capture)
    assert gan.graph(name="critic") == gan.graph("critic") == gan.graphs[0]
    assert faulty.graph() == faulty.graphs[0]
    assert list(faulty.warnings) == [finding for finding in faulty.findings if finding.severity == "warning"]
    assert all(finding.code in str(finding) and finding.message in str(finding) for finding in faulty.findings)
    assert faulty == load(OLD / "faulty") != gan
    assert "<svg" in faulty._repr_svg_()
    gan.save(path=Path("generator.dot"), loss="generator")
    assert "generator.0.weight" in Path("generator.dot").read_text()
    for wrong in (gan.graph, lambda: gan.graph("other"), lambda: load("nowhere"), lambda: faulty.save("loss.txt")):
        with pytest.raises(GraphError):
            wrong()


@pytest.mark.parametrize("suffix", ["json", "dot", "svg", "png", "pdf"])
def test_save_and_render_write_each_kind_of_file(suffix, cli):
    load(OLD / "tied").graph().save(path=f"saved.{suffix}")
    assert cli("render", OLD / "tied", "-o", f"rendered.{suffix}").status == 0
    assert is_a(suffix, f"saved.{suffix}")
    assert is_a(suffix, f"rendered.{suffix}")


@pytest.mark.parametrize(
    ("view", "flags"),
    [
        ({"module": "net.0"}, ["--module", "net.0"]),
        ({"depth": 1}, ["--depth", "1"]),
        ({"max_boxes": 5}, ["--max-boxes", "5"]),
        ({"complete": True}, ["--complete"]),
        ({"color": "gradient"}, ["--color", "gradient"]),
        ({"color": "memory"}, ["--color", "memory"]),
    ],
)
def test_each_view_is_a_keyword_and_a_flag(view, flags, cli):
    capture = load(OLD / "arithmetic")
    capture.save("default.dot", max_boxes=60, color="kind")
    capture.save("capture.dot", **view)
    capture.graph().save("graph.dot", **view)
    assert cli("render", OLD / "arithmetic", "--output", "rendered.dot", *flags).status == 0
    assert Path("default.dot").read_bytes() != Path("capture.dot").read_bytes() == Path("rendered.dot").read_bytes()
    assert Path("default.dot").read_bytes() != Path("graph.dot").read_bytes()


def test_make_dot():
    model = mlp()
    loss, params = model(X).sum(), dict(model.named_parameters())
    plain, full = make_dot(loss), make_dot(loss, params, True, True, 50)
    assert isinstance(plain, graphviz.Digraph)
    assert "AccumulateGrad" in plain.source
    assert all(word in full.source and word not in plain.source for word in ("0.weight", "alpha", "orange"))
    assert make_dot(var=loss, params=params, show_attrs=True, show_saved=True, max_attr_chars=50).source == full.source
    assert make_dot(loss, params, True, True, max_attr_chars=5).source != full.source


def predict(net, between=torch.tanh):
    return net[2](between(net[0](X)))


def error(net, between=torch.tanh):
    return F.mse_loss(predict(net, between), Y)


def leak(net):
    net.losses = [*getattr(net, "losses", []), error(net)]
    return net.losses[-1]


STEPS = {
    "no-gradient": lambda net: error(net, torch.detach),
    "unregistered-parameter": lambda net: error(net, nn.Linear(8, 8)),
    "zero-gradient": lambda net: error(net, torch.round),
    "non-finite-gradient": lambda net: error(net, lambda h: torch.where(h > 0, h.sqrt(), 0)),
    "broadcast-loss": lambda net: (predict(net) - Y[:, 0]).pow(2).mean(),
    "double-activation": lambda net: F.binary_cross_entropy_with_logits(predict(net).sigmoid(), Y),
    "graph-leak": leak,
}


@pytest.mark.parametrize("code", [pytest.param(c, marks=[needs_shapes] * (c == "broadcast-loss")) for c in STEPS])
def test_check_finds_each_fault_and_ignores_it_on_request(code):
    net = mlp()
    assert code in codes(check(net, lambda: STEPS[code](net)))
    assert code not in codes(check(net, lambda: STEPS[code](net), ignore=[code]))


def test_check_takes_optimizers():
    net = mlp()
    optimizer = torch.optim.Adam(net.parameters())
    assert check(net, lambda: error(net), optimizer) == []
    assert all(parameter.grad is None for parameter in net.parameters())
    net[2] = nn.Linear(8, 1)
    assert "stale-optimizer" in codes(check(model=net, step=lambda: error(net), optimizers=[optimizer]))
    assert "not-optimized" in codes(check(net, lambda: error(net), torch.optim.Adam(net[0].parameters())))


def test_the_options_of_check():
    net, calls = mlp(), []

    def step():
        calls.append(None)
        return [error(net, lambda h: h.detach()), net[2].weight.abs().sum()]

    (finding,) = (f for f in check(net, step, batches=2, source_lines=True) if f.code == "no-gradient")
    assert len(calls) <= 2
    assert (finding.severity, finding.subjects) == ("warning", ("0",))
    assert "test_release_1.py:" in f"{finding.message} {getattr(finding, 'source', '')}"
    assert "no-gradient" not in codes(check(net, step, ignore="0*"))


def stack(depth):
    return nn.Sequential(*(mlp(4) for _ in range(depth)))


def looped(turns):
    def loss(model):
        h = X
        for _ in range(turns):
            h = model.cell(h)
        return h.sum()

    return recorded(nn.ModuleDict({"cell": mlp(4)}), loss)


def named(name):
    return recorded(nn.ModuleDict({name: mlp()}), lambda model: model[name](X).sum())


def ending(function):
    return recorded(mlp(), lambda net: function(net(X)).sum())


def edited(run, edit):
    file = json.loads((DATA / old_record(run)).read_bytes())
    edit(file["capture"])
    Path("edited.json").write_text(json.dumps(file))
    return OLD / run, "edited.json"


def thaw():
    return DATA / old_record("thawed"), DATA / old_record("thawed", 2)


def cut():
    return recorded(mlp(), error), recorded(mlp(), STEPS["no-gradient"])


CHANGES = {
    "added": lambda: (ending(lambda h: h), ending(torch.sin)),
    "removed": lambda: (ending(torch.sin), ending(lambda h: h)),
    "replaced": lambda: (recorded(mlp()), recorded(mlp(activation=nn.ReLU))),
    "rewired": lambda: (ending(lambda h: h + h.sin()), ending(lambda h: h.detach() + h.sin())),
    "attribute": lambda: (ending(lambda h: h.softmax(1)), ending(lambda h: h.softmax(0))),
    "shape": lambda: (recorded(mlp(1)), recorded(mlp(2))),
    "frozen": lambda: thaw()[::-1],
    "unfrozen": thaw,
    "optimizer": lambda: edited("ranks", lambda capture: capture["model"]["parameters"][0].pop("optimizers")),
    "unreached": cut,
    "reached": lambda: cut()[::-1],
    "renamed": lambda: (named("norm"), named("ln")),
    "depth": lambda: (recorded(stack(4)), recorded(stack(6))),
    "loop": lambda: (looped(5), looped(8)),
    "precision": lambda: (recorded(mlp()), recorded(mlp().double(), lambda net: net(X.double()).sum())),
    "loss": lambda: edited("gan", lambda capture: capture["graphs"].pop()),
}


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[needs_shapes] * (k == "precision")) for k in CHANGES])
def test_each_kind_of_change(kind):
    changes = diff(*CHANGES[kind]())
    assert changes
    assert kind in [change.kind for change in changes.changes]
    assert all(change.message in str(changes) for change in changes.changes)


def test_a_diff_and_its_json(cli):
    old, new = thaw()
    changes, printed = diff(a=str(old), b=load(new)), cli("diff", old, new, "--json")
    assert isinstance(changes, Diff)
    assert printed.status == cli("diff", old, new).status == 1
    change = {"kind": "unfrozen", "subject": "net.0", "message": changes.changes[0].message}
    expected = {"same": False, "ops_added": 3, "ops_removed": 0, "findings_new": [], "findings_gone": []}
    for result in (changes, printed.json):
        assert_holds(result, {**expected, "changes": [change], "notes": list(changes.notes)})
    same = cli("diff", old, OLD / "thawed", "--json")
    assert (same.status, same.json["same"], same.json["changes"]) == (0, True, [])


@needs_shapes
def test_notes_findings_and_constants_do_not_count(cli):
    resized = diff(recorded(mlp()), recorded(mlp(), lambda net: net(X[:3]).sum()))
    assert resized.notes
    assert not resized
    assert not diff(ending(lambda h: 0.5 * h), ending(lambda h: 2.0 * h))
    faulty, cured = edited("faulty", lambda capture: capture.pop("findings"))
    assert codes(diff(faulty, cured).findings_gone) >= FAULTS <= codes(diff(cured, faulty).findings_new)
    warnings = [f for f in stored(old_record("faulty"))["findings"] if f["severity"] == "warning"]
    for key, paths in {"findings_gone": (faulty, cured), "findings_new": (cured, faulty)}.items():
        printed = cli("diff", *paths, "--json")
        assert printed.status == 0
        assert_lists_findings(printed.json[key], warnings)


@pytest.mark.parametrize("suffix", ["svg", "png", "pdf", "html"])
def test_a_diff_is_saved_as_each_kind_of_file(suffix, cli):
    diff(*thaw()).save(path=Path(f"saved.{suffix}"))
    assert cli("diff", *thaw(), "-o" if suffix == "svg" else "--output", f"printed.{suffix}").status == 1
    assert is_a(suffix, f"saved.{suffix}")
    assert is_a(suffix, f"printed.{suffix}")


# The command line


def test_both_entry_points_work_without_torch():
    script = shutil.which("lightning-graphviz", path=sysconfig.get_path("scripts"))
    assert subprocess.run([script, "check", OLD / "faulty"], capture_output=True).returncode == 1
    command = [sys.executable, "-X", "importtime", "-m", "lightning_graphviz", "diff", *thaw()]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "net.0" in result.stdout) == (1, True)
    assert not re.search(r"\| +torch$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize("command", ["show x", "check x", "render x -o x.svg", "diff x x", "runs x", "view x"])
def test_a_command_that_cannot_run_exits_2_with_one_line(command, cli):
    result = cli(*command.split())
    assert (result.status, len(result.err.splitlines())) == (2, 1)


def test_render_draws_the_chosen_loss_or_the_first(cli):
    assert cli("render", OLD / "gan", "-o", "chosen.dot", "--loss", "generator").status == 0
    assert cli("render", OLD / "gan", "-o", "first.dot").status == 0
    assert "generator.0.weight" in Path("chosen.dot").read_text()
    assert "generator.0.weight" not in Path("first.dot").read_text()


def test_runs(cli):
    assert cli("runs", OLD / "ranks").status == 0
    for run in ("ranks", "faulty", "tied"):
        shutil.copytree(OLD / run, f"logs/{run}")
    Path("logs/tied/graphs/step=0/capture.json").write_text("{")
    printed = cli("runs", "logs", "--json")
    assert printed.status == cli("runs", "logs").status == 1
    healthy, faulty = (FINGERPRINTS[old_record(run)]["capture"] for run in ("ranks", "faulty"))
    groups = [
        {"fingerprint": healthy, "runs": ["ranks", "ranks rank 1"], "warnings": 0, "diff": None},
        {"fingerprint": faulty, "runs": ["faulty"], "diff": cli("diff", "logs/ranks", "logs/faulty", "--json").json},
    ]
    assert_holds(printed.json["groups"], groups)
    assert printed.json["groups"][1]["warnings"] >= len(FAULTS)
    assert list(printed.json["damaged"]) == ["tied"]


# The callback

DEFAULTS = {
    **dict.fromkeys(["dirpath", "every_n_steps", "every_n_epochs", "baseline", "module", "depth", "max_boxes"]),
    **dict.fromkeys(["strict", "complete", "all_ranks", "source_lines"], False),
    "ignore": (),
    "color": "kind",
    "max_nodes": 500_000,
    "timeout": 20,
}


def test_the_callback_serves_both_lightnings_and_is_found_by_its_paths():
    from lightning_graphviz.callback import GraphCallback as by_module

    callback = GraphCallback(**DEFAULTS)
    assert by_module is GraphCallback
    assert isinstance(callback, pl.Callback)
    assert isinstance(callback, lightning.pytorch.Callback)
    assert fit(Plain(), pickle.loads(pickle.dumps(copy.deepcopy(callback)))) == []
    assert load("graphs").fingerprint == load("graphs/step=0/capture.json").fingerprint


def test_a_config_file_names_the_callback_and_every_option():
    from jsonargparse import ArgumentParser

    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--callback", type=pl.Callback)
    options = {**DEFAULTS, "ignore": ["graph-leak"], "dirpath": "out", "baseline": "previous", "every_n_steps": 2}
    for path in ("lightning_graphviz.GraphCallback", "lightning_graphviz.callback.GraphCallback"):
        config = parser.parse_object({"callback": {"class_path": path, "init_args": options}})
        assert set(DEFAULTS) <= set(vars(config.callback.init_args))
        GraphCallback(**vars(config.callback.init_args))


@pytest.mark.parametrize("option", DEFAULTS)
def test_a_wrong_option_is_refused_at_once(option):
    with pytest.raises(GraphError):
        GraphCallback(**{option: -1})


def test_graphs_lie_beside_the_checkpoints_and_no_run_is_overwritten():
    for _ in range(2):
        callbacks = [GraphCallback(baseline="previous", strict=True), ModelCheckpoint("kept", save_top_k=0)]
        pl.Trainer(callbacks=callbacks, max_steps=1, logger=False, **QUIET).fit(Plain(), loader())
    assert not diff("kept/graphs/step=0", "kept/graphs/step=0-v1")
    assert {"capture.json", "loss.dot", "report.md", "diff.md"} <= {p.name for p in Path().glob("kept/*/step=0-v1/*")}


def test_dirpath_may_be_a_url():
    try:
        assert fit(Gan(), GraphCallback(dirpath="memory://release-1"), fast_dev_run=True) == []
        assert [graph.name for graph in load("memory://release-1").graphs] == ["critic", "generator"]
    finally:
        fsspec.filesystem("memory").rm("/release-1", recursive=True)


def test_every_n_epochs_writes_only_what_changed():
    fit(Thawed(), GraphCallback(dirpath=Path("out"), every_n_epochs=1), max_epochs=3)
    first, second = sorted(path.parent for path in Path("out").glob("step=*/capture.json"))
    assert (first.name, load(second).step <= 4) == ("step=0", True)  # following the run may see the change sooner
    assert "net.0" in (second / "diff.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(("model", "options"), [(Faulty, {}), (Plain, {"baseline": str(OLD / "thawed")})])
def test_strict_stops_on_a_warning_or_a_difference(model, options):
    with pytest.raises(GraphError):
        fit(model(), GraphCallback(strict=True, **options))


def test_ignore_takes_codes_and_patterns():
    fit(Faulty(), GraphCallback(ignore=["not-optimized", "spa*"]))
    assert codes(load("graphs").warnings) & (FAULTS - {"broadcast-loss"}) == {"non-finite-gradient"}


def test_past_max_nodes_there_is_a_warning_and_no_capture():
    assert len(fit(Plain(), GraphCallback(max_nodes=2))) == 1
    assert not list(Path().rglob("capture.json"))


def test_a_failure_is_one_warning_and_a_traceback_in_the_log():
    Path("taken").write_text("a file, where the folder should be")
    logger, records, model = logging.getLogger("pytorch_lightning.graphviz"), [], Plain()
    handler, level = logging.Handler(), logger.level
    handler.emit = records.append
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        assert len(fit(model, GraphCallback(dirpath="taken"))) == 1
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    assert model.global_step == 4
    assert any(entry.exc_info and entry.levelno == logging.DEBUG for entry in records)


@pytest.mark.pictures
def test_the_files_and_events_of_a_run_that_follows_an_old_one():
    shutil.copytree(OLD / "thawed", "logs/version_0")
    assert fit(Plain(), GraphCallback(baseline="previous", timeout=60.0), logger=TensorBoardLogger(".", "logs")) == []
    folder = Path("logs/version_1/graphs/step=0")
    for name in ("capture.json", "loss.dot", "loss.svg", "loss.png", "diff.svg", "diff.png"):
        assert is_a(name.partition(".")[2], folder / name)
    capture = load(folder)
    assert capture.fingerprint in (folder / "report.md").read_text(encoding="utf-8")
    assert "net.0" in (folder / "diff.md").read_text(encoding="utf-8")

    events = [event for path in Path("logs/version_1").glob("events.*") for event in events_in(path)]
    values = {value.tag.partition("/fit=")[0]: value for event in events for value in event.summary.value}
    tags = ("loss", "loss/overview", "loss/picture", "loss/dot", "report", "diff", "diff/overview", "diff/picture")
    assert {f"autograd/{tag}" for tag in tags} <= set(values)
    value = values[f"autograd/record/step=0/{capture.fingerprint}"]
    assert value.metadata.plugin_data.plugin_name == "lightning_graphviz"
    header, packed = value.tensor.string_val[:2]
    assert_holds(json.loads(header), {"fingerprint": capture.fingerprint, "step": 0, "losses": ["loss"], "warnings": 0})
    Path("unpacked.json").write_bytes(gzip.decompress(packed))
    assert load("unpacked.json").fingerprint == capture.fingerprint


@pytest.mark.pictures
@pytest.mark.parametrize(
    "view", [{"module": "net", "max_boxes": 3, "color": "memory"}, {"depth": 1}, {"complete": True}], ids=str
)
def test_the_callback_draws_the_view_that_was_asked_for(view):
    assert fit(Plain(), GraphCallback(**view)) == []
    load("graphs").save("asked.svg", **view)
    load("graphs").save("default.svg")
    assert boxes("graphs/step=0/loss.svg") == boxes("asked.svg") != boxes("default.svg")


# The page's routes, on the release's files and event files


def get(url, route="", **query):
    try:
        response = build_opener(ProxyHandler({})).open(f"{url}{route}?{urlencode(query)}", timeout=60)
    except HTTPError as refusal:
        response = refusal
    with response:
        body, kind = response.read(), response.headers.get_content_type()
    parsed = json.loads(body) if kind == "application/json" else None
    return SimpleNamespace(status=response.status, kind=kind, headers=response.headers, body=body, json=parsed)


def listed(url):
    answer = get(url, "runs")
    return {run["name"]: run["captures"] for run in answer.json} if answer.status == 200 else {}


@pytest.fixture(scope="module")
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture(scope="module")
def servers(port):
    """The address of each server. They start side by side, as each takes seconds."""
    view = serving(sys.executable, "-m", "lightning_graphviz", "view", str(OLD), "--port", str(port), "--no-browser")
    starts = {"view": view, **{name: tensorboard(OLD, *flags) for name, flags in LOADERS.items()}}
    with ExitStack() as stack:
        with ThreadPoolExecutor() as pool:
            urls = dict(zip(starts, pool.map(stack.enter_context, starts.values())))
        yield urls


@pytest.fixture(scope="module", params=["view", *LOADERS])
def page(request, servers):
    url = servers[request.param] + ("" if request.param == "view" else "data/plugin/lightning_graphviz/")
    deadline = time.monotonic() + 60
    while not (set(runs := listed(url)) >= set(RUNS) and len(runs["thawed"]) == 2):
        assert time.monotonic() < deadline, runs
        time.sleep(0.1)

    def ask(route, run, index=0, **query):
        return get(url, route, run=run, capture=runs[run][index]["id"], **query)

    return SimpleNamespace(url=url, runs=runs, ask=ask)


def test_view_serves_its_page_on_the_port_given(servers, port):
    assert servers["view"] == f"http://127.0.0.1:{port}/"
    home = get(servers["view"])
    assert (home.status, home.kind, home.body) == (200, "text/html", get(servers["view"], "index.html").body)


@pytest.mark.parametrize("name", LOADERS)
def test_tensorboard_has_the_tab(servers, name):
    tab = get(servers[name], "data/plugins_listing").json["lightning_graphviz"]
    module = get(urljoin(servers[name], tab["loading_mechanism"]["module_path"]))
    assert (tab["tab_name"], module.status, module.kind) == ("Autograd", 200, "text/javascript")


@pytest.mark.parametrize("run", RUNS)
def test_the_page_lists_and_draws_each_old_capture(page, run):
    names = [name for name in RECORDS if name.startswith(f"runs/{run}/graphs/step=")]
    assert len(page.runs[run]) == len(names)
    for index, name in enumerate(names):
        old, entry, losses = stored(name), page.runs[run][index], list(FINGERPRINTS[name]["graphs"])
        findings = old.get("findings", [])
        assert_holds(
            entry, {"fingerprint": FINGERPRINTS[name]["capture"], "step": old.get("step", 0), "losses": losses}
        )
        assert entry["warnings"] >= sum(finding["severity"] == "warning" for finding in findings)
        views = [page.ask("view", run, index, loss=loss).json for loss in losses]
        assert len({view["svg"] for view in views}) == len(losses)
        for view in views:
            assert boxes(view["svg"])
            assert set(old.get("limits", [])) <= set(view["limits"])
            assert_lists_findings(view["findings"], findings)


def test_the_page_opens_finds_and_reveals(page):
    start = page.ask("view", "faulty").json
    assert start["focus"] is None
    assert all({"title", "details", "opens", "atom"} <= set(part) for part in start["parts"].values())
    closed = next(key for key, part in start["parts"].items() if part["opens"] and key not in start["open"])
    opened = page.ask("view", "faulty", open=",".join([*start["open"], closed])).json
    assert closed in opened["open"]
    assert boxes(opened["svg"]) != boxes(start["svg"])

    found = page.ask("search", "faulty", q="net.2.bias").json
    assert found["total"] >= 1
    assert_holds(found["matches"][0], {"name": "net.2.bias", "kind": "parameter", "target": "path:net.2.bias"})
    (broadcast,) = (finding for finding in start["findings"] if finding["code"] == "broadcast-loss")
    assert_holds(broadcast, {"loss": "loss", "target": "node:15"})
    for target in ("path:net.2.bias", "node:15", "op:4"):
        revealed = page.ask("view", "faulty", reveal=target).json
        assert revealed["focus"] in revealed["parts"]


def test_the_page_compares(page):
    view = page.ask("view", "thawed", 1, base_run="thawed", base_capture=page.runs["thawed"][0]["id"]).json
    assert view["headline"]
    assert boxes(view["svg"])
    (change,) = (change for change in view["changes"] if change["kind"] == "unfrozen")
    assert "net.0" in change["message"]
    assert change["target"]


def test_the_page_downloads_in_each_format_and_colour(page):
    for suffix, kind in {"svg": "image/svg+xml", "png": "image/png", "dot": "text/vnd.graphviz"}.items():
        answer = page.ask("download", "tied", format=suffix)
        assert (answer.status, answer.kind, MAGIC[suffix] in answer.body[:1000]) == (200, kind, True)
        assert answer.headers["Content-Disposition"].startswith("attachment")
    answers = [page.ask("download", "tied", format="dot", color=color) for color in ("kind", "gradient", "memory")]
    assert len({answer.body for answer in answers if answer.status == 200}) == 3


def test_the_page_says_what_it_cannot_do(page):
    answers = [
        (404, get(page.url, "no-such-route")),
        (404, get(page.url, "view", run="tied", capture="none")),
        (413, page.ask("view", "tied", open="," * 5000)),
        (422, page.ask("view", "tied", loss="none")),
        (422, page.ask("download", "tied", format="none")),
    ]
    assert [(answer.status, bool(answer.json["error"])) for _, answer in answers] == [(s, True) for s, _ in answers]
