"""Sends a capture to the trainer's loggers: TensorBoard, Weights & Biases and MLflow.

Loggers are known by their classes' names: `lightning` and `pytorch_lightning` each have their own, and
a client library is imported only by the user who logs with it.
"""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from ..storage.files import Place
from ..storage.record import FILE_NAME
from ..values.graph import Capture
from .tensorboard.eventfile import EventFile, appendable_file
from .tensorboard.writer import EventWriter, fenced_dot

Files = dict[str, bytes]  # by file name
OVERVIEW = ".overview.png"  # only TensorBoard's small cards need it


class Sink(Protocol):
    def send(self, capture: Capture, files: Files, folder: str) -> None:
        """Called once with the record and the texts, and again with the pictures."""


class TensorBoardSink:
    def __init__(self, logger: Any) -> None:
        writer = logger.experiment
        self._events = EventWriter(EventFile(Place(str(logger.log_dir)), appendable_file(writer)))

    def send(self, capture: Capture, files: Files, folder: str) -> None:
        events, step = self._events, capture.step
        for name, data in files.items():
            stem = name.partition(".")[0]
            if name == FILE_NAME:
                events.record(capture, data)
            elif name.endswith(".md"):
                events.text(stem, step, data.decode())
            elif name.endswith(".dot"):
                events.text(f"{stem}/dot", step, fenced_dot(data.decode(), folder and f"{folder}/{name}"))
                events.graph(capture.graph(stem), step)
            elif name.endswith(".png"):
                events.image(f"{stem}/{'overview' if name.endswith(OVERVIEW) else 'picture'}", step, data)


@contextmanager
def _on_disk(files: Files) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="lightning-graphviz-") as folder:
        for name, data in files.items():
            if not name.endswith(OVERVIEW):
                Path(folder, name).write_bytes(data)
        yield Path(folder)


class WandbSink:
    def __init__(self, logger: Any) -> None:
        import wandb

        self._run, self._image = logger.experiment, wandb.Image

    def send(self, capture: Capture, files: Files, folder: str) -> None:
        run = self._run
        if FILE_NAME in files:
            if "graph_fingerprint" not in run.config:  # runs are grouped by their config
                run.config.update({"graph_fingerprint": capture.fingerprint})
            run.summary["graph_warnings"] = len(capture.warnings)
        home = Path(run.dir, "graphs", f"step={capture.step}")
        home.mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            if not name.endswith(OVERVIEW):
                (home / name).write_bytes(data)
                run.save(str(home / name), base_path=run.dir, policy="end")
            if name.endswith(".png") and not name.endswith(OVERVIEW):
                # Uncommitted, it joins the user's next row and leaves the run's step alone.
                run.log({f"autograd/{name.removesuffix('.png')}": self._image(str(home / name))}, commit=False)


class MLflowSink:
    def __init__(self, logger: Any) -> None:
        self._client, self._run = logger.experiment, logger.run_id
        self._tagged = False

    def send(self, capture: Capture, files: Files, folder: str) -> None:
        # Synchronous, so that nothing of ours enters the queue that the user's metrics wait in.
        if not self._tagged:
            self._client.set_tag(self._run, "graph_fingerprint", capture.fingerprint, synchronous=True)
            self._tagged = True
        self._client.set_tag(self._run, "graph_warnings", str(len(capture.warnings)), synchronous=True)
        with _on_disk(files) as copies:
            self._client.log_artifacts(self._run, str(copies), f"graphs/step={capture.step}")


def sinks_for(loggers: Iterable[Any]) -> list[Sink]:
    known: dict[str, Any] = {"TensorBoardLogger": TensorBoardSink, "WandbLogger": WandbSink, "MLFlowLogger": MLflowSink}
    found = (
        (logger, [known[kind.__name__] for kind in type(logger).__mro__ if kind.__name__ in known])
        for logger in loggers
    )
    return [sinks[0](logger) for logger, sinks in found if sinks]
