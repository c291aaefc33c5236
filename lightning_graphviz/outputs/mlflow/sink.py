"""Hands artifacts to `uploader.py`, in a process of its own.

In the user's process, the retries of MLflow's client would draw from Python's random generator. The process also
finishes a slow upload after the training has ended.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen, TimeoutExpired

from ...values.errors import GraphError
from ...values.graph import Capture
from ..artifacts import Artifact, Record, files_among
from ..loggers import SECONDS_FOR_A_SERVICE, Sink

_UPLOADER = Path(__file__).with_name("uploader.py")


class MLflowSink(Sink):
    patience = 30.0  # for the uploader to import MLflow

    def __init__(self, tracking_uri: str, run_id: str) -> None:
        self._tracking_uri, self._run_id = tracking_uri, run_id
        self._uploader: Popen[str] | None = None
        self._has_fingerprint = False

    def _start(self) -> Popen[str]:
        environment = {
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
            **os.environ,
            "MLFLOW_TRACKING_URI": self._tracking_uri,
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        command = [sys.executable, str(_UPLOADER), self._run_id]
        return Popen(
            command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment, text=True, start_new_session=True
        )

    def send(self, capture: Capture, artifacts: Sequence[Artifact], folder: str) -> None:
        tags = {} if self._has_fingerprint else {"graph_fingerprint": capture.fingerprint}  # of the first capture
        self._has_fingerprint = True
        if any(isinstance(artifact, Record) for artifact in artifacts):
            tags["graph_warnings"] = str(len(capture.warnings))
        copies = tempfile.mkdtemp(prefix="lightning-graphviz-")
        try:
            for file in files_among(artifacts):
                Path(copies, file.file_name).write_bytes(file.data)
        finally:  # the uploader removes the folder
            self._uploader = self._uploader or self._start()
            job = {"tags": tags, "folder": copies, "path": f"graphs/step={capture.step}"}
            print(json.dumps(job), file=self._uploader.stdin, flush=True)

    def send_history(self, encoded: bytes) -> None:
        """By now the first captures are sent, and an idle uploader would only hold memory."""
        self.finish()

    def finish(self) -> None:
        uploader, self._uploader = self._uploader, None
        if uploader is None or uploader.stdout is None:
            return
        has_started = os.read(uploader.stdout.fileno(), 1)  # unbuffered, as `communicate` reads the rest
        try:
            output, _ = uploader.communicate("\n", SECONDS_FOR_A_SERVICE)
        except TimeoutExpired:
            uploader.stdout.close()
            raise GraphError("MLflow is slow to answer, so the graph's upload goes on in the background") from None
        failure = output.partition("\n")[2].strip() if has_started else "its client did not start"
        if failure:
            raise GraphError(f"the graph could not be sent to MLflow: {failure}")
