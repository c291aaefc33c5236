"""What is made of a capture, for its folder and its loggers. Each kind is a type, so no one reads a file's name."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..storage import record
from ..values.graph import Graph
from .formats import Format


@dataclass(frozen=True)
class Record:
    """The encoded capture."""

    data: bytes

    @property
    def file_name(self) -> str:
        return record.FILE_NAME


@dataclass(frozen=True)
class Markdown:
    name: str  # "report" or "diff"
    data: bytes

    @property
    def file_name(self) -> str:
        return f"{self.name}.md"


@dataclass(frozen=True)
class Dot:
    """One loss's complete graph."""

    graph: Graph
    data: bytes

    @property
    def file_name(self) -> str:
        return f"{self.graph.name}.dot"


@dataclass(frozen=True)
class Image:
    name: str  # a loss's, or "diff"
    format: Format
    data: bytes

    @property
    def file_name(self) -> str:
        return f"{self.name}.{self.format.value}"


@dataclass(frozen=True)
class Overview:
    """A PNG that can be read on one of TensorBoard's small cards. It is never saved as a file."""

    name: str
    data: bytes


File = Record | Markdown | Dot | Image
Artifact = File | Overview


def files_among(artifacts: Iterable[Artifact]) -> list[File]:
    return [artifact for artifact in artifacts if not isinstance(artifact, Overview)]
