"""What a capture shows of the modules whose work depends on their mode: dropouts and batch norms."""

from collections.abc import Mapping
from typing import NamedTuple

from ..values.graph import Capture, Graph
from ..values.measurements import Observed
from ..values.nodes import Node
from ..values.ops import op_name
from ..values.settings import ModuleSettings

_RATES = ("dropout", "attention_dropout", "activation_dropout")  # of modules that call dropout as a function


class ModeUsers(NamedTuple):
    """Of the modules that were in eval mode at the first backward pass, and ran with gradients on."""

    dropouts: list[str]  # modules that are one, or apply one themselves, as attention and RNNs do
    norms: list[str]
    toggled: set[str]  # their ops show that they ran in train mode after all


def _applies_dropout(module: ModuleSettings) -> bool:
    """An RNN's dropout lies between its layers, so one layer has none."""
    entries = dict(module.entries)
    has_rate = any(isinstance(rate, float) and 0 < rate < 1 for rate in map(entries.get, _RATES))
    return has_rate and entries.get("num_layers") != 1


def _drops_values(graph: Graph, node: Node) -> bool:
    """On the CPU a dropout is a product with a mask, which torch 2.4 does not show as saved."""
    name, attrs = op_name(node.name), dict(node.attrs)
    if name == "Mul":
        return None in node.inputs and node.constant is None and bool(node.saved or not graph.storages)
    return name == "Dropout" or bool(attrs.get("dropout_p") or (attrs.get("dropout") and attrs.get("train")))


def mode_users(capture: Capture, observed: Observed, in_eval: Mapping[str, ModuleSettings]) -> ModeUsers:
    ran = dict.fromkeys(call.path for graph in capture.graphs for call in graph.calls if call.path in in_eval)
    layers = set(observed.dropouts_in_eval)
    appliers = dict.fromkeys(path for path in ran if _applies_dropout(in_eval[path]))
    norms: dict[str, None] = {}
    toggled = set()
    for graph in capture.graphs if ran else ():
        for node in graph.nodes:
            path = graph.call_of(node).path
            if node.kind != "op" or path not in ran:
                continue
            if "BatchNorm" in node.name and ("track_running_stats", True) in in_eval[path].entries:
                norms[path] = None
                is_active = ("training", True) in node.attrs
            else:
                is_active = (path in layers or path in appliers) and _drops_values(graph, node)
            if is_active:
                toggled.add(path)
    return ModeUsers([*(path for path in observed.dropouts_in_eval if path in in_eval), *appliers], [*norms], toggled)
