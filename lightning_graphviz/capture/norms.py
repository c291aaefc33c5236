"""Measures tensors on their device, without changing or copying them, and brings many figures to the host at once.

What can't be measured has no figure.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from . import private
from .interruptions import forgive

_SAMPLE_SIZE = 64  # enough that two random initialisations never look alike
_WIDE = (torch.float32, torch.float64)  # the norm of a narrower tensor may overflow its own dtype
_PIECE = 2**15  # elements. A CPU copies what it widens, so that is done piece by piece
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size
_READABLE = frozenset({"cpu", "cuda", "mps", "xpu"})  # a lazy device would have to compile for each read


def _is_plain(tensor: Tensor) -> bool:
    """As nearly every gradient is. It is asked for each edge of the graph."""
    is_dense = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.dtype is torch.float32 and not tensor.requires_grad


def local_values(tensor: Tensor) -> Tensor:
    """The real numbers that this process holds. `to_local` needs no other rank."""
    if _is_plain(tensor):
        return tensor
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    elif tensor.layout != torch.strided or tensor.is_nested:
        tensor = tensor.values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def plain_values(parameter: Tensor) -> Tensor | None:
    """As `local_values`, or None if they are no ordinary tensor that may be read."""
    try:
        values = local_values(parameter)
        is_plain = type(values) is Tensor and not values.is_meta and not values.is_quantized
        return values if is_plain and (not values.numel() or values.untyped_storage().nbytes()) else None
    except (RuntimeError, TypeError, ValueError) as error:  # lazy, wrapped by `torch.func`, or of some odd kind
        forgive(error, "a look at a tensor")
        return None


def pieces_of(values: Tensor, most: int) -> list[Tensor]:
    """Views of at most so many elements, in the order of the flat tensor."""
    pieces, pending = [], [values]
    while pending:
        piece = pending.pop()
        if piece.numel() <= most:
            pieces.append(piece)
        else:
            dim = next(dim for dim, size in enumerate(piece.shape) if size > 1)
            pending += piece.split(max(1, most * piece.shape[dim] // piece.numel()), dim)[::-1]
    return pieces


def norm_of(tensor: Tensor | None, order: float) -> Tensor | None:
    """Stays on its device, so that the backward pass never waits for it."""
    if tensor is None:
        return None
    try:
        values = local_values(tensor)
        wider = torch.float32 if values.dtype in (torch.float16, torch.bfloat16) else None
        if wider and values.is_cpu and values.numel() > _PIECE:
            pieces = pieces_of(values, _PIECE)
            # A result of its own for each would lie between the freed copies, and keep their memory from being reused.
            values = torch.empty(len(pieces), dtype=wider, device=values.device)
            for piece, result in zip(pieces, values):
                torch.linalg.vector_norm(piece, order, dtype=wider, out=result)
        norm: Tensor = torch.linalg.vector_norm(values, order, dtype=wider)
    except Exception as error:  # in a hook it would abort the user's backward pass
        forgive(error, "a norm")
        return None
    return norm if type(norm) is Tensor and not norm.is_meta else None


def l2_norms(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Of this process's part of each. Plain tensors take a few kernels together."""
    values = list(tensors.values())
    dtypes = {tensor.dtype if type(tensor) is Tensor else None for tensor in values}
    is_wide = dtypes.issubset(_WIDE)
    if values and (is_wide or (None not in dtypes and not values[0].is_cpu)):
        try:
            with torch.no_grad():
                return dict(zip(tensors, private.l2_norms(values, None if is_wide else torch.float32)))
        except (RuntimeError, TypeError) as error:  # one is sparse, or does not go with the others
            forgive(error, "taking norms together")
    return {name: norm for name, tensor in tensors.items() if (norm := norm_of(tensor, 2)) is not None}


def total_of(tensor: Tensor) -> Tensor:
    """A loss's one number. Of any other tensor, a number that is finite if the tensor is."""
    values = local_values(tensor)
    if values.dtype in _WIDE:
        return values.sum() if values.ndim else values
    if values.numel() == 1:
        return values.sum().float()
    norm = norm_of(values, 1)
    return values.sum() if norm is None else norm


def sum_of_bits(values: Tensor) -> Tensor:
    """Nearly any change of a bit changes it. It wraps round, as a wider sum would copy the tensor."""
    integers = _INTEGERS[values.element_size()]
    return values.view(integers).sum(dtype=integers)


def can_read(tensor: Tensor) -> bool:
    if tensor.device.type not in _READABLE:
        return False
    return type(tensor) is Tensor or type(tensor.detach()) is Tensor or hasattr(tensor, "to_local")


def is_recording_cuda_graph() -> bool:
    """Then a read on the host would fail, and any op of ours would be replayed with the user's."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def joined(join: Callable[[list[Tensor]], Tensor], tensors: Sequence[Tensor]) -> Tensor:
    try:
        return join(list(tensors))
    except RuntimeError as error:  # they are on several devices; a copy towards an accelerator does not wait
        forgive(error, "joining figures where they are")
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
        return join([tensor.to(device, non_blocking=True) for tensor in tensors])


def read_all(figures: Sequence[Tensor | None]) -> list[float | None]:
    """In one transfer."""
    readable = {at: one for at, one in enumerate(figures) if type(one) is Tensor and not one.is_meta}
    numbers = dict(zip(readable, joined(torch.stack, list(readable.values())).tolist())) if readable else {}
    return [numbers.get(at) for at in range(len(figures))]


class Readings:
    """Figures that stay on the device until they are read together."""

    def __init__(self) -> None:
        self._vectors: list[Tensor] = []
        self.waiting: list[tuple[int, Callable[[list[float]], object]]] = []

    def ask(self, figures: Sequence[Tensor] | Tensor, then: Callable[[list[float]], object]) -> None:
        """`then` gets their numbers at the next read, in the order of asking."""
        if len(figures):
            self._vectors.append(figures if isinstance(figures, Tensor) else joined(torch.stack, figures))
        self.waiting.append((len(figures), then))

    def read(self) -> None:
        vectors, waiting, self._vectors, self.waiting = self._vectors, self.waiting, [], []
        numbers: list[float] = joined(torch.cat, vectors).tolist() if vectors else []
        start = 0
        for count, then in waiting:
            then(numbers[start : start + count])
            start += count


def gradient_of(parameter: Tensor) -> Tensor | None:
    return parameter.grad if parameter.requires_grad and parameter.is_leaf else None


def sample(parameter: Tensor) -> list[float]:
    """Some of a parameter's values: enough to see that it changed, or that another is its copy."""
    try:
        values = local_values(parameter).reshape(-1)
        return list(values[:: max(1, len(values) // _SAMPLE_SIZE)][:_SAMPLE_SIZE].float().tolist())
    except Exception as error:  # lazy, without storage, or a subclass that has no plain numbers
        forgive(error, "a sample")
        return []
