"""Adds to a capture which optimizer holds what, and which modules are copies of trained ones, as a teacher is."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import cache, cached_property
from itertools import islice

from msgspec.structs import replace
from torch import Tensor

from ..values import paths
from ..values.base import Shape, numel
from ..values.graph import Capture, Graph, Model
from ..values.measurements import ForeignParameters, Observed
from .events import Training
from .inventory import Inventory, shape_of
from .norms import sample
from .optimizers import optimizer_names, optimizers_by_tensor, parameters_of
from .settings.reader import SettingsReader

Sample = Sequence[float]
_Signs = tuple[int, tuple[bool, ...]]  # where a stretch of a sample starts, and which of its values are positive

_STRETCH = 16  # signs in a row: few unrelated tensors share them, and a moving average keeps one of four stretches
_MOST_DRIFT = 0.2  # of a moving average from its original, relative to its size; two random ones are 1.4 apart
_COMPARISONS = 8  # for each parameter of the model, shared out among the untrained modules


def _are_alike(a: Sample, b: Sample) -> bool:
    return len(a) == len(b) and len(set(a)) > 1 and math.dist(a, b) < _MOST_DRIFT * math.hypot(*a)


def _signs(values: Sample) -> list[_Signs]:
    positive = tuple(value > 0 for value in values)
    return [(start, positive[start : start + _STRETCH]) for start in range(0, len(positive), _STRETCH)]


def _of_other_patterns(by_pattern: Mapping[str, list[str]], own: str) -> Iterator[str]:
    """The blocks of one stack may start as copies of each other, and are no teachers."""
    return (name for pattern, names in by_pattern.items() if pattern != own for name in names)


class _Originals:
    """The trained parameters of one shape and one last name."""

    def __init__(self, sample: Callable[[str], Sample]) -> None:
        self._sample = sample
        self._by_pattern: dict[str, list[str]] = {}

    def add(self, name: str) -> None:
        self._by_pattern.setdefault(paths.pattern(name), []).append(name)

    def candidates(self, name: str, most: int) -> Iterator[str]:
        """Those that `name` may be a copy of. Beyond `most`, only those whose values have like signs."""
        own = paths.pattern(name)
        names = _of_other_patterns(self._by_pattern, own)
        yield from islice(names, most)
        if next(names, None) is None:
            return
        for signs in _signs(self._sample(name)):
            yield from islice(_of_other_patterns(self._by_signs.get(signs, {}), own), most)

    @cached_property
    def _by_signs(self) -> dict[_Signs, dict[str, list[str]]]:
        index: dict[_Signs, dict[str, list[str]]] = {}
        for pattern, names in self._by_pattern.items():
            for name in names:
                for signs in _signs(self._sample(name)):
                    index.setdefault(signs, {}).setdefault(pattern, []).append(name)
        return index


def find_copies(
    shapes: Mapping[str, Shape | None],
    trained: Set[str],
    sample: Callable[[str], Sample],
) -> set[str]:
    """The parameters of each untrained module whose largest one has the values of a trained one.

    `shapes` has the trained parameters and those that could be, and `sample` reads some of one's values.
    """
    untrained = [name for name in shapes if name not in trained]
    if not untrained:
        return set()
    modules: dict[str, list[str]] = {module: [] for module in paths.cover(untrained, trained)}
    for name in untrained:
        modules[next(step for step in paths.lineage(name) if step in modules)].append(name)
    sample = cache(sample)
    originals: dict[tuple[Shape | None, str], _Originals] = {}
    for name in filter(trained.__contains__, shapes):
        originals.setdefault((shapes[name], name.rpartition(".")[2]), _Originals(sample)).add(name)
    # Comparing all with all would take quadratic time in a mixture of experts.
    most = _COMPARISONS * len(shapes) // len(modules)
    copies = set()
    for names in modules.values():
        largest = max(names, key=lambda name: numel(shapes[name] or ()))
        like = originals.get((shapes[largest], largest.rpartition(".")[2]))
        if like and any(_are_alike(sample(largest), sample(name)) for name in like.candidates(largest, most)):
            copies.update(names)
    return copies


def _place(name: str) -> tuple[str, ...]:
    """Equal for the same place in each member of a list. Unlike a pattern, it tells `critic1` from `critic2`."""
    return tuple("*" if step.isdigit() else step for step in name.split("."))


def _are_twins(a: Sample, b: Sample) -> bool:
    """A few random values can be near each other by chance."""
    return _are_alike(a, b) and (len(a) >= _STRETCH or a == b)


def find_twins(shapes: Mapping[str, Shape | None], sample: Callable[[str], Sample]) -> tuple[tuple[str, str], ...]:
    """Pairs of modules with like weights, among those of these parameters. A list is judged by its first member."""
    groups: dict[tuple[Shape, str], dict[tuple[str, ...], str]] = {}
    for name, shape in shapes.items():
        if shape and len(shape) > 1:  # biases and norms start alike everywhere
            groups.setdefault((shape, name.rpartition(".")[2]), {}).setdefault(_place(name), name)
    sample = cache(sample)
    pairs = []
    for places in (places for places in groups.values() if len(places) > 1):
        by_signs: dict[_Signs, list[str]] = {}
        for name in places.values():
            stretches = _signs(sample(name))
            earlier = (other for signs in stretches for other in by_signs.get(signs, [])[:_COMPARISONS])
            if original := next((other for other in earlier if _are_twins(sample(other), sample(name))), None):
                pairs.append(paths.stems(original, name))
            else:
                for signs in stretches:
                    by_signs.setdefault(signs, []).append(name)
    return tuple(dict.fromkeys(pairs))


class Membership:
    """A loop that names no optimizer shows each only as it steps, so it may be applied several times."""

    def __init__(
        self, inventory: Inventory, leaves: Sequence[Mapping[int, Tensor]], reached: Set[str], settings: SettingsReader
    ) -> None:
        """`leaves` has, for each graph and by node, those that the model does not own."""
        self._tensors, self._leaves, self._reached, self._settings = inventory.named(), leaves, reached, settings
        self.optimizers: list[int] = []  # their ids
        self._foreign: list[dict[int, Shape | None]] = []  # for each, by id, what neither the model nor a loss has

    def let_go(self) -> None:
        """Of the tensors, once no further optimizer is awaited."""
        self._tensors, self._leaves = {}, []

    def apply(self, capture: Capture, training: Training) -> Capture:
        optimizers = () if training.hidden_because else training.optimizers or ()
        held_by = optimizers_by_tensor(optimizers)
        known = {id(leaf) for leaves in self._leaves for leaf in leaves.values()} | set(map(id, self._tensors.values()))
        self.optimizers = [id(optimizer) for optimizer in optimizers]
        self._foreign = [{id(p): shape_of(p) for p in parameters_of(one) if id(p) not in known} for one in optimizers]

        parameters = tuple(
            replace(parameter, optimizers=held_by.get(id(self._tensors.get(parameter.name)), ()))
            for parameter in capture.model.parameters
        )
        names = None if training.optimizers is None or training.hidden_because else optimizer_names(optimizers)
        settings = capture.model.settings
        if settings and len(settings.optimizers or ()) != len(training.optimizers or ()):
            settings = replace(settings, optimizers=self._settings.of_optimizers(training))
        model = replace(capture.model, parameters=parameters, optimizers=names, settings=settings)

        borrowed = len(capture.graphs) - len(self._leaves)  # a capture that began in mid-batch has those first
        leaves = [*[dict[int, Tensor]()] * borrowed, *self._leaves]
        graphs = tuple(_with_model(graph, model, own, held_by.keys()) for graph, own in zip(capture.graphs, leaves))
        observed = self._with_likenesses(capture.observed or Observed(), model)
        return replace(capture, graphs=graphs, model=model, observed=observed)

    def foreign(self, trained: Set[int]) -> tuple[ForeignParameters, ...]:
        """`trained` has the ids of the tensors that have had a gradient since."""
        shapes = (tuple(shape for key, shape in held.items() if key not in trained) for held in self._foreign)
        return tuple(ForeignParameters(index, left) for index, left in enumerate(shapes) if left)

    def _with_likenesses(self, observed: Observed, model: Model) -> Observed:
        def values(name: str) -> list[float]:
            return sample(self._tensors[name])

        trainable = [p for p in model.parameters if p.trainable and p.name in self._tensors]
        optimized = {p.name: p.shape for p in trainable if p.optimizers and p.name in self._reached}
        trained = optimized.keys() if model.optimizers else self._reached
        copies = find_copies({p.name: p.shape for p in trainable}, trained, values)
        columns = replace(observed.parameters, copies=tuple(sorted(copies)), twins=find_twins(optimized, values))
        return replace(observed, parameters=columns)


def _with_model(graph: Graph, model: Model, leaves: Mapping[int, Tensor], held: Set[int]) -> Graph:
    optimized = tuple(index for index, leaf in leaves.items() if id(leaf) in held)
    return replace(graph, model=model, measured=graph.measured and replace(graph.measured, optimized_leaves=optimized))
