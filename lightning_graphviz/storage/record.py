"""`capture.json`: a Capture with a format version (docs/reference/formats.md)."""

import re

import msgspec
from msgspec.structs import replace

from ..values.errors import GraphError
from ..values.graph import Capture, Graph, Model, Parameter
from ..values.nodes import Node
from . import upgrade
from .files import Place

FORMAT = "lightning-graphviz"
VERSION = 2
FILE_NAME = "capture.json"

# What readers accept. Real models stay far below each.
MOST_BYTES = 512 * 2**20
MOST_NODES = 2_000_000
MOST_NESTING = 2_000  # of module calls, of the parts of a name, and of a DOT file's subgraphs
MOST_DIMENSIONS = 2_000  # of a parameter, as multiplying its sizes takes quadratic time

_OF_A_WRONG_SHAPE = (AttributeError, KeyError, TypeError)  # what upgrading a damaged record raises
_FIT = re.compile(rb'"fit"\s*:\s*(\{[^{}]*\})')
_FIT_BYTES = 256  # it lies within the first so many


class Fit(msgspec.Struct, frozen=True):
    """The fit that wrote a record. It comes first in the file, so it is quick to read, and outlives a cut."""

    run: str = ""  # the capture's
    began: int = 0  # in microseconds since 1970


class _Version(msgspec.Struct):
    format: str = ""
    version: int = 0


class _RecordFile(msgspec.Struct, kw_only=True, omit_defaults=True):
    format: str
    version: int
    fit: Fit | None = None
    capture: Capture


def encode(capture: Capture, fit: Fit | None = None) -> bytes:
    graphs = tuple(replace(graph, model=Model()) for graph in capture.graphs)  # they share the capture's
    stored = _RecordFile(format=FORMAT, version=VERSION, fit=fit, capture=replace(capture, graphs=graphs))
    return msgspec.json.encode(stored) + b"\n"


def read_fit(file: Place) -> Fit | None:
    """Of a record or a history. None if the file names none, or is damaged there."""
    try:
        found = _FIT.search(file.read(_FIT_BYTES))
        return msgspec.json.decode(found[1], type=Fit) if found else None
    except (OSError, KeyError, msgspec.MsgspecError, UnicodeError):  # an older fsspec has a KeyError for an archive
        return None


def decode(data: bytes | str) -> Capture:
    try:
        header = msgspec.json.decode(data, type=_Version)
        if header.format != FORMAT or header.version < 1:
            raise GraphError("it is JSON, but no record of a capture")
        if header.version > VERSION:
            raise GraphError(
                f"its format version is {header.version} and this release reads up to {VERSION}; "
                "upgrade lightning-graphviz"
            )
        if header.version == 1:
            capture = msgspec.convert(upgrade.from_version_1(msgspec.json.decode(data)["capture"]), Capture)
        else:
            capture = msgspec.json.decode(data, type=_RecordFile).capture
    except (msgspec.MsgspecError, UnicodeError, RecursionError, *_OF_A_WRONG_SHAPE) as error:
        raise GraphError(f"the record is damaged or cut off ({error})") from None
    return checked(replace(capture, graphs=tuple(replace(graph, model=capture.model) for graph in capture.graphs)))


def checked(capture: Capture) -> Capture:
    """The capture, if it is sound and within the limits."""
    if sum(len(graph.nodes) for graph in capture.graphs) > MOST_NODES:
        raise GraphError(f"it has more than {MOST_NODES:,} nodes")
    capture.lint()
    parameters: list[Parameter | Node] = [*capture.model.parameters]
    parameters += [node for graph in capture.graphs for node in graph.nodes if node.kind == "parameter"]
    if any(len(parameter.shape or ()) > MOST_DIMENSIONS for parameter in parameters):
        raise GraphError(f"a parameter has more than {MOST_DIMENSIONS:,} dimensions")
    if _nesting(capture, parameters) > MOST_NESTING:
        raise GraphError(f"its modules are nested more than {MOST_NESTING:,} deep")
    return capture


def _nesting(capture: Capture, parameters: list[Parameter | Node]) -> int:
    """How deep modules lie within each other, by their calls or by their names."""
    names = [name for parameter in parameters for name in (parameter.name, *parameter.aliases)]
    names += [path for path, _ in capture.model.modules]
    names += [call.path for graph in capture.graphs for call in graph.calls]
    return max(*map(_call_depth, capture.graphs), *(name.count(".") for name in names))


def _call_depth(graph: Graph) -> int:
    depths = [0]
    for call in graph.calls[1:]:
        depths.append(depths[call.parent] + 1)
    return max(depths)
