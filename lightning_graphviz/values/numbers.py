"""The numbers of a run's first step: enough to tell where two runs part, and too little to tell a sample."""

from typing import Literal

from .base import Count, Shape, Size, Value
from .errors import GraphError
from .settings import Entries

UNIT = 1e-6  # of a mean, as a part of the tensor's root mean square; and of a projection, as a part of its norm


class Summary(Value, frozen=True, gc=False, array_like=True):
    """Of one tensor. The difference of two signatures is the signature of the tensors' difference."""

    size: Count
    rms: Size | None = None  # None: it has so few values that this would give them away
    mean: int = 0
    signature: tuple[int, ...] = ()  # its sums under fixed random signs
    checksum: Count = 0  # of its bits, if it has a signature


class Labels(Value, frozen=True, gc=False):
    """Of whole numbers from the data. Unless they are many, a signature would let them be guessed."""

    distinct: Count
    ignored: float  # the share that is negative
    digest: Count
    bits: Count  # of the digest: half of what it takes to tell their order


Role = Literal[
    "data",  # it came from the data
    "given",  # it owes nothing to the data or to a module, as a mask or noise does not
    "made",
    "loss",
]


class Activation(Value, frozen=True, gc=False):
    """A tensor that went into a module or came out of one, or that came from the data."""

    summary: Summary
    maker: Count = 0  # into Pass.calls
    takers: tuple[Count, ...] = ()
    gradient: Summary | None = None
    node: Count | None = None  # the op of the graph that made it
    source: str = ""  # file:line, if it has no such op
    role: Role = "made"
    name: str = ""  # of data
    shape: Shape | None = None
    labels: Labels | None = None


class MeasuredCall(Value, frozen=True, gc=False, array_like=True):
    path: str
    parent: Count = 0
    chooses: bool = False  # it or a child of it picks the largest values, as of a router's scores


class Pass(Value, frozen=True):
    """A forward pass, and its backward pass."""

    graph: Count  # into Capture.graphs
    calls: tuple[MeasuredCall, ...]  # call 0 is the step itself, around the model's call
    activations: tuple[Activation, ...]  # in the order in which they were first taken, and the loss last
    after_steps: Count = 0  # how many of Numbers.steps came before it
    draws: tuple[tuple[str, Count], ...] = ()  # how many ops drew random numbers in each way
    before_draws: Count = 0  # so many activations were taken before the first
    is_whole: bool = True  # or else some calls that led to the loss were not measured

    def lineage(self, call: int) -> list[int]:
        """A call and those around it, short of the step."""
        calls = []
        while call:
            calls.append(call)
            call = self.calls[call].parent
        return calls


class Step(Value, frozen=True):
    """An optimizer's first."""

    optimizer: str
    passes: Count  # since the step before it
    rates: tuple[float | None, ...] = ()


class WeightNumbers(Value, frozen=True, gc=False):
    """A parameter or a buffer; or, in a large model, all that are in one module."""

    name: str
    start: Summary
    is_half: bool = False
    step: Count | None = None  # into Numbers.steps, if one trained it
    gradient: Summary | None = None  # that the optimizer got
    update: Summary | None = None  # of a sample of its values
    after: Summary | None = None  # of what no optimizer trained, if that changed
    is_stuck: bool = False  # that was written to, and did not change


class Numbers(Value, frozen=True):
    step: Count
    weights: tuple[WeightNumbers, ...] = ()
    passes: tuple[Pass, ...] = ()  # of the first batch
    steps: tuple[Step, ...] = ()
    is_partial: bool = False  # the end of the step was not seen, so more may have changed after it
    is_coarse: bool = False  # some op computed in half precision, or may have in TF32
    seed: str = ""  # of torch's generator
    draws: Count = 0  # a digest of that generator's state
    ranks: Count = 1
    conditions: Entries = ()  # the batch size, whether the loader shuffles, and the versions of libraries

    def lint(self) -> None:
        is_sound = all(weight.step is None or weight.step < len(self.steps) for weight in self.weights)
        for one in self.passes:
            used = [call for activation in one.activations for call in (activation.maker, *activation.takers)]
            is_sound &= max(used, default=0) < len(one.calls)
            is_sound &= all(call.parent < index for index, call in enumerate(one.calls) if index)
        if not is_sound:
            raise GraphError("the numbers refer to something that is not there")
