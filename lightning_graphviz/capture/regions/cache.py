"""Keeps a compiled region beside inductor's cache, which gives a later run only the bare code of its backward."""

import os
from collections.abc import Iterable
from hashlib import blake2b
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ...values import paths
from ...values.base import Value
from ...values.graph import Graph
from ...values.nodes import Region
from .. import private
from ..interruptions import optional
from ..inventory import Inventory
from ..private import GradFn

_READER_VERSION = 1  # raise it when regions are read otherwise, so that those kept are passed over


class _Kept(Value, frozen=True):
    region: Region
    changed_at: dict[str, int]  # of each source file. Torch's cache holds when lines move, and our lines would not


def _times(files: Iterable[str]) -> dict[str, int]:
    return {file: os.stat(file).st_mtime_ns for file in files if os.path.isfile(file)}


def _surroundings(graph: Graph, index: int, inventory: Inventory) -> object:
    node, path = graph.nodes[index], graph.call_of(graph.nodes[index]).path
    sources = (None if source is None else graph.nodes[source] for source in node.inputs)
    inputs = [source and (source.kind == "parameter" and source.name, source.shapes) for source in sources]
    modules = [module for module in inventory.kinds.items() if paths.within(module[0], path)]
    return inputs, node.shapes, path, modules, inventory.dropout_rates()


class RegionCache:
    """For one node. Its key is the backward's code, with all else that the region was made from."""

    def __init__(self, graph: Graph, index: int, fn: GradFn, inventory: Inventory) -> None:
        self._graph, self._index = graph, index
        self._path: Path | None = None
        if (folder := private.inductor_cache_folder()) and (code := private.compiled_backward_code(fn)):
            key = repr((_READER_VERSION, code, _surroundings(graph, index, inventory)))
            self._path = Path(folder, "lightning-graphviz", f"{blake2b(key.encode(), digest_size=16).hexdigest()}.json")

    def keep(self, region: Region, files: Iterable[str]) -> None:
        if self._path:
            with optional("keeping the ops of compiled code"):
                self._path.parent.mkdir(exist_ok=True)
                draft = self._path.with_suffix(f".{os.getpid()}")
                draft.write_bytes(msgspec.json.encode(_Kept(region, _times(files))))
                draft.replace(self._path)

    def recall(self) -> Region | None:
        """It raises if the file is damaged."""
        if self._path is None or not self._path.is_file():
            return None
        kept = msgspec.json.decode(self._path.read_bytes(), type=_Kept)
        region = replace(kept.region, node=self._index)
        if _times(kept.changed_at) != kept.changed_at:
            region = replace(region, nodes=tuple(replace(node, source="") for node in region.nodes))
        self._graph.lint_region(region)
        return region
