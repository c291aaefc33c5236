"""Measures gradients and parameter values, without changing either. What can't be measured has no figure."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_SAMPLE_SIZE = 64  # enough that two random initialisations never look alike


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


def norm_of(tensor: Tensor | None, order: float) -> Tensor | None:
    """Stays on its device, so that the backward pass never waits for it."""
    if tensor is None:
        return None
    try:
        values = local_values(tensor)
        wider = torch.float32 if values.dtype in (torch.float16, torch.bfloat16) else None
        norm: Tensor = torch.linalg.vector_norm(values, order, dtype=wider)
    except Exception:  # in a hook it would abort the user's backward pass
        return None
    return norm


def _read(tensors: Sequence[Tensor]) -> Sequence[float | None]:
    try:
        return list(torch.stack(list(tensors)).tolist())
    except Exception:  # they are on the meta device, or of a subclass that has no plain numbers
        return [None] * len(tensors)


def read_all(norms: Sequence[Tensor | None]) -> list[float | None]:
    """One transfer for each device, dtype and class."""
    groups: dict[object, dict[int, Tensor]] = {}
    for position, norm in enumerate(norms):
        if norm is not None:
            groups.setdefault((norm.device, norm.dtype, type(norm)), {})[position] = norm
    numbers: list[float | None] = [None] * len(norms)
    for group in groups.values():
        for position, number in zip(group, _read(list(group.values()))):
            numbers[position] = number
    return numbers


def gradient_of(parameter: Tensor) -> Tensor | None:
    return parameter.grad if parameter.requires_grad and parameter.is_leaf else None


class Norms(NamedTuple):
    """Of one tensor, still on its device."""

    l2: Tensor | None
    l1: Tensor | None  # for where the squares underflow or overflow
    share: float  # of the whole tensor's elements that this process holds


def norms_of(tensor: Tensor) -> Norms:
    share = tensor.to_local().numel() / max(1, tensor.numel()) if hasattr(tensor, "to_local") else 1.0
    return Norms(norm_of(tensor, 2), norm_of(tensor, 1), share)


def read_norms(norms: Mapping[str, Norms]) -> dict[str, float]:
    """The L2 norms, of which zero and infinity are the tensor's own. A shard stands for the whole tensor."""
    numbers = iter(read_all([norm for both in norms.values() for norm in (both.l2, both.l1)]))
    found = {}
    for (name, both), l2, l1 in zip(norms.items(), numbers, numbers):
        if l2 is not None and l1 is not None and both.share:
            found[name] = (l2 if 0 < l2 < math.inf else l1) / math.sqrt(both.share)
    return found


def sample(parameter: Tensor) -> list[float]:
    """Some of a parameter's values: enough to see that it changed, or that another is its copy."""
    try:
        values = local_values(parameter).reshape(-1)
        return list(values[:: max(1, len(values) // _SAMPLE_SIZE)][:_SAMPLE_SIZE].float().tolist())
    except Exception:  # lazy, without storage, or a subclass that has no plain numbers
        return []
