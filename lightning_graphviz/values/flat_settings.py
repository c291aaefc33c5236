"""A capture's settings under the names that users read, and which weights of terms are settings."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

from . import paths
from .graph import Capture, Graph, Model
from .nodes import Node, Term
from .ops import op_name
from .settings import ModuleSettings, OptimizerSettings, Plain, Scheduler, safe_name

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
    yield from ((subject, _one_or_all(found)) for subject, found in values.items())
    in_eval = [path for path, module in modules.items() if not module.training]
    tops = paths.cover(in_eval, (path for path, module in modules.items() if module.training))
    yield "in eval mode", ("all" if len(in_eval) == len(modules) else paths.summary(filter(None, tops))) or None


def _one_or_all(values: list[Plain]) -> object:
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
