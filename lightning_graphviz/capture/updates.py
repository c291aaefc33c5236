"""How far a step moves each parameter, by a few of its values. They are the same ones in every run."""

import itertools
import math
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from .norms import plain_values

_FEWEST, _MOST = 16, 256  # of each parameter. With the most, a module's update is mostly within a tenth of the truth
_SHARE, _LEAST_IN_ALL = 128, 8192  # a narrow model has fewer, so that they are a small share of its memory
_GOLDEN = (math.sqrt(5) - 1) / 2  # a stride of this share spreads any number of values evenly over a tensor


@lru_cache(maxsize=256)
def _positions(size: int, count: int, device: torch.device) -> Tensor:
    stride = next(stride for stride in itertools.count(round(_GOLDEN * size)) if math.gcd(stride, size) == 1)
    with torch.inference_mode(False):
        return torch.arange(min(size, count), device=device) * stride % size


def free_positions() -> None:
    _positions.cache_clear()


def sample_of(values: Tensor, count: int) -> Tensor:
    """A copy, by position in the tensor's shape and so whatever its memory format. It stays on its device."""
    return values.take(_positions(values.numel(), count, values.device))


def samples_of(parameters: Mapping[str, Tensor], count: int) -> dict[str, Tensor]:
    samples = {}
    for name, parameter in parameters.items():
        values = plain_values(parameter)
        if values is not None and values.is_floating_point() and values.element_size() > 1 and values.numel():
            sample = sample_of(values, count)
            samples[name] = sample if sample.element_size() >= 4 else sample.float()
    return samples


class Move(NamedTuple):
    """Of a parameter's sample."""

    before: Tensor
    change: Tensor


class Updates:
    def __init__(self) -> None:
        self._before: dict[str, Tensor] = {}
        self._count = _MOST

    @property
    def are_awaited(self) -> bool:
        return bool(self._before)

    def begin(self, parameters: Mapping[str, Tensor]) -> None:
        size = sum(values.numel() for values in map(plain_values, parameters.values()) if values is not None)
        each = max(_LEAST_IN_ALL, size // _SHARE) // max(1, len(parameters))
        self._count = min(_MOST, 2 ** (max(_FEWEST, each).bit_length() - 1))
        self._before = samples_of(parameters, self._count)

    def take(self, stepped: Iterable[str], parameters: Mapping[str, Tensor]) -> dict[str, Move]:
        """Of those whose optimizer has now stepped, for the first time since `begin`."""
        before = {name: self._before.pop(name) for name in stepped if name in self._before}
        after = samples_of({name: parameters[name] for name in before if name in parameters}, self._count)
        moves = {}
        for name, now in after.items():
            if (now.shape, now.device) == (before[name].shape, before[name].device):
                moves[name] = Move(before[name], now.sub_(before[name]))
        return moves
