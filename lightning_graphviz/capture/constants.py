"""Tells settings from data among a graph's constants: a setting is the same in the next batches."""

from collections.abc import Iterator

from msgspec.structs import replace

from ..values.graph import Graph
from ..values.near_loss import signature_of, which_loss
from ..values.ops import Role, op_name, role_of
from . import private
from .edges import discover, nearest
from .events import Backward
from .grad_fn_reader import classes_of, read_constant
from .private import GradFn

BATCHES = 3  # with the captured one. A count of tokens may well be the same twice


def _may_be_chosen(name: str, attributes: list[str]) -> bool:
    return any(role_of(op_name(name), attribute) in (Role.SETTING, Role.SIZE) for attribute in attributes)


def _numbers_behind(root: GradFn, max_nodes: int | None) -> Iterator[tuple[str, object]]:
    """Of each op that has any, in running order."""
    edges = discover([root], max_nodes)
    numbers = private.op_numbers(edges)
    fns = sorted(numbers, key=numbers.__getitem__)
    classes = classes_of(fns)
    with_attributes = {kind for kind in set(classes) if _may_be_chosen(kind.name, kind.attr_names)}
    for fn, kind in zip(fns, classes):
        if kind in with_attributes:
            yield kind.name, kind.attrs(fn)
        elif kind.may_have_constant:
            constant = read_constant(fn, [None if source is None else 0 for source, _ in edges[fn]])
            if constant is not None:
                yield kind.name, constant


class ConstantCheck:
    """Compares one captured graph with the next passes of the same loss."""

    def __init__(self, graph: Graph, max_nodes: int | None) -> None:
        self._loss, self._max_nodes = which_loss(signature_of(graph)), max_nodes
        self._varying = set(graph.varying or ())
        self._was_measured = graph.varying is not None
        self._by_op: dict[str, list[tuple[int, object]]] = {}
        chosen: dict[str, bool] = {}
        for index, node in enumerate(graph.nodes):
            if node.name not in chosen:
                chosen[node.name] = _may_be_chosen(node.name, [name for name, _ in node.attrs])
            if chosen[node.name] or node.constant is not None:
                self._by_op.setdefault(node.name, []).append(
                    (index, node.attrs if chosen[node.name] else node.constant)
                )

    @property
    def has_constants(self) -> bool:
        return bool(self._by_op)

    def backward_begins(self, backward: Backward) -> None:
        root = backward.likely_loss().edge[0] if self._by_op else None
        if root is None or which_loss(tuple(type(fn).__name__ for fn in nearest(root, 0))) != self._loss:
            return
        later: dict[str, list[object]] = {}
        for name, number in _numbers_behind(root, self._max_nodes):
            later.setdefault(name, []).append(number)
        self._was_measured = True
        for name, captured in self._by_op.items():
            numbers = later.get(name, [])
            if len(numbers) == len(captured):
                self._varying.update(index for (index, was), now in zip(captured, numbers) if was != now)
            else:  # as a loop's turns vary
                kept = set(numbers)
                self._varying.update(index for index, was in captured if was not in kept)

    def apply(self, graph: Graph) -> Graph:
        varying = tuple(sorted(self._varying)) if self._was_measured else None
        return graph if varying == graph.varying else replace(graph, varying=varying)
