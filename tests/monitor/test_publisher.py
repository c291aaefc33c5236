"""Artifacts on their way to the folder and the sinks, without a trainer."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from lightning_graphviz import GraphError, load
from lightning_graphviz.integrations.lightning_loggers import sinks_for
from lightning_graphviz.monitor.publisher import Entry, Publisher
from lightning_graphviz.outputs.artifacts import Dot, Image, Markdown, Record
from lightning_graphviz.outputs.loggers import Sink, TensorBoardSink
from lightning_graphviz.outputs.tensorboard.eventfile import EventFile
from lightning_graphviz.picture.options import PictureOptions
from lightning_graphviz.storage.files import Place
from lightning_graphviz.values.graph import Capture, Finding, Graph
from lightning_graphviz.values.nodes import Node

NODES = (Node("leaf"), Node("op", "SinBackward0", (0,)), Node("output", inputs=(1,)))
CAPTURE = Capture((Graph(NODES),))
JUDGED = replace(CAPTURE, findings=(Finding("no-gradient", "warning", ("head",), "head gets no gradient"),))


class Spy(Sink):
    def __init__(self):
        self.sent = []

    def send(self, capture, artifacts, folder):
        self.sent.append([type(artifact) for artifact in artifacts])


def publish(sinks, *revisions):
    """The failures, after each revision of one capture is written."""
    publisher = Publisher(Place("graphs"), sinks, SimpleNamespace(picture=PictureOptions(), timeout=60), print)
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
    assert spy.sent == [[Record, Dot, Markdown], [Record, Markdown]]
    assert load("graphs").findings == JUDGED.findings
    assert events().count(b"autograd/record/") == 2


@pytest.mark.pictures
def test_no_overview_is_drawn_unless_a_sink_shows_it():
    spy = Spy()
    assert publish([spy], CAPTURE) == []
    assert spy.sent[-1] == [Image, Image]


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
    assert len(publish([], CAPTURE)) == 1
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
