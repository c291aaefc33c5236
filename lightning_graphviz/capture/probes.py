"""Measures gradients and parameter values, without changing either."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..findings.evidence import Flow
from .private import GradFn, outside_compiler


def _values(tensor: Tensor) -> Tensor:
    """The real numbers that this process holds. `to_local` needs no other rank."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    elif tensor.layout != torch.strided or tensor.is_nested:
        tensor = tensor.values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _norm(tensor: Tensor | None, order: int) -> Tensor | None:
    """Stays on its device, so that the backward pass never waits for it. None if it can't be measured."""
    if tensor is None:
        return None
    try:
        values = _values(tensor)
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


def _numbers(norms: Sequence[Tensor | None]) -> list[float | None]:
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


def gradient_norms(parameters: dict[str, Tensor]) -> dict[str, float]:
    """The L2 norm of each gradient that there is. Zero and infinity are the gradient's own."""
    gradients = {name: p.grad for name, p in parameters.items() if p.requires_grad and p.is_leaf and p.grad is not None}
    norms = {}
    for (name, gradient), norm in zip(gradients.items(), _numbers([_norm(g, 2) for g in gradients.values()])):
        if norm is not None and not 0 < norm < math.inf:  # the squares may have underflowed or overflowed
            norm = _numbers([_norm(gradient, 1)])[0]
        if norm is not None:
            norms[name] = norm
    return norms


def sample(parameter: Tensor) -> list[float]:
    """Some of a parameter's values: enough to see that it changed, or that another is its copy."""
    try:
        values = _values(parameter).reshape(-1)
        return list(values[:: max(1, len(values) // 64)][:64].float().tolist())
    except Exception:  # lazy, without storage, or a subclass that has no plain numbers
        return []


def are_alike(a: Sequence[float], b: Sequence[float]) -> bool:
    """A copy, or a moving average of one. Two random initialisations are far apart."""
    return len(a) == len(b) and len(set(a)) > 1 and math.dist(a, b) < 0.2 * math.hypot(*a)


class FlowProbe:
    """Notes the size of the gradient on each edge, during one backward pass."""

    def __init__(self, ops: Iterable[tuple[GradFn, int]]) -> None:
        self._norms: dict[int, list[Tensor | None]] = {}
        self._handles = [fn.register_hook(partial(self._see, index)) for fn, index in ops]

    @outside_compiler
    def _see(self, index: int, sent: Sequence[Tensor | None], _received: object) -> None:
        self._norms[index] = [_norm(gradient, 1) for gradient in sent]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def read(self) -> Flow:
        numbers = iter(_numbers([norm for norms in self._norms.values() for norm in norms]))
        return {index: [next(numbers) for _ in norms] for index, norms in self._norms.items()}
