"""Gathers figures on the device, and brings them all to the host in one read."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import private
from ..norms import local_values, norm_of

Then = Callable[[list[float]], None]

_WIDE = (torch.float32, torch.float64)  # the norm of a narrower tensor may overflow its own dtype
_READABLE = frozenset({"cpu", "cuda", "mps", "xpu"})  # a lazy device would have to compile for each read


def can_read(tensor: Tensor) -> bool:
    if tensor.device.type not in _READABLE or (type(tensor.detach()) is not Tensor and not hasattr(tensor, "to_local")):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def l2_norms(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Of this process's part of each, and of those that can be measured."""
    plain = {name: t for name, t in tensors.items() if type(t) is Tensor and t.dtype in _WIDE and not t.is_sparse}
    try:
        norms = dict(zip(plain, private.l2_norms(list(plain.values()))))
    except RuntimeError:  # another layout
        norms = {}
    for name in tensors.keys() - norms.keys() if len(norms) < len(tensors) else ():
        if type(norm := norm_of(tensors[name], 2)) is Tensor:
            norms[name] = norm
    return norms


def total_of(tensor: Tensor) -> Tensor:
    """It is finite if the tensor is."""
    values = local_values(tensor)
    return values.sum(dtype=values.dtype if values.dtype in _WIDE else torch.float32)


def _joined(join: Callable[[list[Tensor]], Tensor], tensors: Sequence[Tensor]) -> Tensor:
    try:
        return join(list(tensors))
    except RuntimeError:  # they are on several devices; a copy towards an accelerator does not wait
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
        return join([tensor.to(device, non_blocking=True) for tensor in tensors])


class Readings:
    def __init__(self) -> None:
        self._vectors: list[Tensor] = []
        self._waiting: list[tuple[int, Then]] = []

    def ask(self, scalars: Sequence[Tensor], then: Then) -> None:
        """`then` gets their numbers at the next read, in the order of asking."""
        if scalars:
            self._vectors.append(_joined(torch.stack, scalars))
        self._waiting.append((len(scalars), then))

    def read(self) -> None:
        vectors, waiting, self._vectors, self._waiting = self._vectors, self._waiting, [], []
        numbers: list[float] = _joined(torch.cat, vectors).tolist() if vectors else []
        start = 0
        for count, then in waiting:
            then(numbers[start : start + count])
            start += count
