"""What was measured in training, beside the graphs. With these in the record, a saved capture can be judged again."""

from typing import Literal

from .base import Count, Shape, Size, Value

THE_LOSS = "the loss"  # as a holder of old graphs


class Gradient(Value, frozen=True, gc=False):
    parameter: str
    norm: Size  # L2


class Measured(Value, frozen=True):
    """Of one loss's backward pass, without the trainer's scale."""

    gradients: tuple[Gradient, ...] = ()  # this loss's own, whatever was in `.grad` before
    flow: tuple[tuple[Size | None, ...], ...] = ()  # for each node, the L1 norm that it sent to each input; or empty
    optimized_leaves: tuple[Count, ...] = ()  # nodes that an optimizer holds and the model does not
    joint: bool = False  # one pass served several losses, so the figures are those of their sum


class ModuleCall(Value, frozen=True, gc=False):
    """One call of a module, whether or not it left an op in a graph."""

    path: str
    no_grad: bool = False


class Cut(Value, frozen=True, gc=False):
    """A place where the user's code took a tensor out of the graph."""

    after: str  # the module that made the tensor
    how: str  # such as "detach"
    source: str  # file:line


class ForeignParameters(Value, frozen=True):
    """Tensors that an optimizer holds, and that neither the model nor a loss has."""

    optimizer: Count
    shapes: tuple[Shape | None, ...]


class Holder(Value, frozen=True):
    """A buffer, an attribute or the loss, that keeps more of earlier batches' graphs with each batch."""

    name: str
    old_ops: tuple[Count, ...]  # batch by batch


class Observed(Value, frozen=True):
    """What was seen in the captured batch and in those after it. Parameters go by name."""

    batches: Count = 1
    final: bool = False  # no more batches will be looked at
    cut_short: bool = False  # an exception ended the captured batch
    hidden: bool = False  # the strategy keeps gradients and optimizers out of sight
    scaled: bool = False  # there is a gradient scaler
    ddp: Literal["", "will fail", "failed"] = ""  # on a parameter that gets no gradient
    reran_old_graph: bool = False  # a backward pass failed on an earlier batch's graph
    ignore: tuple[str, ...] = ()  # the user's option

    unreached: tuple[str, ...] = ()  # trainable, and reached by no loss in any batch
    only_zeros: tuple[str, ...] = ()  # reached, and never by anything but zeros
    switched_off: tuple[str, ...] = ()  # trainable, but not during some backward pass
    copies: tuple[str, ...] = ()  # untrained, with the values of a trained one
    moved: tuple[str, ...] = ()  # changed, though in no optimizer

    module_calls: tuple[ModuleCall, ...] | None = None  # kept if anything is unreached, and all calls were seen
    cuts: tuple[Cut, ...] = ()
    stepped: tuple[Count, ...] = ()  # optimizers
    foreign: tuple[ForeignParameters, ...] = ()
    holders: tuple[Holder, ...] = ()
