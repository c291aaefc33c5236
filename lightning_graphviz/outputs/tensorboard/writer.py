"""A capture's texts, pictures, graph and record as TensorBoard's summaries (docs/reference/formats.md)."""

import gzip
import re
import struct
import time
from typing import Any

import msgspec
from tensorboard.compat.proto.config_pb2 import RunMetadata
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import DATA_CLASS_BLOB_SEQUENCE, DATA_CLASS_TENSOR, Summary
from tensorboard.compat.proto.types_pb2 import DT_STRING

from ...storage.history import encode as encode_history
from ...values.graph import Capture, Graph
from ...values.history import History
from ...values.text import markdown
from ..page.source import header_of
from . import HISTORY_PLUGIN_NAME, HISTORY_TAG, HISTORY_TAIL_TAG, PLUGIN_NAME
from .eventfile import EventFile
from .graphdef import to_graphdef

MOST_DOT_CHARS = 100_000  # the Text tab takes about a second for each megabyte
_REVISED = "**Revised.** This replaces any earlier report of its step.\n\n"
_GZIP_LEVEL = 3  # quick, and a record repeats itself so much that it still packs well
_MOST_SPANS_IN_A_TAIL = 12
_RGBA = 4  # TensorBoard's number for the colour space


def fenced_dot(dot: str, where: str) -> str:
    shown = dot if len(dot) <= MOST_DOT_CHARS else dot[: dot.rindex("\n", 0, MOST_DOT_CHARS) + 1]
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", shown))])
    cut = f"**Cut off** after {len(shown):,} of {len(dot):,} characters. " if shown != dot else ""
    place = f"The whole graph is in {markdown(where)}" if where else "It could not be written to a file."
    return f"{cut}{place}\n\n{fence}\n{shown}{fence}\n"


class EventWriter:
    def __init__(self, file: EventFile) -> None:
        self._file = file
        self._revisions, self._whole_history = 0, History()
        self._fit = f"/fit={time.time_ns() // 1000}"  # ends our tags, as several fits may log to one folder
        self._reports: dict[int, str] = {}

    def _add(self, summary: Any, step: int) -> None:
        self._file.write(Event(wall_time=time.time(), step=step, summary=summary))

    def _strings(self, tag: str, step: int, strings: list[bytes], plugin: str, content: bytes = b"") -> None:
        summary = Summary()
        value = summary.value.add(tag=tag)
        value.metadata.plugin_data.plugin_name, value.metadata.plugin_data.content = plugin, content
        value.metadata.data_class = DATA_CLASS_TENSOR if plugin == "text" else DATA_CLASS_BLOB_SEQUENCE
        value.tensor.dtype = DT_STRING
        value.tensor.string_val.extend(strings)
        if plugin != "text":
            value.tensor.tensor_shape.dim.add(size=len(strings))
        self._add(summary, step)

    def add_text(self, tag: str, step: int, text: str) -> None:
        self._strings(f"autograd/{tag}", step, [text.encode()], "text")

    def add_report(self, step: int, report: str) -> None:
        """Given a step again, the Python loader keeps both texts, and the fast one drops all from that step on."""
        if self._reports.get(step, "").removeprefix(_REVISED) == report:
            return
        self._reports[step] = _REVISED + report if step in self._reports else report
        for at in sorted(at for at in self._reports if at >= step):
            self.add_text("report", at, self._reports[at])

    def add_image(self, tag: str, step: int, png: bytes) -> None:
        width, height = struct.unpack(">II", png[16:24])  # the first fields of a PNG's header
        image = Summary.Image(width=width, height=height, colorspace=_RGBA, encoded_image_string=png)
        self._add(Summary(value=[Summary.Value(tag=f"autograd/{tag}", image=image)]), step)

    def add_graph(self, graph: Graph, step: int) -> None:
        """Tagged, so that it stands beside the user's `log_graph`; by step, as only a tag's last is served."""
        metadata = RunMetadata()
        metadata.function_graphs.add().pre_optimization_graph.CopyFrom(to_graphdef(graph))
        tag = f"autograd/{graph.name}" + (f"/step={step}" if step else "")
        self._strings(tag, step, [metadata.SerializeToString()], "graph_run_metadata_graph", b"1")

    def add_capture(self, capture: Capture, encoded: bytes, again: int) -> None:
        """Under a tag of its own, as TensorBoard keeps only a sample of a tag's steps."""
        tag = f"autograd/record/step={capture.step}/{capture.fingerprint}" + (f"/again={again}" if again else "")
        self._add_revision(tag, [msgspec.json.encode(header_of(capture)), _packed(encoded)], PLUGIN_NAME)

    def add_history(self, history: History) -> None:
        """An event file only grows, so between two whole histories only the latest spans are added."""
        whole = self._whole_history
        settled = max(0, len(whole.spans) - 2)  # the last ones may still have been filling
        has_same_start = history.spans[:settled] == whole.spans[:settled] and _names(history) == _names(whole)
        if settled and has_same_start and len(history.spans) - settled <= _MOST_SPANS_IN_A_TAIL:
            tag, history = HISTORY_TAIL_TAG, history.since(whole.spans[settled].first)
        else:
            tag, self._whole_history = HISTORY_TAG, history
        self._add_revision(tag, [_packed(encode_history(history))], HISTORY_PLUGIN_NAME)

    def _add_revision(self, tag: str, blobs: list[bytes], plugin: str) -> None:
        """Each takes the next step: of two events at one step, a loader may serve the first."""
        self._revisions += 1
        self._strings(tag + self._fit, self._revisions, blobs, plugin)


def _names(history: History) -> list[str]:
    return [series.name for series in history.series]


def _packed(encoded: bytes) -> bytes:
    return gzip.compress(encoded, _GZIP_LEVEL, mtime=0)
