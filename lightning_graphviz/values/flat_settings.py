"""Settings under the names that users read, when two are the same, and which weights of terms are settings."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from . import paths
from .graph import Capture, Graph, Model
from .nodes import Node, Term
from .ops import op_name
from .settings import (
    Entries,
    ModuleSettings,
    OptimizerSettings,
    Plain,
    Scheduler,
    has_digest,
    safe_name,
    text_digest,
    with_digests,
)

MODE = "mode"  # what a module's `training` is called


def by_module(model: Model) -> dict[str, ModuleSettings]:
    """Each module's settings, by its path."""
    shared = model.settings.modules if model.settings else ()
    found = {index: settings for settings in shared for index in settings.modules}
    return {model.modules[index][0]: found[index] for index in sorted(found)}


def mode_of(module: ModuleSettings) -> str:
    return "train" if module.training else "eval"


def module_subject(path: str, kind: str, name: str) -> str:
    """`net.1 Dropout p`. `path` may be a summary of several."""
    return " ".join(filter(None, (path, kind, name)))


def group_owner(optimizer: OptimizerSettings, groups: Sequence[int]) -> str:
    """`Adam`, or `Adam group 1` for a setting that is not about all its groups."""
    if len(groups) == len(optimizer.groups):
        return optimizer.name
    return f"{optimizer.name} {paths.summary(f'group {group}' for group in groups)}"


def scheduler_owner(optimizer: OptimizerSettings, scheduler: Scheduler) -> str:
    return f"{optimizer.name} {scheduler.name}"


def weight_subject(term: str) -> str:
    return f"weight of {term}"


def flat_settings(capture: Capture) -> dict[str, object] | None:
    """From subject to plain value, the most telling first. None if the capture has none stored."""
    model = capture.model
    if (settings := model.settings) is None:
        return None
    flat: dict[str, object] = {safe_name(name): value for name, value in settings.hyperparameters}
    for optimizer in settings.optimizers or ():
        flat.update(_of_optimizer(optimizer))
    flat.update(settings.trainer)
    for graph in capture.graphs:
        loss = f" in {graph.name}" if len(capture.graphs) > 1 else ""
        flat.update((weight_subject(term.name) + loss, term.weight) for term in _with_set_weights(graph))
    flat.update(_of_modules(model))
    return flat


def _with_set_weights(graph: Graph) -> list[Term]:
    """The terms of a sum whose weights were measured to be no data."""
    if graph.varying is None or len(graph.terms) < 2:
        return []
    weights = Weights(graph)
    return [term for term in graph.terms if term.weight is not None and not weights.is_data(term)]


class Weights:
    """Where the weights of a loss's terms come from."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._varying = graph, set(graph.varying or ())

    @cached_property
    def _consumers(self) -> list[list[int]]:
        return self._graph.consumers()

    def ops_above(self, term: Term) -> set[int]:
        """From a term up to the loss."""
        found, pending = set[int](), list(term.nodes)
        while pending:
            fresh = set(self._consumers[pending.pop()]) - found
            found |= fresh
            pending += fresh
        return found

    def is_data(self, term: Term) -> bool:
        """Was a factor of its weight seen to vary? A count of tokens may lie above a term, and be no such factor."""
        above = self.ops_above(term) if self._varying else set()
        if above.isdisjoint(self._varying):
            return False
        steady = math.prod(_factor(self._graph.nodes[op]) for op in above - self._varying)
        return not math.isclose(abs(term.weight or 0), abs(steady), rel_tol=1e-6)


def _factor(node: Node) -> float:
    """By which an op scales its input."""
    number = dict(node.attrs).get("other", node.constant)
    if not isinstance(number, (int, float)):
        return 1
    return 1 / number if number and op_name(node.name) == "Div" else number


def _of_optimizer(optimizer: OptimizerSettings) -> Iterator[tuple[str, object]]:
    for index, group in enumerate(optimizer.groups):
        yield from ((f"{group_owner(optimizer, [index])} {name}", value) for name, value in group)
    if optimizer.schedulers is not None:
        yield f"{optimizer.name} scheduler", scheduler_names(optimizer)
    for scheduler in optimizer.schedulers or ():
        yield from ((f"{scheduler_owner(optimizer, scheduler)} {name}", value) for name, value in scheduler.entries)


def scheduler_names(optimizer: OptimizerSettings) -> str | None:
    return " + ".join(scheduler.name for scheduler in optimizer.schedulers or ()) or None


def _of_modules(model: Model) -> Iterator[tuple[str, object]]:
    """The same place in each block of a stack is one subject, with a tuple if the blocks differ."""
    kinds, modules = dict(model.modules), by_module(model)
    values: dict[str, list[Plain]] = {}
    for path, module in modules.items():
        place = paths.pattern(path)
        for name, value in module.entries:
            values.setdefault(module_subject(place, kinds[path], name), []).append(value)
    yield from ((subject, one_or_all(found)) for subject, found in values.items())
    in_eval = [path for path, module in modules.items() if not module.training]
    tops = paths.cover(in_eval, (path for path, module in modules.items() if module.training))
    if len(in_eval) == len(modules):
        yield "in eval mode", "all"
    else:
        yield "in eval mode", paths.summary(filter(None, tops)) or None


def one_or_all(values: Sequence[object]) -> object:
    distinct = tuple(dict.fromkeys(values))
    return distinct[0] if len(distinct) == 1 else distinct


_DIGITS = range(4, 18)  # significant ones; 17 tell any two floats apart


def _text(value: object, digits: int) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(_text(item, digits) for item in value)})"
    if isinstance(value, float):
        return repr(float(f"{value:.{digits}g}")).removesuffix(".0")
    return "none" if value is None else str(value) or '""'


def setting_texts(values: Sequence[object]) -> list[str]:
    """With four digits, or with as many more as it takes to tell the values apart."""
    different = len(set(values))
    for digits in _DIGITS:
        texts = [_text(value, digits) for value in values]
        if len(set(texts)) >= different:
            return texts
    return list(map(repr, values))


class LocalChange(NamedTuple):
    """One changed setting in one place."""

    path: str  # of its module, in the new model; empty for the model itself, or if it is no module's
    owner: str  # the module's class, the op or the optimizer
    name: str
    before: object
    after: object

    @property
    def values(self) -> tuple[object, object]:
        return scalar_if_uniform(self.before), scalar_if_uniform(self.after)


def scalar_if_uniform(value: object) -> object:
    """A kernel of `(3, 3)` is one of `3`."""
    return value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value


def is_same_value(one: object, other: object) -> bool:
    """`3` is `(3, 3)`, but `(3, 3)` is not `(3, 3, 3)`."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return one == other
    return scalar_if_uniform(one) == scalar_if_uniform(other)


def differing(was: Entries, now: Entries) -> Iterator[tuple[str, object, object]]:
    """Of the names that both have: another version of a library may have more."""
    if was == now:
        return
    old, new = in_common_terms([dict(was), dict(now)])
    for name, value in new.items():
        if name in old and not is_same_value(old[name], value):
            yield name, old[name], value


_WORD_START = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[^A-Za-z0-9]+")
_SOUNDS_SECRET = re.compile(
    r"passw|passphrase|secret|credential|authoriz|webhook|cookie|bearer|connection_?str"
    r"|(api|access|private|license|auth)_?(key|token)(?!s?_?(dim|size|len))"
    r"|(^|_)(pwd|pw|creds?|o?auth|dsn|jwt|pin_?code|otp)(_|$)"
)
_SOUNDS_SECRET_IF_TEXT = re.compile(r"(token|key)s?(_|$)|(^|_)(pass|pat|sas|salt|signature|session)(_|$)")
_SPECIAL_TOKEN = re.compile(r"(^|_)(pad|bos|eos|unk|sep|cls|mask)_token$")


def snake_case(name: str) -> str:
    return _WORD_START.sub("_", name).lower()


def sounds_secret(name: str, *, is_text: bool) -> bool:
    """`pad_token_id` and `key_dim` are numbers, and so do not."""
    words = snake_case(name)
    if _SOUNDS_SECRET.search(words):
        return True
    return is_text and bool(_SOUNDS_SECRET_IF_TEXT.search(words)) and not _SPECIAL_TOKEN.search(words)


def with_private_keys(name: str, start: int) -> str:
    """A dotted name whose keys from `start` on are one digest. It still sounds secret if they did."""
    keys = safe_name(name[start:])
    return name[:start] + ("secret-like." if sounds_secret(keys, is_text=True) else "") + text_digest(keys)


def in_common_terms(sides: Sequence[Mapping[str, object]]) -> list[dict[str, object]]:
    """What one side conceals, all do: a key or a text equals its digest, and a withheld value is no change."""
    names = {name for side in sides for name in side}
    common_names = {name: _name_among(name, names) for name in names}
    renamed = [{common_names[name]: value for name, value in side.items()} for side in sides]
    private = {name for side in renamed for name, value in side.items() if has_digest(value)}
    everywhere = names.intersection(*renamed)
    common = []
    for side in renamed:
        entries = {}
        for name, value in side.items():
            if name in everywhere or not sounds_secret(name, is_text=has_digest(with_digests(value))):
                entries[name] = with_digests(value) if name in private else value
        common.append(entries)
    return common


def _name_among(name: str, names: set[str]) -> str:
    """The name as a side has it whose keys are private, if there is one."""
    for dot in re.finditer(r"\.", name):
        if (private := with_private_keys(name, dot.end())) in names:
            return private
    return name
