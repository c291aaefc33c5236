"""What was measured in training, beside the graphs. With these in the record, a saved capture can be judged again."""

from collections.abc import Iterable
from typing import Literal

from msgspec.structs import replace

from .base import Count, Shape, Size, Value

THE_LOSS = "the loss"  # as a holder of old graphs
# Where gradients do not overflow, as in bfloat16, a scaler doubles its scale until single precision does.
HUGE_SCALE = 2.0**64
SMALLEST_HALF = 2.0**-24  # the smallest float16 above zero, and the gap between the next thousand


class Gradient(Value, frozen=True, gc=False):
    parameter: str
    norm: Size  # L2


class BadLoss(Value, frozen=True):
    """What was at hand when a loss was NaN or infinite. Ops go by their nodes."""

    weights: tuple[str, ...] = ()  # the parameters that were not finite
    batch: tuple[str, ...] = ()  # the entries of the batch that were not
    peaks: tuple[Size | None, ...] = ()  # for each node, its largest absolute value if it was saved; or empty
    makers: tuple[Count, ...] = ()  # ops whose saved tensors show that they met a pole or overflowed
    ruled_out: tuple[Count, ...] = ()  # ops whose saved tensors show that they did not
    bad_data: tuple[Count, ...] = ()  # ops that took a tensor without a gradient that was not finite


class Measured(Value, frozen=True):
    """What was measured in one loss's backward pass, without the trainer's scale."""

    gradients: tuple[Gradient, ...] = ()  # this loss's own, whatever was in `.grad` before
    flow: tuple[tuple[Size | None, ...], ...] = ()  # for each node, the L1 norm that it sent to each input; or empty
    optimized_leaves: tuple[Count, ...] = ()  # nodes that an optimizer holds and the model does not
    joint: bool = False  # one pass served several losses, so the figures are those of their sum
    zero_factors: tuple[Count, ...] = ()  # ops near the loss that multiply by a constant zero
    faint_edges: tuple[tuple[Count, Count], ...] = ()  # op and input, where float16 is down to its last digit
    zero_operands: tuple[tuple[Count, Count], ...] = ()  # product and input, where that input was all zeros
    bad_loss: BadLoss | None = None
    non_finite_slopes: tuple[Count, ...] = ()  # ops near the loss that were asked, in a pass that was not probed
    finite_slopes: tuple[Count, ...] = ()
    other_graph: bool = False  # the gradients are of a pass whose graph was not quite this one
    only_overflow: bool = False  # no norm was NaN, so the gradients may have been finite and past 1e19
    discarded: tuple[str, ...] = ()  # parameters whose gradient from this loss is cleared before their optimizer steps
    unused: bool = False  # all of its gradients are, as those of a trial or of an adversarial attack

    def fits(self, nodes: int) -> bool:
        """Could they be of a graph with so many nodes?"""
        bad = self.bad_loss or BadLoss()
        indices = (
            *self.optimized_leaves,
            *self.zero_factors,
            *(op for op, _ in (*self.faint_edges, *self.zero_operands)),
            *self.non_finite_slopes,
            *self.finite_slopes,
            *bad.makers,
            *bad.bad_data,
        )
        return {len(self.flow), len(bad.peaks)} <= {0, nodes} and max(indices, default=-1) < nodes


class ModuleCall(Value, frozen=True, gc=False):
    """One call of a module, whether or not it left an op in a graph."""

    path: str
    no_grad: bool = False
    source: str = ""  # file:line
    in_gradless_checkpoint: bool = False  # inside a reentrant checkpoint of which no input requires a gradient


class BatchEntry(Value, frozen=True, gc=False):
    """A tensor of the captured batch."""

    name: str  # such as `batch['input_ids']`
    shape: Shape | None = None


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


class ForwardError(Value, frozen=True):
    """Where a forward pass raised. The error's text is not kept, as it may hold anything."""

    node: Count
    shapes: tuple[Shape | None, ...]  # of its inputs
    error: str  # the exception's class


class Forward(Value, frozen=True):
    """What was seen of the captured batch's forward pass."""

    batch: tuple[BatchEntry, ...] = ()  # where the loop shows it
    calls: tuple[ModuleCall, ...] | None = None  # kept if anything is unreached, and all calls were seen
    cuts: tuple[Cut, ...] = ()
    dropouts_in_eval: tuple[str, ...] = ()  # modules with a rate above 0 that ran with gradients on
    error: ForwardError | None = None


class Loop(Value, frozen=True):
    """How the batch was trained."""

    hidden: bool = False  # the strategy keeps gradients and optimizers out of sight
    distributed: bool = False  # gradients may be shared with other ranks
    ddp: Literal["", "will fail", "failed"] = ""  # on a parameter that gets no gradient
    scale: float | None = None  # of the gradient scaler, if there is one
    skipped_steps: Count = 0  # by the scaler, in a row, up to this one
    batch_size: Count | None = None  # if the loader draws its samples one by one
    stepped: tuple[Count, ...] = ()  # optimizers
    foreign: tuple[ForeignParameters, ...] = ()


class Trouble(Value, frozen=True):
    """Why the batch may be no ordinary one."""

    alarm: bool = False  # it was captured only because of a NaN or an error
    cut_short: bool = False  # an exception ended it
    after_nan: bool = False  # an earlier capture has explained one
    after_spike: bool = False  # the loss has jumped, and not come back
    reran_old_graph: bool = False  # a backward pass failed on an earlier batch's graph


class Columns(Value, frozen=True):
    """The names of the parameters of which each thing holds."""

    unreached: tuple[str, ...] = ()  # trainable, and reached by no loss in any batch
    only_zeros: tuple[str, ...] = ()  # reached, and never by anything but zeros
    switched_off: tuple[str, ...] = ()  # trainable, but not during some backward pass
    copies: tuple[str, ...] = ()  # untrained, with the values of a trained one
    moved: tuple[str, ...] = ()  # changed, though in no optimizer
    twins: tuple[tuple[str, str], ...] = ()  # two trained modules, of which the second has the values of the first


EpisodeKind = Literal[
    "silent",  # parameters that were trained get no gradient, or only zeros
    "reused",  # `optimizer` steps on their gradient after it has outlived a step: its own, or that of `cause`
    "still",  # they get gradients from `optimizer`, and do not move. `cause` may be the dtype that rounds updates away
    "grew",  # a module's gradient went from `before` to `after`
    "spike",  # a loss went from `before` to `peak`, and then to `after`. `cause` is "lasting" if it does not recover
    "jumped",  # at or just before a spike, something went from `before` to `after`: in data, weight, rate or gradient
    "died",  # parameters have had only zeros as their gradient since a spike
    "eval",  # modules went into eval mode
    "apart",  # parameters differ from those of the rank that `cause` names
]


class Episode(Value, frozen=True):
    """Something that held of some parameters or modules over several steps."""

    kind: EpisodeKind
    names: tuple[str, ...]
    step: Count  # the first
    until: Count | None = None  # the last, if it has ended
    optimizer: str = ""
    cause: str = ""
    before: float = 0.0
    after: float = 0.0
    peak: float = 0.0
    is_gradual: bool = False


class Observed(Value, frozen=True):
    """What was seen in the captured batch and in those after it."""

    batches: Count = 1
    final: bool = False  # no more batches will be looked at
    ignore: tuple[str, ...] = ()  # the user's option
    forward: Forward = Forward()
    loop: Loop = Loop()
    trouble: Trouble = Trouble()
    parameters: Columns = Columns()
    holders: tuple[Holder, ...] = ()
    episodes: tuple[Episode, ...] = ()  # those of the whole run are kept in its first capture

    def episodes_of(self, kind: EpisodeKind) -> list[Episode]:
        return [episode for episode in self.episodes if episode.kind == kind]

    def with_episodes(self, kinds: Iterable[EpisodeKind], episodes: Iterable[Episode]) -> "Observed":
        """In place of those that it has of these kinds."""
        replaced = set(kinds)
        every = [*(episode for episode in self.episodes if episode.kind not in replaced), *episodes]
        return replace(self, episodes=tuple(sorted(every, key=lambda episode: episode.kind)))
