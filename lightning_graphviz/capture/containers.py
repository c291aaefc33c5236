"""Finds the tensors in a batch, in a model's outputs or in an attribute."""

from collections import UserDict
from collections.abc import Iterator, Mapping
from itertools import islice

from torch import Tensor

from ..values.measurements import BatchEntry
from ..values.text import clip, printable
from . import private
from .inventory import shape_of
from .settings.plain import stored_fields

_MOST_ENTRIES = 256  # a batch may hold a whole data set
_MOST_DESCRIBED = 32


def _members(item: object) -> Iterator[tuple[str, object]]:
    """As they are stored: a subclass's `__getitem__`, or a property, may load or augment."""
    kind = type(item)
    if isinstance(item, UserDict):
        item = item.data
    if isinstance(item, dict):
        return ((f"[{key!r}]", value) for key, value in dict.items(item))
    if isinstance(item, tuple) and hasattr(kind, "_fields"):
        return ((f".{field}", value) for field, value in zip(kind._fields, tuple.__iter__(item)))
    if isinstance(item, (tuple, list)):
        stored = tuple.__iter__(item) if isinstance(item, tuple) else list.__iter__(item)
        return ((f"[{index}]", value) for index, value in enumerate(stored))
    fields = stored_fields(item) if hasattr(kind, "__dataclass_fields__") else []
    return ((f".{field}", value) for field, value in fields)


def batch_entries(batch: object) -> Iterator[tuple[str, Tensor]]:
    """Each under the expression that gives it. Reading them runs none of the user's code."""
    pending = [("batch", batch)]
    for name, item in islice(pending, _MOST_ENTRIES):  # the list grows meanwhile
        if isinstance(item, Tensor):
            yield clip(printable(name), 80), item
        else:
            pending += [(name + step, member) for step, member in islice(_members(item), _MOST_ENTRIES)]


def describe_batch(batch: object) -> tuple[BatchEntry, ...]:
    with private.subclasses_off():
        entries = islice(batch_entries(batch), _MOST_DESCRIBED)
        return tuple(BatchEntry(name, shape_of(tensor)) for name, tensor in entries)


def tensors_in(value: object) -> list[Tensor]:
    return [tensor for _, tensor in islice(batch_entries(value), _MOST_DESCRIBED)]


def find_tensors(value: object, most: int | None = None) -> list[tuple[str, Tensor]]:
    """The tensors in nested tuples, lists, dicts and dataclasses, each under its last key.

    `most` bounds how many values are looked at, and takes the last items of a longer container.
    """
    found: list[tuple[str, Tensor]] = []
    seen: set[int] = set()
    stack = [("", value)]
    looked = 0
    while stack and (most is None or looked < most):
        name, item = stack.pop()
        looked += 1
        if isinstance(item, (str, int, float)) or id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Tensor):
            found.append((name, item))
        else:
            stack.extend(reversed(_members_by_key(name, item, most)))
    return found


def _members_by_key(name: str, item: object, most: int | None) -> list[tuple[str, object]]:
    fields = getattr(type(item), "_fields", None) or getattr(type(item), "__dataclass_fields__", None)
    if isinstance(item, Mapping):
        if most is not None:  # another kind of mapping may load its values as they are asked for
            item = dict(islice(reversed(item.items()), most)) if isinstance(item, dict) else {}
        return [(printable(key) if isinstance(key, str) else name, member) for key, member in item.items()]
    if fields:
        return [(field, getattr(item, field, None)) for field in fields]
    if isinstance(item, (tuple, list)):
        return [(name, member) for member in (item if most is None else item[-most:])]
    return []
