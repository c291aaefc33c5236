"""Gathers figures on the device, and brings them all to the host in one read."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from .. import private
from ..norms import local_values, norm_of

Then = Callable[[list[float]], None]

_MOST_WAITING = 1024  # more than the passes and optimizers of any one step ask
_WIDE = (torch.float32, torch.float64)  # the norm of a narrower tensor may overflow its own dtype
_READABLE = frozenset({"cpu", "cuda", "mps", "xpu"})  # a lazy device would have to compile for each read


def can_read(tensor: Tensor) -> bool:
    if tensor.device.type not in _READABLE or (
        type(tensor) is not Tensor and type(tensor.detach()) is not Tensor and not hasattr(tensor, "to_local")
    ):
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def l2_norms(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Of this process's part of each, and of those that can be measured."""
    kinds = {(type(tensor), tensor.dtype) for tensor in tensors.values()}
    if all(kind is Tensor and dtype.is_floating_point for kind, dtype in kinds):
        widened = None if all(dtype in _WIDE for _, dtype in kinds) else torch.float32
        with suppress(RuntimeError, TypeError), torch.no_grad():  # one is sparse, or too wide to go with the others
            return dict(zip(tensors, private.l2_norms(list(tensors.values()), widened)))
    return {name: norm for name, tensor in tensors.items() if type(norm := norm_of(tensor, 2)) is Tensor}


def total_of(tensor: Tensor) -> Tensor:
    """It is finite if the tensor is."""
    if type(tensor) is Tensor and not tensor.ndim and tensor.dtype in _WIDE:
        return tensor.detach()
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

    @property
    def are_piling_up(self) -> bool:
        return len(self._waiting) > _MOST_WAITING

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
