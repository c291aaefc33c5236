"""What is made of a capture, and the sinks that take it to TensorBoard, Weights & Biases and MLflow.

A sink takes the service's own client and knows no trainer. A client library is imported only by the
user who logs with it.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired
from typing import Any, Literal, NamedTuple

from ..values.errors import GraphError
from ..values.graph import Capture
from ..values.history import History
from .tensorboard.eventfile import EventFile
from .tensorboard.writer import EventWriter, fenced_dot

SECONDS_FOR_A_SERVICE = 5.0  # that the end of training waits for an answer


class Artifact(NamedTuple):
    """An `overview` is a PNG for one of TensorBoard's small cards. Any other kind is a file's suffix."""

    name: str  # "capture", "report", "diff", or a loss's
    kind: Literal["json", "md", "dot", "svg", "png", "overview"]
    data: bytes


class Delivery(NamedTuple):
    """Some of one capture's artifacts: the record with the texts, or one picture."""

    capture: Capture
    artifacts: Sequence[Artifact]
    again: int  # how many earlier captures of this fit have the same step
    folder: str  # the name of the one that has its files; empty if they could not be written
    run_warnings: int  # of all captures so far

    @property
    def files(self) -> dict[str, bytes]:
        return {f"{name}.{kind}": data for name, kind, data in self.artifacts if kind != "overview"}

    @property
    def path(self) -> str:
        """Where a service keeps the files."""
        return f"graphs/step={self.capture.step}" + (f".{self.again}" if self.again else "")


class Sink:
    """Each is called on a thread of its own."""

    patience = SECONDS_FOR_A_SERVICE
    shows_overviews = False  # each costs a layout, so they are drawn only for a sink that shows them

    def send(self, delivery: Delivery) -> None:
        """Called again with the same artifacts when the findings change."""

    def send_settled_report(self, step: int, report: str) -> None:
        """Called once the findings wait for no more batches. It is for a sink that can't take a report back."""

    def send_history(self, history: History) -> None:
        """Called twice a minute, and at the run's end. Only TensorBoard takes it."""

    def rest(self) -> None:
        """Called now and then, to free what is not needed between captures. It waits for no service."""

    def finish(self) -> str:
        """Called when the user waits for the files. It may return a remark. More may be sent afterwards."""
        return ""


class TensorBoardSink(Sink):
    shows_overviews = True

    def __init__(self, file: EventFile) -> None:
        self._events, self.patience = EventWriter(file), file.folder.patience

    def send(self, delivery: Delivery) -> None:
        failures = []
        for artifact in delivery.artifacts:
            try:
                self._add(artifact, delivery)
            except Exception as error:  # a small one may fit where a large one did not
                failures.append(error)
        if failures:
            raise failures[0]

    def _add(self, artifact: Artifact, delivery: Delivery) -> None:
        name, kind, data = artifact
        events, capture = self._events, delivery.capture
        if kind == "json":
            events.add_capture(capture, data, delivery.again)
        elif kind == "md" and name != "report":  # that waits until it is settled
            events.add_text(name, capture.step, data.decode())
        elif kind == "dot":
            file = f"{delivery.folder}/{name}.dot" if delivery.folder else ""
            try:
                events.add_text(f"{name}/dot", capture.step, fenced_dot(data.decode(), file))
            finally:
                events.add_graph(capture.graph(name), capture.step)
        elif kind == "png":
            events.add_image(f"{name}/picture", capture.step, data)
        elif kind == "overview":
            events.add_image(f"{name}/overview", capture.step, data)

    def send_settled_report(self, step: int, report: str) -> None:
        self._events.add_report(step, report)

    def send_history(self, history: History) -> None:
        self._events.add_history(history)


class WandbSink(Sink):
    def __init__(self, run: Any) -> None:
        """`run` is a `wandb.Run`."""
        import wandb

        self._run, self._make_image = run, wandb.Image

    def send(self, delivery: Delivery) -> None:
        run = self._run
        if "graph_fingerprint" not in run.config:  # runs are grouped by their config
            run.config.update({"graph_fingerprint": delivery.capture.fingerprint})
        run.summary["graph_warnings"] = delivery.run_warnings
        copies = Path(run.dir, delivery.path)
        copies.mkdir(parents=True, exist_ok=True)
        for name, data in delivery.files.items():
            (copies / name).write_bytes(data)
            run.save(str(copies / name), base_path=run.dir, policy="end")
        for name, kind, _ in delivery.artifacts:
            if kind == "png":
                # Uncommitted, it joins the user's next row and leaves the run's step alone.
                run.log({f"autograd/{name}": self._make_image(str(copies / f"{name}.png"))}, commit=False)


class MLflowSink(Sink):
    """Hands the files to `mlflow_uploader.py`, in a process of its own.

    In the user's process, the retries of MLflow's client would draw from Python's random generator. The process also
    finishes a slow upload after the training has ended.
    """

    def __init__(self, tracking_uri: str, run_id: str) -> None:
        self._tracking_uri, self._run_id = tracking_uri, run_id
        self._seconds = SECONDS_FOR_A_SERVICE
        self.patience = self._seconds + 2  # `finish` gives up before anyone gives up on it
        self._uploader: Popen[str] | None = None
        self._fingerprint = ""  # of the first capture
        self._last_copies = ""  # the uploader removes each folder of copies when it is done with it

    def _start_uploader(self) -> Popen[str]:
        environment = {
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
            **os.environ,
            "MLFLOW_TRACKING_URI": self._tracking_uri,
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        # As a module, since a script would import from its own folder first, where `tensorboard` is ours.
        command = [sys.executable, "-m", f"{__package__}.mlflow_uploader", self._run_id]
        return Popen(
            command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment, text=True, start_new_session=True
        )

    def send(self, delivery: Delivery) -> None:
        self._fingerprint = self._fingerprint or delivery.capture.fingerprint
        tags = {"graph_fingerprint": self._fingerprint, "graph_warnings": str(delivery.run_warnings)}
        self._last_copies = copies = tempfile.mkdtemp(prefix="lightning-graphviz-")
        try:
            for name, data in delivery.files.items():
                Path(copies, name).write_bytes(data)
        finally:  # or the folder would stay
            self._uploader = self._uploader or self._start_uploader()
            job = {"tags": tags, "folder": copies, "path": delivery.path}
            print(json.dumps(job), file=self._uploader.stdin, flush=True)

    def rest(self) -> None:
        """An idle uploader would only hold memory."""
        if not os.path.exists(self._last_copies):
            self.finish()

    def finish(self) -> str:
        uploader, self._uploader = self._uploader, None
        if uploader is None or uploader.stdout is None:
            return ""
        remark = ""
        try:
            failure, _ = uploader.communicate("\n", self._seconds)
        except TimeoutExpired as timeout:  # being slow is no failure, and must not end a strict run
            uploader.stdout.close()
            failure = (timeout.stdout or b"").decode(errors="replace")
            remark = "MLflow is slow to answer, so the graph's upload goes on in the background"
        if failure or uploader.returncode:
            raise GraphError(f"the graph could not be sent to MLflow: {failure.strip() or 'its client did not start'}")
        return remark
