"""Reads one grad_fn node: its outputs, its plain attributes and what it saved. This is the hot path."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ..values.base import Shape
from ..values.graph import Attrs, Scalar
from . import private
from .inventory import plain_shape
from .private import GradFn

Outputs = tuple[tuple[Shape | None, ...], tuple[str, ...]]


def _scalar(value: object) -> Scalar:
    if value is None or isinstance(value, (bool, str)):
        return value
    if isinstance(value, int):
        return value - 2**64 if value >= 2**63 else value  # torch hands negative numbers back unsigned
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return str(value) if isinstance(value, complex) else type(value).__name__


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _outputs(keys: Sequence[tuple[Any, ...]]) -> Outputs:
    """Each key is a dtype, then the sizes."""
    return tuple(plain_shape(key[1:]) for key in keys), tuple(dtype_name(key[0]) for key in keys)


class Reader:
    """Equal results are shared between nodes, which saves both time and memory."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self.storages: list[int] = []
        self._storage_index = {found[0]: -1 for found in map(private.storage_of, parameters) if found}
        self._fields: dict[type, tuple[list[str], list[str], list[str]]] = {}
        self._outputs: dict[tuple[Any, ...], Outputs] = {}
        self._attrs: dict[tuple[type, str], Attrs] = {}

    def leave_out(self, parameter: Tensor) -> None:
        if found := private.storage_of(parameter):
            self._storage_index[found[0]] = -1

    def outputs(self, fn: GradFn) -> Outputs:
        metadata = private.output_metadata(fn)
        try:
            if len(metadata) == 1:
                key = (metadata[0].dtype, *metadata[0].shape)
                return self._outputs.get(key) or self._outputs.setdefault(key, _outputs([key]))
            keys = tuple([(output.dtype, *output.shape) for output in metadata])
            return self._outputs.get(keys) or self._outputs.setdefault(keys, _outputs(keys))
        except (RuntimeError, TypeError, AttributeError):  # nested, or with sizes that can't be hashed
            return (None,) * len(metadata), ("",) * len(metadata)

    def details(self, fn: GradFn) -> tuple[Attrs, tuple[int, ...]]:
        """An op's plain attributes, and the storages that it saved for backward."""
        kind = type(fn)
        names, fields, tensors = self._fields.get(kind) or self._learn(kind)
        return self._plain(fn, names, fields) if names else (), self._saved(fn, tensors) if tensors else ()

    def _learn(self, kind: type) -> tuple[list[str], list[str], list[str]]:
        plain, tensors = private.saved_fields(kind)
        plain = [pair for pair in plain if "_sym_" not in pair[0]]  # these repeat the inputs' shapes
        self._fields[kind] = [n for n, _ in plain], [f for _, f in plain], [f for _, f in tensors]
        return self._fields[kind]

    def _plain(self, fn: GradFn, names: list[str], fields: list[str]) -> Attrs:
        try:
            values = [getattr(fn, field) for field in fields]
        except RuntimeError:  # lists of scalars are freed by a backward pass
            return ()
        key = (type(fn), repr(values))  # as values, 2 and 2.0 would be one key
        return self._attrs.get(key) or self._attrs.setdefault(key, _convert(names, values))

    def _saved(self, fn: GradFn, fields: list[str]) -> tuple[int, ...]:
        saved = []
        for field in fields:
            for tensor in private.peek_saved(fn, field):
                if tensor is not None and (found := private.storage_of(tensor)):
                    index = self._storage_index.get(found[0])
                    if index is None:
                        index = self._storage_index[found[0]] = len(self.storages)
                        self.storages.append(found[1])
                    if index >= 0:
                        saved.append(index)
        return tuple(saved)


def _convert(names: list[str], values: list[Any]) -> Attrs:
    return tuple(
        (name, tuple(map(_scalar, value)) if isinstance(value, (tuple, list)) else _scalar(value))
        for name, value in zip(names, values)
    )
