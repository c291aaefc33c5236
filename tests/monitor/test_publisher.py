"""Artifacts on their way to the folder and the sinks, without a trainer."""

import threading
from pathlib import Path

import pytest
from helpers import svg_text
from msgspec.structs import replace

from lightning_graphviz import GraphError, diff, load
from lightning_graphviz.integrations.lightning_loggers import sinks_for
from lightning_graphviz.monitor.options import MonitorOptions
from lightning_graphviz.monitor.publisher import Entry, Publisher
from lightning_graphviz.outputs.loggers import Sink, TensorBoardSink
from lightning_graphviz.outputs.tensorboard.eventfile import EventFile
from lightning_graphviz.storage.files import Place
from lightning_graphviz.values.graph import Capture, Finding, Graph
from lightning_graphviz.values.nodes import Node

NODES = (Node("leaf"), Node("op", "SinBackward0", (0,)), Node("output", inputs=(1,)))
CAPTURE = Capture((Graph(NODES),))
JUDGED = replace(CAPTURE, findings=(Finding("no-gradient", "warning", ("head",), "head gets no gradient"),))


class Spy(Sink):
    def __init__(self):
        self.deliveries = []

    def send(self, delivery):
        self.deliveries.append(delivery)

    @property
    def sent(self):
        return [[f"{name}.{kind}" for name, kind, _ in delivery.artifacts] for delivery in self.deliveries]


def publish(sinks, *revisions):
    """The failures, after each revision of one capture is written."""
    publisher = Publisher(Place("graphs"), sinks, MonitorOptions(), print)
    entry = Entry()
    for capture in revisions:
        publisher.publish(entry, capture)
        publisher.flush()
    return list(publisher.failures)


def tensorboard():
    return TensorBoardSink(EventFile(Place("events")))


def events():
    return next(Path("events").iterdir()).read_bytes()


def test_a_record_is_written_again_when_its_findings_change():
    spy = Spy()
    assert publish([spy, tensorboard()], CAPTURE, JUDGED) == []
    assert spy.sent == [["capture.json", "loss.dot", "report.md"], ["capture.json", "report.md"]]
    assert load("graphs").findings == JUDGED.findings
    assert events().count(b"autograd/record/") == 2


@pytest.mark.pictures
def test_no_overview_is_drawn_unless_a_sink_shows_it():
    spy = Spy()
    assert publish([spy], CAPTURE) == []
    assert spy.sent[-1] == ["loss.svg", "loss.png"]


@pytest.mark.pictures
def test_a_name_is_not_read_as_a_file_name():
    assert publish([tensorboard()], Capture((Graph(NODES, "loss.overview"),))) == []
    assert Path("graphs/step=0/loss.overview.png").exists()
    assert b"autograd/loss.overview/picture" in events()


def test_a_record_that_does_not_fit_leaves_tensorboard_the_rest():
    class Cramped(EventFile):
        def write(self, event):
            if "record" in event.summary.value[0].tag:
                raise OSError("no room")
            super().write(event)

    (failure,) = publish([TensorBoardSink(Cramped(Place("events")))], CAPTURE)
    assert str(failure) == "no room"
    assert b"autograd/report" in events()
    assert b"autograd/loss/dot" in events()


def test_an_artifact_that_cannot_be_made_spares_the_others(monkeypatch):
    monkeypatch.setattr("lightning_graphviz.monitor.publisher.complete_dot", lambda graph: 1 / 0)
    assert [type(failure) for failure in publish([], CAPTURE)] == [ZeroDivisionError]
    assert sorted(path.name for path in Path("graphs/step=0").iterdir()) == ["capture.json", "report.md"]


def test_a_logger_that_cannot_start_costs_only_itself():
    class MLFlowLogger:
        @property
        def experiment(self):
            raise ConnectionError("the server is down")

    class TensorBoardLogger:
        experiment, log_dir = None, "events"

    class Derived(TensorBoardLogger):
        pass

    (failure,) = publish(sinks_for([MLFlowLogger(), object(), Derived()]), CAPTURE, JUDGED)
    assert isinstance(failure, GraphError)
    assert "MLFlowLogger: ConnectionError: the server is down" in str(failure)
    assert b"autograd/report" in events()
    assert load("graphs").fingerprint == CAPTURE.fingerprint


def test_a_logger_hears_of_the_runs_warnings_and_gets_a_path_for_each_capture():
    spy, first = Spy(), Entry()
    nan = replace(CAPTURE, step=5, findings=(Finding("non-finite-loss", "warning", ("loss",), "the loss is NaN"),))
    publisher = Publisher(Place("graphs"), [spy], MonitorOptions(), print)
    for entry, capture in [
        (first, JUDGED),
        (Entry(), nan),
        (Entry(), replace(CAPTURE, step=5)),
        (first, CAPTURE),  # its warning is withdrawn
        (Entry(), replace(nan, step=6)),
    ]:
        publisher.publish(entry, capture)
    publisher.flush()
    assert [delivery.run_warnings for delivery in spy.deliveries] == [1, 2, 2, 1, 1]
    assert [delivery.path for delivery in spy.deliveries] == [f"graphs/step={step}" for step in (0, 5, 5.1, 0, 6)]


@pytest.mark.pictures
@pytest.mark.parametrize(
    "baseline", ["/home/private/base", "https://private.example/runs/base?private=1", "ftp://me:private@base"]
)
def test_nothing_stored_holds_an_absolute_path_or_a_url(baseline, tmp_path, monkeypatch):
    folder = tmp_path / "private" / "ours" / "graphs"
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    publisher = Publisher(Place(str(folder)), [tensorboard()], MonitorOptions(), print)
    changed = Capture((Graph((NODES[0], replace(NODES[1], name="CosBackward0"), NODES[2])),))
    publisher.publish(Entry(diff(CAPTURE, changed), baseline, baseline), changed)
    publisher.flush()
    assert not publisher.failures
    files = {path.name: path.read_bytes() for path in (folder / "step=0").iterdir()}
    assert files["diff.md"].decode().startswith("# Compared with …/base\n")
    assert "after: …/ours" in svg_text(files["diff.svg"])
    assert b"The whole graph is in step=0/loss.dot" in events()
    assert not any(b"private" in data for data in [*files.values(), events()])


def test_a_slow_disk_is_told_and_is_no_failure(monkeypatch):
    release, said = threading.Event(), []
    monkeypatch.setattr("lightning_graphviz.monitor.publisher.SECONDS_BEFORE_A_WARNING", 0.01)
    monkeypatch.setattr(Place, "write", lambda *_: release.wait())
    publisher = Publisher(Place("graphs"), [], MonitorOptions(), said.append)
    publisher.publish(Entry(), JUDGED)
    publisher.wait_for_records()
    assert said == ["writing to graphs is slow, so the next warning is not on disk yet"]
    release.set()
    publisher.flush()
    assert not publisher.failures
