"""Sends a capture's artifacts to TensorBoard and to Weights & Biases. `mlflow/` has a third sink.

A sink takes the service's own client and knows no trainer. A client library is imported only by the
user who logs with it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from ..values.graph import Capture
from .artifacts import Artifact, Dot, Image, Markdown, Overview, Record, files_among
from .formats import Format
from .tensorboard.eventfile import EventFile
from .tensorboard.writer import EventWriter, fenced_dot

SECONDS_FOR_A_SERVICE = 5.0  # that the end of training waits for an answer


class Sink(Protocol):
    """Each is called on a thread of its own."""

    patience: float = SECONDS_FOR_A_SERVICE
    shows_overviews: bool = False  # each costs a layout, so they are drawn only for a sink that shows them

    def send(self, capture: Capture, artifacts: Sequence[Artifact], folder: str) -> None:
        """Called with the record and the texts, then with each picture, and again when the findings change.

        `folder` is where the files were written, or empty if they could not be.
        """

    def send_settled_report(self, step: int, report: str) -> None:
        """Called once the findings wait for no more batches. It is for a sink that can't take a report back."""
        return

    def send_history(self, encoded: bytes) -> None:
        """Called ever more seldom, and at the run's end. Only TensorBoard takes it."""
        return

    def finish(self) -> None:
        """Called when the user waits for the files. More may be sent afterwards."""
        return


def _try_all(writes: Iterable[Callable[[], None]]) -> None:
    """Raise the first failure only after every write was tried: a small one may fit where a large one did not."""
    failures = []
    for write in writes:
        try:
            write()
        except Exception as error:
            failures.append(error)
    if failures:
        raise failures[0]


class TensorBoardSink(Sink):
    shows_overviews = True

    def __init__(self, file: EventFile) -> None:
        self._events, self.patience = EventWriter(file), file.folder.patience

    def send(self, capture: Capture, artifacts: Sequence[Artifact], folder: str) -> None:
        _try_all(write for artifact in artifacts for write in self._writes(capture, artifact, folder))

    def send_settled_report(self, step: int, report: str) -> None:
        self._events.add_report(step, report)

    def send_history(self, encoded: bytes) -> None:
        self._events.add_history(encoded)

    def _writes(self, capture: Capture, artifact: Artifact, folder: str) -> Iterator[Callable[[], None]]:
        """One write for each event that shows the artifact."""
        events, step = self._events, capture.step
        match artifact:
            case Record():
                yield partial(events.add_capture, capture, artifact.data, folder)
            case Markdown() if artifact.name != "report":  # that waits until it is settled
                yield partial(events.add_text, artifact.name, step, artifact.data.decode())
            case Dot():
                text = fenced_dot(artifact.data.decode(), f"{folder}/{artifact.file_name}" if folder else "")
                yield partial(events.add_text, f"{artifact.graph.name}/dot", step, text)
                yield partial(events.add_graph, artifact.graph, step)
            case Image(format=Format.PNG):
                yield partial(events.add_image, f"{artifact.name}/picture", step, artifact.data)
            case Overview():
                yield partial(events.add_image, f"{artifact.name}/overview", step, artifact.data)


class WandbSink(Sink):
    def __init__(self, run: Any) -> None:
        """`run` is a `wandb.Run`."""
        import wandb

        self._run, self._make_image = run, wandb.Image

    def send(self, capture: Capture, artifacts: Sequence[Artifact], folder: str) -> None:
        run = self._run
        if any(isinstance(artifact, Record) for artifact in artifacts):
            if "graph_fingerprint" not in run.config:  # runs are grouped by their config
                run.config.update({"graph_fingerprint": capture.fingerprint})
            run.summary["graph_warnings"] = len(capture.warnings)
        copies = Path(run.dir, "graphs", f"step={capture.step}")
        copies.mkdir(parents=True, exist_ok=True)
        for file in files_among(artifacts):
            path = copies / file.file_name
            path.write_bytes(file.data)
            run.save(str(path), base_path=run.dir, policy="end")
            if isinstance(file, Image) and file.format is Format.PNG:
                # Uncommitted, it joins the user's next row and leaves the run's step alone.
                run.log({f"autograd/{file.name}": self._make_image(str(path))}, commit=False)
