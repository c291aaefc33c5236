"""What an adapter tells of a training loop, in words that are no trainer's."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.optim import LBFGS, Optimizer
from torch.utils.data import DataLoader

from ..values.measurements import HUGE_SCALE
from ..values.ops import op_name
from . import private
from .edges import discover, edge_of, is_leaf, require_gradient, unwrap
from .private import Edge

__all__ = [
    "Backward",
    "Batch",
    "Loss",
    "Optimizer",
    "Scaling",
    "Training",
    "batch_size_of",
    "is_bad_loss",
    "is_distributed",
]


@dataclass(frozen=True)
class Training:
    """What is trained, and how, at one moment."""

    model: nn.Module
    optimizers: Sequence[Optimizer] | None = None  # None: unknown
    may_have_more_optimizers: bool = False  # the user named none, so each is known once it has stepped
    one_loss: bool = False  # a batch's further backward passes are reruns by the optimizer
    hidden_because: str = ""  # why gradients and optimizers can't be seen truly, if so
    ddp_needs_all: bool = False  # DDP will fail if a parameter gets no gradient
    wrappers: Callable[[], Iterable[object]] = tuple  # modules around the model or its parts, which may be DDP
    # These are asked for only in a captured batch.
    schedulers: Callable[[], Sequence[object] | None] = lambda: None  # None: unknown
    options: Callable[[], Mapping[str, object]] = dict  # the trainer's precision, accumulation and clipping
    batch_size: Callable[[], int | None] = lambda: None  # that the loader was given
    loader: Callable[[], object] = lambda: None

    @classmethod
    def of_nothing(cls) -> "Training":
        return cls(nn.Module())

    @property
    def reruns_closure(self) -> bool:
        return any(isinstance(optimizer, LBFGS) for optimizer in self.optimizers or ())


@dataclass(frozen=True)
class Batch:
    step: int  # optimizer steps before it
    epoch: int = 0
    data: Callable[[], object] = lambda: None  # what the loop passed to the step, where that is known
    is_in_keywords: bool = False  # it shows only as the keyword arguments of the model's call


class Scaling(NamedTuple):
    """An op that the trainer may have put above the user's loss."""

    op: Literal["Mul", "Div"]
    by: int | None = None  # None for a gradient scaler's product

    @property
    def factor(self) -> float:
        return 1.0 if self.by is None else self.by if self.op == "Mul" else 1 / self.by

    def may_be_at(self, edge: Edge) -> bool:
        """By the op alone, which reads no tensor."""
        fn = edge[0]
        return op_name(type(fn).__name__) == self.op and all(source is None for source, _ in fn.next_functions[1:])

    def is_at(self, edge: Edge) -> bool:
        return self.may_be_at(edge) and (self.by is None or private.may_have_constant(edge[0], self.by))


def is_bad_loss(scaled: float, scale: float, dtype: torch.dtype) -> bool:
    """A scaler may make a healthy loss infinite: in half precision, as the sharded one leaves it, at any scale."""
    may_overflow = scale > 1 if dtype is torch.float16 else scale >= HUGE_SCALE
    return math.isnan(scaled) or (math.isinf(scaled) and not may_overflow)


class Loss(NamedTuple):
    tensor: Tensor  # as the backward pass got it
    edge: Edge  # the user's own loss, below the trainer's ops
    scale: float  # by which the trainer has multiplied it


@dataclass(frozen=True)
class Backward:
    """A backward pass that is about to begin."""

    tensors: Sequence[Tensor]
    scalings: Sequence[Scaling] = ()  # outermost first
    scale: Tensor | None = None  # of the gradient scaler
    announced: bool = True  # by the trainer. Any other pass may have nothing to do with the model

    @property
    def passes_gradient_on(self) -> bool:
        """As `embeddings.backward(gradient)` does, for a loss that is computed in parts."""
        return any(tensor.numel() > 1 for tensor in self.tensors)

    def losses(self) -> list[Loss]:
        """Reading the scale waits for the device."""
        require_gradient(list(self.tensors))
        return [self._own_loss(tensor) for tensor in self.tensors]

    def _own_loss(self, tensor: Tensor) -> Loss:
        edge, scale = edge_of(tensor), 1.0 if self.scale is None else float(self.scale)
        for scaling in self.scalings:
            if scaling.is_at(edge):
                edge, scale = unwrap(edge[0].next_functions[0]), scale * scaling.factor
        return Loss(tensor, edge, scale or 1.0)  # a scaler that skips every step ends at zero

    def likely_loss(self) -> Loss:
        """The first loss, without the scaler's part of the scale, and without reading any tensor."""
        edge, scale = edge_of(self.tensors[0]), 1.0
        for scaling in self.scalings:
            if scaling.may_be_at(edge):
                edge, scale = unwrap(edge[0].next_functions[0]), scale * scaling.factor
        return Loss(self.tensors[0], edge, scale)

    def reached_parameters(self) -> frozenset[int]:
        """Their ids. It walks the whole graph."""
        edges = discover(tensor.grad_fn for tensor in self.tensors)
        leaves = (fn.variable for incoming in edges.values() for fn, _ in incoming if is_leaf(fn))
        return frozenset(id(leaf) for leaf in leaves if isinstance(leaf, nn.Parameter))

    @property
    def has_graph(self) -> bool:
        with private.subclasses_off():
            return any(tensor.requires_grad for tensor in self.tensors)

    @property
    def is_on_cpu(self) -> bool:
        return all(tensor.is_cpu for tensor in self.tensors)


def batch_size_of(loader: object) -> int | None:
    """Of a DataLoader that draws its samples one by one, or of its batch sampler."""
    sampler = loader.batch_sampler if isinstance(loader, DataLoader) else loader
    size = getattr(sampler, "__dict__", {}).get("batch_size")
    return size if type(size) is int and size > 0 else None


def is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
