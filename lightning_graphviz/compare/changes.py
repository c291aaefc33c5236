"""A change is the same edit at all its places. Here it gets its kind, its sentence and its label in the picture."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from ..values import paths
from ..values.flat_settings import setting_texts
from ..values.opaque import Opaque
from ..values.text import listing, plural, shape_text
from .edits import (
    AbsentFromBatch,
    Attribute,
    Attributes,
    CallCount,
    Depth,
    Detach,
    Edit,
    Freezing,
    Hiding,
    InputGradient,
    Inputs,
    LoopLength,
    LossPresence,
    LossTerm,
    ModuleClass,
    Move,
    Ops,
    OptimizerChange,
    Precision,
    Presence,
    Reach,
    Rename,
    Renumbering,
    Reordering,
    Resize,
    SkipConnection,
    TermGradient,
    Tie,
    What,
)
from .grouping import grouped

ChangeKind = Literal[
    "added", "removed", "replaced", "rewired", "attribute", "shape", "frozen", "unfrozen", "optimizer", "renamed",
    "unreached", "reached", "skipped", "tied", "untied", "hidden", "depth", "loop", "precision", "loss",
]  # fmt: skip

_MOST_SUBJECTS = 8


class Change(NamedTuple):
    kind: ChangeKind
    subject: str
    message: str
    edits: tuple[Edit, ...] = ()

    def __repr__(self) -> str:
        return f"<Change {self.kind}: {self.message}>"


def gather(edits: Iterable[Edit]) -> list[Change]:
    """Renames come last, as they often follow from another change."""
    changes = []
    for (what, beside), alike in grouped(((edit.what, tuple(edit.beside)), edit) for edit in edits).items():
        subject = paths.summary((edit.subject for edit in alike), _MOST_SUBJECTS)
        changes.append(Change(_kind_of(what), subject, _sentence(subject, what, beside, len(alike)), tuple(alike)))
    return sorted(changes, key=lambda change: change.kind == "renamed")


_KINDS: dict[type, ChangeKind] = {
    LossPresence: "loss",
    ModuleClass: "replaced",
    Depth: "depth",
    Rename: "renamed",
    Move: "renamed",
    Renumbering: "renamed",
    Resize: "shape",
    OptimizerChange: "optimizer",
    AbsentFromBatch: "skipped",
    Hiding: "hidden",
    TermGradient: "rewired",
    InputGradient: "rewired",
    CallCount: "loop",
    LoopLength: "loop",
    Detach: "rewired",
    Inputs: "rewired",
    Reordering: "rewired",
    Attributes: "attribute",
    Precision: "precision",
}
# These speak of whole modules, which the subject lists. Any other may happen many times under one path.
_OF_MODULES = (LossPresence, Presence, Move, Freezing, OptimizerChange, Reach, AbsentFromBatch, Hiding, CallCount)
_MOST_TITLES = 8
# Torch keeps a word such as "mean" as a number. A `mode` is listed under its op.
_WORDS: dict[str, dict[object, str]] = {
    "reduction": {0: "none", 1: "mean", 2: "sum"},
    "interpolation_mode": {0: "bilinear", 1: "nearest", 2: "bicubic"},
    "padding_mode": {0: "zeros", 1: "border", 2: "reflection"},
    "padding_idx": {-1: "none"},
    "EmbeddingBag": {0: "sum", 1: "mean", 2: "max"},
    "Rnn": {0: "RNN with ReLU", 1: "RNN with tanh", 2: "LSTM", 3: "GRU"},
}


def _kind_of(what: What) -> ChangeKind:
    match what:
        case Presence(came) | LossTerm(came) | SkipConnection(came):
            return "added" if came else "removed"
        case Ops(before, after):
            if before and after:
                return "replaced"
            return "added" if after else "removed"
        case Freezing(frozen):
            return "frozen" if frozen else "unfrozen"
        case Reach(gained):
            return "reached" if gained else "unreached"
        case Tie(tied):
            return "tied" if tied else "untied"
    return _KINDS[type(what)]


def _sentence(subject: str, what: What, beside: Sequence[str], places: int) -> str:
    if isinstance(what, (Presence, Reach, AbsentFromBatch)):
        text = f"{subject} {_said_of_modules(what, several=places > 1)}"
    else:
        text = f"{subject}: {phrase(what)}"
    if beside:
        text += f", with {_ops(beside)}"
    return f"{text} ({places:,} places)" if places > 1 and not isinstance(what, _OF_MODULES) else text


def _said_of_modules(what: Presence | Reach | AbsentFromBatch, *, several: bool) -> str:
    was, is_, reaches = ("were", "are", "reach") if several else ("was", "is", "reaches")
    match what:
        case Presence(came, kind, of_model):
            in_model = f"{was} {'added' if came else 'removed'}"
            in_graph = f"{is_} {'new in' if came else 'gone from'} the graph"
            return (f"({kind}) " if kind else "") + (in_model if of_model else in_graph)
        case Reach(gained, loss, ran):
            text = f"{_now(gained)} {reaches} the loss" + ("" if loss == "loss" else f" {loss}")
            return text + (f" (not called in {_batch('old' if gained else 'new')})" if ran is False else "")
        case AbsentFromBatch(side, ran):
            absent = "did not run" if ran is False else "got no gradient"
            return f"{absent} in {_batch(side)}, and {is_} trained in other batches"


def phrase(what: What) -> str:
    """What follows the subject. A box that changed in place has it as its label."""
    match what:
        case Presence() | Reach() | AbsentFromBatch():
            return _said_of_modules(what, several=False)
        case LossPresence(came=False, in_one_run=True):
            return "this loss is not in this batch"
        case LossPresence(came):
            return f"this loss is {'new' if came else 'gone'}"
        case ModuleClass(before, after):
            return f"{before} → {after}" if before != after else "other parameters"
        case Depth(before, after, kind):
            return f"{before} → {after} layers" + (f" of {kind}" if kind else "")
        case Rename(to):
            return f"renamed to {to}"
        case Move(to):
            return f"renamed, now under {to or 'the model'}"
        case Renumbering(count, before, after):
            return f"{plural(count, 'parameter')} renumbered, such as {before} → {after}"
        case Resize():
            return _resize(what)
        case Freezing(frozen):
            return f"{_now(frozen)} frozen"
        case OptimizerChange(before, after):
            return f"optimizer {', '.join(before) or 'none'} → {', '.join(after) or 'none'}"
        case Tie(tied, to):
            return f"{_now(tied)} tied to {to}"
        case Hiding(hidden, why):
            still = "; it still reaches the loss" if hidden and why is Opaque.CHECKPOINTED else ""
            return f"{_now(hidden)} {why.adjective}{still}"
        case Precision():
            return _precision(what)
        case LossTerm(came, name, ops):
            words = ["loss term", name, "added" if came else "dropped", f"({_ops(ops)})" if ops else ""]
            return " ".join(filter(None, words))
        case TermGradient(gained, name):
            return f"loss term {name} {_now(gained)} has a gradient"
        case InputGradient(gained):
            return f"an input that is no parameter {_now(gained)} requires a gradient"
        case CallCount(before, after):
            return f"calls that reach the loss {before:,} → {after:,}"
        case LoopLength(before, after):
            return f"the loop runs {before:,} → {after:,} times"
        case SkipConnection(came):
            return "skip connection added (Add added)" if came else "skip connection lost (Add removed)"
        case Ops(before, after, term):
            text = f"{_ops(before or after)} {_kind_of(what)}"
            if before and after:
                text = f"{_ops(before)} → {_ops(after)}"
            return f"{text} in the term {term}" if term else text
        case Detach(detached, taker, sources):
            return f"the input of {taker} from {_ops(sources)} is {_now(detached)} detached (or is data)"
        case Inputs():
            return _inputs(what)
        case Reordering(before, after):
            return f"the order {', '.join(before)} → {', '.join(after)}"
        case Attributes(op, changed):
            return f"{op} {', '.join(_attribute_text(op, attribute) for attribute in changed)}"


def _now(is_so: bool) -> str:
    return "now" if is_so else "no longer"


def _batch(side: str) -> str:
    return f"the batch captured {'before' if side == 'old' else 'after'}"


def _ops(titles: Iterable[str]) -> str:
    """`Mul ×3, Add`."""
    counts = Counter(titles)
    return listing((title if count == 1 else f"{title} ×{count:,}" for title, count in counts.items()), _MOST_TITLES)


def _inputs(what: Inputs) -> str:
    takes = f"{_ops(what.takers)} {'takes' if len(what.takers) == 1 else 'take'}"
    if what.before == what.after and len(what.takers) > 1:
        return f"{_ops(what.takers)} are wired to each other in another way"
    if what.before and what.after:
        return f"{takes} {_ops(what.after)} in place of {_ops(what.before)}"
    if what.before or what.after:
        return f"{takes} {_ops(what.before or what.after)} {'no longer' if what.before else 'as well'}"
    return f"{takes} the same inputs in another order"


def _resize(what: Resize) -> str:
    text = f"shape {shape_text(what.before)} → {shape_text(what.after)}"
    if what.others:
        modules = paths.summary((paths.parent(name) or name for name in what.others if name), 4)
        text += f", and {plural(len(what.others), 'more parameter')}" + (f" in {modules}" if modules else "")
    if what.other_sizes:
        text += f" (also {listing(f'{before} → {after}' for before, after in what.other_sizes)})"
    return text


def _precision(what: Precision) -> str:
    more = what.more_casts
    casts = f"{plural(abs(more), 'cast')} {'added' if more > 0 else 'removed'}" if more else ""
    if what.before == what.after:
        return casts
    return f"{' + '.join(what.before)} → {' + '.join(what.after)}" + (f" ({casts})" if casts else "")


def _attribute_text(op: str, attribute: Attribute) -> str:
    words = _WORDS.get(op if attribute.name == "mode" else attribute.name, {})
    before, after = setting_texts([words.get(value, value) for value in (attribute.before, attribute.after)])
    return f"{attribute.name} {before} → {after}"
