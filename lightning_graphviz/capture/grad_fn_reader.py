"""Reads grad_fn nodes: their outputs, their plain attributes and what they saved. This is the hot path."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, Literal

from msgspec import Struct
from torch import Tensor, nn

from ..values.base import Shape
from ..values.nodes import Attrs, Scalar
from . import private
from .interruptions import let_through
from .inventory import OwnedParameter, plain_shape, shape_of
from .private import GradFn

LEAF_CLASS = "AccumulateGrad"
_LEFT_OUT = -1  # in place of a storage's index
_WITH_CONSTANT = frozenset({"MulBackward0", "DivBackward0"})  # a sum keeps neither of its sides


class Outputs(Struct, frozen=True, gc=False):
    shapes: tuple[Shape | None, ...]
    dtypes: tuple[str, ...]


class OpClass:
    """What all ops of one class have in common, and how to read their plain attributes."""

    def __init__(self, example: GradFn) -> None:
        plain, tensors = private.saved_fields(type(example))
        fields = {name: field for name, field in plain if "_sym_" not in name}  # these repeat the inputs' shapes
        self.name = type(example).__name__
        self.is_leaf = self.name == LEAF_CLASS
        self.is_custom = private.is_custom(example)
        self.may_have_constant = self.name in _WITH_CONSTANT
        self.tensor_fields = tuple(field for _, field in tensors)
        self.attr_names = list(fields)
        self._get_values = attrgetter(*fields.values()) if fields else lambda _: ()
        self._attrs: dict[str, Attrs] = {}

    def attrs(self, fn: GradFn) -> Attrs:
        try:
            values = self._get_values(fn)
        except RuntimeError as error:  # lists of scalars are freed by a backward pass
            let_through(error)
            return ()
        key = repr(values)  # as values, 2 and 2.0 would be one key
        if key not in self._attrs:
            several = len(self.attr_names) != 1  # attrgetter gives a single value bare
            self._attrs[key] = tuple(zip(self.attr_names, map(_attr_value, values if several else [values])))
        return self._attrs[key]


def classes_of(fns: Iterable[GradFn]) -> list[OpClass]:
    known: dict[type, OpClass] = {}
    return [known.get(type(fn)) or known.setdefault(type(fn), OpClass(fn)) for fn in fns]


def read_constant(fn: GradFn, inputs: Sequence[int | None]) -> float | Literal["nan", "inf", "-inf"] | None:
    """The side of a product or quotient that has no gradient, if it is one number. JSON has no NaN, so that is text."""
    if None not in inputs:
        return None
    number = private.saved_operand(fn, left=inputs[0] is None)
    if number is None or math.isfinite(number):
        return number
    if math.isnan(number):
        return "nan"
    return "inf" if number > 0 else "-inf"


class OutputReader:
    """Reads shapes and dtypes. Equal results are shared between nodes, which saves both time and memory."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Outputs] = {}

    def of_ops(self, fns: Iterable[GradFn]) -> list[Outputs]:
        outputs = []
        key: Hashable
        for fn in fns:
            metadata = private.output_metadata(fn)
            try:
                if len(metadata) == 1:  # nearly every op, so it is spared a loop
                    key = (metadata[0].dtype, tuple(metadata[0].shape))
                else:
                    key = tuple([(output.dtype, tuple(output.shape)) for output in metadata])
                outputs.append(self._known.get(key) or self._learn(key, metadata))
            except (RuntimeError, TypeError, AttributeError) as error:  # nested, or with sizes that can't be hashed
                let_through(error)
                outputs.append(Outputs((None,) * len(metadata), ("",) * len(metadata)))
        return outputs

    def of_tensor(self, tensor: Tensor) -> Outputs:
        try:
            key = (tensor.dtype, tuple(tensor.shape))
            return self._known.get(key) or self._learn(key, [tensor])
        except (RuntimeError, TypeError) as error:  # as above
            let_through(error)
            return Outputs((shape_of(tensor),), (dtype_name(tensor.dtype),))

    def _learn(self, key: Hashable, outputs: Sequence[Any]) -> Outputs:
        shapes = tuple(plain_shape(output.shape) for output in outputs)
        self._known[key] = Outputs(shapes, tuple(dtype_name(output.dtype) for output in outputs))
        return self._known[key]


class SavedStorages:
    """Numbers the storages that ops saved for backward. Those of parameters are left out: they live anyway."""

    def __init__(self, parameters: Mapping[int, OwnedParameter]) -> None:
        self.sizes: list[int] = []  # in bytes
        self._index: dict[int, int] = {}  # from an address into `sizes`
        self._parameters = parameters
        for parameter in parameters.values():
            self._leave_out(parameter.tensor)

    def of_nodes(self, fns: Sequence[GradFn], classes: Sequence[OpClass]) -> list[tuple[int, ...]]:
        """What each node saved, as indices into `sizes`."""
        saved = []
        for fn, op_class in zip(fns, classes):
            if op_class.is_leaf:
                self.meet_leaf(fn)
            saved.append(self._of_op(fn, op_class.tensor_fields) if op_class.tensor_fields else ())
        return saved

    def meet_leaf(self, fn: GradFn) -> None:
        """A parameter that the model does not own is left out from its leaf on."""
        tensor = fn.variable
        if id(tensor) not in self._parameters and isinstance(tensor, nn.Parameter):
            self._leave_out(tensor)

    def _leave_out(self, parameter: Tensor) -> None:
        if storage := private.storage_of(parameter):
            address, _ = storage
            self._index[address] = _LEFT_OUT

    def _of_op(self, fn: GradFn, fields: Sequence[str]) -> tuple[int, ...]:
        saved = []
        for address, size in private.saved_storages(fn, fields):
            index = self._index.get(address)
            if index is None:
                index = self._index[address] = len(self.sizes)
                self.sizes.append(size)
            if index != _LEFT_OUT:
                saved.append(index)
        return tuple(saved)


def _attr_value(value: object) -> Scalar | tuple[Scalar, ...]:
    return tuple(map(_scalar, value)) if isinstance(value, (tuple, list)) else _scalar(value)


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
