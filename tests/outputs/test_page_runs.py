"""The page's routes about whole runs, from saved folders and from event files."""

import re
import shutil
from pathlib import Path
from urllib.parse import unquote

import pytest
import torch
from helpers import DATA, Lit, fit, mlp, regress
from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from werkzeug.test import Client

from lightning_graphviz import GraphCallback, trace
from lightning_graphviz.cli import main
from lightning_graphviz.monitor.publisher import Publisher
from lightning_graphviz.outputs.page.app import App, download_headers, file_name
from lightning_graphviz.outputs.page.source import FileSource
from lightning_graphviz.outputs.tensorboard.eventfile import EventFile
from lightning_graphviz.outputs.tensorboard.graphdef import to_graphdef
from lightning_graphviz.outputs.tensorboard.source import EventSource
from lightning_graphviz.outputs.tensorboard.writer import EventWriter
from lightning_graphviz.storage.files import Place

OLD = DATA / "release-1" / "runs"


def train(logs, name, model, callback=None, **options):
    logger = TensorBoardLogger(logs, name="", version=name)
    return fit(model, callback, logger=logger, enable_checkpointing=False, **options)


def there_and_back(m, x, y):
    return regress(m, x, y).tanh() if m.global_step == 2 else regress(m, x, y)


def late_nan(m, x, y):
    return (regress(m, x, y) - 100 * (m.global_step == 3)).log()


def nan_within_a_step(m, x, y):
    return (regress(m, x, y) - 100 * (m.batch_idx == 5)).log()


def sgd(rate):
    return lambda m: torch.optim.SGD(m.parameters(), lr=rate)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    logs = tmp_path_factory.mktemp("logs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Publisher, "draws_pictures", False)
        train(logs, "back", Lit(there_and_back, sgd(0.1)), GraphCallback(every_n_steps=1), max_steps=5)
        train(logs, "nan", Lit(late_nan, sgd(0.001)), max_steps=5)
        train(logs, "spare", Lit(optimizers=sgd(0.1), net=mlp(), spare=mlp()), max_steps=12)
        train(logs, "twice", Lit(optimizers=sgd(0.1)), max_steps=3)
        train(logs, "twice", Lit(optimizers=sgd(0.2)), max_steps=6)
        train(logs, "alike", Lit(nan_within_a_step, sgd(0.1)), accumulate_grad_batches=8, max_steps=1)
        resumed = train(logs, "resumed", Lit(optimizers=sgd(0.1)), max_steps=3)
        resumed.save_checkpoint(logs / "at_3.ckpt")
        train(logs, "resumed", Lit(optimizers=sgd(0.1)), max_steps=7, ckpt_path=logs / "at_3.ckpt")
    return logs


def of_files(path):
    return Client(App(FileSource(str(path))))


def loaded(path):
    events = EventMultiplexer(size_guidance={"tensors": 10})
    events.AddRunsFromDirectory(str(path))
    events.Reload()
    return events


def of_events(path):
    return Client(App(EventSource(MultiplexerDataProvider(loaded(path), str(path)))))


@pytest.fixture(params=[of_files, of_events])
def open_page(request):
    return request.param


@pytest.fixture
def page(open_page, logs):
    return open_page(logs)


def get(page, route, **query):
    return page.get(f"/{route}", query_string=query)


def runs(page):
    return {run["name"]: run for run in get(page, "runs").json}


def labels(run):
    return [capture["label"] for capture in run["captures"]]


def ids(page, run):
    return [capture["id"] for capture in runs(page)[run]["captures"]]


def marks(page, run, kind):
    return [mark for mark in get(page, "history", run=run).json["marks"] if mark["kind"] == kind]


def last_steps(page, run):
    return [get(page, "history", run=run, capture=one).json["spans"][-1]["last"] for one in ids(page, run)]


def test_runs_have_labels_and_the_step_of_a_change(page):
    listed = runs(page)
    assert (labels(listed["back"]), listed["back"]["changes_at"]) == (["0", "2"], 2)
    assert (labels(listed["nan"]), listed["nan"]["changes_at"]) == (["0", "3"], None)


def test_a_second_fit_keeps_its_own_capture_and_history(logs):
    events, files = of_events(logs), of_files(logs)
    assert labels(runs(events)["twice"]) == ["0", "0 (fit 2)"]
    assert last_steps(events, "twice") == last_steps(files, "twice") + last_steps(files, "twice -v1") == [2, 5]


def test_two_captures_of_one_step_and_graph_are_both_kept(page):
    captures = runs(page)["alike"]["captures"]
    assert [(capture["label"], capture["warnings"]) for capture in captures] == [("0", 0), ("0 (capture 2)", 1)]


def test_a_resumed_run_has_one_history(page):
    assert labels(runs(page)["resumed"]) == ["0", "3 (fit 2)"]
    assert last_steps(page, "resumed") == [6, 6]
    assert [span["first"] for span in get(page, "history", run="resumed").json["spans"]] == list(range(7))
    assert [mark["capture"] for mark in marks(page, "resumed", "capture")] == ids(page, "resumed")


def test_resumes_into_other_folders_are_one_run_whose_captures_all_open():
    checkpoint = fit(Lit()).checkpoint_callback.best_model_path
    for steps in (5, 7):
        fit(Lit(), ckpt_path=checkpoint, max_steps=steps)
    page = of_files("lightning_logs")
    assert {name: labels(run) for name, run in runs(page).items()} == {"version_0": ["0", "3 (fit 2)", "3 (fit 3)"]}
    assert last_steps(page, "version_0") == [6, 6, 6]
    Path("lightning_logs/version_0/checkpoints/graphs/step=0/history.json").write_text("{")
    first, _, last = ids(page, "version_0")
    assert "the history is damaged" in get(page, "history", run="version_0", capture=first).json["error"]
    assert get(page, "history", run="version_0", capture=last).json["spans"][0]["first"] == 3


def test_the_settings_that_vary(page):
    sweep = get(page, "sweep").json
    (rate,) = [name for name in sweep["varying"] if name.endswith("lr")]
    assert [sweep["runs"][run][rate] for run in ("back", "nan")] == ["0.1", "0.001"]
    assert not any("momentum" in name for name in sweep["varying"])


def test_the_history_marks_changes_returns_and_warnings(page):
    first, second = ids(page, "back")
    assert [(mark["step"], mark["text"], mark["capture"]) for mark in marks(page, "back", "graph")] == [
        (2, "The graph changes", second),
        (3, "The graph returns to that of step 0", first),
    ]
    found = [(mark["step"], mark["code"], mark["capture"]) for mark in marks(page, "nan", "finding")]
    assert found == [(3, "non-finite-loss", ids(page, "nan")[1])]
    history = get(page, "history", run="back").json
    assert history["modules"] == ["net.0", "net.2"]
    assert [(span["first"], len(span["sizes"])) for span in history["spans"]] == [(step, 2) for step in range(5)]


def test_runs_of_the_first_release(open_page):
    page = open_page(OLD)
    assert runs(page)["thawed"]["changes_at"] == 2
    history = get(page, "history", run="thawed").json
    assert (history["modules"], history["spans"]) == ([], [])
    assert [(mark["step"], mark["kind"]) for mark in history["marks"]] == [(0, "capture"), (2, "capture"), (2, "graph")]
    assert marks(page, "faulty", "finding")
    assert get(page, "sweep").json["varying"] == []


def test_downloads_are_named_after_their_runs(page):
    first, second = ids(page, "back")
    where = {"run": "back", "capture": second, "format": "dot"}
    assert get(page, "download", **where).headers["Content-Disposition"].endswith('"back_step=2_loss.dot"')
    compared = get(page, "download", base_run="back", base_capture=first, **where)
    assert unquote(compared.headers["X-File-Name"]) == "back_step=0_vs_back_step=2.dot"


def test_any_name_gives_a_safe_file_name():
    name = file_name(['../a"\r\n/b', "é" * 300 + "_seed=3", "vs", "長" * 300], "svg")
    assert name.startswith("a_b_é")
    assert "_seed=3_vs_長" in name
    assert len(name.encode()) < 255
    assert all(value.isascii() for value in download_headers(name).values())


def test_a_missing_or_damaged_side_is_named(logs):
    shutil.copytree(logs, "logs")
    page = of_files("logs")
    Path("logs/nan/graphs/step=0/capture.json").write_text('{"format"')
    Path("logs/nan/graphs/step=3/capture.json").write_text("")
    assert labels(runs(page)["nan"]) == ["damaged", "damaged (capture 2)"]
    assert "nan" not in get(page, "sweep").json["runs"]
    for base, run, status, words in [
        ("gone", "back", 404, "From run 'gone'"),
        ("back", "gone", 404, "To run 'gone'"),
        ("nan", "back", 422, "From run 'nan'"),
        ("back", "nan", 422, "To run 'nan'"),
    ]:
        answer = get(page, "view", base_run=base, base_capture="step=0", run=run, capture="step=0")
        assert (answer.status_code, words in answer.json["error"]) == (status, True)
    assert get(page, "history", run="gone").status_code == 404


def test_torchviz_files_are_found_by_their_content():
    trace(torch.ones(1, requires_grad=True).exp()).save("a.dot")
    dot = Path("a.dot").read_text(encoding="utf-8")
    Path("model").write_text(dot, encoding="utf-8")
    Path("net_v1.2").write_text(f"// a comment\n{dot}", encoding="utf-16")
    Path("model.pdf").write_bytes(b"%PDF-1.5 digraph {")
    Path("model.png").write_bytes(b"\x89PNG\r\n")
    Path("README").write_text("digraph is a word")
    page = of_files(".")
    assert {name: labels(run) for name, run in runs(page).items()} == {
        "a.dot": ["0"],
        "model": ["0"],
        "net_v1.2": ["0"],
    }


def test_view_says_what_to_do_with_a_folder_without_graphs(capsys):
    Path("logs/version_0").mkdir(parents=True)
    assert main(["view", "logs"]) == 2
    assert "GraphCallback()" in capsys.readouterr().err
    shutil.copy(OLD / "gan" / "events.out.tfevents.0.release", "logs/version_0")
    assert main(["view", "logs"]) == 2
    assert "tensorboard --logdir logs" in capsys.readouterr().err


def reports(events, run):
    return [(event.step, event.tensor_proto.string_val[0].decode()) for event in events.Tensors(run, "autograd/report")]


def test_the_text_tab_gets_only_the_settled_report(logs):
    events = loaded(logs / "spare")
    (record,) = events.GetAccumulator(".").PluginTagToContent("lightning_graphviz")
    assert len(events.Tensors(".", record)) > 1
    written = (logs / "spare/graphs/step=0/report.md").read_text(encoding="utf-8")
    assert reports(events, ".") == [(0, re.sub("(?s)## How the run went.*?(?=## )", "", written))]


def test_a_late_revision_says_so_and_costs_no_later_report():
    writer = EventWriter(EventFile(Place("events")))
    for step, report in [(0, "early"), (0, "early"), (9, "later"), (0, "revised")]:
        writer.add_report(step, report)
    first, second, (step, revised), last = reports(loaded("events"), ".")
    assert (first, second, last) == ((0, "early"), (9, "later"), (9, "later"))
    assert (step, revised.startswith("**Revised.**"), revised.endswith("revised")) == (0, True, True)


def test_the_graphs_tab_has_shapes_on_the_ops_and_not_along_the_edges():
    nodes = to_graphdef(trace(torch.ones(2, 3, requires_grad=True).exp())).node
    assert all(shape.unknown_rank for node in nodes for shape in node.attr["_output_shapes"].list.shape)
    assert nodes[0].attr["output shape"].s == b"(2, 3)"
