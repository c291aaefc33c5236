"""What the page says beside the picture of a diff: each change with its place, and the settings."""

from typing import Any

from ...compare import Diff
from ...compare.changes import Change
from ...compare.edits import Edit, Loss, Move, Rename
from ...compare.settings import SettingChange
from ...compare.union import MergedGraph
from ...values import paths
from ...values.flat_settings import setting_texts
from ...values.graph import Graph
from ...values.nodes import Node
from .targets import target_of


def _path_of(graph: Graph, node: Node) -> str:
    return node.name if node.kind == "parameter" else graph.call_of(node).path


def _nodes_of(edit: Edit, union: MergedGraph) -> list[int]:
    """Those that show it best: a whole loss's output, or else what is inside its subject. Ops go before leaves."""
    graph, nodes = union.graph, sorted(union.index[spot] for spot in edit.spots)
    if isinstance(edit.what, Loss):
        return nodes[-1:]
    nodes = [at for at in nodes if paths.within(_path_of(graph, graph.nodes[at]), edit.subject)] or nodes
    return [at for at in nodes if graph.nodes[at].kind == "op"] or nodes


def _new_path(edit: Edit) -> str:
    return edit.what.to if isinstance(edit.what, Rename | Move) else edit.subject


def _target(change: Change, union: MergedGraph, drawn: set[str]) -> str:
    """Nodes are surer than a path, which a removed block shares with the one that took its number."""
    for edit in change.edits:
        if edit.spots:
            return target_of("node", _nodes_of(edit, union))
    nearest = (next((step for step in paths.lineage(_new_path(edit)) if step in drawn), "") for edit in change.edits)
    subjects = list(filter(None, nearest))
    return target_of("path", subjects) if subjects else "loss:"


def _setting_json(setting: SettingChange) -> dict[str, str]:
    before, after = setting_texts([setting.before, setting.after])
    return {"subject": setting.subject, "before": before, "after": after}


def diff_panel(diff: Diff, union: MergedGraph) -> dict[str, Any]:
    drawn = paths.with_ancestors({_path_of(union.graph, node) for node in union.graph.nodes})
    lines: list[tuple[str, str, str]] = [
        (change.kind, change.message, _target(change, union, drawn)) for change in diff.changes
    ]
    lines += [(kind, text, "") for kind, text in diff.remark_lines()]
    return {
        "headline": diff.headline,
        "changes": [{"kind": kind, "message": text, "target": target} for kind, text, target in lines],
        "settings": list(map(_setting_json, diff.settings)),
    }
