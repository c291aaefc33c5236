"""The tensors of a batch, each under the expression that gives it. Reading them runs none of the user's code."""

from collections import UserDict
from collections.abc import Iterator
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
